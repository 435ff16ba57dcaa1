"""Whether a script insists on CUDA, which GPU each rank takes, and the variables that it sets."""

import re
import sys

from preflight.job.script.builder import ScriptBuilder
from preflight.job.script.evaluation.trace import LibraryCall, ScriptTrace
from preflight.job.script.evaluation.values import CERTAIN, LIKELY, UNKNOWN, UNLIKELY, Items, Value
from preflight.job.variables import variable_settings

NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"  # makes is_available() safe before a fork

# device_count(), manual_seed() and empty_cache() are not here: they leave CUDA as it is.
_NEEDS_CUDA = (
    r"torch\.cuda\.(init|current_device|set_device|get_device_\w+|synchronize|mem_get_info|(current|default)_stream"
    r"|Stream|\w+Tensor)|assert torch\.cuda\.is_available|.*\.cuda|import tinycudann"
)
_ASKS_CUDA = ("torch.cuda.is_available", "torch.cuda.is_bf16_supported")
_CHOOSE_NO_GPU = ("torch", "torchvision", "numpy", "tqdm", "PIL")  # unlike a training library


def _device_of(call: LibraryCall) -> Value | None:
    if call.last_name == "to":
        return call.argument("device", 0)
    is_factory = call.library == "torch" and call.last_name not in ("device", "GradScaler", "Generator")
    return call.keywords.get("device") if is_factory else None


def needs_cuda(call: LibraryCall, least: int = LIKELY) -> bool:
    """Say whether a call raises without a GPU, by arguments that are at least so certain."""
    if call.last_name == "init_process_group":
        backend = call.argument("backend", 0) or UNKNOWN
        return backend.held == "nccl" and backend.certainty >= least
    if device := _device_of(call):
        return isinstance(device.held, str) and device.held.startswith("cuda") and device.certainty >= least
    return re.fullmatch(_NEEDS_CUDA, call.name) is not None


def starts_cuda(call: LibraryCall, asks_nvml: bool) -> bool:
    """Say whether a call leaves the process unable to use CUDA after a fork."""
    if call.name in _ASKS_CUDA:
        return not asks_nvml
    return call.last_name != "init_process_group" and not call.name.startswith("assert") and needs_cuda(call)


def read_devices(builder: ScriptBuilder, text: str) -> None:
    """Read the device and the backend."""
    groups = builder.trace.named("init_process_group")
    backends = {call.constant("backend", 0) for call in groups}
    # A script that chooses by its device leaves the backend to follow that.
    if backends in ({"nccl"}, {"gloo"}) and not (backends == {"gloo"} and re.search("[\"']nccl[\"']", text)):
        builder.take("launch.backend", groups[0], "backend", 0, is_sure=not groups[0].is_caught)
    insisting = next((call for call in builder.trace.calls if call.must_work and needs_cuda(call, CERTAIN)), None)
    if insisting:
        builder.show("launch.device", "cuda", insisting)
    elif backends == {"gloo"} and not re.search(r"cuda|gpu|\.to\(|accelerat|trainer", text, re.IGNORECASE):
        builder.show("launch.device", "cpu", groups[0], is_sure=False)


def read_variables(builder: ScriptBuilder) -> None:
    """Read what the script writes to `os.environ`. A change that may not be made leaves the value unknown."""
    changes: dict[str, str | None] = {}
    has_started = False
    place = None
    for call in builder.trace.calls:
        has_started = has_started or call.name.startswith("torch.cuda.") or starts_cuda(call, asks_nvml=False)
        if call.name != "os.putenv" or len(call.positional) != 2 or not isinstance(call.positional[0].held, str):
            continue
        name, value = call.positional[0].held, call.positional[1]
        is_known = call.certainty == value.certainty == CERTAIN and isinstance(value.held, str | None)
        is_too_late = has_started and name == "CUDA_VISIBLE_DEVICES"  # CUDA may have read it already
        if call.certainty > UNLIKELY or name not in changes:
            changes[name] = value.held if is_known and not is_too_late else f"${name}"
            place = place or call.place
    if place:
        builder.settings |= variable_settings(changes, place)


def shared_gpu(trace: ScriptTrace) -> str | None:
    """Return the call by which every rank takes the same GPU, unless the script may also choose one by rank."""
    if not trace.named("init_process_group", least=LIKELY):
        return None
    choices = [(call, gpu) for call in trace.calls if (gpu := _gpu_chosen(call)) is not None]
    if any(gpu.certainty < CERTAIN or not gpu.is_constant for _, gpu in choices):
        return None
    numbered = [call for call, gpu in choices if gpu.held not in ("cuda", None)]
    is_all_seen = not trace.has_local_modules and trace.imported <= {*_CHOOSE_NO_GPU, *sys.stdlib_module_names}
    evidence = numbered or ([call for call, _ in choices] if is_all_seen else [])
    if len({str(gpu.held).removeprefix("cuda:") for call, gpu in choices if call in numbered}) > 1:
        return None
    return next((f"{call.place}: {call.last_name}()" for call in evidence if call.certainty == CERTAIN), None)


def _gpu_chosen(call: LibraryCall) -> Value | None:
    """Return the GPU that a call selects or moves something to. Its value is None for the current one."""
    if call.name == "os.putenv":
        is_for_gpus = call.positional[:1] == (Value("CUDA_VISIBLE_DEVICES"),)
        return UNKNOWN if is_for_gpus else None
    if call.last_name in ("set_device", "set_device_index", "cuda", "set_default_device"):
        return call.argument("device", 0) or Value(None)
    if call.last_name == "DistributedDataParallel" and (ids := call.argument("device_ids", 1)):
        is_one = isinstance(ids.held, Items) and len(ids.held.values) == 1
        return ids.held.values[0].at_most(ids.certainty) if is_one else UNKNOWN
    device = call.keywords.get("device_id") or _device_of(call)
    return None if device is None or device.held == "cpu" else device


def joins_by_variables(trace: ScriptTrace) -> bool:
    """Say whether the script takes its rank from RANK, and does not set that itself."""
    sets_rank = any(call.positional[:1] == (Value("RANK"),) for call in trace.calls if call.name == "os.putenv")
    groups = trace.named("init_process_group", least=LIKELY)
    return bool(groups) and not sets_rank and all(call.argument("rank", 4) is None for call in groups)
