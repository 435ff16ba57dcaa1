"""Judging and scaling the GPU peaks of a measurement, for a model that no formula knows."""

from dataclasses import replace

import pytest

from preflight import engine
from preflight.job.measured import batch_setting, command_digest, recall, with_measurement
from preflight.job.native import read_settings
from preflight.records.cards import find_card
from preflight.records.measurement import GpuModel, GpuPeak, Measurement
from preflight.records.source import Source
from preflight.records.spec import JobSpec, Note, Setting, Unmodelled
from preflight.records.units import GiB
from tests.support import JOB_FILE, facts_for, text_of

CARD = find_card("A100-80GB").usable
MODELS = (GpuModel(name="Net", size=4 * GiB, is_trained=True), GpuModel(name="Teacher", size=2 * GiB))


def measurement(activations=16 * GiB, strategy="ddp", **fields):
    common = {"batch_size": 8, "models": MODELS, "optimizer": 8 * GiB}
    peaks = (
        GpuPeak(phase="forward", line="train.py:7", activations=activations, **common),
        GpuPeak(phase="optimizer", gradients=4 * GiB, other=4 * GiB, **common),
    )
    allocated = max(peak.allocated for peak in peaks)
    values = {"gpu_allocated": allocated, "gpu_reserved": round(1.4 * allocated), "gpu_peaks": peaks}
    values |= {"seen": {"train.batch_size": 8, "launch.nproc": 4, "train.strategy": strategy}, "cudnn": "convolution"}
    return Measurement(finished=True, virtual=True, steps=5, rank_bytes=GiB, **(values | fields))


def facts_with(seen, **keys):
    return facts_for(with_measurement(JobSpec(read_settings(keys, JOB_FILE), sources=(JOB_FILE,)), seen))


def verdict_on(facts):
    return next(verdict for verdict in engine.report_on(facts).checks if verdict.id == "memory.gpu")


@pytest.mark.parametrize("gib", range(40, 90, 2))
def test_fixed_shapes_are_decided_unless_within_a_tenth_of_the_card(gib):
    facts = facts_with(measurement(gib * GiB))
    share, status = engine.context_of(facts).estimates.gpu.expected / CARD, verdict_on(facts).status

    assert status in (["pass"] if share < 0.9 else ["fail"] if share > 1.1 else ["warn", "fail"])
    assert status != "fail" or share > 1


def test_the_peak_names_what_is_alive_and_the_line():
    text = text_of(verdict_on(facts_with(measurement())))
    assert "Teacher (frozen): 2 GiB (measured)" in text and "the forward pass, at train.py:7" in text
    assert "30 GiB allocated, 42 GiB reserved" in text


@pytest.mark.parametrize(("batch", "gib", "phase"), [(16, 46, "forward"), (6, 26, "forward"), (1, 22, "optimizer")])
def test_another_batch_scales_the_activations_alone(batch, gib, phase):
    estimate = engine.context_of(facts_with(measurement())).what_if({"train.batch_size": batch}).estimates.gpu
    assert estimate.allocated == gib * GiB and phase in estimate.phase


@pytest.mark.parametrize(
    ("strategy", "nproc", "gib"), [("ddp", 8, 30), ("fsdp", 8, 24), ("fsdp", 2, 44), ("zero1", 8, 26)]
)
def test_other_ranks_divide_only_what_is_sharded(strategy, nproc, gib):
    ctx = engine.context_of(facts_with(measurement(strategy=strategy)))
    assert ctx.what_if({"launch.nproc": nproc}).estimates.gpu.allocated == gib * GiB


def test_accumulating_keeps_the_gradients_through_the_forward_pass():
    ctx = engine.context_of(facts_with(measurement()))
    assert ctx.what_if({"train.grad_accum": 2}).estimates.gpu.allocated == 34 * GiB


def test_the_largest_batch_fits_and_is_not_far_from_the_card():
    report = engine.report_on(facts_with(measurement()))
    batch = report.estimates.gpu.fits_up_to["train.batch_size"]
    assert 0.75 * CARD < (14 + 2 * batch) * GiB < 0.9 * CARD


def test_made_up_values_never_fail_a_job():
    assert verdict_on(facts_with(measurement(100 * GiB, shapes_vary=True))).status == "fail"
    assert verdict_on(facts_with(measurement(100 * GiB, doubt="it read a made-up value"))).status == "warn"


def test_shapes_that_vary_need_more_room_to_pass():
    assert verdict_on(facts_with(measurement(45 * GiB))).status == "pass"
    assert verdict_on(facts_with(measurement(45 * GiB, shapes_vary=True))).status == "warn"


def test_a_command_that_differs_in_its_batch_alone_names_only_that():
    def job(batch, *more):
        setting = Setting(batch, "stated", Source("command", "--bs"))
        return JobSpec({"train.batch_size": setting}), ["python", "train.py", "--bs", str(batch), *more]

    spec, command = job(8)
    digests = {"command": command_digest(command), "command_but_batch": command_digest(command, batch_setting(spec))}
    seen = replace(measurement(), given={"train.batch_size": 8}, **digests)

    def changes(spec, command):
        return recall(spec, seen, command).measurement.changes

    assert changes(*job(8)) == ()
    assert changes(*job(4)) == ("train.batch_size",)
    assert changes(*job(4, "--wide")) == ("train.batch_size", "the script's arguments")


def test_a_run_settles_what_the_files_left_open():
    settings = read_settings({"model.params": 1000}, JOB_FILE)
    unread = Note("a config was not read", "pass a copy", is_undecided=True)
    spec = JobSpec(settings, sources=(JOB_FILE,), notes=(unread,), unmodelled=(Unmodelled("a teacher", 1, 2),))

    def said(spec):
        return text_of(next(one for one in engine.report_on(facts_for(spec)).checks if one.id == "job.config"))

    ran, stale = said(with_measurement(spec, measurement())), said(recall(spec, measurement(), (), ["torch"]))
    for words in ("parameters", "was not read", "a teacher"):
        assert words not in ran and words in stale


def test_a_run_that_died_is_not_told_to_try_measure():
    died = replace(measurement(), finished=False, steps=0, gpu_allocated=0, gpu_peaks=())
    assert "put right what stopped the script" in text_of(verdict_on(facts_with(died)))
