"""Running every probe, each with a time limit."""

from preflight.machine.nvidia import probe_nvidia
from preflight.machine.software import probe_software
from preflight.machine.target import Target
from preflight.records.machine import Machine


def probe(target: Target) -> Machine:
    gpus, driver, accelerator = probe_nvidia(target)
    python, torch, extensions, jit = probe_software(target)
    return Machine(
        gpus=gpus, driver=driver, accelerator=accelerator, python=python, torch=torch, extensions=extensions, jit=jit
    )
