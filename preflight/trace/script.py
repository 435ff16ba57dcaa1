"""The training script of `--trace`: `python script.py STEP`, where STEP is JSON. It prints one line of JSON.

It runs in the job's interpreter, so it needs only Python 3.8 and torch.
"""

from __future__ import annotations

import importlib
import inspect
import json
import os
import re
import sys
from functools import reduce
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils._pytree import tree_flatten

ANSWER = "preflight-trace: "  # as `trace/__init__.py` looks for it
HEAD_NAMES = ("lm_head", "output")
CHECKPOINTING_SWITCHES = ("gradient_checkpointing_enable", "enable_gradient_checkpointing", "set_grad_checkpointing")
AUTO_CLASSES = ("ForSeq2SeqLM", "ForMaskedLM", "ForCausalLM", "ForImageClassification", "")
PER_SAMPLE_LABELS = ("ForSequenceClassification", "ForImageClassification")


def main(step: dict[str, Any]) -> NoReturn:
    """Build the model, and run it at each batch size."""
    if not torch.cuda.is_available():
        answer(
            error="this torch has no CUDA 12 or 13", cure="install a CUDA build of torch, which needs no GPU for this"
        )
    build = _load_factory(step["factory"]) if step["factory"] else _load_config(step)
    with torch.device("cuda"):
        model = build()
        if not isinstance(model, nn.Module):
            answer(
                error=f"{step['factory']} returned a {type(model).__name__}", cure="return the torch.nn.Module alone"
            )
        parameters = sum(weight.numel() for weight in model.parameters())
        _prepare(model, step)
    model.cuda()
    size, other_size = step["batch_sizes"]
    _peak(model, step, other_size)  # cuBLAS takes its workspaces, which are no activations
    with_gradients = _peak(model, step, size)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    gradient_bytes = sum(weight.nbytes for weight in trained if weight.grad is not None)
    for weight in trained:  # dropping each gradient as it arrives leaves the activations
        weight.register_post_accumulate_grad_hook(lambda one: setattr(one, "grad", None))  # type: ignore[no-untyped-call]
    activations = [_peak(model, step, size), _peak(model, step, other_size)]
    answer(
        parameters=parameters,
        trainable_parameters=sum(weight.numel() for weight in trained),
        activations=activations,
        gradient_share=min(max((with_gradients - activations[0]) / (gradient_bytes or 1), 0), 1),
    )


def answer(**values: Any) -> NoReturn:
    """Print the result, or the `error` and its `cure`, and end."""
    print(f"\n{ANSWER}{json.dumps(values)}", flush=True)
    os._exit(0)


def _load_factory(name: str) -> Any:
    module, _, function = name.partition(":")
    sys.path.insert(0, os.getcwd())
    sys.argv = [module]  # a script may parse its arguments as it is imported
    return reduce(getattr, function.split("."), importlib.import_module(module))


def _load_config(step: dict[str, Any]) -> Any:
    """Only architectures that transformers itself holds: a config's own code is never run."""
    transformers: Any = importlib.import_module("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(step["path"], local_files_only=True, trust_remote_code=False)
    except OSError:
        cure = "point model.path at a folder with one, or set model.factory"
        answer(error=f"{step['path']} has no config.json here", cure=cure)
    model_class = _class_of(transformers, config)
    attention = step["attention"] if model_class._supports_sdpa else "eager"
    return lambda: model_class._from_config(config, attn_implementation=attention)


def _class_of(transformers: Any, config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for head in AUTO_CLASSES:
        classes = getattr(transformers, f"AutoModel{head}")._model_mapping
        if type(config) in classes:
            return classes[type(config)]
    answer(error=f"transformers has no model for {config.model_type}", cure="set model.factory")


def _prepare(model: Any, step: dict[str, Any]) -> None:
    """Give the model the job's types, adapters and checkpointing."""
    model.train()
    if step["half_weights"]:
        model.to(_half_type())
    elif not step["factory"]:
        model.to(torch.float32)  # whatever type the config was saved with
    if step["lora"]:
        _add_adapters(model, **step["lora"])
    if step["checkpointing"]:
        for switch in [name for name in CHECKPOINTING_SWITCHES if hasattr(model, name)][:1]:
            getattr(model, switch)()
        if hasattr(model, "enable_input_require_grads"):  # or no gradient reaches the adapters
            model.enable_input_require_grads()


def _half_type() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16


def _add_adapters(model: nn.Module, targets: list[str], rank: int, dropout: float, dtype: str) -> None:
    peft: Any = importlib.import_module("peft")
    linears = [name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]
    words = {word for target in targets for word in re.findall(r"[\w-]+", target)}
    chosen = [name for name in linears if name.rpartition(".")[2] in words]
    chosen = chosen or [name for name in linears if name not in HEAD_NAMES]
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_dropout=dropout, target_modules=chosen), model)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.to(getattr(torch, dtype))


