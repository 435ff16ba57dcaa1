"""Finding the nodes to blame for a failed all-reduce."""

import pytest

from preflight.fleet.allreduce import reduce_across
from preflight.records.fleet import Node
from preflight.records.live import LocalRanks, Outcome

WORKED, HUNG = Outcome("allreduce", "nccl", "ok", "summed"), Outcome("allreduce", "nccl", "hang", "no answer")


def nodes(count):
    return [Node(number, f"gpu{number}", "checked", local_ranks=LocalRanks("nccl", 8)) for number in range(count)]


def network(bad=(), dead=()):
    def reduce(groups):
        assert len(members := [node for group in groups for node in group]) == len(set(members))
        return {
            node: HUNG if {*bad, *dead}.intersection(group) else WORKED
            for group in groups
            for node in group
            if node not in dead
        }

    return reduce


def statuses(allreduce):
    return {node: finding.status for node, finding in allreduce.findings.items()}


@pytest.mark.parametrize(("count", "bad"), [(count, bad) for count in (3, 4, 5, 8) for bad in range(count)])
def test_one_bad_node_is_found_wherever_it_is(count, bad):
    allreduce = reduce_across(nodes(count), network([bad]))
    assert allreduce.culprits == {bad}
    assert statuses(allreduce) == {node: "fail" if node == bad else "pass" for node in range(count)}


def test_several_bad_nodes_among_many():
    assert reduce_across(nodes(1000), network(bad := {0, 1, 2, 500, 999})).culprits == bad


@pytest.mark.parametrize(("count", "bad"), [(2, [1]), (6, range(6))])
def test_nobody_is_blamed_without_a_pair_that_works(count, bad):
    allreduce = reduce_across(nodes(count), network(bad))
    assert (allreduce.culprits, set(statuses(allreduce).values())) == (frozenset(), {"fail"})


def test_the_living_try_again_after_a_death():
    allreduce = reduce_across(nodes(3), network(dead=[1]))
    assert statuses(allreduce) == {0: "pass", 2: "pass"}
    assert allreduce.findings[0].summary == "16 ranks summed across nodes over nccl"


def test_unfit_nodes_and_other_backends_are_left_out():
    others = [Node(2, "cpu", "checked", local_ranks=LocalRanks("gloo", 2)), Node(3, "broken", "checked")]
    assert statuses(reduce_across([*nodes(2), *others], network())) == {0: "pass", 1: "pass"}
    assert statuses(reduce_across([*nodes(1), others[1]], network())) == {}
