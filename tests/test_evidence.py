"""What may fail a job: proven rules in their range, nothing after unseen code, and nothing that a run got past."""

import os
import sys
from dataclasses import replace

import pytest

from preflight import Result, engine
from preflight.judge import Selection, judge
from preflight.plugins import Check
from preflight.records.measurement import Changes, Fingerprint, GpuUse, Measurement, RunOutcome
from preflight.records.model import WeightsFile
from preflight.records.sizes import Sizes
from preflight.records.source import Source
from tests.checks.cuda import foreign
from tests.job.support import command, scratch_folder, write  # noqa: F401
from tests.support import context_for, facts_for, run_preflight, text_of, verdicts


@pytest.mark.parametrize(
    ("check", "rule", "framework", "version", "status"),
    [
        ("site.mine", None, "trl", None, "fail"),
        ("job.settings", None, "trl", "1.0", "warn"),
        ("job.settings", "fact", "trl", None, "fail"),
        ("job.settings", "no-such-rule", "trl", "1.0", "warn"),
        ("job.settings", "generations", "trl", "1.0", "fail"),
        ("job.settings", "generations", "swift", "1.0", "warn"),
        ("job.settings", "generations", "trl", "0.14.0", "warn"),
        ("job.settings", "generations", "trl", "9.0", "warn"),
        ("job.settings", "generations", "trl", None, "warn"),
        ("job.settings", "group-size", "trl", None, "fail"),
        ("job.slurm", "torchrun-nodes", "trl", None, "warn"),
    ],
)
def test_a_rule_fails_a_job_only_where_it_is_known(check, rule, framework, version, status):
    ctx = context_for({"train.framework": framework}, {"packages": {"trl": version}})
    verdict = judge(ctx, [Check(check, lambda ctx: Result.fail("refused", rule=rule))], Selection())[0]
    assert (verdict.status, "only a warning" in text_of(verdict)) == (status, status == "warn")


def test_no_fix_leads_into_a_rule_that_only_warns():
    job = foreign({"launch.nproc": 8, "train.tensor_parallel": 8, "model.path": "gpt2"})  # 6 would divide its heads
    assert [fix.set for fix in verdicts(job)["job.settings"].fixes] == [None]


TROUBLE = {
    "imports": {"missing": ["mine"]},
    "network": {"busy_ports": [1234]},
    "env": {"NCCL_SOCKET_IFNAME": "none0"},
}


@pytest.mark.parametrize(
    ("before", "status"),
    [
        ("set -e; cd .; mkdir -p out; echo $(date) >&2; nvidia-smi -L | wc -l > /dev/null", "fail"),
        ("cp a b", "warn"),
        ("echo 'x = 1' >> mine.py", "warn"),
        ("X=$(./prepare)", "warn"),
        ("cat pids | xargs kill", "warn"),
        ("if [ -f pid ]; then (kill 1234); fi", "warn"),
        ("source /cluster/env.sh", "warn"),
        ("module load nccl", "warn"),
    ],
)
def test_a_command_that_was_not_followed_may_have_changed_the_machine(before, status):
    write("run.py", "import mine\n")
    write("inner.sh", "torchrun --nproc_per_node 2 --master_port 1234 run.py\nrm -r out\n")
    write("job.sh", f"{before}\nbash inner.sh\n")
    found = verdicts(command("bash job.sh"), TROUBLE)
    assert (found["python.packages"].status, found["dist.rendezvous"].status) == (status, status)


@pytest.mark.parametrize(("between", "status"), [("echo", "fail"), ("source /cluster/env.sh", "warn")])
def test_an_unread_file_may_set_any_variable(between, status):
    write("job.sh", f"RANKS=16\n{between}\ntorchrun --nproc_per_node $RANKS train.py\n")
    assert verdicts(command("bash job.sh"))["cuda.devices"].status == status


