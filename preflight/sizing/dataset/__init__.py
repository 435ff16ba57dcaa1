"""A dataset's size in RAM, from a sample of its files."""

import os
import re
import time
from collections.abc import Callable

from preflight.inputs.deadline import Stalled, within
from preflight.inputs.files import candidates, reason
from preflight.records.dataset import DatasetSize
from preflight.records.settings import Note
from preflight.records.spec import JobSpec
from preflight.sizing.dataset.formats import FORMATS, UnsizedDataset
from preflight.sizing.dataset.pattern import Pattern, split_pattern

# Counted from the start: listing stops, then sampling stops, then the mount is taken for stalled.
LISTING_SECONDS = 4.0
SAMPLING_SECONDS = 6.5
STALLED_SECONDS = 8.0

_KEY = "dataset.path"
_STATE_IT = "set dataset.samples, and dataset.sample_bytes or dataset.sample_shape"
_DATA_FOLDERS = ("data", "dataset", "datasets")

Sized = tuple[DatasetSize | None, tuple[Note, ...]]


def size_dataset(spec: JobSpec) -> Sized:
    """Size `dataset.path` within a deadline, where the job needs its size."""
    written = spec.value(_KEY)
    try:
        return within(STALLED_SECONDS, lambda: _size(written, spec))
    except Stalled as error:
        return None, (Note(f"{_KEY} {written}: {error}", "check that its mount is up", _KEY),)


def _size(written: str, spec: JobSpec) -> Sized:
    started = time.monotonic()
    is_needed = _is_cached(spec) and not _is_stated(spec)
    found = _locate(written, spec.folders)
    if found is None:
        return None, _absent(written, spec, is_needed)
    arrays_only = not is_needed and not _tells_the_length(found[0], spec)
    if arrays_only and not _is_batched(spec):
        return None, ()
    from preflight.sizing.dataset.listing import list_files
    from preflight.sizing.dataset.sampling import size_listing

    def is_past(seconds: float) -> Callable[[], bool]:
        return lambda: time.monotonic() > started + seconds

    try:
        listing = list_files(*found, is_past(LISTING_SECONDS))
        if not listing.kinds and not listing.is_complete:
            raise UnsizedDataset("its folders are too slow to list")
        if not listing.kinds:
            empty = Note(f"{_KEY} {written} holds no files yet", "check the path, unless the job fills it", _KEY)
            return None, (empty,)
        size = size_listing(listing, spec.value("dataset.samples"), arrays_only, is_past(SAMPLING_SECONDS))
    except (OSError, UnsizedDataset) as error:
        unsized = _undecided(f"{written} cannot be sized: {reason(error)}", _STATE_IT)
        return None, (unsized,) if is_needed else ()
    if is_needed and not size.is_complete and not spec.value("dataset.samples"):
        return size, (_undecided(f"{written}: too many files to count in time", "set dataset.samples"),)
    return size, ()


def _undecided(text: str, fix: str) -> Note:
    return Note(f"{_KEY} {text}", fix, _KEY, is_undecided=True)


def _is_cached(spec: JobSpec) -> bool:
    return spec.value("dataset.cache") not in (None, "none")


def _is_stated(spec: JobSpec) -> bool:
    has_type = spec.value("dataset.sample_shape") and spec.value("dataset.dtype")
    return bool(spec.value("dataset.samples") and (spec.value("dataset.sample_bytes") or has_type))


def _is_batched(spec: JobSpec) -> bool:
    """Whether only the files can tell the size of the batches that workers queue."""
    shaped_by = ("loader.sample_shape", "dataset.sample_shape", "dataset.sample_bytes", "train.seq_len")
    return bool(spec.value("loader.num_workers")) and not any(map(spec.value, shaped_by))


def _tells_the_length(path: str, spec: JobSpec) -> bool:
    """Whether the run's length follows from one file. A folder takes too long to list for that alone."""
    is_open = spec.value("train.epochs") and not spec.value("train.steps") and not spec.value("dataset.samples")
    return bool(is_open) and os.path.isfile(path)


def _locate(written: str, folders: tuple[str, ...]) -> tuple[str, Pattern] | None:
    """A name that exists is taken literally, even with `[` or `*` in it."""
    for place in candidates(written, folders):
        if os.path.exists(place):
            return place, Pattern()
    root, pattern = split_pattern(written)
    roots = [place for place in candidates(root, folders) if os.path.isdir(place)] if pattern.parts else []
    if len(roots) > 1:
        roots = [place for place in roots if pattern.starts_in(place)] or roots
    return (roots[0], pattern) if roots else None


def _absent(written: str, spec: JobSpec, is_needed: bool) -> tuple[Note, ...]:
    if any(map(os.path.islink, candidates(written, spec.folders))):
        return (Note(f"{_KEY} {written} is a link that leads nowhere", "point the link at the data", _KEY),)
    names_a_folder = spec.settings[_KEY].source.name.endswith(("dir", "root", "folder")) and "://" not in written
    if names_a_folder or not _is_remote(written):
        fix = "check the path, unless the job stages it first"
        # A container has files of its own, and a guessed key may name no path at all.
        is_unsure = spec.scheduler in ("docker", "kubernetes") or spec.settings[_KEY].origin == "guessed"
        return (Note(f"{_KEY} {written} does not exist yet", fix, _KEY, is_undecided=is_unsure),)
    return (_undecided(f"{written} is not a local path, so it was not sized", _STATE_IT),) if is_needed else ()


def _is_remote(written: str) -> bool:
    """A URL, a Hub id such as `tatsu-lab/alpaca`, or names that a framework looks up."""
    if re.search(r"://|^pipe:|\{\d+\.\.\d+\}", written):
        return True
    first = written.partition("/")[0]
    if first.lower() in _DATA_FOLDERS or os.path.lexists(first) or written.rpartition(".")[2].lower() in FORMATS:
        return False
    return all(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(:[\w.-]+)?", name.strip()) for name in written.split(","))
