"""Why the script died, and whether anything that `measure` stands in for may be to blame."""

import io
import re
from dataclasses import replace
from itertools import pairwise

from preflight.explain import explain_log
from preflight.process import signal_name
from preflight.records.explanation import Cause
from preflight.records.measurement import Death, Measurement
from preflight.runner.events import (
    BatchServed,
    DeviceState,
    ErrorRaised,
    GroupCreated,
    Jumped,
    Progressed,
    RankKilled,
    StoodIn,
)
from preflight.runner.spec import Hardware
from preflight.runner.stats import RunStats
from preflight.runner.supervisor import RunResult

MOST_ERROR_LETTERS = 300
REPEATED_LETTERS = 60  # a cause that quotes so much of the error adds nothing to it
LAST_LINES = 20  # of the output: a launcher adds some of its own after the error
OTHERS_SHARE = 0.05  # of a card: a desktop takes less, and is there in the real job too

_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?((?:\w+\.)*\w*(?:Error|Exception)\b.*)", re.MULTILINE)
_OUT_OF_MEMORY = re.compile(r"CUDA out of memory|HIP out of memory|CUDA error: out of memory")
_COLOUR = r"\x1b\[[\d;]*m"
_BAD_MODULE = re.compile(r"^\S*python[\d.]*: .*No module named")  # from `python -m`
_BAD_IMPORT = re.compile(rf"^ModuleNotFoundError|^ImportError: (cannot import name|No module)|{_BAD_MODULE.pattern}")
_BAD_CODE_OR_FLAG = re.compile(
    r"""^(SyntaxError|IndentationError|TabError)\b
    | :\ error:\ (unrecognized\ arguments|argument\ |ambiguous\ option|the\ following\ arguments)  # argparse
    | ^Error:\ No\ such\ option | not\ used\ by\ the\ HfArgumentParser | Could\ not\ override  # click, HF, Hydra
    """,
    re.VERBOSE,
)
_BAD_NAME = re.compile(  # in the installed libraries
    r"""^AttributeError:\ module\ '[\w.]+'\ has\ no\ attribute | ^AttributeError:\ `[\w.]+`\ was\ removed
    | ^UnpicklingError:\ Weights\ only\ load\ failed\.\ This\ file\ can\ still
    | ^TypeError:\ .*\(\)\ (got\ an\ unexpected\ keyword|missing\ \d+\ required|takes\ .*\ positional)
    """,
    re.VERBOSE,
)
_WRONG_TYPE = re.compile(  # or device: neither depends on the step
    r"No available kernel|expected scalar type|have the same dtype|Input type \(|to be on the same device"
)
_SHORT_SCHEDULE = re.compile(r"^ValueError: Tried to step \d+ times")
_MAY_BE_THE_MACHINES = re.compile(
    r"out of memory|CUDA error|CUBLAS|CUDNN|NCCL|driver|timed? ?out|no such|not found|not exist|not find|could not"
    r"|unable to|not available|not installed|not implemented|not support|empty|killed|shared memory|download"
    r"|Triton|Inductor|dynamo|compil|\bfake\b|available kernel",
    re.IGNORECASE,
)
_OUR_ERROR = "preflight's virtual GPU"  # in its text for the error codes that a real card would not give
_QUICK_LOOK = "measure the first steps alone: --no-cycle"
_ON_VIRTUAL = "see what it needs, and the batch that fits: measure with --virtual"


