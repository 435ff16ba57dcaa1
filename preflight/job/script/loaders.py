"""What a script's DataLoader and transforms say about its batches."""

import re

from preflight.job.script.builder import ScriptBuilder, is_on
from preflight.job.script.evaluation.trace import LibraryCall, ScriptTrace
from preflight.job.script.evaluation.values import LIKELY, Value, computed, plain

LOADERS = ("DataLoader", "StatefulDataLoader", "create_loader")  # the last is timm's

_EVALUATION = (
    r"(?<![a-z])(val|valid\w*|test|eval\w*|dev|sample|infer\w*|predict\w*)(?![a-z])|(val|test|eval)(data|load)"
)
_IMAGE_SIDES = (224, 227, 240, 288, 299, 336, 384, 416, 448, 518, 640)  # any other `input_size` may be a width
_CROPS = ("RandomResizedCrop", "RandomCrop", "CenterCrop", "Resize")  # in the order in which they decide


def read_loaders(builder: ScriptBuilder) -> None:
    """Read the loader that trains, and the size of a sample."""
    _read_sample(builder)
    if "loader.sample_shape" in builder.settings:
        builder.assume("loader.dtype", "float32", "images are usually batched as float32", "default")
    candidates = _training_loaders(builder.trace)
    if not candidates:
        return
    loader, is_sure = candidates[0], len(candidates) == 1
    is_torchs = loader.last_name != "create_loader"
    _read_batch(builder, loader, is_sure)
    workers = loader.argument("num_workers", 5) or Value(0) if is_torchs else loader.argument("num_workers")
    builder.take_value("loader.num_workers", loader, workers, "num_workers", is_sure)
    for name in ("pin_memory", "prefetch_factor", "persistent_workers"):
        builder.take(f"loader.{name}", loader, name, is_sure=is_sure)


def _training_loaders(trace: ScriptTrace) -> list[LibraryCall]:
    """Return those that may be the one that trains, the likeliest first."""
    loaders = [call for call in trace.named(*LOADERS) if call.last_name != "create_loader" or call.library == "timm"]
    loaders = [call for call in loaders if not re.search(_EVALUATION, call.target.lower())]
    named = [call for call in loaders if "train" in call.target.lower()]
    shuffled = [call for call in named or loaders if is_on(call, "shuffle", 2) or is_on(call, "is_training")]
    return shuffled or named or loaders


def _read_batch(builder: ScriptBuilder, loader: LibraryCall, is_sure: bool) -> None:
    size = loader.argument("batch_size", 2 if loader.library == "timm" else 1)
    if size is None and loader.argument("batch_sampler") is None and loader.library == "torch":
        size = Value(1, LIKELY)  # the dataset may give whole batches
    if size and builder.trace.named("DataParallel"):  # it splits a batch over all the GPUs
        gpus = Value(1, LIKELY, formula=lambda counts: counts.gpus if counts.world == 1 else 1)
        size = computed(lambda batch, count: -(-batch // count), size, gpus)
    splits_batches = any(call.argument("split_batches") for call in builder.trace.calls if call.library == "accelerate")
    builder.take_value("train.batch_size", loader, size, "batch_size", is_sure and not splits_batches)


def _read_sample(builder: ScriptBuilder) -> None:
    for name in _CROPS:
        for call in builder.trace.named(name, least=LIKELY):
            if call.library == "torchvision" and (size := call.argument("size", 0)):
                shape = computed(_image_shape, plain(size))
                if builder.take_value("loader.sample_shape", call, shape, name, is_sure=False):
                    return
    side = builder.trace.command_line.values.get("input_size")
    if side and side.held in _IMAGE_SIDES and (loaders := builder.trace.named(*LOADERS)):
        builder.take_value("loader.sample_shape", loaders[0], computed(_image_shape, side), "input_size", is_sure=False)


def _image_shape(size: int | list[int]) -> list[int]:
    return [3, size, size] if isinstance(size, int) else [3, size[0], size[-1]]
