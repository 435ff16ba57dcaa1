"""WSL 2 runs in a VM whose size `.wslconfig` sets."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from preflight import Context, Fix, GiB, Machine, MiB, Result, Wsl, check, size_text

if TYPE_CHECKING:
    from preflight import IgnoredLine, WslConfig

SMALLEST_VM = 256 * MiB  # WSL raises any smaller setting to this
USABLE_SHARE = 0.96  # of the setting, after the kernel's own: 4GB shows as 3932 MiB (microsoft/WSL#6890)
MAX_LINES_NAMED = 5

_RESTART = "wsl --shutdown"
_SIZING_KEYS = ("wsl2.memory", "wsl2.swap", "wsl2.processors")


@check("wsl.config")
def wslconfig_is_right(ctx: Context) -> Iterator[Result]:
    """.wslconfig is valid, applied and large enough."""
    machine, wsl = ctx.machine, ctx.machine.wsl
    if wsl is None or wsl.version == 1:
        yield Result.skip("not WSL" if wsl is None else "WSL 1 has no VM, so .wslconfig does not apply")
        return
    config = wsl.settings
    problems = [*_too_small(ctx, wsl), *_unread(wsl, config), *_not_applied(machine, wsl, config)]
    if problems:
        yield from problems
    elif wsl.config_unknown:
        yield Result.skip(".wslconfig could not be read", details=[wsl.config_unknown, _host_text(machine, wsl)])
    else:
        size = f": the VM has {size_text(machine.memory.total)}" if machine.memory.total else ""
        details = [_host_text(machine, wsl), *map(_line_text, config.dropped[:MAX_LINES_NAMED])]
        yield Result.ok(("no .wslconfig" if wsl.config is None else ".wslconfig is valid") + size, details=details)


def more_memory(machine: Machine, needed_bytes: int) -> Fix | None:
    """How to make the VM hold a job of this size. None if it already does, or if Windows cannot spare that much."""
    wsl, memory = machine.wsl, machine.memory
    if wsl is None or wsl.version == 1:
        return None
    in_use = max(memory.total - memory.available, 0) if memory.total and memory.available else 0
    if memory.total and needed_bytes + in_use <= memory.total:
        return None
    least = math.ceil((needed_bytes + in_use) / USABLE_SHARE / GiB)
    host = wsl.host_memory or _implied_host_memory(machine, wsl)
    fits = host is not None and least <= _spare_gib(host)
    if wsl.host_memory and not fits:
        return None
    if fits and (wsl.settings.memory or 0) >= least * GiB:
        return _restart()
    size = min(least + 1, _spare_gib(host)) if host and fits else least
    condition = f" of Windows' {size_text(host)}" if host and fits else ", if Windows has that much to spare"
    return _edit(wsl, f"give WSL {size} GiB{condition}", f"memory={size}GB")


def _spare_gib(host_memory: int) -> int:
    """The most that the VM may have while Windows keeps a sixteenth of the RAM, and at least 2 GiB."""
    return (host_memory - max(2 * GiB, host_memory // 16)) // GiB


def _implied_host_memory(machine: Machine, wsl: Wsl) -> int | None:
    """Without a setting, the VM gets half of the host's RAM."""
    if wsl.config_unknown or wsl.edited_since_boot or wsl.settings.memory or not machine.memory.total:
        return None
    return math.ceil(2 * machine.memory.total / GiB) * GiB


def _host_text(machine: Machine, wsl: Wsl) -> str:
    if wsl.host_memory:
        return f"Windows has {size_text(wsl.host_memory)} of RAM"
    if implied := _implied_host_memory(machine, wsl):
        return f"Windows has about {size_text(implied)} of RAM, as WSL takes half by default"
    return "Windows' own RAM is unknown from here; Task Manager shows it"


def _edit(wsl: Wsl, aim: str, line: str) -> Fix:
    place = wsl.config_path or r"%UserProfile%\.wslconfig"
    instead = ", in place of the old line" if line.partition("=")[0] in (wsl.config or "").lower() else ""
    return Fix(f"{aim}: put this in {place}{instead}", paste=f"[wsl2]\n{line}\n# then, in PowerShell: {_RESTART}")


def _restart() -> Fix:
    return Fix("restart WSL from PowerShell; this stops every distro", paste=_RESTART)


def _too_small(ctx: Context, wsl: Wsl) -> Iterator[Result]:
    """Only a warning: whether the job dies is for `memory.host` to say."""
    need, total = ctx.estimates.host, ctx.machine.memory.total
    if need is None or not total or (peak := need.high or need.expected) <= total:
        return
    fix = more_memory(ctx.machine, peak) or more_memory(ctx.machine, need.expected)
    amount = size_text(need.expected) if need.expected > total else f"up to {size_text(peak)}"
    yield Result.warn(
        f"the job needs {amount}; the VM has {size_text(total)}",
        fix or "Windows cannot spare that much: make the job smaller, as memory.host suggests",
        details=[_host_text(ctx.machine, wsl)],
        subject="size",
    )


