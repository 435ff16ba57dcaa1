import json
import os
import re
import subprocess
import sys

import pytest
import yaml

import preflight
from tests.support import HEALTHY, run_preflight

TOO_BIG = ("--set", "dataset.cache=ram", "--set", "dataset.samples=1M", "--set", "dataset.sample_bytes=1GiB")

PLUGIN = '''
from preflight import Fix, Result, check

@check("site.several")
def several(ctx):
    """Has three subjects."""
    print("chatter")
    yield Result.ok("fine", subject="a")
    yield Result.fail("[bold]x[/] | `y` \\x1b[2J é", fix="replace it", subject="b")
    yield Result.warn("odd", subject="c")

@check("site.crash")
def crash(ctx):
    return 1 / 0

@check("site.ranks")
def ranks(ctx):
    if ctx.job.launch.nproc <= 2:
        return Result.ok(f"a trial would have {ctx.what_if({'launch.nproc': 5}).job.launch.nproc}")
    fixes = [Fix("fewer", set={"launch.nproc": 2}), Fix("not enough", set={"launch.nproc": 3})]
    return Result.fail("too many", fix=fixes)
'''


@pytest.fixture
def check(tmp_path):
    (tmp_path / "node.yaml").write_text(yaml.safe_dump(HEALTHY))
    (tmp_path / "ours.py").write_text(PLUGIN, encoding="utf-8")
    return lambda *arguments, **options: run_preflight("--machine", "node.yaml", *arguments, cwd=tmp_path, **options)


def checks_of(done):
    return {entry["id"]: entry for entry in json.loads(done.stdout)["checks"]}


@pytest.mark.parametrize("format", ["table", "json", "markdown"])
def test_exit_codes_are_the_same_in_every_format(check, format):
    runs = [(), ("--nproc", 2), ("--nproc", 2, "--strict"), TOO_BIG, ("--nproc", "many")]
    assert [check("--format", format, *arguments).returncode for arguments in runs] == [0, 0, 1, 1, 2]


def test_the_json_report(check):
    report = json.loads(check("--format", "json", "--nproc", 6, *TOO_BIG).stdout)
    assert (report["schema"], report["status"]) == (1, "fail")
    assert report["job"]["launch.nproc"] == {"value": 6, "origin": "stated", "source": "--nproc"}
    assert report["job"]["train.precision"]["origin"] == "default"
    assert report["machine"]["memory"]["total"] == 2**40
    assert report["estimates"]["host"]["terms"]["dataset cache"] == 6 * 10**6 * 2**30
    assert report["estimates"]["gpu"] is None


def test_the_table_fits_80_columns_and_is_plain_in_a_pipe(check):
    lines = check("--nproc", 6, *TOO_BIG, "-v").stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert not any("\x1b" in line or line != line.rstrip() for line in lines)
    assert any(re.match(r" +launch.nproc +6 +--nproc", line) for line in lines)


def test_colour_follows_the_environment(check):
    assert "\x1b[" in check(env={"FORCE_COLOR": "1", "TERM": "xterm"}).stdout
    assert "\x1b[" not in check(env={"FORCE_COLOR": "1", "NO_COLOR": "1"}).stdout


@pytest.mark.parametrize("env", [{"LC_ALL": "C"}, {"PYTHONIOENCODING": "ascii"}])
def test_an_ascii_locale(check, env):
    done = check("--nproc", 6, *TOO_BIG, "--plugin", "ours.py", env=env)
    assert (done.returncode, done.stdout.isascii(), "6 ranks x " in done.stdout) == (1, True, True)


def test_quiet_shows_only_problems(check):
    assert check("-q").stdout == ""
    assert "PASS" not in check("-q", *TOO_BIG).stdout


def test_users_text_stays_text(check):
    assert "[bold]x[/] | `y` \\x1b[2J" in check("--plugin", "ours.py").stdout
    assert r"\[bold\]x\[/\] \| \`y\`" in check("--plugin", "ours.py", "--format", "markdown").stdout


def test_plugins_crashes_and_tried_fixes(check):
    checks = checks_of(check("--plugin", "ours.py", "--format", "json", "--nproc", 4))
    assert (checks["site.several"]["status"], checks["site.crash"]["status"]) == ("fail", "warn")
    assert "ZeroDivisionError" in checks["site.crash"]["summary"]
    assert [fix.get("set") for fix in checks["site.ranks"]["fixes"]] == [{"launch.nproc": 2}, None]
    assert checks["site.ranks"]["fixes"][0]["text"] == "fewer:\n--nproc 2"


