import json

import pytest

from preflight.machine.wslconfig import parse_wslconfig
from preflight.records.units import GiB
from tests.machine.trees import WSL_KERNEL, meminfo, plant
from tests.support import run_preflight, text_of, verdicts

LARGE_JOB = {"dataset.cache": "ram", "dataset.samples": 20, "dataset.sample_bytes": "1GiB"}


def judged(wsl, total="15.5GiB", job=None, **machine):
    return verdicts(job, {"memory": {"total": total}, "wsl": wsl, **machine})["wsl.config"]


@pytest.mark.parametrize("wsl", [None, {"version": 1}, {"config_unknown": "no drive"}])
def test_what_does_not_apply_or_cannot_be_seen_is_skipped(wsl):
    assert judged(wsl).status == "skip"


@pytest.mark.parametrize(
    "config", [None, "[wsl2]\nmemory=16GB", "[wsl2]\nmemory=0", "; mine\n[wsl2]\naKeyOfTomorrow=true"]
)
def test_a_good_file_passes(config):
    assert judged({"host_memory": "32GiB", "config": config}).status == "pass"


@pytest.mark.parametrize(
    ("wsl", "says"),
    [
        ({"config": "[wsl2]\nmemory=24gb"}, "memory=24GB"),
        ({"config": "[wsl2]\nmemory=1.5GB"}, "memory=1536MB"),
        ({"config": "[wsl2]\nram=24GB"}, "no such key"),
        ({"config": "memory=24GB"}, "only under [wsl2]"),
        ({"config": "[wsl2]\nmemory=16GB\nmemory=24GB"}, "first one wins"),
        ({"config": "[wsl2]\nmemory=24"}, "256 MiB"),
        ({"config": "[wsl2]\nmemory=24GB"}, "the VM has 15.5 GiB"),
        ({"config": "[wsl2]\nprocessors=4", "edited_since_boot": True}, "newer than the running VM"),
        ({"config": "[wsl2]\nmemory=64GB", "host_memory": "16GiB"}, "memory=14GB"),
        ({"config": "[\0w\0s\0"}, "UTF-8"),
        ({"misplaced": ["/c/Jo Ann/.wslconfig.txt"], "config_path": "/c/x"}, "mv '/c/Jo Ann/.wslconfig.txt' /c/x"),
    ],
)
def test_a_setting_that_has_no_effect_warns(wsl, says):
    verdict = judged(wsl)
    assert verdict.status == "warn" and says in text_of(verdict) and "wsl --shutdown" in text_of(verdict)


def test_the_line_offered_for_a_large_job_is_one_that_wsl_reads_and_windows_can_spare():
    config = parse_wslconfig(judged({"host_memory": "32GiB"}, job=LARGE_JOB).fixes[0].paste)
    assert 21 * GiB < config.memory <= 30 * GiB and not config.dropped


def test_no_line_is_offered_that_windows_cannot_spare():
    assert "cannot spare" in text_of(judged({"host_memory": "16GiB"}, "7.7GiB", LARGE_JOB))
    assert "if Windows has that much" in text_of(judged({"config": "[wsl2]\nmemory=8GB"}, "7.7GiB", LARGE_JOB))


def test_from_the_files_to_the_verdict(tmp_path):
    files = {
        "proc": {"sys/kernel/osrelease": WSL_KERNEL, "meminfo": meminfo(7.7 * GiB, 7 * GiB)},
        "mnt/c/Users/me/.wslconfig": "[wsl2]\r\nmemory=12 GB\r\n".encode("utf-16"),
    }
    done = run_preflight("--sysroot", plant(tmp_path, files), "--select", "wsl", "--format", "json")
    (verdict,) = (check for check in json.loads(done.stdout)["checks"] if check["status"] != "skip")
    assert (verdict["status"], verdict["summary"]) == ("warn", "WSL ignores line 2: memory=12 GB")
