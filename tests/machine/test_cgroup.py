import pytest

from preflight.records.units import GiB, MiB
from tests.machine.trees import V2_MOUNT, meminfo, probed, stat

V1_NONE = 9223372036854771712


def v2(group, folders, **others):
    groups = {f"sys/fs/cgroup/{name}": files for name, files in folders.items()}
    return {"proc/self/cgroup": f"0::{group}\n", "proc/self/mountinfo": V2_MOUNT, **groups, **others}


def v1(group, folders, root="/", controller="memory"):
    return {
        "proc/self/cgroup": f"4:{controller}:{group}\n0::/\n",
        "proc/self/mountinfo": f"31 30 0:27 {root} /sys/fs/cgroup/{controller} rw - cgroup cgroup rw,{controller}\n"
        + V2_MOUNT.replace("cgroup rw,", "cgroup/unified rw,"),
        **{f"sys/fs/cgroup/{controller}/{name}": files for name, files in folders.items()},
    }


def test_an_ancestor_may_hold_the_tightest_limit(tmp_path):
    folders = {"job": {"memory.max": 8 * GiB, "memory.high": 6 * GiB}, "job/step": {"memory.max": "max\n"}}
    memory = probed(tmp_path, v2("/job/step", folders)).memory
    assert (memory.total, memory.limit, memory.throttle) == (64 * GiB, 8 * GiB, 6 * GiB)


def test_page_cache_is_free_and_shared_memory_is_not(tmp_path):
    usage = stat(anon=GiB, file=6 * GiB, shmem=2 * GiB, inactive_file=3 * GiB, active_file=GiB)
    group = {"memory.max": 8 * GiB, "memory.current": 7 * GiB, "memory.stat": usage}
    assert probed(tmp_path, v2("/", {"": group})).memory.limit_available == 5 * GiB


def test_each_level_has_its_own_headroom(tmp_path):
    folders = {
        "pod": {"memory.max": 16 * GiB, "memory.current": 14 * GiB, "memory.stat": stat(inactive_file=0)},
        "pod/us": {"memory.max": 8 * GiB, "memory.current": 0, "memory.stat": stat(inactive_file=0)},
    }
    memory = probed(tmp_path, v2("/pod/us", folders)).memory
    assert (memory.limit, memory.limit_available) == (8 * GiB, 2 * GiB)


def test_usage_that_cannot_be_told_from_cache_is_not_held_against_the_job(tmp_path):
    assert probed(tmp_path, v2("/", {"": {"memory.max": GiB, "memory.current": GiB}})).memory.limit_available == GiB


@pytest.mark.parametrize(("cap", "swap"), [("0", 0), (GiB, GiB), ("max", 8 * GiB)])
def test_v2_caps_swap_alone(tmp_path, cap, swap):
    files = v2("/", {"": {"memory.max": 4 * GiB, "memory.swap.max": cap}}) | {"proc/meminfo": meminfo(swap=8 * GiB)}
    assert probed(tmp_path, files).memory.swap == swap


@pytest.mark.parametrize(("both", "swap"), [(4 * GiB, 0), (6 * GiB, 2 * GiB), (V1_NONE, 8 * GiB)])
def test_v1_caps_ram_and_swap_together(tmp_path, both, swap):
    group = {"memory.limit_in_bytes": 4 * GiB, "memory.memsw.limit_in_bytes": both}
    assert probed(tmp_path, v1("/a", {"a": group}) | {"proc/meminfo": meminfo(swap=8 * GiB)}).memory.swap == swap


def test_docker_on_v1_mounts_its_own_group_and_v1_wins_on_a_hybrid_host(tmp_path):
    group = {
        "memory.limit_in_bytes": 2 * GiB,
        "memory.usage_in_bytes": 2 * GiB,
        "memory.stat": stat(inactive_file=0, total_inactive_file=GiB, total_active_file=512 * MiB),
        "memory.oom_control": stat(oom_kill_disable=0, oom_kill=3),
    }
    files = v1("/docker/ab", {"": group}, root="/docker/ab") | {"sys/fs/cgroup/unified/memory.max": MiB}
    machine = probed(tmp_path, files)
    assert (machine.memory.limit, machine.memory.limit_available) == (2 * GiB, 1536 * MiB)
    assert (machine.memory.oom_kills, machine.runtime) == (3, "docker")


def test_v1_tells_of_ancestors_that_cannot_be_seen(tmp_path):
    group = {"memory.limit_in_bytes": V1_NONE, "memory.stat": stat(hierarchical_memory_limit=3 * GiB)}
    assert probed(tmp_path, v1("/pod/us", {"": group}, root="/pod/us")).memory.limit == 3 * GiB


@pytest.mark.parametrize(
    "files",
    [
        v1("/a", {"a": {"memory.limit_in_bytes": V1_NONE}}),
        v2("/../other", {"": {"memory.max": GiB}}),
        v2("/wsl-user/us", {"wsl-user": {"memory.max": 63 * GiB}}),
        v2("/a", {"a": {"memory.max": b"\xff\xfe"}, "b": {"memory.max": GiB}}),
    ],
    ids=["unlimited", "outside the namespace", "WSL's own", "garbled"],
)
def test_no_limit(tmp_path, files):
    assert probed(tmp_path, files).memory.limit is None


def test_odd_names(tmp_path):
    files = {
        "proc/self/cgroup": "0::/a:b c\n",
        "proc/self/mountinfo": V2_MOUNT.replace("/sys/fs/cgroup", r"/sys/my\040groups"),
        "sys/my groups/a:b c/memory.max": GiB,
    }
    assert probed(tmp_path, files).memory.limit == GiB


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        (v2("/a/b", {"a": {"cpu.max": "250000 100000\n"}, "a/b": {"cpu.max": "max 100000\n"}}), 2.5),
        (v2("/", {"": {"cpu.max": "6400000 100000\n"}}), 6),
        (v1("/", {"": {"cpu.cfs_quota_us": 50000, "cpu.cfs_period_us": 100000}}, controller="cpu,cpuacct"), 0.5),
        (v1("/", {"": {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}}, controller="cpu,cpuacct"), 6),
    ],
)
def test_cpus_are_the_least_of_quota_and_affinity(tmp_path, files, cpus):
    assert probed(tmp_path, files | {"proc/self/status": "Cpus_allowed_list:\t0-3,8,10\n"}).cpus == cpus


def test_room_for_tasks(tmp_path):
    folders = {"a": {"pids.max": 512, "pids.current": 12}, "a/b": {"pids.max": "max"}}
    assert probed(tmp_path, v2("/a/b", folders)).limits.processes == 500
