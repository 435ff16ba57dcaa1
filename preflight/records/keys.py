"""Every job key, declared once: its default, the kind of value that it takes, and its meaning."""

from collections.abc import Mapping
from dataclasses import fields
from types import MappingProxyType
from typing import Any

from preflight.records.key import Either, Key, everywhere, key
from preflight.records.record import record

START_METHODS = ("fork", "spawn", "forkserver")
MOST = 2**16  # the cheapest value of a key of which more needs less
PRECISIONS = ("fp32", "bf16-mixed", "fp16-mixed", "bf16-true", "fp16-true")
OPTIMIZERS = ("adamw", "adam", "sgd", "adafactor", "lion", "muon", "adamw_8bit", "paged_adamw", "paged_adamw_8bit")
OBJECTIVES = ("supervised", "dpo", "orpo", "kto", "reward", "grpo", "ppo", "distill")


@record
class Launch:
    """How and where the ranks start."""

    nproc: int = key(
        1,
        "ranks",
        "Processes per node; `auto` is one per visible GPU",
        cheapest={"host": 1, "shm": 1, "disk": 1},
        scales=True,
    )
    nnodes: int = key(
        1, "positive", "Nodes", opt_in=True, cheapest={"host": Either(512, 1), "shm": 1, "gpu": Either(512, 1)}
    )
    device: str = key(
        "cuda", ("cuda", "cpu", "auto"), "Where it trains; `auto` uses GPUs if there are any", cheapest={"host": "cuda"}
    )
    backend: str = key(None, ("nccl", "gloo"), "Collective backend; follows the device")
    start_method: str = key(
        "exec", ("exec", *START_METHODS), "How ranks start; torchrun is `exec`", cheapest={"host": "fork"}
    )
    launcher: str | None = key(None, "text", "The program that starts the ranks; `none` for plain `python`")
    master_addr: str | None = key(None, "text", "The address where ranks meet")
    master_port: int | None = key(None, "port", "The port where ranks meet; 0 takes a free one")
    rendezvous: str | None = key(None, "text", "torchrun's `--rdzv-backend`")
    node_rank: int | None = key(None, "natural", "This node's number; only node 0 opens the port")
    script: str | None = key(None, "path", "The training script, which is parsed and never run")
    env: Mapping[str, str] = key(MappingProxyType({}), "variables", "Variables laid over the machine's", adds_up=True)
    unset: tuple[str, ...] = key((), "names", "Variables of the machine that the job removes", adds_up=True)


@record
class Model:
    """What is trained, and how it is loaded."""

    path: str | None = key(
        None,
        "path",
        "A Hugging Face id, a folder, a weights file, or a name such as `resnet50`",
        cheapest=everywhere(None),
        describes=True,
    )
    params: int | None = key(
        None, "count", "Parameters, such as `8.03B`, when there are no files", cheapest=everywhere(None), describes=True
    )
    config: Mapping[str, Any] | None = key(
        None, "mapping", "Its dimensions, named as in a `config.json`", describes=True
    )
    trainable_params: int | None = key(
        None, "count", "How many of them are trained", opt_in=True, cheapest=everywhere(1)
    )
    frozen: tuple[str, ...] = key(
        (),
        "names",
        "Parts that are not trained: `vision`, `projector`, `language`, `embeddings`",
        cheapest=everywhere(("language", "vision", "audio", "projector")),
        opt_in=True,
    )
    trained_layers: int | None = key(
        None, "natural", "Only the last so many layers are trained", cheapest=everywhere(0), opt_in=True
    )
    checkpoint: str | None = key(
        None, "path", "A weights file that is loaded at the start", cheapest=everywhere(None), describes=True
    )
    load: str = key(
        None,
        ("copy", "mmap", "rank0", "direct"),
        "How weights pass through RAM; follows the file type",
        cheapest={"host": "direct"},
        tells_default=True,
    )
    method: str = key(
        "full",
        ("full", "lora", "qlora"),
        "What is trained",
        cheapest=everywhere(Either("qlora", "lora")),
        shapes_step=True,
    )
    lora_rank: int = key(8, "positive", "PEFT's `r`", shapes_step=True, cheapest=everywhere(1))
    lora_targets: tuple[str, ...] | None = key(
        None, "names", "PEFT's `target_modules`, or `all-linear`", shapes_step=True, cheapest=everywhere(("q_proj",))
    )
    lora_dropout: float = key(0.0, "fraction", "PEFT's `lora_dropout`", shapes_step=True, cheapest=everywhere(0.0))
    lora_dtype: str | None = key(
        None,
        "dtype",
        "The adapters' type; float32, or 16 bits under `*-true` without autocast",
        shapes_step=True,
        cheapest=everywhere("bfloat16"),
    )
    saved_modules: tuple[str, ...] = key((), "names", "PEFT's `modules_to_save`", cheapest=everywhere(()), opt_in=True)
    quant_bits: int = key(4, (4, 8), "Bits per frozen weight under `qlora`", cheapest=everywhere(4))
    double_quant: bool = key(False, "boolean", "Quantization constants are quantized too", cheapest=everywhere(True))
    quant_storage: str | None = key(None, "text", "`bnb_4bit_quant_storage`, such as `uint8`", keeps_measurement=True)
    kbit_upcast: bool = key(
        True, "boolean", "PEFT's default preparation of a quantized model", cheapest=everywhere(False)
    )
    dtype: str | None = key(
        None, "dtype", "The `dtype` that `from_pretrained` is given", cheapest=everywhere("bfloat16"), opt_in=True
    )
    device_map: str | None = key(
        None, "text", "The `device_map` that `from_pretrained` is given", cheapest={"gpu": "auto"}, opt_in=True
    )
    whole_on_gpu: bool = key(
        False,
        "boolean",
        "Each rank moves all of it to its GPU before it is sharded",
        cheapest={"gpu": False},
        opt_in=True,
    )
    factory: str | None = key(
        None,
        "text",
        "For `--trace`: `package.module:function` that returns the module",
        keeps_measurement=True,
        describes=True,
    )
    input_shape: tuple[int, ...] | None = key(
        None,
        "shape",
        "One sample's shape, such as `[3, 224, 224]`",
        cheapest=everywhere((1, 1, 1)),
        keeps_measurement=True,
        shapes_step=True,
    )


