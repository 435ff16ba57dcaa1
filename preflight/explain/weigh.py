"""From clues to causes: the first real failure, and not what followed from it. Pure."""

import re
from collections.abc import Sequence
from dataclasses import replace

from preflight.explain.activity import LOADING_DATA, LOADING_WEIGHTS, SAVING
from preflight.explain.clues import Clue
from preflight.explain.reader import Notes
from preflight.explain.signatures import exits
from preflight.explain.signatures.signature import Weight
from preflight.records.explanation import CERTAINTIES, Cause, Dismissed, Explanation, Line
from preflight.records.result import Fix
from preflight.records.units import GiB

MOST_CAUSES = 3
MOST_QUOTES = 3  # of a cause's own, beside its frame and the launcher's report

_SIZE = r"(\d{1,9}(?:\.\d{1,9})?) ([KMG])iB"
_MAY_FOLLOW_A_WARNING = ("abi", "no-kernel-image", "python-error")
_RUNTIMES = ("slurm", "kubernetes", "wsl")
_LESS_RAM_WHILE = {
    LOADING_WEIGHTS: Fix(
        "map the checkpoint, so that no rank holds a second copy of the weights",
        paste='torch.load(path, map_location="cpu", mmap=True)',
    ),
    LOADING_DATA: Fix("load samples when they are asked for, or from a mapped file: each rank caches its own copy"),
    SAVING: Fix("save sharded checkpoints, so that no rank gathers the whole model"),
}
_OPTIX = Fix(
    "this job uses OptiX, which crashes without the driver's libnvoptix.so.1; a container needs",
    paste="docker run --gpus all -e NVIDIA_DRIVER_CAPABILITIES=all ...",
)
_DEFRAGMENT = Fix(
    "torch held more than this unused, in fragments; let it join them",
    paste="export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
)


def weigh(notes: Notes) -> Explanation:
    clues = _with_revived(notes)
    leads = _leads(clues)
    causes = [_cause(lead, clues, notes, is_first=lead is leads[0]) for lead in leads]
    dismissed = [Dismissed(line, why) for why, line in notes.harmless.items()]
    if not causes or causes[0].id in _MAY_FOLLOW_A_WARNING:
        dismissed = []
    if notes.outlived and clues is notes.clues:
        dismissed.append(Dismissed(notes.outlived.quote, "the job went on after it"))
    host = notes.mentions["host"].text.rstrip(".") if "host" in notes.mentions else None
    runtime = next((name for name in _RUNTIMES if name in notes.mentions), None)
    if runtime is None and re.fullmatch("[0-9a-f]{12}", host or ""):  # Docker names a container so
        runtime = "docker"
    return Explanation(tuple(causes), tuple(sorted(dismissed)), notes.line_count, host, runtime)


def _with_revived(notes: Notes) -> list[Clue]:
    """Steps may follow a fatal exception: other ranks run on, and buffered output is written last."""
    lost, clues = notes.outlived, notes.clues
    exited = any(clue.report in (exits.FIRST, exits.FINAL) and clue.sign.id == "exit-code" for clue in clues)
    if not (lost and lost.uncaught) or any(clue.sign.weight > Weight.ECHO for clue in clues):
        return clues
    if exited:
        return [replace(lost, sign=lost.sign._replace(certainty="likely")), *clues]
    # A handler at the top of a module prints the same, most often for an optional import.
    is_import = lost.raised and lost.raised.name in ("ImportError", "ModuleNotFoundError")
    if notes.ends_in_steps and not is_import:
        return [replace(lost, sign=lost.sign._replace(certainty="possible")), *clues]
    return clues


def _leads(clues: Sequence[Clue]) -> list[Clue]:
    """The clue that each cause rests on, likeliest first."""
    weights = {clue.place: _weight(clue, clues) for clue in clues}
    best = max(weights.values(), default=Weight.BARE)
    heaviest = [clue for clue in clues if weights[clue.place] == best]
    if best < Weight.STRONG:
        unclear = ("aborted", "python-error")  # any other echo says more than these
        return sorted(heaviest, key=lambda clue: best == Weight.ECHO and clue.sign.id in unclear)[:1]
    leads: dict[str, Clue] = {}
    for clue in heaviest:
        follows = any(lead.attempt == clue.attempt for lead in leads.values())
        is_aftermath = follows if clue.report in (None, exits.FIRST) else bool(leads)
        if not (is_aftermath and (clue.report or clue.sign.id == "python-error")):
            leads.setdefault(clue.sign.id, clue)
    return list(leads.values())[:MOST_CAUSES]


