"""Memory that follows the batch, for a named architecture whose footprint was measured."""

from preflight.estimate.gpu.batch import Batch, micro_batch
from preflight.estimate.gpu.plan import FP32, Plan
from preflight.records.estimate import Gap, Range, Term
from preflight.records.model import Arithmetic, NamedNetwork, Pass

SPREAD = Range(0.85, 1, 1.08)  # between libraries' versions of one architecture
COMPILED_SPREAD = Range(0.4, 0.9, 1.08)
UNFUSED_ATTENTION = Range(1, 1, 1.5)  # a margin for the scores, as networks are measured with fused attention
# A network that is rewritten for CIFAR keeps its name, and drops the two strides of 2 that the stock one begins with.
REWRITTEN_STEM, SMALL_SIDE = Range(1, 1, 16), 64

IMAGE_SIZE = Gap("the size of a sample", "set model.input_shape", "model.input_shape")
UNMEASURED = Gap("this network's activations with these settings")
OWN_VERSION = Gap("the script's own version of this network for small images")


def network_activations(plan: Plan, network: NamedNetwork) -> Term | None:
    """Return the most that a training step holds for its batch, or None if the network was not measured in training."""
    job, shape = plan.job, _input_shape(plan)
    size = network.sample_bytes(_pass(plan), _arithmetic(plan), shape)
    is_measured = size is not None and not job.train.activation_offload and (plan.has_adapters or not plan.frozen)
    size = size or network.sample_bytes("full", _arithmetic(plan), shape)
    if size is None:
        return None
    batch = Batch.of(plan, micro_batch(plan), is_text=False)
    if not is_measured:
        batch = Batch(batch.rows.uncertain(), UNMEASURED)
    elif shape is None:
        batch = Batch(batch.rows.uncertain(), IMAGE_SIZE)
    spread = COMPILED_SPREAD if job.train.compile else SPREAD
    if network.attention_widths and (job.train.attention == "eager" or plan.is_before("torch", 2)):
        spread, batch = spread * UNFUSED_ATTENTION, batch._replace(unknown=UNMEASURED)
    if shape and max(shape) <= SMALL_SIDE and job.origin("model.path") == "guessed":
        spread, batch = spread * REWRITTEN_STEM, batch._replace(unknown=batch.unknown or OWN_VERSION)
    return batch.term("activations", "activations", spread * size)


def network_inference_bytes(plan: Plan, network: NamedNetwork) -> Range:
    """Return the most that one sample holds in a forward pass without gradients."""
    shape = _input_shape(plan)
    size = network.sample_bytes("inference", _arithmetic(plan), shape) or 0
    return Range(0, size, max(size * SPREAD.high, network.sample_bytes("inference", "fp32", shape) or 0))


def _input_shape(plan: Plan) -> tuple[int, ...] | None:
    shape = plan.job.model.input_shape or plan.job.loader.sample_shape
    if shape and len(shape) > 2 and shape[-1] <= 4 < shape[0]:  # channels last, as image files are
        return (shape[-1], *shape[:-1])
    return shape


def _pass(plan: Plan) -> Pass:
    if plan.job.train.activation_checkpointing:
        return "checkpointed adapters" if plan.has_adapters else "checkpointed"
    return "adapters" if plan.has_adapters else "full"


def _arithmetic(plan: Plan) -> Arithmetic:
    if plan.compute_bytes == FP32:
        return "fp32"
    return "mixed" if plan.base_bytes == FP32 else "half"