@record
class Models:
    """Models beside the trained one. Each is named as `model.path` is, or by a size such as `7B`."""

    reference: str | None = key(
        None,
        "path",
        "`same`, `none` or a model; follows the objective and the method",
        cheapest=everywhere("none"),
        opt_in=True,
    )
    teacher: str | None = key(
        None, "path", "The frozen model of distillation", cheapest=everywhere("none"), opt_in=True
    )
    reward: str | None = key(None, "path", "A frozen reward model", cheapest=everywhere("none"), opt_in=True)
    critic: str | None = key(None, "path", "PPO's trained value model", cheapest=everywhere("none"), opt_in=True)
    vae: str | None = key(
        None, "path", "A frozen autoencoder; `none` where latents are cached", cheapest=everywhere("none"), opt_in=True
    )
    text_encoder: str | None = key(
        None,
        "path",
        "A frozen text encoder; `none` where its outputs are cached",
        cheapest=everywhere("none"),
        opt_in=True,
    )
    offload: bool = key(
        False,
        "boolean",
        "Frozen models wait in host RAM between uses",
        cheapest={"host": False, "gpu": True},
        opt_in=True,
    )


@record
class Generation:
    """Sampling during training, as in GRPO and PPO."""

    engine: str = key(
        "transformers",
        ("transformers", "vllm", "server"),
        "`vllm` shares each GPU; `server` has its own",
        cheapest=everywhere("server"),
    )
    batch_size: int | None = key(
        None, "positive", "Sequences that a rank generates at once; follows the batch", cheapest=everywhere(1)
    )
    group_size: int | None = key(None, "positive", "Completions of each prompt: GRPO's `num_generations`")
    memory_fraction: float | None = key(None, "fraction", "vLLM's `gpu_memory_utilization`", cheapest=everywhere(None))
    tensor_parallel: int = key(1, "positive", "GPUs that split vLLM's weights", opt_in=True)
    sleeps: bool = key(
        False, "boolean", "vLLM gives its memory back while the model trains", cheapest={"host": False, "gpu": True}
    )


