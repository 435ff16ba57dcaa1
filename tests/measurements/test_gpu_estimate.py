"""Judging and scaling the GPU peaks of a measurement, for a model that no formula knows."""

from dataclasses import replace

import pytest

from preflight import engine
from preflight.job.native import read_settings
from preflight.measure.batch import smaller_batch, with_batch
from preflight.measurements.changes import find_changes
from preflight.measurements.fingerprint import fingerprint_before
from preflight.records.cards import find_card
from preflight.records.machine import Machine
from preflight.records.measurement import Changes, GpuUse, HostUse, Measurement, Rehearsal, RunOutcome
from preflight.records.observations import DataScan, GpuModel, GpuPeak
from preflight.records.request import Request
from preflight.records.settings import Note, Setting, Unmodelled
from preflight.records.source import Source
from preflight.records.spec import JobSpec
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
    return Measurement(
        outcome=RunOutcome(finished=True, steps=5),
        host=HostUse(rank_bytes=GiB),
        gpu=GpuUse(
            allocated=allocated,
            reserved=round(1.4 * allocated),
            peaks=peaks,
            virtual=True,
            cudnn="convolution",
            **fields,
        ),
        observed_settings={"train.batch_size": 8, "launch.nproc": 4, "train.strategy": strategy},
    )


def facts_with(seen, **keys):
    return facts_for(keys).with_measurement(seen)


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
    taken = replace(fingerprint_before(Request(command=command), spec), given_settings={"train.batch_size": 8})
    seen = replace(measurement(), fingerprint=taken)

    def changes(spec, command):
        return find_changes(seen, Request(command=command), spec, Machine()).to_the_job

    assert changes(*job(8)) == ()
    assert changes(*job(4)) == ("train.batch_size",)
    assert changes(*job(4, "--wide")) == ("train.batch_size", "the script's arguments")


def test_a_run_settles_what_the_files_left_open():
    settings = read_settings({"model.params": 1000}, JOB_FILE)
    unread = Note("a config was not read", "pass a copy", is_undecided=True)
    spec = JobSpec(settings, sources=(JOB_FILE,), notes=(unread,), unmodelled=(Unmodelled("a teacher", 1, 2),))

    def said(run):
        checks = engine.report_on(facts_for(spec).with_measurement(run)).checks
        return text_of(next(one for one in checks if one.id == "job.config"))

    ran, stale = said(measurement()), said(replace(measurement(), changes=Changes(edits=("train.py",))))
    for words in ("parameters", "was not read", "a teacher"):
        assert words not in ran and words in stale


def test_a_run_that_died_is_not_told_to_try_measure():
    died = replace(measurement(), outcome=RunOutcome(), gpu=GpuUse())
    assert "put right what stopped the script" in text_of(verdict_on(facts_with(died)))


def test_a_formulas_figure_is_never_shown_as_torchs_peak():
    died = replace(measurement(), outcome=RunOutcome(), gpu=GpuUse(allocated=GiB, reserved=GiB, virtual=True))
    text = text_of(verdict_on(facts_with(died, **{"model.params": "8B"})))
    assert "optimizer state" in text and "torch's peaks" not in text and "(measured)" not in text


def test_zero_2_shards_the_gradients_too():
    ctx = engine.context_of(facts_with(measurement(GiB, strategy="zero2")))
    terms = {term.name: term.expected for term in ctx.what_if({"launch.nproc": 8}).estimates.gpu.terms}
    assert (terms["gradients"], terms["optimizer state"], terms["Net (weights)"]) == (2 * GiB, 4 * GiB, 4 * GiB)


def in_doubt(gib, **fields):
    return verdict_on(facts_with(measurement(gib * GiB, doubt="a shape was made up", **fields)))


def test_doubt_lowers_the_least_need_only_by_what_may_vanish():
    assert in_doubt(100, may_vanish=GiB).status == "fail"
    assert in_doubt(100, may_vanish=50 * GiB).status == "warn"


def test_doubt_raises_the_most_need_by_what_may_grow():
    assert in_doubt(45, may_vanish=GiB, may_grow=GiB).status == "pass"
    assert in_doubt(16, may_vanish=GiB, may_grow=60 * GiB).status == "warn"


def test_what_is_in_doubt_scales_with_the_batch():
    ctx = engine.context_of(facts_with(measurement(doubt="a shape", may_vanish=GiB, may_grow=60 * GiB)))
    estimate = ctx.what_if({"train.batch_size": 2}).estimates.gpu
    assert 15 * GiB < estimate.high - estimate.expected < 20 * GiB


def test_a_size_that_was_made_up_never_passes_but_the_rest_may_fail():
    verdict = in_doubt(1, may_vanish=0, unbounded_at="train.py:9")
    assert verdict.is_undecided and "train.py:9" in verdict.summary
    assert in_doubt(100, may_vanish=0, unbounded_at="train.py:9").status == "fail"


def test_the_command_that_has_just_run_is_no_fix():
    for gib in range(50, 100, 5):
        assert "preflight measure" not in text_of(verdict_on(facts_with(measurement(gib * GiB))))


def test_a_large_batch_is_tried_at_a_round_size():
    run = measurement(200 * GiB)
    gpu = replace(run.gpu, peaks=tuple(peak._replace(batch_size=100_000) for peak in run.gpu.peaks))
    run = replace(run, gpu=gpu, observed_settings={"train.batch_size": 100_000})
    assert smaller_batch(engine.context_of(facts_with(run))) == 27_000


@pytest.mark.parametrize(("gib", "is_tried"), [(4, False), (200, True)])
def test_a_smaller_batch_is_not_tried_only_because_some_samples_were_not_scanned(gib, is_tried):
    scan = DataScan(samples=1000, scanned=10, sizes_vary=True)
    run = replace(measurement(gib * GiB), rehearsal=Rehearsal(scans=(scan,)))
    assert (smaller_batch(engine.context_of(facts_with(run))) is not None) == is_tried


def test_a_batch_behind_a_short_flag_is_changed_there():
    spec = JobSpec({"train.batch_size": Setting(32, "stated", Source("command", "--batch-size"))})
    other = with_batch(["python", "train.py", "-j", "4", "-b", "32"], spec, 32, 12)
    assert other == (("python", "train.py", "-j", "4", "-b", "12"), "-b 12")
    assert with_batch(["python", "train.py", "-j", "32", "-b", "32"], spec, 32, 12) is None
