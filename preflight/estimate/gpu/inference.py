"""The phases without gradients: evaluation, and the generation that reinforcement learning trains on."""

from preflight.estimate.gpu.activations import cache_bytes, inference_bytes, needs_seq_len, tokens_of
from preflight.estimate.gpu.batch import Batch
from preflight.estimate.gpu.logits import evaluation_bytes
from preflight.estimate.gpu.network import network_inference_bytes
from preflight.estimate.gpu.plan import FP32, HALF, Plan
from preflight.estimate.gpu.weights import autocast_copies, gathered_weights, quantized_bytes
from preflight.estimate.terms import uncertain
from preflight.records.estimate import Gap, Range, Term
from preflight.records.units import size_text

VLLM_SHARE = 0.3  # of the card: TRL's default for a colocated engine
VLLM_SPREAD = Range(0.8, 1, 1.1)  # it sizes its cache from a trial run, and then captures CUDA graphs

NO_EVAL_SAMPLES = Gap(
    "the logits that evaluation gathers",
    "set train.eval_samples; eval_accumulation_steps or preprocess_logits_for_metrics keeps them off the GPU",
    "train.eval_samples",
)
NO_CARD = Gap("vLLM's share of the GPU", "name the card with --gpu")
GATHERS_TO_GENERATE = Gap("whether the model is gathered to generate")


def generates(plan: Plan) -> bool:
    """Say whether the job samples from the model on the GPUs that train it."""
    return plan.job.train.objective in ("grpo", "ppo") and plan.job.generation.engine != "server"


def evaluation_terms(plan: Plan) -> list[Term]:
    """Return what evaluation adds to the weights and the optimizer's state."""
    size, model = plan.job.train.eval_batch_size, plan.architecture
    if not size:
        return []
    terms = [*gathered_weights(plan, is_forward_done=False), *map(uncertain, autocast_copies(plan))]
    batch = Batch.of(plan, Range.exact(size), is_text=model is None or needs_seq_len(model))
    if plan.model and plan.model.network:
        return [*terms, batch.term("activations", "activations", network_inference_bytes(plan, plan.model.network))]
    if model is None:
        return terms
    tokens = tokens_of(plan, model, model.stacks[-1])
    logits = evaluation_bytes(plan, model) * tokens
    # The layers are done when the loss starts, but a model that was left with `use_cache` returns its keys and values.
    layers = inference_bytes(plan, model)
    usual = max(layers.expected - logits.expected, 0)
    beyond_logits = Range(0, usual, max(layers.high - logits.high, usual))
    cache = Range.up_to(cache_bytes(plan, model) if model.logits and not model.masked else 0)
    return [
        *terms,
        batch.term("logits", "logits", logits, tokens),
        batch.term("activations", "activations", beyond_logits + cache, tokens),
        *_gathered_logits(plan, model.logits * tokens),
    ]


def evaluation_gaps(plan: Plan) -> list[Gap]:
    """Return what keeps evaluation from being sized."""
    train, model = plan.job.train, plan.architecture
    keeps_logits = train.eval_batch_size and train.eval_keeps_logits and model and model.logits
    return [NO_EVAL_SAMPLES] if keeps_logits and not train.eval_samples else []


def _gathered_logits(plan: Plan, values: float) -> list[Term]:
    """Trainer joins each batch to all before it, on every rank, and so ends with two copies."""
    train = plan.job.train
    if not (train.eval_keeps_logits and train.eval_samples):
        return []
    each = FP32 if train.autocast else plan.compute_bytes
    batch = Batch.of(plan, Range.exact(train.eval_samples), is_text=True)
    least = 0 if plan.architecture and plan.architecture.masked else plan.compute_bytes
    return [batch.term("gathered logits", "logits", Range(least, 2 * each, 2 * FP32) * values)]


def vllm_weights(plan: Plan) -> int | None:
    """Return what each GPU holds of a colocated vLLM's own weights."""
    generation = plan.job.generation
    if not generates(plan) or generation.engine != "vllm":
        return None
    each = quantized_bytes(plan) if plan.quant_bits else plan.packed_bytes or HALF
    return round(plan.total * each / generation.tensor_parallel)


def vllm_terms(plan: Plan, card: int | None) -> list[Term]:
    """Return what a colocated vLLM takes for its own weights and cache: a share of the card, whatever it needs."""
    generation, weights = plan.job.generation, vllm_weights(plan)
    if weights is None:
        return []
    if card is None:
        return [plan.term("vLLM", "weights", plan.total, Range.around(weights / plan.total, low=0))]
    share = generation.memory_fraction or VLLM_SHARE
    size = VLLM_SPREAD * share * card
    if generation.memory_fraction is None:
        size = size.uncertain()
    return [Term.of("vLLM", "mixed", size, f"{share:.0%} of {size_text(card)}")]


def generation_terms(plan: Plan) -> list[Term]:
    """Return what the model holds while it generates by itself."""
    job, model = plan.job, plan.architecture
    if not generates(plan) or job.generation.engine != "transformers" or model is None:
        return []
    # TRL generates for all the batches of one optimizer step at once.
    size = job.train.batch_size or 1
    sequences = job.generation.batch_size or size * job.train.grad_accum
    batch = Batch.of(plan, Range(0, sequences, sequences), is_text=True)
    tokens = tokens_of(plan, model, model.stacks[-1])
    terms = [
        batch.term("KV cache", "activations", Range.around(cache_bytes(plan, model), high=1.1), tokens),
        batch.term("activations", "activations", inference_bytes(plan, model) * Range(0, 0.5, 1), tokens),
        *map(uncertain, autocast_copies(plan)),
    ]
    if plan.shards_weights:
        whole = plan.term("gathered weights", "weights", plan.total, Range.around(plan.base_bytes, low=0))
        terms.append(whole._replace(unknown=GATHERS_TO_GENERATE))
    return terms
