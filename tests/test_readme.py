"""The commands that the README and the examples' page show, run from the repository's root."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runner.virtual_gpu.harness import cuda_torch

ROOT = Path(__file__).parent.parent
README, EXAMPLES, GUIDE = (
    (ROOT / page).read_text(encoding="utf-8") for page in ("README.md", "examples/README.md", "docs/checking.md")
)
SESSIONS = dict(re.findall(r"```console\n\$ (.*?)\n(.*?)```", README + GUIDE, re.S))
COMMANDS = [
    *(command for row in re.findall(r"^\| .*", README, re.M) for command in re.findall(r"`(preflight\b.*?)`", row)),
    *re.findall(r"^    (.*preflight .*)", EXAMPLES, re.M),
]
FIGURE = r"\d[\d.,]* [MG]iB|[█-▏]+|(?<= in )\d+|\d+ files|model-\d+\.pt"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the commands are for Linux")


def pasted(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "COLUMNS": "80", "LC_ALL": "C.UTF-8"}
    return subprocess.run(["bash", "-c", command], cwd=ROOT, env=environment, capture_output=True, encoding="utf-8")


def is_measured(command):
    return command.startswith("preflight measure")


def shape(line):
    """Text without the figures that move with the installed libraries and the machine's speed."""
    return " ".join(re.sub(FIGURE, "", line).split())


def check_session(command):
    printed = shape(pasted(command).stdout)
    shown = [shape(line) for line in SESSIONS[command].splitlines() if line.strip() != "..."]
    assert shown
    assert [line for line in shown if line not in printed] == []


@pytest.mark.parametrize("command", [command for command in SESSIONS if not is_measured(command)])
def test_a_session_prints_what_is_shown(command):
    check_session(command)


@cuda_torch
@pytest.mark.parametrize("command", [command for command in SESSIONS if is_measured(command)])
def test_a_measured_session_prints_what_is_shown(command):
    check_session(command)


@pytest.mark.parametrize("command", [command for command in dict.fromkeys(COMMANDS) if not is_measured(command)])
def test_a_command_works(command):
    done = pasted(command)
    assert done.returncode == int("scenarios" in command), done.stdout + done.stderr
    assert done.stdout


def test_the_first_set_up_command_needs_no_torch(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    command = re.search(r"\.venv/bin/(preflight .*)", README)[1]
    done = pasted(f"{command} --python {tmp_path}/bin/python")
    assert done.returncode == 0
    assert "1 × H100" in done.stdout
    assert "torch" not in done.stdout + done.stderr
