"""Running the checks on a context: choosing them, surviving them, and trying the fixes that they offer. Pure."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from preflight.evidence import may_be_fatal, on_evidence, was_run_past
from preflight.fixes.writing import can_apply, spell
from preflight.plugins import Check
from preflight.records.context import Context
from preflight.records.errors import InputError
from preflight.records.report import IGNORED, NOT_SELECTED, Verdict
from preflight.records.result import SEVERITY, Fix, Result
from preflight.records.spelling import nearest


def _covers(pattern: str, id: str) -> bool:
    return f"{id}.".startswith(pattern.rstrip(".*") + ".")


class Selection(NamedTuple):
    """The patterns of `--select` and `--ignore`."""

    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()

    def refuse_unknown(self, checks: Sequence[Check]) -> None:
        """Raise InputError for a pattern that names no check."""
        ids = [one.id for one in checks]
        for flag, patterns in (("--select", self.select), ("--ignore", self.ignore)):
            for name in (pattern.partition(":")[0] for pattern in patterns):
                if not any(_covers(name, id) for id in ids):
                    near = nearest(name, [*ids, *(id.partition(".")[0] for id in ids)])
                    cure = f"the nearest is {near}" if near else "`preflight list` shows them"
                    raise InputError(f"{flag} {name}: there is no such check; {cure}")

    def reason_to_skip(self, id: str, subject: str | None = None, whole: bool = False) -> str | None:
        """Say why a finding is left out, if it is. `whole` asks about a check that has yet to run."""

        def names(pattern: str, any_subject: bool) -> bool:
            name, _, wanted = pattern.partition(":")
            return _covers(name, id) and (not wanted or any_subject or wanted == subject)

        if any(names(pattern, False) for pattern in self.ignore):
            return IGNORED if whole else f"{subject} is ignored"
        if self.select and not any(names(pattern, whole) for pattern in self.select):
            return NOT_SELECTED
        return None


def judge(ctx: Context, checks: Sequence[Check], selection: Selection, survives: bool = True) -> tuple[Verdict, ...]:
    """Run the checks, and try each fix that changes job keys before it is offered.

    A check's error becomes a warning, unless `survives` is false.
    """
    return _Judge(ctx, checks, selection, survives).verdicts()


class _Judge:
    def __init__(self, ctx: Context, checks: Sequence[Check], selection: Selection, survives: bool) -> None:
        self._ctx, self._checks, self._selection, self._survives = ctx, checks, selection, survives
        self._failing: set[str] = set()
        self._cleared: set[tuple[str, str | None]] = set()  # by the measurement: each check's id, and the subject

    def verdicts(self) -> tuple[Verdict, ...]:
        untried = [self._verdict(one, self._ctx) for one in self._checks]
        self._failing = {verdict.id for verdict in untried if may_be_fatal(verdict)}
        verdicts = []
        for verdict in untried:
            findings = [one for finding in verdict.findings for one in self._with_tried_fixes(finding, verdict.id)]
            verdicts.append(verdict._replace(findings=_worst_first(findings)))
        return tuple(verdicts)

    def _verdict(self, one: Check, ctx: Context) -> Verdict:
        if reason := self._selection.reason_to_skip(one.id, whole=True):
            return Verdict(one.id, (Result.skip(reason),), left_out=reason)
        findings, left_out = [], None
        for finding in self._findings(one, ctx):
            reason = self._selection.reason_to_skip(one.id, finding.subject)
            findings.append(Result.skip(reason) if reason else finding)
            if reason and reason != NOT_SELECTED:
                left_out = IGNORED
        return Verdict(one.id, _worst_first(findings) or (Result.skip("nothing to check"),), left_out)

    def _findings(self, one: Check, ctx: Context) -> Iterator[Result]:
        try:
            returned = one.function(ctx)
            is_several = isinstance(returned, Iterable) and not isinstance(returned, str)
            for finding in cast("Iterable[object]", returned) if is_several else [returned]:
                if not isinstance(finding, Result):
                    raise TypeError(f"a check must give a Result, not {type(finding).__name__}")
                yield self._weighed(replace(finding, summary=str(finding.summary)), one.id, ctx)
        except (Exception, SystemExit) as error:
            if not self._survives:
                raise
            yield _crash(one.id, error)

    def _weighed(self, finding: Result, id: str, ctx: Context) -> Result:
        """What ran outranks what was read. A fix was not run, so it keeps only what was cleared without it."""
        is_trial = ctx is not self._ctx
        if not is_trial and was_run_past(finding, ctx):
            self._cleared.add((id, finding.subject))
        elif not (is_trial and finding.point and (id, finding.subject) in self._cleared):
            return on_evidence(finding, id, ctx)
        details = [f"from its files, it seemed that {finding.summary}"]
        return Result.ok("the measured run got past this", details=details, subject=finding.subject)

    def _with_tried_fixes(self, finding: Result, id: str) -> list[Result]:
        if not finding.fixes:
            return [finding]
        as_advice = replace(finding, fixes=tuple(replace(fix, set=None) for fix in finding.fixes))
        try:
            fixes = [self._tried(fix, id, is_only=len(finding.fixes) == 1) for fix in finding.fixes]
        except InputError as error:  # the check misspelt a key or a value
            if not self._survives:
                raise
            return [as_advice, _crash(id, error)]
        kept = tuple(fix for fix in fixes if fix)
        return [replace(finding, fixes=kept) if kept else as_advice]

    def _tried(self, fix: Fix, id: str, is_only: bool) -> Fix | None:
        """Return the fix with its lines to paste; without `set` if it cures only a part; None if it does harm."""
        if not fix.set:
            return fix
        trial = self._ctx.what_if(fix.set)
        if not can_apply(fix.set, trial.job):
            return None
        fix = replace(fix, paste=fix.paste or spell(fix.set, self._ctx.job, trial.job))
        still = {one.id for one in self._checks if may_be_fatal(self._verdict(one, trial))}
        does_harm = bool(still - self._failing)
        if does_harm and not is_only:
            return None
        return replace(fix, set=None) if does_harm or id in still else fix


def _worst_first(findings: Iterable[Result]) -> tuple[Result, ...]:
    return tuple(sorted(findings, key=lambda finding: (-SEVERITY[finding.status], finding.is_undecided)))


def _crash(id: str, error: BaseException) -> Result:
    import traceback

    frame = traceback.extract_tb(error.__traceback__)[-1]
    return Result.warn(
        f"the check crashed: {type(error).__name__}: {error}",
        fix=f"report this to the check's authors; --ignore {id} skips it",
        details=[f"at {frame.filename}:{frame.lineno}"],
    )
