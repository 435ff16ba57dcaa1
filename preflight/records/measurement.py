"""What `preflight measure` saw of a job. The fields are the keys of its file, so renaming one takes a migration."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, field
from typing import Annotated, Any, NamedTuple

from preflight.records.fieldtypes import NOT_STORED
from preflight.records.keys import KEYS
from preflight.records.observations import BadIndex, DataScan, GpuPeak, Gradients, Growth, LongWait, Work
from preflight.records.record import record
from preflight.records.settings import Setting
from preflight.records.source import Source

THE_RUN = Source("measurement", "the run")  # of a measurement that has just been taken
THE_REST = "the rest of the run"  # as a part that a rehearsal has missed

JobValues = Annotated[Mapping[str, Any], "job keys"]


@record
class Death:
    """How the script ended before its steps were done, with the explanation of its output."""

    _: KW_ONLY
    error: str = ""  # `ModuleNotFoundError: No module named 'timm'`
    line: str | None = None  # of the user's code
    cause: str | None = None  # as `preflight explain` words it
    fixes: tuple[str, ...] = ()
    step: int | None = None  # of the whole run, after which it died, where steps were skipped
    on_restart: bool = False  # it had been started again, from its own checkpoint
    is_certain: bool = False  # nothing that `measure` stands in for can be to blame
    is_import: bool = (
        False  # of a module, a name or a keyword, so it is certain only of the environment in which the script ran
    )
    is_ours: bool = False  # the virtual GPU or the agent lacks something, or the sandbox was in the way


@record
class RunOutcome:
    """How far the run came."""

    _: KW_ONLY
    finished: bool = False  # the script did its steps; otherwise all sizes are lower bounds
    stopped_early: bool = False  # it was still growing when the job had failed for certain
    timed_out: bool = False
    steps: int = 0  # of the optimizer, that really ran
    evaluated: bool = False
    saved: bool = False
    stood_in_for: tuple[str, ...] = ()  # weights and kernels that the job would fetch or compile
    death: Death | None = None
    discarded: str | None = field(default=None, metadata=NOT_STORED)  # a line on the writes that were thrown away
    held_back: str | None = field(default=None, metadata=NOT_STORED)  # a line on what was kept from leaving the run


@record
class HostUse:
    """Bytes of RAM and /dev/shm, of one rank unless a comment says otherwise. A size that was not seen is 0."""

    _: KW_ONLY
    import_bytes: int = 0  # Python and torch alone
    setup_bytes: int = 0  # the peak before the first step
    rank_bytes: int = 0  # while it trains, without the next three
    step_bytes: int = 0  # the model and the step, where the CPU ran them
    worker_bytes: int = 0
    shm_bytes: int = 0
    batch_bytes: int = 0  # one batch in /dev/shm
    shm_file_bytes: int = 0  # what a node holds once in /dev/shm
    first_rank_setup_bytes: int = 0  # what rank 0 takes beyond the others before the first step
    first_rank_bytes: int = 0  # and while it trains
    other_rank_setup_bytes: int = 0  # what the last rank took beyond the others before the first step
    other_rank_bytes: int = 0  # and while it trained
    paired_bytes: int | None = None  # where the last rank was lost: the most that it held along with rank 0
    launcher_bytes: int = 0  # the processes outside all ranks, once for a node
    unfilled_bytes: int = 0  # large buffers that are allocated and not yet written
    first_rank_unfilled_bytes: int = 0  # those that rank 0 has beyond the others
    growth_bytes: int = 0  # how much it still grew with each step
    object_bytes: int = 0  # the dataset's Python objects, which forked workers copy
    samples: int = 0  # the dataset's length
    epoch_samples: int = 0  # how many of them a rank reads in an epoch


@record
class GpuUse:
    """The bytes of one GPU. All are 0 if the run had none."""

    _: KW_ONLY
    allocated: int = 0  # torch.cuda.max_memory_allocated()
    reserved: int = 0  # torch.cuda.max_memory_reserved()
    peaks: tuple[GpuPeak, ...] = ()
    batch_flags: Mapping[str, str] = field(default_factory=dict)  # of further runs, by batch: `--batch-size 12`
    ran_out_of: int = 0  # the card's size, if torch's allocator found it too small
    first_card_bytes: int = 0  # what each other rank of the node keeps on rank 0's card
    virtual: bool = False
    cudnn: str | None = None  # `convolution` or `recurrent`, if it ran such layers
    shapes_vary: bool = False  # between steps
    doubt: str | None = None  # why the real job may take another path than this run
    may_vanish: int | None = None  # how much of the peak that leaves in doubt; None for all of the activations
    may_grow: int = 0  # how much may come on top
    unbounded_at: str | None = None  # the line at which an invented number became a size, so that nothing bounds it


@record
class TimeUse:
    """What one rank does in a steady step. `estimate/time/` turns it into seconds."""

    _: KW_ONLY
    step: Work | None = None  # seen on the virtual GPU
    seconds: float | None = None  # taken on a real one, with the loader and without the other ranks
    spread: float = 1.0  # the largest of the steps that were averaged, over the smallest
    loader_seconds: float = 0.0  # of one CPU, for a step's batches
    handles_signals: bool = False  # so it may save when its scheduler announces the end
    evaluation: Work | None = None  # of one batch
    evaluation_loader_seconds: float = 0.0


@record
class Rehearsal:
    """The whole run, as far as it was rehearsed. Its counts are of the real run, and None is unknown."""

    _: KW_ONLY
    steps: int | None = None  # of the optimizer
    evaluations: int | None = None
    evaluation_batches: int = 0  # in each, on one rank
    saves: int | None = None
    save_bytes: int = 0  # what one of them writes
    kept_bytes: int = 0  # the most that the run's files take at once
    save_folder: str | None = None
    resumed_gpu_bytes: int = 0  # what the GPU holds beyond its peak, after a restart
    scans: tuple[DataScan, ...] = ()
    growths: tuple[Growth, ...] = ()
    resumes: bool | None = None  # started again, the script went on from its checkpoint
    reached: tuple[str, ...] = ()  # the parts of the run that were gone through, by name
    missed: tuple[str, ...] = ()
    was_tried: bool = True  # otherwise the run was told to stop after its first steps
    may_hide_death: bool = False  # something that was missed


class Collective(NamedTuple):
    """One rank's call of a collective."""

    kind: str = ""
    line: str | None = None


