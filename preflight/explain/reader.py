"""One pass over a log that keeps a bounded number of clues."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain, count

from preflight.explain import patterns
from preflight.explain.activity import STEPS_THAT_PROVE_LIFE, TRAINING, Stretch, read_stretch
from preflight.explain.clues import CUT_OFF, Clue, is_warning, quoted, rank_in, sign_of_exception
from preflight.explain.line_filter import LineFilter
from preflight.explain.patterns import Aside
from preflight.explain.signatures import exits
from preflight.explain.signatures.signature import Signature, Weight
from preflight.explain.tracebacks import Raised, Tracebacks
from preflight.records.explanation import Line

MOST_ALIKE = 8  # clues of one kind in one attempt
MOST_ATTEMPTS = 16  # later ones count as the last
MOST_CLOSED = 65536
MESSAGE_LINES = 6  # an exception's message may go on for this many


@dataclass
class Notes:
    clues: list[Clue] = field(default_factory=list)
    outlived: Clue | None = None  # the last error that the job went on after
    warnings: dict[str, Line] = field(default_factory=dict)  # by the id of the cause that they would bear out
    harmless: dict[str, Line] = field(default_factory=dict)  # by the reason why
    mentions: dict[str, Line] = field(default_factory=dict)
    failed_attempts: Counter[str] = field(default_factory=Counter)  # by the id of how they ended
    line_count: int = 0
    ends_in_steps: bool = False  # with no word of having finished


def read_log(blocks: Iterable[bytes]) -> Notes:
    return _Reader().read(blocks)


class _Reader:
    def __init__(self) -> None:
        self._notes = Notes()
        self._sieve = LineFilter(patterns.PATTERNS)
        self._tracebacks = Tracebacks()
        self._pending: dict[object, list[Clue]] = defaultdict(list)  # the job may yet outlive these
        self._kept: dict[object, list[Clue]] = defaultdict(list)
        self._scene = Stretch()
        self._same_line: list[Line] = []  # the job's own output, run together with what is being read
        self._order = count()
        self._attempt = 0
        self._closed: set[int] = set()
        self._table_rank: int | None = None
        self._last_raised: Clue | None = None
        self._next_is_chained = False
        self._ignored_until = 0  # a traceback that begins by this line was not fatal

    def read(self, blocks: Iterable[bytes]) -> Notes:
        for line, numbers in self._sieve.sift(blocks):
            self._same_line, rank = [], None
            for text in patterns.pieces(line.text):
                rank = rank_in(text, rank)
                self._read_piece(Line(line.number, text), sorted(numbers), rank)
            self._sieve.wants_next = self._tracebacks.is_open
        self._same_line = []
        self._look_back(at_end=True)
        for rank, raised in self._tracebacks.cut_off():
            if raised.frame:
                _file(self._kept, self._clue(CUT_OFF, raised.frame, 0, rank, raised))
        self._keep_pending()
        self._notes.clues = sorted(chain(*self._kept.values()), key=lambda clue: clue.place)
        self._notes.line_count = self._sieve.line_count
        return self._notes

    def _read_piece(self, line: Line, numbers: list[int], rank: int | None) -> None:
        was_open = self._tracebacks.is_open
        raised = self._tracebacks.read(line, rank)
        in_traceback = was_open or self._tracebacks.is_open
        if in_traceback:
            self._look_back()
        for aside, match in patterns.matches(Aside, numbers, line.text):
            self._note(aside, match, line.number)
        if line.number <= self._ignored_until and (in_traceback or raised):
            self._ignored_until = 0 if raised else line.number + 2
            return
        if self._tracebacks.is_source:
            return
        found = self._message(line, numbers, rank, raised)
        found |= self._exit(line, numbers, rank, raised)
        if raised and not found and not is_warning(line.text, raised.start, raised):
            self._add_message(sign_of_exception(raised, line.text), line, raised.start, rank, raised)
        elif not found and not in_traceback:
            self._same_line = [line, *self._same_line[:20]]

    def _note(self, aside: Aside, match: re.Match[str], number: int) -> None:
        if aside.kind == "harmless":
            self._notes.harmless.setdefault(aside.what, Line(number, quoted(match.string[match.start() :], 0)))
        elif aside.kind == "mention":
            self._notes.mentions.setdefault(aside.what, Line(number, match[match.lastindex or 0][:300]))
        elif aside.kind == "chain":
            self._next_is_chained = True
        elif aside.kind == "ignored":
            self._ignored_until = number + 2
        elif aside.kind == "rank":
            self._table_rank = int(match[1])
        elif len(self._closed) < MOST_CLOSED:
            self._closed.add(int(match[1]))

    def _message(self, line: Line, numbers: list[int], rank: int | None, raised: Raised | None) -> bool:
        for sign, match in patterns.matches(Signature, numbers, line.text):
            if is_warning(line.text, match.start(), raised):
                self._notes.warnings.setdefault(sign.id, Line(line.number, quoted(line.text, match.start())))
            else:
                self._add_message(sign, line, match.start(), rank, raised)
            return True
        return False

    def _add_message(self, sign: Signature, line: Line, at: int, rank: int | None, raised: Raised | None) -> None:
        clue, last = self._clue(sign, line, at, rank, raised), self._last_raised
        if last and last.rank in (rank, None) and self._is_part_of(last, clue):
            if sign.id == "python-error" and last.sign.id != sign.id:
                clue = replace(clue, sign=sign._replace(weight=Weight.ECHO))  # it only wraps the one that we know
            elif last.sign.id == "python-error":
                last.sign = last.sign._replace(weight=min(last.sign.weight, Weight.ECHO))
                clue.uncaught |= last.uncaught
                clue.doing = clue.doing or last.doing
        if raised:
            self._last_raised, self._next_is_chained = clue, False
        _file(self._kept if clue.uncaught and rank is not None else self._pending, clue)

    def _is_part_of(self, last: Clue, clue: Clue) -> bool:
        """Whether it is the next of a chain of exceptions, or a later line of the last one's message."""
        if clue.raised:
            return self._next_is_chained
        return clue.sign.weight == Weight.STRONG and clue.quote.number - last.quote.number <= MESSAGE_LINES

    def _exit(self, line: Line, numbers: list[int], rank: int | None, raised: Raised | None) -> bool:
        for report, match in patterns.matches(exits.Report, numbers, line.text):
            if report.after and not re.search(report.after, line.text[max(match.start() - 20_000, 0) : match.start()]):
                continue
            sign = exits.meaning(match)
            if report.kind == exits.LOOSE and (raised or is_warning(line.text, match.start(), None)):
                continue
            if sign:
                self._add_exit(self._clue(sign, line, match.start(), rank, None), report.kind, match)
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
            self._notes.failed_attempts[clue.sign.id] += 1
            self._attempt = min(self._attempt + 1, MOST_ATTEMPTS)

    def _clue(self, sign: Signature, line: Line, at: int, rank: int | None, raised: Raised | None) -> Clue:
        self._look_back()
        start = raised.start if raised and raised.start <= at else None
        return Clue(
            sign=sign,
            quote=Line(line.number, quoted(line.text, at, start)),
            message=line.text[at : at + 1000],
            place=next(self._order),
            attempt=self._attempt,
            rank=rank,
            doing=(raised and raised.doing) or self._scene.doing,
            last_output=self._scene.last_output,
            raised=raised,
            uncaught=bool(raised and raised.uncaught),
        )

    def _look_back(self, at_end: bool = False) -> None:
        stretch = read_stretch(chain(self._same_line, self._sieve.take_earlier()))
        self._same_line = []
        if at_end:
            self._notes.ends_in_steps = stretch.doing == TRAINING and not stretch.succeeded
        if stretch.doing or not self._pending:
            self._scene = Stretch(stretch.doing or self._scene.doing, stretch.last_output or self._scene.last_output)
        if not self._pending:
            return
        went_on = stretch.steps >= STEPS_THAT_PROVE_LIFE or (stretch.succeeded and stretch.steps > 0)
        ended_well = stretch.succeeded or (at_end and stretch.steps > 1)
        for key, clues in list(self._pending.items()):
            # A job script says "done" after a crash too, so that alone clears no exception that reached the top.
            if went_on or (ended_well and not clues[0].uncaught):
                errors = [clue for clue in (self._notes.outlived, *self._pending.pop(key)) if clue and not clue.report]
                self._notes.outlived = max(errors, key=lambda clue: clue.place, default=None)

    def _keep_pending(self) -> None:
        for clue in chain(*self._pending.values()):
            _file(self._kept, clue)
        self._pending.clear()


def _file(clues: dict[object, list[Clue]], clue: Clue) -> None:
    alike = clues[clue.attempt, clue.sign.id, clue.sign.weight, clue.sign.certainty, clue.uncaught, clue.report]
    if len(alike) < MOST_ALIKE:
        alike.append(clue)
