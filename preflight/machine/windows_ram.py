"""How much RAM Windows has, seen from WSL."""

import os
import shutil
import subprocess
from contextlib import suppress

from preflight.inputs.files import write_text
from preflight.machine.system_files import read, to_number
from preflight.machine.target import Target
from preflight.records.errors import InputError
from preflight.records.units import GiB

POWERSHELL_SECONDS = 3.0

_POWERSHELL_FOLDER = "/mnt/c/Windows/System32/WindowsPowerShell/v1.0"


def windows_ram(target: Target) -> int | None:
    """PowerShell is slow to start, so its answer is kept until the VM next boots."""
    boot = read(target.path("/proc/sys/kernel/random/boot_id")).strip()
    folder = target.environ.get("XDG_CACHE_HOME") or os.path.join(target.environ.get("HOME", ""), ".cache")
    if not boot or not os.path.isabs(folder):
        return _ask_powershell(target)
    path = os.path.join(folder, "preflight", "windows-ram")
    kept, _, kept_boot = read(path).strip().partition(" ")
    if kept_boot == boot and (size := _plausible(kept)):
        return size
    if size := _ask_powershell(target):
        with suppress(OSError, InputError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_text(path, f"{size} {boot}\n")
    return size


def _plausible(text: str) -> int | None:
    size = to_number(text)
    return size if size and size >= GiB else None


def _ask_powershell(target: Target) -> int | None:
    folders = target.environ.get("PATH", "") + ("" if target.sysroot else os.pathsep + _POWERSHELL_FOLDER)
    if not (powershell := shutil.which("powershell.exe", path=folders)):
        return None
    command = [powershell, "-NoProfile", "-NonInteractive", "-Command"]
    command.append("(Get-CimInstance Win32_ComputerSystem).TotalPhysicalMemory")
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=POWERSHELL_SECONDS)
    except (OSError, subprocess.TimeoutExpired):  # interop is off, or Windows is busy
        return None
    return _plausible(done.stdout.decode(errors="replace"))