@pytest.mark.parametrize(
    ("before", "status"),
    [
        ("os.environ['A'] = '1'; print(torch.__version__); torch.backends.cudnn.benchmark = True", "fail"),
        ("os.system('make')", "warn"),
        ("def prepare():\n    subprocess.run(['make'])\nprepare()", "warn"),
        ("open('numpy.py', 'w').write('')", "warn"),
        ("import helper; helper.prepare()", "warn"),
    ],
)
def test_a_call_that_was_not_followed_may_have_done_the_same(before, status):
    start = "torch.distributed.init_process_group('nccl'); torch.zeros(1).cuda()"
    write("run.py", f"import os, subprocess, torch\n{before}\nimport numpy\n{start}\n")
    found = verdicts(command("torchrun --nproc_per_node 2 run.py"), TROUBLE | {"imports": {"missing": ["numpy"]}})
    assert (found["python.packages"].status, found["dist.nccl"].status) == (status, status)


@pytest.mark.parametrize(
    ("before", "status"),
    [
        ("import numpy", "fail"),
        ("torch.load = functools.partial(torch.load, weights_only=False)", "warn"),
        ("setattr(torch, 'load', print)", "warn"),
        ("import patches", "warn"),
    ],
)
def test_unseen_code_may_have_replaced_torch_load(before, status):
    write("model.pt")
    write("run.py", f"import functools, torch\n{before}\nckpt = torch.load('model.pt')\n")
    sizes = Sizes(checkpoint=WeightsFile("torch", 0, 0, None, None, ("argparse.Namespace",)))
    report = engine.report_on(facts_for(command("python run.py"))._replace(sizes=sizes))
    assert next(one.status for one in report.checks if one.id == "job.settings") == status


@pytest.mark.parametrize(
    "registers",
    [
        "class Base:\n    def __init_subclass__(cls): NAMES.append(cls.__name__)\nclass B(Base): pass",
        "def register(made): NAMES.append(made.__name__)\n@register\ndef B(): pass",
        "def register(made): NAMES.append(made.__name__)\n@register\nclass B: pass",
    ],
)
def test_unseen_code_may_have_added_a_choice(registers):
    parse = "p = argparse.ArgumentParser(); p.add_argument('--model', choices=NAMES); p.parse_args()"
    write("run.py", f"import argparse\nNAMES = ['a']\n{registers}\n{parse}\n")
    assert verdicts(command("python run.py --model B"))["job.script"].status == "warn"


RAN = Measurement(outcome=RunOutcome(finished=True, steps=3), gpu=GpuUse(allocated=1))
KEPT = replace(RAN, source=Source("measurement", "the cache"))
LOCAL = {"python": {"path": "/venv/bin/python"}}


@pytest.mark.parametrize(
    ("run", "machine", "start", "step"),
    [
        (RAN, LOCAL, "pass", "pass"),
        (KEPT, LOCAL, "pass", "pass"),
        (replace(RAN, gpu=GpuUse()), LOCAL, "pass", "fail"),
        (Measurement(), LOCAL, "fail", "fail"),
        (replace(KEPT, changes=Changes(edits=("run.py",))), LOCAL, "fail", "fail"),
        (replace(KEPT, changes=Changes(surroundings=("trl (1.0 to 1.1)",))), LOCAL, "fail", "fail"),
        (replace(KEPT, fingerprint=Fingerprint(libraries={"mine": "1"})), LOCAL, "fail", "fail"),
        (RAN, LOCAL | {"taken_at": "2026-01-01T00:00:00Z"}, "fail", "fail"),
    ],
)
def test_a_run_clears_what_it_got_past(run, machine, start, step):
    write("run.py", "import mine\n")
    spec = command("torchrun --nproc_per_node 2 --master_port 1234 run.py")
    half = {"train.framework": "trl", "train.grad_scaler": True, "train.strategy": "ddp"}
    half |= {"model.dtype": "float16", "model.method": "full"}
    spec = replace(spec, settings=spec.settings | foreign(half).settings)
    report = engine.report_on(facts_for(spec, TROUBLE | machine)._replace(measurement=run))
    found = {verdict.id: verdict.status for verdict in report.checks}
    assert (found["python.packages"], found["job.settings"]) == (start, step)
    assert found["dist.rendezvous"] != "pass"  # no run opens the real port
    assert found["dist.nccl"] != "pass"


