"""What the fence held back, as one line; and whether the sandbox may have caused a death."""

import ipaddress
import re
from collections.abc import Sequence
from typing import NamedTuple

from preflight.runner.agent.fence import HELD, Fence, is_vacant

SHOWN = 3
ALLOW_NETWORK = "if it may really do that, measure with --allow-network"
KEEP_WRITES = "if it may change your files, measure with --keep-writes"
ALLOW_BOTH = "if it may use the network and change your files, measure with --allow-network --keep-writes"

_WORDING = {
    "connection": "a connection to {}",
    "datagram": "a datagram to {}",
    "request": "{}",
    "signal": "a signal to {}",
    "change": "a change to {}",
    "write": "a write to {}",
    "job": "the submission of {}",
    "logging": "uploads to {}",
}

# A service that was switched off is to blame only for an error that shows it.
_SIGNS_OF_SERVICE = {
    "W&B": "wandb|artifact|'NoneType'",
    "Comet": "comet|artifact|'NoneType'",
    "MLflow": "mlflow",
    "the Hub": "huggingface_hub|hf_api|Repository Not Found|Revision Not Found",
}

_NEVER_OURS = r"out of memory|^(SyntaxError|IndentationError|TabError)\b"
# These leave no record: a port that is forwarded although nothing listens, and a tracker that a variable set offline.
_SIGNS_OF_THE_FENCE = r"Connection ?[Rr]efused|-packages/(wandb|neptune|clearml|swanlab)/"
_NEEDS_NATIVE_CLIENT = "hf_xet|hf_transfer"
_LIMITS_OF_THE_FILTER = (
    "SIGSYS|Bad system call|exit (code|status) 159|Function not implemented|no new privileges|^preflight: th(is|e) "
)
_LIMITS_OF_SCRATCH_SPACE = (
    "File name too long|Invalid cross-device link|No space left on device|Disk quota exceeded|preflight-scratch-"
    "|error while loading shared libraries|Bad address"
)


class Blame(NamedTuple):
    """How the sandbox may have caused a death, and the way round that."""

    cause: str
    fix: str


class Held(NamedTuple):
    """Something that the script did, and that went nowhere."""

    kind: str
    target: str
    is_late: bool = False  # it came after the last uncaught exception

    def __str__(self) -> str:
        return _WORDING[self.kind].format(self.target)


class Interference(NamedTuple):
    """How the sandbox got in the way of one run."""

    held: tuple[Held, ...] = ()
    is_fenced: bool = False
    diverts_writes: bool = False

    @property
    def summary(self) -> str | None:
        """One line on what was held back, or None if nothing was."""
        return f"held back {_listed(self.held)}" if self.held else None

    def blame(self, error: str, last_output: str, was_raised: bool) -> Blame | None:
        """Say how the sandbox may have caused this death. `was_raised` is true for an uncaught Python exception."""
        if re.search(_NEVER_OURS, error) or not (self.is_fenced or self.diverts_writes):
            return None
        text = f"{last_output}\n{error}"
        earlier = [held for held in self.held if not (was_raised and held.is_late)]
        if causes := [held for held in earlier if _may_cause(held, text)]:
            return Blame(f"the sandbox held back {_listed(causes)}, which the script may have needed", ALLOW_NETWORK)
        if self.is_fenced and re.search(_SIGNS_OF_THE_FENCE, text):
            return Blame("the sandbox keeps the script from servers other than its own", ALLOW_NETWORK)
        if re.search(_LIMITS_OF_THE_FILTER, text, re.MULTILINE) or re.search(_NEEDS_NATIVE_CLIENT, error):
            return Blame("the script may have needed something that cannot work in the sandbox", ALLOW_BOTH)
        is_about_shm = "shared memory" in error  # which is as large in the sandbox as outside
        if self.diverts_writes and re.search(_LIMITS_OF_SCRATCH_SPACE, text) and not is_about_shm:
            return Blame("the sandbox's scratch space may have caused this", KEEP_WRITES)
        return None


def read(fence: Fence) -> tuple[Held, ...]:
    """Return what has been held back so far, each thing once."""
    records = fence.records(HELD)
    last_death = max((at for at, record in enumerate(records) if record == "death "), default=len(records))
    first_seen: dict[str, int] = {}
    for at, record in enumerate(records):
        first_seen.setdefault(record, at)
    found = []
    for record, at in first_seen.items():
        kind, _, target = record.partition(" ")
        if kind in _WORDING and (shown := _shown_target(target, fence)):
            found.append(Held(kind, shown, at > last_death))
    return tuple(found)


def _shown_target(target: str, fence: Fence) -> str | None:
    """Spell a key of the registry as an address. None if the real job would have been refused there too."""
    key = re.fullmatch(r"(tcp|udp)-(\d+)-([0-9a-f]{32})", target)
    if not key:
        return target
    port, address = int(key[2]), ipaddress.IPv6Address(bytes.fromhex(key[3]))
    host = str(address.ipv4_mapped or address)
    if key[1] == "tcp" and (fence.is_own_server(host, port) or is_vacant(host, port)):
        return None
    return f"{host}:{port}" if address.ipv4_mapped else f"[{host}]:{port}"


def _may_cause(held: Held, text: str) -> bool:
    return held.kind != "logging" or bool(re.search(_SIGNS_OF_SERVICE[held.target], text, re.IGNORECASE))


def _listed(held: Sequence[Held]) -> str:
    names = ", ".join(map(str, held[:SHOWN]))
    return f"{names} and {len(held) - SHOWN} more" if len(held) > SHOWN else names
