"""Reading pieces from all over a dataset, and scaling them up to the whole."""

import math
import os
import random
import stat
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from preflight.inputs.files import open_regular, reason
from preflight.records.dataset import DatasetSize
from preflight.records.units import MiB
from preflight.sizing.dataset.excerpts import WHOLE_BYTES
from preflight.sizing.dataset.formats import FORMATS, Format, Piece, Position, UnsizedDataset
from preflight.sizing.dataset.listing import FileGroup, Listing, merged
from preflight.sizing.dataset.spread import sampling_error

# Files are samples, and not shards of samples, when there are at least so many and they are smaller than this.
LEAST_SAMPLE_FILES = 16
LARGEST_SAMPLE_BYTES = 32 * MiB
MAX_PARSED_BYTES = 1 * MiB  # of text; very long records end the sampling early
LEAST_PIECES = 4
HOPELESS_ERRORS = 6  # more bad pieces than good ones
SIDE_SHARE = 0.01  # other formats that are less of the bytes on disk, such as a README, are left out
RIVAL_SHARE = 0.1  # from this share of them, a format may be the only one that is cached
STATS_OF_UNKNOWN = 16  # files of a format that cannot be read only need a rough size


class _Files(NamedTuple):
    """The files of one format."""

    kind: FileGroup
    paths: list[str]  # those of the sample that hold something
    sizes: list[int]
    total: float  # of those that hold something

    @classmethod
    def of(cls, kind: FileGroup, most: int | None, is_late: Callable[[], bool]) -> "_Files":
        sizes, tried = {}, 0
        for path in random.Random(0).sample(kind.paths, len(kind.paths))[:most]:
            tried += 1
            with suppress(OSError):
                if stat.S_ISREG((status := os.stat(path)).st_mode) and status.st_size:
                    sizes[path] = status.st_size
            if tried >= LEAST_PIECES and is_late():
                break
        return cls(kind, list(sizes), list(sizes.values()), kind.files * len(sizes) / max(tried, 1))

    @property
    def disk(self) -> float:
        return sum(self.sizes) * self.total / len(self.sizes) if self.sizes else 0


def size_listing(listing: Listing, samples: int | None, arrays_only: bool, is_late: Callable[[], bool]) -> DatasetSize:
    """Size the files. Of several formats, such as images and their labels, a script may cache any one, or all."""
    kinds: dict[Format | str, list[FileGroup]] = defaultdict(list)
    for suffix, kind in sorted(listing.kinds.items()):
        kinds[FORMATS.get(suffix, suffix)].append(kind)
    if arrays_only and not any(isinstance(format, Format) and format.is_array for format in kinds):
        raise UnsizedDataset("only arrays and images tell the size of a batch")
    found = {
        format: _Files.of(merged(alike), None if isinstance(format, Format) else STATS_OF_UNKNOWN, is_late)
        for format, alike in kinds.items()
    }
    largest = max(found, key=lambda format: found[format].disk)
    disk = found[largest].disk
    if not disk:
        raise UnsizedDataset("there is no regular file with anything in it")
    if isinstance(largest, str) or (arrays_only and not largest.is_array):
        raise UnsizedDataset(f"there is no reader for .{largest} files" if largest else "its files have no suffix")
    sizes = {largest: _size_of(largest, found[largest], samples, is_late)}
    unread = 0.0
    for format, files in found.items():
        if format != largest and not arrays_only and files.disk >= SIDE_SHARE * disk:
            with suppress(UnsizedDataset):
                if isinstance(format, Format):
                    sizes[format] = _size_of(format, files, samples, is_late)
            unread += 0 if format in sizes else files.disk
    rivals = [size for format, size in sizes.items() if found[format].disk >= RIVAL_SHARE * disk]
    return max(rivals, key=lambda size: size.ram_bytes)._replace(
        low_bytes=min(size.low_bytes for size in rivals),
        high_bytes=sum(size.high_bytes for size in sizes.values()) + round(unread),
        is_complete=listing.is_complete,
    )


