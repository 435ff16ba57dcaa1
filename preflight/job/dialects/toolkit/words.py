"""The words that frameworks use for optimizers, number types and devices. A ValueError says what was expected."""

import re
from contextlib import suppress
from math import ceil
from typing import Any

from preflight.inputs import scalars
from preflight.job.dialects.toolkit.draft import Draft
from preflight.records.machine import Machine
from preflight.records.spec import Origin, Unmodelled

# By a pattern for the bare class name; the first match wins.
_OPTIMIZERS = {
    r"pagedadamw?8bit": "paged_adamw_8bit",
    r"pagedadamw?(32bit)?": "paged_adamw",
    r"(ao)?adamw?(bnb|torch)?(8bit|fp8)": "adamw_8bit",
    r"(fused|deepspeedcpu|cpu|stable|decoupled)?adamw(torch|hf|apex|32bit)?(npu|xla)?(fused)?": "adamw",
    r"(fused|deepspeedcpu|cpu)?adam": "adam",
    r"(fused|decoupled)?sgdw?|momentum|nesterov": "sgd",
    r"adafactor": "adafactor",
    r"(fused|paged|decoupled)?lionw?(32bit)?": "lion",
    r"(dist)?muon": "muon",
}
# Optimizers that we have no formula for, by the one whose state is nearest in size.
_LIKE = {
    r".*[48]bit.*": "adamw_8bit",
    r"rmsprop.*|adagrad|(fused)?lars|musgd|adammini|(nv)?novograd": "lion",
    r"[nr]adam.*|adamax|adadelta|adabelief|adamp|(fused)?lamb|adopt.*|schedulefree.*|onebit.*": "adamw",
}
UNKNOWN_OPTIMIZER_FACTOR = 1.5  # four fp32 states (Prodigy, Adan) instead of Adam's two: 24 bytes a weight, not 16

_TYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16", "half": "fp16", "16": "fp16"}
_TYPES |= {"fp32": "fp32", "float32": "fp32", "float": "fp32", "32": "fp32", "tf32": "fp32", "full": "fp32"}
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
LIGHTNING_PRECISIONS = {name: name.replace("fp", "") for name in ("bf16-mixed", "bf16-true", "fp16-mixed", "fp16-true")}
FIRST_BF16_GENERATION = 8  # the major compute capability of Ampere


def bare(written: Any) -> str:
    """`torch.optim.AdamW` is `adamw`; `paged_adamw_8bit` is `pagedadamw8bit`; `16.0` is `16`."""
    with suppress(ValueError):
        return str(scalars.integer(written))
    return re.sub(r"[^a-z0-9]", "", scalars.text(written).lower().rpartition(".")[2])


def _matching(table: dict[str, str], word: str) -> str | None:
    return next((ours for pattern, ours in table.items() if re.fullmatch(pattern, word[:100])), None)


def read_optimizer(draft: Draft, name: str, origin: Origin = "stated") -> None:
    if not (written := draft.text(name)):
        return
    word = bare(written)
    if known := _matching(_OPTIMIZERS, word):
        draft.state("optimizer.name", known, name, origin)
        if "fused" in word:
            draft.state("optimizer.impl", "fused", name, origin)
        return
    like = _matching(_LIKE, word)
    draft.state("optimizer.name", like or "adamw", name, "guessed")
    what = f"the optimizer {scalars.shown(written)}, counted as {like or 'adamw'}"
    draft.unmodelled.append(Unmodelled(what, 1.0, 1.0 if like else UNKNOWN_OPTIMIZER_FACTOR))


def number_type(written: Any) -> str:
    """`bf16`, `fp16` or `fp32`"""
    if isinstance(written, str | int | float) and (word := bare(written)) in _TYPES:
        return _TYPES[word]
    raise ValueError("bfloat16, float16 or float32")


def mixed(kind: str) -> str:
    return kind if kind == "fp32" else f"{kind}-mixed"


def pure(kind: str) -> str:
    return kind if kind == "fp32" else f"{kind}-true"


def precision(written: Any) -> str:
    """Lightning's names, which many others borrow: only `-true` casts the weights."""
    word = bare(written) if isinstance(written, str | int | float) else ""
    kind = re.sub(r"^(amp|mixed|pure)|(mixed|true|amp)$", "", word)
    if kind not in _TYPES:
        raise ValueError("a precision such as bf16-mixed, 16-mixed, bf16-true or 32-true")
    return pure(_TYPES[kind]) if re.search("^pure|true$", word) else mixed(_TYPES[kind])


def epochs(written: Any) -> int | None:
    """A part of an epoch counts as one; -1 is no limit."""
    return None if scalars.text(written).strip() == "-1" else ceil(scalars.number(written)) or None


def best_half(machine: Machine) -> str:
    """What a framework picks when it is told to use bf16 where it can."""
    majors = [int(gpu.capability.partition(".")[0]) for gpu in machine.visible_gpus or () if gpu.capability]
    return "fp16" if majors and min(majors) < FIRST_BF16_GENERATION else "bf16"


def device_count(written: Any) -> Any:
    """A count, a list of ids (`[0]` and `"0,"` are one GPU), or all of them."""
    if isinstance(written, list):
        return len(written)
    if isinstance(written, str) and "," in written:
        return len([part for part in written.strip("[]() ").split(",") if part.strip()])
    return "auto" if scalars.text(written).strip().lower() in ("-1", "all") else written


def read_devices(draft: Draft, name: str, default: int | str | None = None) -> None:
    draft.read("launch.nproc", name, default=default, convert=device_count)
    spell_devices(draft, name)


def spell_devices(draft: Draft, name: str) -> None:
    """Fewer devices are written as the present ones are, and are the first of them."""
    written = draft.tree.get(name)

    def devices(count: int) -> Any:
        if isinstance(written, str) and "," in written:
            return ",".join(map(str, range(count))) + "," * (count == 1)
        if isinstance(written, list):
            return written[:count] if count <= len(written) else list(range(count))
        return count

    draft.spell("launch.nproc", lambda count, _: {name: devices(count)})


def device(written: Any) -> str | None:
    """None for one that we do not judge, such as `xpu`."""
    word = scalars.text(written).strip().lower().partition(":")[0]
    return {"cuda": "cuda", "gpu": "cuda", "cpu": "cpu", "mps": "cpu", "auto": "auto"}.get(word)


def read_device(draft: Draft, name: str, default: str | None = None, origin: Origin = "stated") -> None:
    draft.read("launch.device", name, default=default, convert=lambda written: device(written) or "auto", origin=origin)
