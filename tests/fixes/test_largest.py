import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.fixes.largest import _largest
from tests.support import context_for, verdicts

LORA = {"model.path": "meta-llama/Llama-3.1-8B", "model.method": "lora", "train.precision": "bf16-true"}


@pytest.mark.parametrize("key", ["train.batch_size", "train.seq_len"])
def test_the_job_passes_at_the_limit_and_not_beyond_it(key):
    job = LORA | {"train.batch_size": 2, "train.seq_len": 512}
    limit = context_for(job).estimates.gpu.fits_up_to[key]
    assert [verdicts(job | {key: value})["memory.gpu"].status for value in (limit, limit + 1)] == ["pass", "warn"]


def test_where_only_the_length_is_missing_its_limit_is_the_answer():
    job = LORA | {"train.batch_size": 2}
    limits, verdict = context_for(job).estimates.gpu.fits_up_to, verdicts(job)["memory.gpu"]
    assert list(limits) == ["train.seq_len"]
    assert verdict.summary == f"fits up to {limits['train.seq_len']:,} tokens; train.seq_len is not given"
    assert verdict.is_undecided


def test_nothing_is_said_where_nothing_fits_or_the_card_is_unknown():
    job = {"model.path": "meta-llama/Llama-3.1-70B", "train.batch_size": 1, "train.seq_len": 512}
    assert context_for(job).estimates.gpu.fits_up_to == {}
    assert context_for(job, {"gpus": None}).estimates.gpu.fits_up_to is None


@given(st.integers(0, 10**6), st.integers(0, 10**4), st.integers(0, 3), st.integers(0, 10**6), st.integers(1, 400))
def test_the_search_is_exact_and_short_for_any_growing_need(fixed, slope, curve, floor, first):
    room, most, tries = 500_000, 1000, []

    def need(value):
        return max(floor, fixed + slope * value + curve * value**2)

    found = _largest(lambda value: tries.append(value) or need(value), room, first, most)
    fitting = [value for value in range(1, most + 1) if need(value) <= room]
    assert found == (fitting[-1] if 0 < len(fitting) < most else None)
    assert len(tries) <= 36
