"""One `preflight measure`: the run, any further runs that it calls for, and the job with what they showed."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from preflight import engine, remembered
from preflight.job.measured import with_measurement
from preflight.measure import batch
from preflight.measure.death import death_of, script_output, with_real_shortage
from preflight.measure.hardware import choose_hardware, with_cards
from preflight.measure.launch import plan_launch, refuse_containers
from preflight.measure.notes import notes_on
from preflight.measure.options import RunOptions
from preflight.measure.record import measurement_of, with_ties
from preflight.measure.supervisor import Attempt, Reason, supervise
from preflight.measure.tally import Tally
from preflight.records.capacity import host_capacity, shm_capacity
from preflight.records.errors import InputError
from preflight.records.measurement import Measurement
from preflight.records.spec import Note
from preflight.records.units import MiB, size_text

WATCHED_RANKS = 2
MOST_CONFIRMATIONS = 2
JUDGED_EVERY_BYTES = 32 * MiB

Say = Callable[[str, str], None]  # told the stage that the script is at, and what it holds


class MeasureResult(NamedTuple):
    """What `measure` found."""

    facts: engine.Facts  # with the measurement laid over the job
    measurement: Measurement
    reason: Reason  # why the run ended
    output: str  # the last that the script wrote, if it died or never stepped


def measure(facts: engine.Facts, options: RunOptions, say: Say) -> MeasureResult:
    """Run the job's launch command. Raises InputError if it cannot be measured at all."""
    if not options.keep_writes:
        refuse_containers(facts.request.command)
    session = _Session(facts, options, say)
    attempt = session.run(facts.request.command)
    measurement = with_ties(session.measurement_of(attempt), attempt.tally, facts.request, facts.spec)
    if measurement.finished and measurement.virtual and attempt.reason != "time":  # or it would take as long again
        measurement = session.with_confirmed_batch(measurement)
    cannot_fit = attempt.reason == "fails" or measurement.gpu_ran_out_of > 0
    remembered.remember(facts.request, facts.spec, measurement, cannot_fit)
    notes = notes_on(attempt, measurement, session.hardware, options)
    shows_output = measurement.death or (attempt.reason in ("ended", "time") and not measurement.finished)
    output = script_output(attempt) if shows_output else ""
    return MeasureResult(session.facts_with(measurement, *notes), measurement, attempt.reason, output)


