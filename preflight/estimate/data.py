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

_LOOSELY_COUNTED = ("JSON", "text")  # their lines or values need not be what the job calls a sample

UNSIZED_DATASET = Gap("the dataset", "set dataset.samples, and dataset.sample_bytes or dataset.sample_shape")


def cache_size(job: Job, sizes: Sizes) -> Term | None:
    """One copy of the dataset as it is cached. Stated values win over sampled ones."""
    count = sample_count(job, sizes)
    if not count or (sample := _cached_sample(job, sizes, count)) is None:
        return None
    low, expected, high = sample
    files = sizes.dataset
    is_loose = files is not None and files.format in _LOOSELY_COUNTED
    if files and _is_stated(job) and not job.dataset.samples:
        low, high = 0 if is_loose else low * max(0, 1 - files.error), high * (1 + files.error)
    elif files and is_loose and not _is_stated(job):
        low *= min(1, files.samples / count)
    formula = f"{plural(count, 'sample')} × {size_text(expected)}"
    return Term.of(names.CACHE, "data", Range(low, expected, high) * count, formula)


def cache_gaps(job: Job, sizes: Sizes) -> list[Gap]:
    is_partial = sizes.dataset and not sizes.dataset.is_complete and not job.dataset.samples
    return [UNSIZED_DATASET] if is_partial or cache_size(job, sizes) is None else []


def sample_count(job: Job, sizes: Sizes) -> int | None:
    dataset, files = job.dataset, sizes.dataset
    if dataset.samples or files is None:
        return dataset.samples
    if _is_flat(files):
        length = prod(dataset.sample_shape) if dataset.sample_shape else job.train.seq_len or 1
        return max(1, files.ram_bytes // dataset.sample_bytes if dataset.sample_bytes else files.values // length)
    return files.samples


def _is_flat(files: DatasetSize) -> bool:
    """An array of one dimension, such as of tokens, which the script cuts into samples."""
    return files.dtype is not None and files.values == files.samples


def holds_arrays(job: Job, sizes: Sizes) -> bool:
    """Whether the cache is known to be arrays or tensors, as opposed to Python objects."""
    files = sizes.dataset
    if job.dataset.sample_shape or (files and not files.touched_bytes):
        return True
    return bool(job.dataset.dtype and (files is None or files.values))


def _is_stated(job: Job) -> bool:
    return bool(job.dataset.sample_bytes or job.dataset.sample_shape)


def _cached_sample(job: Job, sizes: Sizes, count: int) -> tuple[float, float, float] | None:
    """Low, expected and high bytes."""
    dataset, files = job.dataset, sizes.dataset
    if dataset.sample_bytes:
        return dataset.sample_bytes, dataset.sample_bytes, dataset.sample_bytes
    file_dtype = files.dtype if files else None
    converted = CONVERSION_HIGH if file_dtype and dataset.dtype not in (None, file_dtype) else 1
    if dataset.sample_shape:
        least, size = _array_bytes(dataset.sample_shape, dataset.dtype or file_dtype)
        return least * (job.origin("dataset.sample_shape") != "guessed"), size, size * converted
    if files is None or not files.samples:
        return None
    count = count if _is_flat(files) else files.samples
    low, expected, high = (size / count for size in (files.low_bytes, files.ram_bytes, files.high_bytes))
    if dataset.dtype and files.values:
        stored, expected = expected, files.values / count * DTYPE_BYTES[dataset.dtype]
        low = low * expected / stored if file_dtype else expected * max(0, 1 - files.error)
        high = max(expected * (1 + files.error) * converted, high * expected / stored)
    if not job.spec.is_in_our_format and file_dtype and job.loader.sample_shape:
        low = min(low, RESIZED_LOW * prod(job.loader.sample_shape))  # someone else's script may cache them resized
    return low, expected, high


def _array_bytes(shape: tuple[int, ...], dtype: str | None) -> tuple[int, int]:
    """Low and expected. A type that nothing tells is taken for float32, and may be a byte."""
    values = prod(shape)
    return (values * DTYPE_BYTES[dtype],) * 2 if dtype else (values, values * FLOAT32_BYTES)


def batched_sample(job: Job, sizes: Sizes) -> Term | None:
    """One sample as the loader batches it. `low` is 0 unless it is known to be a tensor of that size."""
    loader, dataset, files = job.loader, job.dataset, sizes.dataset
    file_dtype = files.dtype if files else None
    if shape := loader.sample_shape or dataset.sample_shape:
        values = prod(shape)
        is_certain = bool(loader.sample_shape) or job.origin("dataset.sample_shape") != "guessed"
    elif job.train.seq_len and not (files and files.format == "images"):
        return Term.of("sample", "data", Range.around(job.train.seq_len * TOKEN_BYTES, low=0))
    elif dataset.sample_bytes:
        return Term.of("sample", "data", Range.around(dataset.sample_bytes, low=0))
    elif files and files.samples and file_dtype:
        values, is_certain = round(files.values / files.samples), files.is_batched_as_is
    else:
        return None
    stated = loader.dtype or dataset.dtype
    low, expected = _array_bytes((values,), stated or file_dtype)
    as_floats = expected if stated else values * FLOAT32_BYTES  # what most scripts make of any stored type
    is_certain = is_certain and job.is_certain("loader.sample_shape")
    return Term("sample", min(low, as_floats) if is_certain else 0, expected, max(expected, as_floats), kind="data")


def batch_bytes(job: Job, sizes: Sizes) -> Term | None:
    """One collated batch. Without `train.batch_size` it is DataLoader's default of one sample."""
    sample = batched_sample(job, sizes)
    return sample and times(sample, job.train.batch_size or 1, "sample")
