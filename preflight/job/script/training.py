"""What a script's own training loop says: its optimizer, its precision, and how ranks share the model."""

import re

from preflight.job.dialects.toolkit.optimizers import optimizer_named
from preflight.job.script.builder import ScriptBuilder, dtype_of, is_on
from preflight.job.script.evaluation.trace import LibraryCall, ScriptTrace
from preflight.job.script.evaluation.values import CERTAIN, LIKELY, POSSIBLE, UNKNOWN, Value

_OPTIMIZER_CLASS = r".*\b(optim|optimizers?|optimization|ops\.adam)\.(\w+\.)?[A-Z]\w+|transformers\.(AdamW|Adafactor)"
_HALVES = {"float16": "fp16", "bfloat16": "bf16"}
_STRATEGIES = {
    "FullyShardedDataParallel": "fsdp",
    "fully_shard": "fsdp",
    "ZeroRedundancyOptimizer": "zero1",
    "DistributedDataParallel": "ddp",
}
_CHECKPOINTING = ("gradient_checkpointing_enable", "enable_gradient_checkpointing", "apply_activation_checkpointing")


def optimizers_of(trace: ScriptTrace) -> list[tuple[LibraryCall, Value]]:
    """Return the calls that build an optimizer, each with the name of its class, the most certain first."""
    found = []
    for call in sorted(trace.calls, key=lambda call: -call.certainty):
        if call.certainty < POSSIBLE or "()" in call.name or re.search("lr_scheduler|swa_utils|Redundancy", call.name):
            continue
        if call.library == "timm" and call.last_name == "create_optimizer_v2":
            found.append((call, call.argument("opt", 1) or Value("sgd")))
        elif re.fullmatch(_OPTIMIZER_CLASS, call.name):
            found.append((call, Value(call.last_name, flag=call.receiver.flag)))
    return found


def read_training(builder: ScriptBuilder) -> None:
    """Read the step."""
    _read_optimizer(builder)
    _read_precision(builder)
    _read_switches(builder)
    read_tokens(builder)


def _read_optimizer(builder: ScriptBuilder) -> None:
    optimizers = optimizers_of(builder.trace)
    if not optimizers or not isinstance(optimizers[0][1].held, str):
        return
    call, written = optimizers[0]
    name, is_exact = optimizer_named(written.held)
    is_sure = is_exact and len({str(other.held) for _, other in optimizers}) == 1
    if builder.take_value("optimizer.name", call, written._replace(held=name), call.last_name, is_sure):
        builder.take("optimizer.momentum", call, "momentum", is_sure=is_sure)
        builder.take("optimizer.amsgrad", call, "amsgrad", is_sure=is_sure)
        if is_on(call, "fused"):
            builder.show("optimizer.impl", "fused", call, is_sure=False)


def _read_precision(builder: ScriptBuilder) -> None:
    """A script may cast its weights where we do not see it, so the precision is always a guess."""
    trace = builder.trace
    for scaler in trace.named("GradScaler", least=LIKELY)[:1]:
        enabled = scaler.argument("enabled") or Value(True)
        if enabled.held is True:
            builder.show("train.grad_scaler", True, scaler, enabled.certainty == CERTAIN)
    weights, asked = _HALVES.get(builder.value("model.dtype")), _autocast(trace)
    if weights:
        builder.put("train.precision", f"{weights}-true", builder.settings["model.dtype"].source, "guessed")
    elif asked:
        call, half = asked
        builder.take_value("train.precision", call, half._replace(held=f"{half.held}-mixed"), "autocast", is_sure=False)
    if asked:
        builder.show("train.autocast", True, asked[0], is_sure=False)


def _autocast(trace: ScriptTrace) -> tuple[LibraryCall, Value] | None:
    """Return the call that turns autocast on for the step, and `fp16` or `bf16`."""
    if accelerators := trace.named("Accelerator"):  # any other autocast in such a script is for evaluation
        asked = accelerators[0].argument("mixed_precision") or UNKNOWN
        return (accelerators[0], asked) if asked.held in ("fp16", "bf16") else None
    for call in trace.named("autocast", least=LIKELY):
        is_old = call.name.startswith("torch.cuda.")
        if call.library == "torch" and is_on(call, "enabled", 0 if is_old else 2, default=True):
            dtype = call.argument("dtype", 1)
            name = "float16" if dtype is None or dtype.held is None else dtype_of(dtype) or "bfloat16"
            flag = (dtype or UNKNOWN).flag or (call.argument("enabled") or UNKNOWN).flag
            return (call, Value(_HALVES[name], flag=flag)) if name in _HALVES else None
    return None


def _read_switches(builder: ScriptBuilder) -> None:
    trace = builder.trace
    wrappers = [call for name in _STRATEGIES for call in trace.named(name, least=LIKELY) if call.library == "torch"]
    if wrappers:
        is_alone = len({_STRATEGIES[call.last_name] for call in trace.named(*_STRATEGIES)}) == 1
        is_plain = not wrappers[0].keywords.keys() & {"sharding_strategy", "cpu_offload", "offload_policy", "mesh"}
        builder.show("train.strategy", _STRATEGIES[wrappers[0].last_name], wrappers[0], is_alone and is_plain)
    for call in trace.named(*_CHECKPOINTING, least=LIKELY)[:1]:
        builder.show("train.activation_checkpointing", True, call)
    for call in trace.named("compile", least=LIKELY):
        if call.name == "torch.compile" and not is_on(call, "disable"):
            builder.show("train.compile", True, call, call.must_work and call.argument("backend") is None)
    for call in trace.named("Accelerator")[:1]:
        builder.take("train.grad_accum", call, "gradient_accumulation_steps")


def read_tokens(builder: ScriptBuilder) -> None:
    """Read the length of a sample. A call that truncates or pads to `max_length` is a tokenizer's."""
    for call in builder.trace.calls:
        is_tokenizer = "max_length" in call.keywords and call.keywords.keys() & {"truncation", "padding"}
        if (
            is_tokenizer
            and call.certainty >= POSSIBLE
            and builder.take("train.seq_len", call, "max_length", is_sure=False)
        ):
            builder.show("train.padded", call.constant("padding") == "max_length", call, is_sure=False)
            return
