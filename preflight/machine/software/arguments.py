"""The arguments of the installed transformers, TRL and PEFT. Parsing them is slow, so the answers are cached."""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from preflight.inputs import user_cache
from preflight.inputs.deadline import Stalled, within
from preflight.inputs.files import file_stamp
from preflight.machine.software.environment import Environment
from preflight.records.arguments import LIBRARIES, LibraryUse

CACHE_SECONDS = 1.0  # a home folder may lie on a stalled mount
FORMAT = 1  # of the answers; a change to how the source is read takes a new one


def read_arguments(
    uses: Iterable[LibraryUse], environment: Environment, shadowed: Collection[str]
) -> tuple[dict[str, str], tuple[str, ...]]:
    """Return the arguments of what a job uses, and the names that it imports in vain.

    `shadowed` are the names that the job's own folders hold, such as a checkout of TRL.
    """
    questions = [question for question in _questions(uses) if _package(question) not in shadowed]
    questions = [question for question in questions if environment.package(_package(question))]
    if not questions:
        return {}, ()
    answers = _answers(questions, environment)
    arguments = {owner: answers[owner] for owner in questions if isinstance(answers[owner], str)}
    return arguments, tuple(name.removeprefix("?") for name in questions if answers[name] is True)


def _questions(uses: Iterable[LibraryUse]) -> list[str]:
    """`?trl.X` asks whether that name is missing, and `trl.X` what it takes."""
    questions = []
    for use in uses:
        questions += [f"?{owner}" if use.kind == "name" else owner for owner in use.owners]
        if use.kind == "keyword" and use.owners[0].endswith("Trainer"):  # a keyword may have moved there
            questions.append(use.owners[0].removesuffix("Trainer") + "Config")
    return [question for question in dict.fromkeys(questions) if _package(question) in LIBRARIES]


def _package(question: str) -> str:
    return question.removeprefix("?").replace(" ", ".").partition(".")[0]


def _answers(questions: list[str], environment: Environment) -> dict[str, Any]:
    folders = [FORMAT, *map(environment.package, (*LIBRARIES, "accelerate", "torch"))]
    name = user_cache.checksum(ascii(folders).encode())
    stamps, answers = _cached(name, folders)
    if unanswered := [question for question in questions if question not in answers]:
        from preflight.machine.software.library_source import LibrarySource

        source = LibrarySource(environment)
        for question in unanswered:
            answers[question] = source.lacks(question[1:]) if question.startswith("?") else source.arguments(question)
        stamps |= {path: file_stamp(path) for path in source.files}
        text = json.dumps({"folders": folders, "stamps": stamps, "answers": answers})
        with suppress(OSError, Stalled):
            within(CACHE_SECONDS, lambda: user_cache.write("arguments", name, text))
    return answers


def _cached(name: str, folders: list[Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the stamps of the files that were read and the answers from them, unless one has changed since."""
    with suppress(OSError, Stalled, ValueError):
        kept = json.loads(within(CACHE_SECONDS, lambda: user_cache.read("arguments", name)))
        if kept["folders"] == folders and all(file_stamp(path) == stamp for path, stamp in kept["stamps"].items()):
            return kept["stamps"], kept["answers"]
    return {}, {}