def death_of(run: RunResult) -> Death | None:
    """Return how the script died, or None if it did not."""
    stats, ending = run.stats, run.ending
    errors = _without_passed_on(stats)
    own_errors = [error for error in errors if error in stats.first.all(ErrorRaised)]
    has_failed = ending.code != 0 or bool(own_errors)
    # A job script may end well although its training died, or get over the error of an earlier program.
    if run.reason != "ended" or not (has_failed or (errors and not stats.first.steps)):
        return None
    shown = [error for error in errors if _is_shown(error, ending.output)]
    raised = next(iter(own_errors or [error for error in reversed(shown) if error.line]), None)
    error = _first_line(raised.text) if raised else _error_in_output(run)
    progress = stats.first.last(Progressed)
    step = progress.step if progress and stats.first.has(Jumped) else None
    death = Death(error=error[:MOST_ERROR_LETTERS], line=raised.line if raised else None, step=step)
    if raised and raised.was_cut_short:
        cause_text = "the rehearsal ended a loader early, and the script expected more batches"
        return replace(death, cause=cause_text, fixes=(_QUICK_LOOK,), is_ours=True)
    if run.faults or (raised and raised.is_ours) or _OUR_ERROR in error:
        return replace(death, cause=next(iter(run.faults), None), is_ours=True)
    if blame := run.interference.blame(error, "\n".join(_last_lines(run)), was_raised=raised is not None):
        return replace(death, cause=blame.cause, fixes=(blame.fix,), is_ours=True)
    if may_come_of_a_jump(run):
        cause_text = "skipped steps or made-up values may have caused this, and there was no time to confirm it"
        return replace(death, cause=cause_text, fixes=("see whether the real job can meet that error",), is_ours=True)
    cause = _cause(_since_the_error_before(script_output(run), shown, raised))
    is_fatal = has_failed and (bool(own_errors) or _was_printed_last(error, run))
    return replace(
        death,
        cause=cause.summary if cause and error[:REPEATED_LETTERS] not in cause.summary else None,
        fixes=tuple(fix.full_text for fix in cause.fixes) if cause else (),
        is_import=bool(_BAD_IMPORT.search(error) or _BAD_NAME.search(error)),
        is_certain=is_fatal and (_is_never_ours(error, cause, run) or bool(raised and _is_own_fault(raised, run))),
    )


def _is_shown(error: ErrorRaised, output: str) -> bool:
    """Only the end of the output is kept, so of a long message only its last line may be there."""
    return _first_line(error.text) in output or error.text.strip().rpartition("\n")[2] in output


def may_come_of_a_jump(run: RunResult) -> bool:
    """Say whether the script died of something that skipped steps or batches could have caused."""
    rank = run.stats.first
    if run.reason != "ended" or not rank.has(Jumped) or not (run.ending.code or rank.has(ErrorRaised)):
        return False
    raised = rank.last(ErrorRaised)
    if raised is None:
        return True
    if _SHORT_SCHEDULE.search(raised.text):  # a jump may have passed the end of data whose length is unknown
        has_seen_its_end = any(batch.is_last and batch.feeds_steps for batch in rank.all(BatchServed))
        return not has_seen_its_end or any(progress.has_cut_a_stream for progress in rank.all(Progressed))
    is_about_the_batch = raised.is_in_model and rank.has_picked_batch
    if raised.is_in_model and _WRONG_TYPE.search(raised.text):  # unless a cast lay behind a condition that was lost
        return any(progress.lost_lines or progress.clock_lines for progress in rank.all(Progressed)[-1:])
    return not (is_about_the_batch or _is_wrong_code(raised) or _OUT_OF_MEMORY.search(raised.text))


def _is_wrong_code(raised: ErrorRaised) -> bool:
    patterns = (_BAD_IMPORT, _BAD_CODE_OR_FLAG, _BAD_NAME)
    return _is_unknown_name(raised) or any(pattern.search(raised.text) for pattern in patterns)


def _is_unknown_name(raised: ErrorRaised) -> bool:
    return raised.text.startswith("NameError: ") and not raised.is_name_set_elsewhere


def _is_own_fault(raised: ErrorRaised, run: RunResult) -> bool:
    """Say whether the real job would meet this error too, with its own data, ranks and values."""
    stats, error = run.stats, _first_line(raised.text)
    if raised.is_systems or (stats.has(StoodIn) and not _BAD_NAME.search(error)):
        return False
    if _BAD_NAME.search(error) or _is_unknown_name(raised) or _SHORT_SCHEDULE.search(error):
        return stats.has_gpu or not re.search("cuda|nccl", error, re.IGNORECASE)  # a CPU build lacks CUDA's names
    if _MAY_BE_THE_MACHINES.search(raised.text) or not (stats.has_gpu or stats.first.steps):
        return False
    device, group = stats.first.last(DeviceState) or DeviceState(), stats.last(GroupCreated)
    if raised.is_in_model:
        return not (device.invented_shape_at or (raised.follows_invented_value and not stats.first.has_picked_batch))
    # Before the first step, data that is not on this machine shows as any error at all.
    has_invented = raised.follows_invented_value or bool(device.invented_reads)
    return stats.first.steps > 0 and not has_invented and not (group and group.world_size > 1)


