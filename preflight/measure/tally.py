"""Turning what the agents report, and what /proc shows, into the host's side of a measurement. Pure."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from preflight.records.units import MiB

NOISE_BYTES = 4 * MiB  # a step, or a difference between ranks, that takes less tells nothing
NOISE_SHARE = 0.05  # ranks that do the same still differ by this much
PASSING_BATCHES = 2.5  # one look at a busy queue can count both the batches that leave and those that replace them
GROWING_STEPS = 3  # in a row, after the second, which is the first with optimizer state


class RankLook(NamedTuple):
    """One rank's memory at one moment."""

    own: int  # the anonymous RAM of the process that trains
    children: int = 0  # what its other processes add
    segments: int = 0  # in /dev/shm, without those that an earlier rank holds too


class RankTally:
    """All that is known of one rank."""

    def __init__(self) -> None:
        self.heard: dict[str, Any] = {}  # its latest word on each subject
        self.loader: Mapping[str, Any] = {}
        self.gpu_reports: list[Mapping[str, Any]] = []  # at each step before an evaluation
        self.now = self.setup_now = self.training_peak = self.workers = 0
        self._steps: list[int] = []
        self._batch = self._most_segments = self._last_segments = self._moved_at_start = 0

    @property
    def steps(self) -> int:
        """How many optimizer steps it has completed."""
        return len(self._steps)

    @property
    def is_training(self) -> bool:
        """Whether it has begun its first step."""
        return "training_from" in self.heard

    @property
    def batch_bytes(self) -> int:
        """The largest batch that a worker made."""
        return self._batch

    def hear(self, message: Mapping[str, Any]) -> None:
        """Take in a message from one of its processes."""
        if "loader" in message and not self._steps:  # the last one that is read before a step feeds it
            self.loader = message["loader"]
        if "training_from" in message:
            self._moved_at_start = self.heard.get("moved_bytes", 0)
        self._batch = max(self._batch, message.get("batch_bytes", 0))
        self.heard |= message
        if "step" in message:
            self._steps.append(self._as_real(message["step_bytes"]))
            if "gpu" in message and "evaluated" not in self.heard:
                self.gpu_reports.append(message["gpu"])

    def _as_real(self, own: int) -> int:
        """Correct its RAM for what the virtual GPU adds and lacks, and for what it shares with a forking parent."""
        device = self.heard.get("device", {})
        not_its_own = device.get("resident_bytes", 0) + self.heard.get("inherited_bytes", 0)
        return int(max(own - not_its_own, 0) + device.get("host_bytes", 0))

    def see(self, look: RankLook) -> None:
        """Take in one look at it."""
        if self.heard.get("is_searching"):
            return
        own, children = self._as_real(look.own), max(look.children - self.heard.get("unshared_bytes", 0), 0)
        self.now = own + children + look.segments
        self._most_segments, self._last_segments = max(self._most_segments, look.segments), look.segments
        if self.is_training:
            self.training_peak, self.workers = max(self.training_peak, own), max(self.workers, children)
        else:
            self.setup_now = max(self.now - self.heard.get("moved_bytes", 0), 0)

    @property
    def step_bytes(self) -> int:
        """The part of its training peak that a GPU would have held."""
        if not self.training_peak or "gpu" in self.heard:
            return 0
        held = self.heard.get("without_tensors", self.heard["training_from"] - self._moved_at_start)
        return max(self.training_peak - max(self._as_real(held), 1), 0)

    @property
    def held_bytes(self) -> int:
        """The rest of its training peak."""
        return self.training_peak - self.step_bytes

    @property
    def segment_bytes(self) -> int:
        """What it keeps in /dev/shm."""
        if "finished" in self.heard and self._most_segments - self._last_segments <= PASSING_BATCHES * self._batch:
            # With pinned memory the queue is elsewhere, but each batch still comes through here.
            return max(self._last_segments, self._batch if self.loader.get("pin_memory") else 0)
        if not any(words in self.heard.get("error", "") for words in ("shared memory", "</torch_")):
            return self._most_segments
        # A queue that /dev/shm refused is as long as the loader wanted it.
        queue: int = self.loader.get("num_workers", 0) * (self.loader.get("prefetch_factor") or 0) + 1
        return max(self._most_segments, queue * self._batch)

    @property
    def growth_bytes(self) -> int:
        """How much it still grew with each of the last steps."""
        gains = [after - before for before, after in pairwise(self._steps[1:])]
        if len(gains) < GROWING_STEPS:
            return 0
        least = min(gains[len(gains) // 2 :] + gains[-GROWING_STEPS:])
        return least if least > NOISE_BYTES else 0


class Tally:
    """The node: its first two ranks, and the processes outside all ranks.

    What both ranks hold at the same moment is taken for every rank's, and the rest for one rank's alone.
    """

    def __init__(self, nproc: int) -> None:
        """`nproc` is the number of ranks that is expected, until the launcher shows it."""
        self.first, self.second = RankTally(), RankTally()
        self.heard: dict[str, Any] = {}  # the latest word on each subject from any process
        self.errors: list[Mapping[str, Any]] = []  # in order, apart from the second rank's
        self.shm_files = self.outside = 0
        self._expected_nproc, self._highest_rank = nproc, 0
        self._setup = (0, 0)  # what each rank held, and rank 0 beyond that, when the node held the most
        self._setup_alone = 0  # rank 0's peak before its first step, while no second rank ran
        self._second_setup = self._launcher = 0
        self._paired = 0  # the most that both ranks held at once
        self._first_watched = self._first_alone = 0  # the most that rank 0 held with and without the second running

    @property
    def nproc(self) -> int:
        """The ranks on a node."""
        if "nproc" in self.heard:
            return int(self.heard["nproc"])
        return self._highest_rank + 1 if self._highest_rank else self._expected_nproc

    def hear(self, message: Mapping[str, Any]) -> None:
        """Take in a message from any process."""
        rank = message["rank"]
        self._highest_rank = max(self._highest_rank, rank or 0)
        if rank in (0, 1):
            (self.first, self.second)[rank].hear(message)
        if not rank:
            self.heard |= message
            if "error" in message:
                self.errors.append(message)

    def see(self, looks: Mapping[int, RankLook], outside: int, shm_files: int = 0) -> None:
        """Take in one look at the living ranks, and at the RAM of all other processes."""
        self.shm_files, self.outside = max(self.shm_files, shm_files), outside
        for rank, look in looks.items():
            (self.first, self.second)[rank].see(look)
        if 0 not in looks:
            if not looks:  # nothing shows yet that this is one rank of several
                self._see_setup(0, outside)
            return
        self._launcher = outside
        first = self.first.setup_now
        if 1 not in looks:
            self._first_alone = max(self._first_alone, self.first.now)
            self._setup_alone = max(self._setup_alone, first)
            return
        second = self.second.setup_now
        self._second_setup = max(self._second_setup, second)
        self._paired = max(self._paired, min(self.first.now, self.second.now))
        self._first_watched = max(self._first_watched, self.first.now)
        self._see_setup(min(first, second), max(first - second, 0))

    def _see_setup(self, each: int, first: int) -> None:
        self._setup = max(self._setup, (each, first), key=self._on_the_node)

    def _on_the_node(self, setup: tuple[int, int]) -> int:
        return self.nproc * setup[0] + setup[1]

    def values(self) -> dict[str, Any]:
        """Return the fields of a `Measurement` that tell of RAM and /dev/shm."""
        first = self.first
        has_pair = self.second.training_peak > 0 and self.second.steps >= min(first.steps, 1)
        second = self.second if has_pair else first
        each_setup, first_setup = self._setup
        grew_alone = _beyond_noise(self._first_alone - self._first_watched, self._first_watched) > 0
        if grew_alone or not self._first_watched:  # otherwise the second rank has shown whether it takes as much
            each_setup, first_setup = max(self._setup, (self._setup_alone, 0), key=self._on_the_node)
        if self.nproc == 1:
            each_setup, first_setup = each_setup + first_setup, 0
        is_unpaired = self.nproc > 1 and not has_pair and (first.is_training or grew_alone)
        held = min(first.held_bytes, second.held_bytes)
        segments = (first.segment_bytes + second.segment_bytes) // 2
        shm_once = first.segment_bytes - second.segment_bytes
        if shm_once > PASSING_BATCHES * first.batch_bytes + NOISE_BYTES:
            segments = second.segment_bytes
        else:
            shm_once = 0
        return {
            "import_bytes": self.heard.get("import_bytes", 0),
            "setup_bytes": each_setup,
            "first_rank_setup_bytes": _beyond_noise(first_setup, each_setup),
            "other_rank_setup_bytes": _beyond_noise(self._second_setup - each_setup, each_setup),
            "rank_bytes": held,
            "first_rank_bytes": _beyond_noise(first.held_bytes - held, held),
            "other_rank_bytes": _beyond_noise(second.held_bytes - held, held),
            "paired_bytes": self._paired if is_unpaired else None,
            "launcher_bytes": self._launcher,
            "step_bytes": (first.step_bytes + second.step_bytes) // 2,
            "worker_bytes": (first.workers + second.workers) // 2,
            "shm_bytes": segments,
            "shm_file_bytes": self.shm_files + shm_once,
            "batch_bytes": first.batch_bytes,
            "unfilled_bytes": second.heard.get("unfilled", 0),
            "first_rank_unfilled_bytes": max(first.heard.get("unfilled", 0) - second.heard.get("unfilled", 0), 0),
            "growth_bytes": max(first.growth_bytes, second.growth_bytes),
            **{name: first.loader.get(name, 0) for name in ("object_bytes", "samples", "epoch_samples")},
        }


def _beyond_noise(size: int, each: int) -> int:
    return size if size > max(NOISE_BYTES, NOISE_SHARE * each) else 0
