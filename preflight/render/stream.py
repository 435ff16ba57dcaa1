"""Writing text that survives an ASCII-only locale, a closed pipe and control characters in users' text."""

import os
import re
from typing import TextIO

from preflight.inputs.secrets import redacted

_TO_ASCII = str.maketrans(
    {"×": "x", "÷": "/", "–": "-", "—": "-", "−": "-", "…": "...", "≤": "<=", "≥": ">=", "≈": "~", "→": "->", "·": "|"}
)


def is_unicode(stream: TextIO) -> bool:
    """Python turns the C locale into UTF-8 for itself, but the terminal or log behind it may not follow."""
    encoding = (getattr(stream, "encoding", None) or "utf-8").lower()
    return encoding.startswith("utf") and os.environ.get("LC_ALL") not in ("C", "POSIX")


def printable(text: str, stream: TextIO) -> str:
    """Users' text can never move the cursor, fail to encode or give away a secret."""
    text = redacted(text)
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)
    if is_unicode(stream):
        return text.encode("utf-8", "backslashreplace").decode()
    return text.translate(_TO_ASCII).encode("ascii", "backslashreplace").decode()


def write(stream: TextIO, text: str) -> None:
    """Write text in characters that the stream can show."""
    write_raw(stream, printable(text, stream))


def write_raw(stream: TextIO | None, text: str) -> None:
    """A reader that went away, as `head` does, changes neither the verdict nor the exit code."""
    if stream is None:
        return
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python complains again when it exits
        if not isinstance(error, BrokenPipeError) and stream.fileno() != 2:
            from preflight.records.errors import InputError

            raise InputError(f"the output could not be written: {error.strerror}") from None