def _weight(clue: Clue, clues: Sequence[Clue]) -> Weight:
    sign = clue.sign
    earlier = [other for other in clues if other.place < clue.place]
    if sign.id == "terminated" and sign.weight == Weight.VAGUE and any(map(_is_other_death, earlier)):
        return Weight.BARE  # it is the others being stopped
    if sign is exits.KILLED:
        # Whoever stops a job sends SIGKILL when SIGTERM is not enough.
        stopped = any(other.sign.id == "terminated" and other.attempt == clue.attempt for other in earlier)
        taken = any(
            other.sign.id in ("time-limit", "terminated") and other.sign.weight == Weight.STRONG for other in clues
        )
        if clue.report != exits.FIRST and (stopped or taken):
            return Weight.BARE
    if sign.id == "exit-code" and clue.report == exits.FIRST and _left_the_others(clue, earlier):
        return Weight.VAGUE
    later = (other for other in clues if other.place > clue.place and other.attempt == clue.attempt)
    if sign.id == "python-error" and any(_overrules(other, clue) for other in later):
        return min(sign.weight, Weight.ECHO)
    return sign.weight


def _left_the_others(report: Clue, earlier: Sequence[Clue]) -> bool:
    """The rank exited without a word, and only the others complained."""
    return report.rank is not None and all(other.rank not in (None, report.rank) for other in earlier)


def _is_other_death(clue: Clue) -> bool:
    return clue.report in (exits.FIRST, exits.FINAL) and clue.sign.id != "terminated"


def _overrules(later: Clue, exception: Clue) -> bool:
    """Whether an exception was handled, or was itself caused by what the log tells of only later."""
    if later.sign.weight < Weight.STRONG:
        return False
    other_rank = None not in (later.rank, exception.rank) and later.rank != exception.rank
    if later.report == exits.FIRST:  # no exception in one rank sends a signal to another
        return other_rank or not exception.uncaught or (later.sign is exits.KILLED and exception.rank is None)
    is_fatal = later.uncaught or later.report == exits.FINAL or later.sign.id != "python-error"
    return is_fatal and not exception.uncaught and not other_rank


def _cause(lead: Clue, clues: Sequence[Clue], notes: Notes, is_first: bool) -> Cause:
    id, rank = lead.sign.id, lead.rank
    same = [lead, *(clue for clue in clues if clue.sign.id == id and clue.sign.weight >= lead.sign.weight)]
    if id == "python-error":
        same = [lead]
    surest = min(same, key=lambda clue: CERTAINTIES.index(clue.sign.certainty))
    own: dict[str, Line] = {}
    for clue in (lead, surest, *same):
        own.setdefault(clue.sign.summary, clue.quote)
    quotes = [*list(own.values())[:MOST_QUOTES], notes.warnings.get(id), lead.raised and lead.raised.frame]
    quotes.append(notes.mentions.get("crashing frame") if lead.report and lead.sign.id != "host-oom" else None)
    report = _report_of(lead, clues)
    if report and is_first:
        quotes.append(report.quote)
        rank = report.rank if rank is None and lead.sign.weight != Weight.ECHO else rank
    times = notes.failed_attempts[id]
    return Cause(
        id=id,
        summary=surest.sign.summary,
        certainty=surest.sign.certainty if is_first else "possible",
        quotes=tuple(sorted(dict.fromkeys(filter(None, quotes)), key=lambda line: line.number)),
        fixes=(*_fitting_fixes(lead, notes), *surest.sign.fixes),
        rank=rank,
        doing=lead.doing,
        last_output=lead.last_output,
        findings=(f"the launcher reported this {times:,} times: restarts or nodes",) if times > 1 else (),
    )


def _report_of(lead: Clue, clues: Sequence[Clue]) -> Clue | None:
    """The launcher's, which comes after the error, unless the error is only in the launcher's own table."""
    reports = {clue.attempt: clue for clue in reversed(clues) if clue.report == exits.FIRST}
    before = reports.get(lead.attempt - 1)
    return reports.get(lead.attempt) or (before if lead.raised and before and before.sign.id == "exit-code" else None)


def _fitting_fixes(lead: Clue, notes: Notes) -> list[Fix]:
    """What the circumstances add to the usual cures."""
    if lead.sign.id == "host-oom" and lead.doing in _LESS_RAM_WHILE:
        return [_LESS_RAM_WHILE[lead.doing]]
    if lead.sign.id == "segfault" and "optix" in notes.mentions:
        return [_OPTIX]
    if lead.sign.id == "gpu-oom":
        asked = _size(f"Tried to allocate {_SIZE}", lead.message)
        unused = _size(f"{_SIZE} is reserved by PyTorch but unallocated", lead.message)
        return [_DEFRAGMENT] if unused > max(asked, GiB) and asked else []
    return []


def _size(pattern: str, message: str) -> float:
    match = re.search(pattern, message)
    return float(match[1]) * 2 ** (10 * " KMG".index(match[2])) if match else 0
