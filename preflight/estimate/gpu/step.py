"""One rank's tensors in each phase of a training step."""

from preflight.estimate.gpu import state
from preflight.estimate.gpu.plan import Plan
from preflight.records.estimate import Estimate, Gap, Term
from preflight.records.job import Job
from preflight.records.sizes import Sizes


def estimate_step(job: Job, sizes: Sizes) -> Estimate | None:
    """One rank's tensors alone, wherever they live."""
    plan = Plan.of(job, sizes)
    return Estimate.peak(*phases_of(plan, sizes)) if plan else None


def phases_of(plan: Plan, sizes: Sizes) -> tuple[dict[str, list[Term]], list[Gap]]:
    resident = [*state.weights(plan), *state.optimizer_state(plan), *state.buckets(plan)]
    phases = {"optimizer step": [*resident, *state.gradients(plan), *state.step_temporaries(plan)]}
    return phases, [Gap("activations", "add --trace")]
