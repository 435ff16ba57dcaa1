"""Turning the agents' events, and what /proc shows, into what a node holds. Pure."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from preflight.records.measurement import HostUse
from preflight.records.units import MiB
from preflight.runner import events

NOISE_BYTES = 4 * MiB  # a step, or a difference between ranks, that takes less tells nothing
NOISE_SHARE = 0.05  # ranks that do the same still differ by this much
PASSING_BATCHES = 2.5  # one look at a busy queue can count both the batches that leave and those that replace them
GROWING_STEPS = 3  # in a row, after the second, which is the first with optimizer state
UNSTEADY_STEPS = 2  # the first lacks the optimizer's state, and DDP builds its buckets again in the second

_Event = TypeVar("_Event")


class RankSample(NamedTuple):
    """One rank's memory at one moment."""

    own: int  # the anonymous RAM of the process that trains
    children: int = 0  # what its other processes add
    segments: int = 0  # in /dev/shm, without those that an earlier rank holds too


class EventLog:
    """Events by their type, in the order in which they came."""

    def __init__(self) -> None:
        self._events: defaultdict[type, list[Any]] = defaultdict(list)

    def add(self, event: object) -> None:
        """Keep an event."""
        self._events[type(event)].append(event)

    def all(self, kind: type[_Event]) -> list[_Event]:
        """Return the events of this type."""
        return self._events[kind]

    def has(self, kind: type) -> bool:
        """Say whether there was an event of this type."""
        return bool(self._events[kind])

    def last(self, kind: type[_Event]) -> _Event | None:
        """Return the latest event of this type."""
        return next(reversed(self._events[kind]), None)


