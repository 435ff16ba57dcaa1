"""What one more sample adds to the peak of a training step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

ARITHMETICS = ("fp32", "mixed", "half")
ADAPTER_RANK = 4
ATTENTION_LAYERS = ("to_q", "to_k", "to_v", "to_out.0")  # what diffusers' examples adapt
# Large, so that weights' gradients and autocast's copies do not decide where in the step the peak lies.
BATCHES = (32, 64)

Forward = Callable[[Any, int, int, torch.dtype], Any]  # runs a model on a batch of images with so many pixels a side


class Subject(NamedTuple):
    """A model to measure."""

    names: str  # separated by spaces
    source: str
    build: Callable[[], nn.Module]
    forward: Forward
    side: int | None = None  # of its usual image; None where the model itself says
    passes: tuple[str, ...] = ("full",)
    has_prompt: bool = False  # some of its memory does not follow the image's size
    companions: dict[str, str | int] | None = None  # by role: another entry's name, or a count


def on_images(model: nn.Module, batch: int, side: int, dtype: torch.dtype) -> Any:
    """Run a model that takes nothing but images."""
    return model(torch.empty(batch, 3, side, side, device="cuda", dtype=dtype))


def measure(subject: Subject) -> dict[str, Any]:
    """Make a subject's entry of the table."""
    with torch.device("cuda"):
        model: Any = subject.build()
    model.cuda().train()
    side = subject.side or model.pretrained_cfg["input_size"][-1]
    entry = {"parameters": sum(weight.numel() for weight in model.parameters()), "input_shape": [3, side, side]}
    entry |= _linear_sizes(model)
    footprints = {}
    for kind in subject.passes:  # adapters come last, as they stay in the model
        _prepare(model, kind)
        footprints[kind] = [_footprint(subject, model, side, kind, arithmetic) for arithmetic in ARITHMETICS]
    extra = {"companions": subject.companions} if subject.companions else {}
    return entry | {"footprints": footprints, **extra, "source": subject.source}


def _linear_sizes(model: nn.Module) -> dict[str, Any]:
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    widths = {name: linear.in_features + linear.out_features for name, linear in linears.items()}
    attention = sum(width for name, width in widths.items() if name.endswith((*ATTENTION_LAYERS, "qkv", "attn.proj")))
    return {"linears": [attention, sum(widths.values()), sum(linear.weight.numel() for linear in linears.values())]}


def _prepare(model: Any, kind: str) -> None:
    if "adapters" in kind and not hasattr(model, "peft_config"):
        from peft import LoraConfig, inject_adapter_in_model

        with torch.device("cuda"):
            inject_adapter_in_model(LoraConfig(r=ADAPTER_RANK, target_modules=list(ATTENTION_LAYERS)), model)
    if "checkpointed" in kind:
        model.enable_gradient_checkpointing()
    elif hasattr(model, "disable_gradient_checkpointing"):
        model.disable_gradient_checkpointing()


def _footprint(subject: Subject, model: nn.Module, side: int, kind: str, arithmetic: str) -> float | list[float]:
    """Give the bytes per pixel, and beside them the bytes that a prompt adds."""
    nn.Module.to(model, torch.bfloat16 if arithmetic == "half" else torch.float32)
    few, many = BATCHES

    def peak(batch: int, pixels: int) -> int:
        return _peak(subject, model, batch, pixels, kind, arithmetic)

    largest = peak(many, side)
    if subject.passes == ("full",):  # its peak ends the forward pass, where only autocast's copies ignore the batch
        copies = sum(2 * weight.numel() for weight in model.parameters()) if arithmetic == "mixed" else 0
        return round((largest - copies) / many / side**2, 1)
    sample = (largest - peak(few, side)) / (many - few)
    if not subject.has_prompt:
        return round(sample / side**2, 1)
    per_pixel = (largest - peak(many, side // 2)) / many / (side**2 - (side // 2) ** 2)
    return [round(per_pixel, 1), max(0, round(sample - per_pixel * side**2))]


def _peak(subject: Subject, model: nn.Module, batch: int, side: int, kind: str, arithmetic: str) -> int:
    for weight in model.parameters():
        if weight.requires_grad and weight.grad is None:
            weight.grad = torch.empty_like(weight)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    dtype = torch.bfloat16 if arithmetic == "half" else torch.float32
    with torch.set_grad_enabled(kind != "inference"):
        with torch.autocast("cuda", torch.bfloat16, enabled=arithmetic == "mixed"):
            outputs = subject.forward(model, batch, side, dtype)
        if kind != "inference":
            torch.stack([output.float().mean() for output in _trained(outputs)]).sum().backward()  # type: ignore[no-untyped-call]
    return torch.cuda.max_memory_allocated() - before


def _trained(outputs: Any) -> list[torch.Tensor]:
    if isinstance(outputs, torch.Tensor):
        return [outputs] if outputs.requires_grad else []
    members = outputs.values() if isinstance(outputs, dict) else outputs
    return [tensor for member in members or () for tensor in _trained(member)]
