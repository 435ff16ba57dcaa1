"""What a run's saves keep on the disk, from the few that really happened."""

import pytest

from preflight.measure.disk import with_saves
from preflight.records.measurement import Rehearsal
from preflight.runner.saves import Save


def kept_bytes(steps, files_at, keep=None):
    """`files_at(step)` gives a save's files. Of each kind, only the last `keep` stay."""
    saves, kept = [], {}
    for step in steps:
        written = files_at(step)
        kept = dict(list((kept | written).items())[-(keep or 10**6) :])
        saves.append(Save(step, any(".pt" in name for name in written), written, kept))
    return with_saves(Rehearsal(), saves, 10_000).kept_bytes


@pytest.mark.parametrize(
    ("name", "keep", "expected"),
    [("out/{}.pt", None, 100 * 7), ("out/{}.pt", 3, 4 * 7), ("out/last.pt", None, 2 * 7), ("out/{}/a.pt", None, 700)],
)
def test_checkpoints_pile_up_unless_they_are_replaced_or_deleted(name, keep, expected):
    assert kept_bytes([100, 200, 300, 400, 10_000], lambda step: {name.format(step): 7}, keep) == expected


def test_each_kind_of_file_has_its_own_period():
    def files_at(step):
        return {f"out/{step}.png": 1} | ({f"out/{step}.pt": 500} if step % 1000 == 0 else {})

    assert kept_bytes([10, 20, 30, 1000, 2000], files_at) == 1000 + 10 * 500


@pytest.mark.parametrize(("later", "is_bounded"), [((400, 10_000), True), ((450, 10_000), False), ((10_000,), False)])
def test_the_best_few_checkpoints_stop_coming(later, is_bounded):
    kept, saves = {"out/last.pt": 1}, []
    for step in (100, 200, 300):
        kept = kept | {f"out/best-{step}.pt": 10}
        saves.append(Save(step, True, {"out/last.pt": 1, f"out/best-{step}.pt": 10}, kept))
    saves += [Save(step, True, {"out/last.pt": 1}, kept) for step in later]

    assert (with_saves(Rehearsal(), saves, 10_000).kept_bytes < 100) == is_bounded
