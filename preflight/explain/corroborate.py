"""What the machine and the job's estimate add to a cause that the log gave. Pure."""

from collections.abc import Iterator
from math import ceil

from preflight.explain.signatures.memory import REFUSED_RAM
from preflight.records.explanation import Cause, Explanation
from preflight.records.machine import Machine
from preflight.records.report import Report
from preflight.records.result import Fix
from preflight.records.units import UNLIMITED, GiB, plural, size_text
from preflight.runtimes import MEMORY_LINES, SHM_LINES

# The checks that would have seen each cause coming.
_CHECKS = {
    "host-oom": ("memory.host",),
    "gpu-oom": ("memory.gpu",),
    "shm": ("memory.shm",),
    "segfault": ("cuda.libraries",),
    "no-kernel-image": ("cuda.arch", "cuda.extensions"),
    "driver": ("cuda.driver", "cuda.libraries"),
    "abi": ("cuda.extensions", "python.packages"),
    "build": ("cuda.jit",),
    "stale-lock": ("cuda.jit",),
    "shadowed-library": ("python.packages",),
    "system-library": ("python.packages",),
    "precision": ("job.settings",),
    "main-guard": ("system.platform",),
    "windows-distributed": ("system.platform",),
    "gpu-fault": ("cuda.health",),
    "nccl": ("dist.nccl",),
    "port-in-use": ("dist.rendezvous",),
    "rendezvous": ("dist.rendezvous",),
    "fork": ("dist.fork",),
    "device-ordinal": ("cuda.devices",),
    "open-files": ("system.limits",),
    "process-limit": ("system.limits",),
    "disk-full": ("system.disk",),
}
_ESTIMATES = {"host-oom": ("host", "RAM per node"), "gpu-oom": ("gpu", "each GPU"), "shm": ("shm", "/dev/shm")}
_WSL_LINE = "[wsl2]\nmemory={size}GB\n# in %UserProfile%\\.wslconfig; then, in PowerShell: wsl --shutdown"
_LIMITS = {"host-oom": MEMORY_LINES | {"wsl": _WSL_LINE}, "shm": SHM_LINES}
USUAL_SHM_GIB = 8


def happened_on(explanation: Explanation, machine: Machine) -> bool:
    """Say whether the launch may have run on this machine: False only when the log names another host."""
    names = [name.lower().partition(".")[0] for name in (explanation.host, machine.hostname) if name]
    return len(set(names)) < 2


def corroborate(explanation: Explanation, machine: Machine | None, report: Report | None) -> Explanation:
    """Add evidence and fixes from the machine where it happened and from the job's report, where we have them."""
    runtime = explanation.runtime or (machine.runtime if machine else None)
    causes = []
    for cause in explanation.causes:
        findings, fixes = [*cause.findings], list[Fix]()
        if machine:
            findings += _on_the_machine(cause, machine)
        if report:
            findings += _estimate(cause, report)
        for verdict in report.checks if report and machine else ():
            if verdict.id in _CHECKS.get(cause.id, ()) and verdict.problems:
                findings.append(f"{verdict.id} {verdict.status}s this job: {verdict.summary}")
                fixes += verdict.fixes if verdict.status == "fail" else ()
        limit = list(_higher_limit(cause, runtime, machine))
        usual = [*limit, *cause.fixes] if cause.id == "shm" else [*cause.fixes[:1], *limit, *cause.fixes[1:]]
        causes.append(cause._replace(findings=tuple(findings), fixes=tuple(fixes or usual)))
    return explanation._replace(causes=tuple(causes))


def _on_the_machine(cause: Cause, machine: Machine) -> Iterator[str]:
    memory, limits = machine.memory, machine.limits
    if cause.id == "host-oom":
        if memory.oom_kills is not None and cause.summary != REFUSED_RAM:  # nothing is killed for that
            kills = plural(memory.oom_kills, "OOM kill") if memory.oom_kills else "no OOM kill"
            doubt = "" if memory.oom_kills else ": the job ran elsewhere, or something else killed it"
            yield f"the {'cgroup' if memory.limit_source else 'machine'} counts {kills}{doubt}"
        sizes = [
            memory.total and f"{size_text(memory.total)} of RAM",
            memory.limit not in (None, UNLIMITED)
            and f"a limit of {size_text(memory.limit or 0)} ({memory.limit_source or 'memory.limit'})",
            memory.swap and f"{size_text(memory.swap)} of swap",
        ]
        if any(sizes):
            yield f"the machine has {', '.join(str(size) for size in sizes if size)}"
    elif cause.id == "shm" and machine.shm.size is not None:
        yield f"/dev/shm on the machine holds {size_text(machine.shm.size)}"
    elif cause.id == "open-files" and limits.open_files not in (None, UNLIMITED):
        yield f"the limit on the machine is {limits.open_files:,} open files"
    elif cause.id == "process-limit" and limits.processes not in (None, UNLIMITED):
        yield f"the limit on the machine is {limits.processes:,} processes and threads"
    elif cause.id == "disk-full":
        disks = sorted((disk.free, disk.path) for disk in machine.disks or () if disk.free is not None and disk.path)
        yield from (f"{size_text(free)} is free on {path}, the fullest disk of the machine" for free, path in disks[:1])


def _estimate(cause: Cause, report: Report) -> Iterator[str]:
    if cause.id not in _ESTIMATES:
        return
    name, where = _ESTIMATES[cause.id]
    if (estimate := getattr(report.estimates, name)) and estimate.terms:
        largest = max(estimate.terms, key=lambda term: term.expected)
        at_least = "at least " if estimate.gaps or estimate.uncounted else ""
        phase = f" during {estimate.phase}" if estimate.phase else ""
        yield f"estimate for {where}: {at_least}{size_text(estimate.expected)}{phase}; largest, {largest.arithmetic}"


def _higher_limit(cause: Cause, runtime: str | None, machine: Machine | None) -> Iterator[Fix]:
    """The log does not say how much would do, so this doubles what there was."""
    lines = _LIMITS.get(cause.id, {})
    if cause.id == "shm":
        had = machine.shm.size if machine and machine.shm.size != UNLIMITED else None
        ram = machine and machine.memory.total
        size = "<N>" if had and ram and 2 * had > ram else max(USUAL_SHM_GIB, ceil(2 * (had or 0) / GiB))
        names = ["docker", "kubernetes"] if runtime is None else [runtime if runtime in lines else "host"]
        yield from (Fix(f"raise /dev/shm{_in(name)}", paste=lines[name].format(size=size)) for name in names)
    elif cause.id == "host-oom" and runtime in lines:
        limit = machine and machine.memory.limit
        more = ceil(2 * limit / GiB) if limit and limit != UNLIMITED and runtime != "wsl" else "<N>"
        yield Fix(f"raise the memory limit{_in(runtime)}", paste=lines[runtime].format(size=more))
    elif cause.id == "host-oom" and runtime is None:
        yield Fix("raise the limit, if there is one: docker --memory, sbatch --mem, limits.memory or .wslconfig")


def _in(runtime: str) -> str:
    return {"host": "", "wsl": " of WSL"}.get(runtime, f" in {runtime.capitalize()}")
