"""Finding the largest batch that fits, and the command that would show it."""

from bisect import bisect_left
from collections.abc import Sequence

from preflight.estimate.measured.gpu import CLOSE
from preflight.records.context import Context
from preflight.records.spec import JobSpec

KEY = "train.batch_size"


def smaller_batch(ctx: Context) -> int | None:
    """Return the largest batch that should fit with room to spare, if the job's own does not."""
    batch, tightest = ctx.job.train.batch_size, ctx.capacity("gpu")
    if not batch or not tightest or not ctx.estimates.gpu or tightest.status(ctx.estimates.gpu) == "pass":
        return None
    room = tightest.free * (1 - CLOSE)

    def is_too_large(size: int) -> bool:
        estimate = ctx.what_if({KEY: size}).estimates.gpu
        return estimate is None or estimate.expected > room

    return bisect_left(range(1, batch), True, key=is_too_large) or None


def with_batch(command: Sequence[str], spec: JobSpec, then: int, now: int) -> tuple[str, ...] | None:
    """Return the command with its batch changed from `then` to `now`. None if no flag of it is known to set that."""
    setting = spec.settings.get(KEY) or spec.settings.get("train.global_batch_size")
    if setting is None or setting.value % then:
        return None
    value, flag = setting.value // then * now, setting.source.name
    for at, word in enumerate(command):
        name, equals, text = word.partition("=")
        if _is_same_flag(name, flag) and equals and text == str(setting.value):
            return (*command[:at], f"{name}={value}", *command[at + 1 :])
        if _is_same_flag(name, flag) and list(command[at + 1 : at + 2]) == [str(setting.value)]:
            return (*command[: at + 1], str(value), *command[at + 2 :])
    if setting.source.kind == "script" and flag.startswith("--"):  # the script's default for one of its flags
        return (*command, flag, str(value))
    return None


def _is_same_flag(word: str, flag: str) -> bool:
    return word.lstrip("-+").replace("-", "_") == flag.lstrip("-+").replace("-", "_")
