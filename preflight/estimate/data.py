"""The sizes of a job's data: one cached copy of the dataset, and one batch."""

from math import prod

from preflight.estimate import names
from preflight.estimate.terms import times
from preflight.records.dataset import DatasetSize
from preflight.records.estimate import Gap, Range, Term
from preflight.records.job import Job
from preflight.records.sizes import Sizes
from preflight.records.units import DTYPE_BYTES, plural, size_text

FLOAT32_BYTES = 4
TOKEN_BYTES = 3 * 8  # input ids, attention mask and labels, each int64
# `x.float() / 255` on every sample strands freed temporaries in the heap: measured at 1.9 × the cache in one rank.
CONVERSION_HIGH = 2.0
RESIZED_LOW = 0.5  # of a square: only the longer side may be resized to it
TYPICAL_WORKERS = 4  # what `high` allows for where the job does not tell

_LOOSELY_COUNTED = ("JSON", "text")  # their lines or values need not be what the job calls a sample

UNSIZED_DATASET = Gap("the dataset", "set dataset.samples, and dataset.sample_bytes or dataset.sample_shape")
CACHED_SIZE = Gap("a sample's size in the cache", "set dataset.sample_bytes", "dataset.sample_bytes")
UNKNOWN_WORKERS = Gap("the loader's workers", "set loader.num_workers", "loader.num_workers")


def cache_size(job: Job, sizes: Sizes) -> Term | None:
    """Return one copy of the dataset as it is cached. Stated values win over sampled ones."""
    count = sample_count(job, sizes)
    sample = _cached_sample(job, sizes, count) if count else None
    if not count or sample is None:
        return None
    formula = f"{plural(count, 'sample')} × {size_text(sample.expected)}"
    unknown = None if job.dataset.sample_bytes else CACHED_SIZE
    return Term.of(names.CACHE, "data", sample * _count_doubt(job, sizes.dataset, count) * count, formula, unknown)


def cache_gaps(job: Job, sizes: Sizes) -> list[Gap]:
    """Return what keeps the cache from being sized."""
    is_partial = sizes.dataset and not sizes.dataset.is_complete and not job.dataset.samples
    return [UNSIZED_DATASET] if is_partial or cache_size(job, sizes) is None else []


def sample_count(job: Job, sizes: Sizes) -> int | None:
    """Count the samples of the dataset."""
    dataset, files = job.dataset, sizes.dataset
    if dataset.samples or files is None:
        return dataset.samples
    if not _is_flat(files):
        return files.samples
    if dataset.sample_bytes:
        return max(1, files.ram_bytes // dataset.sample_bytes)
    length = prod(dataset.sample_shape) if dataset.sample_shape else job.train.seq_len or 1
    return max(1, files.values // length)


def holds_arrays(job: Job, sizes: Sizes) -> bool:
    """Say whether the cache is known to be arrays or tensors, as opposed to Python objects."""
    files = sizes.dataset
    if job.dataset.sample_shape or (files and not files.touched_bytes):
        return True
    return bool(job.dataset.dtype and (files is None or files.values))


def batched_sample(job: Job, sizes: Sizes) -> Range | None:
    """Return one sample as the loader batches it. `low` is 0 unless it is known to be a tensor of that size."""
    loader, dataset, files = job.loader, job.dataset, sizes.dataset
    file_dtype = files.dtype if files else None
    if shape := loader.sample_shape or dataset.sample_shape:
        values, is_certain = prod(shape), True
    elif shape := job.model.input_shape:
        values, is_certain = prod(shape), False
    elif job.train.seq_len and not (files and files.format == "images"):
        return Range.around(job.train.seq_len * TOKEN_BYTES, low=0)
    elif dataset.sample_bytes:
        return Range.around(dataset.sample_bytes, low=0)
    elif files and files.samples and file_dtype:
        values, is_certain = round(files.values / files.samples), files.is_batched_as_is
    else:
        return None
    stated = loader.dtype or dataset.dtype
    size = _array_bytes(values, stated or file_dtype)
    if not stated:  # most scripts make float32 of any stored type
        floats = values * FLOAT32_BYTES
        size = Range(min(size.low, floats), size.expected, max(size.high, floats))
    return size if is_certain else size.uncertain()


def batch_bytes(job: Job, sizes: Sizes) -> Term | None:
    """Return one collated batch. Without `train.batch_size` it is DataLoader's default of one sample."""
    sample = batched_sample(job, sizes)
    if sample is None:
        return None
    return times(Term.of("batch", "data", sample), job.train.batch_size or 1, "sample")


def with_typical_workers(job: Job) -> Job | None:
    """Return the job with a typical number of loader workers, if nothing tells how many it has."""
    if job.origin("loader.num_workers") != "default" or job.is_certain("loader.num_workers"):
        return None
    return job.with_values({"loader.num_workers": TYPICAL_WORKERS})


def if_it_has_workers(terms: list[Term]) -> list[Term]:
    """Return the terms of typical workers as ones that only `high` counts."""
    return [term._replace(low=0, expected=0, formula="", unknown=UNKNOWN_WORKERS) for term in terms]


def _is_flat(files: DatasetSize) -> bool:
    """An array of one dimension, such as of tokens, which the script cuts into samples."""
    return files.dtype is not None and files.values == files.samples


def _count_doubt(job: Job, files: DatasetSize | None, count: int) -> Range:
    """How far the count may be off, where the count and a sample's size come from different sources."""
    if files is None:
        return Range.exact(1)
    is_loose, is_size_stated = files.format in _LOOSELY_COUNTED, job.dataset.sample_bytes or job.dataset.sample_shape
    if is_size_stated and not job.dataset.samples:
        return Range(0 if is_loose else max(0, 1 - files.error), 1, 1 + files.error)
    if is_loose and not is_size_stated:
        return Range(min(1, files.samples / count), 1, 1)
    return Range.exact(1)


def _cached_sample(job: Job, sizes: Sizes, count: int) -> Range | None:
    dataset, files = job.dataset, sizes.dataset
    if dataset.sample_bytes:
        return Range.exact(dataset.sample_bytes)
    file_dtype = files.dtype if files else None
    converted = CONVERSION_HIGH if file_dtype and dataset.dtype not in (None, file_dtype) else 1
    if dataset.sample_shape:
        return _array_bytes(prod(dataset.sample_shape), dataset.dtype or file_dtype) * Range(1, 1, converted)
    if files is None or not files.samples:
        return None
    count = count if _is_flat(files) else files.samples
    size = Range(files.low_bytes, files.ram_bytes, files.high_bytes) / count
    if dataset.dtype and files.values:
        expected = files.values / count * DTYPE_BYTES[dataset.dtype]
        scaled = size * (expected / size.expected)
        low = scaled.low if file_dtype else expected * max(0, 1 - files.error)
        size = Range(low, expected, max(expected * (1 + files.error) * converted, scaled.high))
    if not job.is_in_our_format and file_dtype and job.loader.sample_shape:
        # Someone else's script may cache them resized.
        return Range(min(size.low, RESIZED_LOW * prod(job.loader.sample_shape)), size.expected, size.high)
    return size


def _array_bytes(values: int, dtype: str | None) -> Range:
    """A type that nothing tells is taken for float32, and may be a byte."""
    if dtype:
        return Range.exact(values * DTYPE_BYTES[dtype])
    return Range(1, FLOAT32_BYTES, FLOAT32_BYTES) * values
