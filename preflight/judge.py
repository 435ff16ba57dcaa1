"""Running the checks on a context: choosing them, surviving them, and trying the fixes that they offer. Pure."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from preflight.fixes.writing import can_apply, spell
from preflight.inputs.scalars import nearest
from preflight.plugins import Check
from preflight.records.context import Context
from preflight.records.errors import InputError
from preflight.records.report import Verdict
from preflight.records.result import SEVERITY, Fix, Result


def _covers(pattern: str, id: str) -> bool:
    return f"{id}.".startswith(pattern.rstrip(".*") + ".")


class Selection(NamedTuple):
    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()

    def refuse_unknown(self, checks: Sequence[Check]) -> None:
        ids = [one.id for one in checks]
        for flag, patterns in (("--select", self.select), ("--ignore", self.ignore)):
            for name in (pattern.partition(":")[0] for pattern in patterns):
                if not any(_covers(name, id) for id in ids):
                    near = nearest(name, [*ids, *(id.partition(".")[0] for id in ids)])
                    cure = f"the nearest is {near}" if near else "`preflight list` shows them"
                    raise InputError(f"{flag} {name}: there is no such check; {cure}")

    def reason_to_skip(self, id: str, subject: str | None = None, whole: bool = False) -> str | None:
        """`whole` asks about a check before it has run, when any of its subjects may be wanted."""

        def names(pattern: str, any_subject: bool) -> bool:
            name, _, wanted = pattern.partition(":")
            return _covers(name, id) and (not wanted or any_subject or wanted == subject)

        if any(names(pattern, False) for pattern in self.ignore):
            return "ignored" if whole else f"{subject} is ignored"
        if self.select and not any(names(pattern, whole) for pattern in self.select):
            return "not selected"
        return None


def judge(ctx: Context, checks: Sequence[Check], selection: Selection) -> tuple[Verdict, ...]:
    verdicts = [_verdict(one, ctx, selection) for one in checks]
    failing = {verdict.id for verdict in verdicts if verdict.status == "fail"}

    def tried(fix: Fix, id: str, finding: Result) -> Fix | None:
        """The fix with its lines to paste; without `set` if it cures only a part; None if it breaks something."""
        if not fix.set:
            return fix
        try:
            trial = ctx.what_if(fix.set)
        except InputError:
            return replace(fix, set=None)
        still = {one.id for one in checks if _verdict(one, trial, selection).status == "fail"}
        if not can_apply(fix.set, trial.job):
            return None
        fix = replace(fix, paste=fix.paste or spell(fix.set, ctx.job, trial.job))
        if still - failing:
            return None if len(finding.fixes) > 1 else replace(fix, set=None)
        return replace(fix, set=None) if id in still else fix

    def with_tried_fixes(finding: Result, id: str) -> Result:
        fixes = tuple(filter(None, (tried(fix, id, finding) for fix in finding.fixes)))
        return replace(finding, fixes=fixes or tuple(replace(fix, set=None) for fix in finding.fixes))

    return tuple(
        Verdict(verdict.id, tuple(with_tried_fixes(finding, verdict.id) for finding in verdict.findings))
        for verdict in verdicts
    )


def _verdict(one: Check, ctx: Context, selection: Selection) -> Verdict:
    if reason := selection.reason_to_skip(one.id, whole=True):
        return Verdict(one.id, (Result.skip(reason),))
    findings = [
        Result.skip(reason) if (reason := selection.reason_to_skip(one.id, finding.subject)) else finding
        for finding in _findings(one, ctx)
    ]
    findings.sort(key=lambda finding: (-SEVERITY[finding.status], finding.is_undecided))
    return Verdict(one.id, tuple(findings) or (Result.skip("nothing to check"),))


def _findings(one: Check, ctx: Context) -> list[Result]:
    findings: list[Result] = []
    try:
        returned = one.function(ctx)
        for finding in returned if hasattr(returned, "__iter__") and not isinstance(returned, str) else [returned]:
            if not isinstance(finding, Result):
                raise TypeError(f"a check must give a Result, not {type(finding).__name__}")
            findings.append(_on_evidence(replace(finding, summary=str(finding.summary)), ctx))
    except (Exception, SystemExit) as error:
        findings.append(_crash(one.id, error))
    return findings


def _on_evidence(finding: Result, ctx: Context) -> Result:
    """Lower a failure to a warning if it rests on a guess. No check decides this for itself."""
    guesses = [name for name in finding.rests_on if not ctx.is_certain(name)]
    if finding.status != "fail" or not guesses:
        return finding
    reason = f"a warning only, as this is not certain: {', '.join(guesses)}"
    return replace(finding, status="warn", details=(*finding.details, reason))


def _crash(id: str, error: BaseException) -> Result:
    import traceback

    frame = traceback.extract_tb(error.__traceback__)[-1]
    return Result.warn(
        f"the check crashed: {type(error).__name__}: {error}",
        fix=f"report this to the check's authors; --ignore {id} skips it",
        details=[f"at {frame.filename}:{frame.lineno}"],
    )
