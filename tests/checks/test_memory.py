from dataclasses import replace

import pytest

from preflight.job.native import read_settings
from preflight.records.settings import Setting, Unmodelled
from preflight.records.spec import JobSpec
from preflight.records.units import GiB
from tests.support import CONFIG, JOB_FILE, SET, context_for, text_of, verdicts

LLAMA = {"model.path": "meta-llama/Llama-3.1-8B", "train.batch_size": 1}


def cached(gib, ranks=1):
    return {
        "launch.nproc": ranks,
        "dataset.cache": "ram",
        "dataset.samples": gib * 1024,
        "dataset.sample_bytes": "1MiB",
    }


def spec(job, source=JOB_FILE, **fields):
    return JobSpec(read_settings(job, source), sources=(source,), **fields)


def host(job, machine):
    return verdicts(job, machine)["memory.host"]


def test_a_cache_per_rank_fails_with_its_arithmetic_and_the_most_ranks_that_fit():
    verdict = host(cached(80, ranks=6), {"memory": {"total": "384GiB"}, "shm": {"size": "64MiB"}})
    assert verdict.status == "fail"
    assert "6 ranks × 80 GiB = 480 GiB" in text_of(verdict)
    changes = [fix.set for fix in verdict.fixes]
    assert {"dataset.cache": "none"} in changes
    assert any(change and change.get("launch.nproc") in (3, 4) for change in changes)
    assert {"dataset.cache": "shared"} not in changes, "it would overflow /dev/shm"


@pytest.mark.parametrize(
    ("runtime", "line"), [("docker", "--memory="), ("slurm", "#SBATCH --mem="), ("kubernetes", "limits: {memory:")]
)
def test_a_limit_is_raised_in_the_runtimes_own_words(runtime, line):
    verdict = host(cached(20), {"runtime": runtime, "memory": {"limit": "8GiB"}})
    assert verdict.status == "fail"
    assert [line in fix.paste for fix in verdict.fixes].count(True) == 1


def test_swap_turns_a_failure_into_a_warning():
    verdict = host(cached(20), {"memory": {"total": "16GiB", "swap": "32GiB"}})
    assert (verdict.status, "only with swap" in verdict.summary) == ("warn", True)


BUSY = {"memory": {"total": "64GiB", "available": "8GiB", "processes": [{"pid": 7, "name": "java", "memory": "50GiB"}]}}


def test_the_process_in_the_way_is_named():
    verdict = host(cached(20), BUSY)
    assert verdict.status == "fail"
    assert verdict.fixes[0].text == "wait for java (pid 7, 50 GiB) to end"


def test_a_snapshots_free_memory_only_warns():
    assert host(cached(20), BUSY | {"taken_at": "2026-01-01T00:00:00Z"}).status == "warn"
    assert host(cached(100), BUSY | {"taken_at": "2026-01-01T00:00:00Z"}).status == "fail"


def test_inside_a_rank_capacity_counts():
    assert host(spec(cached(20), local_rank=0), BUSY).status == "pass"


def test_a_job_that_describes_nothing_gets_its_room_and_a_pointer():
    verdict = host({"launch.nproc": 4}, {"memory": {"total": "64GiB"}})
    assert verdict.status == "warn"
    assert "each rank has 14." in verdict.summary
    assert "preflight measure" in text_of(verdict)


def test_unknown_ram_is_never_a_pass():
    assert host(cached(1), {"memory": {"total": None}}).status == "skip"


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_MEM_PER_NODE": "8192"},
        {"SLURM_MEM_PER_CPU": "1024", "SLURM_CPUS_ON_NODE": "8"},
        {"SLURM_MEM_PER_GPU": "4096", "SLURM_GPUS_ON_NODE": "2"},
    ],
)
def test_a_slurm_limit_without_a_cgroup_warns(variables):
    verdict = host(cached(20), {"env": {"SLURM_JOB_ID": "1", **variables}})
    assert (verdict.status, "may not be enforced" in text_of(verdict)) == ("warn", True)


def test_a_guess_alone_never_fails_a_job():
    job = spec(cached(100), source=CONFIG)
    assert host(job, {"memory": {"total": "16GiB"}}).status == "fail"
    guessed = replace(job, settings={**job.settings, "dataset.cache": Setting("ram", "guessed", CONFIG)})
    assert host(guessed, {"memory": {"total": "16GiB"}}).status == "warn"


