"""The real command on input that could hang it, fill its memory or make it crash."""

import os
import resource
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import run_preflight

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
CPU_JOB = ("-q", "--set", "launch.device=cpu", "--set", "dataset.cache=ram")


def in_one_gib():
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))


@pytest.mark.parametrize("flag", ["--config", "--machine"])
@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("bomb.yaml", ALIAS_BOMB, "aliases are expanded"),
        ("deep.json", "[" * 200_000 + "]" * 200_000, "levels deep"),
        ("dotted.toml", "a." * 200_000 + "a = 1", "levels deep"),
        ("long.yaml", "# comment\n" * 500_000, "larger than 4 MiB"),
    ],
    ids=["aliases", "nesting", "dots", "size"],
)
def test_a_file_beyond_the_limits_is_refused_in_one_line(tmp_path, flag, name, text, message):
    (tmp_path / name).write_text(text)
    done = run_preflight(flag, name, cwd=tmp_path, preexec_fn=in_one_gib)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert name in done.stderr and message in done.stderr


def test_nothing_waits_for_ever_on_a_stalled_mount(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    source, library, path = Path(__file__).parent / "stubs/stalled_mount.c", tmp_path / "stall.so", "stalled-mount/x"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    keys = ("model.path", "model.checkpoint", "dataset.path", "launch.script", "train.output_dir")
    cases = {(*CPU_JOB, "--set", f"{key}={path}"): 0 for key in keys} | {("-q", "--python", path): 0}
    cases |= {(*start, path): 2 for start in (["--config"], ["--sysroot"], ["explain"], ["snapshot", "-o"])}

    def outcome(arguments):
        done = run_preflight(*arguments, cwd=tmp_path, env={"LD_PRELOAD": str(library), "COLUMNS": "120"})
        return done.returncode if "answer" in done.stdout + done.stderr else done.stdout + done.stderr

    with ThreadPoolExecutor(len(cases)) as pool:
        assert dict(zip(cases, pool.map(outcome, cases), strict=True)) == cases


def test_a_user_without_rights_and_with_a_read_only_home(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (home / "secret.yaml").write_text("launch: {nproc: 2}\n")
    (home / "secret.yaml").chmod(0)
    home.chmod(0o555)
    # Root without its capabilities obeys permissions, and can still reach this checkout.
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []
    if powerless and (not shutil.which("setpriv") or subprocess.run([*powerless, "true"]).returncode):
        pytest.skip("root cannot drop its capabilities here")
    options = {"cwd": home, "env": {"HOME": str(home)}, "prefix": powerless}
    refused = run_preflight("--config", "secret.yaml", **options)
    assert (refused.returncode, refused.stderr) == (2, "preflight: secret.yaml: cannot be read: permission denied\n")
    assert "cannot be written: permission denied" in run_preflight("snapshot", "-o", "node.json", **options).stderr
    checked = run_preflight(*CPU_JOB, "--set", "model.path=gpt2", **options)
    assert (checked.returncode, checked.stderr) == (0, "")
    assert os.listdir(home) == ["secret.yaml"]
