"""Every job key, declared once: its default, the kind of value that it takes, and its meaning."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any, NamedTuple

MEASURED_SCHEMA = 1
START_METHODS = ("fork", "spawn", "forkserver")
PRECISIONS = ("fp32", "bf16-mixed", "fp16-mixed", "bf16-true", "fp16-true")
OPTIMIZERS = ("adamw", "adam", "sgd", "adafactor", "lion", "muon", "adamw_8bit", "paged_adamw", "paged_adamw_8bit")


class Key(NamedTuple):
    default: Any
    kind: str | tuple[Any, ...]  # the name of a parser in `job/values.py`, or the choices
    meaning: str


def _key(default: Any, kind: str | tuple[Any, ...], meaning: str) -> Any:
    return field(default_factory=lambda: default, metadata={"key": Key(default, kind, meaning)})


@dataclass(frozen=True)
class Launch:
    """How and where the ranks start."""

    nproc: int = _key(1, "ranks", "Processes per node; `auto` is one per visible GPU")
    nnodes: int = _key(1, "positive", "Nodes")
    device: str = _key("cuda", ("cuda", "cpu", "auto"), "Where it trains; `auto` uses GPUs if there are any")
    backend: str = _key(None, ("nccl", "gloo"), "Collective backend; follows the device")
    start_method: str = _key("exec", ("exec", *START_METHODS), "How ranks start; torchrun is `exec`")
    launcher: str | None = _key(None, "text", "The program that starts the ranks; `none` for plain `python`")
    master_addr: str | None = _key(None, "text", "The address where ranks meet")
    master_port: int | None = _key(None, "port", "The port where ranks meet; 0 takes a free one")
    node_rank: int | None = _key(None, "natural", "This node's number; only node 0 opens the port")
    script: str | None = _key(None, "path", "The training script, which is parsed and never run")
    env: Mapping[str, str] = _key(MappingProxyType({}), "variables", "Variables laid over the machine's")


@dataclass(frozen=True)
class Model:
    """What is trained, and how it is loaded."""

    path: str | None = _key(None, "path", "A Hugging Face id, a model folder or a weights file")
    params: int | None = _key(None, "count", "Parameters, such as `8.03B`, when there are no files")
    trainable_params: int | None = _key(None, "count", "How many of them are trained")
    checkpoint: str | None = _key(None, "path", "A weights file that is loaded at the start")
    load: str = _key(None, ("copy", "mmap", "rank0", "direct"), "How weights pass through RAM; follows the file type")
    method: str = _key("full", ("full", "lora", "qlora"), "What is trained")
    lora_rank: int = _key(8, "positive", "PEFT's `r`")
    lora_targets: tuple[str, ...] | None = _key(None, "names", "PEFT's `target_modules`, or `all-linear`")
    lora_dropout: float = _key(0.0, "fraction", "PEFT's `lora_dropout`")
    lora_dtype: str | None = _key(None, "dtype", "The adapters' type; PEFT uses float32")
    quant_bits: int = _key(4, (4, 8), "Bits per frozen weight under `qlora`")
    double_quant: bool = _key(False, "boolean", "Quantization constants are quantized too")
    kbit_upcast: bool = _key(True, "boolean", "PEFT's default preparation of a quantized model")
    factory: str | None = _key(None, "text", "For `--trace`: `package.module:function` that returns the module")
    input_shape: tuple[int, ...] | None = _key(None, "shape", "For `--trace`: one sample's shape")


@dataclass(frozen=True)
class Train:
    """One training step, and what is saved."""

    batch_size: int | None = _key(None, "positive", "Samples per device and step")
    global_batch_size: int | None = _key(None, "positive", "Batch size × accumulation × all ranks")
    seq_len: int | None = _key(None, "positive", "Tokens per sample")
    padded: bool = _key(True, "boolean", "Batches reach `seq_len`; `false` where it is only a cap")
    grad_accum: int = _key(1, "positive", "Steps whose gradients are summed")
    sync_each_batch: bool = _key(False, "boolean", "FSDP shards gradients while it accumulates: no `no_sync`")
    epochs: int | None = _key(None, "positive", "Passes over the dataset")
    compile: bool = _key(False, "boolean", "`torch.compile` is on")
    output_dir: str | None = _key(None, "path", "Where checkpoints are written")
    keep_checkpoints: int | None = _key(None, "positive", "How many checkpoints are kept")
    autocast: bool = _key(None, "boolean", "Autocast is on; true for `*-mixed`")
    precision: str = _key("fp32", PRECISIONS, "`*-mixed` keeps an fp32 copy of the trained weights")
    strategy: str = _key("ddp", ("ddp", "fsdp", "zero1", "zero2", "zero3"), "How ranks share the model")
    offload: str = _key("none", ("none", "optimizer", "all"), "What is moved to host RAM")
    activation_checkpointing: bool | str = _key(False, (True, False, "selective"), "Activations are recomputed")
    attention: str = _key("sdpa", ("eager", "sdpa", "flash"), "The attention kernel")
    loss: str = _key("plain", ("plain", "chunked", "fused"), "How the loss over the vocabulary is computed")


@dataclass(frozen=True)
class Optimizer:
    """What keeps state for each trained weight."""

    name: str = _key("adamw", OPTIMIZERS, "The optimizer")
    impl: str = _key(None, ("foreach", "fused", "loop", "in-backward"), "Its implementation; follows the device")
    momentum: float = _key(0.0, "fraction", "SGD's momentum")
    amsgrad: bool = _key(False, "boolean", "Adam's `amsgrad`")


@dataclass(frozen=True)
class Dataset:
    """The samples, and where they are cached."""

    path: str | None = _key(None, "path", "A file, folder or glob, sized by sampling")
    samples: int | None = _key(None, "count", "How many samples there are")
    sample_bytes: int | None = _key(None, "size", "One cached sample's size in RAM")
    sample_shape: tuple[int, ...] | None = _key(None, "shape", "One cached sample's shape")
    dtype: str | None = _key(None, "dtype", "What a cached sample is held as; follows the file")
    cache: str = _key("none", ("none", "ram", "shared", "gpu"), "`ram` is a copy per rank, `shared` one per node")


@dataclass(frozen=True)
class Loader:
    """Each rank's DataLoader."""

    num_workers: int = _key(0, "natural", "DataLoader workers per rank")
    prefetch_factor: int = _key(2, "positive", "Batches that each worker queues")
    pin_memory: bool = _key(False, "boolean", "Batches are copied to pinned memory")
    persistent_workers: bool = _key(False, "boolean", "Workers outlive an epoch")
    start_method: str = _key(None, START_METHODS, "How workers start; follows the Python version")
    sample_shape: tuple[int, ...] | None = _key(None, "shape", "A sample as it is batched; follows the dataset")
    dtype: str | None = _key(None, "dtype", "A batched sample's type; follows the dataset")


