import json
import os
import socket
import sys
import threading

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.job.native import read_settings
from preflight.machine import addresses, disks, probe
from preflight.machine.target import Target
from preflight.records.host import Limits, Memory, Network, Process, Shm
from preflight.records.machine import Machine
from preflight.records.spec import JobSpec
from preflight.records.units import UNLIMITED, GiB, MiB
from tests.machine.trees import V2_MOUNT, WSL_KERNEL, meminfo, plant, probed, stat
from tests.support import JOB_FILE, run_preflight

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def writing_to(folder):
    return JobSpec(read_settings({"train.output_dir": str(folder)}, JOB_FILE), sources=(JOB_FILE,))


def test_an_empty_sysroot_shows_nothing_of_this_host(tmp_path):
    machine = probe.probe_host(Target(JobSpec(), {"HOME": str(tmp_path)}, sysroot=str(tmp_path)))
    assert machine == Machine(platform="linux", runtime="host", network=Network(nccl_lines=()), disks=(), env={})


def test_zfs_gives_back_its_cache_above_the_minimum(tmp_path):
    arc = f"9 1 0x01 147 39984 1 2\nname type data\nc_min 4 {2 * GiB}\nsize 4 {30 * GiB}\n"
    files = {"proc/meminfo": meminfo(available=10 * GiB), "proc/spl/kstat/zfs/arcstats": arc}
    assert probed(tmp_path, files).memory.available == 38 * GiB


def test_page_cache_is_free_on_a_kernel_without_memavailable(tmp_path):
    info = "MemTotal: 8388608 kB\nMemFree: 1048576 kB\nCached: 4194304 kB\nShmem: 1048576 kB\n"
    assert probed(tmp_path, {"proc/meminfo": info}).memory.available == 4 * GiB


def test_the_processes_that_hold_the_memory_are_named_without_their_arguments(tmp_path):
    def process(name, size, group):
        return {"comm": name, "status": f"RssAnon: {size // 1024} kB", "cmdline": "--key x", "cgroup": f"0::{group}"}

    files = {
        "proc/meminfo": meminfo(available=20 * GiB),
        "proc/7": process("jupyter", 30 * GiB, "/other"),
        "proc/8": process("python", 3 * GiB, "/us"),
        "proc/9": process("bash", MiB, "/us"),
    }
    assert probed(tmp_path, files).memory.processes == (Process(7, "jupyter", 30 * GiB), Process(8, "python", 3 * GiB))
    group = {"memory.max": 4 * GiB, "memory.current": 3 * GiB, "memory.stat": stat(inactive_file=0)}
    files |= {"proc/self/cgroup": "0::/us", "sys/fs/cgroup/us": group}
    assert [process.name for process in probed(tmp_path, files).memory.processes] == ["python"]


@pytest.mark.parametrize(("options", "size"), [("rw,size=65536k", 64 * MiB), ("rw,size=0k", UNLIMITED), ("rw", None)])
def test_a_sysroots_shm_is_in_its_mount_table(tmp_path, options, size):
    files = {"proc/self/mountinfo": f"40 30 0:5 / /dev/shm rw - tmpfs shm {options}\n", "dev/shm": {}}
    assert probed(tmp_path, files).shm == Shm(size)


def test_a_sysroots_limits(tmp_path):
    table = "Max open files  1024  524288  files\nMax locked memory  unlimited  unlimited  bytes\n"
    assert probed(tmp_path, {"proc/self/limits": table}).limits == Limits(1024, UNLIMITED, open_files_hard=524288)


def test_the_network(tmp_path):
    files = {
        "sys/class/net": {"lo/operstate": "unknown", "eth0/operstate": "up", "eth1/operstate": "down"},
        "sys/class/infiniband": {"mlx5_0/ports/1/state": "4: ACTIVE", "mlx5_1/ports/1/state": "1: DOWN"},
        "proc/net/tcp": "sl local rem st\n0: 0100007F:733C 00000000:0000 0A\n1: 0100007F:8000 0100007F:733C 01\n",
        "proc/net/tcp6": f"sl local rem st\n0: {'0' * 32}:0016 {'0' * 32}:0000 0A\n",
        "etc": {"hostname": "node7\n", "hosts": "127.0.0.1 localhost\n127.0.1.1 node7 # Debian\n"},
    }
    network = probed(tmp_path, files).network
    assert (network.interfaces, network.infiniband_devices) == (("eth0", "lo"), ("mlx5_0",))
    assert (network.busy_ports, network.hostname_is_loopback) == ((22, 29500), True)


@pytest.mark.parametrize(
    ("files", "env", "runtime"),
    [
        ({"run/.containerenv": ""}, {}, "docker"),
        ({".dockerenv": "", "proc/sys/kernel/osrelease": WSL_KERNEL}, {}, "docker"),
        ({".dockerenv": ""}, {"KUBERNETES_SERVICE_HOST": "x"}, "kubernetes"),
        ({"proc/self/cgroup": "0::/system.slice/slurmstepd.scope/job_7/step_0"}, {}, "slurm"),
        ({}, {"SLURM_JOB_ID": "7"}, "slurm"),
        ({"proc/sys/kernel/osrelease": WSL_KERNEL}, {}, "wsl"),
    ],
)
def test_the_runtime(tmp_path, files, env, runtime):
    assert probed(tmp_path, files, env).runtime == runtime


