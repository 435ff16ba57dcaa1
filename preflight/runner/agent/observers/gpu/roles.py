"""Tells which of the card's allocations are weights, gradients or optimizer state."""

from __future__ import annotations

import weakref
from typing import Any, Iterator, NamedTuple

import torch

from ...tensors import weights_of

# The attributes under which DDP, FSDP, DeepSpeed and torch.compile keep the model that they wrap.
_WRAPPED = ("module", "_fsdp_wrapped_module", "_orig_mod")

# Where FSDP, ZeRO-3 and bitsandbytes keep more of a weight.
_WEIGHT_PARTS = ("_local_shard", "ds_tensor", "SCB")
_GRADIENTS = ("_saved_grad_shard", "main_grad")

_modules: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
_optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_stepped_models: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()


class Role(NamedTuple):
    """What an allocation is for."""

    kind: str  # weights, gradients or optimizer
    model: tuple[int, str] | None = None  # of weights: the model's identity and name
    is_trainable: bool = False


def remember_module(module: torch.nn.Module) -> None:
    """Count this module's weights from now on, without keeping it alive."""
    _modules[id(module)] = module


def remember_optimizer(optimizer: Any) -> None:
    """Count this optimizer's state from now on."""
    _optimizers[id(optimizer)] = optimizer


def modules() -> list[torch.nn.Module]:
    """Return every living module that has weights or children."""
    return list(_modules.values())


def models() -> list[torch.nn.Module]:
    """Return the modules that are part of no other."""
    living = modules()
    children = {id(child) for module in living for child in module._modules.values()}
    return [module for module in living if id(module) not in children]


def weight_names() -> dict[int, str]:
    """Return the name of each weight in its model, by the weight's identity."""
    return {id(weight): name for model in models() for name, weight in model.named_parameters()}


def _name(model: torch.nn.Module) -> str:
    for attribute in _WRAPPED:
        inner = model._modules.get(attribute)
        if inner is not None:
            return _name(inner)
    name = type(model).__name__
    return name[len("FSDP") :] if name.startswith("FSDP") and name != "FSDP" else name


def _addresses(value: Any) -> Iterator[int]:
    """Where on the card the tensors in this value start. A subclass, such as DTensor, counts by what it wraps."""
    if isinstance(value, (dict, list, tuple)):
        for part in value.values() if isinstance(value, dict) else value:
            if part is not None:
                yield from _addresses(part)
    elif isinstance(value, torch.Tensor):
        flatten = getattr(value, "__tensor_flatten__", None)
        if flatten:
            yield from _addresses([getattr(value, name) for name in flatten()[0]])
        elif value.is_cuda and value.layout == torch.strided:
            try:
                yield value.untyped_storage().data_ptr()
            except RuntimeError:  # a subclass without storage of its own
                return


def _weight_addresses(weight: Any) -> Iterator[int]:
    extras = vars(weight)
    scales = getattr(extras.get("quant_state"), "absmax", None)
    return _addresses([weight, scales, *map(extras.get, _WEIGHT_PARTS)])


def _gradient_addresses(weight: Any) -> Iterator[int]:
    if not weight.is_leaf:
        return iter(())
    gradients = (weight.grad, *map(vars(weight).get, _GRADIENTS))
    return _addresses([gradient for gradient in gradients if gradient is not None])


def current() -> dict[int, Role]:
    """Return the role of each address that has one now."""
    roles: dict[int, Role] = {}
    for optimizer in list(_optimizers.values()):
        # Weights that no model claims below are the optimizer's own master copies.
        weights = weights_of(optimizer)
        roles.update(dict.fromkeys(_addresses([weights, list(optimizer.state.values())]), Role("optimizer")))
        for weight in weights:
            roles.update(dict.fromkeys(_gradient_addresses(weight), Role("gradients")))
    living = models()
    idle = _never_stepped(living)
    for model in reversed(living):  # of two that share a weight, the older one has it
        identity = (id(model), _name(model))
        weights = list(model.parameters())
        is_stepped = id(model) not in idle
        is_trained = is_stepped and bool(weights) and all(weight.requires_grad for weight in weights)
        roles.update(dict.fromkeys(_addresses(list(model.buffers())), Role("weights", identity, is_trained)))
        for weight in weights:
            roles.update(dict.fromkeys(_gradient_addresses(weight), Role("gradients")))
            role = Role("weights", identity, is_stepped and weight.requires_grad)
            roles.update(dict.fromkeys(_weight_addresses(weight), role))
    return roles


def gradients() -> dict[int, Role]:
    """Return the addresses of the gradients alone. In a steady step, nothing else that has a role is freed."""
    weights = weights_of(*_optimizers.values())
    return dict.fromkeys((address for weight in weights for address in _gradient_addresses(weight)), Role("gradients"))


def _never_stepped(models: list[torch.nn.Module]) -> set[int]:
    """Identify the models that are in no optimizer, such as a teacher. None if all optimizers work on copies."""
    stepped = set(map(id, weights_of(*_optimizers.values())))
    for model in models:
        if any(id(weight) in stepped for weight in model.parameters()):
            _stepped_models[id(model)] = model  # kept, since FSDP swaps the weights while it computes
    return {id(model) for model in models if id(model) not in _stepped_models} if _stepped_models else set()


def half_copy_sizes() -> list[int]:
    """Return the size of the copy that autocast makes of each matrix of weights."""
    weights = {id(weight): weight for model in models() for weight in model.parameters()}
    return [2 * one.numel() for one in weights.values() if one.dtype == torch.float32 and one.dim() > 1]
