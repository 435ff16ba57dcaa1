"""Every pattern in one numbered list, and what the ones that a line may match make of it."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Literal, NamedTuple, TypeVar

from preflight.explain.activity import AFTER_A_BAR
from preflight.explain.signatures import HARMLESS, MENTIONS, SIGNATURES
from preflight.explain.signatures.exits import CLOSINGS, REPORTS, TABLE_RANK, ExitReport
from preflight.explain.signatures.signature import Signature
from preflight.explain.tracebacks import CHAINS, NOT_FATAL, OPENINGS

T = TypeVar("T")


class Marker(NamedTuple):
    """Not a failure, but worth knowing."""

    kind: Literal["harmless", "mention", "closing", "rank", "chain", "ignored"]
    what: str = ""


_TABLE: list[tuple[str, Signature | ExitReport | Marker | None]] = [
    *((pattern, signature) for signature in SIGNATURES for pattern in signature.patterns),
    *((report.pattern, report) for report in REPORTS),
    *((pattern, Marker("harmless", why)) for pattern, why in HARMLESS.items()),
    *((pattern, Marker("mention", what)) for pattern, what in MENTIONS.items()),
    *((pattern, Marker("closing")) for pattern in CLOSINGS),
    *((pattern, Marker("chain")) for pattern in CHAINS),
    *((pattern, Marker("ignored")) for pattern in NOT_FATAL),
    (TABLE_RANK, Marker("rank")),
    *((pattern, None) for pattern in OPENINGS),
]
PATTERNS = [pattern for pattern, _ in _TABLE]

# Where a new line began in a log whose line ends were lost: in a paste, behind a progress bar, or in JSON.
_LOST_LINE_END = re.compile(
    r'(?<=[^:] )(?<!  )(?=File "|(?:ERROR|WARNING|INFO):[\w.]+:|[EW]\d{4} \d\d:|\[rank\d+\]:)'
    rf"|{AFTER_A_BAR.pattern}"
    r"|(?<=[^:][^ ])(?=Traceback \(most)|(?<=[^:\]│─] )(?<!Original )(?=Traceback \(most)"
)


_compiled = cache(re.compile)


def matches(kind: type[T], numbers: Iterable[int], text: str) -> Iterator[tuple[T, re.Match[str]]]:
    """Try the patterns of these numbers whose meaning is of this kind."""
    for number in numbers:
        pattern, meaning = _TABLE[number]
        if isinstance(meaning, kind) and (match := _compiled(pattern).search(text)):
            yield meaning, match


def pieces(text: str) -> list[str]:
    """Return the lines that were run together in this one."""
    if text.startswith('{"') and "\\n" in text:
        text = re.sub(r'^\{"(?:log|message|msg|textPayload)": ?"', "", text)
        return [piece.rstrip() for piece in text.replace('\\"', '"').split("\\n")]
    if "ack (most" in text or len(text) > 300:
        return [piece.rstrip() for piece in _LOST_LINE_END.split(text)]
    return AFTER_A_BAR.split(text, maxsplit=1)
