"""`.wslconfig`, read as WSL reads it. It is git-config style and not INI, so `configparser` gives other answers. Pure.

The rules are those of `configfile.cpp`, `stringshared.h` and `WslCoreConfig.cpp` in microsoft/WSL.
"""

import re

from preflight.records.host import IgnoredLine, WslConfig
from preflight.records.spelling import nearest

MAX_DROPPED = 1000  # a file with more bad lines is not a .wslconfig, and is read no further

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


class _Invalid(Exception):
    pass


class _Scanner:
    """Each method leaves `at` where WSL goes on reading, also when it raises."""

    def __init__(self, text: str) -> None:
        self.text, self.at, self.section = text, 0, ""

    def take(self, pattern: str) -> re.Match[str] | None:
        match = re.compile(pattern).match(self.text, self.at)
        self.at = match.end() if match else self.at
        return match

    def void_line(self, reason: str) -> _Invalid:
        self.take(r"[^\n]*")
        return _Invalid(reason)

    def header(self) -> None:
        if header := self.take(rf"\[({_NAME})\][ \t]*(?=[#\r\n]|\Z)"):
            self.section = header[1]
            return
        if begun := self.take(rf"\[({_NAME})"):  # WSL writes the bad name over the old one, and keeps that one's length
            self.section = begun[1].ljust(len(self.section), "?")[: len(self.section)]
        raise self.void_line("a section is a name in brackets, alone on its line and without blanks")

    def assignment(self) -> tuple[str, str]:
        name = self.take(rf"({_NAME})[ \t]*=[ \t]*")
        if not name:
            is_comment = self.text.startswith((";", "//"), self.at)
            raise self.void_line("only # starts a comment" if is_comment else "a setting is written name=value")
        value: list[str] = []
        kept, quoted = 0, False
        while piece := self.take(r"(?s)\\.?|[^\r\n]" if quoted else r"(?s)\\.?|[^\r\n#]"):
            if piece[0] == '"':
                quoted = not quoted
            elif piece[0][0] != "\\":
                value.append(piece[0])
            elif piece[0][1:] in _ESCAPES:
                value.append(_ESCAPES[piece[0][1:]])
            else:
                raise self.void_line("a backslash must be doubled")
            kept = kept if piece[0] in " \t" else len(value)
        if quoted:
            raise self.void_line("a quote is not closed")
        return name[1], "".join(value[:kept])


def parse_wslconfig(text: str) -> WslConfig:
    """Read the file as WSL does: a bad line is dropped, and the first of two values wins."""
    # Windows opens it in text mode: CRLF is LF, and Ctrl-Z ends the file.
    scanner = _Scanner(text.removeprefix("\ufeff").partition("\x1a")[0].replace("\r\n", "\n"))
    first_lines: dict[str, int] = {}
    values: dict[str, int | None] = {}
    dropped: list[IgnoredLine] = []
    number, start = 1, 0
    while scanner.take(r"(?:[ \t\r\n]|#[^\n]*)*") and scanner.at < len(scanner.text) and len(dropped) < MAX_DROPPED:
        number, start = number + scanner.text.count("\n", start, scanner.at), scanner.at
        try:
            if scanner.text[start] == "[":
                scanner.header()
                continue
            name, value = scanner.assignment()
            key = _known_key(scanner.section, name)
            if key in first_lines:
                raise _Invalid(f"line {first_lines[key]} sets it too, and the first one wins")
            first_lines[key] = number  # even if its value is invalid
            values[key] = _number(key, value)
        except _Invalid as error:
            line = scanner.text[start : scanner.at].partition("\n")[0].strip()
            dropped.append(IgnoredLine(number, line, str(error), _meant_key(line)))
    return WslConfig(values.get("wsl2.memory"), values.get("wsl2.swap"), values.get("wsl2.processors"), tuple(dropped))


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
        match = re.fullmatch(r"(?:0|\s*([+-]?)0*([1-9][0-9]{0,18}))(B|[KMGT]B?|)", value, re.ASCII)
        if not match:
            raise _Invalid("a size is a whole number, then MB or GB in capitals")
        size = int(match[1] + match[2]) << 10 * "BKMGT".index(match[3][:1]) if match[2] else 0
        return size % 2**64  # unsigned, so a negative one is huge
    if key == "wsl2.processors":
        match = re.fullmatch(r"\s*([+-]?)(?:0[xX]([0-9a-fA-F]{1,7})|(0[0-7]{0,9})|([1-9][0-9]{0,8}))", value)
        if not match:
            raise _Invalid("it takes a whole number")
        return int(match[1] + (match[2] or match[3] or match[4]), 16 if match[2] else 8 if match[3] else 10)
    return None