def test_only_variables_that_matter_are_kept_and_never_a_secret(tmp_path):
    kept = {"NCCL_IB_PKEY": "1", "CUDA_VISIBLE_DEVICES": "0", "SLURM_MEM_PER_NODE": "1024", "nccl_debug": "INFO"}
    secret = {
        "HF_TOKEN": "x",
        "SLURM_JWT": "x",
        "NCCL_PLUGIN_API_KEY": "x",
        "TORCH_HUB_TOKEN": "x",
        "PYTORCH_INDEX": "https://me:word@example.org/simple",
        "CUDA_NOTE": "hf_" + "a" * 30,
    }
    assert probed(tmp_path, {"etc/nccl.conf": "NCCL_AUTH=x\nPASSWORD=x\n"}, kept | secret).env == kept


def test_nccls_files_rank_below_the_environment(tmp_path):
    files = {
        "etc/nccl.conf": "NCCL_DEBUG=WARN\nNCCL_ALGO=Tree\nNCCL_PROTO=LL\nNCCL_PROTO=Simple\n#NCCL_NET=IB\n",
        "home/.nccl.conf": "NCCL_DEBUG=TRACE\nNCCL_ALGO=Ring\nexport NCCL_IB_DISABLE=1\n",
    }
    env = probed(tmp_path, files, {"NCCL_DEBUG": "INFO"}).env
    assert env == {"NCCL_DEBUG": "INFO", "NCCL_ALGO": "Ring", "NCCL_PROTO": "LL"}
    assert probed(tmp_path, files, {"NCCL_CONF_FILE": str(tmp_path / "absent")}).env["NCCL_ALGO"] == "Tree"


@linux_only
def test_this_host_agrees_with_psutil_and_the_kernel(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        machine = probe.probe_host(Target(writing_to(tmp_path / "not/yet"), {}))
        assert server.getsockname()[1] in machine.network.busy_ports
    assert (machine.unread, machine.memory.total) == (None, psutil.virtual_memory().total)
    assert 0 < machine.cpus <= len(os.sched_getaffinity(0)) and "lo" in machine.network.interfaces
    assert machine.shm.size in (psutil.disk_usage("/dev/shm").total, UNLIMITED)
    assert machine.disks[-1].writable and machine.disks[-1].free > 0


@linux_only
def test_a_real_ulimit_is_seen():
    import resource

    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 300))

    limits = json.loads(run_preflight("--format", "json", preexec_fn=lower).stdout)["machine"]["limits"]
    assert (limits["open_files"], limits["open_files_hard"]) == (200, 300)


def test_a_stalled_mount_or_a_broken_probe_costs_only_its_own_part(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(disks, "DISK_SECONDS", 0.05)
    monkeypatch.setattr(disks.shutil, "disk_usage", lambda path: released.wait())
    monkeypatch.setattr(probe, "probe_cpus", lambda *arguments: 1 / 0)
    machine = probe.probe_host(
        Target(writing_to(tmp_path), {}, sysroot=str(plant(tmp_path, {"proc/meminfo": meminfo()})))
    )
    probes = probe.Probes()
    assert probes.start("wsl", released.wait, "unknown", 0.05)() == "unknown" and "no answer" in probes.unread["wsl"]
    released.set()
    assert (machine.disks[0].free, machine.cpus, machine.memory.total) == (None, None, 64 * GiB)
    assert list(machine.unread) == ["cpus"]


@linux_only
def test_pipes_folders_and_loops_where_files_belong(tmp_path):
    plant(tmp_path, {"proc/self/status": {}, "proc/net": {}, "etc": {}})
    for name in ("proc/meminfo", "proc/net/tcp", "etc/nccl.conf"):
        os.mkfifo(tmp_path / name)
    (tmp_path / "proc/self/cgroup").symlink_to("cgroup")
    machine = probe.probe_host(Target(JobSpec(), {}, sysroot=str(tmp_path)))
    assert (machine.unread, machine.memory) == (None, Memory())


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_other_systems_give_what_applies(monkeypatch, platform):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.delattr(os, "sched_getaffinity", raising=False)
        if platform == "win32":
            patch.delattr(os, "getuid", raising=False)
            patch.setitem(sys.modules, "resource", None)
        machine = probe.probe_host(Target(JobSpec(), {}))
    assert (machine.unread, machine.platform, machine.shm, machine.memory.limit) == (None, platform, Shm(), None)
    assert machine.memory.total and machine.cpus


FILES = (
    *("proc/meminfo", "proc/self/cgroup", "proc/self/mountinfo", "proc/self/status", "proc/self/limits", "proc/stat"),
    *("proc/net/tcp", "proc/7/statm", "etc/hosts", "etc/nccl.conf", "etc/wsl.conf", "mnt/c/Users/me/.wslconfig"),
    *(f"sys/fs/cgroup/{name}" for name in ("memory.max", "memory.stat", "memory.current", "cpu.max", "pids.max")),
)
WORDS = [
    *meminfo().split(" "),
    *V2_MOUNT.split(" "),
    *" \n\0",
    "0::/",
    "-1",
    "0",
    "²",
    "9" * 5000,
    "0A",
    "root = /",
    "NCCL_A=",
]


@given(st.dictionaries(st.sampled_from(FILES), st.lists(st.sampled_from(WORDS)).map("".join) | st.binary(), max_size=6))
def test_garbled_files_break_no_probe(tmp_path_factory, files):
    machine = probed(tmp_path_factory.mktemp("root"), {"proc/sys/kernel/osrelease": WSL_KERNEL, **files})
    assert (machine.memory.available or 0) >= 0


def test_the_interfaces_are_those_that_psutil_finds():
    ours = addresses.interface_addresses()
    assert ours
    assert ours == {name: address.partition("%")[0] for name, address in addresses.from_psutil().items()}
