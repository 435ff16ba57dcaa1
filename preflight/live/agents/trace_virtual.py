"""Traces a training step on the virtual GPU, where torch picks CUDA's operators and its allocator counts."""

from __future__ import annotations

from typing import Any

import torch

from .tensors import tensor_bytes
from .trace_batches import make_batch, run_passes
from .trace_models import count_parameters, load_model, prepare


def trace(step: dict[str, Any]) -> dict[str, Any]:
    """Return the model's parameter counts and a peak for each batch size."""
    make_model = load_model(step)
    with torch.device("cuda"):
        model = make_model()
        parameters = count_parameters(model)
        prepare(model, step)
    model.cuda()
    _peak_of_passes(model, step, min(step["batch_sizes"]))  # cuBLAS takes its workspaces, which are no activations
    peaks = [_measure(model, step, batch_size) for batch_size in step["batch_sizes"]]
    return {"parameters": parameters, "trainable_parameters": count_parameters(model, trainable=True), "peaks": peaks}


def _measure(model: torch.nn.Module, step: dict[str, Any], batch_size: int) -> dict[str, float]:
    """A second pass drops each gradient as it arrives, which leaves the activations."""
    with_gradients = _peak_of_passes(model, step, batch_size)
    trained = [weight for weight in model.parameters() if weight.grad is not None]
    hooks = [weight.register_post_accumulate_grad_hook(_drop_gradient) for weight in trained]  # type: ignore[no-untyped-call]
    activations = _peak_of_passes(model, step, batch_size)
    for hook in hooks:
        hook.remove()
    share = (with_gradients - activations) / (tensor_bytes(trained) or 1)
    return {"activations": activations, "gradient_share": min(max(share, 0), 1)}


def _drop_gradient(weight: torch.Tensor) -> None:
    weight.grad = None


def _peak_of_passes(model: torch.nn.Module, step: dict[str, Any], batch_size: int) -> int:
    model.zero_grad(set_to_none=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.device("cuda"):
        batch = make_batch(model, step, batch_size)
    half = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    run_passes(model, batch, step, torch.autocast("cuda", half, enabled=step["autocast"]))
    return torch.cuda.max_memory_allocated() - before
