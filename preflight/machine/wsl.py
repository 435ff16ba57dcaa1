"""WSL: the Windows profile's .wslconfig, and how much RAM Windows has."""

import codecs
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from preflight.machine.mounts import Mount
from preflight.machine.system_files import names_in, read, read_bytes, read_table
from preflight.machine.target import Target
from preflight.machine.windows_ram import windows_ram
from preflight.machine.wslconfig import parse_wslconfig
from preflight.records.host import Wsl
from preflight.records.units import KiB

MAX_CONFIG_BYTES = 256 * KiB

_NOT_PEOPLE = ("all users", "default", "default user", "defaultuser0", "public", "wsiaccount")


def probe_wsl(target: Target, mounts: Sequence[Mount]) -> Wsl:
    """WSL 2's settings. Paths are kept as they are seen from inside WSL, without `--sysroot`."""
    wsl = _read_config(target, _profiles(target, mounts))
    is_default = not (wsl.config_unknown or wsl.edited_since_boot or wsl.settings.memory)
    # By default the VM has half of the host's RAM, so there is no need to wait for PowerShell.
    return wsl if is_default else replace(wsl, host_memory=windows_ram(target))


def _profiles(target: Target, mounts: Sequence[Mount]) -> list[str]:
    """The folders that may be %UserProfile%. The Linux user's name says nothing of the Windows user's."""
    on_path = re.findall(r"([^:]+?)/AppData/Local/Microsoft/WindowsApps", target.environ.get("PATH", "")[:65536])
    for folder in (target.environ.get("USERPROFILE", ""), *on_path):
        if folder.startswith("/") and os.path.isdir(target.path(folder)):
            return [folder]
    moved = re.search(r'^\s*root\s*=\s*"?(/[^\s"#]*)', read(target.path("/etc/wsl.conf")), re.MULTILINE)
    drives = [mount.point for mount in mounts if "path=C:" in mount.options and mount.root == "/"]
    for drive in (*drives, os.path.join(moved[1] if moved else "/mnt", "c")):
        folders = [f"{drive}/Users/{name}" for name in names_in(target.path(f"{drive}/Users")) or ()]
        people = [folder for folder in folders if os.path.basename(folder).lower() not in _NOT_PEOPLE]
        if readable := [folder for folder in people if names_in(target.path(folder)) is not None]:
            return readable
    return []


def _read_config(target: Target, profiles: Sequence[str]) -> Wsl:
    if not profiles:
        return Wsl(version=2, config_unknown="the Windows profile cannot be seen from here")
    alike = [
        f"{folder}/{name}"
        for folder in profiles
        for name in names_in(target.path(folder)) or ()
        if re.fullmatch(r"[._]?wsl[._-]?conf(ig)?(\.(txt|ini|conf|cfg|config|wslconfig))*", name.lower())
    ]
    exact = [path for path in alike if path.lower().endswith("/.wslconfig")]  # Windows ignores letter case
    if len(exact) > 1:
        return Wsl(version=2, config_unknown=f"several Windows profiles have one: {', '.join(exact)}")
    if not exact:
        expected = f"{profiles[0]}/.wslconfig" if len(profiles) == 1 else None
        return Wsl(version=2, config_path=expected, misplaced=(*alike, *_on_the_linux_side(target)))
    data = read_bytes(target.path(exact[0]), MAX_CONFIG_BYTES)
    if data is None:
        return Wsl(version=2, config_path=exact[0], config_unknown=f"{exact[0]} cannot be read")
    booted = read_table(target.path("/proc/stat")).get("btime")
    text = _as_wsl_decodes(data)
    return Wsl(
        version=2,
        config=text,
        settings=parse_wslconfig(text),
        config_path=exact[0],
        edited_since_boot=None if booted is None else os.path.getmtime(target.path(exact[0])) > booted,
        misplaced=_on_the_linux_side(target),
    )


def _on_the_linux_side(target: Target) -> tuple[str, ...]:
    in_home = os.path.join(target.environ.get("HOME", "/"), ".wslconfig")
    found = [in_home] if os.path.isfile(in_home) and not os.path.islink(in_home) else []
    if re.search(r"^\s*(memory|swap|processors)\s*=", read(target.path("/etc/wsl.conf")), re.MULTILINE | re.IGNORECASE):
        found.append("/etc/wsl.conf")
    return tuple(found)


def _as_wsl_decodes(data: bytes) -> str:
    """UTF-16 only with a little-endian byte order mark. Any other keeps its zero bytes, as it does for WSL."""
    return data.decode("utf-16" if data.startswith(codecs.BOM_UTF16_LE) else "utf-8-sig", errors="replace")
