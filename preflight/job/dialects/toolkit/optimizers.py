"""The names that frameworks give to optimizers."""

import re

from preflight.inputs import scalars
from preflight.job.dialects.toolkit import words
from preflight.job.dialects.toolkit.reader import ConfigReader
from preflight.records.settings import Origin, Unmodelled

# By a pattern for the bare class name; the first match wins.
_OPTIMIZERS = {
    r"pagedadamw?8bit": "paged_adamw_8bit",
    r"pagedadamw?(32bit)?": "paged_adamw",
    r"(ao)?adamw?(bnb|torch)?(8bit|fp8)": "adamw_8bit",
    r"(fused|deepspeedcpu|cpu|stable|decoupled)?adamw(torch|hf|apex|32bit)?(npu|xla)?(fused)?": "adamw",
    r"(fused|deepspeedcpu|cpu)?adam": "adam",
    r"(fused|decoupled)?sgdw?|momentum|nesterov": "sgd",
    r"adafactor": "adafactor",
    r"(fused|paged|decoupled)?lionw?(32bit)?": "lion",
    r"(dist)?muon(clip)?": "muon",
}
# Optimizers that we have no formula for, by the one whose state is nearest in size.
_LIKE = {
    r".*[48]bit.*": "adamw_8bit",
    r"rmsprop.*|adagrad|(fused)?lars|musgd|adammini|(nv)?novograd": "lion",
    r"[nr]adam.*|adamax|adadelta|adabelief|adamp|(fused)?lamb|adopt.*|schedulefree.*|onebit.*": "adamw",
}
UNKNOWN_OPTIMIZER_FACTOR = 2.0  # four fp32 states (Prodigy, Adan) instead of Adam's two


def read_optimizer(reader: ConfigReader, name: str, default: str | None = None, origin: Origin = "stated") -> None:
    """Read a key that names an optimizer or its class. One without a formula is counted as the nearest."""
    written = reader.text(name)
    word = words.bare(written)
    if not written:
        if default:
            reader.assume("optimizer.name", default)
    elif known := _matching(_OPTIMIZERS, word):
        reader.state("optimizer.name", known, name, origin)
        if "fused" in word:
            reader.state("optimizer.impl", "fused", name, origin)
    else:
        like = _matching(_LIKE, word)
        reader.state("optimizer.name", like or "adamw", name, "guessed")
        what = f"the optimizer {scalars.shown(written)}, counted as {like or 'adamw'}"
        reader.unmodelled.append(Unmodelled(what, 1.0, 1.0 if like else UNKNOWN_OPTIMIZER_FACTOR, ("optimizer",)))


def optimizer_named(written: str) -> tuple[str | None, bool]:
    """Return our name for an optimizer's class, and whether it is that one or only the nearest in size."""
    exact = _matching(_OPTIMIZERS, words.bare(written))
    return exact or _matching(_LIKE, words.bare(written)), exact is not None


def _matching(table: dict[str, str], word: str) -> str | None:
    return next((ours for pattern, ours in table.items() if re.fullmatch(pattern, word[:100])), None)
