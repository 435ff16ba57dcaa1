"""Turning what the agent reports and what /proc shows into the `measured.*` values. Pure."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from preflight.measure.segments import Shared
from preflight.records.units import MiB

NOISE_BYTES = 4 * MiB  # a step or a rank-0 branch that takes less tells nothing
PASSING_BATCHES = 2.5  # one look at a busy queue can count both the batches that leave and those that replace them
GROWING_STEPS = 3  # in a row, after the second, which is the first with optimizer state

_LOADER_KEYS = ("num_workers", "prefetch_factor", "pin_memory", "persistent_workers", "start_method")


class Peak(NamedTuple):
    common: int = 0  # what every rank takes
    whole: int = 0  # with what only rank 0 is known to take

    def raised(self, common: int, whole: int) -> "Peak":
        return Peak(max(self.common, common), max(self.whole, whole))

    @property
    def first_rank(self) -> int:
        return self.whole - self.common if self.whole - self.common > NOISE_BYTES else 0


class Tally:
    def __init__(self, is_rank: bool) -> None:
        """`is_rank`: a launcher would start this process once per rank. Otherwise the script has yet to show it."""
        self.heard: dict[str, Any] = {}  # the agent's latest word on each subject
        self.now = 0
        self._is_rank = is_rank
        self._loader: Mapping[str, Any] = {}
        self._steps: list[int] = []
        self._setup = self._training = Peak()
        self._workers = self._batch = 0
        self._shared = self._last_shared = Shared()
        self._own = self._first_rank = self._floor = 0
        self._moved_at_start = 0

    @property
    def steps(self) -> int:
        return len(self._steps)

    @property
    def is_training(self) -> bool:
        return "training_from" in self.heard or bool(self._steps)

    def hear(self, message: Mapping[str, Any]) -> None:
        if "step" in message:
            self._steps.append(message["step_bytes"])
        if "loader" in message and not self._steps:  # the last one to start before a step feeds it
            self._loader = message["loader"]
        if "training_from" in message:
            self._moved_at_start = self.heard.get("moved_bytes", 0)
        if "spawned" in message:  # all that the parent has loaded may be shared with its ranks, or copied
            self._first_rank = max(self._own - self.heard.get("import_bytes", 0), 0)
            self._floor = self._own - self._first_rank
        self._batch = max(self._batch, message.get("batch_bytes", 0))
        self.heard |= message

    def see(self, own: int, children: int, shared: Shared) -> None:
        """One look at the rank's own RAM, at what its children add, and at their shared memory."""
        self.now = own + children + shared.segments + shared.files
        self._shared, self._last_shared = Shared(*map(max, self._shared, shared)), shared
        self._attribute(own)
        if self.is_training:
            self._training = self._training.raised(own - self._first_rank, own)
            self._workers = max(self._workers, children)
            return
        own -= self.heard.get("moved_bytes", 0)
        others = children + shared.segments
        common = own - self._first_rank + (others if self._loader.get("num_workers") else 0)  # others may be ranks
        is_rank = self._is_rank or "spawned" in self.heard or "world_size" in self.heard
        self._setup = self._setup.raised(common if is_rank else 0, own + others)

    def _attribute(self, own: int) -> None:
        """Growth under `if rank == 0:` is rank 0's alone, until the process is back down to what it held without it."""
        if self.heard.get("alone"):
            self._first_rank = max(self._first_rank + own - self._own, 0)
            self._floor = own - self._first_rank
        elif own:
            self._first_rank = max(min(self._first_rank, own - self._floor), 0)
        self._own = own or self._own

    def values(self) -> dict[str, int]:
        heard, loader, rank = self.heard, self._loader, self._training.common
        return {
            "import_bytes": heard.get("import_bytes", 0),
            "setup_bytes": self._setup.common,
            "rank_bytes": rank - self._step_bytes(),
            "step_bytes": self._step_bytes(),
            "worker_bytes": self._workers,
            "shm_bytes": self._segment_bytes(),
            "batch_bytes": self._batch,
            "shm_file_bytes": self._shared.files,
            "first_rank_setup_bytes": self._setup.first_rank,
            "first_rank_bytes": self._training.first_rank,
            "growth_bytes": self._growth(),
            "object_bytes": loader.get("object_bytes", 0),
            "samples": loader.get("samples", 0),
            "epoch_samples": loader.get("epoch_samples", 0),
            "gpu_allocated": heard.get("gpu_allocated", 0),
            "gpu_reserved": heard.get("gpu_reserved", 0),
        }

    def _step_bytes(self) -> int:
        """The part of the training peak that a GPU would have held."""
        if not self._training.common or self.heard.get("gpu_allocated"):
            return 0
        before = self.heard.get("training_from", 0) - self._moved_at_start
        held = max(self.heard.get("without_tensors", before) - self._first_rank, self.heard.get("import_bytes", 0), 1)
        return max(self._training.common - int(held), 0)

    def _segment_bytes(self) -> int:
        most, at_rest = self._shared.segments, self._last_shared.segments
        if "finished" in self.heard and most - at_rest <= PASSING_BATCHES * self._batch:
            return at_rest
        # A queue that /dev/shm refused is as long as the loader wanted it.
        queue = self._loader.get("num_workers", 0) * (self._loader.get("prefetch_factor") or 0) + 1
        was_refused = any(words in self.heard.get("error", "") for words in ("shared memory", "</torch_"))
        return max(most, queue * self._batch if was_refused else 0)

    def _growth(self) -> int:
        gains = [after - before for before, after in pairwise(self._steps[1:])]
        least = min(gains[len(gains) // 2 :] + gains[-GROWING_STEPS:]) if len(gains) >= GROWING_STEPS else 0
        return least if least > NOISE_BYTES else 0

    def loader_settings(self) -> dict[str, Any]:
        settings = {f"loader.{name}": self._loader.get(name) for name in _LOADER_KEYS}
        settings["train.batch_size"] = self._loader.get("batch_size")
        return {key: value for key, value in settings.items() if value is not None}
