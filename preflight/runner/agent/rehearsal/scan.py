"""Going through a loader's data for the batches that a rehearsal must not skip. It runs in a forked child."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import sys
import time
from typing import Any, Iterator, Mapping, NamedTuple

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterableDataset, TensorDataset
from torch.utils.data._utils import worker
from torch.utils.data.dataloader import _DatasetKind

from ....records.observations import DataScan
from ..channel import in_folder, mute
from ..memory import anonymous_bytes

ALIKE_SECONDS = 1.0  # of CPU time, where all samples so far are the same size
VARYING_SECONDS = 15.0
MOST_GROWTH_BYTES = 512 * 2**20
MOST_INDICES = 3_000_000
LARGEST_KEPT = 3  # in rising order, as the run may end before the last of them
MOST_EXTREMES = 3
TIES_OF_A_CAP = 3  # so many samples of the very largest size show that something cuts them to it

_LABEL_TYPES = (torch.int64, torch.int32, torch.int16)


class Found(NamedTuple):
    """What a scan gives the loader's feed."""

    summary: DataScan
    length: int | None  # the batches of an epoch, where the scan came to their end
    batches: dict[int, bytes]  # pickled, by their place in the epoch
    last: bytes | None  # the epoch's last batch


class Unmade(NamedTuple):
    """A batch that the scan could not make, and that the script's own process may: a fork cannot use CUDA."""

    parts: Any


def make_batch(iterator: Any, parts: Any) -> Any:
    """Make a batch of a stream's samples, or of another dataset's indices."""
    if isinstance(iterator._dataset, IterableDataset):
        return iterator._collate_fn(parts)
    return _fetcher(iterator, iterator._collate_fn).fetch(parts)


def _fetcher(it: Any, collate: Any) -> Any:
    return _DatasetKind.create_fetcher(it._dataset_kind, it._dataset, it._auto_collation, collate, it._drop_last)  # type: ignore[no-untyped-call]


class _Sizes:
    """Ranks the batches as they pass: by their padded size, by their sum, and by their highest and lowest labels."""

    def __init__(self) -> None:
        self.samples = self.largest = self.ties = 0
        self.vary = False
        self.wanted: dict[str, list[tuple[float, int, Any]]] = {}  # each record so far: its score, place and batch

    def add(self, place: int, batch: Any, sizes: list[int], labels: Mapping[str, int]) -> None:
        if not sizes:
            return
        largest = max(sizes)
        self.vary = self.vary or min(sizes) != largest or (self.samples > 0 and largest != self.largest)
        if largest >= self.largest:
            self.ties = sizes.count(largest) + (self.ties if largest == self.largest else 0)
        self.samples, self.largest = self.samples + len(sizes), max(self.largest, largest)
        scores = {"padded": len(sizes) * largest, "squared": len(sizes) * largest**2, "sum": sum(sizes), **labels}
        for name, score in scores.items():
            records = self.wanted.setdefault(name, [])
            if not records or score > records[-1][0]:
                records[:] = [*records[-(LARGEST_KEPT - 1) :], (score, place, batch)]

    def chosen(self) -> dict[int, Any]:
        """Return the batches to serve, by place."""
        records = []
        if self.vary:
            records += [*self.wanted["padded"], self.wanted["squared"][-1], self.wanted["sum"][-1]]
        extremes = [found[-1] for name, found in self.wanted.items() if name.startswith(("highest", "lowest"))]
        records += [record for record in extremes if record[1] > 0][:MOST_EXTREMES]  # the first is like any other
        return {place: batch for _, place, batch in records}


def scan(iterator: Any, world_size: int) -> Found | None:
    """Scan an epoch of this iterator's loader in a child, which leaves the dataset as it is. None if that died."""
    path = in_folder(f"scan-{os.getpid()}")
    with _file_positions_kept():
        child = os.fork()
        if not child:
            try:
                mute()
                with open(path, "wb") as file:
                    pickle.dump(tuple(_Scanner(iterator, world_size).run()), file)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitpid(child, 0)[1]
    if status:
        return None
    with open(path, "rb") as file:
        os.unlink(path)
        return Found(*pickle.load(file))


