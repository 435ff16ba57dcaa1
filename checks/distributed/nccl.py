"""NCCL's settings against this machine's network and GPUs."""

import re
from collections.abc import Iterator, Mapping

from preflight import Context, Fix, Gpu, Result, check, plural, release

from .interfaces import best_interface, interfaces_text, is_virtual, picked_by_nccl
from .variables import assign, count_key, shown, unset

RTX_40_FIXED_DRIVER = (550, 40, 7)  # from this one on, Hugging Face accelerate leaves peer-to-peer alone too


@check("dist.nccl")
def nccl_settings_are_valid(ctx: Context) -> Iterator[Result]:
    """NCCL's settings are valid for this machine, and each rank takes a GPU of its own."""
    job, machine = ctx.job, ctx.machine
    env = machine.env or {}
    settings = [name for name in env if re.match(r"(TORCH_)?(N+C+L+|NCC|NCLC|CNCL)[_-]", name.upper())]
    lines = machine.network.nccl_lines
    asks_for_nccl = job.launch.backend == "nccl" and job.origin("launch.backend") in ("stated", "guessed")
    if asks_for_nccl and job.launch.device == "cpu" and job.world_size > 1:
        yield _nccl_on_the_cpu()
        return
    if job.is_described and not job.uses_nccl:
        yield Result.skip("one rank needs no NCCL" if job.world_size == 1 else "the job does not use NCCL")
        return
    if not job.is_described and not (settings or lines or len(machine.visible_gpus or ()) > 1):
        yield Result.skip("no NCCL setting, and no second GPU")
        return
    findings = [*_shared_gpu(ctx), *_socket_interface(ctx, env), *_infiniband(ctx, env), *_peer_to_peer(ctx, env)]
    if settings or lines:
        from .nccl_spelling import misspelt

        findings += misspelt(ctx, settings)
    if findings:
        yield from findings
    elif machine.env is None:
        yield Result.skip("the machine's variables are unknown")
    else:
        summary = f"{plural(len(settings), 'setting')}, and none is wrong" if settings else "NCCL's defaults apply"
        yield Result.ok(summary, details=[shown(ctx, name) for name in settings])


def _nccl_on_the_cpu() -> Result:
    gloo = Fix("use the gloo backend", set={"launch.backend": "gloo"})
    rests_on = ("launch.backend", "launch.device", "launch.nproc")
    return Result.fail("NCCL needs GPUs, and the job runs on the CPU", gloo, rests_on=rests_on, rule="nccl-needs-gpus")


def _no_interface(ctx: Context, summary: str, fixes: list[Fix], details: list[str], subject: str) -> Result:
    """Report a setting that stops NCCL from starting, which fails a job that is sure to start it."""
    job, gpus = ctx.job, ctx.machine.visible_gpus or ()
    if not job.is_described and len(gpus) < 2:
        return Result.warn(summary, fixes, details=details, subject=subject)
    rests_on = ["shell", "script:ranks"]
    if job.is_described:
        rests_on += [count_key(ctx), *([] if gpus else ["launch.device"])]
        rests_on += [key for key in ("launch.backend", "launch.env") if job.origin(key) != "default"]
    return Result.fail(summary, fixes, details=details, subject=subject, rests_on=rests_on, rule="nccl-interface")


def _shared_gpu(ctx: Context) -> Iterator[Result]:
    """Only a warning, because code that we did not follow may still move each rank to its own GPU."""
    job = ctx.job
    place = job.script.shared_gpu if job.script else None
    # srun and mpirun may show each task a GPU of its own, which is then its first.
    if place and job.launch.nproc > 1 and job.launch.launcher not in ("srun", "mpirun"):
        yield Result.warn(
            f"all {job.launch.nproc} ranks of a node take the same GPU",
            Fix("give each rank its own", paste='torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'),
            details=[place, 'NCCL then stops with "Duplicate GPU detected"'],
            subject="device",
        )


