"""What differs between machines."""

from collections import Counter
from typing import NamedTuple

from preflight.records.result import Status


class Group(NamedTuple):
    """The machines that share a value."""

    value: str
    machines: tuple[str, ...]


class Difference(NamedTuple):
    """One fact on which machines disagree."""

    key: str  # as in a machine file: `driver.version`, `env.NCCL_IB_HCA`
    label: str
    matters: bool
    groups: tuple[Group, ...]  # the machines that agree on each value, the largest group first
    unknown: tuple[str, ...] = ()  # the machines that do not say

    @property
    def odd_groups(self) -> tuple[Group, ...]:
        """Those outside the largest group. In a tie nobody is odd."""
        largest, *others = self.groups
        return tuple(others) if others and len(largest.machines) > len(others[0].machines) else ()

    @property
    def odd(self) -> tuple[str, ...]:
        return tuple(name for group in self.odd_groups for name in group.machines)


class Comparison(NamedTuple):
    """How several machines differ."""

    machines: tuple[str, ...]
    differences: tuple[Difference, ...]  # what matters first
    has_gaps: bool  # something that matters is known of only some machines, or nothing is known at all

    @property
    def status(self) -> Status:
        return "fail" if self.important else "warn" if self.has_gaps else "pass"

    @property
    def important(self) -> tuple[Difference, ...]:
        return tuple(difference for difference in self.differences if difference.matters)

    @property
    def odd(self) -> tuple[str, ...]:
        """The odd ones out in something that matters, the oddest first."""
        counts = Counter(name for difference in self.important for name in difference.odd)
        return tuple(name for name, _ in counts.most_common())
