"""One copy of the dataset, from stated values and from files."""

import json

import pytest

from preflight.estimate.data import cache_size
from tests.support import context_for

np = pytest.importorskip("numpy")


def cache(path=None, **keys):
    ctx = context_for({"dataset": {"cache": "ram", **keys} | ({"path": str(path)} if path else {})})
    return cache_size(ctx.job, ctx.sizes)


@pytest.fixture
def pictures(tmp_path):
    np.save(path := tmp_path / "pictures.npy", np.zeros((100, 3, 10, 10), "uint8"))
    return path


@pytest.mark.parametrize(
    ("keys", "size"),
    [
        ({}, 100 * 300),
        ({"dtype": "float32"}, 100 * 1200),
        ({"samples": 1000}, 1000 * 300),
        ({"sample_shape": [3, 5, 5]}, 100 * 75),
        ({"sample_bytes": 7, "dtype": "float32"}, 100 * 7),
    ],
)
def test_stated_values_win_over_the_files(pictures, keys, size):
    term = cache(pictures, **keys)
    assert term.low == term.expected == size <= term.high


def test_a_shape_without_a_type_may_be_bytes():
    term = cache(samples=10, sample_shape=[100])
    assert (term.low, term.expected) == (1000, 4000)


def test_a_count_alone_is_no_size():
    assert cache(samples=10) is None


@pytest.mark.parametrize("keys", [{}, {"sample_shape": [1000]}, {"sample_bytes": 2000}, {"samples": 100}])
def test_a_flat_array_is_cut_into_samples(tmp_path, keys):
    np.save(path := tmp_path / "tokens.npy", np.zeros(100_000, "uint16"))
    assert cache(path, **keys).expected == 200_000


def test_a_json_document_may_hold_more_samples_than_were_counted(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps({"train": {"ids": list(range(5000))}}))
    assert cache(path, samples=5000).low == cache(path).low