@record
class Train:
    """One training step, and what is saved."""

    batch_size: int | None = key(None, "positive", "Samples per device and step", cheapest=everywhere(1))
    eval_batch_size: int | None = key(
        None, "positive", "Samples per device in evaluation; unset where there is none", cheapest=everywhere(None)
    )
    eval_keeps_logits: bool = key(
        False, "boolean", "Evaluation gathers all its logits on the GPU", cheapest=everywhere(False), opt_in=True
    )
    eval_samples: int | None = key(None, "count", "How many samples those logits are of", cheapest=everywhere(None))
    global_batch_size: int | None = key(None, "positive", "Batch size × accumulation × all ranks")
    seq_len: int | None = key(None, "positive", "Tokens per sample", cheapest=everywhere(1), shapes_step=True)
    padded: bool = key(
        True, "boolean", "Batches reach `seq_len`; `false` where it is only a cap", cheapest=everywhere(False)
    )
    grad_accum: int = key(1, "positive", "Steps whose gradients are summed", cheapest=everywhere(1))
    sync_each_batch: bool = key(
        False, "boolean", "FSDP shards gradients while it accumulates: no `no_sync`", cheapest={"gpu": True}
    )
    epochs: int | None = key(None, "positive", "Passes over the dataset", keeps_measurement=True)
    steps: int | None = key(None, "positive", "Optimizer steps of the whole run", keeps_measurement=True)
    save_every: int | None = key(None, "positive", "Steps between saves", keeps_measurement=True)
    saves_per_epoch: float | None = key(None, "number", "Saves in each epoch", keeps_measurement=True)
    saves_optimizer: bool = key(
        True, "boolean", "A checkpoint holds the optimizer's state", cheapest={"disk": False}, keeps_measurement=True
    )
    compile: bool = key(False, "boolean", "`torch.compile` is on", cheapest={"gpu": Either(False, True)}, opt_in=True)
    output_dir: str | None = key(None, "path", "Where checkpoints are written", keeps_measurement=True)
    keep_checkpoints: int | None = key(None, "positive", "How many checkpoints are kept", keeps_measurement=True)
    autocast: bool = key(
        None,
        "boolean",
        "Autocast is on; true for `*-mixed`",
        follows="train.precision",
        cheapest=everywhere(Either(False, True)),
        shapes_step=True,
    )
    precision: str = key(
        "fp32",
        PRECISIONS,
        "`*-mixed` keeps an fp32 copy of the trained weights",
        cheapest=everywhere("bf16-true"),
        tells_default=True,
        shapes_step=True,
    )
    strategy: str = key(
        "ddp",
        ("ddp", "fsdp", "zero1", "zero2", "zero3"),
        "How ranks share the model",
        cheapest={"host": Either("ddp", "zero3"), "gpu": Either("fsdp", "zero3"), "disk": "fsdp"},
        tells_default=True,
    )
    offload: str = key(
        "none", ("none", "optimizer", "all"), "What is moved to host RAM", cheapest={"host": "none", "gpu": "all"}
    )
    activation_checkpointing: bool | str = key(
        False, (True, False, "selective"), "Activations are recomputed", cheapest=everywhere(True), shapes_step=True
    )
    attention: str = key(
        "sdpa", ("eager", "sdpa", "flash"), "The attention kernel", cheapest=everywhere("flash"), shapes_step=True
    )
    loss: str = key(
        "plain",
        ("plain", "chunked", "fused"),
        "`chunked` holds all logits and takes their softmax in parts; `fused` never holds them all",
        cheapest=everywhere("fused"),
        shapes_step=True,
    )
    objective: str = key(
        "supervised",
        OBJECTIVES,
        "What is optimized; `orpo` is any pairs without a reference model",
        cheapest=everywhere("reward"),
        opt_in=True,
    )
    ema: bool = key(
        False,
        "boolean",
        "An exponential moving average of the weights is kept",
        cheapest=everywhere(False),
        opt_in=True,
    )
    framework: str | None = key(None, "text", "The library whose trainer takes these settings, such as `trl`")
    grad_scaler: bool = key(False, "boolean", "torch's `GradScaler` unscales the gradients", opt_in=True)
    tf32: bool = key(False, "boolean", "The framework is told to use TF32", opt_in=True)
    activation_offload: bool = key(
        False, "boolean", "Saved activations wait in host RAM", cheapest={"host": False, "gpu": True}, opt_in=True
    )
    tensor_parallel: int = key(
        1, "positive", "Ranks that split each layer", cheapest={"host": MOST, "gpu": MOST}, opt_in=True
    )
    pipeline_parallel: int = key(
        1, "positive", "Stages that split the layers", cheapest={"host": MOST, "gpu": MOST}, opt_in=True
    )
    context_parallel: int = key(1, "positive", "Ranks that split each sequence", cheapest={"gpu": MOST}, opt_in=True)
    expert_parallel: int = key(
        1, "positive", "Ranks that split the experts", cheapest={"host": MOST, "gpu": MOST}, opt_in=True
    )
    sequence_parallel: bool | None = key(
        None, "boolean", "Tensor parallelism also splits the norms' activations", cheapest={"gpu": True}, opt_in=True
    )
    fsdp_version: int | None = key(None, (1, 2), "FSDP1 holds more under LoRA", cheapest={"gpu": 2}, opt_in=True)
    shard_group: int | str | None = key(
        None,
        "ranks_or_node",
        "Hybrid sharding: ranks that share one copy, or `node`",
        cheapest=everywhere(None),
        opt_in=True,
    )
    reshard: bool = key(
        True, "boolean", "FSDP frees whole weights after the forward pass", cheapest={"gpu": True}, opt_in=True
    )
    save: str | None = key(
        None,
        ("gathered", "sharded"),
        "Whether one rank collects a sharded model to save it",
        cheapest={"host": "sharded"},
    )


