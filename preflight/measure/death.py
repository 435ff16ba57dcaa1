"""Why the script died, and whether anything that `measure` stands in for may be to blame."""

import io
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from preflight.explain import explain_log
from preflight.live.child import signal_name
from preflight.measure.hardware import Hardware
from preflight.measure.record import usable_bytes
from preflight.measure.supervisor import Attempt
from preflight.records.explanation import Cause
from preflight.records.measurement import Death, Measurement

MOST_ERROR_LETTERS = 300
OTHERS_SHARE = 0.05  # of a card: a desktop takes less, and is there in the real job too

_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?((?:\w+\.)*\w*(?:Error|Exception)\b.*)", re.MULTILINE)
_OUT_OF_MEMORY = re.compile(r"CUDA out of memory|HIP out of memory|CUDA error: out of memory")
_NEVER_OURS = re.compile(
    r"""^(ModuleNotFoundError|SyntaxError|IndentationError|TabError)\b | ^ImportError:\ cannot\ import\ name
    | :\ No\ module\ named
    | :\ error:\ (unrecognized\ arguments|argument\ |ambiguous\ option|the\ following\ arguments)  # argparse
    | ^Error:\ No\ such\ option | not\ used\ by\ the\ HfArgumentParser | Could\ not\ override  # click, HF, Hydra
    """,
    re.VERBOSE,
)
_ON_VIRTUAL = "see what it needs, and the batch that fits: measure with --virtual"
_VAGUE_CAUSES = ("python-error", "exit-code")  # they would only repeat the error


def death_of(attempt: Attempt) -> Death | None:
    """Return how the script died, or None if it did not."""
    tally, ending = attempt.tally, attempt.ending
    own_errors = [error for error in tally.errors if error["rank"] == 0]
    if attempt.reason != "ended" or (ending.code == 0 and (tally.first.steps or not tally.errors) and not own_errors):
        return None
    # A job script may have got over an earlier program's error, and a launcher adds one of its own.
    shown = [error for error in tally.errors if _first_line(error["error"]) in ending.output]
    heard = own_errors[0] if own_errors else next((one for one in reversed(shown) if one["line"]), None)
    error = _first_line(heard["error"]) if heard else _error_in_output(attempt)
    death = Death(error=error[:MOST_ERROR_LETTERS], line=heard["line"] if heard else None)
    if attempt.faults:
        return replace(death, cause=attempt.faults[0], is_ours=True)
    if heard and heard["is_ours"]:
        return replace(death, is_ours=True)
    cause = _cause(_since_the_error_before(ending.output, shown, heard))
    is_last = bool(own_errors) or error in "\n".join(ending.output.splitlines()[-20:])
    is_certain = bool(_NEVER_OURS.search(error)) or (cause is not None and cause.id == "precision")
    if cause:
        death = replace(death, cause=cause.summary, fixes=tuple(fix.full_text for fix in cause.fixes))
    return replace(death, is_certain=is_certain and is_last and (ending.code != 0 or bool(own_errors)))


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def _error_in_output(attempt: Attempt) -> str:
    ending = attempt.ending
    if "signal" in attempt.tally.heard:
        return f"killed by {signal_name(attempt.tally.heard['signal'])}"
    lines = [line.strip() for line in ending.output.splitlines()]
    if known := [line for line in lines[-20:] if _NEVER_OURS.search(line)]:
        return known[-1]
    raised = [found for found in _EXCEPTION.findall(ending.output) if "CalledProcessError" not in found]
    if raised and not ending.signal:
        return str(raised[-1])
    if ending.code not in (None, 1, 126, 127):  # its last line may be any output
        return f"exit code {ending.code}"
    return ending.failure or "exit code 0"


def _since_the_error_before(output: str, errors: list[Mapping[str, Any]], fatal: Mapping[str, Any] | None) -> str:
    """An error that the job got over would be explained in place of the one that ended it."""
    earlier = errors[: errors.index(fatal)] if fatal and fatal in errors else []
    return output.partition(_first_line(earlier[-1]["error"]))[2] if earlier else output


def _cause(output: str) -> Cause | None:
    causes = explain_log(io.BytesIO(output.encode())).causes
    return next((cause for cause in causes[:1] if cause.id not in _VAGUE_CAUSES), None)


def with_real_shortage(measurement: Measurement, hardware: Hardware) -> Measurement:
    """Running out of a real GPU's memory is the job's death, unless other processes held the card."""
    death = measurement.death
    if hardware.gpu != "real" or not death or not _OUT_OF_MEMORY.search(death.error):
        return measurement
    usable = usable_bytes(hardware)
    least_free = min((gpu.free for gpu in hardware.gpus if gpu.free is not None), default=usable)
    if usable - least_free > OTHERS_SHARE * usable:
        doubt = "other processes held part of the GPU when it ran out of memory"
        return replace(measurement, doubt=doubt, death=replace(death, cause=doubt, fixes=(_ON_VIRTUAL,)))
    death = replace(death, is_certain=True, fixes=(_ON_VIRTUAL, *death.fixes))
    return replace(measurement, gpu_ran_out_of=usable, death=death)
