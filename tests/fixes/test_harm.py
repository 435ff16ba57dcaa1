"""A fix for one memory is not offered where it would fill another."""

import pytest

from preflight import fixes_that_fit
from tests.support import context_for

JOB = {"model.path": "meta-llama/Llama-3.1-8B", "model.load": "direct", "launch.nproc": 2, "train.strategy": "zero3"}
JOB |= {"train.precision": "bf16-mixed", "train.save": "sharded", "train.seq_len": 2048}


def offloads(job, ram):
    machine = {"memory": {"total": ram}, "gpus": [{"memory": "40GiB", "capability": "8.0", "count": 2}]}
    fixes = fixes_that_fit(context_for(job, machine), "gpu")
    assert fixes
    return [fix.set for fix in fixes if "train.offload" in (fix.set or {})]


@pytest.mark.parametrize(
    ("step", "is_enough_alone"),
    [({"train.batch_size": 1, "train.activation_checkpointing": True}, True), ({"train.batch_size": 16}, False)],
)
def test_offload_is_offered_only_where_the_ram_holds_it(step, is_enough_alone):
    (changes,) = offloads(JOB | step, "1TiB")
    assert (len(changes) == 1) == is_enough_alone
    assert not offloads(JOB | step, "64GiB")


def test_the_search_goes_on_past_a_change_that_would_fill_the_ram():
    machine = {"memory": {"total": "64GiB"}, "gpus": [{"memory": "40GiB", "capability": "8.0", "count": 2}]}
    fixes = fixes_that_fit(context_for(JOB | {"train.batch_size": 16}, machine), "gpu")
    assert any(fix.set for fix in fixes)
