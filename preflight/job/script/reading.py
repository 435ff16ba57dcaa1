"""A script that was parsed and followed, and how what it shows goes together with its flags and configs."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from preflight.inputs.deadline import within
from preflight.inputs.files import READ_SECONDS
from preflight.job.builder import in_doubt
from preflight.job.merge import merge
from preflight.job.script import devices, loaders, models, placement, processes, training
from preflight.job.script.builder import ScriptBuilder, spelling_of
from preflight.job.script.evaluation.statements import trace_script
from preflight.job.script.evaluation.trace import LibraryCall, ScriptTrace
from preflight.job.script.evaluation.values import CERTAIN
from preflight.job.script.imports import read_imports
from preflight.job.script.library_uses import read_library_uses
from preflight.job.script.source import parse
from preflight.job.script.start import ScriptStart
from preflight.job.script.trainers import find_trainer
from preflight.records.job import Job, Spelling
from preflight.records.script import ScriptFacts
from preflight.records.settings import Setting
from preflight.records.spec import JobSpec

_AS_LOADED = {"model.method": "full", "train.activation_checkpointing": False}
_STARTS_RANKS = (
    r"(?i)distributed|spawn|process\b|start_processes|launch|lightning|Trainer|submitit"  # in the name of a call
)
_ONLY_SHOWN = ("launch.", "model.whole_on_gpu")  # no framework's dialect knows these better
_FLAG = r"(?m)^(--[\w.-]+)(?:[ =](.*))?$"  # a line of a fix


class ParsedScript:
    """What one script does when it is started in one way. Raises SyntaxError, ValueError or Stalled."""

    def __init__(self, place: str, text: str, start: ScriptStart) -> None:
        tree = parse(text)
        self.trace = trace = trace_script(tree, place, start)
        imports = within(READ_SECONDS, lambda: read_imports(tree, text, place, trace.unseen_line))
        self.trainer = find_trainer(trace, text)
        self._skips_adapters = "LoraConfig(" in text and _is_trained_without("LoraConfig", trace)
        self._builder = builder = ScriptBuilder("the script", start.scope, trace=trace)
        devices.read_devices(builder, text)
        devices.read_variables(builder)
        self._read_training()
        builder.library_uses += read_library_uses(trace)
        line = trace.command_line
        unguarded = processes.unguarded_start(trace)
        self.facts = ScriptFacts(
            tuple(site.name for site in imports),
            import_sites=imports,
            cuda_before_fork=processes.read_processes(builder, text, start.has_launcher),
            unguarded_start=str(unguarded.place) if unguarded else None,
            plain_load=models.read_checkpoint(builder, text),
            shared_gpu=devices.shared_gpu(trace),
            joins_by_variables=devices.joins_by_variables(trace),
            flags=tuple(line.long_names),
            has_only_these_flags=line.is_complete,
            takes_prefixes=line.takes_prefixes,
            refusal=line.refusal,
            rank_flag=start.rank_flag,
            unseen=_unseen_before_points(trace, unguarded),
            argument_classes=self.trainer.argument_classes,
        )

    def _read_training(self) -> None:
        """The settings of a Hugging Face trainer are for its dialect, which knows how they bear on each other."""
        builder = self._builder
        has_trainer = self.trainer.name.startswith(("transformers.", "trl."))
        placement.read_placement(builder, has_trainer)
        if has_trainer:
            training.read_tokens(builder)
            models.read_device_map(builder)
            return
        loaders.read_loaders(builder)
        models.read_model(builder, is_trained=bool(training.optimizers_of(self.trace)))
        training.read_training(builder)

    @property
    def defaults(self) -> dict[str, Any]:
        """The values that lie under its configs and flags."""
        keywords = {name: keyword.default for name, keyword in self.trainer.keywords.items()}
        defaults = self.trace.command_line.defaults
        if self._skips_adapters:  # so the default of their rank is no sign of them
            defaults = {name: value for name, value in defaults.items() if not re.fullmatch("lora.r(ank)?", name)}
        return defaults | keywords

    def spec(self) -> JobSpec:
        """Return what its calls show."""
        return self._builder.spec(script=self.facts)

    def with_arguments(self, read: JobSpec) -> JobSpec:
        """Add what its calls show to what was read from its configs, flags and defaults."""
        read, own = self._with_keywords(read), self.spec()
        spellings = {key: self._accepted(key, spelling) for key, spelling in read.spellings.items()}
        shown = {key: one for key, one in own.settings.items() if _is_better(one, read.settings.get(key))}
        if "train.framework" in read.settings:  # its dialect knows better than a guess from a call
            shown = {key: one for key, one in shown.items() if one.origin == "stated" or key.startswith(_ONLY_SHOWN)}
        kept = {key: one for key, one in read.settings.items() if key not in shown or key == "launch.env"}
        if self._is_unused_count(kept.get("launch.nproc")):
            del kept["launch.nproc"]
        spellings |= {key: spelling for key, spelling in own.spellings.items() if key in shown}
        if "train.batch_size" in shown and "train.global_batch_size" in kept:
            del shown["train.batch_size"]
        return replace(merge(replace(read, settings=kept), replace(own, settings=shown)), spellings=spellings)

    def _is_unused_count(self, ranks: Setting | None) -> bool:
        """Say whether ranks come from a default such as `devices="0,1,2,3"`, in a script that starts none."""
        is_default = ranks is not None and ranks.source.kind == "script"
        return is_default and not any(re.search(_STARTS_RANKS, call.name) for call in self.trace.calls)

    def _with_keywords(self, read: JobSpec) -> JobSpec:
        """Give each value that came from a keyword its own line, certainty and spelling."""
        settings, spellings = dict(read.settings), dict(read.spellings)
        for key, setting in read.settings.items():
            keyword = self.trainer.keywords.get(setting.source.name) if setting.source.kind == "script" else None
            if keyword is None:
                continue
            call, name, value = keyword
            origin = setting.origin if min(call.certainty, value.certainty) == CERTAIN else "guessed"
            settings[key] = Setting(setting.value, origin, self._builder.source_of(call, value, name))
            if type(setting.value) is int and setting.value == value.held:
                spellings[key] = spelling_of(call, value, name)
        read = replace(read, settings=settings, spellings=spellings)
        if self.trainer.has_unseen_settings:
            return in_doubt(read)
        trainer = self.trainer.settings_call
        if not trainer or trainer.library != "transformers" or self.trace.has_local_modules:
            return read
        # The dialect allows for a script that adds adapters or checkpointing, and this one is seen not to.
        seen = {key: Setting(value, "framework", trainer.place) for key, value in _AS_LOADED.items()}
        return merge(JobSpec(seen), read)

    def _accepted(self, key: str, spelling: Spelling) -> Spelling:
        """Keep a fix from naming a flag that the script lacks. It is then a keyword of the trainer, or only words."""
        call, facts = self.trainer.settings_call, self.facts
        parsed = self.trace.command_line.dataclasses
        # transformers' own arguments say nothing of the model: flags for it exist only if the script adds them.
        lacks_model_flags = bool(parsed) and all(name.startswith("transformers.") for name in parsed)
        is_of_model = key.startswith("model.")

        def accepted(value: Any, job: Job) -> str | None:
            text = spelling(value, job)
            flags = dict(re.findall(_FLAG, text or ""))
            if call or (lacks_model_flags and is_of_model):
                is_accepted = all(flag in facts.flags for flag in flags)
            else:
                is_accepted = all(map(facts.accepts, flags))
            if is_accepted:
                return text
            return f"{_as_keywords(flags)}  # {call.last_name}(...) at {call.place}" if call and not is_of_model else ""

        return accepted


def _unseen_before_points(trace: ScriptTrace, unguarded: LibraryCall | None) -> dict[str, str]:
    """Return `ScriptFacts.unseen`. For a point that we did not come to, all of the script counts."""
    loads = [call for call in trace.calls if call.name == "torch.load"]
    groups = [call for call in trace.calls if call.last_name == "init_process_group"]
    unseen = {
        "parser": trace.command_line.after_unseen,
        "load": loads[-1].after_unseen if loads else trace.unseen,
        "workers": unguarded.after_unseen if unguarded else trace.unseen,
        "ranks": groups[-1].after_unseen if groups else trace.unseen,
    }
    return {point: place for point, place in unseen.items() if place}


def _is_trained_without(name: str, trace: ScriptTrace) -> bool:
    """Say whether the script was followed as far as its training, and made no such call on the way."""
    return bool(trace.named("train", "backward")) and not trace.named(name)


def _is_better(shown: Setting, read: Setting | None) -> bool:
    """Say whether what a call shows beats what was read by name. A config and a framework's flag always win."""
    if read is None or read.origin in ("default", "framework") or isinstance(shown.value, Mapping):
        return True
    if read.origin != "guessed":
        return False
    if shown.origin == "guessed" and shown.value == read.value:  # a fix can change the flag, and not the call
        return False
    if read.source.kind == "config":
        return shown.origin == "stated" and shown.value == read.value
    return read.source.kind == "script" or shown.source.kind == "command" or shown.origin == "stated"


def _as_keywords(flags: Mapping[str, str]) -> str:
    """Write `--bf16 true` as `bf16=True`."""
    words = {"": "True", "true": "True", "false": "False"}
    keywords = []
    for flag, word in flags.items():
        value = words.get(word) or (word if re.fullmatch(r"[\d.]+", word) else repr(word.strip("'")))
        keywords.append(f"{flag.lstrip('-').removeprefix('trainer.')}={value}")
    return ", ".join(keywords)
