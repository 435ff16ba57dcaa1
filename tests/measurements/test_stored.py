"""What earlier releases stored opens whole. Never edit the files in stored/."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from preflight import run_checks
from preflight.measurements import store
from preflight.measurements.file import job_file_text, measurement_data
from preflight.records.errors import InputError

STORED = Path(__file__).parent / "stored"
COMMAND = "SEED=1 python train.py --batch-size 65536"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(STORED / "train.py.txt", "train.py")


def assert_whole(flat, measurement):
    data = measurement_data(measurement)
    found = {**data["outcome"], **data["host"], **data["gpu"], **data["fingerprint"]}
    found |= {f"gpu_{name}": value for name, value in data["gpu"].items()}
    found |= {"seen": data["observed_settings"], "given": found["given_settings"], "files": found["digests"]}
    expected = {**flat, "files": flat["files"] | flat.get("modules", {})}
    for name in expected.keys() - {"schema", "modules"}:
        assert found[name] == expected[name], name


@pytest.mark.parametrize("name", ["measured-schema-1.yaml", "measured-schema-1-gpu.yaml"])
def test_a_job_file_keeps_every_value_and_is_written_again_in_todays_schema(name):
    measurement = run_checks(STORED / name, gpu="4090", quiet=True).measurement
    assert_whole(yaml.safe_load((STORED / name).read_text())["measured"], measurement)

    Path("again.yaml").write_text(job_file_text(measurement, "again.yaml"))
    again = run_checks("again.yaml", gpu="4090", quiet=True).measurement
    assert measurement_data(again) == measurement_data(measurement)


def test_a_remembered_measurement_keeps_every_value_and_still_decides():
    entry = json.loads((STORED / "remembered-schema-1").read_text().partition("\n")[2])
    store.save("earlier", json.dumps(entry).replace(entry["directory"], os.getcwd()))
    report = run_checks(command=COMMAND, gpu="4090", quiet=True)

    assert_whole(entry["measurement"], report.measurement)
    assert report.measurement.changes.to_the_job == ()
    assert next(one for one in report.checks if one.id == "memory.gpu").status == "fail"
    other = run_checks(command=COMMAND.replace("SEED=1", "SEED=2"), gpu="4090", quiet=True)
    assert other.measurement.changes.edits == ("$SEED",)


def test_a_misspelt_key_is_named():
    Path("kept.yaml").write_text("measured: {schema: 2, host: {rank_byte: 1}}")
    with pytest.raises(InputError, match=r"kept.yaml: .*the nearest is measured.host.rank_bytes"):
        run_checks("kept.yaml")
