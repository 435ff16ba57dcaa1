"""From clues to causes: the first real failure, and not what followed from it. Pure."""

import re
from collections.abc import Sequence
from dataclasses import replace

from preflight.explain.activity import TRAINING, Activity, is_partway
from preflight.explain.advice import with_fitting_cures
from preflight.explain.clues import Clue
from preflight.explain.reader import LogEvidence
from preflight.explain.signatures import exits
from preflight.explain.signatures.hangs import WHERE_IT_WAITS
from preflight.explain.signatures.signature import Signature, Weight
from preflight.records.explanation import CERTAINTIES, Cause, Dismissed, Explanation, LastOutput, Line

MOST_CAUSES = 3
MOST_QUOTES = 3  # of a cause's own, beside its frame and the launcher's report

_MAY_FOLLOW_A_WARNING = ("abi", "no-kernel-image", "python-error")
_RUNTIMES = ("slurm", "kubernetes", "wsl")


def weigh(evidence: LogEvidence) -> Explanation:
    """Choose the causes among a log's clues."""
    clues = _with_revived(evidence)
    leads = _leads(clues)
    causes = [_cause(lead, clues, evidence, is_first=lead is leads[0]) for lead in leads]
    causes = _with_hang(causes, leads, evidence)
    dismissed = [Dismissed(line, why) for why, line in evidence.harmless.items()]
    if not causes or causes[0].id in _MAY_FOLLOW_A_WARNING:
        dismissed = []
    if evidence.outlived and clues is evidence.clues:
        dismissed.append(Dismissed(evidence.outlived.quote, "the job went on after it"))
    host = evidence.mentions["host"].text.rstrip(".") if "host" in evidence.mentions else None
    runtime = next((name for name in _RUNTIMES if name in evidence.mentions), None)
    if runtime is None and re.fullmatch("[0-9a-f]{12}", host or ""):  # Docker names a container so
        runtime = "docker"
    stop = None if causes else _early_stop(evidence.ending)
    return Explanation(tuple(causes), tuple(sorted(dismissed)), evidence.line_count, host, runtime, stop)


def _early_stop(ending: Activity) -> LastOutput | None:
    """Many a job's last word is its last step, so steps show an early stop only if they count towards an end."""
    last = ending.last_output
    if not last or ending.succeeded or (ending.doing == TRAINING and not is_partway(last.text)):
        return None
    return LastOutput(last, ending.doing, WHERE_IT_WAITS)


def _with_hang(causes: list[Cause], leads: Sequence[Clue], evidence: LogEvidence) -> list[Cause]:
    """Put first a hang at which the log ends, or which somebody ended."""
    if not leads:
        hang = evidence.ending.hang
    elif _was_given_up(leads[0].signature):
        hang = leads[0].hang
    else:
        return causes
    if not hang:
        return causes
    signature = hang.signature
    first = Cause(signature.id, signature.summary, signature.certainty, (hang.line,), signature.fixes)
    return [first, *causes][:MOST_CAUSES]


def _was_given_up(signature: Signature) -> bool:
    """A node that is taken away says nothing about the job, whereas a person or a time limit ends one that waits."""
    return signature.id == "time-limit" or (signature.id == "terminated" and signature.weight == Weight.VAGUE)


def _with_revived(evidence: LogEvidence) -> list[Clue]:
    """Steps may follow a fatal exception: other ranks run on, and buffered output is written last."""
    lost, clues = evidence.outlived, evidence.clues
    exited = any(clue.report in (exits.FIRST, exits.FINAL) and clue.signature.id == "exit-code" for clue in clues)
    if not (lost and lost.uncaught) or any(clue.signature.weight > Weight.ECHO for clue in clues):
        return clues
    if exited:
        return [replace(lost, signature=lost.signature._replace(certainty="likely")), *clues]
    # A handler at the top of a module prints the same, most often for an optional import.
    is_import = lost.raised and lost.raised.name in ("ImportError", "ModuleNotFoundError")
    if evidence.ends_in_steps and not is_import:
        return [replace(lost, signature=lost.signature._replace(certainty="possible")), *clues]
    return clues


def _leads(clues: Sequence[Clue]) -> list[Clue]:
    """The clue that each cause rests on, likeliest first."""
    weights = {clue.place: _weight(clue, clues) for clue in clues}
    best = max(weights.values(), default=Weight.BARE)
    heaviest = [clue for clue in clues if weights[clue.place] == best]
    if best < Weight.STRONG:
        unclear = ("aborted", "python-error")  # any other echo says more than these
        return sorted(heaviest, key=lambda clue: best == Weight.ECHO and clue.signature.id in unclear)[:1]
    leads: dict[str, Clue] = {}
    for clue in heaviest:
        follows = any(lead.attempt == clue.attempt for lead in leads.values())
        is_aftermath = follows if clue.report in (None, exits.FIRST) else bool(leads)
        if not (is_aftermath and (clue.report or clue.signature.id == "python-error")):
            leads.setdefault(clue.signature.id, clue)
    return list(leads.values())[:MOST_CAUSES]


