"""Judging whether a measured job can learn."""

import json
from dataclasses import replace

import pytest

from preflight import engine
from preflight.measurements.file import measurement_data, read_measurement
from preflight.records.measurement import Changes, Measurement, Rehearsal, RunOutcome
from preflight.records.observations import BadIndex, Gradients
from preflight.records.source import Source
from tests.support import facts_for, text_of

LABEL = BadIndex("label", 15.0, 15, "nll_loss_forward", "train.py:18", is_certain=True)
FORGOTTEN = Gradients(6, 6, ("body.weight",), "no backward", is_wasted=True)


def ran(steps=5, **fields):
    return Measurement(outcome=RunOutcome(finished=True, steps=steps), **fields)


def verdict_on(run):
    report = engine.report_on(facts_for({}).with_measurement(run))
    return next(verdict for verdict in report.checks if verdict.id == "job.training")


@pytest.mark.parametrize(
    ("run", "status", "words"),
    [
        (ran(), "skip", "measure"),
        (ran(gradients=Gradients(6)), "pass", "gets gradients"),
        (ran(gradients=Gradients(6, 2, ("pooler.weight",), "unused")), "pass", "2 unused tensors"),
        (ran(gradients=Gradients(6, 2, ("lora_a.weight",), "checkpoint", "train.py:9")), "warn", "use_reentrant=False"),
        (ran(gradients=Gradients(6, 6, (), "replaced", is_wasted=True)), "fail", "make the optimizer after"),
        (ran(1, gradients=Gradients(6, 6, (), "replaced", is_wasted=True)), "warn", "nothing that is optimized"),
        (ran(gradients=FORGOTTEN), "warn", "loss.backward()"),
        (ran(gradients=FORGOTTEN, rehearsal=Rehearsal()), "fail", "loss.backward()"),
        (ran(gradients=Gradients(6), bad_index=LABEL), "fail", "label 15 is out of range for 15 classes"),
        (ran(bad_index=LABEL._replace(is_certain=False)), "warn", "made up"),
        (ran(bad_index=LABEL, changes=Changes(edits=("train.py",))), "skip", "measure"),
    ],
)
def test_only_what_is_certain_fails(run, status, words):
    verdict = verdict_on(run)
    assert verdict.status == status and words in text_of(verdict)


def test_a_kept_measurement_opens_whole_and_only_warns():
    run, source = ran(gradients=FORGOTTEN, bad_index=LABEL), Source("measurement", "measured.yaml")
    kept = read_measurement(json.loads(json.dumps(measurement_data(run))), source)
    assert replace(kept, source=run.source) == run
    assert verdict_on(kept).status == "warn"
