"""Turning a rank's events into the part of a measurement that tells its time."""

from statistics import median

from preflight.records.measurement import TimeUse
from preflight.runner import events
from preflight.runner.stats import EventLog


def time_use(rank: EventLog) -> TimeUse | None:
    """Return what its steady steps showed, or None if it reached none."""
    step = rank.last(events.StepRecorded)
    if step is None:
        return None
    evaluation = rank.last(events.EvaluationRecorded)
    loader_seconds = sum(count * _batch_seconds(rank, dataset) for dataset, count in step.batches.items())
    return TimeUse(
        step=step.work,
        seconds=step.seconds,
        spread=round(step.spread, 3),
        loader_seconds=round(loader_seconds, 6),
        handles_signals=step.handles_signals,
        evaluation=evaluation.work if evaluation else None,
        evaluation_loader_seconds=round(_batch_seconds(rank, evaluation.dataset), 6) if evaluation else 0.0,
    )


def _batch_seconds(rank: EventLog, dataset: str) -> float:
    """The median, as a process's first batch also pays for imports and for filling buffers.

    Waiting counts only as far as every batch did it, since the run itself holds processes up.
    """
    batches = [batch for batch in rank.all(events.BatchTimed) if batch.dataset == dataset]
    if not batches:
        return 0.0
    return median(batch.seconds for batch in batches) + min(batch.blocked_seconds for batch in batches)