def test_the_module_main_is_always_there():
    write("run.py", "import __main__\n")
    assert command("python run.py").script.imports == ()


def test_lightning_s_nodes_need_a_place_to_meet():
    write("run.py", "import lightning\nlightning.Trainer(devices=2, num_nodes=2).fit(None)\n")
    assert "waits for 2 nodes" in verdicts(command("python run.py"))["dist.rendezvous"].summary
    assert verdicts(command("MASTER_ADDR=node0 NODE_RANK=0 python run.py"))["dist.rendezvous"].status != "warn"


# A release of TRL in small, with other names and defaults than today's.
OLD_TRL = {
    "torch/__init__.py": "",
    "trl-0.15.0.dist-info/METADATA": "Name: trl\n",
    "trl/__init__.py": "if TYPE_CHECKING:\n    from .parts import ModelConfig, SFTConfig, SFTTrainer\n",
    "trl/scripts/sft.py": "from trl import ModelConfig, SFTConfig\ndataclass_types = (SFTConfig, ModelConfig)\n",
    "trl/scripts/grpo.py": "from trl.parts import Grouped, ModelConfig\ndataclass_types = (Grouped, ModelConfig)\n",
    "trl/parts.py": """
        raise SystemExit("it was imported")
        @dataclass
        class Base:
            per_device_train_batch_size: int = field(default=2, metadata={"help": "..."})
            gradient_accumulation_steps: int = 1
            gradient_checkpointing: bool = False
            bf16: bool = False
        @dataclass
        class SFTConfig(Base):
            max_seq_length: int = 512
        @dataclass
        class ModelConfig:
            model_name_or_path: str = None
            torch_dtype: str = None
        @dataclass
        class Grouped(Base):
            num_generations: int = 4
            max_completion_length: int = 100
            max_prompt_length: int = 512
            beta: float = 0.04
        class SFTTrainer:
            def __init__(self, model, args=None): ...
    """,
}


@pytest.fixture
def installed():
    """Return a function that gives the context of a command beside that release."""
    from preflight.machine.software.arguments import read_arguments
    from preflight.machine.software.environment import read_environment

    def context(line):
        spec = command(line)
        environment = read_environment(sys.executable, {"PYTHONPATH": os.path.abspath("site")}, [])
        arguments, missing = read_arguments(spec.library_uses, environment, ())
        machine = {"imports": {"arguments": arguments, "missing_names": list(missing)}, "packages": {"trl": "0.15.0"}}
        return context_for(spec, machine), verdicts(spec, machine)["job.settings"]

    for name, text in OLD_TRL.items():
        write(f"site/{name}", text)
    return context


SFT = "python -m trl.scripts.sft --model_name_or_path gpt2"


def test_the_installed_defaults_count(installed):
    train = installed(SFT)[0].job.train
    assert (train.batch_size, train.seq_len, train.activation_checkpointing, train.precision) == (2, 512, False, "fp32")
    assert installed(f"{SFT} --max_seq_length 64 --bf16")[0].job.train.precision == "bf16-mixed"


@pytest.mark.parametrize(
    ("version", "value", "is_certain"), [("0.21", False, True), ("0.22", True, True), (None, True, False)]
)
def test_a_default_that_has_changed_follows_the_version_or_is_a_guess(version, value, is_certain):
    job, key = context_for(command(SFT), {"packages": {"trl": version}}).job, "train.activation_checkpointing"
    assert (job.value(key), job.is_certain(key)) == (value, is_certain)


