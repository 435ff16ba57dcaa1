"""What the rehearsal itself may have caused fails no job."""

from types import SimpleNamespace

import pytest

from preflight.measure.death import may_come_of_a_jump
from preflight.measure.rehearsal import why_ranks_may_differ
from preflight.records.observations import DataScan
from preflight.runner import events
from preflight.runner.stats import RunStats
from tests.runner.rehearsal.harness import Rehearsed, on_linux

SCHEDULE = "schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5000)\n"
STREAM = """
class Rows(IterableDataset):
    def __iter__(self):
        for row in range(4000):
            sum(range(10**6))  # too slow to be scanned to its end
            yield row
"""


@on_linux
@pytest.mark.parametrize(
    ("body", "may_be_ours"),
    [
        ("for step in range(999): train_step()\nprint(best)", False),
        ("for step in range(999):\n train_step()\n if str(step) == '500': best = 1\nprint(best)", True),
        (STREAM + SCHEDULE + "for batch in DataLoader(Rows()):\n train_step()\n schedule.step()", True),
        (SCHEDULE + "for epoch in range(6):\n for batch in loader(1000):\n  train_step()\n  schedule.step()", False),
    ],
)
def test_an_error_after_a_jump_must_be_confirmed_if_the_jump_may_have_caused_it(tmp_path, body, may_be_ours):
    rank = Rehearsed(tmp_path, body, dies=True)
    rank.has_picked_batch = False
    run = SimpleNamespace(reason="ended", stats=SimpleNamespace(first=rank), ending=SimpleNamespace(code=1))

    assert may_come_of_a_jump(run) == may_be_ours


WHOLE, CUT = (events.ScanEnded(DataScan(is_whole=is_whole)) for is_whole in (True, False))


@pytest.mark.parametrize(
    ("first", "second", "is_doubted"),
    [
        ([WHOLE, CUT, events.Evaluated()], [WHOLE], False),
        ([WHOLE], [CUT], True),
        ([], [events.ErrorRaised("KeyError: 0")], True),
        ([events.Evaluated()], [events.Evaluated()], True),
        ([events.Evaluated(), events.DeviceState()], [events.Evaluated()], False),
    ],
)
def test_ranks_that_the_rehearsal_may_have_led_apart(first, second, is_doubted):
    stats = RunStats(2)
    for rank, happened in ((stats.first, first), (stats.second, second)):
        for event in happened:
            rank.add(event)

    assert bool(why_ranks_may_differ(stats)) == is_doubted
