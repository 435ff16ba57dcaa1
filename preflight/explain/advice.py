"""Fitting a cause's cures to where the job died. Pure."""

import re

from preflight.explain import activity
from preflight.explain.clues import Clue
from preflight.explain.signatures.memory import SMALLER_BATCH
from preflight.records.explanation import Cause
from preflight.records.result import Fix
from preflight.records.units import GiB, size_text

OTHERS_SHARE = 0.2  # of a card; the CUDA context and NCCL take less

_SIZE = r"(\d{1,9}(?:\.\d{1,9})?) ([KMG])iB"
_LESS_RAM_WHILE = {
    activity.LOADING_WEIGHTS: Fix(
        "map the checkpoint, so that no rank holds a second copy of the weights",
        paste='torch.load(path, map_location="cpu", mmap=True)',
    ),
    activity.LOADING_DATA: Fix(
        "load samples when they are asked for, or from a mapped file: each rank caches its own copy"
    ),
    activity.SAVING: Fix("save sharded checkpoints, so that no rank gathers the whole model"),
}
_SMALLER_MODEL = Fix("load the weights in bf16 or in 4 bits, or shard them over the GPUs as they load: FSDP or ZeRO-3")
# In none of these does the training batch take any memory.
_LESS_GPU_WHILE = {
    activity.STEPPING: (
        Fix("shard the optimizer's state with ZeRO or FSDP, or offload it to RAM; a smaller batch does not shrink it"),
        Fix("keep less of it: an 8-bit optimizer, or LoRA; fused=True saves Adam's temporaries"),
    ),
    activity.LOADING_WEIGHTS: (
        Fix(
            "read the checkpoint into RAM, and delete it once it is loaded; otherwise it goes to the GPU that saved it",
            paste='torch.load(path, map_location="cpu")',
        ),
        _SMALLER_MODEL,
    ),
    activity.PLACING: (_SMALLER_MODEL, Fix("with FSDP, wrap the model on the CPU and pass device_id")),
    activity.SAVING: (
        Fix("save sharded checkpoints, or gather the full one in RAM on rank 0: offload_to_cpu and rank0_only"),
    ),
    activity.EVALUATING: (
        Fix("evaluate in smaller batches, and under torch.no_grad()"),
        Fix("move each batch's outputs to RAM; the Trainer does so with", paste="--eval_accumulation_steps 1"),
    ),
}
_LESS_GPU_IN_FRAME = {
    r"in \w*(cross_entropy|log_softmax|ForCausalLMLoss|convert_to_fp32)": Fix(
        "the logits did not fit: use a fused or chunked loss, such as Liger's"
    ),
    r"in (eager_attention_forward|_attn)\b": Fix(
        "the attention scores did not fit: use a fused kernel", paste='attn_implementation="sdpa"'
    ),
}
_OPTIX = Fix(
    "this job uses OptiX, which crashes without the driver's libnvoptix.so.1; a container needs",
    paste="docker run --gpus all -e NVIDIA_DRIVER_CAPABILITIES=all ...",
)
_DEFRAGMENT = Fix(
    "torch held more than this unused, in fragments; let it join them",
    paste="export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
)
_LONGER_TIMEOUT = Fix(
    "raise the timeout; transformers' Trainer takes --ddp_timeout 7200",
    paste="init_process_group(..., timeout=datetime.timedelta(hours=2))",
)
_LESS_WAIT_WHILE = {
    activity.LOADING_DATA: Fix("preprocess the data first, in a run of one process, so that the ranks find it cached"),
    activity.SAVING: Fix("save from every rank if the model is sharded, and to a faster disk"),
    activity.EVALUATING: Fix("evaluate on every rank, each on its part of the data"),
}


def with_fitting_cures(cause: Cause, lead: Clue, uses_optix: bool) -> Cause:
    """Put the cures that the circumstances call for before the usual ones, and drop those that cannot help."""
    if cause.id == "gpu-oom":
        return cause._replace(fixes=_for_gpu(cause, lead))
    if cause.id == "host-oom" and lead.doing in _LESS_RAM_WHILE:
        return cause._replace(fixes=(_LESS_RAM_WHILE[lead.doing], *cause.fixes))
    if cause.id == "segfault" and uses_optix:
        return cause._replace(fixes=(_OPTIX, *cause.fixes))
    is_timeout = re.search("(?i)timeout|timed out", lead.quote.text + lead.message)
    if is_timeout and cause.id in ("nccl", "rendezvous", "peer-lost"):
        return _for_timeout(cause, lead)
    return cause


def _for_gpu(cause: Cause, lead: Clue) -> tuple[Fix, ...]:
    fixes = _from_the_figures(lead.message)
    fixes += _LESS_GPU_WHILE.get(lead.doing or "", ())
    frames = "\n".join(lead.raised.innermost) if lead.raised else ""
    fixes += [fix for pattern, fix in _LESS_GPU_IN_FRAME.items() if re.search(pattern, frames)]
    # Only a traceback proves where it died: the job may have moved on since its last words.
    if lead.raised and lead.raised.doing in _LESS_GPU_WHILE:
        return (*fixes, *(fix for fix in cause.fixes if fix != SMALLER_BATCH))
    return (*fixes, *cause.fixes)


def _from_the_figures(message: str) -> list[Fix]:
    """Read torch's own account of the card."""
    asked = _size(f"Tried to allocate {_SIZE}", message)
    unused = _size(f"{_SIZE} is reserved by PyTorch but unallocated", message)
    total, free = _size(f"total capaci?ty of {_SIZE}", message), _size(f"of which {_SIZE} is free", message)
    allocated = _size(f"{_SIZE} is allocated by PyTorch", message)
    fixes = []
    others = total - free - allocated - unused
    if allocated and asked < others and others > max(OTHERS_SHARE * total, 2 * GiB):
        text = f"{size_text(others)} of this GPU was held by other processes, or by ranks that chose the same one"
        fixes.append(Fix(f"{text}; see which", paste="nvidia-smi"))
    if asked and unused > max(asked, GiB):
        fixes.append(_DEFRAGMENT)
    return fixes


def _for_timeout(cause: Cause, lead: Clue) -> Cause:
    """One rank may have been at long work of its own. Its traceback, or a count that stops partway, shows that."""
    if lead.doing not in _LESS_WAIT_WHILE:
        return cause
    fixes = (_LESS_WAIT_WHILE[lead.doing], _LONGER_TIMEOUT)
    is_in_traceback = lead.raised and lead.raised.doing == lead.doing
    if not is_in_traceback and not (lead.last_output and activity.is_partway(lead.last_output.text)):
        return cause._replace(fixes=(*cause.fixes, _LONGER_TIMEOUT))
    summary = f"the ranks timed out waiting for one that was still {lead.doing}"
    certainty = "likely" if cause.certainty == "possible" else cause.certainty
    return cause._replace(summary=summary, certainty=certainty, fixes=(*fixes, *cause.fixes[:1]))


def _size(pattern: str, message: str) -> float:
    match = re.search(pattern, message)
    return float(match[1]) * 2 ** (10 * " KMG".index(match[2])) if match else 0
