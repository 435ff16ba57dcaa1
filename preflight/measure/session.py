"""One `preflight measure`: the run, any further runs that it calls for, and the job with what they showed."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from preflight import engine, measurements
from preflight.measure import batch
from preflight.measure.death import death_of, may_come_of_a_jump, script_output, with_real_shortage
from preflight.measure.hardware import choose_hardware, with_cards
from preflight.measure.inputs import inputs_of
from preflight.measure.launch import run_spec
from preflight.measure.notes import notes_on
from preflight.measure.record import measurement_of
from preflight.measure.rehearsal import has_resumed, with_rehearsal
from preflight.measurements.fingerprint import fingerprint_before, with_inputs
from preflight.records.context import Context
from preflight.records.errors import InputError
from preflight.records.measurement import Measurement
from preflight.records.settings import Note
from preflight.records.units import MiB, size_text
from preflight.runner import events, supervisor
from preflight.runner.spec import RunOptions
from preflight.runner.stats import RunStats
from preflight.runner.supervisor import RunResult

MOST_CONFIRMATIONS = 2
MOST_WALK_SECONDS = 90.0  # that a run may take to come to a death again without a jump
EVALUATED_BATCHES_A_STEP = 3  # in time
JUDGED_EVERY_BYTES = 32 * MiB

Say = Callable[[str, str], None]  # told the stage that the script is at, and what it holds


class MeasureResult(NamedTuple):
    """What `measure` found."""

    facts: engine.Facts  # with the measurement
    measurement: Measurement
    output: str  # the last that the script wrote, if it died or never stepped


def measure(facts: engine.Facts, options: RunOptions, say: Say, wants_virtual: bool = False) -> MeasureResult:
    """Run the job's launch command, and remember what it showed. Raises InputError if it cannot be measured at all."""
    session = _Session(facts, options, say, wants_virtual)
    before = fingerprint_before(facts.request, facts.spec)
    run = session.with_confirmed_death(session.run(facts.request.command, may_restart=True))
    measurement = with_inputs(session.measurement_of(run), before, facts.request, inputs_of(run))
    outcome = measurement.outcome
    if outcome.finished and measurement.gpu.virtual and run.reason != "time":  # or it would take as long again
        measurement = session.with_confirmed_batch(measurement)
    measurements.remember(facts.request, facts.spec, measurement)
    notes = notes_on(run, measurement, session.choice, options)
    shows_output = outcome.death or (run.reason in ("ended", "time") and not outcome.finished)
    last_run = run.restart if run.restart and outcome.death and outcome.death.on_restart else run
    output = script_output(last_run) if shows_output else ""
    return MeasureResult(session.facts_with(measurement, *notes), measurement, output)


