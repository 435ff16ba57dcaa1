"""The all-reduce across nodes and, when it fails, the search for the nodes to blame. Pure, given `reduce`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from preflight.records.fleet import Node
from preflight.records.live import Outcome, cause_of
from preflight.records.result import Fix, Result

MAX_PAIR_ROUNDS = 3  # enough to find one bad node among three, which is the hardest case

# Runs an all-reduce in each group of nodes. A node that died meanwhile is missing from the answer.
Reduce = Callable[[Sequence[Sequence[int]]], Mapping[int, Outcome]]


class AllreduceFindings(NamedTuple):
    """What the all-reduce across nodes says of each, and which nodes are to blame."""

    findings: Mapping[int, Result]  # by node; one that took no part is missing
    culprits: frozenset[int] = frozenset()


def reduce_across(nodes: Sequence[Node], reduce: Reduce) -> AllreduceFindings:
    """Test the nodes that are fit for it, if there are two. One with another backend than most is left out."""
    backends = Counter(node.local_ranks.backend for node in nodes if node.local_ranks)
    backend = max(backends, key=backends.__getitem__, default="")
    members = [node.number for node in nodes if node.local_ranks and node.local_ranks.backend == backend]
    while True:
        if len(members) < 2:
            return AllreduceFindings({})
        outcomes = reduce([members])
        if len(outcomes) == len(members):
            break
        members = sorted(outcomes)  # a death says nothing about the network, so the living try again
    cause = cause_of(outcomes.values())
    if cause.state == "ok":
        ranks = sum(node.local_ranks.ranks for node in nodes if node.local_ranks and node.number in outcomes)
        return AllreduceFindings(
            dict.fromkeys(members, Result.ok(f"{ranks:,} ranks summed across nodes over {backend}"))
        )
    good, bad = _test_pairs(members, reduce) if len(members) > 2 else (set(), {})
    if not bad:
        return AllreduceFindings(dict.fromkeys(members, _failure(f"{backend} all-reduce across nodes fails", cause)))
    findings = dict.fromkeys(members, Result.skip("not cleared by an all-reduce with another node"))
    findings |= dict.fromkeys(good, Result.ok(f"summed in pairs of nodes over {backend}"))
    findings |= {node: _failure("all-reduce fails with a node that works", why) for node, why in bad.items()}
    return AllreduceFindings(findings, frozenset(bad))


def _test_pairs(members: list[int], reduce: Reduce) -> tuple[set[int], dict[int, Outcome]]:
    """A node is good if it works with any other, and bad if it only ever fails, once at least with a good one."""
    good: set[int] = set()
    failures: list[tuple[int, int, Outcome]] = []  # a node, its partner, and what went wrong
    bad: dict[int, Outcome] = {}
    living = set(members)
    for round in range(MAX_PAIR_ROUNDS):
        pairs = _pairs(sorted(living - good - bad.keys()), sorted(living & good), round)
        if not pairs:
            break
        outcomes = reduce(pairs)
        for pair in pairs:
            if dead := [node for node in pair if node not in outcomes]:
                living.difference_update(dead)
            elif (cause := cause_of(outcomes[node] for node in pair)).state != "ok":
                for node, partner in (pair, pair[::-1]):
                    failures.append((node, partner, cause_of([outcomes[node], cause])))
            else:
                good.update(pair)
        bad = {node: why for node, partner, why in failures if partner in good and node not in good}
    return good, bad


def _pairs(suspects: list[int], good: list[int], round: int) -> list[tuple[int, int]]:
    """Each suspect with a good node while those last, and the rest with a neighbour that changes every round."""
    rest = suspects[len(good) :]
    rest = rest[round:] + rest[:round]
    return [*zip(good, suspects, strict=False), *zip(rest[::2], rest[1::2], strict=False)]


def _failure(summary: str, cause: Outcome) -> Result:
    variable = "NCCL_SOCKET_IFNAME" if cause.subject == "nccl" else "GLOO_SOCKET_IFNAME"
    fixes = [Fix(f"set {variable} to an interface that reaches the other nodes, and open the firewall between them")]
    if cause.subject == "nccl":
        fixes.append(Fix("try without InfiniBand", paste="export NCCL_IB_DISABLE=1"))
    if cause.state == "hang":
        fixes.append(Fix("if the nodes are only slow, raise --timeout"))
    return Result.fail(summary, fixes, details=[cause.message, *cause.evidence])
