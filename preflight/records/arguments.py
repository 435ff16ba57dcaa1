"""The arguments that the installed transformers, TRL and PEFT take, and those that a job gives them."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

LIBRARIES = ("transformers", "trl", "peft")
ANY_OTHER = "**"  # among the arguments of something that may take more than those that are listed

# Arguments that a release has renamed: the old name, and the new one.
RENAMED: Mapping[str, str] = {
    "evaluation_strategy": "eval_strategy",
    "gradient_checkpointing": "activation_checkpointing",
    "max_seq_length": "max_length",
    "no_cuda": "use_cpu",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "tokenizer": "processing_class",
    "torch_dtype": "dtype",
    "use_liger": "use_liger_kernel",
}


class LibraryUse(NamedTuple):
    """A name that a job imports from one of these libraries, or the arguments that it gives to one."""

    kind: Literal["name", "keyword", "flag", "key"]  # a key stands in a config
    owners: tuple[str, ...]  # `trl.SFTConfig`, the module `trl.scripts.sft` or the command `trl sft`
    words: tuple[str, ...] = ()  # without dashes; with none, the owners are read only for their defaults
    place: str = ""
    is_sure: bool = False  # the job gets there, and dies if the library refuses
    own_words: tuple[str, ...] = ()  # that the script's own dataclasses add to the same parser


# What a snapshot reads, as it may be asked about any job.
USUAL_USES = (
    LibraryUse("key", tuple(f"trl {name}" for name in ("sft", "dpo", "grpo"))),
    LibraryUse("key", tuple(f"trl.{name}{part}" for name in ("SFT", "DPO", "GRPO") for part in ("Config", "Trainer"))),
    LibraryUse("key", ("trl.ModelConfig", "trl.ScriptArguments", "peft.LoraConfig")),
    LibraryUse("key", tuple(f"transformers.{name}" for name in ("TrainingArguments", "Trainer"))),
)


class Arguments(NamedTuple):
    """What a class or a command takes."""

    defaults: Mapping[str, str]  # of each argument as it is written in the source; empty where it is no constant

    def takes(self, name: str) -> bool:
        """Say whether it may take an argument. False only where it surely refuses it."""
        return name in self.defaults or ANY_OTHER in self.defaults

    def other_name(self, name: str) -> str | None:
        """Return what this release calls an argument that it lacks, if that was renamed."""
        pairs = (*RENAMED.items(), *((new, old) for old, new in RENAMED.items()))
        return next((other for one, other in pairs if one == name and other in self.defaults), None)


def arguments_of(owners: Iterable[str], installed: Mapping[str, str] | None) -> Arguments | None:
    """Return what these classes take together, or None unless all of them are known."""
    texts = [(installed or {}).get(owner) for owner in owners]
    if not texts or None in texts:
        return None
    return _parsed(" ".join(map(str, texts)))


@lru_cache(maxsize=32)
def _parsed(text: str) -> Arguments:
    words = (word.partition("=") for word in text.split())
    return Arguments({name: default for name, _, default in words})
