"""Turning NVML's answers about one GPU into its record."""

import os
from collections.abc import Mapping
from typing import Any

from preflight.machine.nvidia.system import first_line
from preflight.machine.target import Target
from preflight.records.gpu import Gpu, Health, Link, MigInstance
from preflight.records.host import Process

_COMPUTE_MODES = {0: "default", 1: "exclusive", 2: "prohibited", 3: "exclusive"}
_THROTTLE_BITS = {0x8: "hardware slowdown", 0x20 | 0x40: "overheating", 0x80: "power brake"}
_FABRIC_STATES = {1: "not started", 2: "starting", 3: "ready"}


def gpu_from(answers: Mapping[str, Any], target: Target) -> Gpu:
    """Build a GPU's record from NVML's answers."""
    capability, instances, processes = answers.get("capability"), answers.get("mig"), answers.get("processes")
    free = answers.get("free")
    if processes and free is not None:  # a training script that calls us may already hold some of its memory
        free += sum(held or 0 for pid, held in processes if pid == os.getpid())
        processes = [(pid, held) for pid, held in processes if pid != os.getpid()]
    return Gpu(
        name=answers.get("name"),
        memory=answers.get("memory"),
        free=free,
        reserved=answers.get("reserved"),
        capability="{}.{}".format(*capability) if capability and capability[0] else None,
        uuid=answers.get("uuid"),
        processes=None if processes is None else tuple(_process(pid, held, target) for pid, held in processes),
        compute_mode=_COMPUTE_MODES.get(answers.get("compute_mode", -1)),
        mig=None if instances is None else tuple(MigInstance(*map(one.get, MigInstance._fields)) for one in instances),
        link=_link(answers),
        health=_health(answers),
    )


def _process(pid: int, memory: int | None, target: Target) -> Process:
    return Process(pid, first_line(target.path(f"/proc/{pid}/comm")) or None, memory)


def _link(answers: Mapping[str, Any]) -> Link:
    return Link(
        pcie_generation=answers.get("pcie_generation") or None,
        pcie_width=answers.get("pcie_width") or None,
        pcie_max_width=answers.get("pcie_max_width") or None,
        nvlinks=answers.get("nvlinks"),
        peer_access=answers["peer_status"] == 0 if "peer_status" in answers else None,
    )


def _health(answers: Mapping[str, Any]) -> Health:
    rows, bits = answers.get("remapped_rows"), answers.get("throttle")
    pending = rows[2] if rows else answers.get("retirement_pending")
    state, status = answers.get("fabric", (0, 0))
    fabric = _FABRIC_STATES.get(state)
    return Health(
        lost=answers.get("lost", False if "name" in answers else None),
        ecc_errors=answers.get("ecc_errors"),
        remap_failed=bool(rows[3]) if rows else None,
        reset_pending=None if pending is None else bool(pending),
        throttled=None if bits is None else tuple(word for mask, word in _THROTTLE_BITS.items() if bits & mask),
        fabric="failed" if fabric == "ready" and status else fabric,
    )
