"""What the driver knows of the GPUs' condition. A query that a card does not support is unknown, never a fault."""

from collections.abc import Callable, Iterator

from preflight import Context, Fix, GiB, Gpu, Health, Link, MiB, Result, check, plural, size_text

from ..words import listed
from .gpus import Numbered, hit_by, in_use, leave_out, named, visible, why_no_gpus, without_cuda

LANES_BY_DESIGN = 8  # many healthy machines, and the clouds' T4, A10G and L4, give a card 8 of its 16
NOTABLE_PROCESSES = 512 * MiB  # about one CUDA context
NOTABLE_UNNAMED = 2 * GiB  # more than a desktop holds; containers and WSL do not list the processes

_REBOOT = Fix("reboot; if it happens again, have the card and its power checked", paste="sudo dmesg | grep Xid")
_FALLEN = "it has fallen off the bus, or needs a reset"
_RESET = "sudo nvidia-smi --gpu-reset -i "


@check("cuda.health")
def gpus_are_healthy(ctx: Context) -> Iterator[Result]:
    """No GPU is lost, failing, throttled, badly connected or held by another process."""
    if ctx.machine.driver.problem == "lost" and ctx.job.launch.device != "cpu":
        yield without_cuda(ctx, "the driver has lost a GPU", [_REBOOT], details=[_FALLEN], subject="lost")
        return
    if reason := why_no_gpus(ctx):
        yield Result.skip(reason)
        return
    problems = [*_lost(ctx), *_memory_faults(ctx), *_slowed(ctx), *_links(ctx), *_unavailable(ctx)]
    known = [gpu for _, gpu in in_use(ctx) if any(value is not None for value in _health(gpu))]
    if problems:
        yield from problems
    elif not known:
        yield Result.skip("the GPUs' condition is unknown")
    else:
        queries = {"ECC errors": "ecc_errors", "row remaps": "remap_failed", "throttling": "throttled"}
        silent = [what for what, field in queries.items() if any(getattr(_health(gpu), field) is None for gpu in known)]
        details = [f"the driver does not report {', '.join(silent)}"] if silent else []
        yield Result.ok(f"no fault is reported on {plural(len(known), 'GPU')}", details=details)


def _health(gpu: Gpu) -> Health:
    return gpu.health or Health()


def _link(gpu: Gpu) -> Link:
    return gpu.link or Link()


def _those(ctx: Context, test: Callable[[Gpu], object]) -> Numbered:
    return [(number, gpu) for number, gpu in in_use(ctx) if test(gpu)]


def _all(ctx: Context, test: Callable[[Gpu], object]) -> Numbered:
    return [(number, gpu) for number, gpu in enumerate(ctx.machine.gpus or ()) if test(gpu)]


def _ids(gpus: Numbered) -> str:
    return ",".join(str(number) for number, _ in gpus)


def _lost(ctx: Context) -> Iterator[Result]:
    """One lost GPU stops CUDA from starting in any process that can see it, whichever GPU that process wants."""
    if lost := _all(ctx, lambda gpu: _health(gpu).lost):
        is_seen = not ctx.job.is_described or any(_health(gpu).lost for _, gpu in visible(ctx))
        report = Result.fail if is_seen else Result.warn
        yield report(f"the driver has lost {named(lost)}", _REBOOT, details=[_FALLEN], subject="lost")


def _memory_faults(ctx: Context) -> Iterator[Result]:
    if failed := _all(ctx, lambda gpu: _health(gpu).remap_failed):
        is_fatal = not ctx.job.is_described or hit_by(ctx, lambda gpu: _health(gpu).remap_failed).is_certain
        report = Result.fail if is_fatal else Result.warn
        yield report(
            f"bad memory could not be remapped on {named(failed)}",
            [Fix("have the card replaced"), *leave_out(ctx, failed)],
            subject="remap",
        )
    if erring := _those(ctx, lambda gpu: _health(gpu).ecc_errors):
        count = sum(_health(gpu).ecc_errors or 0 for _, gpu in erring)
        yield Result.warn(
            f"{plural(count, 'uncorrected ECC error')} on {named(erring)}",
            [Fix("reset it while nothing runs", paste=_RESET + _ids(erring)), *leave_out(ctx, erring)],
            details=["counted since the driver was loaded; the next one ends the job"],
            subject="ecc",
        )
    if pending := _those(ctx, lambda gpu: _health(gpu).reset_pending and not _health(gpu).remap_failed):
        yield Result.warn(
            f"a remap of bad memory is pending on {named(pending)}",
            Fix("reset it while nothing runs", paste=_RESET + _ids(pending)),
            subject="remap",
        )