class RankStats(EventLog):
    """All that is known of one rank."""

    def __init__(self) -> None:
        super().__init__()
        self.loader: events.LoaderUsed | None = None  # the one that feeds the steps
        self.step_peaks: list[int] = []  # on the GPU, of the first steps, without an epoch's last
        self.now = self.setup_now = self.training_peak = self.workers = 0
        self.batch_bytes = 0  # the largest batch that a worker made
        self.setup_marks: dict[int, int] = {}  # the most that it held on its way to each meeting of the ranks
        self._last_sample = RankSample(0)
        self._has_last_batch = False
        self.has_picked_batch = False  # since its last step, it was given an epoch's last or one that a scan chose
        self.has_settled = False  # its workers have filled their queues, and the rehearsal goes on
        self._ram_by_step: list[int] = []
        self._most_segments = self._last_segments = self._moved_at_start = 0

    @property
    def steps(self) -> int:
        """How many optimizer steps it has completed."""
        return len(self._ram_by_step)

    @property
    def is_training(self) -> bool:
        """Whether it has begun its first step."""
        return self.has(events.TrainingBegan)

    @property
    def is_scanning(self) -> bool:
        """Whether the agent is going through its data."""
        return len(self.all(events.ScanBegan)) > len(self.all(events.ScanEnded))

    def on_event(self, event: object) -> None:
        """Take in an event from one of its processes."""
        self.add(event)
        if isinstance(event, events.LoaderUsed) and not self.steps:  # the last that is read before a step feeds it
            self.loader = event
        elif isinstance(event, events.TrainingBegan):
            self._moved_at_start = self._moved_bytes
        elif isinstance(event, events.BatchFetched):
            self.batch_bytes = max(self.batch_bytes, event.size)
        elif isinstance(event, events.StepEnded):
            self._ram_by_step.append(self._as_real(event.ram_bytes))
            is_plain = not (self._has_last_batch or self.has_settled or self.has(events.Evaluated))
            if is_plain and (peaks := self.last(events.GpuPeaks)) and self.steps > UNSTEADY_STEPS:
                self.step_peaks.append(peaks.step_peak)
            self._has_last_batch = self.has_picked_batch = False
        elif isinstance(event, events.BatchServed):
            self._has_last_batch |= event.is_last
            self.has_picked_batch = True
        elif isinstance(event, events.RamCounted) and event.meeting is not None:
            self.on_sample(self._last_sample._replace(own=event.ram_bytes))
            if not self.is_training:
                self.setup_marks[event.meeting] = max(self.setup_marks.get(event.meeting, 0), self.setup_now)

    @property
    def _moved_bytes(self) -> int:
        moved = self.last(events.TensorsMoved)
        return moved.size if moved else 0

    @property
    def buffer_search(self) -> events.BufferSearchEnded:
        """What the search for unfilled buffers found, which is nothing until it has ended."""
        return self.last(events.BufferSearchEnded) or events.BufferSearchEnded(0, 0)

    def _as_real(self, own: int) -> int:
        """Correct its RAM for what the virtual GPU adds and lacks, and for what it shares with a forking parent."""
        device = self.last(events.DeviceState) or events.DeviceState()
        joined = self.last(events.RankJoined) or events.RankJoined()
        return max(own - device.resident_bytes - joined.inherited_bytes, 0) + device.host_bytes

    def on_sample(self, sample: RankSample) -> None:
        """Take in one look at it."""
        if self.is_scanning or len(self.all(events.BufferSearchBegan)) > len(self.all(events.BufferSearchEnded)):
            return
        self._last_sample = sample
        own = self._as_real(sample.own)
        children = max(sample.children - self.buffer_search.unshared_bytes, 0)
        self.now = own + children + sample.segments
        self._most_segments = max(self._most_segments, sample.segments)
        if not self.has_settled:
            self._last_segments = sample.segments
        if self.is_training:
            self.training_peak = max(self.training_peak, own)
            self.workers = max(self.workers, children)
        else:
            self.setup_now = max(self.now - self._moved_bytes, 0)

    @property
    def step_bytes(self) -> int:
        """The part of its training peak that a GPU would have held."""
        began = self.last(events.TrainingBegan)
        if not began or not self.training_peak or self.has(events.GpuPeaks):
            return 0
        held = began.ram_bytes - self._moved_at_start
        if without_tensors := self.last(events.RamWithoutTensors):
            held = without_tensors.size
        return max(self.training_peak - max(self._as_real(held), 1), 0)

    @property
    def held_bytes(self) -> int:
        """The rest of its training peak."""
        return self.training_peak - self.step_bytes

    @property
    def segment_bytes(self) -> int:
        """What it keeps in /dev/shm."""
        loader = self.loader or events.LoaderUsed()
        is_settled = self._most_segments - self._last_segments <= PASSING_BATCHES * self.batch_bytes
        if (self.has_settled or self.has(events.Finished)) and is_settled:
            # With pinned memory the queue is elsewhere, but each batch still comes through here.
            return max(self._last_segments, self.batch_bytes)
        error = self.last(events.ErrorRaised)
        if error and ("shared memory" in error.text or "</torch_" in error.text):
            # A queue that /dev/shm refused is as long as the loader wanted it.
            queue = loader.num_workers * (loader.prefetch_factor or 0) + 1
            return max(self._most_segments, queue * self.batch_bytes)
        return self._most_segments

    @property
    def growth_bytes(self) -> int:
        """How much it grew with each of the last steps, unless a rehearsal follows that further."""
        gains = [after - before for before, after in pairwise(self._ram_by_step[1:])]
        if len(gains) < GROWING_STEPS or self.has_settled:
            return 0
        least = min(gains[len(gains) // 2 :] + gains[-GROWING_STEPS:])
        return least if least > NOISE_BYTES else 0


class RunStats(EventLog):
    """The node: its first and its last rank, and what lies outside all ranks. It has all events but the last rank's.

    What both ranks hold at the same moment is taken for every rank's, and the rest for one rank's alone.
    """

    def __init__(self, nproc: int) -> None:
        """`nproc` is the number of ranks that is expected, until the launcher shows it."""
        super().__init__()
        self.first, self.second = RankStats(), RankStats()
        self.shm_files = self.outside = 0
        self.sought_paths: set[str] = set()  # before the first step, whether they were there or not
        self._expected_nproc, self._highest_rank = nproc, 0
        self._setup = (0, 0)  # what each rank held, and rank 0 beyond that, when the node held the most
        self._setup_alone = 0  # rank 0's peak before its first step, while no second rank ran
        self._second_setup = self._launcher = 0
        self._paired = 0  # the most that both ranks held at once
        self._first_watched = self._first_alone = 0  # the most that rank 0 held with and without the second running

    @property
    def nproc(self) -> int:
        """The ranks on a node."""
        if launched := self.last(events.RanksLaunched):
            return launched.nproc
        if self._highest_rank:
            return self._highest_rank + 1
        return self._expected_nproc

    @property
    def has_gpu(self) -> bool:
        """Whether the script's torch has a GPU, real or virtual."""
        torch = self.last(events.TorchImported)
        return bool(torch and torch.has_gpu)

    def on_event(self, message: events.Message) -> None:
        """Take in an event from any process."""
        _, rank, event = message
        self._highest_rank = max(self._highest_rank, rank or 0)
        if rank is not None and not isinstance(event, events.RankSkipped):
            (self.second if rank else self.first).on_event(event)
        if not rank:
            self.add(event)
        if isinstance(event, events.PathSought) and not self.first.is_training:
            self.sought_paths.add(event.path)
        if isinstance(event, events.RamCounted):
            self._on_counted(rank, event)

    def _on_counted(self, rank: int | None, event: events.RamCounted) -> None:
        """Counting takes no time, so the ranks' peaks miss each other. Those between the same meetings would not."""
        if rank is None and not self.first.now:
            self._note_setup(0, event.ram_bytes)
        if event.meeting is None or event.meeting not in (self.second if rank else self.first).setup_marks:
            return
        first, second = (one.setup_marks.get(event.meeting, one.setup_now) for one in (self.first, self.second))
        if second:
            self._second_setup = max(self._second_setup, second)
            self._note_setup(min(first, second), max(first - second, 0))
        else:
            self._setup_alone = max(self._setup_alone, first)

    def on_sample(self, samples: Mapping[int, RankSample], outside: int, shm_files: int = 0) -> None:
        """Take in one look at the living ranks, and at the RAM of all other processes."""
        self.shm_files, self.outside = max(self.shm_files, shm_files), outside
        for rank, sample in samples.items():
            (self.first, self.second)[rank].on_sample(sample)
        if 0 not in samples:
            if not samples:  # nothing shows yet that this is one rank of several
                self._note_setup(0, outside)
            return
        self._launcher = outside
        first = self.first.setup_now
        if 1 not in samples:
            self._first_alone = max(self._first_alone, self.first.now)
            self._setup_alone = max(self._setup_alone, first)
            return
        second = self.second.setup_now
        self._second_setup = max(self._second_setup, second)
        self._paired = max(self._paired, min(self.first.now, self.second.now))
        self._first_watched = max(self._first_watched, self.first.now)
        self._note_setup(min(first, second), max(first - second, 0))

    def _note_setup(self, each: int, first: int) -> None:
        self._setup = max(self._setup, (each, first), key=self._on_the_node)

    def _on_the_node(self, setup: tuple[int, int]) -> int:
        return self.nproc * setup[0] + setup[1]

    def host_use(self) -> HostUse:
        """Return what the node has held in RAM and /dev/shm."""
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
        torch, loader = self.last(events.TorchImported), first.loader or events.LoaderUsed()
        unfilled = second.buffer_search.unfilled_bytes
        return HostUse(
            import_bytes=torch.ram_bytes if torch else 0,
            setup_bytes=each_setup,
            first_rank_setup_bytes=_beyond_noise(first_setup, each_setup),
            other_rank_setup_bytes=_beyond_noise(self._second_setup - each_setup, each_setup),
            rank_bytes=held,
            first_rank_bytes=_beyond_noise(first.held_bytes - held, held),
            other_rank_bytes=_beyond_noise(second.held_bytes - held, held),
            paired_bytes=self._paired if is_unpaired else None,
            launcher_bytes=self._launcher,
            step_bytes=(first.step_bytes + second.step_bytes) // 2,
            worker_bytes=(first.workers + second.workers) // 2,
            shm_bytes=segments,
            shm_file_bytes=self.shm_files + shm_once,
            batch_bytes=first.batch_bytes,
            unfilled_bytes=unfilled,
            first_rank_unfilled_bytes=max(first.buffer_search.unfilled_bytes - unfilled, 0),
            growth_bytes=max(first.growth_bytes, second.growth_bytes),
            object_bytes=loader.object_bytes,
            samples=loader.samples,
            epoch_samples=loader.epoch_samples,
        )


def _beyond_noise(size: int, each: int) -> int:
    return size if size > max(NOISE_BYTES, NOISE_SHARE * each) else 0
