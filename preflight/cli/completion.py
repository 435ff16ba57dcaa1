"""Answering a shell's request to complete a word. Nothing of this is imported otherwise."""

import argparse
import os
from typing import Any

from preflight.records.cards import CARDS
from preflight.records.keys import KEYS


def typed_command() -> list[str]:
    """Return the command's name, if one has been typed in full."""
    line = os.environ.get("COMP_LINE", "")[: int(os.environ.get("COMP_POINT", 0))]
    words = line.split()
    return words[1:2] if len(words) > 2 or line.endswith(" ") else []


def complete(parser: argparse.ArgumentParser, commands: list[str]) -> None:
    """Write the completions for the shell, and exit."""
    import argcomplete

    def offer(action: Any, words: list[str]) -> None:
        action.completer = argcomplete.ChoicesCompleter(dict.fromkeys(words, ""))

    # The shell's line still holds the command's name, which has to be taken before any other operand.
    name = parser.add_argument("name", nargs="?")
    parser._actions.insert(0, parser._actions.pop())
    offer(name, commands)
    for action in parser._actions:
        if "--gpu" in action.option_strings:
            offer(action, [card.name for card in CARDS])
        elif "--set" in action.option_strings:
            offer(action, [f"{key}=" for key in KEYS])
    argcomplete.autocomplete(parser, always_complete_options=False)
