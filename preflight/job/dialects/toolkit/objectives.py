"""What a job optimizes, and which parts of its model it trains."""

import os
import re
from collections.abc import Mapping

from preflight.job.dialects.toolkit.reader import ConfigReader
from preflight.job.invocation import Invocation

# Methods by the one whose memory is alike. The first match wins, so `online_dpo` generates.
_OBJECTIVES = {
    "grpo": "grpo gspo gdpo dapo gmpo rloo remax reinforce online_dpo nash_md xpo ebft",
    "ppo": "ppo",
    "distill": "gkd gold kd distill distillation minillm",
    "orpo": "orpo cpo simpo tpo",
    "dpo": "dpo ipo mpo rso",
    "kto": "kto bco",
    "reward": "rm reward",
}
GENERATING = ("grpo", "ppo")


def objective_in(name: str) -> str | None:
    """Return the objective that a subcommand, a recipe or a script such as `run_dpo.py` is named after."""
    words = "_" + re.sub(r"[^a-z0-9]+", "_", os.path.basename(name).lower()) + "_"
    for objective, methods in _OBJECTIVES.items():
        if any(f"_{method}_" in words for method in methods.split()):
            return objective
    return None


def read_objective(reader: ConfigReader, name: str, default: str | None = None) -> None:
    """Read a key that names the method, such as `stage: dpo`."""
    reader.read("train.objective", name, default=default, convert=lambda word: objective_in(str(word)) or "supervised")


def state_from_command(reader: ConfigReader, is_sure: bool) -> None:
    """Take the objective from the subcommand or the script's name. `is_sure`: the script is the framework's own."""
    name = name_of(reader.tree.call)
    if objective := objective_in(name):
        reader.put("train.objective", objective, reader.scope.source(name), "stated" if is_sure else "guessed")


def name_of(call: Invocation) -> str:
    """Return what tells most about the method: TRL's trainer, the subcommand, or else the script."""
    if call.trainer.startswith("trl.") and call.trainer != "trl.Trainer":
        return call.trainer.replace("Trainer", " trainer").replace("Online", "online ").replace("Nash", "nash ")
    return call.subcommand or os.path.basename(call.program)


def read_frozen(reader: ConfigReader, switches: Mapping[str, tuple[str, bool]], freezes: bool = True) -> None:
    """Read which parts are frozen, from each one's switch and its default. `freezes`: what a switch that is on does."""
    frozen = []
    for part, (name, default) in switches.items():
        written = reader.switch(name)
        if (default if written is None else written) == freezes:
            frozen.append(part)
    if not frozen:
        return
    if name_given := reader.tree.first(*(name for name, _ in switches.values())):
        reader.state("model.frozen", tuple(frozen), name_given)
    reader.assume("model.frozen", tuple(frozen))


def read_lengths(reader: ConfigReader, prompt: int, completion: str, default: int) -> None:
    """Set the sequence length to a prompt's tokens and those generated after it. A fix shortens the completion."""
    name = reader.tree.first(*completion.split()) or completion.split()[0]
    tokens = reader.count(name)
    reader.state("train.seq_len", prompt + (tokens or default), name, "stated" if tokens else "framework")
    reader.spell("train.seq_len", lambda length, _: {name: length - prompt} if length > prompt else None)
    reader.assume("train.padded", False)


def read_token_budget(reader: ConfigReader, switch: str, name: str, default: int) -> None:
    """Read a dynamic batch, which `switch` turns on: samples are packed into one row of so many tokens for each GPU."""
    ranks = reader.value("train.context_parallel") or 1
    reader.state("train.batch_size", 1, switch)
    reader.state("train.seq_len", (reader.count(name) or default) * ranks, name)
    reader.settings.pop("train.global_batch_size", None)
    reader.state("train.grad_accum", 2, switch, "guessed")
    reader.spell("train.seq_len", lambda length, _: {name: length // ranks})
    reader.cannot_change("train.batch_size", "train.grad_accum")
