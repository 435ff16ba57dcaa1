"""How long a job takes, and what `job.time` makes of that."""

from dataclasses import replace

import pytest

from preflight import InputError, engine, run_checks
from preflight.job.native import read_settings
from preflight.measurements.file import measurement_data, read_measurement
from preflight.records.cards import find_card
from preflight.records.measurement import Changes, GpuUse, Measurement, Rehearsal, RunOutcome, TimeUse
from preflight.records.observations import GpuModel, GpuPeak, Kernels, Work
from preflight.records.units import GiB
from tests.support import JOB_FILE, facts_for, text_of

HOUR = 3600
LLAMA = {"model.path": "meta-llama/Llama-3.2-1B", "train.precision": "bf16-true", "train.seq_len": 2048}
LLAMA |= {"train.batch_size": 4}
ONE_SECOND = Work((Kernels("forward", "product", "16-bit", 100, 236 * 10**12, 10**9),))  # on an A100


def on(card, count=1, **more):
    found = find_card(card)
    return {"gpus": [{"name": found.title, "memory": found.memory, "capability": found.capability}] * count} | more


def measured(work=ONE_SECOND, rehearsal=None, observed=None, **time):
    peak = GpuPeak("backward", None, 8, (GpuModel("Net", 4 * GiB, True),), gradients=4 * GiB, activations=GiB)
    return Measurement(
        outcome=RunOutcome(finished=True, steps=5),
        gpu=GpuUse(allocated=peak.allocated, reserved=peak.allocated, peaks=(peak,), virtual=bool(work)),
        time=TimeUse(step=work, **time),
        rehearsal=rehearsal,
        observed_settings={"train.batch_size": 8, "launch.nproc": 1, "loader.num_workers": 0} | (observed or {}),
    )


def context(job, run=None, machine=None):
    facts = facts_for(job, machine or on("A100", 8, cpus=64))
    return engine.context_of(facts.with_measurement(run) if run else facts)


def verdict(job, run=None, machine=None):
    facts = facts_for(job, machine or on("A100", cpus=64))
    report = engine.report_on(facts.with_measurement(run) if run else facts)
    return next(one for one in report.checks if one.id == "job.time")


def test_a_transformer_takes_what_its_operations_do_at_a_usual_share_of_the_peak():
    step = context(LLAMA).time.step
    at_peak = 6 * 1.24e9 * 4 * 2048 / 312e12
    assert step.least < at_peak < step.low < step.expected < step.high
    assert 0.35 < at_peak / step.expected < 0.65


def test_faster_cards_adapters_and_tf32_take_less_and_checkpointing_more():
    def seconds(changes, card="A100"):
        return context(LLAMA | changes, machine=on(card)).time.step.expected

    assert seconds({}, "B200") < seconds({}, "H100") < seconds({}) < seconds({}, "4090") < seconds({}, "L4")
    assert seconds({"model.method": "lora"}) < seconds({}) < seconds({"train.activation_checkpointing": True})
    assert seconds({"train.precision": "fp32", "train.tf32": True}) < seconds({"train.precision": "fp32"}) / 2


def test_a_measured_step_follows_the_batch_and_the_ranks():
    ctx = context({"train.batch_size": 8}, measured())
    assert ctx.time.step.expected == pytest.approx(1, rel=0.02)
    assert ctx.what_if({"train.batch_size": 4}).time.step.expected == pytest.approx(0.5, rel=0.02)
    assert ctx.what_if({"train.batch_size": 4, "train.grad_accum": 2}).time.step.expected == pytest.approx(1, rel=0.02)
    networks = [dict(ctx.what_if({"launch.nproc": 8, "launch.nnodes": n}).time.parts)["the network"] for n in (1, 2)]
    assert 0.02 < networks[0] < networks[1] < 0.1


def test_a_real_card_s_time_is_taken_as_it_was_measured():
    timing = context({"train.steps": 1000}, measured(None, seconds=0.25)).time
    assert (timing.basis, timing.step.expected, timing.total.expected) == ("timed", 0.25, 250)


def test_work_that_cannot_be_priced_is_named_and_widens_the_range():
    unknown = Kernels("forward", "unknown", "", 1, 0, 10**11, name="nms")
    known, timing = context({}, measured()).time, context({}, measured(Work((*ONE_SECOND.kernels, unknown)))).time
    assert timing.doubts == ("could not price nms",)
    assert timing.step.expected > known.step.expected
    assert timing.step.high > 2 * known.step.high


def test_the_total_adds_evaluations_and_saves():
    rehearsal = Rehearsal(evaluations=10, evaluation_batches=20, saves=5, save_bytes=10 * 10**9)
    total = context({"train.steps": 1000}, measured(rehearsal=rehearsal, evaluation=ONE_SECOND)).time.total
    assert total.expected == pytest.approx(1000 + 200 + 50, rel=0.02)


