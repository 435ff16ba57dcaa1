"""With `--live`: does it really work? The tests have already run; these checks word what they found."""

import re
import shlex
from collections.abc import Iterator

from preflight import Context, Fix, Outcome, Result, check, plural, shortened

SUMMARY_LENGTH = 55
NOT_ASKED = Result.skip("needs --live")
MORE_TIME = Fix("if the machine is only slow, allow more time", paste="export PREFLIGHT_LIVE_SECONDS=600")
_BUSY = ("out of memory", "busy or unavailable")


@check("live.imports")
def modules_import(ctx: Context) -> Iterator[Result]:
    """With --live: torch and each extension that the job needs really import."""
    outcomes = _outcomes(ctx, "imports")
    yield from _unbroken(ctx, outcomes, "imported " + ", ".join(one.message for one in outcomes if one.state == "ok"))
    for outcome in _broken(outcomes):
        rests_on = []
        if outcome.subject in ctx.job.requires.extensions:
            rests_on.append("requires.extensions")
        if _is_missing(outcome):
            rests_on.append("machine.python")
        yield _problem(ctx, f"import {outcome.subject}", outcome, rests_on, _import_fixes(ctx, outcome))


@check("live.gpu")
def gpus_multiply(ctx: Context) -> Iterator[Result]:
    """With --live: every GPU multiplies two small matrices correctly."""
    outcomes = _outcomes(ctx, "gpu")
    working = sum(outcome.state == "ok" for outcome in outcomes)
    yield from _unbroken(ctx, outcomes, f"{plural(working, 'GPU')} multiplied correctly")
    broken = _broken(outcomes)
    if len(broken) == len(outcomes) > 1 and len({outcome.message for outcome in broken}) == 1:
        yield _problem(ctx, "every GPU", broken[0], _gpu_keys(ctx, broken[0]), _gpu_fixes(broken[0], alone=False))
        return
    for outcome in broken:
        fixes = _gpu_fixes(outcome, alone=working > 0)
        yield _problem(ctx, f"GPU {outcome.subject}", outcome, _gpu_keys(ctx, outcome), fixes)


@check("live.allreduce")
def ranks_reduce(ctx: Context) -> Iterator[Result]:
    """With --live: the job's ranks sum a tensor correctly, with its backend and variables."""
    outcomes = _outcomes(ctx, "allreduce")
    yield from _unbroken(ctx, outcomes, ", ".join(outcome.message for outcome in outcomes))
    for outcome in _broken(outcomes):
        rests_on = ["launch.nproc", *_device_keys(ctx)] if ctx.job.is_described else []
        yield _problem(ctx, f"{outcome.subject} all-reduce", outcome, rests_on, _allreduce_fixes(outcome))


@check("live.loader")
def worker_delivers(ctx: Context) -> Iterator[Result]:
    """With --live: a DataLoader worker delivers batches through /dev/shm."""
    outcomes = _outcomes(ctx, "loader")
    yield from _unbroken(ctx, outcomes, "a DataLoader worker delivered its batches")
    for outcome in _broken(outcomes):
        yield _problem(ctx, "DataLoader worker", outcome, _loader_keys(ctx), _loader_fixes(outcome))


def _outcomes(ctx: Context, test: str) -> list[Outcome]:
    return [outcome for outcome in ctx.live or () if outcome.test == test]