def _size_of(format: Format, files: _Files, stated_samples: int | None, is_late: Callable[[], bool]) -> DatasetSize:
    is_sample = (
        files.total >= LEAST_SAMPLE_FILES
        and files.disk < files.total * LARGEST_SAMPLE_BYTES
        and (stated_samples or 0) <= 2 * files.total
    )
    reads_all = len(files.paths) <= format.pieces and (format.is_read_whole or sum(files.sizes) <= WHOLE_BYTES)
    positions = (
        [(number, 0) for number in range(len(files.paths))] if reads_all else _spread(files.sizes, format.pieces)
    )
    pieces, tried = _read(format, files, positions, is_sample, is_late)

    share_seen = len(files.paths) / files.total
    if reads_all:  # each piece is a whole file, and stands for as many files
        weights = [files.total / len(pieces)] * len(pieces)
        spread = sampling_error([piece.ram for piece in pieces], share_seen * tried / len(positions))
    else:  # each piece was hit by a random byte, and stands for as many bytes
        weights = [files.disk / len(pieces) / piece.disk for piece in pieces]
        ratios = [piece.ram / piece.disk for piece in pieces]
        spread = math.hypot(sampling_error(ratios), sampling_error(files.sizes, share_seen))
    error = math.hypot(spread, files.kind.error)
    heaviest = max(zip(weights, pieces, strict=True), key=lambda pair: pair[0] * pair[1].ram)[1]

    def total(value: Callable[[Piece], float], factor: float = 1.0) -> int:
        return round(factor * sum(weight * value(piece) for weight, piece in zip(weights, pieces, strict=True)))

    if not total(lambda piece: piece.ram):
        raise UnsizedDataset("it holds no samples")
    return DatasetSize(
        format=format.name,
        samples=max(1, total(lambda piece: piece.samples if piece.row_shape == heaviest.row_shape else 0)),
        ram_bytes=total(lambda piece: piece.ram),
        low_bytes=total(lambda piece: piece.low, len(pieces) / tried / (1 + error)),
        high_bytes=total(lambda piece: piece.high, 1 + error),
        error=error,
        values=total(lambda piece: piece.values),
        dtype=heaviest.dtype,
        touched_bytes=total(lambda piece: piece.touched),
        parse_bytes=total(lambda piece: piece.parse, max(files.sizes) / files.disk),  # files are parsed one by one
        is_batched_as_is=files.total == 1 and len(heaviest.row_shape) > 0,
    )


def _spread(sizes: list[int], count: int) -> list[tuple[int, int]]:
    """A random byte in each of `count` equal stretches of the files, as a file's number and an offset."""
    ends, chance = list(accumulate(sizes)), random.Random(0)
    positions = []
    for stretch in range(count):
        byte = min(int((stretch + chance.random()) * ends[-1] / count), ends[-1] - 1)
        number = bisect_right(ends, byte)
        positions.append((number, byte - ends[number] + sizes[number]))
    chance.shuffle(positions)  # so that stopping early leaves a fair sample
    return positions


def _read(
    format: Format, files: _Files, positions: list[tuple[int, int]], is_sample: bool, is_late: Callable[[], bool]
) -> tuple[list[Piece], int]:
    """The pieces that could be read, and how many were tried."""
    pieces: list[Piece] = []
    whole: dict[int, Piece] = {}
    errors, parsed = [], 0.0
    for number, offset in positions:
        path, size = files.paths[number], files.sizes[number]
        try:
            if not (piece := whole.get(number)):
                with open_regular(path) as file:
                    piece = format.read(Position(file, size, offset, is_sample))
                parsed += piece.disk if piece.touched else 0
            if piece.disk == size:
                whole[number] = piece
            pieces.append(piece)
        except (OSError, ValueError) as error:
            errors.append(f"{os.path.basename(path)}: {reason(error)}")
        if len(pieces) + len(errors) >= LEAST_PIECES and (parsed > MAX_PARSED_BYTES or is_late()):
            break
        if len(errors) >= len(pieces) + HOPELESS_ERRORS:
            break
    if len(errors) > len(pieces):
        raise UnsizedDataset(errors[0])
    return pieces, len(pieces) + len(errors)
