"""Comparing machines: what differs, whether it matters, and who is the odd one out. Pure."""

from collections.abc import Mapping

from preflight.fleet.compare.traits import Trait, traits_of
from preflight.records.comparison import Comparison, Difference, Group
from preflight.records.machine import Machine
from preflight.records.units import size_text

SAME_SIZE = 0.01  # firmware and kernel keep a varying few MiB for themselves; a lost DIMM of 48 takes 2%


def compare(machines: Mapping[str, Machine]) -> Comparison:
    """Find what differs between these machines, those differences first that matter to a job."""
    specs = [(trait, _grouped(trait, machines)) for trait in traits_of(list(machines.values()))]
    known = [difference for trait, difference in specs if trait.matters and difference.groups]
    found = (difference for _, difference in specs if len(difference.groups) + bool(difference.unknown) > 1)
    differences = sorted(found, key=lambda difference: not difference.matters)
    return Comparison(tuple(machines), tuple(differences), not known or any(one.unknown for one in known))


def _grouped(trait: Trait, machines: Mapping[str, Machine]) -> Difference:
    values = {name: trait.read(machine) for name, machine in machines.items()}
    texts = _size_texts({value for value in values.values() if isinstance(value, int)})
    members: dict[str, list[str]] = {}
    for name, value in values.items():
        if value is not None:
            members.setdefault(texts[value] if isinstance(value, int) else value, []).append(name)
    unknown = tuple(name for name, value in values.items() if value is None)
    groups = sorted((Group(text, tuple(names)) for text, names in members.items()), key=lambda one: -len(one.machines))
    return Difference(trait.key, trait.label, trait.matters and len(groups) > 1, tuple(groups), unknown)


def _size_texts(sizes: set[int]) -> dict[int, str]:
    """Sizes that are nearly the same get the same words."""
    texts, largest = {}, None
    for size in sorted(sizes, reverse=True):
        if largest is None or size < largest * (1 - SAME_SIZE):
            largest = size
        texts[size] = size_text(largest)
    return texts
