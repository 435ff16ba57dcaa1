"""Python's tracebacks, as they arrive: behind prefixes, interleaved, flattened or stripped of indentation."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from preflight.explain.activity import doing_in
from preflight.records.explanation import Line

MOST_LINES_BETWEEN_FRAMES = 60  # then its exception is taken to be lost
MOST_OPEN = 4096
INNERMOST_FRAMES = 3  # a library's own error may pass through two of the standard library's

HEADER = r"Traceback \(most recent call last\)"
HYDRA = "Error executing job with overrides"  # it then cuts the top frames from a fatal traceback
OPENINGS = (HEADER, HYDRA, "Error: ", "Exception: ", "KeyboardInterrupt")  # what makes a line worth reading
CHAINS = ("During handling of the above exception", "was the direct cause of the following", "Original Traceback")
NOT_FATAL = ("Exception ignored (?:in|on|while)", "--- Logging error ---", "Error in atexit")  # the next one, that is

_FRAME = re.compile(r'File "([^"]{1,500})", line \d+(?:, in (\S+))?')
_METRIC = re.compile(r"\d+\.\d+\b(?!\.)")  # `MeanSquaredError: 0.02`
_USUAL_NAME = re.compile(
    r"(?<![\w.'\"(])(?<!except )(?<!raise )(?<!as )(?<!, )"
    r"((?:\w{1,60}\.){0,9}(?:[A-Z_]\w{0,60}(?:Error|Exception|Interrupt)|Exception))"
    r"(?:: |:?$)"
)
_ANY_NAME = re.compile(r"(?:^|(?<=\]: )|(?<=\]:))((?:\w{1,60}\.){1,9}\w{1,60}|[A-Z][a-z]\w{1,60})(?:: \D|$)")
_TIME = r"\d[\dTZ:.,-]{5,40}(?![\dTZ:.,-])"
_PREFIX = re.compile(rf"\s*(?:(?:\[[^\]]{{0,80}}\]:?|\([^)]{{0,80}}\)|[\w.-]{{1,60}}:|{_TIME}|[|E]) *){{0,6}}")
_LIBRARY = re.compile(r"-packages|[/\\]lib[/\\]python|^<")


class Raised(NamedTuple):
    """An exception, with what its traceback showed."""

    name: str
    start: int  # where the name stands in the text
    in_traceback: bool = False
    uncaught: bool = False  # its first frame is the top of the program
    frame: Line | None = None  # the innermost of the user's own
    doing: str | None = None
    innermost: tuple[str, ...] = ()  # the last few frames


class Tracebacks:
    """Follows the tracebacks of all ranks, line by line."""

    def __init__(self) -> None:
        self._open: dict[int | None, Raised] = {}  # by rank
        self._unranked = 0  # how many of those without a rank are open
        self._lines_left = self._fatal_until = 0
        self._after_frame = self._after_indent = False
        self.is_source = False  # the last text was a frame, or code that a frame quotes

    @property
    def is_open(self) -> bool:
        """Whether any traceback still lacks its exception."""
        return bool(self._open)

    def cut_off(self) -> Iterator[tuple[int | None, Raised]]:
        """List by rank the tracebacks that reached the top of the program and lack their exception."""
        return ((rank, raised) for rank, raised in self._open.items() if raised.uncaught)

    def read(self, line: Line, rank: int | None) -> Raised | None:
        """Take in a line, and return the exception that it names."""
        text = line.text
        after_frame, after_indent = self._after_frame, self._after_indent
        self._after_frame = self._after_indent = self.is_source = False
        if HYDRA in text:
            self._fatal_until = line.number + 2
        if re.search(HEADER, text) and len(self._open) < MOST_OPEN:
            uncaught = "─" in text or line.number <= self._fatal_until  # rich draws those that nothing caught
            self._open[rank] = Raised("", 0, in_traceback=True, uncaught=uncaught)
            self._unranked += rank is None
            self._lines_left = MOST_LINES_BETWEEN_FRAMES
        if not self._open:
            name = _USUAL_NAME.search(text)
            if name and _PREFIX.fullmatch(text, 0, name.start()) and not _METRIC.match(text, name.end()):
                return Raised(name[1], name.start())
            return None
        rank = rank if rank in self._open else next(iter(self._open))
        if "│" in text[:200]:
            self.is_source = True
            return None
        if frame := _FRAME.search(text):
            self._enter(frame, line.number, rank)
        self._after_indent = "  " in text[:200]
        name = _USUAL_NAME.search(text) or (_ANY_NAME.search(text) if after_indent and not frame else None)
        if name:
            return self._close(rank)._replace(name=name[1], start=name.start())
        self.is_source = bool(frame) or after_frame or "    " in text[:200]
        self._lines_left -= 1
        if self._lines_left <= 0:
            self._open, self._unranked = {}, 0
        return None

    def _enter(self, frame: re.Match[str], number: int, rank: int | None) -> None:
        so_far = self._open[rank]
        is_top = frame[2] in ("<module>", "_run_module_as_main") and not so_far.start
        self._open[rank] = so_far._replace(
            start=1,  # until it is closed, this only says that a frame has been seen
            uncaught=so_far.uncaught or is_top,
            frame=so_far.frame if _LIBRARY.search(frame[1]) else Line(number, frame[0]),
            doing=doing_in(frame[0], so_far.doing),
            innermost=(*so_far.innermost, frame[0])[-INNERMOST_FRAMES:],
        )
        self._after_frame = frame.end() == len(frame.string)
        self._lines_left = MOST_LINES_BETWEEN_FRAMES

    def _close(self, rank: int | None) -> Raised:
        self._unranked -= rank is None
        return self._open[rank] if rank is None and self._unranked > 0 else self._open.pop(rank)
