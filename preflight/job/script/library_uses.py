"""What a script imports from transformers, TRL and PEFT, and the keywords and flags that it gives them."""

import re
from collections.abc import Iterator

from preflight.job.script.evaluation.trace import LibraryCall, ScriptTrace
from preflight.job.script.evaluation.values import LIKELY
from preflight.records.arguments import LIBRARIES, LibraryUse

MAX_USES = 64

_TAKES_SETTINGS = r"transformers\.(\w+\.)*\w*(Arguments|Trainer)|(trl|peft)\.(\w+\.)*\w*(Arguments|Config|Trainer)"


def read_library_uses(trace: ScriptTrace) -> list[LibraryUse]:
    """List the uses that are likely to be reached, and that no `try` protects."""
    if "unsloth" in trace.imported:  # it makes the trainers take their older keywords again
        return []
    calls = [call for call in trace.calls if call.certainty >= LIKELY and not call.is_caught]
    uses = [use for call in calls for use in _uses_in(call)]
    if (parse := trace.command_line.strict_parse) and parse.call in calls:
        place = f"the command, which {parse.call.place} parses"
        is_sure = _is_sure(parse.call)
        uses.append(LibraryUse("flag", parse.classes, parse.flags, place, is_sure, parse.own_fields))
    return list(dict.fromkeys(uses))[-MAX_USES:]


def _uses_in(call: LibraryCall) -> Iterator[LibraryUse]:
    place = str(call.place)
    package = call.name.removeprefix("import ")
    if package in LIBRARIES:
        for name in call.written:
            yield LibraryUse("name", (f"{package}.{name}",), (), place, _is_sure(call))
    elif call.written and re.fullmatch(_TAKES_SETTINGS, call.name):
        yield LibraryUse("keyword", (call.name,), call.written, place, _is_sure(call))


def _is_sure(call: LibraryCall) -> bool:
    return call.must_work and not call.after_unseen
