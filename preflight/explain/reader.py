"""One pass over a log that keeps a bounded number of clues."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain, count

from preflight.explain import patterns
from preflight.explain.activity import STEPS_THAT_PROVE_LIFE, TRAINING, Activity, Hang, read_activity
from preflight.explain.clues import (
    CUT_OFF,
    MESSAGE_CHARACTERS,
    Clue,
    continue_message,
    is_unfinished,
    is_warning,
    quoted,
    rank_in,
    signature_of_exception,
)
from preflight.explain.line_filter import LineFilter
from preflight.explain.patterns import Marker
from preflight.explain.signatures import exits
from preflight.explain.signatures.signature import Signature, Weight
from preflight.explain.tracebacks import Raised, Tracebacks
from preflight.records.explanation import Line

MOST_ALIKE = 8  # clues of one kind in one attempt
MOST_ATTEMPTS = 16  # later ones count as the last
MOST_CLOSED = 65536
MESSAGE_LINES = 12  # an exception's message may go on for this many


@dataclass
class LogEvidence:
    """All that is kept of a log."""

    clues: list[Clue] = field(default_factory=list)
    outlived: Clue | None = None  # the last error that the job went on after
    warnings: dict[str, Line] = field(default_factory=dict)  # by the id of the cause that they would bear out
    harmless: dict[str, Line] = field(default_factory=dict)  # by the reason why
    mentions: dict[str, Line] = field(default_factory=dict)
    failed_attempts: Counter[str] = field(default_factory=Counter)  # by the id of how they ended
    line_count: int = 0
    ends_in_steps: bool = False  # with no word of having finished
    ending: Activity = field(default_factory=Activity)  # the job's output after the last clue


def read_log(blocks: Iterable[bytes]) -> LogEvidence:
    """Collect the clues in a log."""
    return _LogReader().read(blocks)


class _LogReader:
    def __init__(self) -> None:
        self._evidence = LogEvidence()
        self._filter = LineFilter(patterns.PATTERNS)
        self._tracebacks = Tracebacks()
        self._pending: dict[object, list[Clue]] = defaultdict(list)  # the job may yet outlive these
        self._kept: dict[object, list[Clue]] = defaultdict(list)
        self._activity = Activity()
        self._hang: Hang | None = None
        self._same_line: list[Line] = []  # the job's own output, run together with what is being read
        self._order = count()
        self._attempt = 0
        self._closed: set[int] = set()
        self._table_rank: int | None = None
        self._last_raised: Clue | None = None
        self._next_is_chained = False
        self._ignored_until = 0  # a traceback that begins by this line was not fatal

    def read(self, blocks: Iterable[bytes]) -> LogEvidence:
        for line, numbers in self._filter.select(blocks):
            self._same_line, rank = [], None
            for text in patterns.pieces(line.text):
                rank = rank_in(text, rank)
                self._read_piece(Line(line.number, text), sorted(numbers), rank)
            self._filter.wants_next = self._tracebacks.is_open or self._unfinished_at(line.number) is not None
        self._same_line = []
        self._look_back(at_end=True)
        for rank, raised in self._tracebacks.cut_off():
            if raised.frame:
                _file(self._kept, self._clue(CUT_OFF, raised.frame, 0, rank, raised))
        self._keep_pending()
        self._evidence.clues = sorted(chain(*self._kept.values()), key=lambda clue: clue.place)
        self._evidence.line_count = self._filter.line_count
        return self._evidence

    def _read_piece(self, line: Line, numbers: list[int], rank: int | None) -> None:
        was_open = self._tracebacks.is_open
        raised = self._tracebacks.read(line, rank)
        in_traceback = was_open or self._tracebacks.is_open
        if in_traceback:
            self._look_back()
        for marker, match in patterns.matches(Marker, numbers, line.text):
            self._note(marker, match, line.number)
        if line.number <= self._ignored_until and (in_traceback or raised):
            self._ignored_until = 0 if raised else line.number + 2
            return
        if self._tracebacks.is_source:
            return
        found = self._message(line, numbers, rank, raised)
        found |= self._exit(line, numbers, rank, raised)
        if not found:
            self._read_unknown(line, rank, raised, in_traceback)

    def _read_unknown(self, line: Line, rank: int | None, raised: Raised | None, in_traceback: bool) -> None:
        """Read a line that matches no signature and tells of no exit."""
        unfinished = self._unfinished_at(line.number)
        if unfinished and unfinished.rank in (rank, None) and not in_traceback:
            continue_message(unfinished, line)
        elif raised and not is_warning(line.text, raised.start, raised):
            message = line.text[raised.start : raised.start + MESSAGE_CHARACTERS]
            self._add_message(signature_of_exception(raised, message), line, raised.start, rank, raised)
        elif not in_traceback:
            self._same_line = [line, *self._same_line[:20]]

    def _recent_exception(self, number: int) -> Clue | None:
        """Return the last exception, if its message may reach to this line."""
        last = self._last_raised
        return last if last and number - last.quote.number <= MESSAGE_LINES else None

    def _unfinished_at(self, number: int) -> Clue | None:
        last = self._recent_exception(number)
        return last if last and is_unfinished(last) else None

    def _note(self, marker: Marker, match: re.Match[str], number: int) -> None:
        if marker.kind == "harmless":
            self._evidence.harmless.setdefault(marker.what, Line(number, quoted(match.string[match.start() :], 0)))
        elif marker.kind == "mention":
            self._evidence.mentions.setdefault(marker.what, Line(number, match[match.lastindex or 0][:300]))
        elif marker.kind == "chain":
            self._next_is_chained = True
        elif marker.kind == "ignored":
            self._ignored_until = number + 2
        elif marker.kind == "rank":
            self._table_rank = int(match[1])
        elif len(self._closed) < MOST_CLOSED:
            self._closed.add(int(match[1]))

    def _message(self, line: Line, numbers: list[int], rank: int | None, raised: Raised | None) -> bool:
        for signature, match in patterns.matches(Signature, numbers, line.text):
            if signature.frame and not (raised and re.search(signature.frame, "\n".join(raised.innermost))):
                continue
            is_raised = raised or self._recent_exception(line.number)
            if is_warning(line.text, match.start(), raised) or (signature.only_raised and not is_raised):
                self._evidence.warnings.setdefault(signature.id, Line(line.number, quoted(line.text, match.start())))
            else:
                self._add_message(signature, line, match.start(), rank, raised)
            return True
        return False

    def _add_message(self, signature: Signature, line: Line, at: int, rank: int | None, raised: Raised | None) -> None:
        clue, last = self._clue(signature, line, at, rank, raised), self._last_raised
        if last and last.rank in (rank, None) and self._is_part_of(last, clue):
            if signature.id == "python-error" and last.signature.id != signature.id:
                clue = replace(
                    clue, signature=signature._replace(weight=Weight.ECHO)
                )  # it only wraps the one that we know
            elif last.signature.id == "python-error":
                last.signature = last.signature._replace(weight=min(last.signature.weight, Weight.ECHO))
                clue.uncaught |= last.uncaught
                clue.doing = clue.doing or last.doing
                clue.raised = clue.raised or last.raised
        if raised:
            self._last_raised, self._next_is_chained = clue, False
        _file(self._kept if clue.uncaught and rank is not None else self._pending, clue)

    def _is_part_of(self, last: Clue, clue: Clue) -> bool:
        """Whether it is the next of a chain of exceptions, or a later line of the last one's message."""
        if clue.raised and (clue.raised.in_traceback or self._next_is_chained):
            return self._next_is_chained
        if clue.raised and clue.signature.id == "python-error":
            return False
        return clue.signature.weight == Weight.STRONG and self._recent_exception(clue.quote.number) is last

    def _exit(self, line: Line, numbers: list[int], rank: int | None, raised: Raised | None) -> bool:
        for report, match in patterns.matches(exits.ExitReport, numbers, line.text):
            if report.after and not re.search(report.after, line.text[max(match.start() - 20_000, 0) : match.start()]):
                continue
            signature = exits.meaning(match)
            if report.kind == exits.LOOSE and (raised or is_warning(line.text, match.start(), None)):
                continue
            if signature:
                self._add_exit(self._clue(signature, line, match.start(), rank, None), report.kind, match)
            return True
        return False

    def _add_exit(self, clue: Clue, kind: str, match: re.Match[str]) -> None:
        groups = {name: int(value) for name in ("rank", "pid") if (value := match.groupdict().get(name))}
        clue.report, clue.pid, clue.rank = kind, groups.get("pid"), groups.get("rank", clue.rank)
        if kind == exits.LOOSE:
            _file(self._pending, clue)
            return
        if clue.pid is not None and self._table_rank is not None and match[0].startswith("exitcode"):
            for same in (clue, *(other for other in chain(*self._kept.values()) if other.pid == clue.pid)):
                same.rank = self._table_rank
        if clue.pid in self._closed and kind != exits.FIRST:
            return
        self._keep_pending()
        _file(self._kept, clue)
        if kind == exits.FIRST:
            self._evidence.failed_attempts[clue.signature.id] += 1
            self._attempt = min(self._attempt + 1, MOST_ATTEMPTS)

    def _clue(self, signature: Signature, line: Line, at: int, rank: int | None, raised: Raised | None) -> Clue:
        self._look_back()
        start = raised.start if raised and raised.start <= at else None
        return Clue(
            signature=signature,
            quote=Line(line.number, quoted(line.text, at, start)),
            message=line.text[at : at + MESSAGE_CHARACTERS],
            place=next(self._order),
            attempt=self._attempt,
            rank=rank,
            doing=(raised and raised.doing) or self._activity.doing,
            last_output=self._activity.last_output,
            raised=raised,
            uncaught=bool(raised and raised.uncaught),
            hang=self._hang,
        )

    def _look_back(self, at_end: bool = False) -> None:
        activity = read_activity(chain(self._same_line, self._filter.take_earlier()))
        self._same_line = []
        if activity.hang or activity.last_output:
            self._hang = activity.hang
        if at_end:
            self._evidence.ending = activity
            self._evidence.ends_in_steps = activity.doing == TRAINING and not activity.succeeded
        if activity.doing or not self._pending:
            self._activity = Activity(
                activity.doing or self._activity.doing, activity.last_output or self._activity.last_output
            )
        self._drop_outlived(activity, at_end)

    def _drop_outlived(self, activity: Activity, at_end: bool) -> None:
        went_on = activity.steps >= STEPS_THAT_PROVE_LIFE or (activity.succeeded and activity.steps > 0)
        ended_well = activity.succeeded or (at_end and activity.steps > 1)
        for key, clues in list(self._pending.items()):
            # A job script says "done" after a crash too, so that alone clears no exception that reached the top.
            if went_on or (ended_well and not clues[0].uncaught):
                errors = [
                    clue for clue in (self._evidence.outlived, *self._pending.pop(key)) if clue and not clue.report
                ]
                self._evidence.outlived = max(errors, key=lambda clue: clue.place, default=None)

    def _keep_pending(self) -> None:
        for clue in chain(*self._pending.values()):
            _file(self._kept, clue)
        self._pending.clear()


def _file(clues: dict[object, list[Clue]], clue: Clue) -> None:
    alike = clues[
        clue.attempt, clue.signature.id, clue.signature.weight, clue.signature.certainty, clue.uncaught, clue.report
    ]
    if len(alike) < MOST_ALIKE:
        alike.append(clue)
