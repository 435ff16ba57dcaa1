"""`job.script`: a command fails only if the script's real parser stops it."""

import random
import shlex
import subprocess
import sys
from textwrap import dedent

import pytest

from tests.job.script.support import read, setting
from tests.job.support import config, write
from tests.support import text_of, verdicts

PARSER = """
import argparse, sys
parser = argparse.ArgumentParser()
parser.add_argument("-b", "--batch-size", type=int, default=8)
parser.add_argument("--mode", choices=["fast", "slow"])
parser.add_argument("--amp", action="store_true")
parser.add_argument("--ema", action=argparse.BooleanOptionalAction)
parser.add_argument("--steps", nargs="+", type=float)
parser.add_argument("data", nargs="?")
"""
STRICT = PARSER + "args = parser.parse_args()\n"
LAUNCH = "python -m torch.distributed.launch --nproc_per_node=2"


def verdict(*arguments, machine=None, **options):
    return verdicts(read(*arguments, **options), machine)["job.script"]


def test_pythons_differ_on_the_words_that_an_optional_argument_takes():
    found = verdict(STRICT, "--amp True data")
    assert (found.status, found.summary) == ("warn", "the script has no use for the argument data")
    assert verdict(STRICT.replace(', nargs="?"', ""), "--amp True data").status == "fail"


def really_starts(arguments):
    command = [sys.executable, "-S", "train.py", *shlex.split(arguments)]
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--batch_size 4", "does not define --batch_size"),
        ("--batch_size 4", "--batch-size"),
        ("--lr=1", "does not define --lr"),
        ("--mode quick", "one of fast, slow"),
        ("-b four", "a whole number"),
    ],
)
def test_what_the_parser_refuses_fails(arguments, said):
    found = verdict(STRICT, arguments)
    assert (found.status, really_starts(arguments)) == ("fail", False)
    assert said in text_of(found)


def test_random_commands_fail_only_if_the_real_parser_stops_them():
    chance = random.Random(0)
    words = "--batch-size -b -b4 --batch --amp --am --no-ema --ema --mode fast x 4 -1 0.5 --steps --s=2 --e --lr"
    statuses = set()
    for _ in range(40):
        arguments = " ".join(chance.choices(words.split(), k=chance.randint(1, 4)))
        status = verdict(STRICT, arguments).status
        statuses.add(status)
        assert status not in ("pass", "fail") or really_starts(arguments) == (status == "pass"), arguments
    assert {"pass", "fail"} <= statuses


@pytest.mark.parametrize(
    "ending",
    [
        "parser.parse_known_args()",
        "parser.parse_args([])",
        "add = parser.add_argument\nadd('--lr')\nparser.parse_args()",
        "getattr(parser, 'add_argument')('--lr')\nparser.parse_args()",
        "for name in open('names').read().split():\n    parser.add_argument('--' + name)\nparser.parse_args()",
        "for name in ('lr', 'wd'):\n    parser.add_argument(f'--{name}')\nparser.parse_args()",
        "[parser.add_argument('--' + name) for name in ['lr']]\nparser.parse_args()",
        "import os\nif os.path.exists('names'):\n    parser.add_argument('--lr')\nparser.parse_args()",
        "argparse.ArgumentParser.add_argument(parser, '--lr')\nparser.parse_args()",
        "import extras\nextras.extend(parser)\nparser.parse_args()",
        "sys.argv = sys.argv[:1]\nparser.parse_args()",
        "del sys.argv[1:]\nparser.parse_args()",
        "sys.argv.remove('--lr')\nparser.parse_args()",
        "parser.parse_args([word for word in sys.argv[1:] if word != '--lr'])",
        "if '--lr' in sys.argv:\n    sys.exit(0)\nparser.parse_args()",
        "try:\n    parser.parse_args()\nexcept SystemExit:\n    pass",
        "def unused():\n    parser.parse_args()",
        "first = argparse.ArgumentParser()\nfirst.add_argument('--lr')\nparser.parse_args(first.parse_known_args()[1])",
        "p = argparse.ArgumentParser(parents=[parser], add_help=False)\np.add_argument('--lr')\np.parse_args()",
        "parser.add_argument_group('more').add_argument('--lr-start')\nparser.parse_args()",
        """
        class Base:
            def declare(self):
                self.parser.add_argument('--lr')
        class Options(Base):
            def declare(self):
                self.parser = parser
                super().declare()
                self.parser.parse_args()
        Options().declare()
        """,
    ],
)
def test_a_flag_that_may_be_accepted_never_fails(ending):
    write("names", "lr")
    write("extras.py", "def extend(parser):\n    parser.add_argument('--lr')")
    status = verdict(PARSER + dedent(ending), "--lr 1").status
    assert really_starts("--lr 1")
    assert status in ("pass", "skip")


