"""Ultralytics' training arguments, as in `default.yaml` or a run's `args.yaml`."""

import os
from contextlib import suppress
from typing import Any

from preflight.inputs import scalars
from preflight.job.dialects.toolkit import optimizers, references, unmodelled, words
from preflight.job.dialects.toolkit.reader import ConfigReader
from preflight.job.values import parse_value
from preflight.records.errors import InputError
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.settings import Note

BATCH, NOMINAL_BATCH, IMAGE_SIDE, WORKERS, PREFETCH_FACTOR = 16, 64, 640, 8, 4  # its defaults


def read(reader: ConfigReader) -> None:
    """Read a config, or the words of a `yolo` command."""
    if (mode := reader.word("mode")) not in ("", "train"):
        reader.does_not_train(f"mode {scalars.shown(mode)}")
        return
    _read_devices(reader)
    _read_batch(reader)
    _read_loader(reader)
    _read_dataset(reader)
    reader.read("train.precision", "amp", default="fp16-mixed", convert=_precision)
    reader.spell_as("train.precision", "amp", {"fp16-mixed": True, "bf16-mixed": "bf16"})
    if reader.word("optimizer") not in ("", "auto"):  # auto is AdamW, or MuSGD for a long run
        optimizers.read_optimizer(reader, "optimizer")
        reader.assume("optimizer.momentum", 0.937)
    reader.read_table({"train.epochs": ("epochs", None), "train.output_dir": ("project", None)})
    weights = reader.text("model")
    if weights.endswith(".pt") and reader.scope.find(weights):  # it downloads one that is missing
        reader.state("model.checkpoint", weights, "model")
    if name := words.known_model(os.path.splitext(os.path.basename(weights))[0]):
        reader.state("model.path", name, "model")
    reader.leave_out(unmodelled.PARTLY_FROZEN, reader.tree.first("freeze"))
    reader.assume_all({"train.strategy": "ddp", "train.offload": "none", "model.method": "full", "train.ema": True})
    reader.assume("train.activation_checkpointing", False)
    reader.cannot_change("train.strategy", "train.offload", "train.activation_checkpointing", "train.loss")
    reader.cannot_change("model.method", "model.load", "optimizer.name", "optimizer.impl", "loader.prefetch_factor")


def _precision(written: Any) -> str:
    if words.bare(written) in ("bf16", "fp16", "fp32"):
        return words.precision(written)
    return "fp16-mixed" if scalars.boolean(written) else "fp32"


def _read_devices(reader: ConfigReader) -> None:
    """`device` lists ids, so `2` is one GPU."""
    ids = reader.word("device").replace(",", " ").strip("[]() ").split()
    if ids:
        is_gpu = ids[0].lstrip("-").isdigit()
        reader.state("launch.device", "cuda" if is_gpu else words.device(ids[0]) or "auto", "device")
        reader.state("launch.nproc", len(ids), "device")
    reader.assume_all({"launch.device": "auto", "launch.nproc": 1})
    reader.spell("launch.nproc", lambda count, _: {"device": list(range(count))})


def _read_batch(reader: ConfigReader) -> None:
    """`batch` is shared by the ranks, and steps are accumulated until they make `nbs` samples."""
    if (written := reader.word("batch")).startswith(("-", "0.", ".")):
        reader.notes.append(Note(f"{reader.tree.source('batch')} is {written}: Ultralytics fits the batch to the GPU"))
        return
    batch, nominal = max(reader.number("batch") or BATCH, 1), reader.number("nbs") or NOMINAL_BATCH
    steps = max(round(nominal / batch), 1)
    reader.state("train.grad_accum", steps, "nbs", "framework")
    reader.state("train.global_batch_size", batch * steps, "batch", "stated" if written else "framework")
    reader.spell("train.batch_size", lambda size, job: {"batch": size * job.world_size})

    def nominal_batch(count: int, job: Job) -> dict[str, int]:
        samples = count * (job.train.batch_size or 1) * job.world_size
        return {} if samples == nominal else {"nbs": samples}

    reader.spell("train.grad_accum", nominal_batch)


def _read_loader(reader: ConfigReader) -> None:
    def capped(job: Job, machine: Machine) -> int:
        most = int(machine.cpus) // max(len(machine.visible_gpus or ()), 1) if machine.cpus else job.loader.num_workers
        return min(job.loader.num_workers, most) if job.uses_cuda else 0

    reader.read_table({"loader.num_workers": ("workers", WORKERS)})
    reader.revise("loader.num_workers", capped)
    reader.assume("loader.prefetch_factor", PREFETCH_FACTOR, "Ultralytics 8.4's default", "default")
    for key in ("loader.sample_shape", "model.input_shape"):
        reader.read(key, "imgsz", default=_square(IMAGE_SIDE), convert=_square)
    reader.assume_all({"loader.dtype": "uint8", "loader.pin_memory": True, "loader.persistent_workers": True})


def _square(written: Any) -> tuple[int, int, int]:
    side = max(parse_value("loader.sample_shape", written))
    return 3, side, side


def _read_dataset(reader: ConfigReader) -> None:
    reader.read(
        "dataset.cache", "cache", default="none", convert=lambda how: "none" if words.bare(how) == "disk" else how
    )
    reader.spell_as("dataset.cache", "cache", {"none": False})
    if reader.value("dataset.cache") != "ram":
        return
    # A guess: only the longer side is resized to this, and it drops the cache when twice one copy is not free.
    if shape := reader.value("loader.sample_shape"):
        reader.state("dataset.sample_shape", shape, "imgsz", "guessed")
    reader.assume("dataset.dtype", "uint8")
    with suppress(InputError):  # a name such as coco.yaml is one of its own, which it downloads
        if folder := _images(reader):
            reader.state("dataset.path", folder, "data")


def _images(reader: ConfigReader) -> str | None:
    """The training images: `data` is a dataset's description, or for classification its folder."""
    data = reader.text("data")
    if not data.endswith((".yaml", ".yml")):
        return reader.scope.find_folder(os.path.join(data, "train")) if data else None
    dataset = reader.on(references.open_tree(data, reader.scope))
    root, train = dataset.text("path"), dataset.text("train").removeprefix("../")
    places = [os.path.join(root, train), os.path.join("datasets", root, train), train] if train else []
    return next(filter(None, map(reader.scope.beside(dataset.tree.file).find_folder, places)), None)