def test_so_do_those_of_a_trainer_that_generates(installed):
    grpo = SFT.replace("sft", "grpo") + " --max_prompt_length 50"
    job = installed(grpo)[0].job
    assert (job.generation.group_size, job.train.seq_len, job.models.reference) == (4, 150, "same")
    job = installed(f"{grpo} --beta 0 --max_completion_length 10")[0].job
    assert (job.train.seq_len, job.models.reference) == (60, "none")


def test_fixes_use_the_installed_names_or_are_not_offered(installed):
    ctx = installed(SFT)[0]

    def line(key, value):
        return ctx.job.spellings[key](value, ctx.what_if({key: value}).job)

    assert line("train.seq_len", 256) == "--max_seq_length 256"
    assert "--torch_dtype bfloat16" in line("train.precision", "bf16-true")
    assert line("train.loss", "fused") is None


@pytest.mark.parametrize(
    ("script", "status", "said"),
    [
        ("from trl import SFTConfig\nSFTConfig(max_length=8)", "fail", "max_seq_length"),
        ("import trl\ntrl.SFTTrainer('gpt2', bf16=True)", "fail", "give bf16 to SFTConfig instead"),
        ("from trl import GRPOConfig", "fail", "trl 0.15.0 has no GRPOConfig"),
        ("import patches, trl\ntrl.SFTConfig(max_length=8)", "warn", "takes no max_length"),
        ("import unsloth, trl\ntrl.SFTConfig(max_length=8)", "skip", ""),
        ("try:\n    from trl import GRPOConfig\nexcept ImportError:\n    pass", "skip", ""),
        ("import trl\nif trl.__version__ > '1':\n    trl.SFTConfig(max_length=8)", "skip", ""),
        ("import trl\nconfig = trl.SFTConfig(bf16=True)\nconfig.mine = 1", "skip", ""),
        ("import dataclasses, trl\n@dataclasses.dataclass\nclass A(trl.SFTConfig):\n    b: int\nA(b=1)", "skip", ""),
    ],
)
def test_a_script_is_held_against_the_installed_source(installed, script, status, said):
    write("run.py", script + "\n")
    verdict = installed("python run.py")[1]
    assert (verdict.status, said in text_of(verdict)) == (status, True)


@pytest.mark.parametrize(
    ("added", "flags", "status"),
    [("", "--mine 1 --bf16", "skip"), ("", "--other 1", "fail"), ("p.add_argument('--other')", "--other 1", "skip")],
)
def test_a_script_s_own_fields_are_flags_too(installed, added, flags, status):
    own = "import dataclasses, transformers, trl\n@dataclasses.dataclass\nclass Own:\n    mine: int = 0\n"
    write(
        "run.py",
        f"{own}p = transformers.HfArgumentParser((Own, trl.SFTConfig))\n{added}\np.parse_args_into_dataclasses()\n",
    )
    assert installed(f"python run.py {flags}")[1].status == status


def test_the_answers_are_cached_until_the_source_changes(installed, monkeypatch):
    assert installed(f"{SFT} --max_length 8")[1].status == "fail"
    with monkeypatch.context() as patch:
        patch.delattr("preflight.machine.software.library_source.LibrarySource")
        assert installed(f"{SFT} --max_length 8")[1].status == "fail"
    write("site/trl/parts.py", OLD_TRL["trl/parts.py"].replace("max_seq_length", "max_length"))
    assert installed(f"{SFT} --max_length 8")[1].status == "skip"


def test_a_snapshot_carries_the_arguments(installed):
    run_preflight("snapshot", "-o", "node.json", env={"PYTHONPATH": os.path.abspath("site")})
    write("run.py", "import trl\ntrl.SFTConfig(max_length=8)\n")
    done = run_preflight("--machine", "node.json", "--select", "job.settings", "--", "python", "run.py")
    assert "takes no max_length" in done.stdout