def _weight(clue: Clue, clues: Sequence[Clue]) -> Weight:
    signature = clue.signature
    earlier = [other for other in clues if other.place < clue.place]
    if signature.id == "terminated" and signature.weight == Weight.VAGUE and any(map(_is_other_death, earlier)):
        return Weight.BARE  # it is the others being stopped
    if signature is exits.KILLED:
        # Whoever stops a job sends SIGKILL when SIGTERM is not enough.
        stopped = any(other.signature.id == "terminated" and other.attempt == clue.attempt for other in earlier)
        taken = any(
            other.signature.id in ("time-limit", "terminated") and other.signature.weight == Weight.STRONG
            for other in clues
        )
        if clue.report != exits.FIRST and (stopped or taken):
            return Weight.BARE
    if signature.id == "exit-code" and clue.report == exits.FIRST and _left_the_others(clue, earlier):
        return Weight.VAGUE
    later = (other for other in clues if other.place > clue.place and other.attempt == clue.attempt)
    if signature.id == "python-error" and any(_overrules(other, clue) for other in later):
        return min(signature.weight, Weight.ECHO)
    is_handled = signature.only_raised and not clue.uncaught  # as when an optional package fails to load
    if is_handled and any(other.uncaught and other.signature.weight == Weight.STRONG for other in later):
        return Weight.ECHO
    return signature.weight


def _left_the_others(report: Clue, earlier: Sequence[Clue]) -> bool:
    """The rank exited without a word, and only the others complained."""
    return report.rank is not None and all(other.rank not in (None, report.rank) for other in earlier)


def _is_other_death(clue: Clue) -> bool:
    return clue.report in (exits.FIRST, exits.FINAL) and clue.signature.id != "terminated"


def _overrules(later: Clue, exception: Clue) -> bool:
    """Whether an exception was handled, or was itself caused by what the log tells of only later."""
    if later.signature.weight < Weight.STRONG:
        return False
    other_rank = None not in (later.rank, exception.rank) and later.rank != exception.rank
    if later.report == exits.FIRST:  # no exception in one rank sends a signal to another
        return other_rank or not exception.uncaught or (later.signature is exits.KILLED and exception.rank is None)
    is_fatal = later.uncaught or later.report == exits.FINAL or later.signature.id != "python-error"
    return is_fatal and not exception.uncaught and not other_rank


def _cause(lead: Clue, clues: Sequence[Clue], evidence: LogEvidence, is_first: bool) -> Cause:
    id, rank = lead.signature.id, lead.rank
    same = [
        lead,
        *(clue for clue in clues if clue.signature.id == id and clue.signature.weight >= lead.signature.weight),
    ]
    if id == "python-error":
        same = [lead]
    surest = min(same, key=lambda clue: CERTAINTIES.index(clue.signature.certainty))
    own: dict[str, Line] = {}
    for clue in (lead, surest, *same):
        own.setdefault(clue.signature.summary, clue.quote)
    quotes = [*list(own.values())[:MOST_QUOTES], evidence.warnings.get(id), lead.raised and lead.raised.frame]
    quotes.append(evidence.mentions.get("crashing frame") if lead.report and lead.signature.id != "host-oom" else None)
    report = _report_of(lead, clues)
    if report and is_first:
        quotes.append(report.quote)
        rank = report.rank if rank is None and lead.signature.weight != Weight.ECHO else rank
    times = evidence.failed_attempts[id]
    cause = Cause(
        id=id,
        summary=surest.signature.summary,
        certainty=surest.signature.certainty if is_first else "possible",
        quotes=tuple(sorted(dict.fromkeys(filter(None, quotes)), key=lambda line: line.number)),
        fixes=surest.signature.fixes,
        rank=rank,
        doing=lead.doing,
        last_output=lead.last_output,
        findings=(f"the launcher reported this {times:,} times: restarts or nodes",) if times > 1 else (),
    )
    return with_fitting_cures(cause, lead, uses_optix="optix" in evidence.mentions)


def _report_of(lead: Clue, clues: Sequence[Clue]) -> Clue | None:
    """The launcher's, which comes after the error, unless the error is only in the launcher's own table."""
    reports = {clue.attempt: clue for clue in reversed(clues) if clue.report == exits.FIRST}
    before = reports.get(lead.attempt - 1)
    return reports.get(lead.attempt) or (
        before if lead.raised and before and before.signature.id == "exit-code" else None
    )
