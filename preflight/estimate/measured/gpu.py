"""One GPU's memory, from torch's peaks in a run, with what torch's allocator never sees."""

from dataclasses import replace
from math import log

from preflight.estimate import names
from preflight.estimate.gpu import estimate_gpu
from preflight.estimate.gpu.overhead import SLACK, context_term, cudnn_workspace_term, nccl_terms
from preflight.estimate.measured.baseline import MeasuredJob, measured_term
from preflight.records.estimate import Estimate, Gap, Kind, Range, Term
from preflight.records.job import Job
from preflight.records.observations import GpuPeak
from preflight.records.units import MiB

TENSORS = "torch's tensors"
REFUSED = "what did not fit"

# On an H100, the least memory in which a run survived, beyond its allocated peak: the median of 51, and the most.
SLACK_SHARE = Range(0, 0.04, 0.13)
RECURRENT_SHARE = Range(0, 0.15, 0.25)  # cuDNN's reserve for an LSTM took 15% there, and the run needed 23%
CLOSE = 0.1  # a run of fixed shapes is left undecided only within this share of the card
# Margins, as shares of how far a peak was scaled. Activations include some tensors that do not grow, so scaling
# them up errs on the safe side. More ranks gather layers that the run did not.
GROWING_DOUBT, SHRINKING_DOUBT, SHARDING_DOUBT = 0.05, 0.1, 0.2
UNKNOWN_DOUBT = 0.25  # of the peak, after a change of a key that only the formulas follow
LONGER_BATCHES = 0.5  # of the activations, where shapes vary

_SCALED_HERE = (
    "train.batch_size",
    "train.global_batch_size",
    "train.grad_accum",
    "train.seq_len",
    "train.strategy",
    "launch.nproc",
    "launch.nnodes",
)
_SHARDED_KINDS = {
    "zero1": ("optimizer",),
    "zero2": ("optimizer", "gradients"),
    "zero3": ("optimizer", "gradients", "weights"),
    "fsdp": ("optimizer", "gradients", "weights"),
}
_PHASES = {
    "setup": "start-up",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer's step",
}


def measured_gpu(measured: MeasuredJob, formula: Estimate | None) -> Estimate | None:
    """Return the peak of one GPU, or None if the run had none."""
    gpu = measured.run.gpu
    if not (gpu.allocated or gpu.ran_out_of) or measured.job.launch.device == "cpu":
        return None
    factor = _formula_factor(measured)
    phases = {_phase_text(peak): _tensors(peak, measured, factor) for peak in _nearest_run(measured)}
    if not phases:
        phases = {names.TRAINING: [measured_term(TENSORS, "mixed", Range.exact(gpu.allocated * factor))]}
    phase = max(phases, key=lambda name: _expected(phases[name]))
    allocated = _expected(phases[phase])
    terms = [*phases[phase], *_beside_tensors(measured, allocated)]
    uncounted = ["longer batches later on"] if gpu.shapes_vary or not gpu.peaks else []
    estimate = replace(
        Estimate.peak({phase: terms}, uncounted=uncounted),
        allocated=allocated,
        reserved=round(gpu.reserved * allocated / max(gpu.allocated, 1)),
        parameters=formula.parameters if formula else None,
    )
    estimate = _bounded(estimate, measured, formula)
    if gpu.unbounded_at:
        gap = Gap(
            f"the tensors whose size follows from the model's output ({gpu.unbounded_at})", "measure on a real GPU"
        )
        return replace(estimate, high=None, gaps=(gap,))
    return estimate


def _expected(terms: list[Term]) -> int:
    return sum(term.expected for term in terms)


def _phase_text(peak: GpuPeak) -> str:
    phase = _PHASES.get(peak.phase, peak.phase)
    return f"{phase}, at {peak.line}" if peak.line else phase


def _nearest_run(measured: MeasuredJob) -> list[GpuPeak]:
    """Return the peaks of the run whose batch is nearest to the job's."""
    peaks, batch = measured.run.gpu.peaks, measured.job.train.batch_size
    batches = {peak.batch_size for peak in peaks if peak.batch_size}
    if not batch or not batches:
        return list(peaks)
    nearest = min(sorted(batches), key=lambda one: abs(log(one / batch)))
    return [peak for peak in peaks if peak.batch_size == nearest]


def _growth(measured: MeasuredJob, peak: GpuPeak) -> float:
    """Return the job's activations, as a multiple of those of the run that showed this peak."""
    batch = measured.job.train.batch_size
    return measured.ratio("train.seq_len") * (batch / peak.batch_size if batch and peak.batch_size else 1)


def _tensors(peak: GpuPeak, measured: MeasuredJob, factor: float) -> list[Term]:
    """Return what is alive at this peak, scaled to the job's batch and ranks."""
    measured_job, growth = measured.as_measured(), _growth(measured, peak)

    def term(name: str, kind: Kind, size: int, scale: float) -> Term:
        scaled = size * scale * factor
        doubt = abs(scaled - size) * SHARDING_DOUBT
        if kind == "activations":
            doubt = max((scaled - size) * GROWING_DOUBT, (size - scaled) * SHRINKING_DOUBT)
        return measured_term(name, kind, Range(max(scaled - doubt, 0), scaled, scaled + doubt))

    def share(kind: Kind) -> float:
        return shards(measured_job, kind) / shards(measured.job, kind)

    gradients = peak.gradients
    if measured.ratio("train.grad_accum") > 1 and peak.phase != "setup":  # they then outlast the next forward pass
        gradients = max(one.gradients for one in measured.run.gpu.peaks)
    weights = []
    for model in peak.models:
        name = f"{model.name} ({'weights' if model.is_trained else 'frozen'})"
        # A frozen model may not be sharded with the trained one, so more ranks are not taken to shrink it.
        weights.append(term(name, "weights", model.size, max(share("weights"), 0 if model.is_trained else 1)))
    return [
        *weights,
        term("gradients", "gradients", gradients, share("gradients")),
        term("optimizer state", "optimizer", peak.optimizer, share("optimizer")),
        term("activations", "activations", peak.activations, growth),
        term("other tensors", "mixed", peak.other, 1),
    ]


