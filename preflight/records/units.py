"""Units of size, and how sizes and counts are worded."""

KiB = 2**10
MiB = 2**20
GiB = 2**30
TiB = 2**40
UNLIMITED = 2**63 - 1
PAGE_BYTES = 4 * KiB

DTYPE_BYTES = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "uint16": 2,
    "int16": 2,
    "float16": 2,
    "bfloat16": 2,
    "uint32": 4,
    "int32": 4,
    "float32": 4,
    "uint64": 8,
    "int64": 8,
    "float64": 8,
}


def _three_digits(number: float) -> str:
    decimals = 0 if number >= 99.95 else 1 if number >= 9.995 else 2
    text = f"{number:.{decimals}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def size_text(size: float) -> str:
    """`86.7 GiB`"""
    if size == UNLIMITED:
        return "unlimited"
    for unit, name in ((TiB * 1024, "PiB"), (TiB, "TiB"), (GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if size >= unit:
            return f"{_three_digits(size / unit)} {name}"
    return f"{size:.0f} B"


def count_text(count: float) -> str:
    """`8.03B`"""
    for unit, name in ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K")):
        if count >= unit:
            return f"{_three_digits(count / unit)}{name}"
    return f"{count:.0f}"


def plural(count: int, noun: str, nouns: str = "") -> str:
    """`1 rank`, `6 ranks`"""
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def flag_size(size: int) -> str:
    """`64G` or `1536M`, rounded up, as Slurm and Docker take a size."""
    return f"{size // GiB}G" if size % GiB == 0 else f"{-(-size // MiB)}M"


def duration_text(seconds: float) -> str:
    """`45 ms`, `12 min`, `3.5 h`. More digits would claim more than an estimate knows."""
    for least, unit, name in ((100 * 3600, 86400, "days"), (5400, 3600, "h"), (100, 60, "min"), (1, 1, "s")):
        if seconds >= least:
            return f"{_two_digits(seconds / unit)} {name}"
    return f"{_two_digits(seconds * 1000)} ms"


def _two_digits(number: float) -> str:
    return f"{number:,.0f}" if number >= 9.95 else f"{number:.2g}"


def time_to_ask(seconds: float) -> int:
    """Round a run's time up to a limit: quarters of an hour, or whole hours for a long run."""
    unit = 3600 if seconds > 2 * 3600 else 900
    return int(max(-(-seconds // unit), 1) * unit)


def flag_time(seconds: int) -> str:
    """`04:30:00` or `2-12:00:00`, as Slurm takes a time."""
    hours, minutes = divmod(-(-seconds // 60), 60)
    days, hours = divmod(hours, 24)
    return (f"{days}-" if days else "") + f"{hours:02}:{minutes:02}:00"


def shortened(text: str, length: int) -> str:
    """Cut a text to this length, with an ellipsis."""
    return text if len(text) <= length else text[: length - 1].rstrip() + "…"
