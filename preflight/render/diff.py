"""What differs between machine files: as a table, as JSON or as Markdown."""

from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from preflight.records.comparison import Comparison, Difference
from preflight.records.units import plural
from preflight.render.json_report import SCHEMA, json_text
from preflight.render.stream import write

NAMED = 3  # machines in a row, before the rest are counted

Hosts = Mapping[str, str | None]  # each file's host name


def print_diff(comparison: Comparison, hosts: Hosts, stream: TextIO, format: str, verbose: bool, quiet: bool) -> None:
    shown = comparison.important if quiet else comparison.differences
    if format == "json":
        write(stream, json_text(_data(comparison, hosts)))
    elif format == "markdown":
        write(stream, _markdown(comparison, shown, hosts))
    elif shown or not quiet:
        _print_table(comparison, shown, hosts, stream, verbose)


def difference_data(difference: Difference) -> dict[str, Any]:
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
        "status": "fail" if comparison.important else "pass",
        "machines": [{"file": name, "hostname": hosts[name]} for name in comparison.machines],
        "differences": [difference_data(difference) for difference in comparison.differences],
        "odd": comparison.odd,
    }


def _some(names: Sequence[str], most: int = NAMED) -> str:
    return ", ".join(names) if len(names) <= most else f"{', '.join(names[:1])} and {len(names) - 1:,} more"


def _values(difference: Difference) -> list[tuple[str, tuple[str, ...]]]:
    return [*difference.groups, *([("unknown", difference.unknown)] if difference.unknown else [])]


def _verdict(comparison: Comparison, hosts: Hosts) -> str:
    if not comparison.important:
        has_gaps = any(difference.unknown for difference in comparison.differences)
        return "no difference that matters" + (", as far as the files say" if has_gaps else "")
    count = plural(len(comparison.important), "difference matters", "differences matter")
    odd = [f"{name} ({hosts[name]})" if (hosts[name] or "") not in name else name for name in comparison.odd]
    if not odd:
        return count
    return f"{count}; the odd {'one out is' if len(odd) == 1 else 'ones out are'} {_some(odd, 2 * NAMED)}"


def _print_table(
    comparison: Comparison, shown: Sequence[Difference], hosts: Hosts, stream: TextIO, verbose: bool
) -> None:
    from preflight.render.page import Page, Part, badge

    most = len(comparison.machines) if verbose else NAMED
    with Page(stream) as page:
        page.grid([[("preflight", "bold"), f"comparing {_some(comparison.machines, most)}"]])
        page.line()
        for matters, title in ((True, "what matters"), (False, "minor")):
            rows: list[Sequence[Part]] = []
            for difference in (one for one in shown if one.matters == matters and len(one.groups) > 1):
                for number, (value, names) in enumerate(_values(difference)):
                    style = "bold yellow" if matters and (value, names) in difference.odd_groups else ""
                    label = (difference.label if number == 0 else "", "bold" if matters else "")
                    rows.append((label, (value, style), (_some(names, most), style or "dim")))
            if rows:
                page.line("  ", (title, "dim"))
                page.grid(rows, indent=2)
                page.line()
        gaps: dict[tuple[str, ...], list[str]] = {}
        for difference in (one for one in shown if len(one.groups) == 1):
            gaps.setdefault(difference.unknown, []).append(difference.label)
        for names, labels in gaps.items():
            page.paragraph((f"unknown for {_some(names, most)}: {', '.join(labels)}", "dim"), indent=2)
            page.line()
        page.grid([[badge("fail" if comparison.important else "pass"), _verdict(comparison, hosts)]])


def _markdown(comparison: Comparison, shown: Sequence[Difference], hosts: Hosts) -> str:
    from preflight.render.markdown import escape, table

    rows = [
        (difference.label, "yes" if difference.matters else "no", value, ", ".join(names))
        for difference in shown
        for value, names in _values(difference)
    ]
    blocks = [
        f"## preflight diff: {'FAIL' if comparison.important else 'PASS'}",
        escape(f"{plural(len(comparison.machines), 'machine')}: {_verdict(comparison, hosts)}."),
        *([table(("What", "Matters", "Value", "Machines"), rows)] if rows else []),
    ]
    return "\n\n".join(blocks) + "\n"
