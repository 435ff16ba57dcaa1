"""The events of a run: all that the agent, inside the job's processes, tells the supervisor.

A record of `records/observations.py` may be an event too. The agent imports this file too, so it needs only
Python 3.8. Sizes are bytes, and RAM is anonymous memory.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..records import observations
from ..records.observations import BadIndex, DataScan, GpuPeak, Work


class ProcessStarted(NamedTuple):
    """A Python process has loaded the agent."""


class RankJoined(NamedTuple):
    """This process has become a rank."""

    inherited_bytes: int = 0  # the RAM that it shares with the parent that forked it


class RankSkipped(NamedTuple):
    """This process would have been a rank that is not watched, and has ended."""


class RankKilled(NamedTuple):
    """The first rank of this launcher died of a signal."""

    signal: int


class RankResigned(NamedTuple):
    """This process is no rank after all, as it starts ranks of its own."""


class RanksLaunched(NamedTuple):
    """This process starts the ranks of a node."""

    nproc: int
    start_method: str | None


class GroupCreated(NamedTuple):
    """The script has created its default process group."""

    backend: str  # the one that it asked for
    world_size: int
    timeout: float | None = None  # in seconds


class TorchImported(NamedTuple):
    """The script has imported torch."""

    ram_bytes: int  # of Python and torch alone
    has_cuda: bool  # torch is built for it
    has_gpu: bool  # a real or a virtual one


class TorchTooOld(NamedTuple):
    """The agent cannot watch this torch, and has ended the process."""

    version: str
    least: str
    is_for_virtual_gpu: bool


class ErrorRaised(NamedTuple):
    """An exception is ending this process."""

    text: str
    line: str | None = None  # of the user's code
    command: str = ""  # this process's own
    failed_child: str | None = None  # the command of a subprocess whose error this may only be passing on
    is_ours: bool = False  # it looks like a mistake of the agent's
    was_cut_short: bool = False  # it came of a loader that we ended early
    is_systems: bool = False  # it began as a lack of a file, of memory, of a connection or of a variable
    is_in_model: bool = False  # torch raised it in a forward or a backward pass
    follows_invented_value: bool = False  # one reached Python or became a shape since the last step ended
    is_name_set_elsewhere: bool = False  # a NameError, of a name that a branch which did not run would have set


class PathRead(NamedTuple):
    """The script has read a file, run a module or listed a folder of the user's."""

    path: str
    kind: str  # `file`, `module` or `folder`


class PathWritten(NamedTuple):
    """The script has replaced a file, or has made a folder or added to it."""

    path: str


class VariableRead(NamedTuple):
    """An environment variable was looked up."""

    name: str
    value: str | None
    by_user: bool  # by the user's own code, and not by a library


class LibrariesImported(NamedTuple):
    """The installed distributions that the script has imported so far."""

    versions: dict[str, str]


class ShmFileCreated(NamedTuple):
    """The script is about to create a path in /dev/shm."""

    path: str


class LoaderUsed(NamedTuple):
    """The script has turned to this DataLoader for its batches."""

    batch_size: int | None = None
    num_workers: int = 0
    prefetch_factor: int | None = None
    pin_memory: bool = False
    persistent_workers: bool = False
    start_method: str | None = None
    object_bytes: int = 0  # the dataset's Python objects, which forked workers copy
    samples: int = 0  # the dataset's length
    epoch_samples: int = 0  # how many of them this rank reads in an epoch


class BatchFetched(NamedTuple):
    """A loader's worker has made its first batch."""

    size: int


class BatchTimed(NamedTuple):
    """A loader, or one of its workers, has made one of its first batches."""

    dataset: str
    seconds: float  # of CPU time, without the agent's
    blocked_seconds: float  # waiting for a disk or a server


class StepRecorded(NamedTuple):
    """The mean of the steady steps so far."""

    work: Work | None  # on the virtual GPU
    seconds: float | None  # on a real one
    spread: float  # the largest of them over the smallest
    batches: dict[str, float]  # how many a step takes of each dataset
    handles_signals: bool  # those with which a scheduler announces the end


class EvaluationRecorded(NamedTuple):
    """An evaluation has been through one batch."""

    work: Work
    dataset: str


class TensorsMoved(NamedTuple):
    """The CPU, standing in for a GPU, now holds this much that the script meant for the card."""

    size: int


class TrainingBegan(NamedTuple):
    """The first step has begun."""

    ram_bytes: int
    time: float = 0.0  # of day


class StepEnded(NamedTuple):
    """An optimizer step is complete."""

    number: int
    ram_bytes: int


class StrategySeen(NamedTuple):
    """How the ranks share the model's state, as a value of `train.strategy`."""

    name: str


class GpuPeaks(NamedTuple):
    """The peaks of torch's allocator so far."""

    peaks: tuple[GpuPeak, ...]  # of each phase
    reserved: int
    step_peak: int  # of the forward and backward passes since the last of these events
    cudnn: str | None  # `convolution` or `recurrent`, if the model has such layers

    @property
    def highest(self) -> GpuPeak:
        """The peak of the fullest phase."""
        return max(self.peaks, key=lambda peak: peak.allocated)


