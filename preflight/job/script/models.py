"""Which model a script builds or loads, and how."""

import re

from preflight.job.script.builder import ScriptBuilder, dtype_of, is_on
from preflight.job.script.evaluation.trace import LibraryCall, ScriptTrace
from preflight.job.script.evaluation.values import CERTAIN, LIKELY, UNKNOWN, External, Value

_NO_MODEL = r"Tokenizer|Processor|Config|Scheduler|FeatureExtractor|Peft|EMAModel|GenerationC"
_BESIDE = r"ref|teacher|reward|critic|vae|text_enc|ema|pipe"  # names of a model that is not the trained one
_OTHER_HEAD = r"For(Sequence|Token|Question|Multiple)|\.AutoModel\."
_WEIGHTS = r"model|net|ckpt|checkpoint|state|weights|resume|pretrain"
_DATA = r"data|train|val|test|feat|label|embed|cache|token"


def read_model(builder: ScriptBuilder, is_trained: bool) -> None:
    """Read the model. `is_trained`: the script is seen to train, and not only to run a model."""
    loads = pretrained_models(builder.trace)
    built = _architectures(builder.trace)
    is_sure = is_trained and len({str(name.held) for name in _names(loads, built)}) == 1
    if loads and not re.search(_BESIDE, loads[0].target.lower()):
        _read_pretrained(builder, loads[0], is_sure)
    elif built:
        call, name = built[0]
        builder.take_value("model.path", call, name, call.last_name, is_sure)
    elif is_trained and not loads and (config := _config_to_build_from(builder.trace)):
        builder.take_value("model.path", config, path_of(config), "from_pretrained", False)
    if "model.path" in builder.settings and (shape := builder.settings.get("loader.sample_shape")):
        builder.settings["model.input_shape"] = shape
    _read_adapters(builder)


def pretrained_models(trace: ScriptTrace) -> list[LibraryCall]:
    """Return the `from_pretrained` calls that load a model, the likeliest to be trained first."""
    loads = [call for call in trace.named("from_pretrained") if not re.search(_NO_MODEL, call.name)]
    loads = [call for call in loads if call.name != ".from_pretrained" and "tok" not in call.target]
    return sorted(loads, key=lambda call: re.search(_BESIDE, call.target.lower()) is not None)


def path_of(load: LibraryCall) -> Value:
    """Return the model that a `from_pretrained` call names."""
    path = load.keywords.get("model_name") or load.argument("pretrained_model_name_or_path", 0) or UNKNOWN
    # With another head or other dimensions, it is not quite the model that its files describe.
    is_altered = re.search(_OTHER_HEAD, load.name) or load.keywords.keys() & {"config", "num_hidden_layers"}
    return path.at_most(LIKELY) if is_altered else path


def adapters_of(trace: ScriptTrace) -> list[LibraryCall]:
    """Return the calls that set up LoRA: PEFT's config, or Unsloth's function with the same keywords."""
    calls = trace.named("LoraConfig", "get_peft_model", least=LIKELY)
    return [call for call in calls if call.last_name == "LoraConfig" or call.library == "unsloth"]


def _config_to_build_from(trace: ScriptTrace) -> LibraryCall | None:
    """Return the call that loads a transformers config, from which a script that loads no model builds its own."""
    configs = trace.named("from_pretrained", "from_json_file", least=LIKELY)
    return next((call for call in configs if re.match(r"transformers\.(?!Generation)\w+Config\.", call.name)), None)


def _names(loads: list[LibraryCall], built: list[tuple[LibraryCall, Value]]) -> list[Value]:
    return [*map(path_of, loads), *(name for _, name in built)]


