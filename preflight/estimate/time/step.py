"""The price of a step: one pure function of its work, the card, and how the ranks lie on nodes."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from preflight.estimate.time import kernels
from preflight.records.cards import Card
from preflight.records.estimate import Range
from preflight.records.observations import Collectives, Kernels, Work

CARD_SPREAD = Range(0.8, 1, 1.4)
UNKNOWN = Range(1, 3, 30)  # for a kernel whose arithmetic is unknown, times what its traffic alone would take
CALL_SECONDS = Range(5e-6, 12e-6, 35e-6)  # of Python and the dispatcher for one operator, by the CPU and the model
COLLECTIVE_SECONDS = 30e-6  # however small it is
SLOWEST_NVLINK = 100  # GB/s: a slower link is PCIe
NVLINK_SHARE = Range(0.5, 0.68, 0.8)  # of the link's rate, that NCCL reaches
PCIE_SHARE = Range(0.1, 0.35, 0.7)  # without peer-to-peer copies, or across sockets, it is far lower
ETHERNET_BYTES = 10e9  # a second, between nodes
INFINIBAND_BYTES = 160e9  # of a node with NVLink, which usually has a 200 Gb/s adapter for each of eight cards
EXPOSED = 0.45  # of a collective that runs beside kernels: it takes multiprocessors from them, and the last is late


class Workload(NamedTuple):
    """A step's work, and how far the real one may be from it."""

    work: Work = Work()
    factor: Range = Range.exact(1)
    doubts: tuple[str, ...] = ()

    def doubted(self, factor: Range, why: str) -> "Workload":
        """Return it with one more doubt."""
        return Workload(self.work, self.factor * factor, (*self.doubts, why))


def scaled(group: Kernels, times: float, size: float = 1) -> Kernels:
    """Return so many times these kernels, each of this share of its size."""
    return group._replace(
        launches=round(group.launches * times),
        operations=round(group.operations * times * size),
        traffic=round(group.traffic * times * size),
        fixed_traffic=round(group.fixed_traffic * times * size),
    )


class Price(NamedTuple):
    """Seconds. The card and the network add up, and the host runs beside them."""

    least: float
    card: Range
    network: Range
    host: Range
    unpriced: tuple[str, ...] = ()

    @property
    def seconds(self) -> Range:
        """The whole step, without its loader."""
        return side_by_side(self.card + self.network, self.host)


def side_by_side(first: Range, second: Range) -> Range:
    """Return the time of two that feed each other through a short queue: the longer one's, or more if near."""

    def longer(one: float, other: float) -> float:
        return float((one**4 + other**4) ** 0.25)

    return Range(max(first.low, second.low), longer(first.expected, second.expected), longer(first.high, second.high))


def price(work: Work, card: Card, ranks_per_node: int = 8) -> Price:
    """Work out how long this card takes for one rank's work."""
    by_phase: defaultdict[str, float] = defaultdict(float)
    least, calls, unknown = 0.0, 0, Range()
    for group in work.kernels:
        if group.kind == "call":
            calls += group.launches
        elif group.kind == "unknown":
            unknown += UNKNOWN * kernels.seconds(group, card)
        else:
            by_phase[group.phase] += kernels.seconds(group, card)
            least += kernels.least_seconds(group, card)
    return Price(
        least=least,
        card=CARD_SPREAD * sum(by_phase.values()) + unknown,
        network=network_seconds(work.collectives, by_phase, card, ranks_per_node),
        host=CALL_SECONDS * calls,
        unpriced=tuple(dict.fromkeys(group.name for group in work.kernels if group.kind == "unknown")),
    )


def network_seconds(collectives: Iterable[Collectives], by_phase: dict[str, float], card: Card, per_node: int) -> Range:
    """Return what the collectives add to the kernels of their phases."""
    waited = Range()
    beside: defaultdict[str, Range] = defaultdict(Range)
    for group in collectives:
        seconds = _collective_seconds(group, card, per_node)
        if group.phase == "backward" or (group.phase == "forward" and group.kind == "gather"):
            beside[group.phase] += seconds
        else:
            waited += seconds
    for phase, seconds in beside.items():
        hiding = by_phase[phase]
        expected = EXPOSED * seconds.expected + max((1 - EXPOSED) * seconds.expected - hiding, 0)
        waited += Range(max(seconds.low - hiding, 0), expected, max(seconds.high - hiding, EXPOSED * seconds.high))
    return waited


def _collective_seconds(group: Collectives, card: Card, per_node: int) -> Range:
    if group.ranks < 2:
        return Range()
    has_nvlink = card.peaks.link >= SLOWEST_NVLINK
    rate = (NVLINK_SHARE if has_nvlink else PCIE_SHARE) * card.peaks.link * 1e9
    if group.ranks > per_node:
        usual = INFINIBAND_BYTES * min(per_node / 8, 1) if has_nvlink else ETHERNET_BYTES
        rate = Range(min(rate.low, ETHERNET_BYTES), min(rate.expected, usual), rate.high)
    ring = (group.ranks - 1) / group.ranks
    sent = group.size * {"all-reduce": 2 * ring, "gather": ring}.get(group.kind, 1)
    return Range(sent / rate.high, sent / rate.expected, sent / rate.low) + Range.exact(
        group.calls * COLLECTIVE_SECONDS
    )
