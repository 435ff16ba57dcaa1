"""`.wslconfig`, read as WSL reads it. It is git-config style and not INI, so `configparser` gives other answers. Pure.

The rules are those of `configfile.cpp`, `stringshared.h` and `WslCoreConfig.cpp` in microsoft/WSL.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from preflight.inputs.scalars import nearest

_SIZES = ("wsl2.memory", "wsl2.swap", "wsl2.defaultVhdSize", "experimental.swiotlb")
_SECTIONS = {
    "wsl2": "autoProxy crashDumpFolder debugConsole debugConsoleLogFile defaultVhdSize dhcp dhcpTimeout "
    "distributionStartTimeout dnsProxy dnsTunneling earlyBootLogging firewall gpuSupport guiApplications "
    "hardwarePerformanceCounters hostFileSystemAccess ipv6 isolateDistroCgroup kernel kernelBootTimeout "
    "kernelCommandLine kernelDebugPort kernelModules loadDefaultKernelModules loadKernelModules localhostForwarding "
    "macAddress maxCrashDumpCount memory mountDeviceTimeout nestedVirtualization networkingMode pageReporting "
    "processors safeMode swap swapFile systemDistro telemetry virtio virtio9p virtiofs vmIdleTimeout vmSwitch",
    "experimental": "autoMemoryReclaim autoProxy bestEffortDnsParsing dnsTunneling dnsTunnelingIpAddress firewall "
    "hostAddressLoopback ignoredPorts initialAutoProxyTimeout networkingMode setVersionDebug sparseVhd swiotlb "
    "virtioFsAggregateShares",
    "general": "distributionInstallPath instanceIdleTimeout",
}
_KEYS = {f"{part}.{name}".lower(): f"{part}.{name}" for part, names in _SECTIONS.items() for name in names.split()}
_ESCAPES = {"\\": "\\", '"': '"', "b": "\b", "n": "\n", "t": "\t", "\r": "", "\n": ""}
_NAME = "[A-Za-z][A-Za-z0-9]*"


class Dropped(NamedTuple):
    """A line that has no effect."""

    number: int
    text: str
    reason: str
    key: str | None = None  # what it seems meant to set, such as `wsl2.memory`


class WslConfig(NamedTuple):
    memory: int | None = None  # as written: WSL forces it into 256 MiB to the host's RAM, and 0 is the default
    swap: int | None = None
    processors: int | None = None
    dropped: tuple[Dropped, ...] = ()


class _Invalid(Exception):
    pass


@lru_cache(maxsize=2)  # every trial of a fix judges the same file again
def parse_wslconfig(text: str) -> WslConfig:
    # Windows opens it in text mode: CRLF is LF, and Ctrl-Z ends the file.
    lines = text.removeprefix("\ufeff").partition("\x1a")[0].replace("\r\n", "\n").split("\n")
    section, position = "", 0
    first_lines: dict[str, int] = {}
    values: dict[str, int | None] = {}
    dropped = []
    while position < len(lines):
        number, line = position + 1, lines[position].lstrip(" \t\r")
        position += 1
        try:
            if line.startswith("["):
                section, complaint = _section(line, section)
                if complaint:
                    raise _Invalid(complaint)
            elif line and not line.startswith("#"):
                name, rest = _assignment(line)
                while position < len(lines) and _continues(rest):
                    rest, position = f"{rest}\n{lines[position]}", position + 1
                value, key = _value(rest), _known_key(section, name)
                if key in first_lines:
                    raise _Invalid(f"line {first_lines[key]} sets it too, and the first one wins")
                first_lines[key] = number  # even if its value is invalid
                values[key] = _number(key, value)
        except _Invalid as error:
            dropped.append(Dropped(number, line.strip(), str(error), _meant_key(line)))
    return WslConfig(values.get("wsl2.memory"), values.get("wsl2.swap"), values.get("wsl2.processors"), tuple(dropped))


def _section(line: str, previous: str) -> tuple[str, str | None]:
    """The section that later keys fall in, and what is wrong with the header."""
    if header := re.match(rf"\[({_NAME})\][ \t]*(#|\r|$)", line):
        return header[1], None
    # WSL has already written the bad name over the old one, and keeps the old one's length.
    begun = re.match(rf"\[({_NAME})", line)
    section = begun[1].ljust(len(previous), "?")[: len(previous)] if begun else previous
    return section, "a section is a name in brackets, alone on its line and without blanks"


def _assignment(line: str) -> tuple[str, str]:
    if match := re.match(rf"({_NAME})[ \t]*=[ \t]*", line):
        return match[1], line[match.end() :]
    raise _Invalid("only # starts a comment" if line.startswith((";", "//")) else "a setting is written name=value")


def _continues(rest: str) -> bool:
    if not rest.endswith("\\"):
        return False
    try:
        return _value(rest + "\n\0").endswith("\0")  # not if a comment or an error comes first
    except _Invalid as error:
        return "quote" in str(error)


def _value(rest: str) -> str:
    value, kept, quoted = "", 0, False
    characters = iter(rest)
    for character in characters:
        if character in "\r\n" or (character == "#" and not quoted):
            break
        if character == '"':
            quoted = not quoted
        elif character != "\\":
            value += character
        elif (escaped := next(characters, "")) in _ESCAPES:
            value += _ESCAPES[escaped]
        else:
            raise _Invalid("a backslash must be doubled")
        kept = kept if character in " \t" else len(value)
    if quoted:
        raise _Invalid("a quote is not closed")
    return value[:kept]


def _known_key(section: str, name: str) -> str:
    if key := _KEYS.get(f"{section}.{name}".lower()):
        return key
    if meant := _meant_key(name):
        home, _, right = meant.partition(".")
        raise _Invalid(f"it counts only under [{home}]" if right.lower() == name.lower() else f"the key is {right}")
    raise _Invalid("there is no such key")


def _meant_key(line: str) -> str | None:
    word = re.match(_NAME, line.lstrip("\ufeff\xa0"))
    if not word:
        return None
    name = word[0].lower()
    name = nearest(name, ("memory", "swap", "swapfile", "processors"), cutoff=0.75) or name
    return next((_KEYS[key] for section in _SECTIONS if (key := f"{section}.{name}") in _KEYS), None)


def _number(key: str, value: str) -> int | None:
    if key in _SIZES:
        match = re.fullmatch(r"(0|\s*\+?0*[1-9][0-9]{0,18})(B|[KMGT]B?|)", value)
        if not match:
            raise _Invalid("a size is a whole number, then MB or GB in capitals")
        return int(match[1].lstrip("+ \t\n0") or 0) << 10 * "BKMGT".index(match[2][:1])
    if key == "wsl2.processors":
        match = re.fullmatch(r"\s*([+-]?)(?:0[xX]([0-9a-fA-F]{1,7})|(0[0-7]{0,9})|([1-9][0-9]{0,8}))", value)
        if not match:
            raise _Invalid("it takes a whole number")
        return int(match[1] + (match[2] or match[3] or match[4]), 16 if match[2] else 8 if match[3] else 10)
    return None
