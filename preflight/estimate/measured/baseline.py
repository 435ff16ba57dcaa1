"""The job as it was when it was measured, beside the job as it is."""

from typing import Any, NamedTuple

from preflight.records.estimate import Kind, Range, Term
from preflight.records.job import Job
from preflight.records.keys import KEYS
from preflight.records.machine import Machine
from preflight.records.measurement import Measurement
from preflight.records.sizes import Sizes


class MeasuredJob(NamedTuple):
    """A measurement, and all that is needed to scale it to the job that is being judged."""

    run: Measurement
    job: Job
    sizes: Sizes
    machine: Machine
    changes: dict[str, Any]  # the keys that differ, with the values that they had

    @classmethod
    def of(cls, run: Measurement, job: Job, sizes: Sizes, machine: Machine) -> "MeasuredJob":
        """Compare the job with the one that was measured."""
        changes = run.changed_settings(job.given)
        # These two may follow from others: `auto` ranks from the cards, a batch from the global batch.
        for key in ("launch.nproc", "train.batch_size"):
            if run.observed_settings.get(key, job.value(key)) != job.value(key):
                changes[key] = run.observed_settings[key]
        return cls(run, job, sizes, machine, changes)

    @property
    def is_guess(self) -> bool:
        """Whether the job differs from the one that ran."""
        lost_its_gpu = bool(self.run.gpu.allocated) and not self.job.uses_cuda
        return bool(self.changes or self.run.changes.edits) or lost_its_gpu

    def ratio(self, key: str) -> float:
        """Return the key's value over the one that was measured."""
        value, measured_value = self.job.value(key), self.changes.get(key)
        return float(value / measured_value) if measured_value and value is not None else 1.0

    def as_measured(self, *, apart_from: tuple[str, ...] = ()) -> Job:
        """Return the job with its changes undone. A value that was unknown, or another file, cannot be."""
        known = {
            key: value
            for key, value in self.changes.items()
            if value is not None and KEYS[key].kind != "path" and key not in apart_from
        }
        return self.job.with_values(known) if known else self.job


def measured_term(name: str, kind: Kind, size: Range) -> Term:
    """Return a term that is marked as measured."""
    return Term.of(name, kind, size)._replace(measured=True)
