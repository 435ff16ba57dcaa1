"""What `preflight measure` saw of a job. The fields are the keys of its file: add to them, and never rename one."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, field, fields
from typing import Annotated, Any

from preflight.records.fieldtypes import Size
from preflight.records.keys import KEYS
from preflight.records.record import record
from preflight.records.source import Source
from preflight.records.spec import Setting

MEASURED_SCHEMA = 1
PREFIX = "measured."  # of its keys in a job file, in `--set` and in the JSON report
THE_RUN = Source("measurement", "the run")  # of a measurement that has just been taken

JobValues = Annotated[Mapping[str, Any], "job keys"]
_NOT_STORED = {"is_stored": False}
_WATCHED_SECTIONS = ("model.", "models.", "generation.", "train.", "optimizer.", "dataset.", "loader.")


def is_watched(key: str) -> bool:
    """Say whether a measurement depends on this job key."""
    if key in ("launch.nproc", "launch.nnodes"):
        return True
    return key.startswith(_WATCHED_SECTIONS) and not KEYS[key].keeps_measurement


@record
class GpuModel:
    """One model's weights on the GPU."""

    _: KW_ONLY
    name: str = ""  # of its class
    size: Size = 0
    is_trained: bool = False


@record
class GpuPeak:
    """What torch held on one GPU at the fullest moment of one phase."""

    _: KW_ONLY
    phase: str = ""  # `setup`, `forward`, `backward`, `optimizer` or `evaluation`
    line: str | None = None  # of the user's code: `train.py:42`
    batch_size: int | None = None  # of the run that showed it
    models: tuple[GpuModel, ...] = ()
    gradients: Size = 0
    optimizer: Size = 0
    activations: Size = 0  # what grows with the batch
    other: Size = 0  # buckets, gathered weights, workspaces and the optimizer's temporaries

    @property
    def allocated(self) -> int:
        """All of it."""
        weights = sum(model.size for model in self.models)
        return weights + self.gradients + self.optimizer + self.activations + self.other


@record
class Death:
    """How the script ended before its steps were done, with the explanation of its output."""

    _: KW_ONLY
    error: str = ""  # `ModuleNotFoundError: No module named 'timm'`
    line: str | None = None  # of the user's code
    cause: str | None = None  # as `preflight explain` words it
    fixes: tuple[str, ...] = ()
    is_certain: bool = False  # nothing that `measure` stands in for can be to blame
    is_import: bool = False  # so it is certain only of the environment in which the script ran
    is_ours: bool = False  # the virtual GPU or the agent lacks something


@record
class Measurement:
    """One run of the script. A size that was not seen is 0."""

    _: KW_ONLY
    schema: int = MEASURED_SCHEMA
    finished: bool = False  # the script did its steps; otherwise the sizes are lower bounds
    steps: int = 0  # of the optimizer
    evaluated: bool = False  # the run went through an evaluation
    saved: bool = False  # and through a save
    death: Death | None = None

    # Host RAM and /dev/shm, of one rank unless a comment says otherwise.
    import_bytes: Size = 0  # Python and torch alone
    setup_bytes: Size = 0  # the peak before the first step
    rank_bytes: Size = 0  # while it trains, without the next three
    step_bytes: Size = 0  # the model and the step, where the CPU ran them
    worker_bytes: Size = 0
    shm_bytes: Size = 0
    batch_bytes: Size = 0  # one batch in /dev/shm
    shm_file_bytes: Size = 0  # what a node holds once in /dev/shm
    first_rank_setup_bytes: Size = 0  # what rank 0 takes beyond the others before the first step
    first_rank_bytes: Size = 0  # and while it trains
    other_rank_setup_bytes: Size = 0  # what rank 1 took beyond the others before the first step
    other_rank_bytes: Size = 0  # and while it trained
    paired_bytes: Size | None = None  # where rank 1 was lost: the most that it was seen to hold along with rank 0
    launcher_bytes: Size = 0  # the processes outside all ranks, once for a node
    unfilled_bytes: Size = 0  # large buffers that are allocated and not yet written
    first_rank_unfilled_bytes: Size = 0  # those that rank 0 has beyond the others
    growth_bytes: Size = 0  # how much it still grew with each step
    object_bytes: Size = 0  # the dataset's Python objects, which forked workers copy
    samples: int = 0  # the dataset's length
    epoch_samples: int = 0  # how many of them a rank reads in an epoch

    # One GPU.
    gpu_allocated: Size = 0  # torch.cuda.max_memory_allocated()
    gpu_reserved: Size = 0  # torch.cuda.max_memory_reserved()
    gpu_peaks: tuple[GpuPeak, ...] = ()
    batch_flags: Mapping[str, str] = field(default_factory=dict)  # of further runs, by batch: `--batch-size 12`
    gpu_ran_out_of: Size = 0  # the card's size, if torch's allocator found it too small
    virtual: bool = False  # the GPU was the virtual one
    cudnn: str | None = None  # `convolution` or `recurrent`, if it ran such layers
    shapes_vary: bool = False  # between steps, or with values that the virtual GPU invented
    doubt: str | None = None  # why the real job may take another path than this run

    # What it is tied to.
    seen: JobValues = field(default_factory=dict)  # job keys as the script really used them
    given: JobValues = field(default_factory=dict)  # job keys as the configs and the command gave them
    command: str | None = None  # a digest of the script's name and arguments, which may hold a token
    command_but_batch: str | None = None  # the same, without the flag that sets the batch
    files: Mapping[str, str] = field(default_factory=dict)  # digests of the script and its configs, by path
    modules: Mapping[str, str] = field(default_factory=dict)  # digests of the local modules that it imported
    libraries: Mapping[str, str] = field(default_factory=dict)  # versions of the distributions that it imported
    card: str | None = None  # the GPU's name, as its driver gives it
    taken_at: str | None = None  # ISO 8601, in UTC

    source: Source = field(default=THE_RUN, metadata=_NOT_STORED)
    discarded: str | None = field(default=None, metadata=_NOT_STORED)  # a line on the writes that were thrown away
    changes: tuple[str, ...] = field(default=(), metadata=_NOT_STORED)  # what differs since; any makes it a guess

    @property
    def is_fresh(self) -> bool:
        """Whether this very command took it, as against a file or the cache."""
        return self.source == THE_RUN

    @property
    def is_complete(self) -> bool:
        """Whether it shows the GPU's peaks for this very job, so that what files left open no longer matters."""
        return self.finished and bool(self.gpu_peaks) and not self.changes

    def changed_settings(self, settings: Mapping[str, Setting]) -> dict[str, Any]:
        """Return the keys that differ from the measured job's, with the values that they had then."""
        then = {**self.given, **self.seen}
        changed = {}
        for key, setting in settings.items():
            # An edit to the script shows in its digest, whereas a later release may just read more out of it.
            if not is_watched(key) or setting.origin == "default" or setting.source.kind == "script":
                continue
            before = then.get(key, KEYS[key].default)
            if setting.value not in (before, "auto"):
                changed[key] = before
        return changed


STORED_FIELDS = tuple(member.name for member in fields(Measurement) if member.metadata != _NOT_STORED)
MEASURED_KEYS = tuple(PREFIX + name for name in STORED_FIELDS)
