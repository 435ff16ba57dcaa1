"""What a reader sees of a whole report."""

import io
import json
from dataclasses import replace

import pytest

from preflight import engine
from preflight.records.estimate import Estimate, Gap
from preflight.records.measurement import Fingerprint
from preflight.records.request import Request
from preflight.records.units import GiB
from preflight.render import print_report
from tests.measurements.test_gpu_estimate import measurement
from tests.support import facts_for, run_preflight

HEALTHY_JOB = {"model.path": "gpt2", "train.batch_size": 8, "train.seq_len": 512}


def shown(job, machine=None, format="table", verbose=False, **request):
    stream = io.StringIO()
    facts = facts_for(job, machine)._replace(request=Request(machine="machine.yaml", **request))
    print_report(engine.report_on(facts), stream, format, verbose)
    return stream.getvalue()


def test_a_healthy_job_lists_no_skipped_check():
    text = shown(HEALTHY_JOB)
    assert "SKIP" not in text
    assert text.splitlines()[-1].startswith("PASS  found no problem")


@pytest.mark.parametrize("format", ["table", "markdown"])
@pytest.mark.parametrize("verbose", [False, True])
def test_what_select_leaves_out_is_not_mentioned(format, verbose):
    text = shown(HEALTHY_JOB, format=format, verbose=verbose, select=("memory.gpu",))
    assert "memory.gpu" in text
    assert "cuda.driver" not in text


def test_missing_facts_stand_in_one_block_with_one_command():
    text = shown({"launch.nproc": 2}, command=("torchrun", "my train.py"))
    block = text[text.index("could not tell") :]
    assert "memory.host" in block and "memory.gpu" in block
    assert text.count("preflight measure") == 1
    assert "-- torchrun 'my train.py'" in block
    assert text.splitlines()[-1] == "WARN  found no problem, but could not size the model"


def test_a_finding_is_told_from_a_missing_fact():
    job = {"launch.nproc": 16}
    assert shown(job).splitlines()[-1].startswith("FAIL  found 1 problem")
    checks = {check["id"]: check for check in json.loads(shown(job, format="json"))["checks"]}
    assert (checks["memory.gpu"]["status"], checks["memory.gpu"]["undecided"]) == ("warn", True)
    assert checks["cuda.devices"]["undecided"] is False


def test_a_long_path_stays_whole():
    path = "/scratch/" + "/".join(["a-long-folder-name"] * 3) + "/out"
    text = shown(HEALTHY_JOB | {"train.output_dir": path}, verbose=True)
    assert path in text


@pytest.mark.parametrize("options", [["-v"], ["--format", "json"], ["--format", "markdown"]])
def test_no_secret_is_shown(tmp_path, options):
    (tmp_path / "machine.yaml").write_text("cpus: 8")
    (tmp_path / "job.yaml").write_text(
        "launch: {env: {MY_SETTING: hunter2, NCCL_DEBUG: INFO}}\n"
        "dataset: {path: 'https://me:hunter2@example.com/set.tar?signature=hunter2'}\n"
    )
    command = ["--", "OTHER=hunter2", "python", "train.py", "--hub_token", "hunter2"]
    done = run_preflight("--machine", "machine.yaml", "--config", "job.yaml", *options, *command, cwd=tmp_path)
    assert "hunter2" not in done.stdout + done.stderr
    assert "INFO" in done.stdout and "example.com" in done.stdout


@pytest.mark.parametrize("option", ["--machine", "--gpu"])
def test_a_second_machine_is_refused(option):
    done = run_preflight(option, "H100", option, "T4")
    assert (done.returncode, f"{option} is given twice" in done.stderr) == (2, True)


CACHING = ["--nproc=6", "--set=dataset.cache=ram", "--set=dataset.samples=1000", "--set=dataset.sample_bytes=30MB"]


@pytest.mark.parametrize(
    ("options", "row"),
    [
        (["--gpu=A100:6"], "NEED  memory.host"),
        (["--gpu=A100:6", "--ram=64G"], "FAIL  memory.host"),
        (["--ram=512GiB"], "PASS  memory.host"),
    ],
)
def test_ram_is_shown_as_a_need_until_it_is_given(options, row):
    assert row in run_preflight(*CACHING, "--set=model.params=1M", *options).stdout


@pytest.mark.parametrize("size", ["64", "lots", "-1G"])
def test_ram_needs_a_unit(size):
    done = run_preflight(f"--ram={size}")
    assert (done.returncode, "as in --ram 256G" in done.stderr) == (2, True)


def test_a_known_command_is_repeated_without_its_secrets():
    flags = [f"--flag-{number}" for number in range(40)]
    command = ("KEY=hunter2", "python", "train.py", "--hub_token", "hunter2", "api_key=hunter2", *flags)
    text = shown({"launch.nproc": 2}, command=command, ram=64 * GiB)
    assert "--ram 64GiB" in text and "-- KEY=... python train.py --hub_token ... api_key=... --flag-0" in text


def test_a_known_command_keeps_its_search_path():
    assert "-- PYTHONPATH=. python train.py" in shown({}, command=("PYTHONPATH=.", "python", "train.py"))


def test_a_bound_far_below_the_table_is_no_headline():
    gaps = (Gap("activations"),)
    assert Estimate(GiB, 60 * GiB, None, "", (), gaps).need_text == "perhaps 60 GiB or more"
    assert Estimate(50 * GiB, 60 * GiB, None, "", (), gaps).need_text == "at least 50 GiB"


def test_a_healthy_measurement_is_short():
    stream = io.StringIO()
    run = replace(measurement(), fingerprint=Fingerprint(taken_at="2026-03-01T14:05:00Z"))
    print_report(engine.report_on(facts_for({}).with_measurement(run)), stream)
    text = stream.getvalue()
    assert "most of memory.gpu (measured): activations 16 GiB" in text
    assert "cuda." not in text and "2026" not in text and "= needed" not in text


def test_explain_repeats_the_command_that_it_was_given(tmp_path):
    (tmp_path / "job.log").write_text("slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.\n")
    said = run_preflight("explain", "job.log", "--", "python", "train.py", cwd=tmp_path).stdout
    assert "-- python train.py" in said and "YOUR LAUNCH" not in said


def test_a_frameworks_config_gives_its_command(tmp_path):
    (tmp_path / "job.yaml").write_text("base_model: me/unknown\ndatasets: [{path: a/b}]\nmicro_batch_size: 1\n")
    assert "-- axolotl train job.yaml" in run_preflight("--gpu=H100", "--config=job.yaml", cwd=tmp_path).stdout
