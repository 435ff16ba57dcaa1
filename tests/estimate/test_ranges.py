"""Ranges, terms and the peak over phases."""

from preflight.records.estimate import Estimate, Gap, Range, Term
from preflight.records.units import GiB

LENGTH = Gap("the length", "set train.seq_len", "train.seq_len")
WORKERS = Gap("the workers", "set loader.num_workers", "loader.num_workers")


def term(low, expected, high, unknown=None):
    return Term.of("term", "activations", Range(low, expected, high) * GiB, unknown=unknown)


def test_ranges_work_bound_by_bound():
    assert Range(1, 2, 3) + Range.exact(10) == Range(11, 12, 13)
    assert 2 * Range(1, 2, 3) * Range(0, 1, 2) / 4 == Range(0, 1, 3)
    assert Range.largest([Range(1, 5, 5), Range(2, 2, 9)]) == Range(2, 5, 9)


def test_each_bound_is_that_of_its_own_largest_phase():
    peak = Estimate.peak({"certain": [term(3, 3, 3)], "likely": [term(0, 4, 4)], "possible": [term(0, 0, 5)]})
    assert (peak.low, peak.expected, peak.high, peak.phase) == (3 * GiB, 4 * GiB, 5 * GiB, "likely")


def test_at_least_comes_before_low_and_never_before_expected():
    assert Estimate.peak({"": [term(4, 7, 9)]}, [LENGTH]).need_text == "at least 4 GiB"
    assert Estimate.peak({"": [term(2, 7, 9)]}, [LENGTH]).need_text == "perhaps 7 GiB or more"
    assert "at least" not in Estimate.peak({"": [term(0, 7, 9)]}, [LENGTH]).need_text
    assert Estimate.peak({"": [term(2, 7, 9)]}).need_text == "7 GiB"


def test_a_wide_range_names_the_unknown_behind_most_of_it():
    terms = [term(0, 3, 3, LENGTH), term(0, 3, 3, LENGTH), term(0, 0, 5, WORKERS)]
    assert Estimate.peak({"": terms}).widest_unknown == LENGTH
    assert Estimate.peak({"": [*terms, term(100, 100, 100)]}).widest_unknown is None