def script_output(run: RunResult) -> str:
    """Return the last output, without the tracebacks of the launchers that only passed the script's error on."""
    output, own = re.sub(_COLOUR, "", run.ending.output), _without_passed_on(run.stats)
    if not own or own[-1] is run.stats.last(ErrorRaised):
        return output
    ends = re.search(rf"^(\[rank\d+\]: )?[\w.]*{re.escape(_first_line(own[-1].text))}$", output, re.MULTILINE)
    return output[: ends.end()] if ends else output


def _without_passed_on(stats: RunStats) -> list[ErrorRaised]:
    """A launcher dies in its turn once the script that it started has."""
    errors = stats.all(ErrorRaised)
    own = errors[:1]
    for before, error in pairwise(errors):
        if not (error.failed_child and before.command in error.failed_child):
            own.append(error)
    return own


def _is_never_ours(error: str, cause: Cause | None, run: RunResult) -> bool:
    if _BAD_IMPORT.search(error):  # unless a job script could not activate its environment here
        return "command not found" not in run.ending.output
    if cause and cause.id == "precision" and cause.certainty == "certain":
        return run.stats.has_gpu
    return bool(_BAD_CODE_OR_FLAG.search(error))


def _was_printed_last(error: str, run: RunResult) -> bool:
    """A script may print the error of an optional import, go on, and exit for another reason."""
    lines = [line for line in _last_lines(run) if line and "HYDRA_FULL_ERROR" not in line]
    if _BAD_IMPORT.search(error) and not _BAD_MODULE.search(error) and not run.stats.has(ErrorRaised):
        lines = lines[-1:]
    return error in "\n".join(lines)


def _last_lines(run: RunResult) -> list[str]:
    return [line.strip() for line in script_output(run).splitlines()[-LAST_LINES:]]


def _first_line(text: str) -> str:
    return re.sub(_COLOUR, "", text).strip().partition("\n")[0]


def _error_in_output(run: RunResult) -> str:
    ending = run.ending
    if killed := run.stats.last(RankKilled):
        return f"killed by {signal_name(killed.signal)}"
    if known := [line for line in _last_lines(run) if _BAD_MODULE.search(line) or _BAD_CODE_OR_FLAG.search(line)]:
        return known[-1]
    raised = [found for found in _EXCEPTION.findall(ending.output) if "CalledProcessError" not in found]
    if raised and not ending.signal:
        return str(raised[-1])
    if ending.code not in (None, 1, 126, 127):  # its last line may be any output
        return f"exit code {ending.code}"
    return ending.failure or "exit code 0"


def _since_the_error_before(output: str, errors: list[ErrorRaised], fatal: ErrorRaised | None) -> str:
    """An error that the job got over would be explained in place of the one that ended it."""
    earlier = errors[: errors.index(fatal)] if fatal and fatal in errors else []
    return output.partition(_first_line(earlier[-1].text))[2] if earlier else output


def _cause(output: str) -> Cause | None:
    causes = explain_log(io.BytesIO(output.encode())).causes
    return next((cause for cause in causes[:1] if cause.id != "exit-code"), None)


def with_real_shortage(measurement: Measurement, hardware: Hardware) -> Measurement:
    """Running out of a real GPU's memory is the job's death, unless other processes held the card."""
    death = measurement.outcome.death
    if hardware.gpu != "real" or not death or not _OUT_OF_MEMORY.search(death.error):
        return measurement
    usable = hardware.usable_bytes
    least_free = min((gpu.free for gpu in hardware.gpus if gpu.free is not None), default=usable)
    if usable - least_free > OTHERS_SHARE * usable:
        doubt = "other processes held part of the GPU when it ran out of memory"
        gpu = replace(measurement.gpu, doubt=doubt)
        outcome = replace(measurement.outcome, death=replace(death, cause=doubt, fixes=(_ON_VIRTUAL,)))
    else:
        gpu = replace(measurement.gpu, ran_out_of=usable)
        death = replace(death, is_certain=True, fixes=(_ON_VIRTUAL, *death.fixes))
        outcome = replace(measurement.outcome, death=death, finished=False)
    return replace(measurement, outcome=outcome, gpu=gpu)
