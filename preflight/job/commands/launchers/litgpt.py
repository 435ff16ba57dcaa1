"""`litgpt COMMAND [MODEL] [--KEY VALUE ...]`, where the command picks the method."""

from collections.abc import Sequence

from preflight.job.commands.launchers.builder import Launch, OptionBuilder
from preflight.job.scope import Scope, is_unresolved


def read_lora(words: Sequence[str], scope: Scope) -> Launch:
    return _read("qlora" if any("bnb." in word for word in words) else "lora", words, scope)


def read_full(words: Sequence[str], scope: Scope) -> Launch:
    return _read("full", words, scope)


def _read(method: str, words: Sequence[str], scope: Scope) -> Launch:
    builder = OptionBuilder("litgpt", scope)
    builder.state("model.method", method, "the litgpt command", "framework")
    if words and not words[0].startswith("-") and not is_unresolved(words[0]):
        builder.state("model.path", words[0], "the litgpt command")
    return Launch(builder.spec(), ("litgpt", *words), uses_python=False)
