"""What `preflight plan` finds."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, field
from typing import Any

from preflight.records.cards import Card
from preflight.records.estimate import Estimate, Gap
from preflight.records.job import Job
from preflight.records.measurement import Measurement
from preflight.records.record import record
from preflight.records.timing import Timing

SAMPLES = 100_000  # by whose time cards are compared, while the run's length is unknown


@record
class Offer:
    """The fewest cards of one kind that hold the job."""

    _: KW_ONLY
    card: Card
    count: int
    batch_size: int  # the largest that fits there
    set: Mapping[str, Any]  # the job keys that it assumes
    changes: tuple[str, ...]  # those of them that the user has to change, in words, but for the batch
    job: Job  # with them
    gpu: Estimate
    memory: int  # to ask for on each node, as are the next two
    shm: int
    cpus: int
    left_out: tuple[str, ...]  # what `memory` does not count
    disk: int | None  # for the checkpoints that the run keeps
    time: Timing | None
    price: float | None  # of one card for an hour
    paste: str  # the lines that ask for it, in the user's own words

    @property
    def samples_per_step(self) -> int:
        """The global batch."""
        return (self.job.train.batch_size or 1) * self.job.train.grad_accum * self.job.parallelism.data

    @property
    def seconds(self) -> float | None:
        """The time of the whole run."""
        return self.time.total.expected if self.time and self.time.total else None

    @property
    def compared_seconds(self) -> float | None:
        """The time of the whole run, or else of `SAMPLES` samples."""
        if self.time is None:
            return None
        return self.seconds or self.time.step.expected * SAMPLES / self.samples_per_step

    def cost(self, seconds: float | None) -> float | None:
        """Return what its cards cost for this long."""
        if seconds is None or self.price is None:
            return None
        return self.price * self.count * seconds / 3600


@record
class RentalPlan:
    """An offer for each card that can hold the job; or what keeps the job from being sized.

    Those with a price come first, by their cost, and the others by their number.
    """

    job: Job
    measurement: Measurement | None
    offers: tuple[Offer, ...] = ()
    too_small: tuple[Card, ...] = ()  # no number of them holds it
    unconfirmed: tuple[Card, ...] = ()  # the job probably fits these as it is, but was measured on another
    unfit: Mapping[Card, str] = field(default_factory=dict)  # the job cannot run on these, and why
    is_sized: bool = False
    unknowns: tuple[Gap, ...] = ()
    measure_command: str = ""
