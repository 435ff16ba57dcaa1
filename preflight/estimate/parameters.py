"""How many parameters a job's model has, and how many of them it trains."""

import re

from preflight.records.job import Job
from preflight.records.model import Architecture, Linear
from preflight.records.sizes import Sizes

# Without dimensions: adapters of rank 8 are 0.04% (q and v) to 0.3% (every linear layer) of a 7B Llama.
ADAPTER_SHARE_PER_RANK = 0.003 / 8

_HEAD_NAMES = ("lm_head", "output")
_ROLES = {  # Llama's, torchtune's and litgpt's names, which people use for any family
    f"{role}_proj": role for role in ("q", "k", "v", "o", "gate", "up", "down", "qkv", "gate_up")
} | {"query": "q", "key": "k", "value": "v", "output_proj": "o", "w1": "gate", "w2": "down", "w3": "up"}


def parameters(job: Job, sizes: Sizes) -> int | None:
    """Of the base model, without adapters. A stated count wins, unless it is a guess and files tell."""
    counted = sizes.model.parameters if sizes.model and not sizes.model.guessed else None
    stated = job.model.params if not counted or job.origin("model.params") != "guessed" else None
    return (
        stated
        or counted
        or (sizes.checkpoint.parameters if sizes.checkpoint else None)
        or (sizes.trace.parameters if sizes.trace else None)
        or (sizes.model.parameters if sizes.model else None)
    )


def trainable_parameters(job: Job, sizes: Sizes) -> int | None:
    """The adapters under LoRA; otherwise all that is not frozen."""
    total = parameters(job, sizes)
    if total is None:
        return job.model.trainable_params
    if job.model.trainable_params:
        return min(job.model.trainable_params, total)
    if job.model.method == "full":
        trace = sizes.trace
        return min(trace.trainable_parameters, total) if trace and trace.activations_for(job) else total
    architecture = sizes.model.architecture if sizes.model else None
    if architecture is None:
        return min(total, round(total * ADAPTER_SHARE_PER_RANK * job.model.lora_rank))
    targets = adapted(job, architecture)
    widths = sum(
        stack.repeats * linear.copies * (linear.inputs + linear.outputs)
        for stack in architecture.stacks
        for linear in stack.linears
        if linear in targets
    )
    if any(name in _HEAD_NAMES for name in job.model.lora_targets or ()):
        widths += architecture.hidden + architecture.logits
    return widths * job.model.lora_rank


def adapted(job: Job, architecture: Architecture) -> set[Linear]:
    """The linear layers that get a LoRA adapter. Names that match nothing count as every layer."""
    if job.model.method == "full":
        return set()
    linears = {linear for stack in architecture.stacks for linear in stack.linears}
    if not job.model.lora_targets:
        return {linear for linear in linears if linear.role in architecture.default_targets}
    names = {word for target in job.model.lora_targets for word in re.findall(r"[\w-]+", target)}
    if names & {"all-linear", "all"}:
        return linears
    roles = {_ROLES[name] for name in names - {linear.name for linear in linears} if name in _ROLES}
    roles |= {"qkv"} if roles & {"q", "k", "v"} else set()
    roles |= {"gate_up"} if roles & {"gate", "up"} else set()
    return {linear for linear in linears if linear.name in names or linear.role in roles} or linears
