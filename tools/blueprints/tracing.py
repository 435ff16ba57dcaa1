"""Building a transformers model on the meta device from a config of symbols."""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import MODEL_MAPPING, PreTrainedConfig

from preflight.sizing.model.config_values import BY_LAYER, INDEX
from tools.blueprints import symbols

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.randn, torch.rand, torch.arange)
_SCOPE = "_scope"  # marks a config with its path from the outermost one, and survives its copies


class Build(NamedTuple):
    """A model, and what its construction asked of its config. Names are dotted from the outermost config."""

    model: nn.Module
    keys: list[str]  # present or not
    conditions: list[str]


def sub_configs(config: PreTrainedConfig, prefix: str = "") -> Iterator[tuple[str, PreTrainedConfig]]:
    """Walk a config and those inside it, with prefixes such as `text_config.`."""
    yield prefix, config
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            yield from sub_configs(value, f"{prefix}{key}.")


def scope_of(module: nn.Module) -> str | None:
    """Give the prefix of the config that a module keeps, if it keeps one."""
    config = vars(module).get("config")
    return vars(config).get(_SCOPE) if isinstance(config, PreTrainedConfig) else None


def build(model_class: type, config: PreTrainedConfig) -> Build:
    """Build the model. Each parameter has its `sides` as symbols, and each module list its `length`."""
    config = copy.deepcopy(config)
    for prefix, part in list(sub_configs(config)):
        named = {key: symbols.symbol(value, prefix + key) for key, value in vars(part).items() if key[0] != "_"}
        vars(part).update(named, **{_SCOPE: prefix})
    keys: dict[str, None] = {}
    symbols.conditions.clear()
    symbols.lengths.clear()
    with _instrumented(config, keys), torch.device("meta"), _Shapes():
        model = model_class(config)
    return Build(model, list(keys), list(symbols.conditions))


@contextmanager
def symbolic_builtins(config: PreTrainedConfig) -> Iterator[None]:
    """Lay `symbols.BUILTINS` over the modules that define this config's models."""
    classes = [type(part) for _, part in sub_configs(config)]
    for config_class in list(classes):
        with suppress(ImportError, KeyError, ValueError):  # a module must be loaded to be changed
            classes.append(MODEL_MAPPING[config_class])
        with suppress(ImportError):
            import_module(config_class.__module__.replace("configuration_", "modeling_"))
    packages = tuple({one.__module__.rpartition(".")[0] + "." for one in classes if isinstance(one, type)})
    with ExitStack() as stack:
        for name in [name for name in sys.modules if name.startswith(packages)]:
            for builtin, replacement in symbols.BUILTINS.items():
                vars(sys.modules[name])[builtin] = replacement
                stack.callback(vars(sys.modules[name]).pop, builtin)
        yield


class _Shapes(TorchFunctionMode):
    """Hands the symbols of a new tensor's shape on to what is computed from it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and args:
            result.sides = _sides(function, args, result)  # type: ignore[attr-defined]
        return result


def _sides(function: Any, args: Any, result: torch.Tensor) -> list[Any] | None:
    if function is torch.arange:
        return [args[1] - args[0] if len(args) > 1 else args[0]]
    if function in _FACTORIES:
        return list(args[0]) if isinstance(args[0], list | tuple) else list(args)
    offered = [side for value in args for side in getattr(value, "sides", None) or [value]]
    by_size = {symbols.plain(side): side for side in offered if isinstance(side, symbols.Whole)}
    if getattr(args[0], "shape", None) == result.shape and hasattr(args[0], "sides"):
        return args[0].sides  # type: ignore[no-any-return]
    return [by_size.get(size, size) for size in result.shape]


class _LayerConfig:
    """`config.per_layer_config[i]`, whose numbers are named as lists over the layers."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self._config = config

    def __getattr__(self, key: str) -> Any:
        value = symbols.plain(getattr(self._config, key))
        return symbols.symbol(value, f"{vars(self._config)[_SCOPE]}{key}{BY_LAYER}[{INDEX}]")


@contextmanager
def _instrumented(config: PreTrainedConfig, keys: dict[str, None]) -> Iterator[None]:
    view = type(config.per_layer_config)
    new, add, read = nn.Parameter.__new__, nn.ModuleList.add_module, PreTrainedConfig.__getattribute__
    layer_config = view.__getitem__

    def new_parameter(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        parameter: Any = new(cls, data, requires_grad)
        parameter.sides = getattr(data, "sides", None)
        return parameter

    def add_module(modules: Any, name: str, module: Any) -> None:
        add(modules, name, module)
        modules.length = symbols.lengths.get(len(modules))

    def read_key(part: Any, key: str) -> Any:
        if key[0] != "_" and sys._getframe(1).f_globals["__name__"].startswith("transformers.models."):
            scope = object.__getattribute__(part, "__dict__").get(_SCOPE, "")
            keys[scope + type(part).attribute_map.get(key, key)] = None
        return read(part, key)

    def read_layer(layers: Any, index: Any) -> Any:
        found = layer_config(layers, index)
        return _LayerConfig(found) if isinstance(index, symbols.Symbol) else found

    with (
        symbolic_builtins(config),
        patch.object(nn.Parameter, "__new__", new_parameter),
        patch.object(nn.ModuleList, "add_module", add_module),
        patch.object(PreTrainedConfig, "__getattribute__", read_key),
        patch.object(view, "__getitem__", read_layer),
    ):
        yield
