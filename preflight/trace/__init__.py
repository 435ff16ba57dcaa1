"""`--trace`: running the model alone on the virtual GPU, with a small training script of our own."""

import json
import os
import re
from collections.abc import Callable
from typing import Any

from preflight.estimate.gpu.plan import HALF, Plan
from preflight.inputs.files import locate
from preflight.interpreter import local_python
from preflight.records.context import Context
from preflight.records.errors import InputError
from preflight.records.gpu import Gpu
from preflight.records.job import Job
from preflight.records.keys import KEYS
from preflight.records.request import Request
from preflight.records.settings import Note
from preflight.records.sizes import Sizes
from preflight.records.trace import Trace
from preflight.records.units import GiB
from preflight.runner import virtual_gpu
from preflight.runner.events import ErrorRaised
from preflight.runner.spec import Hardware, RunOptions, RunSpec

TIME_LIMIT_SECONDS = 300.0
ROOMY_BYTES = 4096 * GiB
SMALL_BATCH = 2  # batch norm refuses a single sample

_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "script.py")
_VARIABLES = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "0", "LOCAL_RANK": "0"}
_WITHOUT = "check without --trace, or run `preflight measure`"
_CORRECT = "correct that if it is the model's fault, or run `preflight measure`"


def trace_step(ctx: Context, request: Request, say: Callable[[str], None]) -> Sizes:
    """Return the context's sizes with the trace added, or with a note on why there is none."""
    job = ctx.job.on_gpu()
    if job.model.factory and not re.fullmatch(r"\w[\w.]*:\w[\w.]*", job.model.factory):
        raise InputError(f"model.factory is {job.model.factory!r}; write package.module:function")
    if obstacle := _obstacle(job):
        return _without_trace(ctx.sizes, *obstacle)
    say("tracing a training step")
    step = _step(job, ctx.sizes)
    answer = _run(ctx, local_python(ctx, request), step)
    if "error" in answer:
        return _without_trace(ctx.sizes, answer["error"], answer["cure"])
    return ctx.sizes._replace(trace=_trace(job, step["batch_sizes"], answer))


def _run(ctx: Context, python: str, step: dict[str, Any]) -> dict[str, Any]:
    """Return the script's answer, or an `error` and its `cure`."""
    from preflight.runner import supervisor  # it needs Linux

    env = {**os.environ, **ctx.job.launch.env, **_VARIABLES}
    hardware, options = Hardware("virtual", (_roomy_gpu(ctx),)), RunOptions(1, TIME_LIMIT_SECONDS)
    try:
        run = supervisor.run(RunSpec((python, _SCRIPT, json.dumps(step)), env, python, hardware, options))
    except InputError as error:
        return {"error": str(error), "cure": "check without --trace"}
    if printed := re.search(r"^preflight-trace: (.*)", run.ending.output, re.MULTILINE):
        return dict(json.loads(printed[1]))
    if run.faults:
        return {"error": run.faults[0], "cure": "check without --trace; this is not the model's fault"}
    if run.reason in ("memory", "disk"):
        return {"error": f"this machine ran short of {run.reason}", "cure": "check without --trace"}
    raised = run.stats.last(ErrorRaised)
    if raised is None:
        return {"error": run.ending.failure or "the model's code exited", "cure": _CORRECT}
    text = raised.text.strip().partition("\n")[0] + (f" ({raised.line})" if raised.line else "")
    if text.startswith("ModuleNotFoundError"):
        return {"error": text, "cure": "install it, or name the training environment with --python"}
    return {"error": text, "cure": _CORRECT}


def _roomy_gpu(ctx: Context) -> Gpu:
    """The job's kind of card, which picks the attention kernel, with memory for a model that the job would shard."""
    card = next(iter(ctx.machine.visible_gpus or ()), Gpu())
    return Gpu(name=card.name, capability=card.capability, memory=ROOMY_BYTES)


def _obstacle(job: Job) -> tuple[str, str] | None:
    """Why no trace could show this job's step, and the cure."""
    if not job.model.factory and not job.model.path:
        return "no model is named", "set model.factory, or model.path"
    if job.launch.device == "cpu":
        return "the job runs on the CPU", _WITHOUT
    if lacking := virtual_gpu.why_unavailable():
        return lacking, "check without --trace"
    if job.model.method == "qlora":
        return "quantized layers are not traced", _WITHOUT
    if not job.model.factory and job.train.loss != "plain":
        return f"the config's model has no {job.train.loss} loss", _WITHOUT
    if not job.model.factory and job.train.activation_checkpointing == "selective":
        return "the config's model has no selective checkpointing", _WITHOUT
    return None


def _without_trace(sizes: Sizes, why: str, cure: str) -> Sizes:
    return sizes._replace(notes=(*sizes.notes, Note(f"not traced, so the formula is used: {why}", cure)))


def _step(job: Job, sizes: Sizes) -> dict[str, Any]:
    model, batch_size = job.model, job.train.batch_size or SMALL_BATCH
    plan = Plan.of(job.with_values({"model.params": 1}), Sizes())  # its types do not depend on the count
    lora = {"targets": _lora_targets(job, sizes), "rank": model.lora_rank, "dropout": model.lora_dropout}
    return {
        "factory": model.factory,
        "path": model.path and (locate(model.path, job.folders) or model.path),
        "input_shape": model.input_shape or job.loader.sample_shape,
        "integer_input": job.loader.dtype in ("int32", "int64"),
        "seq_len": job.train.seq_len,
        "batch_sizes": [batch_size, SMALL_BATCH if batch_size > SMALL_BATCH else 2 * SMALL_BATCH],
        "half_weights": plan is not None and plan.base_bytes == HALF,
        "autocast": job.train.autocast,
        "checkpointing": bool(job.train.activation_checkpointing),
        "attention": "eager" if job.train.attention == "eager" else "sdpa",  # which picks flash where it can
        "lora": lora | {"dtype": model.lora_dtype or "float32"} if model.method == "lora" else None,
    }


def _lora_targets(job: Job, sizes: Sizes) -> list[str]:
    from preflight.estimate.parameters import adapted

    architecture = sizes.model and sizes.model.architecture
    known = [linear.name for linear in adapted(job, architecture)] if architecture else []
    return [*known, *(job.model.lora_targets or ())] or ["q_proj", "v_proj"]


def _trace(job: Job, batch_sizes: list[int], answer: dict[str, Any]) -> Trace:
    """A second batch size tells what grows with the batch from what does not."""
    batch_size, other_size = batch_sizes
    peak, other_peak = answer["activations"]
    batched = (peak - other_peak) * batch_size // (batch_size - other_size)
    shaping = [name for name, key in KEYS.items() if key.shapes_step]
    keys = (*shaping, *(["train.strategy"] if job.train.precision.endswith("-mixed") else []))
    settings = {key: job.value(key) for key in keys}
    unbatched = min(max(peak - batched, 0), peak)
    counts = answer["parameters"], answer["trainable_parameters"]
    return Trace(*counts, peak, batch_size, settings, unbatched, answer["gradient_share"])