def test_select_and_ignore(check):
    def statuses(*arguments, **options):
        found = checks_of(check("--plugin", "ours.py", "--format", "json", *arguments, **options))
        return {id: entry["status"] for id, entry in found.items() if entry["status"] != "skip"}

    assert set(statuses("--select", "site")) == {"site.several", "site.crash", "site.ranks"}
    assert statuses("--select", "site.several", "--ignore", "site.several:b") == {"site.several": "warn"}
    assert statuses("--select", "site.several:a") == {"site.several": "pass"}
    assert statuses("--select", "site", env={"PREFLIGHT_IGNORE": "site, other.plugin"}) == {}
    assert statuses("--select", "site", "--set", "ignore=[site]") == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ignore", "memory.hots"], "the nearest is memory.host"),
        (["--set", "train.batchsize=4"], "the nearest is train.batch_size"),
        (["--config", "none.yaml"], "none.yaml: no such file"),
        (["train.yaml"], "did you mean --config train.yaml"),
        (["--nproc", "2", "plan"], "it comes first"),
        (["torchrun", "train.py"], "goes after --"),
        (["--plugin", "node.yaml"], "could not be loaded"),
    ],
)
def test_bad_usage_is_one_line(check, arguments, message):
    done = check(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_an_installed_plugin_is_found_and_a_broken_one_warns(check, tmp_path):
    (tmp_path / "ours-1.dist-info").mkdir()
    (tmp_path / "ours-1.dist-info/METADATA").write_text("Name: ours\nVersion: 1\n")
    (tmp_path / "ours-1.dist-info/entry_points.txt").write_text("[preflight.checks]\nours = ours\ngone = no_such\n")
    checks = checks_of(check("--format", "json", env={"PYTHONPATH": str(tmp_path)}))
    assert checks["site.ranks"]["summary"] == "a trial would have 5"
    assert checks["plugin.gone"]["status"] == "warn"


def test_list_and_version():
    assert re.search(r"memory.shm +Queued batches", run_preflight("list").stdout)
    assert run_preflight("--version").stdout == f"preflight {preflight.__version__}\n"


def test_a_closed_pipe_keeps_the_exit_code_and_says_nothing():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "preflight", "--set", "launch.device=cpu", *TOO_BIG]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=300)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_a_plain_check_imports_no_torch():
    code = "import sys, preflight; preflight.run_checks(nproc=2); print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_a_plain_check_leaves_slow_imports_alone(tmp_path):
    (tmp_path / "job.yaml").write_text("launch.nproc: 4\nmodel.path: gpt2\ntrain: {batch_size: 1, seq_len: 512}")
    code = "import sys; from preflight import cli; cli.main(['--config', 'job.yaml']); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    imported = set(done.stdout.splitlines()[-1].split())
    assert "preflight.render.table" in imported
    libraries = "importlib.metadata logging psutil pynvml rich.console socket tempfile traceback urllib.request"
    ours = "explain fleet job.builder job.dialects job.script live measure process runner sizing.dataset trace"
    assert not imported & {*libraries.split(), *(f"preflight.{name}" for name in ours.split())}


def test_a_file_that_a_plugin_leaves_open_is_written_out(check, tmp_path):
    (tmp_path / "logs.py").write_text(f"{PLUGIN}\nlog = open('plugin.log', 'w')\nlog.write('loaded')\n")
    check("--plugin", "logs.py")
    assert (tmp_path / "plugin.log").read_text() == "loaded"


def test_the_python_api(tmp_path, capsys):
    (tmp_path / "node.yaml").write_text(yaml.safe_dump(HEALTHY))
    (tmp_path / "job.yaml").write_text("model.params: 100M")
    preflight.run_checks(config=tmp_path / "job.yaml", nproc=8, machine=tmp_path / "node.yaml").raise_for_failure()
    report = preflight.run_checks(config=tmp_path / "job.yaml", nproc=9, machine=tmp_path / "node.yaml")
    with pytest.raises(preflight.ChecksFailed, match=r"cuda\.devices"):
        report.raise_for_failure()
    assert capsys.readouterr().out == ""


def test_the_json_report_masks_what_may_be_secret_in_wslconfig(tmp_path):
    (tmp_path / "wsl.json").write_text(
        json.dumps({"wsl": {"config": "[wsl2]\nmemory=8GB\nkernelCommandLine=hunter2\n"}})
    )
    output = run_preflight("--machine", tmp_path / "wsl.json", "--format", "json").stdout
    assert "memory=8GB" in output and "hunter2" not in output


def test_all_that_was_read_from_a_users_own_file_is_shown(check, tmp_path):
    (tmp_path / "own.yaml").write_text("data: {data_dir: imgs, num_workers: 4}\ntrain: {batch_size: 24, lr: 0.1}\n")
    output = check("--config", "own.yaml").stdout
    assert "own.yaml: data.num_workers" in output and "own.yaml: train.batch_size" in output
    assert "imgs does not exist yet" in output