def _peak(model: nn.Module, step: dict[str, Any], batch_size: int) -> int:
    """Return the most that a forward and a backward pass add to the model."""
    model.zero_grad(set_to_none=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.device("cuda"):
        batch = _make_batch(model, step, batch_size)
    with torch.autocast("cuda", _half_type(), enabled=step["autocast"]):
        loss = _loss_of(model, batch)
    recomputed: list[object] = []
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: recomputed.append(module)):
        loss.backward()
    if step["checkpointing"] and not recomputed:
        answer(error="the model recomputes no activations", cure="turn checkpointing on inside model.factory")
    return torch.cuda.max_memory_allocated() - before


def _make_batch(model: Any, step: dict[str, Any], size: int) -> dict[str, torch.Tensor]:
    """Make a batch of zeros. The first entry is the input; the others are keyword arguments."""
    name = getattr(model, "main_input_name", None)  # of a Hugging Face model
    first_layer = next((module for module in model.modules() if list(module.parameters(recurse=False))), None)
    takes_ids = name == "input_ids" if name else step["integer_input"] or isinstance(first_layer, nn.Embedding)
    shape = step["input_shape"] or (_image_shape(model.config) if name == "pixel_values" else None)
    if takes_ids and step["seq_len"] and (name or not shape):
        shape = [step["seq_len"]]
    if not shape:
        answer(error="a sample's shape is unknown", cure=f"set {'train.seq_len' if takes_ids else 'model.input_shape'}")
    floats = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
    batch = {"input": torch.zeros(size, *shape, dtype=torch.int64 if takes_ids else floats)}
    if name and "labels" in inspect.signature(model.forward).parameters:
        per_token = takes_ids and not type(model).__name__.endswith(PER_SAMPLE_LABELS)
        batch["labels"] = torch.zeros((size, *shape) if per_token else size, dtype=torch.int64)
    return batch


def _image_shape(config: Any) -> list[int] | None:
    side = getattr(config, "image_size", None)
    return side and [getattr(config, "num_channels", 3), *([side, side] if isinstance(side, int) else side)]


def _loss_of(model: Any, batch: dict[str, torch.Tensor]) -> Any:
    """The model's own if it returns one; cross entropy over a vocabulary; otherwise the squared error."""
    options: dict[str, Any] = {name: value for name, value in batch.items() if name != "input"}
    if hasattr(model, "main_input_name") and "use_cache" in inspect.signature(model.forward).parameters:
        options["use_cache"] = False
    returned = tree_flatten(model(batch["input"], **options))[0]
    outputs = [output for output in returned if isinstance(output, torch.Tensor) and output.requires_grad]
    if not outputs:
        answer(error="no output of the model has a gradient", cure="return tensors, and train some weights")
    own = next((output for output in outputs if output.dim() == 0), None)
    if own is not None:
        return own
    if outputs[0].dim() == 3 and not batch["input"].is_floating_point():
        logits = outputs[0].flatten(0, 1)
        return nn.functional.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.int64))
    return sum(nn.functional.mse_loss(output, torch.zeros_like(output)) for output in outputs)


if __name__ == "__main__":
    del sys.path[0]  # this folder's names must not hide the user's
    main(json.loads(sys.argv[1]))
