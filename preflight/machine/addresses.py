"""The network interfaces that NCCL would consider: running, and with an IP address."""

import os
import struct
import sys

from preflight.machine.system_files import read

MAX_ADDRESSES = 4096

_LIST_ADDRESSES, _GET_FLAGS = 0x8912, 0x8913  # SIOCGIFCONF, SIOCGIFFLAGS
_RUNNING = 0x40
_REQUEST = struct.Struct("16s4x4s16x")  # `struct ifreq` with an IPv4 address, where pointers have 64 bits


def interface_addresses() -> dict[str, str] | None:
    """Return each interface's first address, or None where the system refuses to tell, as some sandboxes do."""
    try:
        return _from_linux() if sys.platform == "linux" and sys.maxsize > 2**32 else from_psutil()
    except OSError:
        return None


def from_psutil() -> dict[str, str]:
    """Ask psutil, which knows every system, but whose import takes a twentieth of a check."""
    import socket

    import psutil

    assigned, states = psutil.net_if_addrs(), psutil.net_if_stats()
    addresses = {}
    for name, entries in assigned.items():
        state = states.get(name.partition(":")[0])  # `eth0:1` is a second address of eth0
        ips = [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        if ips and (state is None or state.isup):
            addresses[name] = ips[0]
    return addresses


def _from_linux() -> dict[str, str]:
    import _socket
    import fcntl
    from array import array

    handle = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)  # only to ask the kernel through
    try:
        table = array("B", bytes(MAX_ADDRESSES * _REQUEST.size))
        answer = fcntl.ioctl(handle, _LIST_ADDRESSES, struct.pack("iP", len(table), table.buffer_info()[0]))
        addresses: dict[str, str] = {}
        for label, address in _REQUEST.iter_unpack(table[: struct.unpack_from("i", answer)[0]]):
            addresses.setdefault(os.fsdecode(label.partition(b"\0")[0]), _socket.inet_ntoa(address))
        for digits, *_, name in map(str.split, read("/proc/net/if_inet6").splitlines()):
            addresses.setdefault(name, _socket.inet_ntop(_socket.AF_INET6, bytes.fromhex(digits)))

        def is_running(name: str) -> bool:
            flags = fcntl.ioctl(handle, _GET_FLAGS, _REQUEST.pack(os.fsencode(name), b""))
            return bool(struct.unpack_from("16xH", flags)[0] & _RUNNING)

        return {name: address for name, address in addresses.items() if is_running(name)}
    finally:
        handle.close()
