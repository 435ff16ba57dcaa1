"""The words that frameworks use for number types, devices and images. A ValueError says what was expected."""

import re
from contextlib import suppress
from math import ceil
from typing import Any

from preflight.inputs import scalars
from preflight.job.dialects.toolkit.reader import ConfigReader
from preflight.job.values import parse_value
from preflight.records.machine import Machine
from preflight.records.settings import Origin

_TYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16", "half": "fp16", "16": "fp16"}
_TYPES |= {"fp32": "fp32", "float32": "fp32", "float": "fp32", "32": "fp32", "tf32": "fp32", "full": "fp32"}
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
LIGHTNING_PRECISIONS = {name: name.replace("fp", "") for name in ("bf16-mixed", "bf16-true", "fp16-mixed", "fp16-true")}
FIRST_BF16_GENERATION = 8  # the major compute capability of Ampere
LONGEST_SIDE = 2**13  # of an image; a larger number is something else


def bare(written: Any) -> str:
    """Return a word without its module and punctuation: `torch.optim.AdamW` is `adamw`; `16.0` is `16`."""
    with suppress(ValueError):
        return str(scalars.integer(written))
    return re.sub(r"[^a-z0-9]", "", scalars.text(written).lower().rpartition(".")[2])


def number_type(written: Any) -> str:
    """Return `bf16`, `fp16` or `fp32`."""
    if isinstance(written, str | int | float) and (word := bare(written)) in _TYPES:
        return _TYPES[word]
    raise ValueError("bfloat16, float16 or float32")


def mixed(kind: str) -> str:
    """Return the precision that computes in this type over fp32 weights."""
    return kind if kind == "fp32" else f"{kind}-mixed"


def pure(kind: str) -> str:
    """Return the precision that holds the weights in this type."""
    return kind if kind == "fp32" else f"{kind}-true"


def pure_type(written: Any) -> str:
    """Return the precision that holds the weights in a type such as `bfloat16`."""
    return pure(number_type(written))


def read_dtype(reader: ConfigReader, name: str) -> None:
    """Read the type that weights are loaded in."""
    reader.quietly().read("model.dtype", name, convert=lambda written: DTYPES[number_type(written)])
    reader.spell_as("model.dtype", name)


def precision(written: Any) -> str:
    """Read Lightning's names, which many others borrow: only `-true` casts the weights."""
    word = bare(written) if isinstance(written, str | int | float) else ""
    kind = re.sub(r"^(amp|mixed|pure)|(mixed|true|amp)$", "", word)
    if kind not in _TYPES:
        raise ValueError("a precision such as bf16-mixed, 16-mixed, bf16-true or 32-true")
    return pure(_TYPES[kind]) if re.search("^pure|true$", word) else mixed(_TYPES[kind])


def epochs(written: Any) -> int | None:
    """Return a number of epochs. A part of an epoch counts as one; -1 is no limit."""
    return None if scalars.text(written).strip() == "-1" else ceil(scalars.number(written)) or None


def best_half(machine: Machine) -> str:
    """Return what a framework picks when it is told to use bf16 where it can."""
    majors = [int(gpu.capability.partition(".")[0]) for gpu in machine.visible_gpus or () if gpu.capability]
    return "fp16" if majors and min(majors) < FIRST_BF16_GENERATION else "bf16"


def device_count(written: Any) -> Any:
    """Return the number of GPUs from a count, a list of ids (`[0]` and `"0,"` are one GPU), or `all`."""
    if isinstance(written, list):
        return len(written)
    if isinstance(written, str) and "," in written:
        return len([part for part in written.strip("[]() ").split(",") if part.strip()])
    return "auto" if scalars.text(written).strip().lower() in ("-1", "all") else written


def read_devices(reader: ConfigReader, name: str, default: int | str | None = None) -> None:
    """Read the ranks from a key that counts or lists GPUs."""
    reader.read("launch.nproc", name, default=default, convert=device_count)
    spell_devices(reader, name)


def spell_devices(reader: ConfigReader, name: str) -> None:
    """Write fewer devices as the present ones are written, and take the first of them."""
    written = reader.tree.get(name)

    def devices(count: int) -> Any:
        if isinstance(written, str) and "," in written:
            return "0," if count == 1 else ",".join(map(str, range(count)))
        if isinstance(written, list):
            return written[:count] if count <= len(written) else list(range(count))
        return count

    reader.spell("launch.nproc", lambda count, _: {name: devices(count)})


def device(written: Any) -> str | None:
    """Return our name for a device, or None for one that we do not judge, such as `xpu`."""
    word = scalars.text(written).strip().lower().partition(":")[0]
    return {"cuda": "cuda", "gpu": "cuda", "cpu": "cpu", "mps": "cpu", "auto": "auto"}.get(word)


def read_device(reader: ConfigReader, name: str) -> None:
    """Read a key that names a device."""
    reader.read("launch.device", name, convert=lambda written: device(written) or "auto")


def image(written: Any) -> tuple[int, ...] | None:
    """Return the shape of an RGB image from its side, its two sides, or the whole shape."""
    shape: tuple[int, ...] = parse_value("loader.sample_shape", written)
    if max(shape) > LONGEST_SIDE:
        return None
    return (3, shape[0], shape[-1]) if len(shape) <= 2 else shape


def read_images(reader: ConfigReader, *names: str, origin: Origin = "stated") -> None:
    """Read the size of the images that the loader batches and the model takes."""
    for key in ("loader.sample_shape", "model.input_shape"):
        reader.read(key, *names, convert=image, origin=origin)
    if "loader.sample_shape" in reader.settings:
        reader.assume("loader.dtype", "float32", "images are usually batched as float32", "default")


def known_model(word: Any) -> str | None:
    """Return the word if it names a model or an architecture in our tables, such as `resnet50`."""
    if not isinstance(word, str):
        return None
    from preflight.sizing.model.names import is_known_model

    return word if is_known_model(word) else None