def _architectures(trace: ScriptTrace) -> list[tuple[LibraryCall, Value]]:
    """Return the models of torchvision and timm that are built, each with its name."""
    found = []
    for call in sorted(trace.calls, key=lambda call: -call.certainty):
        if call.certainty < LIKELY or "()" in call.name or re.search(_BESIDE, call.target.lower()):
            continue
        if re.fullmatch(r"timm\.(models\.)?create_model|torchvision\.models\.get_model", call.name):
            found.append((call, call.argument("model_name", 0) or UNKNOWN))
        elif re.fullmatch(r"torchvision\.models\.(\w+\.)?[a-z]\w+", call.name) and not call.last_name.startswith(
            "get_"
        ):
            found.append((call, Value(call.last_name, flag=call.receiver.flag)))
    return found


def _read_pretrained(builder: ScriptBuilder, load: LibraryCall, is_sure: bool) -> None:
    is_placed = load.argument("device_map") is not None  # it may spread over several GPUs, or stay on the CPU
    is_part = "subfolder" in load.keywords and load.library != "diffusers"
    builder.take_value("model.path", load, path_of(load), "from_pretrained", is_sure and not is_placed and not is_part)
    read_device_map(builder)
    dtype = load.argument("dtype") or load.argument("torch_dtype")
    if dtype and (name := dtype_of(dtype)):
        builder.take_value("model.dtype", load, dtype._replace(held=name), "dtype")
    attention = load.argument("attn_implementation")
    kernels = {"eager": "eager", "sdpa": "sdpa", "flash_attention_2": "flash", "flex_attention": "flash"}
    if attention and isinstance(attention.held, str) and attention.held in kernels:
        builder.take_value("train.attention", load, attention._replace(held=kernels[attention.held]), "attention")
        if attention.held == "flash_attention_2":
            builder.show("requires.packages", ("flash_attn",), load, attention.certainty == CERTAIN and load.must_work)
    if quantized := quantization_of(load):
        call, bits = quantized
        is_certain = call.keywords[f"load_in_{bits}bit"].certainty == CERTAIN and load.certainty == CERTAIN
        builder.show("model.method", "qlora", call, is_certain)
        builder.show("model.quant_bits", bits, call, is_certain)


def read_device_map(builder: ScriptBuilder) -> None:
    """Read a `device_map` such as `auto`. One that names devices is no job key's value."""
    for load in pretrained_models(builder.trace)[:1]:
        if isinstance(load.constant("device_map"), str):
            builder.take("model.device_map", load, "device_map")


def quantization_of(load: LibraryCall) -> tuple[LibraryCall, int] | None:
    """Return the call that asks for quantized weights, and their bits."""
    config = (load.argument("quantization_config") or UNKNOWN).held
    call = config.call if isinstance(config, External) and config.call else load
    return next(((call, bits) for bits in (4, 8) if is_on(call, f"load_in_{bits}bit")), None)


def _read_adapters(builder: ScriptBuilder) -> None:
    for call in adapters_of(builder.trace)[:1]:
        if "model.method" not in builder.settings:
            builder.show("model.method", "lora", call)
        builder.take("model.lora_rank", call, "r")
        builder.take("model.lora_targets", call, "target_modules")
        builder.take("model.lora_dropout", call, "lora_dropout")


def read_checkpoint(builder: ScriptBuilder, text: str) -> str | None:
    """Read the weights that `torch.load` is given. Return its place if it leaves `weights_only` on."""
    for call in builder.trace.named("load", least=LIKELY):
        path = call.argument("f", 0)
        if call.name != "torch.load" or not path or not isinstance(path.held, str):
            continue
        names = f"{call.target} {path.held} {path.flag.name if path.flag else ''}".lower()
        is_weights = bool(re.search(_WEIGHTS, names) or builder.trace.named("load_state_dict"))
        if not builder.scope.find(path.held) or (not is_weights and re.search(_DATA, names)):
            continue
        builder.take("model.checkpoint", call, "f", 0, is_sure=is_weights)
        only_weights = call.argument("weights_only") or Value(True)
        is_plain = only_weights.held is True and only_weights.certainty == CERTAIN
        is_plain = is_plain and call.argument("pickle_module", 2) is None and "safe_globals" not in text
        return str(call.place) if is_plain and not call.is_caught else None
    return None
