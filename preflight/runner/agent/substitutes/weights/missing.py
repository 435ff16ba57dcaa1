"""Blank weights for a model of transformers or diffusers whose own are not on this machine.

They are sparse files in the run's own folder. Their layout is read from the headers of the Hub's files, or else worked
out from the config. Any error but the lack of weights is left as it is.
"""

from __future__ import annotations

import glob
import hashlib
import os
import sys
from typing import Any

import torch

from ...channel import in_folder
from ...imports import after_import
from .. import stand_ins
from . import hub
from .safetensors_files import write_blank_file

_NOT_WEIGHTS = ("training_args.bin",)


def install() -> None:
    """Patch the functions that find a model's files."""
    after_import("huggingface_hub.file_download", hub.patch_downloads)
    after_import("transformers.modeling_utils", _patch_transformers)
    after_import("diffusers.models.modeling_utils", _patch_diffusers)
    after_import("diffusers.pipelines.pipeline_utils", _patch_pipelines)


def _patch_transformers(module: Any) -> None:
    if not hasattr(module, "_get_resolved_checkpoint_files"):  # before 4.50
        return
    find = hub.without_downloads(module._get_resolved_checkpoint_files)

    def resolve(**kwargs: Any) -> Any:
        caller = sys._getframe(1).f_locals
        model, options = kwargs["pretrained_model_name_or_path"], kwargs.get("download_kwargs") or kwargs
        if model is None or kwargs.get("gguf_file"):
            return find.__wrapped__(**kwargs)
        # The layout of quantized weights does not follow from the model's class.
        can_build = "config" in caller and not getattr(caller["config"], "quantization_config", None)
        try:
            files, shards = find(**kwargs)
            if not (can_build and all(map(hub.is_placeholder, files))):
                return files, shards
        except OSError:
            if not (can_build and _lacks_weights(str(model), options)):
                raise
        tensors = _transformers_weights(caller["cls"], caller["config"], _saved_dtype(caller["config"], model, options))
        return [_blank_file(model, options, tensors)], None

    module._get_resolved_checkpoint_files = resolve


def _saved_dtype(config: Any, model: Any, options: Any) -> Any:
    """Read it from the file, as the script's own has replaced it in `config`. A cast takes RAM, and a mapping none."""
    names = ("subfolder", "cache_dir", "revision", "token", "local_files_only")
    saved = config.get_config_dict(model, **{name: options[name] for name in names if options.get(name)})[0]
    saved = {**saved.get("text_config", {}), **saved}
    return getattr(torch, str(saved.get("dtype") or saved.get("torch_dtype")), None)


def _transformers_weights(wanted_class: Any, config: Any, dtype: Any) -> dict[str, torch.Tensor]:
    """Return the tensors that the model's own class would have saved."""
    import copy

    transformers = sys.modules["transformers"]
    saved_class = getattr(transformers, (config.architectures or [""])[0], None)
    if not isinstance(config, getattr(saved_class, "config_class", None) or ()):
        saved_class = wanted_class
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        model = saved_class(config)  # type: ignore[misc]
    tensors = _saved_tensors(model, dtype)
    revert = getattr(sys.modules["transformers.modeling_utils"], "revert_weight_conversion", None)
    return dict(revert(model, tensors)) if revert else tensors


def _saved_tensors(model: torch.nn.Module, dtype: Any) -> dict[str, torch.Tensor]:
    """Return its state, with each tied weight once."""
    tensors, seen = {}, set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor) and id(tensor) not in seen:
            seen.add(id(tensor))
            is_cast = isinstance(dtype, torch.dtype) and tensor.is_floating_point()
            tensors[name] = torch.empty(tensor.shape, dtype=dtype if is_cast else tensor.dtype, device="meta")
    return tensors


def _patch_diffusers(module: Any) -> None:
    find_file, find_index = hub.without_downloads(module._get_model_file), module._fetch_index_file

    def get_model_file(model: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_locals
        can_build = "config" in caller and not caller["config"].get("quantization_config")
        try:
            path = find_file(model, **kwargs)
            if not (can_build and hub.is_placeholder(path)):
                return path
        except OSError:
            if not (can_build and _lacks_weights(str(model), kwargs)):
                raise
        return _blank_file(model, kwargs, _diffusers_weights(caller["cls"], caller["config"]))

    def fetch_index_file(**kwargs: Any) -> Any:
        """An index whose shards are not here is of no use."""
        return None if _lacks_weights(str(kwargs["pretrained_model_name_or_path"]), kwargs) else find_index(**kwargs)

    module._get_model_file, module._fetch_index_file = get_model_file, fetch_index_file
    module._get_checkpoint_shard_files = hub.without_downloads(module._get_checkpoint_shard_files)


def _diffusers_weights(model_class: Any, config: Any) -> dict[str, torch.Tensor]:
    with torch.device("meta"):
        return _saved_tensors(model_class.from_config(config), None)


def _patch_pipelines(module: Any) -> None:
    pipeline_class = module.DiffusionPipeline
    pipeline_class.download = classmethod(hub.without_downloads(pipeline_class.download.__func__))


def _lacks_weights(model: str, options: Any) -> bool:
    """Whether its config is here and no weights at all, and none can be fetched. Half a checkpoint is an error."""
    folder = model if os.path.isdir(model) else hub.offline_snapshot(model, options)
    if not folder:
        return False
    folder = os.path.join(folder, options.get("subfolder") or "")
    files = [path for path in glob.glob(os.path.join(glob.escape(folder), "*")) if not path.endswith(_NOT_WEIGHTS)]
    has_weights = any(path.endswith(hub.WEIGHT_ENDINGS) and not hub.is_placeholder(path) for path in files)
    return not has_weights and os.path.isfile(os.path.join(folder, "config.json"))


def _blank_file(model: Any, options: Any, tensors: dict[str, torch.Tensor]) -> str:
    name = os.path.join(str(model), options.get("subfolder") or "").rstrip(os.sep)
    stand_ins.note(f"the weights of {hub.short_name(name)}")
    path = in_folder(f"blank-{hashlib.sha256(name.encode()).hexdigest()[:16]}-{os.getpid()}.safetensors")
    if os.path.exists(path):
        os.unlink(path)  # a model that was loaded earlier may still map it
    write_blank_file(path, tensors)
    return path
