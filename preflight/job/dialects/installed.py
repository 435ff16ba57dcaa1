"""Holding a Trainer's settings against the installed transformers and TRL: their defaults, and their names."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from preflight.job.dialects.toolkit import objectives
from preflight.job.dialects.toolkit.reader import Changes, ConfigReader
from preflight.job.dialects.toolkit.tree import Tree
from preflight.job.values import parse_value
from preflight.records.arguments import Arguments, LibraryUse, arguments_of
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.settings import Setting
from preflight.records.source import Source
from preflight.records.versions import release

COMPLETION_LENGTH = 512

# Job keys that take an argument's default as it is. Of several names, the first that has a default counts.
_ARGUMENTS = {
    "train.batch_size": "per_device_train_batch_size",
    "train.seq_len": "max_length max_seq_length",
    "model.lora_rank": "lora_r",
    "model.lora_dropout": "lora_dropout",
    "generation.group_size": "num_generations",
    "generation.memory_fraction": "vllm_gpu_memory_utilization",
}
# Switches that TRL turns on in code, or has not always had on: the argument, and the first release that does so.
_SWITCHES = {
    "train.autocast": ("bf16", (0, 19)),
    "train.activation_checkpointing": ("gradient_checkpointing", (0, 22)),
}
# No part of a Trainer's arguments. The reader of the script says whether it has such a flag, or its code must change.
_OF_THE_MODEL = r"use_peft|lora_|load_in_|bnb_|(torch_)?dtype|attn_|max_length"
_ENGINES = {"colocate": "vllm", "server": "server"}
_TRL_COMMANDS = ("dpo", "grpo", "kto", "reward")  # that have the name of their objective


def owners_of(tree: Tree) -> tuple[str, ...]:
    """Return what takes the settings: TRL's command, one of its scripts, or the classes that a script uses."""
    call = tree.call
    if call.program == "trl":
        return (f"trl {call.subcommand}",)
    if re.fullmatch(r"trl\.scripts\.\w+", call.program):
        return (call.program,)
    return call.script.argument_classes if call.script else ()


@dataclass
class TrainerReader(ConfigReader):
    """A reader whose fixes use the names that the installed release has, and never one that it lacks."""

    top: Tree = field(kw_only=True)  # the tree of the Trainer's own arguments; another file has other names

    def spell(self, key: str, changes: Callable[[Any, Job], Changes | str | None]) -> None:
        """Say how a fix is written, as far as the installed release takes it."""
        tree, owners = self.tree, owners_of(self.top)
        if tree is not self.top or not owners:
            super().spell(key, changes)
            return

        def accepted(value: Any, job: Job) -> Changes | str | None:
            found, arguments = changes(value, job), arguments_of(owners, job.installed_arguments)
            if found is None or isinstance(found, str) or arguments is None:
                return found
            return _in_installed_names(found, arguments, tree)

        super().spell(key, accepted)


def _in_installed_names(changes: Changes, arguments: Arguments, tree: Tree) -> Changes | str | None:
    renamed = {}
    for name, value in changes.items():
        argument = name.partition(".")[0]
        is_own = tree.entry(name) is not None or (tree.call.script and f"--{argument}" in tree.call.script.flags)
        if is_own or argument in arguments.defaults:
            renamed[name] = value
        elif other := arguments.other_name(argument):
            renamed[other] = value
        elif tree.call.script and re.match(_OF_THE_MODEL, name):
            renamed[name] = value
        else:
            return None
    return renamed


def follow_installed(reader: ConfigReader, is_trl: bool) -> None:
    """Record what the job gives to the libraries, and let their installed defaults replace those that were assumed."""
    owners = _record_uses(reader, is_trl)
    generates = reader.value("train.objective") in objectives.GENERATING
    assumed = {key: one for key, one in reader.settings.items() if _is_assumed(one, reader.tree)}
    length = reader.value("train.seq_len")

    def installed_defaults(job: Job, machine: Machine) -> dict[str, Setting]:
        arguments = None if machine.python.guessed else arguments_of(owners, job.installed_arguments)
        version = None if machine.python.guessed else machine.package_version("trl")
        values = _plain_defaults(arguments) if arguments else {}
        if generates and arguments:
            values = _for_generating(values, arguments, job, length)
        if is_trl:
            values |= _switches(arguments, version)
        source = Source("default", "the default of the installed release")
        found = {}
        for key, value in values.items():
            current = job.settings.get(key)
            if current is None or current != assumed.get(key):
                continue
            if value is None:
                found[key] = current._replace(origin="guessed")
            elif value != current.value:
                found[key] = Setting(value, current.origin, source)
        return found

    reader.rules.insert(0, installed_defaults)


def _is_assumed(setting: Setting, tree: Tree) -> bool:
    """Say whether a value stands for an argument that neither the user nor the script has given."""
    source = setting.source
    return source.kind == "default" or (
        source.name in ("beta", "max_completion_length") and not tree.first(source.name)
    )


def _record_uses(reader: ConfigReader, is_trl: bool) -> tuple[str, ...]:
    """Return what takes the settings. The flags of a script are recorded by its own reader."""
    tree = reader.tree
    owners = owners_of(tree)
    if owners and tree.call.script is None:
        flags = tuple(flag for flag in tree.call.flags if len(flag) > 2 and flag != "help")
        reader.library_uses.append(LibraryUse("flag", owners, flags, "the command", is_sure=True))
        # Some releases pass over an unknown key, which then has no effect.
        keys = dict.fromkeys(entry.parts[0] for entry in tree.entries.values() if entry.form == "file")
        reader.library_uses.append(LibraryUse("key", owners, tuple(keys), tree.file))
        return owners
    if not owners and is_trl:  # a config without its command
        objective = reader.value("train.objective")
        owners = (f"trl {objective if objective in _TRL_COMMANDS else 'sft'}",)
    if owners:
        reader.library_uses.append(LibraryUse("key", owners))
    return owners


def _plain_defaults(arguments: Arguments) -> dict[str, Any]:
    """Return each job key's default. None is one that the source does not give as a constant."""
    values: dict[str, Any] = {}
    for key, names in _ARGUMENTS.items():
        for name in filter(arguments.defaults.__contains__, names.split()):
            values.setdefault(key, None)
            with suppress(ValueError):
                values[key] = values[key] or parse_value(key, arguments.defaults[name])
    return values


def _for_generating(values: dict[str, Any], arguments: Arguments, job: Job, length: int | None) -> dict[str, Any]:
    """Add the defaults of a trainer that generates. `length` holds a prompt, and the completion that we assumed."""
    values, defaults = dict(values), arguments.defaults
    values.pop("train.seq_len", None)
    if length and defaults.get("max_completion_length", "").isdigit():
        values["train.seq_len"] = length - COMPLETION_LENGTH + int(defaults["max_completion_length"])
    if job.generation.engine != "transformers" and defaults.get("vllm_mode") in _ENGINES:
        values["generation.engine"] = _ENGINES[defaults["vllm_mode"]]
    if defaults.get("beta", "").strip("0.") and job.model.method == "full":  # a KL term needs the model as it was
        values["models.reference"] = "same"
    return values


def _switches(arguments: Arguments | None, version: str | None) -> Mapping[str, Any]:
    """Return whether TRL turns each switch on. None: that depends on a release that we do not know."""
    values: dict[str, Any] = {}
    for key, (name, since) in _SWITCHES.items():
        written = arguments.defaults.get(name) if arguments else None
        if written in ("True", "False"):
            values[key] = written == "True"
        else:
            values[key] = release(version) >= since if version else None
    if values["train.autocast"] is False:
        values["train.precision"] = "fp32"
    return values
