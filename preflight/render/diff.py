"""What differs between machine files: as a table, as JSON or as Markdown."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from preflight.records.comparison import Comparison, Difference
from preflight.records.units import plural
from preflight.render.json_report import SCHEMA, json_text
from preflight.render.markdown import escape, table
from preflight.render.page import Page, Part, badge
from preflight.render.stream import write

NAMED = 3  # machines in a row, before the rest are counted
MOST_VALUES = 5  # rows for one difference

Hosts = Mapping[str, str | None]  # each file's host name


def print_diff(comparison: Comparison, hosts: Hosts, stream: TextIO, format: str, verbose: bool, quiet: bool) -> None:
    """Print a comparison of machines in this format."""
    shown = comparison.important if quiet else comparison.differences
    if format == "json":
        write(stream, json_text(_data(comparison, hosts)))
    elif format == "markdown":
        write(stream, _markdown(comparison, shown, hosts))
    elif shown or not quiet:
        _print_table(comparison, shown, hosts, stream, verbose)


def difference_data(difference: Difference) -> dict[str, Any]:
    """Return a difference as the JSON report holds it."""
    return {
        "key": difference.key,
        "matters": difference.matters,
        "values": [group._asdict() for group in difference.groups],
        "unknown": difference.unknown,
        "odd": difference.odd,
    }


def _data(comparison: Comparison, hosts: Hosts) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "status": comparison.status,
        "machines": [{"file": name, "hostname": hosts[name]} for name in comparison.machines],
        "differences": [difference_data(difference) for difference in comparison.differences],
        "odd": comparison.odd,
    }


def _some(names: Sequence[str], most: int = NAMED) -> str:
    return ", ".join(names) if len(names) <= most else f"{', '.join(names[:1])} and {len(names) - 1:,} more"


def _values(difference: Difference) -> list[tuple[str, tuple[str, ...]]]:
    return [*difference.groups, *([("unknown", difference.unknown)] if difference.unknown else [])]


def _short_names(paths: Sequence[str]) -> dict[str, str]:
    """As few of the last parts of each path as tell the files apart."""
    for parts in (1, 2):
        names = {path: os.sep.join(path.split(os.sep)[-parts:]) for path in paths}
        if len(set(names.values())) == len(paths):
            return names
    return {path: path for path in paths}


def _verdict(comparison: Comparison, hosts: Hosts, names: Mapping[str, str]) -> str:
    if not comparison.important:
        return "no difference that matters" + (", as far as the files say" if comparison.has_gaps else "")
    count = plural(len(comparison.important), "difference matters", "differences matter")
    if len(comparison.machines) == 2:
        first, second = (names[path] for path in comparison.machines)
        return f"{count}; {second} does not match {first}"
    uses = Counter(hosts.values())
    odd = [
        f"{names[path]} ({host})" if (host := hosts[path]) and uses[host] == 1 and host not in path else names[path]
        for path in comparison.odd
    ]
    if not odd:
        return f"{count}; no value has a majority"
    return f"{count}; the odd {'one out is' if len(odd) == 1 else 'ones out are'} {_some(odd, 2 * NAMED)}"


def _pair_row(difference: Difference) -> Sequence[Part]:
    first, second = difference.groups  # a tie keeps the order of the files
    return _label(difference), first.value, (second.value, "bold yellow" if difference.matters else "")


def _group_rows(difference: Difference, names: Mapping[str, str], verbose: bool) -> list[Sequence[Part]]:
    values = _values(difference)
    rows: list[Sequence[Part]] = []
    for value, paths in values if verbose else values[:MOST_VALUES]:
        style = "bold yellow" if difference.matters and (value, paths) in difference.odd_groups else ""
        who = _some([names[path] for path in paths], len(paths) if verbose else NAMED)
        rows.append(("" if rows else _label(difference), (value, style), (who, style or "dim")))
    if len(values) > len(rows):
        rows.append(("", (f"and {len(values) - len(rows):,} more", "dim"), ("-v shows all", "dim")))
    return rows


def _label(difference: Difference) -> Part:
    return difference.label, "bold" if difference.matters else ""


def _print_table(
    comparison: Comparison, shown: Sequence[Difference], hosts: Hosts, stream: TextIO, verbose: bool
) -> None:
    names = _short_names(comparison.machines)
    most, is_pair = len(names) if verbose else NAMED, len(names) == 2
    rows: list[Sequence[Part]] = []
    for matters, title in ((True, "what matters"), (False, "minor")):
        if section := [one for one in shown if one.matters == matters and len(one.groups) > 1]:
            rows.append([(text, "dim") for text in (title, *(names.values() if is_pair else ("", "")))])
            for one in section:
                rows += [_pair_row(one)] if is_pair else _group_rows(one, names, verbose)
            rows.append(("", "", ""))
    gaps: dict[tuple[str, ...], list[str]] = {}
    for difference in (one for one in shown if len(one.groups) == 1):
        gaps.setdefault(difference.unknown, []).append(difference.label)
    with Page(stream) as page:
        page.grid([[("preflight", "bold"), f"comparing {_some(list(names.values()), most)}"]])
        page.line()
        page.grid(rows, indent=2)
        for paths, labels in gaps.items():
            who = _some([names[path] for path in paths], most)
            page.paragraph((f"unknown for {who}: {', '.join(labels)}", "dim"), indent=2)
            page.line()
        page.grid([[badge(comparison.status), _verdict(comparison, hosts, names)]])


def _markdown(comparison: Comparison, shown: Sequence[Difference], hosts: Hosts) -> str:
    rows = [
        (difference.label, "yes" if difference.matters else "no", value, ", ".join(names))
        for difference in shown
        for value, names in _values(difference)
    ]
    verdict = _verdict(comparison, hosts, {path: path for path in hosts})
    blocks = [
        f"## preflight diff: {comparison.status.upper()}",
        escape(f"{plural(len(comparison.machines), 'machine')}: {verdict}."),
        *([table(("What", "Matters", "Value", "Machines"), rows)] if rows else []),
    ]
    return "\n\n".join(blocks) + "\n"
