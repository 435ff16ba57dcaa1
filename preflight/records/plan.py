"""What `preflight plan` finds."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, field
from typing import Any

from preflight.records.cards import Card
from preflight.records.estimate import Estimate, Gap
from preflight.records.job import Job
from preflight.records.measurement import Measurement
from preflight.records.record import record


@record
class Offer:
    """The fewest cards of one kind that hold the job."""

    _: KW_ONLY
    card: Card
    count: int
    batch_size: int  # the largest that fits there
    set: Mapping[str, Any]  # the job keys that it assumes
    changes: tuple[str, ...]  # those of them that the user has to change, in words
    gpu: Estimate
    host: Estimate
    shm: Estimate | None


@record
class RentalPlan:
    """An offer for each card that can hold the job, fewest first; or what keeps the job from being sized."""

    job: Job
    measurement: Measurement | None
    offers: tuple[Offer, ...] = ()
    too_small: tuple[Card, ...] = ()  # no number of them holds it
    unfit: Mapping[Card, str] = field(default_factory=dict)  # the job cannot run on these, and why
    is_sized: bool = False
    unknowns: tuple[Gap, ...] = ()
    measure_command: str = ""
