"""Why a launch died: in a terminal, as JSON or as Markdown."""

from collections.abc import Iterator
from typing import Any, TextIO

from preflight.records.explanation import Cause, Explanation, LastOutput
from preflight.records.units import plural
from preflight.render.stream import write

SCHEMA = 1

_STYLES = {"certain": "bold red", "likely": "bold red", "possible": "bold yellow"}


def print_explanation(explanation: Explanation, stream: TextIO, format: str = "table") -> None:
    """Write the explanation as `table`, `json` or `markdown`."""
    if format == "json":
        from preflight.render.json_report import json_text

        write(stream, json_text(_data(explanation)))
    elif format == "markdown":
        write(stream, "\n\n".join(_markdown(explanation)) + "\n")
    else:
        _print_table(explanation, stream)


def _nothing(explanation: Explanation) -> str:
    return f"no failure found in {plural(explanation.line_count, 'line')}"


def _stop_words(stop: LastOutput) -> str:
    return "the log stops before the job says that it has finished" + (f"; it was {stop.doing}" if stop.doing else "")


def _circumstances(cause: Cause) -> str:
    """`in rank 1, last seen loading weights`"""
    parts = [cause.rank is not None and f"in rank {cause.rank}", cause.doing and f"last seen {cause.doing}"]
    return ", ".join(part for part in parts if part)


def _quotes(cause: Cause) -> list[tuple[int, str, bool]]:
    """Each line's number and text, and whether it is only the job's last output."""
    last = [(*cause.last_output, True)] if cause.last_output and cause.last_output not in cause.quotes else []
    return [*last, *((*quote, False) for quote in cause.quotes)]


def _print_table(explanation: Explanation, stream: TextIO) -> None:
    from preflight.render.page import Page

    with Page(stream) as page:
        if not explanation.causes:
            page.paragraph((_nothing(explanation), "green"))
        if stop := explanation.stopped_at:
            page.paragraph(_stop_words(stop), indent=2)
            page.grid([[(f"line {stop.quote.number}", "dim"), stop.quote.text]], indent=2)
            page.fixes([stop.fix])
        for number, cause in enumerate(explanation.causes):
            if number:
                page.line()
            page.grid([[(cause.certainty.upper(), _STYLES[cause.certainty]), (cause.id, "bold"), cause.summary]])
            if circumstances := _circumstances(cause):
                page.paragraph(circumstances, indent=2)
            page.line()
            rows = [((f"line {at}", "dim"), (text, "dim" if is_last else "")) for at, text, is_last in _quotes(cause)]
            page.grid(rows, indent=2)
            for finding in cause.findings:
                page.paragraph(finding, indent=2)
            page.line()
            page.fixes(cause.fixes)
        for quote, reason in explanation.dismissed:
            page.line()
            page.grid([[("not a cause", "bold"), reason]])
            page.grid([[(f"line {quote.number}", "dim"), (quote.text, "dim")]], indent=2)


def _markdown(explanation: Explanation) -> Iterator[str]:
    from preflight.render.markdown import code_block, escape, fix_blocks

    yield "## preflight explain" + ("" if explanation.causes else f": {_nothing(explanation)}")
    if stop := explanation.stopped_at:
        yield escape(_stop_words(stop))
        yield code_block(f"{stop.quote.number}: {stop.quote.text}")
        yield from fix_blocks([stop.fix])
    for cause in explanation.causes:
        yield f"### {cause.id} ({cause.certainty})"
        yield escape("; ".join(filter(None, (cause.summary, _circumstances(cause)))))
        yield code_block("\n".join(f"{number}: {text}" for number, text, _ in _quotes(cause)))
        if cause.findings:
            yield "\n".join(f"- {escape(finding)}" for finding in cause.findings)
        yield from fix_blocks(cause.fixes)
    for quote, reason in explanation.dismissed:
        yield f"**Not a cause:** {reason}"
        yield code_block(f"{quote.number}: {quote.text}")


def _data(explanation: Explanation) -> dict[str, Any]:
    causes = [
        {
            "id": cause.id,
            "certainty": cause.certainty,
            "summary": cause.summary,
            "rank": cause.rank,
            "doing": cause.doing,
            "last_output": cause.last_output and cause.last_output.text,
            "evidence": [*(quote.text for quote in cause.quotes), *cause.findings],
            "lines": [quote.number for quote in cause.quotes],
            "fixes": [{"text": fix.full_text} | ({"set": dict(fix.set)} if fix.set else {}) for fix in cause.fixes],
        }
        for cause in explanation.causes
    ]
    data: dict[str, Any] = {"schema": SCHEMA, "causes": causes}
    if stop := explanation.stopped_at:
        data["stopped_at"] = {"line": stop.quote.number, "text": stop.quote.text, "doing": stop.doing}
    return data
