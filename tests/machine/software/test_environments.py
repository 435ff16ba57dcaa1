"""Finding the job's interpreter, and what it imports from."""

import glob
import json
import os
import shutil
import subprocess
import sys

import pytest

from preflight.machine.software import probe_software
from preflight.machine.software.choice import choose_environment
from preflight.machine.software.environment import Environment, read_environment
from preflight.machine.software.interpreter import find_interpreter
from preflight.machine.target import Target
from preflight.records.errors import InputError
from preflight.records.spec import JobSpec
from tests.stubs.binaries import virtual_environment, write


def python38():
    found = glob.glob(os.path.expanduser("~/.pyenv/versions/3.8*/bin/python")) or [shutil.which("python3.8")]
    return found[0] or pytest.skip("no Python 3.8")


@pytest.mark.parametrize("options", [[], ["--copies", "--system-site-packages"]])
@pytest.mark.parametrize("base", [lambda: sys.executable, python38], ids=["ours", "3.8"])
def test_the_same_folders_as_the_interpreter_itself(tmp_path, base, options):
    subprocess.run([base(), "-m", "venv", "--without-pip", *options, tmp_path / "venv"], check=True)
    python, (site,) = str(tmp_path / "venv/bin/python"), tmp_path.glob("venv/lib/*/site-packages")
    for folder in ("source", "extra"):
        (tmp_path / folder).mkdir()
    write(site / "source.pth", f"# a comment\n{tmp_path}/source\n")
    environ = {"HOME": str(tmp_path), "PYTHONPATH": str(tmp_path / "extra")}
    ask = "import json, sys; print(json.dumps([sys.path, '%d.%d' % sys.version_info[:2]]))"
    path, version = json.loads(subprocess.run([python, "-c", ask], env=environ, capture_output=True).stdout)
    ours = read_environment(python, environ, [])
    expected = [one for one in path if one.startswith(str(tmp_path)) or one.endswith("-packages")]
    assert [folder.path for folder in ours.folders if folder.path in expected] == expected
    assert ours.version == version


def test_the_installed_torch_is_read_as_it_describes_itself():
    torch = pytest.importorskip("torch")
    machine = probe_software(Target(JobSpec(), dict(os.environ)))
    python, found = machine.python, machine.torch
    assert (python.path, found.version, found.cuda) == (sys.executable, torch.__version__, torch.version.cuda)


def test_easybuilds_modules_are_on_the_path(env, tmp_path):
    shutil.move(env.site / "torch", tmp_path / "module/lib/python3.8/site-packages/torch")
    assert env.probe(EBPYTHONPREFIXES=str(tmp_path / "module")).torch.installed


@pytest.mark.parametrize(
    "script",
    ["#!{python}\n", "#!/usr/bin/env python\n", "#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''\n"],
)
def test_a_launcher_leads_to_its_interpreter(env, script):
    write(env.python.with_name("torchrun"), script.format(python=env.python)).chmod(0o755)
    assert find_interpreter("torchrun", {"PATH": str(env.python.parent)}, may_run=False) == str(env.python)


def test_a_pyenv_shim_is_seen_through(tmp_path):
    python, _ = virtual_environment(tmp_path / "versions/3.8.1")
    write(tmp_path / "shims/python", f'#!/bin/sh\nexport PYENV_ROOT="{tmp_path}"\n').chmod(0o755)
    environ = {"PATH": str(tmp_path / "shims"), "PYENV_VERSION": "3.8.1"}
    assert find_interpreter("python", environ, may_run=False) == str(python)


def test_a_program_that_a_job_names_is_never_run(tmp_path):
    wrapper = write(tmp_path / "python", f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    wrapper.chmod(0o755)
    _, guessed = choose_environment(Target(JobSpec(python=str(wrapper)), {"PATH": ""}), {"PATH": ""})
    assert guessed
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("spec", "has_torch", "guessed"),
    [
        (JobSpec(python="python"), False, False),
        (JobSpec(python="python", python_wrapper="uv run"), True, True),
        (JobSpec(), True, False),
        (JobSpec(), False, True),
    ],
)
def test_when_the_interpreter_is_a_guess(env, monkeypatch, spec, has_torch, guessed):
    """As under pipx, our own environment has no torch."""
    package = Environment.package
    monkeypatch.setattr(Environment, "package", lambda one, name: one.python != sys.executable and package(one, name))
    if not has_torch:
        shutil.rmtree(env.site / "torch")
    environ = {"PATH": str(env.python.parent)}
    environment, is_guess = choose_environment(Target(spec, environ), environ)
    assert (environment.python, is_guess) == (str(env.python), guessed)


def test_the_flag_takes_a_folder_and_refuses_what_is_no_interpreter(env, tmp_path):
    assert probe_software(Target(JobSpec(), {}, str(tmp_path / "venv"))).python.version == "3.8"
    with pytest.raises(InputError, match="no Python interpreter there"):
        probe_software(Target(JobSpec(), {}, str(tmp_path / "job")))