def _broken(outcomes: list[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.is_broken]


def _unbroken(ctx: Context, outcomes: list[Outcome], success: str) -> Iterator[Result]:
    if ctx.live is None:
        yield NOT_ASKED
    elif working := [outcome for outcome in outcomes if outcome.state == "ok"]:
        yield Result.ok(success, details=[line for outcome in working for line in outcome.evidence])
    elif outcomes and not _broken(outcomes):
        yield Result.skip(outcomes[0].message)


def _problem(ctx: Context, what: str, outcome: Outcome, rests_on: list[str] | None, fixes: list[Fix]) -> Result:
    """`rests_on` is what the job's death follows from. It is None if the job may live with this."""
    summary, details = f"{what}: {outcome.message}", outcome.evidence
    if len(summary) > SUMMARY_LENGTH:
        summary, details = _shortened(what, outcome.message), (outcome.message, *details)
    if outcome.state == "hang":
        fixes = [*fixes, MORE_TIME]
    if rests_on is None:
        return Result.warn(summary, fixes, details=details, subject=outcome.subject)
    if ctx.machine.python.guessed and ctx.job.python_wrapper:
        rests_on = [*rests_on, "machine.python"]
        details = (*details, f"tested with {ctx.machine.python.path}; if the job uses another, name it with --python")
    return Result.fail(summary, fixes, details=details, subject=outcome.subject, rests_on=dict.fromkeys(rests_on))


def _shortened(what: str, message: str) -> str:
    """The first sentence, without the exception's name or the place in torch's source."""
    gist = re.sub(r"^\w+Error: (\[.*?\] )?", "", message).partition(". ")[0]
    return shortened(f"{what}: {gist}", SUMMARY_LENGTH)


def _says(outcome: Outcome, *phrases: str) -> bool:
    text = "\n".join([outcome.message, *outcome.evidence]).lower()
    return any(phrase in text for phrase in phrases)


def _is_missing(outcome: Outcome) -> bool:
    return outcome.message == f"ModuleNotFoundError: No module named {outcome.subject!r}"


def _device_keys(ctx: Context) -> list[str]:
    """On a machine without a GPU, a script that is only thought to want one may run on the CPU."""
    return ["launch.device"] if ctx.job.uses_cuda and not ctx.machine.visible_gpus else []


def _gpu_keys(ctx: Context, outcome: Outcome) -> list[str] | None:
    """What it takes for the job to die of this GPU. None if it will not."""
    is_busy, number = _says(outcome, *_BUSY), int(outcome.subject)
    if not ctx.job.is_described:
        has_gpu = ctx.machine.visible_gpus or ctx.machine.accelerator
        return _device_keys(ctx) if has_gpu and not is_busy else None
    if number >= ctx.job.launch.nproc or (is_busy and ctx.job.inside_rank):  # the job itself may hold it
        return None
    return ["launch.nproc", *_device_keys(ctx)] if number else _device_keys(ctx)


def _loader_keys(ctx: Context) -> list[str] | None:
    """What it takes for the job to die of a broken worker. None if it has no workers."""
    if not ctx.job.is_described:
        return []
    return ["loader.num_workers"] if ctx.job.loader.num_workers else None


def _import_fixes(ctx: Context, outcome: Outcome) -> list[Fix]:
    python, name = shlex.quote(ctx.machine.python.path or "python"), outcome.subject
    if _is_missing(outcome):
        return [Fix(f"install {name} for {python}, or name the job's interpreter with --python")]
    statement = "import torch" if name == "torch" else f"import torch, {name}"
    see = Fix("see it for yourself", paste=f"{python} -X faulthandler -c {shlex.quote(statement)}")
    if outcome.state == "hang":
        return [Fix("look for a stalled mount, or a lock that a killed build left in ~/.cache/torch_extensions"), see]
    if name == "torch":
        return [Fix("reinstall torch, and take other CUDA or MKL libraries off LD_LIBRARY_PATH"), see]
    return [Fix(f"rebuild {name} against this torch, with pip's --no-build-isolation --no-cache-dir"), see]


def _gpu_fixes(outcome: Outcome, alone: bool) -> list[Fix]:
    """`alone`: other GPUs work, so the software is not at fault."""
    if _says(outcome, *_BUSY):
        return [Fix("end the process that holds this GPU; this lists them", paste="nvidia-smi")]
    if _says(outcome, "no kernel image", "not compiled with cuda"):
        return [Fix("install a CUDA build of torch that holds code for this GPU")]
    if _says(outcome, "driver on your system is too old", "driver version is insufficient"):
        return [Fix("update the NVIDIA driver, or install a torch built for an older CUDA")]
    if _says(outcome, "no nvidia driver", "no cuda gpus"):
        return [Fix("load the NVIDIA driver, give the container or the job its GPUs, and check CUDA_VISIBLE_DEVICES")]
    log = Fix("look for the driver's Xid errors, then reset the GPU or reboot", paste="sudo dmesg | grep -i xid")
    return [Fix("leave this GPU out of CUDA_VISIBLE_DEVICES until it is repaired"), log] if alone else [log]


def _allreduce_fixes(outcome: Outcome) -> list[Fix]:
    if _says(outcome, "invalid device ordinal", "duplicate gpu"):
        return [Fix("launch no more ranks than there are GPUs")]
    if _says(outcome, "/dev/shm", "shared memory"):
        return [_LARGER_SHM]
    if _says(outcome, "nccl built in", "no gpus found"):
        return [Fix("install a CUDA build of torch, or use the gloo backend")]
    if outcome.subject == "gloo":
        return [Fix("name an interface that is up; on one node this one does", paste="export GLOO_SOCKET_IFNAME=lo")]
    log = Fix("read NCCL's own account: run the job with", paste="export NCCL_DEBUG=INFO")
    if outcome.state in ("hang", "wrong"):
        text = "try without peer-to-peer; if that cures it, turn off PCI ACS or the IOMMU"
        return [Fix(text, paste="export NCCL_P2P_DISABLE=1"), log]
    return [log]


def _loader_fixes(outcome: Outcome) -> list[Fix]:
    no_workers = Fix("or load in the main process, with num_workers=0")
    if _says(outcome, "too many open files"):
        return [Fix("allow more open files", paste="ulimit -n 65536"), no_workers]
    if _says(outcome, "af_unix path too long"):
        return [Fix("give the workers' sockets a shorter path", paste="export TMPDIR=/tmp"), no_workers]
    if _says(outcome, "shm", "shared memory", "bus error", "no space", "read-only", "errno 38"):
        return [_LARGER_SHM, no_workers]
    return [Fix("check that /dev/shm and $TMPDIR are writable, and that `ulimit -u` allows more processes"), no_workers]


_LARGER_SHM = Fix("give /dev/shm room, and make it writable; in Docker", paste="--shm-size=8g")
