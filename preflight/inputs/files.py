"""Reading and writing the user's files."""

import codecs
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, TypeVar

from preflight.inputs.deadline import Stalled, within
from preflight.records.errors import InputError
from preflight.records.units import MiB, size_text

T = TypeVar("T")

MAX_TEXT_BYTES = 4 * MiB
READ_SECONDS = 5.0

_BOMS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def encoding_of(start: bytes) -> str:
    """Tell the encoding from a byte order mark, or from the zero bytes that UTF-16 puts between ASCII letters."""
    for mark, encoding in _BOMS:
        if start.startswith(mark):
            return encoding
    if len(start) >= 2 and (start[0] == 0) != (start[1] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8"


def decode(data: bytes) -> str:
    """Return text with LF line ends, however an editor saved it."""
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def read_errors(path: str) -> Iterator[None]:
    """Turn a failure to read a file that the user named into its one-line error."""
    try:
        yield
    except Stalled as error:
        raise InputError(f"{path}: {error}; is it a pipe without a writer, or on a stalled mount?") from None
    except FileNotFoundError:
        raise InputError(f"{path}: no such file; check the path and the working directory") from None
    except IsADirectoryError:
        raise InputError(f"{path}: this is a folder; name a file") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read: {reason(error)}") from None


def read_text(path: str) -> str:
    """Read a text file that the user named. A pipe works while something writes to it."""

    def read() -> bytes:
        with open(path, "rb") as file:
            return file.read(MAX_TEXT_BYTES + 1)

    with read_errors(path):
        data = within(READ_SECONDS, read)
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path}: larger than {size_text(MAX_TEXT_BYTES)}; is it the right file?")
    text = decode(data)
    if "\0" in text:
        raise InputError(f"{path}: not a text file; is it the right file?")
    return text


def open_regular(path: str) -> BinaryIO:
    """Open a file that we came across, as binary. Raises OSError for a pipe or a device, which could block."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError("not a regular file")
    return os.fdopen(descriptor, "rb")


def candidates(path: str, folders: Iterable[str]) -> list[str]:
    """List where a path may point: from the working directory first, then from each config's folder."""
    path = os.path.expanduser(path)
    return list(dict.fromkeys([path, *(os.path.join(folder, path) for folder in folders)]))


def locate(path: str, folders: Iterable[str]) -> str | None:
    """Return the first of those places that exists."""
    return next((place for place in candidates(path, folders) if os.path.exists(place)), None)


def look_up(call: Callable[[str], T], path: str) -> T:
    """Ask the file system about a path that the user named, such as whether it is a folder."""
    try:
        return within(READ_SECONDS, lambda: call(path))
    except Stalled as error:
        raise InputError(f"{path}: {error}; is it on a stalled mount?") from None


def write_text(path: str, text: str) -> None:
    """Replace the file in one step, so that a crash leaves the old one whole."""
    target = look_up(os.path.realpath, path)
    draft = f"{target}.{os.getpid()}.tmp"
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # /dev/stdout must not be renamed over
            with open(path, "w", encoding="utf-8") as stream:
                stream.write(text)
            return
        with open(draft, "x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            os.chmod(draft, stat.S_IMODE(os.stat(target).st_mode))
        os.replace(draft, target)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {reason(error)}") from None
    finally:
        with suppress(OSError):
            os.unlink(draft)


def file_stamp(path: str) -> str:
    """Return what changes when a file is written, or a folder gains or loses a name. Empty if it is missing."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return ""


def reason(error: Exception) -> str:
    """Return `permission denied`, without the number and path that OSError adds."""
    text = getattr(error, "strerror", None) or str(error)
    return text[:1].lower() + text[1:]
