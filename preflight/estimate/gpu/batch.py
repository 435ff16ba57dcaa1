"""What one rank computes at a time."""

from typing import NamedTuple

from preflight.estimate.gpu.plan import GUESSED, Plan
from preflight.records.estimate import Gap, Kind, Range, Term
from preflight.records.units import plural, size_text

PAIRED_OBJECTIVES = ("dpo", "orpo", "reward")
PAIR = Range(1, 2, 2)  # rows of a sample; a trainer that packs puts both in one
ASSUMED_DIMENSIONS = Range(0, 1, 2)  # the layers of an unknown family, or those typical of a size

SHORTER_BATCHES = Gap(
    "how long the batches really get", "if every batch has the full length, set train.padded", "train.padded"
)
DIMENSIONS = Gap("the model's dimensions", "point model.path at its config.json", "model.path")


class Batch(NamedTuple):
    """The samples of one forward pass. It makes the terms that follow them."""

    rows: Range
    unknown: Gap | None = None  # why `rows.low` is 0

    @classmethod
    def of(cls, plan: Plan, samples: Range, is_text: bool) -> "Batch":
        """Return a batch of these samples, with the doubt that the job leaves about each."""
        train = plan.job.train
        rows = samples * PAIR if train.objective in PAIRED_OBJECTIVES else samples
        if plan.model and plan.model.approximate:
            return cls(rows * ASSUMED_DIMENSIONS, DIMENSIONS)
        if plan.doubt is GUESSED:
            return cls(rows.uncertain(), DIMENSIONS)
        if is_text and not (train.padded and plan.job.is_certain("train.seq_len")):
            return cls(rows.uncertain(), SHORTER_BATCHES)
        return cls(rows)

    def term(self, name: str, kind: Kind, sample: Range, tokens: float | None = None) -> Term:
        """Make the term for something of which one row takes `sample` bytes."""
        formula = ""
        if sample.expected and tokens:
            each = f"{plural(round(tokens), 'token')} × {size_text(sample.expected / tokens)}"
            formula = f"{self.rows.expected:,.4g} × {each}"
        elif sample.expected:
            formula = f"{plural(round(self.rows.expected), 'sample')} × {size_text(sample.expected)}"
        return Term.of(name, kind, self.rows * sample, formula, self.unknown)


def micro_batch(plan: Plan) -> Range:
    """Return the samples of one forward pass. A pipeline that does not accumulate cuts its batch up instead."""
    train, stages = plan.job.train, plan.ranks.pipeline
    size = train.batch_size or 1
    if stages == 1 or train.grad_accum > 1:
        return Range.exact(size)
    usual = max(1, size / stages)
    return Range(1, usual, usual)


def batches_in_flight(plan: Plan) -> Range:
    """Return how many micro-batches have run forward and not yet backward, under the 1F1B schedule."""
    train, stages = plan.job.train, plan.ranks.pipeline
    if plan.stage == "only":
        return Range.exact(1)
    count = train.grad_accum if train.grad_accum > 1 else min(train.batch_size or 1, stages)
    usual = min(count, stages) if plan.stage == "first" else 1
    # An interleaved schedule starts up to half as many more.
    return Range(usual, usual, min(count, usual + stages / 2))
