"""What parsing the training script shows."""

import os
from pathlib import Path
from textwrap import dedent

import pytest

from preflight.job import read_job
from preflight.records.request import Request
from tests.job.support import origin, values, warnings, write
from tests.support import context_for, text_of, verdicts

FORKING = """
    import torch
    import torch.multiprocessing as mp

    def work(rank):
        torch.cuda.set_device(rank)

    if __name__ == "__main__":
        BEFORE
        START
"""
FORK = 'mp.start_processes(work, nprocs=4, start_method="fork")'


def read(text=None, launcher=("python",)):
    if text is not None:
        write("train.py", text)
    return read_job(Request(command=(*launcher, "train.py"), machine="machine.yaml"))


def forking(before="pass", start=FORK):
    return read(dedent(FORKING).replace("BEFORE", before).replace("START", start))


def test_imports_that_always_run_are_told_from_those_that_may():
    write("model/__init__.py", "from . import field")
    write("model/field.py", "import tinycudann as tcnn\nimport model\ndef f():\n    import never_seen")
    text = """
        import os, torch.nn as nn
        from model import Field
        try:
            import apex
        except ImportError:
            import fallback
        if TYPE_CHECKING:
            import only_types
        def late():
            import flash_attn
        if __name__ == "__main__":
            import nvdiffrast.torch
    """
    facts = read(text).script
    assert set(facts.imports) == {"torch", "tinycudann", "nvdiffrast"}


def test_an_extension_that_the_script_imports_is_needed():
    machine = {"extensions": [{"name": "tinycudann", "archs": ["sm_90"]}]}
    assert verdicts(read("import tinycudann"), machine)["cuda.extensions"].status == "fail"
    assert verdicts(read("import torch"), machine)["cuda.extensions"].status != "fail"


def test_it_is_never_run():
    read("open('ran', 'w')")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "before",
    ["torch.cuda.is_available()", "torch.zeros(1, device='cuda:0')", "model.cuda()", "work(0)", "x.to('cuda')"],
)
def test_cuda_before_a_fork_is_named(before):
    spec = forking(before)
    assert spec.script.cuda_before_fork.startswith("train.py:")
    assert spec.script.cuda_before_fork in text_of(verdicts(spec)["dist.fork"])


@pytest.mark.parametrize(
    "before", ["pass", "torch.cuda.device_count()", "torch.cuda.manual_seed(0)", "d = torch.device('cuda')"]
)
def test_what_leaves_cuda_alone(before):
    spec = forking(before)
    assert values(spec, "launch.start_method", "launch.nproc") == ("fork", 4)
    assert spec.script.cuda_before_fork is None
    assert verdicts(spec)["dist.fork"].status == "warn"


def test_cuda_under_a_condition_is_a_guess():
    assert origin(forking("if debug: torch.cuda.init()"), "launch.start_method") == "guessed"


def test_asking_nvml_is_safe():
    forking("torch.cuda.is_available()")
    assert read(launcher=("PYTORCH_NVML_BASED_CUDA_CHECK=1", "python")).script.cuda_before_fork is None


def test_spawn_is_safe_and_gives_the_ranks():
    spec = forking("torch.cuda.init()", "mp.spawn(work, nprocs=torch.cuda.device_count())")
    assert (context_for(spec).job.launch.nproc, origin(spec, "launch.nproc")) == (8, "guessed")
    assert verdicts(spec)["dist.fork"].status == "pass"


@pytest.mark.parametrize(("python", "method"), [("3.11", "fork"), ("3.14", "forkserver")])
def test_a_process_follows_pythons_default(python, method):
    spec = forking(start="mp.Process(target=work, args=(0,)).start()")
    assert context_for(spec, {"python": {"version": python}}).job.launch.start_method == method


def test_a_chosen_start_method_holds_for_ranks_and_workers():
    spec = forking("mp.set_start_method('spawn')", "mp.Process(target=work).start()")
    assert values(spec, "launch.start_method", "loader.start_method") == ("spawn", "spawn")


def test_a_helper_process_is_no_rank():
    spec = read("import multiprocessing, torch\ntorch.cuda.init()\nmultiprocessing.Process(target=print).start()")
    assert spec.value("launch.start_method") is None


def test_under_a_launcher_forked_workers_are_no_forked_ranks():
    text = "import torch\ntorch.cuda.init()\ntorch.multiprocessing.set_start_method('fork')"
    spec = read(text, ("torchrun", "--nproc_per_node=2"))
    assert values(spec, "launch.start_method", "loader.start_method") == ("exec", "fork")
    assert verdicts(spec)["dist.fork"].status == "pass"


def test_a_script_that_knows_only_gloo_trains_on_the_cpu():
    text = "import torch.distributed as dist\ndist.init_process_group('gloo')"
    assert values(read(text), "launch.backend", "launch.device") == ("gloo", "cpu")
    assert read(text + "\nmodel.cuda()").value("launch.device") == "cuda"


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("def f(:", "line 1"),
        ("x = 1\n" * 200_000, "larger than"),
        ("\0", "not text"),
        ("x = " + "(" * 5000 + ")" * 5000, "line 1"),
        ("x = " + "-" * 100_000 + "1", "nested too deeply"),
    ],
    ids=["broken", "huge", "binary", "brackets", "deep"],
)
def test_a_script_that_cannot_be_parsed_is_only_noted(text, why):
    spec = read(text)
    assert spec.script is None
    assert why in spec.notes[0].text


def test_a_missing_script_or_a_pipe_is_a_warning():
    assert "no such file" in warnings(read())[0]
    os.mkfifo("train.py")
    assert "not a regular file" in warnings(read())[0]


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("import torch\nmodel = build().cuda()", "fail"),
        ("import torch\ndevice = 'cuda' if torch.cuda.is_available() else 'cpu'", "warn"),
        ("from transformers import Trainer", "warn"),
    ],
)
def test_without_a_gpu_a_bare_command_fails_only_if_its_script_asks_for_cuda(text, status):
    assert verdicts(read(text, ("torchrun", "--nproc_per_node=2")), {"gpus": []})["cuda.devices"].status == status


@pytest.mark.parametrize(
    "line", ["from torch.utils.tensorboard import SummaryWriter", "import torch.utils.tensorboard"]
)
def test_torchs_summary_writer_needs_tensorboard(line):
    assert "tensorboard" in read(line).script.imports


def test_a_script_that_is_run_by_itself_is_named_once():
    write("train.py", "import torch")
    spec = read_job(Request(command=("./train.py",), machine="machine.yaml"))
    assert [str(source) for source in spec.sources] == ["train.py"]


@pytest.mark.parametrize(("side", "is_decided"), [(32, False), (128, True)])
def test_a_network_for_small_images_may_be_the_scripts_own_version(side, is_decided):
    write("train.py", "import torch")
    flags = f"--arch resnet152 --image_size {side} --batch_size {4096 * 32**2 // side**2}".split()
    found = verdicts(read_job(Request(command=("python", "train.py", *flags), machine="machine.yaml")))["memory.gpu"]
    assert (found.status == "pass") == is_decided, found.summary


def test_a_config_that_lies_in_a_subfolder_is_pointed_out():
    write("train.py", "import torch")
    write("models/small.yaml", "depth: 3")
    spec = read_job(Request(command=("python", "train.py", "--cfg", "small.yaml"), machine="machine.yaml"))
    assert [note.fix for note in spec.notes if note.is_undecided] == ["if models/small.yaml is meant, write that path"]