@dataclass(frozen=True)
class Requires:
    """What must be installed."""

    extensions: tuple[str, ...] = _key((), "names", "Import names of CUDA extensions, such as `tinycudann`")
    libraries: tuple[str, ...] = _key((), "names", "Driver libraries, such as `libnvoptix.so.1`")


@dataclass(frozen=True)
class Resources:
    """What the job asks its scheduler for."""

    memory: int | None = _key(None, "size", "RAM asked of the scheduler, per node")
    shm: int | None = _key(None, "size", "The size of /dev/shm asked for")
    gpus: int | None = _key(None, "natural", "GPUs asked for, per node")
    cpus: float | None = _key(None, "number", "CPUs asked for, per node")


@dataclass(frozen=True)
class Measured:
    """What `preflight measure` saw."""

    schema: int | None = _key(None, "schema", "The version of these keys")
    finished: bool = _key(None, "boolean", "The script did its steps; otherwise the sizes are lower bounds")
    import_bytes: int = _key(None, "size", "RAM of Python and torch alone")
    setup_bytes: int = _key(None, "size", "A rank's peak RAM before its first step")
    rank_bytes: int = _key(None, "size", "A rank's RAM while it trains, without the next three")
    step_bytes: int = _key(None, "size", "RAM of the model and the step, which a GPU would hold instead")
    worker_bytes: int = _key(None, "size", "RAM of a rank's workers")
    shm_bytes: int = _key(None, "size", "A rank's share of /dev/shm")
    batch_bytes: int = _key(None, "size", "One batch in /dev/shm")
    shm_file_bytes: int = _key(None, "size", "Named files in /dev/shm, which a node holds once")
    first_rank_setup_bytes: int = _key(None, "size", "RAM that only rank 0 is known to take before its first step")
    first_rank_bytes: int = _key(None, "size", "RAM that only rank 0 is known to hold while it trains")
    growth_bytes: int = _key(None, "size", "How much a rank still grew with each step")
    object_bytes: int = _key(None, "size", "The dataset's Python objects, which forked workers copy")
    samples: int = _key(None, "natural", "The dataset's length")
    epoch_samples: int = _key(None, "natural", "How many of them a rank reads in an epoch")
    gpu_allocated: int = _key(None, "size", "`torch.cuda.max_memory_allocated()`")
    gpu_reserved: int = _key(None, "size", "`torch.cuda.max_memory_reserved()`")
    seen: Mapping[str, Any] = _key(None, "settings", "Job keys as the script really used them")
    given: Mapping[str, Any] = _key(None, "settings", "Job keys as the configs and the command gave them")
    command: str | None = _key(None, "text", "A digest of the script's name and arguments")
    files: Mapping[str, str] = _key(None, "variables", "Digests of the script and its configs")


SECTIONS: dict[str, Any] = {
    "launch": Launch,
    "model": Model,
    "train": Train,
    "optimizer": Optimizer,
    "dataset": Dataset,
    "loader": Loader,
    "requires": Requires,
    "resources": Resources,
    "measured": Measured,
}

KEYS: dict[str, Key] = {
    f"{section}.{member.name}": member.metadata["key"]
    for section, record in SECTIONS.items()
    for member in fields(record)
} | {"ignore": Key((), "names", "Checks to skip")}
