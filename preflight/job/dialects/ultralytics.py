"""Ultralytics' training arguments, as in `default.yaml` or a run's `args.yaml`."""

import os
from contextlib import suppress
from typing import Any

from preflight.inputs import scalars
from preflight.job.dialects.toolkit import references, words
from preflight.job.dialects.toolkit.draft import Draft
from preflight.job.values import parse_value
from preflight.records.errors import InputError
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.spec import Note

BATCH, NOMINAL_BATCH, IMAGE_SIDE, WORKERS, PREFETCH_FACTOR = 16, 64, 640, 8, 4  # its defaults


def read(draft: Draft) -> None:
    if (mode := draft.word("mode")) not in ("", "train"):
        draft.does_not_train(f"mode {scalars.shown(mode)}")
        return
    _read_devices(draft)
    _read_batch(draft)
    _read_loader(draft)
    _read_dataset(draft)
    draft.read("train.precision", "amp", default="fp16-mixed", convert=_precision)
    draft.spell_as("train.precision", "amp", {"fp16-mixed": True, "bf16-mixed": "bf16"})
    if draft.word("optimizer") not in ("", "auto"):  # auto is AdamW, or MuSGD for a long run
        words.read_optimizer(draft, "optimizer")
        draft.assume("optimizer.momentum", 0.937)
    draft.read_table({"train.epochs": ("epochs", None), "train.output_dir": ("project", None)})
    weights = draft.text("model")
    if weights.endswith(".pt") and references.find(weights, draft.tree.file):  # it downloads one that is missing
        draft.state("model.checkpoint", weights, "model")
    draft.assume_all({"train.strategy": "ddp", "model.method": "full"})
    draft.cannot_change("train.strategy", "train.offload", "train.activation_checkpointing", "train.loss")
    draft.cannot_change("model.method", "model.load", "optimizer.name", "optimizer.impl", "loader.prefetch_factor")


def _precision(written: Any) -> str:
    if words.bare(written) in ("bf16", "fp16", "fp32"):
        return words.precision(written)
    return "fp16-mixed" if scalars.boolean(written) else "fp32"


def _read_devices(draft: Draft) -> None:
    """`device` lists ids, so `2` is one GPU."""
    ids = draft.word("device").replace(",", " ").strip("[]() ").split()
    if ids:
        is_gpu = ids[0].lstrip("-").isdigit()
        draft.state("launch.device", "cuda" if is_gpu else words.device(ids[0]) or "auto", "device")
        draft.state("launch.nproc", len(ids), "device")
    draft.assume_all({"launch.device": "auto", "launch.nproc": 1})
    draft.spell("launch.nproc", lambda count, _: {"device": list(range(count))})


def _read_batch(draft: Draft) -> None:
    """`batch` is shared by the ranks, and steps are accumulated until they make `nbs` samples."""
    if (written := draft.word("batch")).startswith(("-", "0.", ".")):
        draft.notes.append(Note(f"{draft.tree.source('batch')} is {written}: Ultralytics fits the batch to the GPU"))
        return
    batch, nominal = max(draft.number("batch") or BATCH, 1), draft.number("nbs") or NOMINAL_BATCH
    steps = max(round(nominal / batch), 1)
    draft.state("train.grad_accum", steps, "nbs", "framework")
    draft.state("train.global_batch_size", batch * steps, "batch", "stated" if written else "framework")
    draft.spell("train.batch_size", lambda size, job: {"batch": size * job.world_size})

    def nominal_batch(count: int, job: Job) -> dict[str, int]:
        samples = count * (job.train.batch_size or 1) * job.world_size
        return {} if samples == nominal else {"nbs": samples}

    draft.spell("train.grad_accum", nominal_batch)


def _read_loader(draft: Draft) -> None:
    def capped(job: Job, machine: Machine) -> int:
        most = int(machine.cpus) // max(len(machine.visible_gpus or ()), 1) if machine.cpus else job.loader.num_workers
        return min(job.loader.num_workers, most) if job.uses_cuda else 0

    draft.read_table({"loader.num_workers": ("workers", WORKERS)})
    draft.revise("loader.num_workers", capped)
    draft.assume("loader.prefetch_factor", PREFETCH_FACTOR, "Ultralytics 8.4's default", "default")
    draft.read("loader.sample_shape", "imgsz", default=_square(IMAGE_SIDE), convert=_square)
    draft.assume_all({"loader.dtype": "uint8", "loader.pin_memory": True, "loader.persistent_workers": True})


def _square(written: Any) -> tuple[int, int, int]:
    side = max(parse_value("loader.sample_shape", written))
    return 3, side, side


def _read_dataset(draft: Draft) -> None:
    draft.read(
        "dataset.cache", "cache", default="none", convert=lambda how: "none" if words.bare(how) == "disk" else how
    )
    draft.spell_as("dataset.cache", "cache", {"none": False})
    if draft.value("dataset.cache") != "ram":
        return
    # A guess: only the longer side is resized to this, and it drops the cache when twice one copy is not free.
    if shape := draft.value("loader.sample_shape"):
        draft.state("dataset.sample_shape", shape, "imgsz", "guessed")
    draft.assume("dataset.dtype", "uint8")
    with suppress(InputError):  # a name such as coco.yaml is one of its own, which it downloads
        if folder := _images(draft):
            draft.state("dataset.path", folder, "data")


def _images(draft: Draft) -> str | None:
    """The training images: `data` is a dataset's description, or for classification its folder."""
    data = draft.text("data")
    if not data.endswith((".yaml", ".yml")):
        return references.find(os.path.join(data, "train"), draft.tree.file, os.path.isdir) if data else None
    dataset = draft.on(references.open_tree(data, draft.tree.file))
    root, train = dataset.text("path"), dataset.text("train").removeprefix("../")
    places = [os.path.join(root, train), os.path.join("datasets", root, train), train] if train else []
    return next(filter(None, (references.find(place, dataset.tree.file, os.path.isdir) for place in places)), None)
