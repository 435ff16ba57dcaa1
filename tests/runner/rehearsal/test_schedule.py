"""How often something happens, from the steps that really ran."""

import pytest

from preflight.runner.agent.rehearsal.schedule import Schedule


@pytest.mark.parametrize(
    ("ran", "happened", "count"),
    [
        ([1, 2, 50, 430, 431], [430], 9),
        ([1, 2, 50, 430, 431, 860, 861], [430], 1),  # a best score, which 50 fits by chance
        ([1, 2, 50, 215, 430, 645], [215, 645], 10),
    ],
)
def test_a_period_is_taken_only_where_it_explains_what_happened(ran, happened, count):
    schedule = Schedule()
    for step in ran:
        schedule.note(step, step in happened)

    assert schedule.count(4300, periods={50, 430}) == count