def _unread(wsl: Wsl, config: WslConfig) -> Iterator[Result]:
    """Settings that were written, and that WSL does not see or does not take as they were meant."""
    if "\0" in (wsl.config or ""):
        fix = f"save it as UTF-8, then run `{_RESTART}` in PowerShell"
        yield Result.warn("WSL cannot read .wslconfig in this encoding", fix, subject="lines")
        return
    for line in [line for line in config.dropped if _matters(line)][:MAX_LINES_NAMED]:
        summary = f"WSL ignores line {line.number}: {line.text[:60]}"
        yield Result.warn(summary, _mend(wsl, line), details=[line.reason], subject="lines")
    if config.memory and config.memory < SMALLEST_VM:
        yield Result.warn(
            f"memory is set to {size_text(config.memory)}, so the VM gets {size_text(SMALLEST_VM)}",
            _edit(wsl, "give the size a unit", f"memory={config.memory if config.memory <= 1024 else 16}GB"),
            subject="lines",
        )
    for path in () if config.memory else wsl.misplaced or ():
        right = wsl.config_path or r"%UserProfile%\.wslconfig"
        can_move = wsl.config is None and wsl.config_path and path != "/etc/wsl.conf"
        yield Result.warn(
            f"WSL never reads VM settings from {path}",
            Fix(f"move them to {right}, then run `{_RESTART}` in PowerShell", paste=shlex.join(["mv", path, right]))
            if can_move
            else f"move them to {right}, under [wsl2], then run `{_RESTART}` in PowerShell",
            subject="file",
        )


def _matters(line: IgnoredLine) -> bool:
    """A would-be comment is harmless, and a key that we do not know may belong to a newer WSL, unless it has a size."""
    return line.key is not None or re.match(r"\[|[\w .-]+[=:]\W*\d+ ?[GM]", line.text[:200], re.IGNORECASE) is not None


def _line_text(line: IgnoredLine) -> str:
    return f"WSL ignores line {line.number}, {line.text[:60]}: {line.reason}"


def _mend(wsl: Wsl, line: IgnoredLine) -> Fix:
    written = re.search(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*([MGT%]?)", line.text.upper())
    if "first one wins" in line.reason or line.key not in _SIZING_KEYS or not written or written[2] == "%":
        return Fix(f"correct or remove line {line.number}, then run `{_RESTART}` in PowerShell")
    name, amount, unit = str(line.key).partition(".")[2], float(written[1]), written[2] or "G"
    if name == "processors":
        value = str(math.ceil(amount))
    elif amount.is_integer() or unit == "M":
        value = f"{math.ceil(amount)}{unit}B"
    else:
        value = f"{round(amount * 1024)}{'M' if unit == 'G' else 'G'}B"
    return _edit(wsl, f"correct line {line.number}", f"{name}={value}")


def _not_applied(machine: Machine, wsl: Wsl, config: WslConfig) -> Iterator[Result]:
    total, swap = machine.memory.total, machine.memory.swap
    edited = ["the file is newer than the running VM"] if wsl.edited_since_boot else []
    if config.memory and wsl.host_memory and config.memory > wsl.host_memory:
        yield Result.warn(
            f"memory is set to {size_text(config.memory)}; Windows has {size_text(wsl.host_memory)}",
            _edit(wsl, "leave Windows some RAM", f"memory={max(_spare_gib(wsl.host_memory), 1)}GB"),
            subject="size",
        )
    elif config.memory and config.memory >= SMALLEST_VM and total and not _is_about(total, config.memory):
        capped = total < config.memory and not wsl.host_memory and not edited
        yield Result.warn(
            f"memory is set to {size_text(config.memory)}, but the VM has {size_text(total)}",
            _restart(),
            details=edited or ["an edit takes effect when the VM starts" + ", up to Windows' own RAM" * capped],
            subject="restart",
        )
    elif edited and config.swap and swap is not None and swap < config.swap / 2 and machine.memory.limit is None:
        summary = f"swap is set to {size_text(config.swap)}, but {size_text(swap)} is free"
        yield Result.warn(summary, _restart(), details=edited, subject="restart")
    elif edited and config.processors and 0 < config.processors < (machine.cpus or 0):
        summary = f"processors is set to {config.processors}, but the VM has {machine.cpus:g}"
        yield Result.warn(summary, _restart(), details=edited, subject="restart")


def _is_about(total: int, setting: int) -> bool:
    """The kernel keeps a few percent for itself, and more of a small VM."""
    return setting - max(0.08 * setting, 400 * MiB) <= total <= 1.01 * setting
