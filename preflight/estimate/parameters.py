"""How many parameters a job's model has, and how many of them it trains."""

import re
from functools import lru_cache

from preflight.records.job import Job
from preflight.records.model import Architecture, Linear, ModelSize, NamedNetwork
from preflight.records.sizes import Sizes

# Without dimensions: adapters of rank 8 are 0.04% (q and v) to 0.3% (every linear layer) of a 7B Llama.
ADAPTER_SHARE_PER_RANK = 0.003 / 8

_EVERY_LINEAR = {"all-linear", "all"}
_HEAD_NAMES = {"lm_head", "output", "embed_out"}
_EMBEDDING_NAMES = {"embed_tokens", "embed_in", "tok_embeddings", "word_embeddings", "wte", "shared"}
_DENOISER_MLP_WORDS = {"ff", "net", "proj_mlp", "proj_out"}
# Llama's, torchtune's and litgpt's names, which people use for any family.
_ROLES = {f"{role}_proj": role for role in ("q", "k", "v", "o", "gate", "up", "down", "qkv", "gate_up")}
_ROLES |= {"query": "q", "key": "k", "value": "v", "output_proj": "o", "w1": "gate", "w2": "down", "w3": "up"}


def parameters(job: Job, sizes: Sizes) -> int | None:
    """Count the base model, without adapters. A stated count wins, unless it is a guess and files tell."""
    counted = sizes.model.parameters if sizes.model and not sizes.model.guessed else None
    if job.model.params and not (counted and job.origin("model.params") == "guessed"):
        return job.model.params
    if counted:
        return counted
    for source in (sizes.checkpoint, sizes.trace, sizes.model):
        if source and source.parameters:
            return source.parameters
    return None


def trainable_parameters(job: Job, sizes: Sizes) -> int | None:
    """Count the adapters and saved modules under LoRA, and otherwise all that is not frozen."""
    total = parameters(job, sizes)
    if total is None:
        return job.model.trainable_params
    if job.model.trainable_params:
        return min(job.model.trainable_params, total)
    if job.model.method != "full":
        return _adapter_parameters(job, sizes.model, total) + saved_parameters(job, sizes.model)
    if sizes.trace and sizes.trace.activations_for(job):
        return min(sizes.trace.trainable_parameters, total)
    return max(total - _frozen_parameters(job, sizes.model), 0) if sizes.model else total


def saved_parameters(job: Job, model: ModelSize | None) -> int:
    """Count the whole modules that PEFT copies and trains beside the adapters. Norms are too small to matter."""
    if job.model.method == "full" or not (model and model.architecture):
        return 0
    names = set(job.model.saved_modules)
    return sum(model.architecture.embedding for group in (_HEAD_NAMES, _EMBEDDING_NAMES) if names & group)


def outside_layers(architecture: Architecture) -> int:
    """Count the embedding and the head, which are neither quantized nor gathered layer by layer."""
    if architecture.tied or not architecture.logits:
        return architecture.embedding
    return 2 * architecture.embedding


def layer_count(architecture: Architecture) -> int:
    """Count the layers of all kinds."""
    return sum(stack.repeats for stack in architecture.stacks)


def trained_layer_share(job: Job, architecture: Architecture) -> float:
    """Return the share of the layers that train, or get adapters."""
    if job.model.trained_layers is None:
        return 1.0
    return min(1.0, job.model.trained_layers / layer_count(architecture))


def adapted(job: Job, architecture: Architecture) -> frozenset[Linear]:
    """Return the linear layers that get a LoRA adapter. Names that match nothing count as every layer."""
    if job.model.method == "full":
        return frozenset()
    return _targets(architecture, tuple(job.model.lora_targets or ()))


def _adapts_mlp(job: Job) -> bool:
    """Say whether the adapters of a named network reach beyond its attention."""
    return bool(_words(job.model.lora_targets or ()) & (_EVERY_LINEAR | _DENOISER_MLP_WORDS))


def _frozen_parameters(job: Job, model: ModelSize) -> int:
    frozen, architecture = set(job.model.frozen), model.architecture
    count = sum(model.part_parameters(name) for name in frozen)
    if "language" in frozen or architecture is None:
        return count
    share = trained_layer_share(job, architecture)
    if "embeddings" in frozen or share < 1:
        count += outside_layers(architecture)
    return count + round((1 - share) * sum(stack.repeats * stack.parameters for stack in architecture.stacks))


def _adapter_parameters(job: Job, model: ModelSize | None, total: int) -> int:
    rank = job.model.lora_rank
    if model and model.architecture:
        return _adapted_widths(job, model.architecture) * rank
    if model and model.network and model.network.linear_widths:
        return _network_widths(job, model.network) * rank
    return min(total, round(total * ADAPTER_SHARE_PER_RANK * rank))


def _adapted_widths(job: Job, architecture: Architecture) -> int:
    targets, widths = adapted(job, architecture), 0
    for stack in architecture.stacks:
        layer = sum(linear.copies * (linear.inputs + linear.outputs) for linear in stack.linears if linear in targets)
        widths += round(stack.repeats * layer * trained_layer_share(job, architecture))
    if _HEAD_NAMES.intersection(job.model.lora_targets or ()):
        widths += architecture.hidden + architecture.logits
    return widths


def _network_widths(job: Job, network: NamedNetwork) -> int:
    if _adapts_mlp(job):
        return network.linear_widths
    return network.attention_widths or network.linear_widths


def _words(targets: tuple[str, ...]) -> set[str]:
    return {word for target in targets for word in re.findall(r"[\w-]+", target)}


@lru_cache(maxsize=32)
def _targets(architecture: Architecture, targets: tuple[str, ...]) -> frozenset[Linear]:
    linears = frozenset(linear for stack in architecture.stacks for linear in stack.linears)
    if not targets:
        return frozenset(linear for linear in linears if linear.role in architecture.default_targets)
    names = _words(targets)
    if names & _EVERY_LINEAR:
        return linears
    roles = {_ROLES[name] for name in names - {linear.name for linear in linears} if name in _ROLES}
    if roles & {"q", "k", "v"}:
        roles.add("qkv")
    if roles & {"gate", "up"}:
        roles.add("gate_up")
    return frozenset(linear for linear in linears if linear.name in names or linear.role in roles) or linears
