"""The size on disk of what a job saves."""

from preflight.estimate.gpu.optimizer import has_master_weights, state_bytes
from preflight.estimate.gpu.plan import FP32, Plan
from preflight.estimate.gpu.weights import model_bytes
from preflight.estimate.unmodelled import widened
from preflight.records.estimate import Estimate, Range
from preflight.records.job import Job
from preflight.records.sizes import Sizes


def estimate_checkpoint(job: Job, sizes: Sizes) -> Estimate | None:
    """Estimate one saved checkpoint, optimizer state included. A script may save less: 16-bit weights alone."""
    plan = Plan.of(job, sizes)
    if plan is None:
        return None
    name, count = ("adapters", plan.trained) if plan.has_adapters else ("weights", plan.total)
    each = model_bytes(plan)
    least = min(each, plan.compute_bytes) * plan.trained / max(count, 1)
    terms = [plan.term(name, "weights", count, Range(least, each, each))]
    if job.train.saves_optimizer:
        terms.append(plan.term("optimizer state", "optimizer", plan.trained, Range.around(state_bytes(plan), low=0)))
    if job.train.saves_optimizer and has_master_weights(plan):
        terms.append(plan.term("fp32 master weights", "optimizer", plan.trained, Range.around(FP32, low=0)))
    if job.train.ema:
        terms.append(plan.term("EMA weights", "weights", plan.trained, Range.around(plan.trained_bytes, low=0)))
    return Estimate.peak({"saving": widened(terms, job)})
