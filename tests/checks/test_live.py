"""How the outcomes of `--live` are judged."""

from dataclasses import replace

import pytest

from preflight import engine
from preflight.job.native import read_settings
from preflight.records.live import Outcome
from preflight.records.spec import JobSpec
from tests.support import JOB_FILE, facts_for, text_of

BUSY = "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"
NO_MODULE = "ModuleNotFoundError: No module named 'torch'"


def judged(outcomes, job=None, machine=None):
    checks = engine.report_on(facts_for(job, machine)._replace(live=tuple(outcomes))).checks
    return next(verdict for verdict in checks if verdict.id == f"live.{outcomes[0].test}")


def spec(settings, origin="stated", **fields):
    read = {key: setting._replace(origin=origin) for key, setting in read_settings(settings, JOB_FILE).items()}
    return JobSpec(read, sources=(JOB_FILE,), **fields)


def gpus(broken, state="wrong", message="3 values are wrong"):
    working = [Outcome("gpu", str(number), "ok", "A100") for number in range(8)]
    return [one._replace(state=state, message=message) if int(one.subject) in broken else one for one in working]


@pytest.mark.parametrize(
    ("job", "status"), [(None, "fail"), ({"launch.nproc": 8}, "fail"), ({"launch.nproc": 4}, "warn")]
)
def test_a_broken_gpu_fails_unless_the_job_leaves_it_alone(job, status):
    verdict = judged(gpus([5]), job)
    assert (verdict.status, verdict.summary) == (status, "GPU 5: 3 values are wrong")
    assert "CUDA_VISIBLE_DEVICES" in text_of(verdict)


def test_the_same_error_on_every_gpu_is_one_finding():
    verdict = judged(gpus(range(8), "error", "CUDA error: no kernel image is available"))
    assert len(verdict.findings) == 1
    assert "holds code for this GPU" in text_of(verdict)


def test_a_busy_gpu_fails_only_a_job_that_is_yet_to_start():
    job, outcomes = spec({"launch.nproc": 8}), gpus([1], "error", BUSY)
    assert judged(outcomes, job).status == "fail"
    assert judged(outcomes, replace(job, local_rank=0)).status == "warn"
    assert judged(outcomes).status == "warn"


@pytest.mark.parametrize(("guessed", "status"), [(True, "warn"), (False, "fail")])
def test_torch_missing_from_a_guessed_interpreter_only_warns(guessed, status):
    verdict = judged([Outcome("imports", "torch", "error", NO_MODULE)], machine={"python": {"guessed": guessed}})
    assert verdict.status == status
    assert "--python" in text_of(verdict)


def test_nothing_fails_in_an_interpreter_that_a_wrapper_will_replace():
    job, crash = spec({"launch.nproc": 2}, python_wrapper="uv run"), Outcome("imports", "torch", "crash", "SIGSEGV")
    assert judged([crash], job, {"python": {"guessed": True}}).status == "warn"
    assert judged([crash], job, {"python": {"guessed": False}}).status == "fail"


@pytest.mark.parametrize(("origin", "status"), [("stated", "fail"), ("guessed", "warn")])
@pytest.mark.parametrize(
    ("outcome", "settings"),
    [
        (Outcome("imports", "apex", "crash", "killed by SIGSEGV"), {"requires.extensions": ["apex"]}),
        (Outcome("allreduce", "nccl", "hang", "no answer in 90 s"), {"launch.nproc": 2}),
        (Outcome("loader", "fork", "error", "Bus error"), {"loader.num_workers": 2}),
    ],
)
def test_a_guess_never_fails(outcome, settings, origin, status):
    assert judged([outcome], spec(settings, origin)).status == status


def test_a_broken_loader_only_warns_a_job_without_workers():
    assert judged([Outcome("loader", "fork", "error", "Bus error")], {"launch.nproc": 1}).status == "warn"


@pytest.mark.parametrize(
    ("outcome", "cure"),
    [
        (Outcome("allreduce", "nccl", "hang", "no answer in 90 s"), "NCCL_P2P_DISABLE=1"),
        (Outcome("allreduce", "nccl", "hang", "no answer in 90 s"), "PREFLIGHT_LIVE_SECONDS"),
        (Outcome("allreduce", "nccl", "error", "failed", ("while creating /dev/shm/nccl-a",)), "--shm-size"),
        (Outcome("loader", "fork", "error", "OSError: Too many open files"), "ulimit -n"),
        (Outcome("loader", "fork", "hang", "no answer", ("OSError: AF_UNIX path too long",)), "TMPDIR=/tmp"),
        (Outcome("gpu", "0", "error", "The NVIDIA driver on your system is too old"), "update the NVIDIA driver"),
    ],
)
def test_the_fix_follows_the_message(outcome, cure):
    assert cure in text_of(judged([outcome]))


def test_a_long_message_is_cut_in_the_row_and_whole_below_it():
    verdict = judged([Outcome("imports", "torch", "error", message := "ImportError: " + "libcudnn " * 20)])
    assert len(verdict.summary) <= 55
    assert message in verdict.details


def test_the_row_keeps_the_first_sentence():
    message = "RuntimeError: Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU"
    assert judged(gpus([0], "error", message)).summary == "GPU 0: Found no NVIDIA driver on your system"
