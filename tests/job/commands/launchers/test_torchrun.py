"""The torchrun reader, against torch's own parser."""

import os
import shlex
import sys
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.job.commands.launchers import split_command, torchrun
from preflight.job.commands.reader import read_command
from preflight.job.scope import Scope
from tests.job.support import command, line_for, origin, values, warnings, write
from tests.support import context_for

OPTIONS = {
    "nproc-per-node": ["1", "2", "6"],
    "nnodes": ["1", "2", "2:4"],
    "node-rank": ["0", "1"],
    "master-addr": ["node-1", "10.0.0.5"],
    "master-port": ["29500", "1234"],
    "rdzv-backend": ["static", "c10d"],
    "rdzv-endpoint": ["node-2:777", "[::1]:888"],
    "rdzv-id": ["7"],
    "max-restarts": ["3"],
    "role": ["train.py"],
    "tee": ["3"],
    "start-method": ["fork", "spawn"],
    "standalone": [None],
    "module": [None],
}


@pytest.fixture(scope="module")
def run():
    return pytest.importorskip("torch.distributed.run")


@st.composite
def launches(draw):
    words, environment = [], {}
    for name in draw(st.lists(st.sampled_from(list(OPTIONS)), max_size=7)):
        value = draw(st.sampled_from(OPTIONS[name]))
        flag = "--" + draw(st.sampled_from([name, name.replace("-", "_")]))
        way = draw(st.sampled_from(["variable", "equals", "space"]))
        if way == "variable":
            environment["PET_" + name.upper().replace("-", "_")] = value or draw(st.sampled_from("01"))
        else:
            words += [flag] if value is None else [f"{flag}={value}"] if way == "equals" else [flag, value]
    own = draw(st.lists(st.sampled_from(["--nnodes=9", "--lr", "3", "-m", "other.py"]), max_size=3))
    return [*words, "train.py", *own], environment


def what_torch_starts(run, words, environment):
    with mock.patch.dict(os.environ, environment), mock.patch.object(run, "elastic_launch") as launch:
        with mock.patch.object(run, "_get_logs_specs_class"), mock.patch("torch.multiprocessing._set_thread_name"):
            run.run(run.parse_args(words))
        return launch.call_args.kwargs["config"], launch.return_value.call_args.args


@settings(max_examples=200)
@given(launches())
def test_agrees_with_torch(run, launch):
    words, environment = launch
    config, arguments = what_torch_starts(run, words, environment)
    ours = torchrun.read(words, Scope(environment))
    assert values(ours.spec, "launch.nproc", "launch.nnodes") == (config.nproc_per_node, config.min_nodes)
    assert ("-u", *ours.program) == arguments
    host, _, port = config.rdzv_endpoint.rpartition(":")
    if origin(ours.spec, "launch.master_port") == "stated":
        assert ours.spec.value("launch.master_port") == int(port)
    if port not in ("", "0"):
        assert values(ours.spec, "launch.master_addr", "launch.master_port") == (host.strip("[]"), int(port))


def test_knows_which_of_torchs_options_take_a_value(run):
    for action in run.get_args_parser()._actions:
        for flag in action.option_strings:
            words = [flag, *(["x"] if action.nargs != 0 else []), "trainer", "--nnodes=3"]
            assert torchrun.read(words, Scope()).program[-2:] == ("trainer", "--nnodes=3"), flag
            assert "x" not in torchrun.read(words, Scope()).program, flag


def test_the_legacy_launcher_with_no_config():
    spec = command("python -m torch.distributed.launch --nproc_per_node 6 train.py --batch_size=24")
    job = context_for(spec).job
    assert (job.launch.nproc, job.train.batch_size, job.launch.script) == (6, 24, "train.py")
    assert line_for(spec, "launch.nproc", 4) == "--nproc_per_node 4"


@pytest.mark.parametrize(
    "start",
    [
        "torchrun",
        "/venv/bin/torchrun",
        "python3.11 -u -W ignore -m torch.distributed.run",
        "python -um torch.distributed.run",
        "python -mtorch.distributed.run",
        "python /venv/bin/torchrun",
    ],
)
def test_ways_to_start_it(start):
    assert command(f"{start} --nproc 3 train.py").value("launch.nproc") == 3


@pytest.mark.parametrize(("count", "gpus", "ranks"), [("gpu", 8, 8), ("auto", 8, 8), ("cpu", 8, 64), ("auto", 0, 64)])
def test_counts_that_depend_on_the_machine(count, gpus, ranks):
    machine = {} if gpus else {"gpus": []}
    assert context_for(command(f"torchrun --nproc-per-node {count} train.py"), machine).job.launch.nproc == ranks


@pytest.mark.parametrize("options", ["--nproc_per_node $GPUS", "$OPTIONS"])
def test_a_count_that_only_the_run_knows_is_a_guess(options):
    spec = command(f"torchrun {options} train.py")
    assert (origin(spec, "launch.nproc"), spec.value("launch.script")) == ("guessed", "train.py")
    assert "guess" in warnings(spec)[0]


def test_a_bad_count_is_pointed_out():
    assert "'six'" in warnings(command("torchrun --nproc_per_node six train.py"))[0]


def test_the_start_method_counts_only_with_run_path():
    assert command("torchrun --start-method fork train.py").value("launch.start_method") == "exec"
    assert command("torchrun --start-method fork --run-path train.py").value("launch.start_method") == "fork"


def test_a_new_port_goes_into_the_endpoint():
    spec = command("torchrun --rdzv_backend c10d --rdzv_endpoint head train.py")
    assert spec.value("launch.master_port") == 29400
    assert line_for(spec, "launch.master_port", 29401) == "--rdzv_endpoint head:29401"


def test_a_module_is_found_as_a_script():
    write("package/train.py")
    assert command("torchrun -m package.train").value("launch.script") == "package/train.py"


def test_one_ranks_command():
    rank = split_command(shlex.split(f"A=1 uv run {sys.executable} -m torch.distributed.launch --nproc 2 t.py -x"))
    assert rank == (sys.executable, {"A": "1"}, ("t.py", "-x"), "--local-rank", ("uv", "run"))
    assert split_command(shlex.split("python -m torch.distributed.launch --use_env t.py")).local_rank_flag is None


VOCABULARY = """torchrun python -m -c torch.distributed.launch accelerate launch deepspeed tune run axolotl train
    llamafactory-cli srun sbatch env uv docker mpirun bash preflight -- - --nproc_per_node --num_processes --config
    --config_file --include --gres --mem --ntasks -N -n --gpus --shm-size -e -v --rdzv_endpoint --launcher --wrap
    --hostfile --num_machines --gpu_ids 0 1 -1 2:4 99999999999999999999 $X A=1 = train.py a.yaml x.sh ² : , /"""
WORDS = st.sampled_from(VOCABULARY.split())


@settings(max_examples=200)
@given(st.lists(WORDS | st.text(st.characters(exclude_characters="\0", codec="utf-8"), max_size=4), max_size=9))
def test_any_words_can_be_read(words):
    spec = read_command(words, Scope())
    assert spec.sources
    assert context_for(spec).job.launch.nproc >= 1
