"""The formulas against steps that torch takes, and against runs that others published."""

import statistics

import pytest

from benchmarks.gpu_memory import published, steps

CASES = [
    *(("cuda", "llama", job) for job in ("bf16", "autocast", "eager", "checkpointed", "accumulated", "tiny batch")),
    *(("cuda", "llama", job) for job in ("sgd", "lora", "lora everywhere, autocast")),
    ("cuda", "llama, wide vocabulary", "bf16"),
    ("cuda", "gpt2", "autocast"),
    ("cuda", "bert", "bf16"),
    ("cuda", "t5", "eager"),
    ("cuda", "vit", "autocast"),
    *(("cpu", "llama", job) for job in ("ddp", "fsdp")),
    *(("cpu", model, "fp32") for model in ("gpt2", "mixtral")),
]


def test_steps_of_small_models_are_predicted_within_a_tenth():
    pytest.importorskip("peft")
    misses = {
        case: (estimate.low, estimate.expected, estimate.high, peak)
        for case, estimate, peak in steps.compare(CASES)
        if not (estimate.low <= peak <= estimate.high and estimate.expected == pytest.approx(peak, rel=0.1))
    }
    assert not misses


def test_published_peaks_are_predicted_and_lie_in_their_range():
    rows = published.rows()
    errors = sorted(map(abs, published.errors(rows)))
    assert statistics.median(errors) <= 4 and errors[int(0.9 * len(errors))] <= 18
    for row in rows:
        if peak := row.run.get("allocated_peak"):
            context = next(term.low for term in row.estimate.terms if term.name == "CUDA context")
            assert row.estimate.low - context <= peak <= row.estimate.high, row.run


def test_no_published_run_gets_the_wrong_verdict():
    assert not [row.run for row in published.rows() if row.is_wrong]