def test_our_defaults_fail_our_own_format_only():
    job = {"model.params": "8B"}
    assert verdicts(job)["memory.gpu"].status == "fail"
    assert verdicts(spec(job, source=CONFIG))["memory.gpu"].status == "warn"


def test_what_is_not_modelled_widens_the_range():
    job = {"model.params": "8B"}
    plain = context_for(job).estimates.gpu
    wider = context_for(spec(job, unmodelled=(Unmodelled("tensor parallelism", low_factor=0.125),))).estimates.gpu
    assert plain.low / 8 < wider.low < plain.low / 7 and wider.high is None


def test_a_request_replaces_the_figure_before_submission_and_the_tighter_wins_inside():
    job = cached(20) | {"resources.memory": "64GiB"}
    assert host(job, {"memory": {"total": "8GiB"}}).status == "pass"
    assert host(job, {"memory": {"limit": "8GiB"}, "env": {"SLURM_JOB_ID": "1"}}).status == "fail"
    raised = host(cached(20) | {"resources.memory": "8GiB"}, {}).fixes[-1]
    assert raised.set["resources.memory"] > 20 * GiB


def test_a_login_node_finds_no_problem():
    node = {"login_node": True, "gpus": [], "memory": {"total": "4GiB"}, "driver": {"version": None, "cuda": None}}
    found = verdicts(cached(100, ranks=8) | {"model.params": "1B"}, node)
    assert [id for id, verdict in found.items() if verdict.problems and not verdict.is_undecided] == []
    assert "--machine" in text_of(found["job.config"])
    assert found["memory.host"].summary.startswith("needs")


def test_without_a_gpu_the_need_and_the_smallest_card_are_given():
    verdict = verdicts({"launch.device": "auto", "model.params": "1.5B"}, {"gpus": []})["memory.gpu"]
    assert verdict.status == "skip"
    assert "per GPU; nothing smaller than an RTX 5090" in verdict.summary


def test_adam_is_compared_with_adamw_only_where_someone_might_swap_them():
    job = LLAMA | {"launch.nproc": 2, "train.strategy": "fsdp", "train.precision": "bf16-true", "train.seq_len": 128}
    job |= {"optimizer.name": "adamw", "optimizer.impl": "fused"}

    def mentions_adam(gib):
        gpus = [{"memory": gib * GiB, "capability": "8.0", "count": 2}]
        return "Adam and AdamW" in text_of(verdicts(job, {"gpus": gpus})["memory.gpu"])

    assert [mentions_adam(gib) for gib in (16, 40, 80)] == [False, True, False]


def test_changes_are_combined_when_no_single_one_is_enough():
    job = {"launch.nproc": 2, "model.params": "8B", "train.precision": "bf16-mixed"}
    machine = {"gpus": [{"memory": "24GiB", "capability": "8.0", "count": 2}]}
    fix = verdicts(job, machine)["memory.gpu"].fixes[0]
    assert len(fix.set) > 1
    assert verdicts(job | fix.set, machine)["memory.gpu"].status != "fail"


def test_small_shm_gets_a_flag_and_the_most_workers_that_fit():
    job = {
        "train.batch_size": 4,
        "loader.num_workers": 8,
        "loader.sample_shape": [3, 640, 640],
        "loader.dtype": "uint8",
    }
    verdict = verdicts(job, {"shm": {"size": "64MiB"}, "runtime": "docker"})["memory.shm"]
    assert verdict.status == "warn"
    assert verdict.fixes[0].paste == "docker run --shm-size=1g ..."
    workers = verdict.fixes[1].set["loader.num_workers"]
    statuses = [
        verdicts(job | {"loader.num_workers": count}, {"shm": {"size": "64MiB"}})["memory.shm"].status
        for count in (workers, workers + 1)
    ]
    assert statuses[0] == "pass" != statuses[1]