class _Session:
    def __init__(self, facts: engine.Facts, options: RunOptions, say: Say, wants_virtual: bool) -> None:
        self._facts, self._options, self._say = facts, options, say
        self._ctx = engine.context_of(facts)
        self.choice = choose_hardware(facts, wants_virtual)
        self._prefix = ""  # of each stage, in a further run
        self._judged = ("", 0)

    def run(self, command: tuple[str, ...], **changes: Any) -> RunResult:
        """Watch two ranks, or one if there is no room for two. `changes` are to the run's spec."""
        request = replace(self._facts.request, command=command)
        spec = run_spec(self._ctx, request, self.choice.hardware, self._options)._replace(**changes)
        run = supervisor.run(spec, self._should_stop, self._show_restart)
        _refuse_unwatched(run)
        can_run_again = run.reason == "memory" and run.stats.second.now and not self._options.keep_writes
        if can_run_again and not self._cannot_fit(run.stats):
            self._prefix = "again, with one rank: "
            return self.run(command, **changes | {"watched_ranks": 1})
        return run

    def with_confirmed_death(self, run: RunResult) -> RunResult:
        """Where a jump may have killed the script, run it again without the jumps, if that is quick enough."""
        for _ in range(0 if self._options.keep_writes else MOST_CONFIRMATIONS):
            progress, jumps = run.stats.first.last(events.Progressed), run.stats.first.all(events.Jumped)
            if not (progress and may_come_of_a_jump(run)):
                break
            until = progress.step + 2
            batches = sum(jump.skipped for jump in jumps if jump.is_evaluation) / EVALUATED_BATCHES_A_STEP
            # What a shortened evaluation has caused once, it would cause in each later one.
            whole_until = sys.maxsize if jumps[-1].is_evaluation else until
            changes = {"may_restart": True, "whole_evaluations_until": whole_until}
            if (progress.step + batches) * progress.step_seconds <= MOST_WALK_SECONDS:
                changes["walks_until"] = until
            elif not jumps[-1].is_evaluation or batches * progress.step_seconds > MOST_WALK_SECONDS:
                break
            self._prefix = "again, to confirm an error: "
            run = self.run(self._facts.request.command, **changes)
        return run

    def measurement_of(self, run: RunResult) -> Measurement:
        measurement = measurement_of(run.stats, self._ctx.job, self.choice.hardware)
        death, steps = death_of(run), measurement.outcome.steps
        ended_well = run.reason in ("ended", "finished") and not death and steps > 0
        stopped_early = run.reason == "stopped"
        outcome = replace(
            measurement.outcome,
            finished=ended_well or (steps >= self._options.steps and not stopped_early),
            stopped_early=stopped_early,
            timed_out=run.reason == "time",
            death=death,
            discarded=run.discarded,
            held_back=run.held_back,
        )
        measurement = with_rehearsal(replace(measurement, outcome=outcome), run, self._options.cycle)
        if run.restart and has_resumed(run) and (death := death_of(run.restart)):
            death = replace(death, on_restart=True, is_certain=False)  # the job may never be started again
            return replace(measurement, outcome=replace(outcome, death=death))
        return with_real_shortage(measurement, self.choice.hardware)

    def with_confirmed_batch(self, measurement: Measurement) -> Measurement:
        """Add the peaks of a run at the largest batch that should fit, where the job's own does not."""
        for _ in range(0 if self._options.keep_writes else MOST_CONFIRMATIONS):
            ctx, gpu = self._context_with(measurement), measurement.gpu
            size, own = batch.smaller_batch(ctx), ctx.job.train.batch_size
            if not size or not own or batch.is_confirmed(size, measurement):
                break
            other = batch.with_batch(self._facts.request.command, self._facts.spec, own, size)
            if not other:
                break
            self._prefix = f"again, with a batch of {size}: "
            again = self.measurement_of(self.run(other.command, watched_ranks=1))
            took_effect = again.observed_settings.get(batch.KEY, size) == size and again.gpu.allocated < gpu.allocated
            if not (again.outcome.finished and took_effect):
                break
            peaks = batch.with_run(gpu.peaks, [peak._replace(batch_size=size) for peak in again.gpu.peaks])
            flags = {**gpu.batch_flags, str(size): other.flag}
            measurement = replace(measurement, gpu=replace(gpu, peaks=peaks, batch_flags=flags))
        return measurement

    def facts_with(self, measurement: Measurement, *notes: Note) -> engine.Facts:
        facts = self._facts
        if measurement.gpu.virtual and self.choice.assumed:
            facts = with_cards(facts, self.choice.assumed)
        facts = facts.with_measurement(measurement)
        return facts._replace(spec=replace(facts.spec, notes=facts.spec.notes + notes))

    def _context_with(self, measurement: Measurement) -> Context:
        return engine.context_of(self.facts_with(measurement), is_trial=True)

    def _should_stop(self, stats: RunStats) -> bool:
        """Show the progress, and say whether the job has already failed for certain."""
        rank = stats.first
        if rank.has(events.Finished):
            stage = "letting the workers fill their queues"
        elif rank.steps >= self._options.steps and self._options.cycle:
            stage = "scanning the data" if rank.is_scanning else "rehearsing the rest of the run"
        elif rank.is_training:
            stage = f"step {min(rank.steps + 1, self._options.steps)} of {self._options.steps}"
        else:
            stage = "starting the script"
        held = f"a rank holds {size_text(rank.now)} of RAM" if rank.now else ""
        if progress := rank.last(events.Progressed):
            held = f"at step {progress.step:,}"
        self._say(self._prefix + stage, held)
        # Judging takes far longer than looking, so it waits until there is more to judge.
        state = (stage, (rank.now + stats.second.now + stats.outside + stats.shm_files) // JUDGED_EVERY_BYTES)
        is_news, self._judged = state != self._judged, state
        return is_news and self._cannot_fit(stats)

    def _show_restart(self, stats: RunStats) -> bool:
        self._say(self._prefix + "starting it again, from its first checkpoint", "")
        return False

    def _cannot_fit(self, stats: RunStats) -> bool:
        """Judge only what was measured: a formula's failure is what the user came to have checked."""
        if self.choice.assumed and stats.has_gpu:  # this machine may not be the job's
            return False
        ctx = self._context_with(measurement_of(stats, self._ctx.job, self.choice.hardware))
        selection = engine.selection_of(self._facts.request, ctx)
        for kind in ("host", "shm"):
            estimate, capacity = getattr(ctx.estimates, kind), ctx.capacity(kind)
            if not estimate or not capacity or selection.reason_to_skip(f"memory.{kind}"):
                continue
            if capacity.status(estimate) == "fail" and any(term.measured for term in estimate.terms):
                return True
        return False


def _refuse_unwatched(run: RunResult) -> None:
    if too_old := run.stats.last(events.TorchTooOld):
        need = f"needs torch {too_old.least} or later, and the script imports {too_old.version}"
        if too_old.is_for_virtual_gpu:
            raise InputError(f"the virtual GPU {need}; upgrade it, or measure RAM alone under a CPU-only torch")
        raise InputError(f"measure {need}")
    if not run.stats.has(events.ProcessStarted) and run.reason == "ended":
        why = run.ending.failure or "give the line that starts it, such as torchrun train.py"
        if run.held_back:
            why += f"; the sandbox {run.held_back}, which --allow-network lets through"
        raise InputError(f"the launch command started no Python script that could be watched: {why}")