def shards(job: Job, kind: Kind) -> int:
    """Return over how many ranks the job spreads its weights, gradients or optimizer state."""
    return job.parallelism.shard if kind in _SHARDED_KINDS.get(job.train.strategy, ()) else 1


def _formula_factor(measured: MeasuredJob) -> float:
    """Return how the formulas say that the changes move the peak, apart from those that `_tensors` follows."""
    measured_job = measured.as_measured(apart_from=_SCALED_HERE if measured.run.gpu.peaks else ())
    if measured_job is measured.job:
        return 1.0
    after, before = (
        estimate_gpu(job.on_gpu(), measured.sizes, measured.machine) for job in (measured.job, measured_job)
    )
    if not (after and after.allocated and before and before.allocated):
        return 1.0
    # What the run held beyond the formula is taken to stay.
    return max(1 + (after.allocated - before.allocated) / max(measured.run.gpu.allocated, before.allocated), 0)


def _beside_tensors(measured: MeasuredJob, allocated: int) -> list[Term]:
    gpu = measured.run.gpu
    has_group = measured.run.observed_settings.get("launch.backend") == "nccl"
    terms = [_slack(measured, allocated), context_term(measured.machine)]
    if has_group or measured.job.world_size > 1:
        terms += nccl_terms(measured.job, has_group)
    if gpu.virtual and gpu.cudnn:
        workspace = cudnn_workspace_term(allocated)
        if gpu.cudnn == "recurrent":
            share = 1 if gpu.may_vanish is None else min(gpu.may_vanish / gpu.allocated, 1)
            workspace = workspace.resized(RECURRENT_SHARE * allocated * share + workspace.size * (1 - share))
        terms.append(workspace)
    if gpu.ran_out_of and not gpu.virtual and not measured.is_guess:
        missing = max(gpu.ran_out_of - allocated - sum(term.low for term in terms), 0)
        terms.append(measured_term(REFUSED, "mixed", Range.exact(missing + MiB)))
    return terms


def _slack(measured: MeasuredJob, allocated: int) -> Term:
    """A full allocator hands its free blocks back and tries again, so a job needs less than a roomy card reserves."""
    gpu, slack = measured.run.gpu, SLACK_SHARE * allocated
    if measured.is_guess or (gpu.ran_out_of and measured.run.changes.surroundings):
        return Term.of(SLACK, "overhead", slack)
    reserve = max(gpu.reserved - allocated, 0)
    if gpu.ran_out_of and gpu.virtual:  # it had handed them back, and the card was still too small
        return measured_term(SLACK, "overhead", Range(max(reserve - CLOSE * allocated, 0), reserve, reserve))
    return Term.of(SLACK, "overhead", Range(0, min(slack.expected, reserve), min(slack.high, reserve)))


def _bounded(estimate: Estimate, measured: MeasuredJob, formula: Estimate | None) -> Estimate:
    """Set the bounds by how far this run speaks for the job."""
    gpu = measured.run.gpu
    activations = sum(term.expected for term in estimate.terms if term.kind == "activations")
    low, high = estimate.low, estimate.sized_high
    # The worst cases of slack, workspaces and context never came together.
    scaling = sum(term.high - term.expected for term in estimate.terms if term.kind != "overhead")
    high = min(high, round(estimate.expected / (1 - CLOSE)) + scaling)
    if "train.seq_len" in measured.changes:  # attention's scores may grow with its square
        high += round(activations * max(1 - 1 / measured.ratio("train.seq_len"), 0) * LONGER_BATCHES)
    if gpu.shapes_vary:
        high += round(LONGER_BATCHES * activations)
    growth = _growth(measured, gpu.peaks[0]) if gpu.peaks else 1
    high += round(gpu.may_grow * growth)
    if gpu.doubt and gpu.may_vanish is None:  # the real job may take a path with far fewer of them
        low = min(low, max((estimate.allocated or 0) - activations, 0))
    elif gpu.may_vanish:
        slack = sum(term.low for term in estimate.terms if term.name == SLACK)  # it came of a card that was full
        low = max(low - min(round(gpu.may_vanish * growth), activations) - slack, 0)
    if _has_unknown_change(measured):
        high += round(UNKNOWN_DOUBT * estimate.expected)
    if not measured.is_guess:
        return replace(estimate, low=low, high=high)
    terms = tuple(term._replace(measured=False) for term in estimate.terms)
    return replace(estimate, low=min(formula.low if formula else 0, estimate.expected), high=high, terms=terms)


def _has_unknown_change(measured: MeasuredJob) -> bool:
    known = _SCALED_HERE if measured.run.gpu.peaks else ()
    return any(key not in known and not key.startswith("loader.") for key in measured.changes)