@contextlib.contextmanager
def _file_positions_kept() -> Iterator[None]:
    """A child shares the position of each open file, and a dataset may be reading from one."""
    positions = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    try:
        yield
    finally:
        for descriptor, position in positions.items():
            with contextlib.suppress(OSError):
                os.lseek(descriptor, position, os.SEEK_SET)


class _Scanner:
    def __init__(self, iterator: Any, world_size: int) -> None:
        torch.set_num_threads(1)
        self._iterator, self._dataset, self._world_size = iterator, iterator._dataset, world_size
        self._sizes = _Sizes()
        self._failing: dict[int, Any] = {}
        self._has_end = False
        self._started, self._ram = time.process_time(), [(0, anonymous_bytes())]

    def run(self) -> Found:
        is_stream = isinstance(self._dataset, IterableDataset)
        found = self._scan_stream() if is_stream else self._scan_indices()
        sizes = self._sizes
        summary = found.summary._replace(
            scanned=min(sizes.samples, found.summary.samples or sizes.samples),
            sizes_vary=sizes.vary,
            is_capped=sizes.ties >= TIES_OF_A_CAP,
            kept_bytes=self._kept_by_each_sample(),
        )
        return found._replace(summary=summary)

    def _become_worker(self, number: int) -> None:
        """A dataset may ask which worker it is in, and may need the loader's `worker_init_fn`."""
        if workers := self._iterator._num_workers:
            worker._worker_info = worker.WorkerInfo(id=number, num_workers=workers, seed=0, dataset=self._dataset)
            if initialize := self._iterator._worker_init_fn:
                initialize(number)

    def _must_stop(self, total: int | None) -> bool:
        """Stop early where the samples are alike, or where the end is out of reach anyway."""
        seconds, ram = time.process_time() - self._started, anonymous_bytes()
        self._ram.append((self._sizes.samples, ram))
        if ram - self._ram[0][1] > MOST_GROWTH_BYTES or seconds > VARYING_SECONDS:
            return True
        if seconds < ALIKE_SECONDS:
            return False
        needed = seconds * total / max(self._sizes.samples, 1) if total else 0
        if not self._sizes.vary or self._sizes.ties >= TIES_OF_A_CAP:
            return seconds > 3 * ALIKE_SECONDS or needed > 3 * ALIKE_SECONDS
        return needed > VARYING_SECONDS and seconds > VARYING_SECONDS / 4

    def _kept_by_each_sample(self) -> int:
        """Return how fast RAM grew in the slower of the scan's last two thirds, as a cache that fills makes it."""
        if len(self._ram) < 6:
            return 0
        third, two_thirds, end = self._ram[len(self._ram) // 3], self._ram[2 * len(self._ram) // 3], self._ram[-1]
        rates = [(b[1] - a[1]) // max(b[0] - a[0], 1) for a, b in ((third, two_thirds), (two_thirds, end))]
        return max(min(rates), 0) if end[1] - third[1] > 8 * 2**20 else 0

    def _scan_stream(self) -> Found:
        """Each worker goes through its own part, so all are read in turn."""
        it, place, last = self._iterator, 0, None
        total = len(self._dataset) if hasattr(self._dataset, "__len__") else None
        for number in range(it._num_workers or 1):
            self._become_worker(number)
            fetcher = _fetcher(self._iterator, lambda samples: samples)
            for indices in it._index_sampler:
                try:
                    samples = fetcher.fetch(indices)
                except StopIteration:
                    break
                self._add(place, samples, samples)
                place, last = place + 1, samples
                if self._must_stop(total):
                    return Found(DataScan(total), None, self._collated(self._sizes.chosen()), None)
        batches = self._collated(self._sizes.chosen())
        last_batch = self._collated({0: last}).get(0) if place else None
        return Found(DataScan(self._sizes.samples, is_whole=True), place, batches, last_batch)

    def _add(self, place: int, batch: Any, samples: Any) -> None:
        samples = samples if self._iterator._auto_collation and isinstance(samples, list) else [samples]
        labels: dict[str, int] = {}
        self._sizes.add(place, batch, [_size_of(sample, "", labels) for sample in samples], labels)

    def _scan_indices(self) -> Found:
        it = self._iterator
        self._become_worker(0)
        total = len(self._dataset)
        most = min(MOST_INDICES, 2 * total) // (getattr(it._index_sampler, "batch_size", None) or 1) + 1
        order = list(itertools.islice(it._index_sampler, most + 1))  # an epoch of its own, as the real one has begun
        self._has_end = len(order) <= most
        is_whole = self._scan_table(order) or self._scan_samples(order, total)
        chosen = {**self._sizes.chosen(), **self._failing}
        if is_whole and self._sizes.vary and self._world_size > 1 and len(order) > 2:
            is_whole = self._add_other_ranks_largest(order, chosen, total)
        last = self._collated({0: order[-1]}).get(0) if order and self._has_end else None
        return Found(DataScan(total, is_whole=is_whole), None, self._collated(chosen), last)

    def _scan_samples(self, order: list[Any], total: int) -> bool:
        fetcher = _fetcher(self._iterator, lambda samples: samples)
        share = total // self._world_size
        drawn: set[object] = set()
        for place, indices in enumerate(order):
            try:
                self._add(place, indices, fetcher.fetch(indices))
            except Exception:  # the script is to meet this error itself
                self._failing[place] = indices
                return False
            if not self._has_end and self._iterator._auto_collation:  # a sampler that starts again by itself
                drawn.update(index for index in indices if isinstance(index, int))
                if len(drawn) >= share:
                    return True
            if place < len(order) - 1 and self._must_stop(share):
                return False
        return self._has_end

    def _scan_table(self, order: list[Any]) -> bool:
        """Size all samples at once, where the dataset's own layout allows it."""
        columns = _columns(self._dataset) if self._iterator._auto_collation else None
        if columns is None or not self._has_end:
            return False
        sizes, labels = columns
        for place, indices in enumerate(order):
            extremes = {name: max(values[index] for index in indices) for name, values in labels.items()}
            self._sizes.add(place, indices, [sizes[index] for index in indices], extremes)
        return True

    def _add_other_ranks_largest(self, order: list[Any], chosen: dict[int, Any], total: int) -> bool:
        """Put the largest sample of all into a batch, since some rank draws it. Say whether that could be found."""
        drawn = {index for indices in order for index in indices} if self._iterator._auto_collation else set()
        is_split_evenly = abs(len(drawn) * self._world_size - total) <= 2 * self._world_size * len(order[0] or ())
        if not drawn or not is_split_evenly or len(set(map(len, order[:-1]))) > 1:
            return len(drawn) >= total
        columns, others = _columns(self._dataset), {}
        for index in range(total):
            if index not in drawn:
                others[index] = columns[0][index] if columns else _size_of(self._dataset[index], "", {})
                if not columns and not index % 64 and time.process_time() - self._started > VARYING_SECONDS:
                    return False
        self._sizes.samples += len(others)
        largest = max(others, key=others.__getitem__, default=None)
        if largest is not None and others[largest] > self._sizes.largest:
            place = next((at for at in range(len(order) - 2, 0, -1) if at not in chosen), 0)
            chosen[place] = [largest, *order[place][1:]]
            try:
                make_batch(self._iterator, chosen[place])
            except Exception:  # the sampler puts only samples of one shape together
                chosen[place] = [largest] * len(order[place])
        return True

    def _collated(self, batches: Mapping[int, Any]) -> dict[int, bytes]:
        pickled = {}
        for place, parts in batches.items():
            try:
                batch = make_batch(self._iterator, parts)
            except Exception as error:
                batch = Unmade(parts)
                if self._iterator._num_workers and "CUDA" not in str(error):
                    batch = ExceptionWrapper(where="in DataLoader worker process 0")  # type: ignore[no-untyped-call]
            with contextlib.suppress(Exception):  # a batch that cannot be pickled is left to come by itself
                pickled[place] = pickle.dumps(batch)
        return pickled


def _size_of(value: Any, field: str, labels: dict[str, int]) -> int:
    """Count a sample's elements, and note in `labels` its highest and, negated, its lowest whole numbers."""
    if isinstance(value, Mapping):
        return sum(_size_of(part, f"{field}.{name}", labels) for name, part in value.items())
    if isinstance(value, (list, tuple)) and not (len(value) > 4 and isinstance(value[0], (int, float))):
        return sum(_size_of(part, f"{field}.{min(at, 4)}", labels) for at, part in enumerate(value))
    if type(value) is int:
        _note_labels(field, value, value, labels)
    elif isinstance(value, torch.Tensor) and value.dtype in _LABEL_TYPES and value.numel():
        _note_labels(field, int(value.min()), int(value.max()), labels)
    if hasattr(value, "shape"):
        return int(torch.Size(value.shape).numel())
    if hasattr(value, "width") and hasattr(value, "height"):  # an image that is not decoded yet
        return int(value.width * value.height)
    return len(value) if isinstance(value, (list, tuple, str, bytes)) else 1


def _note_labels(field: str, lowest: int, highest: int, labels: dict[str, int]) -> None:
    labels[f"highest{field}"] = max(labels.get(f"highest{field}", highest), highest)
    if lowest < 0:
        labels[f"lowest{field}"] = max(labels.get(f"lowest{field}", 0), -lowest)


def _columns(dataset: Any) -> tuple[Any, dict[str, list[int]]] | None:
    """Return each sample's size and highest labels, for a dataset of tensors or an Arrow table with no transform."""
    if type(dataset) is TensorDataset or type(dataset) is torch.Tensor:
        tensors = getattr(dataset, "tensors", [dataset])
        if not all(tensor.is_cpu for tensor in tensors):
            return None
        whole = [tensor.reshape(len(tensor), -1) for tensor in tensors if tensor.dtype in _LABEL_TYPES]
        return [1] * len(dataset), {f"highest{at}": one.amax(1).tolist() for at, one in enumerate(whole)}
    datasets = sys.modules.get("datasets")
    if datasets and type(dataset) is getattr(datasets, "Dataset", None) and dataset.format["type"] != "custom":
        return _arrow_columns(dataset)
    return None


def _arrow_columns(dataset: Any) -> tuple[Any, dict[str, list[int]]] | None:
    arrow, compute = sys.modules["pyarrow"], __import__("pyarrow.compute").compute
    rows = None if dataset._indices is None else dataset._indices.column(0).to_numpy()
    sizes, labels = 0, {}
    for name in dataset.format["columns"]:
        column = dataset.data.table.column(name)
        kind = column.type
        if arrow.types.is_integer(kind):
            labels[f"highest.{name}"] = column.fill_null(0).to_numpy()
        elif arrow.types.is_string(kind) or arrow.types.is_large_string(kind):
            sizes = sizes + compute.binary_length(column).fill_null(0).to_numpy()
        elif hasattr(kind, "value_type") and arrow.types.is_primitive(kind.value_type):
            sizes = sizes + compute.list_value_length(column).fill_null(0).to_numpy()
        elif not arrow.types.is_primitive(kind):
            return None
    if isinstance(sizes, int):
        return None
    if rows is not None:
        sizes, labels = sizes[rows], {name: values[rows] for name, values in labels.items()}
    return sizes.tolist(), {name: values.tolist() for name, values in labels.items()}