class DeviceState(NamedTuple):
    """What only the virtual GPU knows about the run so far."""

    host_bytes: int = 0  # pinned and managed memory, which a real run holds in RAM and this one does not
    resident_bytes: int = 0  # the values that it keeps in RAM, and a real run does not
    ran_out: bool = False
    ran_out_at: str | None = None
    catches_out_of_memory: bool = False
    invented_reads: tuple[str, ...] = ()  # the lines that read a value which was made up
    early_invented_reads: tuple[str, ...] = ()  # those of them that may have decided how the job trains
    invented_shape_at: str | None = None
    has_guessed_sizes: bool = False  # of buffers that only NVIDIA's libraries can size
    may_vanish: int | None = 0  # the bytes whose shapes were invented or guessed; None if they could not be followed
    may_grow: int = 0  # how many more they may be
    unbounded_at: str | None = None  # the line at which an invented number became a size
    bad_index: BadIndex | None = None


class RamCounted(NamedTuple):
    """The RAM that a real run would hold, and this process only counts, has changed.

    Its peaks are too short to be polled, so each of these is also a look at the process.
    """

    counted_bytes: int
    ram_bytes: int  # with those
    meeting: int | None  # the ranks' next one; None in a process that is not itself a rank


class StoodIn(NamedTuple):
    """Something that the job would fetch or compile has been stood in for."""

    what: str


class RamWithoutTensors(NamedTuple):
    """A rank's RAM after its last step, without what a GPU would hold."""

    size: int


class BufferSearchBegan(NamedTuple):
    """The agent is looking through all objects, which takes RAM that is not the job's."""


class BufferSearchEnded(NamedTuple):
    """The search for buffers that are allocated and not yet written is over."""

    unfilled_bytes: int
    unshared_bytes: int  # the pages of forked workers that the search has copied


class Evaluated(NamedTuple):
    """The script has evaluated the model after a step."""


class Saved(NamedTuple):
    """The script has saved after a step."""


class FirstCardHeld(NamedTuple):
    """What a rank keeps on the first card that it sees."""

    reserved: int
    card: str  # as `CUDA_VISIBLE_DEVICES` names it


class FirstStepsEnded(NamedTuple):
    """The rehearsal is about to begin. It is answered once the loader's workers have filled their queues."""


class SaveEnded(NamedTuple):
    """All of one save is on the disk. It is answered with whether the next one should really happen too."""

    step: int
    saves_ahead: int  # roughly
    is_checkpoint: bool = True  # otherwise other numbered files were written, such as samples


class Jumped(NamedTuple):
    """The rehearsal has skipped steps or, in an evaluation, batches."""

    step: int
    skipped: int
    is_evaluation: bool = False


class BatchServed(NamedTuple):
    """The script gets a batch that a scan has picked out, or an epoch's last."""

    is_last: bool
    feeds_steps: bool


class ScanBegan(NamedTuple):
    """The agent is going through a dataset, which takes RAM that is not the job's."""


class ScanEnded(NamedTuple):
    """The scan is over."""

    scan: DataScan


class Progressed(NamedTuple):
    """How far the run has come, with all that was skipped."""

    step: int
    evaluations: int
    evaluation_batches: int
    saves: int
    save_every: int | None
    lost_lines: tuple[str, ...]  # conditions that jumps do not move
    clock_lines: tuple[str, ...]  # conditions on the time of day
    has_cut_a_stream: bool
    is_endless: bool
    step_seconds: float  # of the quickest real step


class PathSought(NamedTuple):
    """The script has looked for a file, or into a folder, as it would for a checkpoint."""

    path: str


class ScriptEnded(NamedTuple):
    """A rank that has trained is ending by itself, well or not."""


class Finished(NamedTuple):
    """This rank has done all that was asked, and holds still."""


class Message(NamedTuple):
    """An event, with the process that it happened in."""

    pid: int
    rank: int | None  # None in a launcher, and in a script that has yet to show its rank
    event: object


def encode(value: Any) -> Any:
    """Return a message, or any part of one, as JSON's types."""
    if hasattr(value, "_fields"):
        return {"type": type(value).__name__, "fields": [encode(field) for field in value]}
    if isinstance(value, dict):
        return {"items": {key: encode(item) for key, item in value.items()}}
    if isinstance(value, (tuple, list)):
        return [encode(item) for item in value]
    return value


def decode(data: Any) -> Any:
    """Return what `encode` was given, with tuples in place of lists."""
    if isinstance(data, list):
        return tuple(map(decode, data))
    if not isinstance(data, dict):
        return data
    if "items" in data:
        return {key: decode(item) for key, item in data["items"].items()}
    kind = globals().get(data["type"]) or getattr(observations, data["type"])
    return kind(*map(decode, data["fields"]))
