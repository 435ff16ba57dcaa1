"""The GPU estimate against runs that other projects published: python -m benchmarks.gpu_memory.published"""

import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_memory.estimates import on_gpu, spread
from preflight.records.capacity import Capacity
from preflight.records.estimate import Estimate
from preflight.records.units import GiB

WRONG = {"ok": "fail", "oom": "pass"}


class Row(NamedTuple):
    run: dict
    estimate: Estimate

    @property
    def error(self):
        """In percent of torch's allocated peak, where that was published."""
        peak = self.run.get("allocated_peak")
        return peak and 100 * (self.estimate.allocated / peak - 1)

    @property
    def verdict(self):
        card = round((self.run["gpu_gib"] or 0) * GiB)
        return Capacity(card, card, card).status(self.estimate) if card else ""

    @property
    def is_wrong(self):
        return self.verdict == WRONG[self.run["outcome"]]


def rows():
    published = json.loads(Path(__file__).with_name("published.json").read_text())
    models = published["models"]
    return [
        Row(run, on_gpu(models[run["model"]] | run.get("model_changes", {}), run["job"])) for run in published["runs"]
    ]


def errors(found, scored=True):
    return [row.error for row in found if row.error is not None and scored == ("unscored" not in row.run)]


def main():
    found = rows()
    for row in found:
        run, job = row.run, row.run["job"]
        step = f"{job['launch.nproc']} × {job['train.batch_size']} × {job['train.seq_len']}"
        error = "" if row.error is None else f"{row.error:+.1f}%{'*' * ('unscored' in run)}"
        print(
            f"{run['source']:17}{run['model']:23}{job['model.method']:6}{step:14}"
            f"{row.estimate.allocated / GiB:6.1f} GiB {error:8}{run['outcome']:4}{row.verdict}"
        )
    print(f"allocated peak: {spread(errors(found))}")
    print(f"* left out, as they are all high for an unknown reason: {spread(errors(found, scored=False))}")
    print(f"all together: {spread(errors(found) + errors(found, scored=False))}")
    for outcome in WRONG:
        verdicts = [row.verdict for row in found if row.run["outcome"] == outcome]
        print(f"{outcome}:", ", ".join(f"{verdicts.count(name)} {name}" for name in ("pass", "warn", "fail")))


if __name__ == "__main__":
    main()