def _slowed(ctx: Context) -> Iterator[Result]:
    if throttled := _those(ctx, lambda gpu: _health(gpu).throttled):
        reasons = listed(reason for _, gpu in throttled for reason in _health(gpu).throttled or ())
        yield Result.warn(
            f"{named(throttled)} throttled: {reasons}",
            Fix("check the cooling and the power supply", paste="nvidia-smi -q -d PERFORMANCE,TEMPERATURE"),
            details=["every rank waits for the slowest"] if ctx.job.world_size > 1 else [],
            subject="throttling",
        )
    if narrow := _those(ctx, _is_narrowed):
        link = _link(narrow[0][1])
        yield Result.warn(
            f"the PCIe link of {named(narrow)} is x{link.pcie_width}, not x{link.pcie_max_width}",
            "if it stays narrow under load, reseat the card or use another slot",
            subject="pcie",
        )


def _is_narrowed(gpu: Gpu) -> bool:
    link = _link(gpu)
    saves_power = gpu.unified or any(word in (gpu.name or "") for word in ("Laptop", "Mobile", "Max-Q"))
    return not saves_power and 0 < (link.pcie_width or 0) < min(link.pcie_max_width or 0, LANES_BY_DESIGN)


def _links(ctx: Context) -> Iterator[Result]:
    if unready := _those(ctx, lambda gpu: _health(gpu).fabric not in (None, "ready")):
        yield Result.warn(
            f"the NVLink fabric of {named(unready)} is not ready",
            Fix("restart the fabric manager on the host", paste="sudo systemctl restart nvidia-fabricmanager"),
            details=[f'its state is "{_health(unready[0][1]).fabric}"; until it is ready, CUDA stops with error 802'],
            subject="fabric",
        )
    gpus = ctx.machine.gpus or ()

    def most_links(gpu: Gpu) -> int:
        return max(_link(other).nvlinks or 0 for other in (gpu, *gpus) if other.name == gpu.name)

    def lacks_links(gpu: Gpu) -> bool:
        """PCIe cards are bridged in pairs, so one without any link may be meant to be so."""
        active, on_a_board = _link(gpu).nvlinks, "SXM" in (gpu.name or "") or _health(gpu).fabric is not None
        return active is not None and not gpu.mig and active < most_links(gpu) and (active > 0 or on_a_board)

    if cut := _those(ctx, lacks_links):
        gpu = cut[0][1]
        yield Result.warn(
            f"only {_link(gpu).nvlinks} of {most_links(gpu)} NVLinks are up on {named(cut)}",
            Fix("reboot; if they stay down, have the board checked", paste="nvidia-smi nvlink --status"),
            subject="nvlink",
        )


def _unavailable(ctx: Context) -> Iterator[Result]:
    if (hit := hit_by(ctx, lambda gpu: gpu.compute_mode == "prohibited")).gpus:
        allow = Fix("allow it", paste=f"sudo nvidia-smi -c DEFAULT -i {_ids(hit.gpus)}")
        summary = f"compute is prohibited on {named(hit.gpus)}"
        report = Result.fail if hit.is_certain else Result.warn
        yield report(summary, [allow, *leave_out(ctx, hit.gpus)], subject="compute-mode")
    if not ctx.job.inside_rank and (busy := _those(ctx, _held)):  # a rank's siblings are no strangers
        holders = [_holders(number, gpu) for number, gpu in busy]
        when = "held" if ctx.machine.is_snapshot else "hold"
        yield Result.warn(
            f"other processes {when} {size_text(sum(_held(gpu) for _, gpu in busy))} on {named(busy)}",
            [Fix("wait for them, or end them if they are yours"), *leave_out(ctx, busy)],
            details=holders,
            subject="processes",
        )


def _held(gpu: Gpu) -> int:
    """What other processes hold, where that is worth a word."""
    by_name = sum(process.memory or 0 for process in gpu.processes or ())
    if by_name >= NOTABLE_PROCESSES or (by_name and gpu.compute_mode == "exclusive"):
        return by_name
    if gpu.memory is None or gpu.free is None or gpu.unified:
        return 0
    used = gpu.memory - (gpu.reserved or 0) - gpu.free
    return used if used >= NOTABLE_UNNAMED else 0


def _holders(number: int, gpu: Gpu) -> str:
    largest = sorted(gpu.processes or (), key=lambda process: -(process.memory or 0))
    names = listed(f"{process.name or 'a process'} (pid {process.pid})" for process in largest)
    exclusive = "; its compute mode admits only one process" if gpu.compute_mode == "exclusive" else ""
    return f"GPU {number}: {size_text(_held(gpu))}, {names or 'by processes that cannot be seen from here'}{exclusive}"
