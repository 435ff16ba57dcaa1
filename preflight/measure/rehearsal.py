"""Reading what a run has shown of the whole run: its length, its saves, its ranks, and what was not reached."""

from collections.abc import Iterator
from dataclasses import replace

from preflight.measure.disk import with_saves
from preflight.records.measurement import THE_REST, Measurement, RankComparison, Rehearsal
from preflight.records.observations import DataScan, Growth, LongWait
from preflight.runner import events, journals
from preflight.runner.stats import RunStats
from preflight.runner.supervisor import RunResult

NOISE_SHARE = 0.02  # of a peak


def with_rehearsal(measurement: Measurement, run: RunResult, was_tried: bool) -> Measurement:
    """Add all that the run showed beyond its first steps."""
    if not measurement.outcome.steps:
        return replace(measurement, ranks=_ranks(run))
    progress = run.stats.first.last(events.Progressed)
    is_whole = run.reason in ("finished", "ended") and not measurement.outcome.death and _came_to_its_end(run.stats)
    missed = dict(_missed(run, is_whole))
    rehearsal = Rehearsal(
        scans=scans_of(run.stats),
        growths=_growths(run.stats),
        resumes=has_resumed(run) if run.restart else None,
        resumed_gpu_bytes=_resumed_gpu_bytes(run, measurement.gpu.allocated),
        reached=tuple(_reached(run, is_whole)),
        missed=tuple(missed),
        was_tried=was_tried,
        may_hide_death=any(missed.values()),
    )
    observed = dict(measurement.observed_settings)
    if progress and is_whole and not (progress.is_endless or progress.has_cut_a_stream):
        rehearsal = replace(rehearsal, steps=progress.step, saves=progress.saves)
        rehearsal = replace(rehearsal, evaluations=progress.evaluations, evaluation_batches=progress.evaluation_batches)
        observed["train.steps"] = progress.step
    if progress and progress.save_every:
        observed["train.save_every"] = progress.save_every
    rehearsal = with_saves(rehearsal, run.saves, progress.step if progress else 0)
    return replace(measurement, rehearsal=rehearsal, ranks=_ranks(run), observed_settings=observed)


def scans_of(stats: RunStats) -> tuple[DataScan, ...]:
    """Return the scan of each loader."""
    return tuple(event.scan for event in stats.first.all(events.ScanEnded))


def has_resumed(run: RunResult) -> bool:
    """Say whether the script, started again, read a file of its first save."""
    reads = run.restart.stats.all(events.PathRead) if run.restart else []
    first = next((save.written for save in run.saves if save.is_checkpoint), {})
    return any(read.path in first for read in reads)


def _came_to_its_end(stats: RunStats) -> bool:
    progress = stats.first.last(events.Progressed)
    return stats.first.has(events.ScriptEnded) or bool(progress and progress.is_endless)


def _reached(run: RunResult, is_whole: bool) -> Iterator[str]:
    rank = run.stats.first
    scans = scans_of(run.stats)
    if any(scan.sizes_vary for scan in scans):
        yield "the largest batch"
    if any(batch.is_last and batch.feeds_steps for batch in rank.all(events.BatchServed)):
        yield "an epoch's end"
    if rank.has(events.Evaluated):
        yield "evaluation"
    if rank.has(events.Saved):
        yield "saving"
    if has_resumed(run):
        yield "resuming"
    if is_whole and rank.has(events.ScriptEnded):
        yield "the last step"


def _missed(run: RunResult, is_whole: bool) -> Iterator[tuple[str, bool]]:
    """Yield each part that was not reached, and whether a death could hide in it."""
    progress = run.stats.first.last(events.Progressed)
    if not is_whole:
        yield THE_REST, True
    if not is_whole or not progress:
        return
    for line in progress.lost_lines:
        yield f"the condition at {line}", True
    for line in progress.clock_lines:  # mostly for the log, unless it is what saves
        yield f"what the clock starts at {line}", not progress.saves
    if any(scan.feeds_steps and not scan.scanned for scan in scans_of(run.stats)):
        yield "the largest batch", True
    if progress.has_cut_a_stream:
        yield "the end of the data stream", False
    if run.looks_for_checkpoint and (not run.restart or run.restart.reason not in ("finished", "ended")):
        yield "resuming", True


def _growths(stats: RunStats) -> tuple[Growth, ...]:
    """Of each memory and phase, the last word of the rank in which it grew more."""
    largest: dict[tuple[str, str], Growth] = {}
    for rank in (stats.first, stats.second):
        for kind, growth in {(one.memory, one.phase): one for one in rank.all(Growth)}.items():
            if growth.unseen > largest.get(kind, Growth()).unseen:
                largest[kind] = growth
    return tuple(largest.values())


def _resumed_gpu_bytes(run: RunResult, allocated: int) -> int:
    peaks = run.restart.stats.first.last(events.GpuPeaks) if run.restart and has_resumed(run) else None
    extra = peaks.highest.allocated - allocated if peaks else 0
    return extra if extra > NOISE_SHARE * allocated else 0


def _ranks(run: RunResult) -> RankComparison | None:
    ranks = (run.stats.first, run.stats.second)
    have_ended_well = not any(rank.has(events.ErrorRaised) for rank in ranks) and not run.ending.code
    agreed, mismatch = journals.compare(*run.collectives, have_ended_well)
    long_wait = max((wait for rank in ranks for wait in rank.all(LongWait)), default=None)
    if not (agreed or mismatch):
        return None
    group = run.stats.last(events.GroupCreated)
    evaluates_alone = (
        ranks[0].has(events.Evaluated) and ranks[1].has(events.ScriptEnded) and not ranks[1].has(events.Evaluated)
    )
    timeout = group.timeout if group and evaluates_alone else None
    doubt = why_ranks_may_differ(run.stats) if mismatch else None
    is_partial = any(map(journals.went_on_apart, run.collectives))
    return RankComparison(
        agreed=agreed,
        is_partial=is_partial,
        mismatch=mismatch,
        doubt=doubt,
        long_wait=long_wait,
        evaluation_timeout=timeout,
    )


def why_ranks_may_differ(stats: RunStats) -> str | None:
    """Name what may have led the two ranks apart here, and would not in the real job."""
    ranks = (stats.first, stats.second)
    if any(rank.has(events.ErrorRaised) for rank in ranks):  # a `finally` may hold a barrier
        return "one of them died"
    first, second = ([event.scan.is_whole for event in rank.all(events.ScanEnded)] for rank in ranks)
    if any(one != other for one, other in zip(first, second, strict=False)):
        return "only one of them found the end of its data in time"
    if all(rank.has(events.Evaluated) for rank in ranks) and not stats.first.has(events.DeviceState):
        return "their gradients were not averaged, so their evaluations differed"
    return None
