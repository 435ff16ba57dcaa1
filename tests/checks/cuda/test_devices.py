import pytest

from tests.checks.cuda import JOB, NO_GPU, cards, foreign, judged, problems
from tests.support import text_of

V100 = {"gpus": [cards("Tesla V100", "7.0", 2)]}
MIG = {"gpus": [cards("A100", "8.0", mig=[{"uuid": "MIG-a", "memory": "10GiB"}, {"uuid": "MIG-b"}])]}


@pytest.mark.parametrize("job", [None, {"launch.nproc": 8}, foreign()])
def test_a_healthy_machine_has_no_problem(job):
    assert problems(job) == {}


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (None, {}),
        ({"launch.device": "auto", "launch.nproc": 6}, {}),
        ({"launch.device": "cpu"}, {}),
        (foreign(), {"cuda.devices": "warn"}),
        (foreign(guessed={"launch.device": "cuda"}), {"cuda.devices": "warn"}),
        (foreign({"launch.device": "cuda"}), {"cuda.devices": "fail"}),
        (JOB, {"cuda.devices": "fail"}),
    ],
)
def test_lacking_a_gpu_fails_only_a_job_that_certainly_needs_one(job, expected):
    assert problems(job, NO_GPU) == expected


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"runtime": "docker"}, "--gpus all"),
        ({"runtime": "kubernetes"}, "nvidia.com/gpu: 2"),
        ({"runtime": "slurm"}, "#SBATCH --gpus-per-node=2"),
        ({"wsl": {"version": 2}}, "in Windows"),
    ],
)
def test_the_cure_for_no_gpu_is_in_the_runtimes_words(machine, words):
    assert words in text_of(judged("devices", {"launch.nproc": 2}, NO_GPU | machine))


@pytest.mark.parametrize("job", [{"launch.nproc": 8}, {"launch.nproc": 8, "launch.device": "auto"}])
@pytest.mark.parametrize("read", [dict, foreign])
def test_more_ranks_than_gpus_fail_with_a_fix(job, read):
    verdict = judged("devices", read(job), V100)
    assert (verdict.status, verdict.fixes[0].set) == ("fail", {"launch.nproc": 2})


@pytest.mark.parametrize(
    "job",
    [
        foreign({}, {"launch.nproc": 8}),
        foreign({"launch.nproc": 2}, {"resources.gpus": 1}),
        {"launch.nproc": 8, "launch.backend": "gloo"},
    ],
)
def test_a_guessed_count_and_ranks_that_may_share_a_gpu_warn(job):
    assert judged("devices", job, V100).status == "warn"


@pytest.mark.parametrize("wanted", ["", "-1", "8", "all", "0,0", "0,1"])
def test_hidden_gpus_are_blamed_on_the_variable(wanted):
    verdict = judged("devices", {"launch.nproc": 4}, {"env": {"CUDA_VISIBLE_DEVICES": wanted}})
    assert verdict.status == "fail"
    assert "unset CUDA_VISIBLE_DEVICES" in text_of(verdict)


@pytest.mark.parametrize(("wanted", "status"), [("", "skip"), ("-1", "skip"), ("all", "warn")])
def test_without_a_job_only_a_mistaken_list_is_mentioned(wanted, status):
    assert judged("devices", None, {"env": {"CUDA_VISIBLE_DEVICES": wanted}}).status == status


def test_a_list_that_the_launch_fills_in_is_unknown():
    assert problems({"launch.nproc": 4, "launch.env": {"CUDA_VISIBLE_DEVICES": "$GPUS"}}) == {}


def test_a_running_rank_may_see_only_its_own_gpu():
    machine = {"gpus": [cards("A100", "8.0")], "env": {"CUDA_VISIBLE_DEVICES": "0"}}
    for launcher, status in (("srun", "pass"), ("torchrun", "fail")):
        job = foreign({"launch.nproc": 8, "launch.launcher": launcher}, local_rank=3)
        assert judged("devices", job, machine).status == status


def test_mig_gives_a_process_one_instance():
    assert judged("devices", JOB, MIG).status == "pass"
    verdict = judged("devices", {"launch.nproc": 2}, MIG)
    assert verdict.status == "fail"
    assert "MIG" in text_of(verdict)
    assert "no instance" in judged("devices", JOB, {"gpus": [cards("A100", "8.0", mig=[])]}).summary


def test_a_login_node_fails_only_what_the_job_itself_gets_wrong():
    login = NO_GPU | {"login_node": True, "torch": {"cuda": None}}
    job = {"launch.nproc": 8, "requires.libraries": ["libnvoptix.so.1"], "requires.extensions": ["apex"]}
    assert set(problems(job, login).values()) == {"warn"}
    verdict = judged("devices", job | {"resources.gpus": 4}, login)
    assert verdict.status == "fail"
    assert [fix.set for fix in verdict.fixes] == [{"launch.nproc": 4}, {"resources.gpus": 8}]


@pytest.mark.parametrize(
    ("machine", "status", "word"),
    [
        ({"accelerator": "amd", "torch": {"flavour": "rocm", "cuda": None}}, "skip", "AMD"),
        ({"torch": {"flavour": "rocm", "cuda": None}}, "skip", "AMD"),
        ({"accelerator": "amd"}, "warn", "ROCm"),
        ({"accelerator": "apple", "platform": "darwin", "torch": {"cuda": None}}, "warn", "mps"),
    ],
)
def test_other_makers_get_an_honest_word_and_no_failure(machine, status, word):
    job = {"launch.nproc": 8, "requires.libraries": ["libnvoptix.so.1"]}
    verdict = judged("devices", job, NO_GPU | machine)
    assert verdict.status == status
    assert word in text_of(verdict)
    assert "fail" not in problems(job, NO_GPU | machine).values()
    assert problems(None, NO_GPU | machine) == {}


@pytest.mark.parametrize(
    ("job", "machine", "status", "fix"),
    [
        ({"train.precision": "bf16-mixed"}, V100, "warn", {"train.precision": "fp16-mixed"}),
        ({"train.precision": "bf16-mixed"}, V100 | {"torch": {"version": "2.1.2"}}, "fail", None),
        ({"train.precision": "bf16-true"}, V100 | {"torch": {"version": "2.1.2"}}, "warn", None),
        ({"train.attention": "flash"}, V100, "fail", {"train.attention": "sdpa"}),
        (foreign(guessed={"train.precision": "bf16-true"}), V100, "warn", None),
        ({"train.compile": True}, {"gpus": [cards("P100", "6.0")]}, "fail", {"train.compile": False}),
        ({"train.compile": True, "train.precision": "fp16-mixed"}, V100, "pass", None),
    ],
)
def test_an_old_gpu_lacks_what_the_job_asks_for(job, machine, status, fix):
    verdict = judged("devices", job, machine)
    assert verdict.status == status
    assert fix is None or verdict.fixes[0].set == fix


def test_a_silent_machine_file_passes_nothing():
    silent = dict.fromkeys(("gpus", "driver", "torch", "extensions"))
    for id in ("devices", "driver", "arch", "extensions", "jit", "libraries", "health"):
        assert judged(id, JOB, silent).status == "skip"
