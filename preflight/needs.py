"""What a job needs from outside: the packages that it imports or that its settings imply, and models of the Hub."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from preflight.records.job import Need
from preflight.records.keys import KEYS
from preflight.records.script import POSIX_ONLY
from preflight.records.spec import JobSpec
from preflight.records.spelling import normalized

PROJECT_FOLDERS = ("", "src")  # where a project keeps its own packages

TRAINERS = ("transformers", "trl", "axolotl", "llamafactory", "swift")  # built on transformers' Trainer


class Implication(NamedTuple):
    """A value of a job key that a package provides."""

    package: str
    key: str
    values: Collection[str]
    frameworks: Collection[str]  # those that have no other way. Empty: only our own format means the package by it
    alternatives: Collection[str] = ()  # packages that do the work instead, where the job names one


# Modules of the standard library that some supported version of Python lacks.
NOT_IN_EVERY_PYTHON = ("asyncore", "cgi", "distutils", "imghdr", "imp", "pipes", "sndhdr", "telnetlib", "tomllib")

_HUB_ID = r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(?<!\.pt)(?<!\.pth)(?<!\.ckpt)(?<!\.bin)(?<!\.safetensors)(?<!\.json)"
_MODEL_KEYS = ["model.path", *(key for key in KEYS if key.startswith("models.") and KEYS[key].kind == "path")]
_USE_BITSANDBYTES = (*TRAINERS, "diffusers", "kohya", "litgpt", "openrlhf")
_QUANTIZERS = ("auto_gptq", "awq", "eetq", "gptqmodel", "hqq", "torchao")

# A config's `flash` may be flex_attention, and its `zero2` a mode of FSDP, so readers name those packages themselves.
IMPLICATIONS = (
    Implication("flash_attn", "train.attention", ("flash",), (), ("flash_attn_interface", "kernels")),
    Implication("deepspeed", "train.strategy", ("zero2", "zero3"), ()),
    Implication("bitsandbytes", "model.method", ("qlora",), _USE_BITSANDBYTES, _QUANTIZERS),
    Implication(
        "bitsandbytes",
        "optimizer.name",
        ("adamw_8bit", "paged_adamw", "paged_adamw_8bit"),
        _USE_BITSANDBYTES,
        ("torchao",),
    ),
    Implication("vllm", "generation.engine", ("vllm",), ("trl", "axolotl", "swift", "openrlhf"), ("sglang",)),
)

# Import names that are not their distribution's.
DISTRIBUTIONS: Mapping[str, str] = {
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "dotenv": "python-dotenv",
    "fla": "flash-linear-attention",
    "hydra": "hydra-core",
    "PIL": "pillow",
    "pkg_resources": "setuptools",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "swift": "ms-swift",
    "yaml": "pyyaml",
}


def needs_of(spec: JobSpec, value: Callable[[str], Any]) -> list[Need]:
    """List what a job uses. `value` gives its keys, as they were read or as they were settled."""
    needs = list(_implied(spec, value))
    for name in value("requires.packages") or ():
        needs.append(_listed(name.partition(".")[0], value("train.framework")))
    if spec.script:
        sites = {site.name: site for site in spec.script.import_sites}
        for name in spec.script.imports:
            if name in POSIX_ONLY:  # they may be built into the interpreter, and so have no file to look for
                continue
            site = sites.get(name)
            reason = f"{site.place if site else 'the script'} imports it"
            needs.append(Need(name, reason, is_sure=not site or site.path_is_known))
    return needs


def packages_used(needs: list[Need], framework: str | None) -> list[str]:
    """List the import names of a job's needs, with torch and with what its framework is built on."""
    names = ["torch", *(need.name for need in needs)]
    if framework in TRAINERS:
        names += [framework, "transformers", "accelerate"]
    return list(dict.fromkeys(names))


def hub_ids(value: Callable[[str], Any]) -> dict[str, str]:
    """Return each model that the job names as `owner/name`, by its key. That may yet be a folder."""
    return {key: value(key) for key in _MODEL_KEYS if value(key) and re.fullmatch(_HUB_ID, value(key), re.ASCII)}


def framework_keys(spec: JobSpec, framework: str | None) -> tuple[str, ...]:
    """Return what a finding about a Trainer rests on. Which Trainer it is may be a guess, if the script imports one."""
    if framework in TRAINERS and spec.script and {"transformers", "trl"} & {*spec.script.imports}:
        return ()
    return ("train.framework",)


def _implied(spec: JobSpec, value: Callable[[str], Any]) -> Iterator[Need]:
    framework, listed = value("train.framework"), set(value("requires.packages") or ())
    for rule in IMPLICATIONS:
        if value(rule.key) not in rule.values or listed.intersection(rule.alternatives):
            continue
        reason = f"{rule.key} is {value(rule.key)}"
        if framework in rule.frameworks:
            yield Need(rule.package, reason, (rule.key, *framework_keys(spec, framework)), is_implied=True)
        elif spec.is_in_our_format or (rule.frameworks and framework is None):
            yield Need(rule.package, reason, (rule.key,), is_sure=False, is_implied=True)


def _listed(name: str, framework: str | None) -> Need:
    falls_back = (name, framework) == ("flash_attn", "llamafactory")  # it warns, and uses another kernel
    return Need(name, "the job's settings ask for it", ("requires.packages",), not falls_back, is_implied=True)


def distribution_of(name: str) -> str:
    """Return the normalized name of the distribution that usually provides an import name."""
    return DISTRIBUTIONS.get(name) or normalized(name)