@pytest.mark.parametrize(
    ("hours", "saves", "resumes", "status"),
    [
        (20, 1, None, "pass"),
        (11, 1, None, "warn"),  # within the range
        (7, 1, None, "warn"),  # below it, but not below the card's peak rate
        (2, 1, None, "fail"),
        (2, 0, None, "fail"),
        (2, 2, True, "fail"),  # its first checkpoint comes too late
        (2, None, None, "warn"),
        (2, 20, False, "warn"),
        (2, 20, True, "pass"),
    ],
)
def test_a_run_of_ten_hours_against_its_limit(hours, saves, resumes, status):
    run = measured(rehearsal=Rehearsal(saves=saves, resumes=resumes))
    found = verdict({"train.steps": 10 * HOUR, "resources.time": f"{hours}h"}, run)
    assert found.status == status
    assert status == "pass" or found.fixes[0].set == {"resources.time": 14 * HOUR}


def test_no_failure_rests_on_work_that_is_in_doubt_or_on_saves_that_may_be_unseen():
    job = {"train.steps": 10 * HOUR, "resources.time": "1h"}
    assert verdict(job, measured(rehearsal=Rehearsal(saves=0), spread=2)).status == "warn"
    assert verdict(job, measured(rehearsal=Rehearsal(saves=0), handles_signals=True)).status == "warn"
    assert verdict(job, measured(rehearsal=Rehearsal(saves=0, missed=("what the clock starts",)))).status == "warn"
    job |= LLAMA | {"train.save_every": 10 * HOUR}
    assert verdict(job).status == "fail"
    assert verdict(job | {"train.padded": False}).status == "skip"


def test_after_an_edit_the_measured_run_neither_passes_nor_fails_the_limit():
    run = measured(rehearsal=Rehearsal(saves=0), observed={"train.steps": 100, "train.batch_size": 4})
    edited = replace(run, changes=Changes(edits=("train.py",)))
    assert verdict({"resources.time": "1h"}, run).status == "pass"
    assert verdict({"resources.time": "1h"}, edited).status == "skip"
    by_formulas = LLAMA | {"train.steps": 10 * HOUR, "resources.time": "1h"}
    assert verdict(by_formulas, edited).status == "warn"  # the edit may have added the saves


def test_a_slow_loader_warns_only_where_it_wastes_an_hour_and_its_fix_clears_it():
    run = measured(loader_seconds=4)
    assert verdict({"train.steps": 100}, run).status == "pass"
    found = verdict({"train.steps": 10_000}, run)
    assert found.status == "warn"
    assert "the loader bounds a step" in text_of(found)
    assert verdict({"train.steps": 10_000} | found.fixes[0].set, run).status == "pass"
    assert "CPUs" in text_of(verdict({"train.steps": 10_000, "loader.num_workers": 8}, run, on("A100", cpus=1)))


def test_a_job_without_evidence_skips():
    assert verdict({"model.params": "1B", "resources.time": "1h"}).status == "skip"
    assert verdict(LLAMA, machine={"gpus": [{"name": "NVIDIA X1", "memory": 80 * GiB}]}).status == "skip"


def test_the_work_is_kept_in_a_measurement_s_file():
    run = measured(evaluation=ONE_SECOND, loader_seconds=0.5)
    assert read_measurement(measurement_data(run), JOB_FILE) == replace(run, source=JOB_FILE)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [(600, 600), ("12h", 12 * HOUR), ("1h 30min", 5400), ("1.5 days", 36 * HOUR), ("1-02:00:00", 26 * HOUR)],
)
def test_a_limit_as_people_write_it(written, seconds):
    assert read_settings({"resources.time": written}, JOB_FILE)["resources.time"].value == seconds


@pytest.mark.parametrize("written", ["12:00", "soon", "1h30", 0, -5, [1]])
def test_a_limit_that_could_be_misread_is_refused(written):
    with pytest.raises(InputError, match="12h"):
        read_settings({"resources.time": written}, JOB_FILE)


def read(tmp_path, name, text):

    (tmp_path / name).write_text(text)
    return run_checks(config=str(tmp_path / name), gpu="H100", quiet=True, select=["job.time"]).job


@pytest.mark.parametrize(
    ("option", "seconds"),
    [("--time=90", 5400), ("-t 10:30", 630), ("--time 4:00:00", 4 * HOUR), ("--time=1-12", 36 * HOUR), ("-t 0", None)],
)
def test_slurm_s_limit(tmp_path, option, seconds):
    assert read(tmp_path, "job.sh", f"#!/bin/sh\n#SBATCH {option}\npython train.py\n").resources.time == seconds


def test_a_job_that_is_signalled_before_its_end_may_save_then(tmp_path):
    job = read(tmp_path, "job.sh", "#!/bin/sh\n#SBATCH -t 60 --signal=USR1@90\npython train.py\n")
    assert not job.is_certain("resources.time")


def test_the_earliest_deadline_of_a_manifest(tmp_path):
    pod = "{activeDeadlineSeconds: 900, containers: [{command: [python, train.py]}]}"
    text = f"apiVersion: batch/v1\nkind: Job\nspec: {{activeDeadlineSeconds: 600, template: {{spec: {pod}}}}}\n"
    assert read(tmp_path, "job.yaml", text).resources.time == 600
