"""Building the model to trace, and setting it up as the job would train it."""

from __future__ import annotations

import importlib
import os
import re
import sys
from functools import reduce
from typing import Any, Callable

import torch
from torch import nn

HEAD_NAMES = ("lm_head", "output")
CHECKPOINTING_SWITCHES = ("gradient_checkpointing_enable", "enable_gradient_checkpointing", "set_grad_checkpointing")
AUTO_CLASSES = ("ForSeq2SeqLM", "ForMaskedLM", "ForCausalLM", "ForImageClassification", "")


class Untraceable(Exception):
    """The step cannot be traced, for a reason that has a known cure."""

    def __init__(self, why: str, cure: str) -> None:
        super().__init__(why)
        self.cure = cure


def load_model(step: dict[str, Any]) -> Callable[[], nn.Module]:
    """Import the model's code, and return the function that builds it."""
    return _load_factory(step["factory"]) if step["factory"] else _load_config(step)


def count_parameters(model: nn.Module, trainable: bool = False) -> int:
    """Count all its parameters, or only those that are trained."""
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad or not trainable)


def _load_factory(name: str) -> Callable[[], nn.Module]:
    module, _, function = name.partition(":")
    sys.path.insert(0, os.getcwd())
    sys.argv = [module]  # a script may parse its arguments as it is imported
    sys.dont_write_bytecode = True
    factory: Any = reduce(getattr, function.split("."), importlib.import_module(module))

    def make() -> nn.Module:
        model = factory()
        if not isinstance(model, nn.Module):
            raise Untraceable(f"{name} returned a {type(model).__name__}", "return the torch.nn.Module alone")
        return model

    return make


def _load_config(step: dict[str, Any]) -> Callable[[], nn.Module]:
    """Only architectures that transformers itself holds: a config's own code is never run."""
    try:
        transformers: Any = importlib.import_module("transformers")
    except ImportError:
        raise Untraceable("transformers is not installed", "install it, or name its environment: --python") from None
    try:
        config = transformers.AutoConfig.from_pretrained(step["path"], local_files_only=True, trust_remote_code=False)
    except OSError:
        raise Untraceable(
            f"{step['path']} has no config.json here", "point model.path at a folder with one, or set model.factory"
        ) from None
    model_class = _class_of(transformers, config)

    def make() -> nn.Module:
        try:
            model: nn.Module = model_class._from_config(config, attn_implementation=step["attention"])
        except ValueError:  # the family has no SDPA
            model = model_class._from_config(config, attn_implementation="eager")
        return model

    return make


def _class_of(transformers: Any, config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for head in AUTO_CLASSES:
        classes = getattr(transformers, f"AutoModel{head}")._model_mapping
        if type(config) in classes:
            return classes[type(config)]
    raise Untraceable(f"transformers has no model for {config.model_type}", "set model.factory")


def prepare(model: Any, step: dict[str, Any]) -> None:
    """Give the model the job's types, adapters and checkpointing."""
    model.train()
    if step["half_weights"]:
        model.to(torch.bfloat16)  # float16 takes the same room, and the CPU's autocast knows this one best
    elif not step["factory"]:
        model.to(torch.float32)  # whatever type the config was saved with
    if step["lora"]:
        _add_adapters(model, **step["lora"])
    if step["checkpointing"]:
        _turn_on_checkpointing(model)


def _turn_on_checkpointing(model: Any) -> None:
    switch = next((name for name in CHECKPOINTING_SWITCHES if hasattr(model, name)), None)
    if switch:
        getattr(model, switch)()
    if hasattr(model, "enable_input_require_grads"):  # or no gradient reaches the adapters
        model.enable_input_require_grads()


class Adapted(nn.Module):
    """A frozen linear layer with a LoRA adapter, which keeps what PEFT's does."""

    def __init__(self, base: Any, rank: int, dropout: float, dtype: torch.dtype) -> None:
        super().__init__()
        outputs, inputs = base.weight.shape if isinstance(base, nn.Linear) else reversed(base.weight.shape)
        self.base, self.weight, self.bias = base, base.weight, base.bias
        self.dropout = nn.Dropout(dropout)
        self.down = nn.Linear(inputs, rank, bias=False, dtype=dtype)
        self.up = nn.Linear(rank, outputs, bias=False, dtype=dtype)

    def forward(self, inputs: torch.Tensor) -> Any:
        """Add the adapter's update to the layer's result."""
        result = self.base(inputs)
        update = self.up(self.down(self.dropout(inputs.to(self.down.weight.dtype))))
        return (result + update * 2.0).to(result.dtype)


def _add_adapters(model: nn.Module, targets: list[str], rank: int, dropout: float, dtype: str) -> None:
    linears = [name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]
    words = {word for target in targets for word in re.findall(r"[\w-]+", target)}
    chosen = [name for name in linears if name.rpartition(".")[2] in words]
    model.requires_grad_(False)
    for name in chosen or [name for name in linears if name not in HEAD_NAMES]:
        parent, _, child = name.rpartition(".")
        adapted = Adapted(model.get_submodule(name), rank, dropout, getattr(torch, dtype))
        setattr(model.get_submodule(parent), child, adapted)
