"""The size on disk of what a job saves."""

from preflight.estimate.gpu.plan import FP32, Plan
from preflight.estimate.gpu.state import has_master_weights, state_bytes
from preflight.estimate.unmodelled import widened
from preflight.records.estimate import Estimate
from preflight.records.job import Job
from preflight.records.sizes import Sizes


def estimate_checkpoint(job: Job, sizes: Sizes) -> Estimate | None:
    """One saved checkpoint, optimizer state included. A script may save less: 16-bit weights alone."""
    plan = Plan.of(job, sizes)
    if plan is None:
        return None
    each = plan.base_bytes if plan.is_zero else plan.trained_bytes
    name, count = ("adapters", plan.trained) if plan.has_adapters else ("weights", plan.total)
    low = plan.trained / count * min(1, plan.compute_bytes / each) if count else 0
    terms = [
        plan.term(name, count, each, low=low),
        plan.term("optimizer state", plan.trained, state_bytes(plan), low=0),
        plan.term("fp32 master weights", plan.trained, FP32 * has_master_weights(plan), low=0),
    ]
    return Estimate.peak({"saving": widened(terms, job)})