@pytest.mark.parametrize(
    ("module", "script"),
    [
        ("def parse():\n" + "".join(f"    {line}\n" for line in STRICT.split("\n")), "import options\noptions.parse()"),
        (STRICT, "from options import args\nprint(args)"),
        (PARSER, "from options import *\nparser.parse_args()"),
    ],
    ids=["function", "parsed", "shared"],
)
def test_a_parser_in_a_local_module(module, script):
    write("options.py", module)
    assert verdict(script, "--lr 1").status == "fail"
    assert setting(read(script), "train.batch_size") == (8, "guessed")


def test_another_module_may_add_to_a_shared_parser():
    write("options.py", PARSER)
    write("model.py", "from options import parser\nparser.add_argument('--lr')")
    assert verdict("import model\nfrom options import parser\nparser.parse_args()", "--lr 1").status == "skip"


def test_a_required_argument_that_is_left_out_only_warns():
    found = verdict(PARSER + "parser.add_argument('--out', required=True)\nparser.parse_args()")
    assert (found.status, found.summary) == ("warn", "the script requires --out")


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("python train.py --lr $RATE", "fail"),
        ("python train.py -b $BATCH", "pass"),
        ("python train.py -b 2 $MORE", "skip"),
        ("cd $ELSEWHERE\npython train.py --lr 1", "warn"),
        ("docker run image python train.py --lr 1", "warn"),
        ("docker run -v .:/work -w /work image python train.py --lr 1", "fail"),
        ("if [ -f new ]; then python train.py --lr 1; else python train.py; fi", "warn"),
    ],
)
def test_in_a_job_script(line, status):
    write("train.py", STRICT)
    assert verdicts(config("run.sh", line))["job.script"].status == status


@pytest.mark.parametrize(
    ("defined", "launcher", "torch", "status"),
    [
        ("--local_rank", LAUNCH, "2.1.0", "fail"),
        ("--local_rank", LAUNCH, "1.13.1", "pass"),
        ("--local-rank", LAUNCH, "1.13.1", "fail"),
        ("--local-rank", LAUNCH, "2.1.0", "pass"),
        ("--local_rank", LAUNCH + " --use-env", "2.1.0", "pass"),
        ("--local_rank", "torchrun", "2.1.0", "pass"),
        ("--other", "deepspeed", "2.1.0", "fail"),
        ("--other", "deepspeed --no_local_rank", "2.1.0", "pass"),
    ],
)
def test_the_flag_that_a_launcher_adds(defined, launcher, torch, status):
    script = f"{PARSER}parser.add_argument('{defined}')\nparser.parse_args()"
    assert verdict(script, launcher=launcher, machine={"torch": {"version": torch}}).status == status


def test_a_switch_does_not_swallow_the_config_after_it():
    write("c.yaml", "batch_size: 4321")
    assert read(STRICT, "--amp c.yaml").value("train.batch_size") == 4321


def test_the_default_config_is_read():
    write("c.yaml", "batch_size: 4321")
    script = PARSER + "parser.add_argument('--config', default='c.yaml')\nparser.parse_args()"
    assert read(script).value("train.batch_size") == 4321
