"""The GPU estimate against runs on real cards, mostly other projects': python -m benchmarks.gpu_memory.published"""

import json
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_memory.estimates import on_gpu, spread
from preflight.estimate.gpu.overhead import CONTEXT, NCCL
from preflight.records.capacity import Capacity
from preflight.records.cards import find_card
from preflight.records.estimate import Estimate
from preflight.records.units import GiB

WRONG = {"ok": "fail", "oom": "pass"}
OURS = "this project"


class Row(NamedTuple):
    source: dict
    run: dict
    estimate: Estimate

    @property
    def predicted(self):
        """The figure of ours that answers to the run's metric. Most published cards were full, or nearly."""
        metric = self.run.get("metric", "allocated")
        if metric == "allocated":
            return self.estimate.allocated
        outside = (CONTEXT, NCCL) if metric == "reserved" else ()
        return sum(term.expected for term in self.estimate.terms if term.name not in outside)

    @property
    def error(self):
        """In percent of the peak, where that was published."""
        return 100 * (self.predicted / self.run["peak"] - 1) if "peak" in self.run else None

    @property
    def verdict(self):
        card = round(self.run.get("gpu_gib", 0) * GiB)
        return Capacity(card, card, card).status(self.estimate) if card else ""

    @property
    def is_wrong(self):
        return self.verdict == WRONG[self.run["outcome"]]


def rows():
    published = json.loads(Path(__file__).with_name("published.json").read_text())
    found = []
    for source in published["sources"]:
        card = find_card(source.get("card", "A100"))
        for run in source["runs"]:
            config = published["models"][run["model"]] | run.get("model_changes", {}) if "model" in run else None
            found.append(Row(source, run, on_gpu(config, source["job"] | run["job"], card, source.get("torch"))))
    return found


def errors(found):
    return [row.error for row in found if row.error is not None and "unscored" not in row.run]


def main():
    found = rows()
    for row in found:
        job = row.source["job"] | row.run["job"]
        error = "" if row.error is None else f"{row.error:+.1f}%{'*' if 'unscored' in row.run else ''}"
        print(
            f"{row.source['framework'][:16]:18}{row.run.get('model', job.get('model.path')):30}"
            f"{row.predicted / GiB:6.1f} GiB {error:8}{row.run['outcome']:4}{row.verdict}"
        )
    print("* left out of the errors, as the published figure is not the job's peak at these settings")
    theirs = [row for row in found if row.source["source"] != OURS]
    print(f"our H100: {spread(errors([row for row in found if row.source['source'] == OURS]))}")
    print(f"published: {spread(errors(theirs))}")
    print(f"high / low: median {statistics.median(row.estimate.high / row.estimate.low for row in theirs):.2f}")
    for outcome in WRONG:
        verdicts = [row.verdict for row in theirs if row.run["outcome"] == outcome]
        print(f"{outcome}:", ", ".join(f"{verdicts.count(name)} {name}" for name in ("pass", "warn", "fail")))


if __name__ == "__main__":
    main()
