"""A batch that the traced model accepts, and a loss to go back from."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from .tensors import tensors_in
from .trace_models import Untraceable

PER_SAMPLE_LABELS = ("ForSequenceClassification", "ForImageClassification")


def make_batch(model: Any, step: dict[str, Any], size: int) -> dict[str, torch.Tensor]:
    """Make a batch of zeros. The first entry is the input; the others are keyword arguments."""
    name = getattr(model, "main_input_name", None)  # of a Hugging Face model
    first_layer = next((module for module in model.modules() if list(module.parameters(recurse=False))), None)
    takes_ids = name == "input_ids" if name else step["integer_input"] or isinstance(first_layer, nn.Embedding)
    shape = step["input_shape"] or (_image_shape(model.config) if name == "pixel_values" else None)
    if takes_ids and step["seq_len"] and (name or not shape):
        shape = [step["seq_len"]]
    if not shape:
        raise Untraceable("a sample's shape is unknown", f"set {'train.seq_len' if takes_ids else 'model.input_shape'}")
    floats = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
    batch = {"input": torch.zeros(size, *shape, dtype=torch.int64 if takes_ids else floats)}
    if name and "labels" in inspect.signature(model.forward).parameters:
        per_token = takes_ids and not type(model).__name__.endswith(PER_SAMPLE_LABELS)
        batch["labels"] = torch.zeros((size, *shape) if per_token else size, dtype=torch.int64)
    return batch


def _image_shape(config: Any) -> list[int] | None:
    side = getattr(config, "image_size", None)
    return side and [getattr(config, "num_channels", 3), *([side, side] if isinstance(side, int) else side)]


def run_passes(model: Any, batch: dict[str, torch.Tensor], step: dict[str, Any], autocast: Any) -> None:
    """Run forward and backward, and make sure that the job's checkpointing took effect."""
    with autocast:
        loss = _loss_of(model, batch)
    recomputed: list[object] = []
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: recomputed.append(module)):
        loss.backward()
    if step["checkpointing"] and not recomputed:
        raise Untraceable("the model recomputes no activations", "turn checkpointing on inside model.factory")


def _loss_of(model: Any, batch: dict[str, torch.Tensor]) -> Any:
    """The model's own if it returns one; cross entropy over a vocabulary; otherwise the squared error."""
    options: dict[str, Any] = {name: value for name, value in batch.items() if name != "input"}
    if hasattr(model, "main_input_name") and "use_cache" in inspect.signature(model.forward).parameters:
        options["use_cache"] = False
    outputs = [output for output in tensors_in(model(batch["input"], **options)) if output.requires_grad]
    if not outputs:
        raise Untraceable("no output of the model has a gradient", "return tensors, and train some weights")
    own = next((output for output in outputs if output.dim() == 0), None)
    if own is not None:
        return own
    if outputs[0].dim() == 3 and not batch["input"].is_floating_point():
        logits = outputs[0].flatten(0, 1)
        return nn.functional.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.int64))
    return sum(nn.functional.mse_loss(output, torch.zeros_like(output)) for output in outputs)