class _Session:
    def __init__(self, facts: engine.Facts, options: RunOptions, say: Say) -> None:
        self._facts, self._options, self._say = facts, options, say
        self._ctx = engine.context_of(facts)
        self.hardware = choose_hardware(facts, options.virtual)
        self._prefix = ""  # of each stage, in a further run
        self._judged = ("", 0)

    def run(self, command: tuple[str, ...], watched: int = WATCHED_RANKS) -> Attempt:
        """Watch two ranks, or one if there is no room for two."""
        plan = plan_launch(self._ctx, replace(self._facts.request, command=command), self.hardware.gpu == "real")
        if self.hardware.gpu == "real" and len(self.hardware.gpus) == 1:
            watched = 1
        attempt = supervise(plan, self.hardware, self._options, watched, self._review)
        _refuse_unwatched(attempt)
        can_run_again = attempt.reason == "memory" and attempt.tally.second.now and not self._options.keep_writes
        if can_run_again and not self._cannot_fit(attempt.tally):
            self._prefix = "again, with one rank: "
            return supervise(plan, self.hardware, self._options, 1, self._review)
        return attempt

    def measurement_of(self, attempt: Attempt) -> Measurement:
        measurement = measurement_of(attempt.tally, self._ctx, self.hardware)
        death, steps = death_of(attempt), measurement.steps
        ended_well = attempt.reason == "ended" and not death and steps > 0
        is_finished = ended_well or (steps >= self._options.steps and attempt.reason != "fails")
        measurement = replace(measurement, finished=is_finished, death=death, discarded=attempt.discarded)
        measurement = with_real_shortage(measurement, self.hardware)
        return replace(measurement, finished=False) if death and measurement.gpu_ran_out_of else measurement

    def with_confirmed_batch(self, measurement: Measurement) -> Measurement:
        """Add the peaks of a run at the largest batch that should fit, where the job's own does not."""
        for _ in range(0 if self._options.keep_writes else MOST_CONFIRMATIONS):
            ctx = engine.context_of(self.facts_with(measurement), is_trial=True)
            size, own = batch.smaller_batch(ctx), ctx.job.train.batch_size
            if not size or not own or batch.is_confirmed(size, measurement):
                break
            other = batch.with_batch(self._facts.request.command, self._facts.spec, own, size)
            if not other:
                break
            self._prefix = f"again, with a batch of {size}: "
            again = self.measurement_of(self.run(other.command, watched=1))
            took_effect = again.seen.get(batch.KEY, size) == size and again.gpu_allocated < measurement.gpu_allocated
            if not (again.finished and took_effect):
                break
            peaks = batch.with_run(measurement.gpu_peaks, [replace(peak, batch_size=size) for peak in again.gpu_peaks])
            flags = {**measurement.batch_flags, str(size): other.flag}
            measurement = replace(measurement, gpu_peaks=peaks, batch_flags=flags)
        return measurement

    def facts_with(self, measurement: Measurement, *notes: Note) -> engine.Facts:
        facts = self._facts
        if measurement.virtual and self.hardware.assumed:
            facts = with_cards(facts, self.hardware.assumed)
        spec = with_measurement(facts.spec, measurement)
        return facts._replace(spec=replace(spec, notes=spec.notes + notes))

    def _review(self, tally: Tally) -> bool:
        rank = tally.first
        if "finished" in rank.heard:
            stage = "letting the workers fill their queues"
        elif rank.steps >= self._options.steps and self._options.cycle:
            stage = "running on to an evaluation and a save"
        elif rank.is_training:
            stage = f"step {min(rank.steps + 1, self._options.steps)} of {self._options.steps}"
        else:
            stage = "starting the script"
        held = f"a rank holds {size_text(rank.now)} of RAM" if rank.now else ""
        self._say(self._prefix + stage, held)
        # Judging takes far longer than looking, so it waits until there is more to judge.
        state = (stage, (tally.first.now + tally.second.now + tally.outside + tally.shm_files) // JUDGED_EVERY_BYTES)
        is_news, self._judged = state != self._judged, state
        return is_news and self._cannot_fit(tally)

    def _cannot_fit(self, tally: Tally) -> bool:
        """On what was measured: a formula's failure is what the user came to have checked."""
        facts = self._facts
        if self.hardware.assumed and tally.heard.get("has_gpu"):  # this machine may not be the job's
            return False
        measurement = measurement_of(tally, self._ctx, self.hardware)
        ctx = engine.context_of(self.facts_with(measurement), is_trial=True)
        selection = engine.selection_of(facts.request, ctx)
        memories = {"memory.host": (ctx.estimates.host, host_capacity), "memory.shm": (ctx.estimates.shm, shm_capacity)}
        for id, (estimate, capacity_of) in memories.items():
            capacity = None if selection.reason_to_skip(id) else capacity_of(ctx.job, ctx.machine)
            is_measured = estimate and any(term.measured for term in estimate.terms)
            if estimate and capacity and is_measured and capacity.status(estimate) == "fail":
                return True
        return False


def _refuse_unwatched(attempt: Attempt) -> None:
    heard = attempt.tally.heard
    if "too_old" in heard:
        raise InputError(f"measure needs torch 2.1 or later, and the script imports {heard['too_old']}")
    if "started" not in heard and attempt.reason == "ended":
        why = attempt.ending.failure or "give the line that starts it, such as torchrun train.py"
        raise InputError(f"the launch command started no Python script that could be watched: {why}")