class Mismatch(NamedTuple):
    """The first collective in which the ranks differ. None is a rank whose script had ended."""

    first: Collective | None = None
    last: Collective | None = None


@record
class RankComparison:
    """How the first and the last rank got on."""

    _: KW_ONLY
    agreed: int = 0  # collectives that both entered
    is_partial: bool = False  # they went on where they could no longer be compared
    mismatch: Mismatch | None = None
    doubt: str | None = None  # why the real ranks may agree where these did not
    long_wait: LongWait | None = None
    evaluation_timeout: float | None = None  # where rank 0 evaluates alone: the seconds that the others will wait


@record
class Fingerprint:
    """All that a measurement depends on. It holds no word of the command and no variable's value, only digests."""

    _: KW_ONLY
    given_settings: JobValues = field(default_factory=dict)  # job keys as the configs and the command gave them
    command: str | None = None  # of the script's name and arguments; None where a job script hides them
    command_but_batch: str | None = None  # the same, without the flag that sets the batch
    whole_command: str | None = None
    directory: str | None = None  # elsewhere, files have other times, and the job may not be there at all
    digests: Mapping[str, str] = field(default_factory=dict)  # of small files and of listings, by path or pattern
    stamps: Mapping[str, str] = field(default_factory=dict)  # sizes and times of those, and of larger ones
    variables: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the values that mean the same job
    library_variables: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # those that only tune torch
    libraries: Mapping[str, str] = field(default_factory=dict)  # versions of the distributions that it imported
    card: str | None = None  # the GPU's name, as its driver gives it
    taken_at: str | None = None  # ISO 8601, in UTC


class Changes(NamedTuple):
    """What differs since a measurement was taken, by name."""

    edits: tuple[str, ...] = ()  # to the script, its config, data or variables: the old figure decides nothing
    settings: tuple[str, ...] = ()  # job keys that the figure is scaled to: it may then pass the job, but not fail it
    surroundings: tuple[str, ...] = ()  # the card, the libraries, the date: they only widen its range

    @property
    def to_the_job(self) -> tuple[str, ...]:
        """Those that make it another job than the one that ran."""
        return self.settings + self.edits


@record
class Measurement:
    """One run of the script."""

    _: KW_ONLY
    outcome: RunOutcome = field(default_factory=RunOutcome)
    host: HostUse = field(default_factory=HostUse)
    gpu: GpuUse = field(default_factory=GpuUse)
    time: TimeUse | None = None
    rehearsal: Rehearsal | None = None
    ranks: RankComparison | None = None
    gradients: Gradients | None = None
    bad_index: BadIndex | None = None
    observed_settings: JobValues = field(default_factory=dict)  # job keys as the script really used them
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    source: Source = field(default=THE_RUN, metadata=NOT_STORED)
    changes: Changes = field(default=Changes(), metadata=NOT_STORED)

    @property
    def is_fresh(self) -> bool:
        """Whether this very command took it, as against a file or the cache."""
        return self.source == THE_RUN

    @property
    def is_complete(self) -> bool:
        """Whether it shows the GPU's peaks for this very job, so that what files left open no longer matters."""
        return self.outcome.finished and bool(self.gpu.peaks) and not self.changes.to_the_job

    @property
    def is_whole(self) -> bool:
        """Whether the run was rehearsed to its end."""
        return bool(self.rehearsal and THE_REST not in self.rehearsal.missed)

    def changed_settings(self, settings: Mapping[str, Setting]) -> dict[str, Any]:
        """Return the keys of `settings` that differ from the measured job's, with the values that they had then."""
        measured_values = {**self.fingerprint.given_settings, **self.observed_settings}
        changed = {}
        for key, setting in settings.items():
            # An edit to the script shows in its digest, whereas a later release may just read more out of it.
            if not is_watched(key) or setting.origin == "default" or setting.source.kind == "script":
                continue
            before = measured_values.get(key, KEYS[key].default)
            if setting.value not in (before, "auto"):
                changed[key] = before
        return changed


def is_watched(key: str) -> bool:
    """Say whether a measurement depends on this job key."""
    if key in ("launch.nproc", "launch.nnodes"):
        return True
    sections = ("model.", "models.", "generation.", "train.", "optimizer.", "dataset.", "loader.")
    return key.startswith(sections) and not KEYS[key].keeps_measurement
