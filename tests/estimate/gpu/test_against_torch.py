"""The formulas against peaks on the virtual GPU, and against runs that others published."""

import statistics

import pytest

from benchmarks.gpu_memory import published, sweep
from benchmarks.gpu_memory.cases import CASES
from benchmarks.gpu_memory.estimates import tensor_bounds


def assert_spread(errors, median, p90):
    sizes = sorted(map(abs, errors))
    assert statistics.median(sizes) <= median and sizes[int(0.9 * len(sizes))] <= p90


@pytest.mark.parametrize("is_held_out", [False, True])
def test_peaks_on_the_virtual_gpu_are_predicted_and_lie_in_their_range(is_held_out):
    found = list(sweep.compare([case for case in CASES if case.is_held_out == is_held_out]))
    assert len(found) >= 50
    assert_spread([100 * (estimate.allocated / peak - 1) for _, estimate, peak in found], median=4, p90=12)
    assert not [case.name for case, estimate, peak in found if not sweep.is_inside(estimate, peak)]


@pytest.mark.cuda_torch
def test_the_stored_peaks_are_what_the_virtual_gpu_gives():
    for package in ("peft", "transformers"):
        pytest.importorskip(package)
    if not pytest.importorskip("torch").version.cuda:
        pytest.skip("needs a CUDA build of torch")
    cases = [case for case in CASES if case.name in ("llama: lora", "llama: fsdp2 small")]
    measured = {case.name: peaks["allocated"] for case, peaks in sweep.measure(cases)}
    assert measured == pytest.approx({case.name: sweep.stored()[case.name]["allocated"] for case in cases}, rel=0.05)


@pytest.fixture(scope="module")
def rows():
    return published.rows()


def test_published_peaks_are_predicted_and_never_under_low(rows):
    assert_spread(published.errors(rows), median=6, p90=20)
    assert not [row.run for row in rows if row.run.get("peak", float("inf")) < tensor_bounds(row.estimate)[0]]


def test_no_published_run_gets_the_wrong_verdict(rows):
    assert not [row.run for row in rows if row.is_wrong]
