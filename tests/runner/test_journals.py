"""Comparing two ranks' collectives."""

import pytest

from preflight.runner.journals import compare, went_on_apart


def journal(text):
    """Each word is a kind, with its group after a colon."""
    return [(word.partition(":")[0].replace("_", " "), word.partition(":")[2], None) for word in text.split()]


@pytest.mark.parametrize(
    ("first", "second", "agreed"),
    [
        ("barrier gather end", "barrier gather end", 2),
        ("barrier:a gather:b end", "gather:b barrier:a end", 2),
        ("barrier barrier stop", "barrier stop", 1),  # neither came to its end
        ("barrier stop gather", "barrier stop barrier", 1),
        ("barrier broadcast end", "barrier end", 1),
        ("barrier barrier end", "barrier", 1),
    ],
)
def test_ranks_that_may_be_in_step(first, second, agreed):
    assert compare(journal(first), journal(second), have_ended_well=True) == (agreed, None)


def test_unlike_collectives_are_a_mismatch():
    agreed, mismatch = compare(journal("barrier barrier"), journal("barrier gather"), have_ended_well=False)

    assert (agreed, mismatch.first.kind, mismatch.last.kind) == (1, "barrier", "gather")


def test_a_collective_after_the_other_ranks_end_is_a_mismatch_unless_that_rank_died():
    journals = journal("barrier end"), journal("end")

    assert compare(*journals, have_ended_well=True)[1].last is None
    assert compare(*journals, have_ended_well=False)[1] is None


@pytest.mark.parametrize(
    ("entries", "is_apart"),
    [
        ("barrier end", False),
        ("barrier stop", False),
        ("barrier stop end", False),
        ("barrier stop gather end", True),
        ("barrier joined gather end", False),
    ],
)
def test_collectives_after_the_comparison_has_stopped(entries, is_apart):
    assert went_on_apart(journal(entries)) == is_apart