def test_the_allocation_that_a_snapshot_was_taken_in_does_not_cap_a_job_script():
    job = {"launch.nproc": 2, "resources.memory": "200GiB", "dataset.cache": "ram"}
    job |= {"dataset.samples": 50, "dataset.sample_bytes": "1GiB"}
    script = JobSpec(read_settings(job, JOB_FILE), sources=(JOB_FILE,), scheduler="slurm")
    node = {"runtime": "slurm", "memory": {"limit": "4GiB"}, "env": {"SLURM_JOB_ID": "7"}}
    assert verdicts(script, node)["memory.host"].status == "fail"
    assert verdicts(script, node | {"taken_at": "2026-01-01T00:00:00Z"})["memory.host"].status == "pass"


def test_a_job_given_by_flags_alone_gets_its_fixes_as_flags():
    job = {"loader.num_workers": 4, "train.batch_size": 64, "loader.sample_shape": [3, 224, 224]}
    flags = JobSpec(read_settings(job | {"loader.dtype": "float32"}, SET), sources=(SET,))
    text = text_of(verdicts(flags, {"shm": {"size": "64MiB"}})["memory.shm"])
    assert "--set train.grad_accum=" in text
    assert "train.grad_accum:" not in text


def test_a_size_from_a_name_is_not_called_a_lower_bound():
    guessed = {"model.path": "acme/foo-70b-chat"}
    verdict = verdicts(guessed)["memory.gpu"]
    assert verdict.status == "warn" and verdict.summary.startswith("needs about ")
    assert "lower bound" not in text_of(verdict)
    assert verdicts(guessed | {"model.params": "7B"})["memory.gpu"].summary.startswith("needs at least ")


def test_a_dataset_that_is_not_here_does_not_make_an_unknown_job_pass():
    assert "model and dataset unknown" in host({"dataset.path": "/no/such/folder"}, None).summary


def test_a_dataset_that_alone_overflows_the_gpu_is_moved_to_ram():
    verdict = verdicts(cached(100) | {"dataset.cache": "gpu"})["memory.gpu"]
    assert verdict.status == "fail" and verdict.fixes[0].set == {"dataset.cache": "ram"}


def test_a_need_that_is_only_possible_is_said_once():
    summary = verdicts({"launch.nproc": 2}, {"shm": {"size": "64MiB"}})["memory.shm"].summary
    assert summary.startswith("may need up to ") and "at most" not in summary


def test_wsl_is_given_what_windows_can_spare_before_another_machine_is_advised():
    job = {"model.params": "7B", "model.load": "copy", "train.precision": "bf16-true"}
    verdict = host(job, {"memory": {"total": "15.5GiB"}, "wsl": {"host_memory": "32GiB"}})
    assert "memory=30GB" in text_of(verdict) and "use a machine" not in text_of(verdict)


def test_a_small_card_that_is_listed_first_fails_a_job_only_if_it_is_sure_to_get_a_rank():
    job = {"model.path": "gpt2-xl", "train.batch_size": 1, "train.seq_len": 512}
    cards = {"gpus": [{"name": "GTX 1650", "memory": "4GiB"}, {"name": "A100", "memory": "80GiB"}]}
    unsure = verdicts(job, cards)["memory.gpu"]
    assert unsure.status == "warn" and "CUDA_DEVICE_ORDER" in text_of(unsure)
    assert verdicts(job, cards | {"env": {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}})["memory.gpu"].status == "fail"
    assert verdicts(job | {"launch.nproc": 2}, cards)["memory.gpu"].status == "fail"


def test_a_paged_optimizer_that_overflows_is_said_to_run():
    job = {"model.params": "3B", "train.precision": "bf16-true", "optimizer.name": "paged_adamw"}
    verdict = verdicts(job, {"gpus": [{"memory": "24GiB"}]})["memory.gpu"]
    assert verdict.status == "warn" and verdict.summary.endswith("fits by paging")


@pytest.mark.parametrize(
    ("precision", "archs", "card"),
    [("fp32", ["sm_70", "sm_80"], "a T4"), ("fp32", ["sm_80"], "an L4"), ("bf16-mixed", ["sm_70", "sm_80"], "an L4")],
)
def test_the_larger_card_that_is_offered_can_run_the_job(precision, archs, card):
    job = {"model.path": "gpt2", "train.batch_size": 2, "train.seq_len": 512, "train.precision": precision}
    machine = {"gpus": [{"name": "Small", "memory": "2GiB", "capability": "8.6"}], "torch": {"archs": archs}}
    assert f"use a larger GPU: {card}" in text_of(verdicts(job, machine)["memory.gpu"])