@record
class Optimizer:
    """What keeps state for each trained weight."""

    name: str = key("adamw", OPTIMIZERS, "The optimizer", cheapest=everywhere("sgd"), tells_default=True)
    impl: str = key(
        None,
        ("foreach", "fused", "loop", "in-backward"),
        "Its implementation; follows the device",
        cheapest=everywhere("fused"),
    )
    momentum: float = key(0.0, "fraction", "SGD's momentum", cheapest=everywhere(0.0))
    amsgrad: bool = key(False, "boolean", "Adam's `amsgrad`", cheapest=everywhere(False))
    low_rank: int | None = key(None, "positive", "GaLore's rank", cheapest=everywhere(1), opt_in=True)


@record
class Dataset:
    """The samples, and where they are cached."""

    path: str | None = key(
        None, "path", "A file, folder or glob, sized by sampling", cheapest=everywhere(None), describes=True
    )
    samples: int | None = key(None, "count", "How many samples there are", cheapest=everywhere(None), describes=True)
    sample_bytes: int | None = key(
        None, "size", "One cached sample's size in RAM", cheapest=everywhere(None), describes=True
    )
    sample_shape: tuple[int, ...] | None = key(None, "shape", "One cached sample's shape", cheapest=everywhere((1,)))
    dtype: str | None = key(
        None, "dtype", "What a cached sample is held as; follows the file", cheapest=everywhere("uint8"), opt_in=True
    )
    cache: str = key(
        "none",
        ("none", "ram", "shared", "gpu"),
        "`ram` is a copy per rank, `shared` one per node",
        cheapest=everywhere("none"),
    )


@record
class Loader:
    """Each rank's DataLoader."""

    num_workers: int = key(0, "natural", "DataLoader workers per rank", cheapest=everywhere(0), scales=True)
    prefetch_factor: int = key(2, "positive", "Batches that each worker queues", cheapest=everywhere(1), scales=True)
    pin_memory: bool = key(False, "boolean", "Batches are copied to pinned memory", cheapest=everywhere(False))
    persistent_workers: bool = key(False, "boolean", "Workers outlive an epoch", cheapest=everywhere(False))
    start_method: str = key(
        None, START_METHODS, "How workers start; follows the Python version", cheapest={"host": "fork", "shm": "fork"}
    )
    sample_shape: tuple[int, ...] | None = key(
        None, "shape", "A sample as it is batched; follows the dataset", cheapest=everywhere((1,))
    )
    dtype: str | None = key(None, "dtype", "A batched sample's type; follows the dataset", cheapest=everywhere("uint8"))


@record
class Requires:
    """What must be installed."""

    extensions: tuple[str, ...] = key((), "names", "Import names of CUDA extensions, such as `tinycudann`")
    libraries: tuple[str, ...] = key((), "names", "Driver libraries, such as `libnvoptix.so.1`")
    operators: tuple[str, ...] | None = key(
        None, "names", "What DeepSpeed compiles at launch, such as `fused_adam`; follows `train.offload`"
    )
    packages: tuple[str, ...] = key(
        (), "names", "Import names of packages that the settings imply, such as `deepspeed`", adds_up=True
    )


@record
class Resources:
    """What the job asks its scheduler for."""

    memory: int | None = key(None, "size", "RAM asked of the scheduler, per node")
    shm: int | None = key(None, "size", "The size of /dev/shm asked for")
    gpus: int | None = key(None, "natural", "GPUs asked for, per node")
    gpu: str | None = key(None, "text", "The card asked for, such as `a100`")
    gpu_ids: tuple[str, ...] = key((), "names", "The numbers or UUIDs of the GPUs that a container gets")
    cpus: float | None = key(None, "number", "CPUs asked for, per node")
    time: int | None = key(None, "duration", "The time limit, in seconds or as `12h`")


SECTIONS: dict[str, Any] = {
    "launch": Launch,
    "model": Model,
    "models": Models,
    "generation": Generation,
    "train": Train,
    "optimizer": Optimizer,
    "dataset": Dataset,
    "loader": Loader,
    "requires": Requires,
    "resources": Resources,
}

KEYS: dict[str, Key] = {
    f"{section}.{member.name}": member.metadata["key"]
    for section, holder in SECTIONS.items()
    for member in fields(holder)
} | {"ignore": Key(default=(), kind="names", meaning="Checks to skip", adds_up=True)}