def _socket_interface(ctx: Context, env: Mapping[str, str]) -> Iterator[Result]:
    name, network = "NCCL_SOCKET_IFNAME", ctx.machine.network
    if len(env.get(name, "")) < 2:  # NCCL ignores a single character
        return
    if network.interfaces is None:
        yield Result.skip(f"{shown(ctx, name)}, but the interfaces are unknown", subject=name)
        return
    picked, best = picked_by_nccl(env[name], network.interfaces), best_interface(network)
    fixes = [assign(ctx, "name an interface that is up", name, best)] if best else []
    fixes.append(unset(ctx, "let NCCL choose", name))
    details = [interfaces_text(network)]
    if not picked:
        yield _no_interface(ctx, f"{shown(ctx, name)} matches no interface", fixes, details, name)
    elif ctx.job.launch.nnodes > 1 and is_virtual(picked[0]) and best and not is_virtual(best):
        summary = f"{shown(ctx, name)} picks {picked[0]}, which other nodes may not reach"
        yield Result.warn(summary, fixes, details=details, subject=name)


def _infiniband(ctx: Context, env: Mapping[str, str]) -> Iterator[Result]:
    network = ctx.machine.network
    disabled = _number(env.get("NCCL_IB_DISABLE")) != 0
    if env.get("NCCL_NET", "").upper() == "IB" and (network.infiniband is False or disabled):
        why = "NCCL_IB_DISABLE turns it off" if disabled else "no InfiniBand port is active"
        yield Result.warn(f"NCCL_NET=IB, but {why}", unset(ctx, "let NCCL choose", "NCCL_NET"), subject="NCCL_NET")
    if ctx.job.is_described and ctx.job.launch.nnodes == 1:
        return
    has_plugin = env.get("NCCL_NET", "Socket") != "Socket" or "FI_PROVIDER" in env  # such as EFA's
    if disabled and network.infiniband and not has_plugin and ctx.job.is_described:
        summary = f"{shown(ctx, 'NCCL_IB_DISABLE')} sends all traffic over slow sockets"
        yield Result.warn(summary, unset(ctx, "use InfiniBand", "NCCL_IB_DISABLE"), subject="NCCL_IB_DISABLE")
    devices = network.infiniband_devices
    if not disabled and devices and not picked_by_nccl(env.get("NCCL_IB_HCA", ""), devices):
        yield Result.warn(
            f"{shown(ctx, 'NCCL_IB_HCA')} matches no active adapter",
            assign(ctx, "name the adapters that are active", "NCCL_IB_HCA", "=" + ",".join(devices)),
            details=["NCCL then falls back to sockets, which are many times slower"],
            subject="NCCL_IB_HCA",
        )


def _peer_to_peer(ctx: Context, env: Mapping[str, str]) -> Iterator[Result]:
    job, driver, name = ctx.job, ctx.machine.driver.version, "NCCL_P2P_DISABLE"
    gpus = ctx.gpus_in_use if job.is_described else ctx.machine.visible_gpus or ()
    disabled = _number(env.get(name)) == 1
    if len(gpus) < 2:
        return
    if disabled and all(gpu.link and gpu.link.nvlinks for gpu in gpus):
        yield Result.warn(f"{name}=1 leaves NVLink unused", unset(ctx, "use NVLink", name), subject=name)
    elif disabled and _number(env.get("NCCL_SHM_DISABLE")) == 1:
        fix = unset(ctx, "use shared memory, with 1 GiB or more of /dev/shm", "NCCL_SHM_DISABLE")
        yield Result.warn("with P2P and SHM both off, GPUs talk over the network", fix, subject="NCCL_SHM_DISABLE")
    is_off = disabled or env.get("NCCL_P2P_LEVEL") in ("LOC", "0") or job.launch.launcher == "accelerate"
    if not is_off and sum(map(_is_rtx_40, gpus)) > 1 and release(driver) < RTX_40_FIXED_DRIVER:
        yield Result.warn(
            f"RTX 40 cards can hang in NCCL on {f'driver {driver}' if driver else 'older drivers'}",
            [assign(ctx, "turn peer-to-peer off", name, "1"), "upgrade the driver to 550.54 or later"],
            details=["they have no peer-to-peer access, and older drivers claim that they do"],
            subject=name,
        )


def _is_rtx_40(gpu: Gpu) -> bool:
    return re.search(r"RTX ?40[5-9]0", gpu.name or "") is not None


def _number(value: str | None) -> int:
    """Read a number as C's `strtol` does, so `true` is 0."""
    digits = re.match(r"\s*([+-]?[0-9]{1,18})", value or "")
    return int(digits[1]) if digits else 0
