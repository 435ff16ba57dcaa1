"""Whether a script puts its whole model on each GPU before anything shards it."""

import re

from preflight.job.script.builder import ScriptBuilder, dtype_of
from preflight.job.script.evaluation.trace import LibraryCall
from preflight.job.script.evaluation.values import CERTAIN, LIKELY, UNKNOWN
from preflight.job.script.models import pretrained_models

_SHARDING = r"torch\..*\.(FullyShardedDataParallel|fully_shard)|deepspeed\.initialize"
_BUILDS_IN_PARTS = ("Init", "HfDeepSpeedConfig")  # under ZeRO-3
_MODEL_METHOD = r"transformers\.\w*(Model|ForCausalLM)\w*(\.from_(pretrained|config))?\(\)\..*"
_NOT_ONE_GPU = ("cpu", "meta", "auto", "balanced", "balanced_low_0", "sequential")


def read_placement(builder: ScriptBuilder, has_trainer: bool) -> None:
    """Read `model.whole_on_gpu`. It is certain only where we saw, or a trainer does, all the sharding."""
    calls = [call for call in builder.trace.calls if call.certainty >= LIKELY]
    sharding = next((call for call in calls if re.fullmatch(_SHARDING, call.name)), None)
    if (sharding is None and not has_trainer) or builder.trace.named(*_BUILDS_IN_PARTS):
        return
    loads = pretrained_models(builder.trace)
    for call in calls[: calls.index(sharding)] if sharding else calls:
        if call in loads[:1] and _is_one_gpu(call, "device_map"):
            _show(builder, call, "device_map", call.keywords["device_map"].certainty == CERTAIN)
            return
        if _moves_the_model(call):
            names_a_gpu = call.last_name == "cuda" or str(call.constant("device", 0)).startswith("cuda")
            _show(builder, call, f".{call.last_name}(...)", names_a_gpu and len(loads) == 1)
            return
    if sharding and sharding.library == "deepspeed":  # its engine moves a model that `zero.Init` did not build
        builder.show("model.whole_on_gpu", True, sharding, is_sure=False)
        builder.spellings["model.whole_on_gpu"] = lambda value, job: "with deepspeed.zero.Init():  # around the model"


def _show(builder: ScriptBuilder, call: LibraryCall, what: str, is_sure: bool) -> None:
    builder.show("model.whole_on_gpu", True, call, is_sure)
    builder.spellings["model.whole_on_gpu"] = lambda value, job: f"# remove {what} at {call.place}"


def _is_one_gpu(load: LibraryCall, keyword: str) -> bool:
    device = load.keywords.get(keyword, UNKNOWN)
    return not device.is_unknown and device.held is not None and device.held not in _NOT_ONE_GPU


def _moves_the_model(call: LibraryCall) -> bool:
    if not re.fullmatch(_MODEL_METHOD, call.name) and call.target not in ("model", "net"):
        return False
    device = call.argument("device", 0)
    if call.last_name == "to":
        return device is not None and not dtype_of(device) and device.held not in _NOT_ONE_GPU
    return call.last_name == "cuda"
