"""A line that tells of a failure, and how to read the text around it."""

import re
from dataclasses import dataclass

from preflight.explain.activity import Hang
from preflight.explain.signatures.exceptions import diagnose
from preflight.explain.signatures.exits import INTERRUPTED
from preflight.explain.signatures.signature import Signature, Weight
from preflight.explain.tracebacks import Raised
from preflight.records.explanation import Certainty, Line
from preflight.records.result import Fix
from preflight.records.units import shortened

QUOTE_CHARACTERS = 240
PREFIX_CHARACTERS = 50  # more than this before a message is taken for a logger's prefix
SUMMARY_CHARACTERS = 100
MESSAGE_CHARACTERS = 1000

_RANKS = (r"\[[Rr]ank ?(\d{1,7})\]", r"\[default(\d{1,7})\]", r"rocess (\d{1,7}) terminated with")
_RANK = re.compile("|".join(_RANKS))
_RANK_PREFIX = re.compile(r"^(?:\s*(?:\[\w+\]|\d+):)+")
_LEVEL = re.compile(
    r"(?P<error>NCCL WARN|\b(?:ERROR|CRITICAL|FATAL)\b)"
    r"|(?P<warning>Warning\b|\b(?:WARN(?:ING)?|warn(?:ing)?)\b|\[W\d*\b|\bW\d{4} |tensorflow/|stream_executor)"
    r"|(?P<info>\b(?:INFO|DEBUG)\b(?!=))"
)
_GOES_ON = re.compile(r"\b(?:retrying|skipping|falling back|continuing|will retry|trying again)\b", re.IGNORECASE)
_ADVICE = re.compile(r"\b(?:if you (?:see|get|hit|encounter|run into)|in case of|to (?:avoid|prevent))\b[^.]*$", re.I)
_OF_THE_LAUNCHER = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "SignalException")
_AFTERMATH = re.compile(
    r"(?:_?queue\.Empty|EOFError$|BrokenPipeError|ConnectionResetError|ConnectionRefusedError)"
    r"|.*(?:Pin memory thread exited|is killed by signal: Terminated|Caught \w+ in (?:DataLoader|replica|pin))"
)
_WHOLE_LOG = Fix("explain the whole log, with stderr: the reason is printed above the launcher's report")
CUT_OFF = Signature(
    "python-error",
    "the log ends inside a traceback, before its exception",
    (),
    (Fix("explain the whole log: the reason is on the traceback's last line"),),
    "likely",
    Weight.BARE,
)


@dataclass
class Clue:
    """One line that tells of a failure, and its circumstances."""

    signature: Signature
    quote: Line
    message: str
    place: int  # its order in the log
    attempt: int
    rank: int | None
    doing: str | None
    last_output: Line | None
    raised: Raised | None
    uncaught: bool
    report: str | None = None  # the kind of report, where it tells of a process that ended
    pid: int | None = None
    hang: Hang | None = None  # where the job seemed to wait before it


def rank_in(text: str, otherwise: int | None) -> int | None:
    """Return the rank in the last of the prefixes: `[default1]:[rank9]:` is local rank 1 and global rank 9."""
    found = _RANK.findall(text, 0, 200)
    return int("".join(found[-1])) if found else otherwise


def is_warning(text: str, at: int, raised: Raised | None) -> bool:
    """Say whether the logger, or the words, say that the job goes on. A supervisor may log a whole crash as INFO."""
    levels = [match.lastgroup for match in _LEVEL.finditer(text, max(at - 1000, 0), at)]
    if raised and raised.in_traceback:
        return levels[-1:] == ["warning"]
    start = max(at - 200, 0)
    is_advice = not raised and _ADVICE.search(text, start, at)
    return levels[-1:] in (["warning"], ["info"]) or bool(is_advice or _GOES_ON.search(text, start, at + 400))


def quoted(text: str, at: int, start: int | None = None) -> str:
    """Return the part of a line that shows the message at `at`, from `start` if that is near enough."""
    if start is None:
        start = at if at > PREFIX_CHARACTERS else 0
    elif at - start > QUOTE_CHARACTERS - PREFIX_CHARACTERS:
        start = at
    return shortened(text[start : start + 2 * QUOTE_CHARACTERS].strip(), QUOTE_CHARACTERS)


def signature_of_exception(raised: Raised, message: str) -> Signature:
    """Describe an exception that is none of the well-known ones. `message` starts with its name."""
    if raised.name == "KeyboardInterrupt":
        return INTERRUPTED
    if raised.name.endswith(_OF_THE_LAUNCHER):
        return Signature(
            "exit-code", "a rank failed, and this log does not say why", (), (_WHOLE_LOG,), weight=Weight.BARE
        )
    weight = Weight.ECHO if _AFTERMATH.match(message[:QUOTE_CHARACTERS]) else Weight.STRONG
    certainty: Certainty = "certain" if raised.in_traceback and weight == Weight.STRONG else "likely"
    summary = shortened(message, SUMMARY_CHARACTERS)
    if diagnosis := diagnose(message):
        return Signature("python-error", f"{diagnosis.what}: {summary}", (), diagnosis.fixes, certainty, weight)
    cure = "correct the script or its input"
    if raised.frame:
        cure += ", starting at the frame that is quoted"
    return Signature("python-error", summary, (), (Fix(cure),), certainty, weight)


def is_unfinished(clue: Clue) -> bool:
    """Say whether an exception's line only announces a message that starts on the next."""
    return clue.signature.id == "python-error" and clue.raised is not None and clue.message.rstrip().endswith(":")


def continue_message(clue: Clue, line: Line) -> None:
    """Add this line to an unfinished message, unless it is only a prefix or a rule."""
    text = _RANK_PREFIX.sub("", line.text).strip()[:MESSAGE_CHARACTERS]
    if clue.raised and re.search(r"[^\W\d]", text):
        clue.message = f"{clue.message.rstrip()} {text}"
        clue.quote = Line(clue.quote.number, quoted(clue.message, 0))
        weight = clue.signature.weight
        clue.signature = signature_of_exception(clue.raised, clue.message)._replace(weight=weight)
