"""Slurm's lists of hosts: `gpu[01-03,07],login1`."""

import re
from collections.abc import Iterable
from itertools import product
from math import prod

MAX_HOSTS = 100_000
MAX_LENGTH = 1_000_000


def expand(text: str) -> list[str]:
    """Raises ValueError if it is not a list of hosts, or is longer than any cluster."""
    entry = r"(?:[^\s,\[\]]|\[[0-9,-]+\])+"
    if len(text) > MAX_LENGTH or re.sub(entry + "|[,\\s]", "", text):
        raise ValueError("a list of hosts such as gpu[01-04]")
    hosts: list[str] = []
    for name in re.findall(entry, text):
        parts = [_numbers(part) if odd % 2 else [part] for odd, part in enumerate(re.split(r"[\[\]]", name))]
        _refuse_beyond(len(hosts) + prod(map(len, parts)))
        hosts += map("".join, product(*parts))
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        ends = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", span)
        if not ends or int(ends[1]) > int(ends[2] or ends[1]):
            raise ValueError("rising ranges such as [01-04]")
        first, last = int(ends[1]), int(ends[2] or ends[1])
        _refuse_beyond(len(numbers) + last - first + 1)
        numbers += (str(number).zfill(len(ends[1])) for number in range(first, last + 1))
    return numbers


def _refuse_beyond(count: int) -> None:
    if count > MAX_HOSTS:
        raise ValueError(f"at most {MAX_HOSTS:,} hosts")


def compress(hosts: Iterable[str]) -> str:
    """Only a number at the end of a name is folded, as every release of Slurm reads that."""
    endings: dict[tuple[str, bool], set[str]] = {}
    for host in hosts:
        numbered = re.fullmatch(r"(.*?)([0-9]{1,9})", host)
        stem, digits = numbered.groups() if numbered else (host, "")
        endings.setdefault((stem, bool(digits)), set()).add(digits)
    return ",".join(stem + _ranges(numbers) for (stem, _), numbers in sorted(endings.items()))


def _ranges(numbers: set[str]) -> str:
    if len(numbers) == 1:
        return min(numbers)
    runs: list[list[str]] = []
    for number in sorted(numbers, key=lambda digits: (len(digits), digits)):
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return "[" + ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs) + "]"
