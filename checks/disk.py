"""Is there room on the disks that the job writes to?"""

import posixpath
import shlex
from collections.abc import Iterator, Sequence
from math import ceil

from preflight import Context, Disk, Estimate, Fix, GiB, ModelSize, Rehearsal, Result, check, plural, size_text

from .hub import downloads

NEARLY_FULL = GiB
DEFAULT_CACHE = "~/.cache/huggingface"

_HOMES = ("/home", "/root", "/Users", "C:")
_ANOTHER_DISK = Fix("write checkpoints to another disk")


@check("system.disk")
def room_on_disk(ctx: Context) -> Iterator[Result]:
    """There is room for checkpoints, and for the models that are yet to be downloaded."""
    yield _room_for_checkpoints(ctx)
    yield from _room_for_downloads(ctx)


def _room_for_checkpoints(ctx: Context) -> Result:
    job, checkpoint, run = ctx.job, ctx.estimates.checkpoint, ctx.measurement
    rehearsal = run.rehearsal if run and not run.changes.to_the_job else None
    folder = job.train.output_dir or (rehearsal and rehearsal.save_folder) or "."
    where = "the working directory" if folder == "." else folder
    disk = None if "://" in folder else _disk_of(folder, ctx.machine.disks or ())
    if disk and job.train.output_dir and (unusable := _unusable(disk, folder)):
        return unusable
    if disk is None or disk.free is None:
        size = f"; a checkpoint takes {size_text(checkpoint.expected)}" if checkpoint else ""
        return Result.skip(f"the room in {where} is unknown{size}")
    free = f"{size_text(disk.free)} free in {where}"
    # A rehearsal that did not come to the run's end has seen only a part of its files.
    if rehearsal and rehearsal.kept_bytes and (rehearsal.steps or rehearsal.kept_bytes > disk.free):
        compared: Result | None = _compare_rehearsed(rehearsal, disk, disk.free, free)
    elif rehearsal and rehearsal.saves == 0:
        compared = Result.ok(f"the run saves no checkpoint; {free}")
    else:
        compared = _compare(ctx, checkpoint, disk, disk.free, free) if checkpoint else None
    if compared and compared.status != "pass":
        return compared
    if disk.free < NEARLY_FULL:  # a small checkpoint may fit, but a job also writes logs and samples
        return Result.warn(f"only {free}", "free some room, or write checkpoints to another disk")
    if compared:
        return compared
    return Result.skip(f"{free}; a checkpoint's size is unknown") if job.is_described else Result.ok(free)


def _unusable(disk: Disk, folder: str) -> Result | None:
    if disk.path is None and disk.free is None:
        return Result.warn(f"{folder} does not answer", "mend its mount, or write checkpoints to another disk")
    if disk.writable is False and disk.free is not None:
        look = Fix("look at its owner and mount", paste=f"namei -l -- {shlex.quote(folder)}")
        return Result.warn(f"{folder} cannot be written", [_ANOTHER_DISK, look])
    return None


def _compare(ctx: Context, checkpoint: Estimate, disk: Disk, room: int, free: str) -> Result:
    """Only a first checkpoint that cannot fit fails: a run may stop early, or delete old ones in its own way."""
    job, kept, count = ctx.job, ctx.job.train.keep_checkpoints, ctx.job.saves or 1
    details = [term.arithmetic for term in checkpoint.terms]
    if job.train.steps and job.train.save_every:
        details.append(f"{job.train.steps:,} steps, with a save every {job.train.save_every:,}")
    elif job.saves and job.train.epochs:
        details.append(f"{plural(job.saves, 'save')} in {plural(job.train.epochs, 'epoch')}")
    if kept and (job.saves is None or job.saves > kept):
        count = kept + 1  # the oldest goes only when the new one is whole
        details.append(f"{kept} kept, and one more while it is written")
    need = count * checkpoint.expected
    summary = f"{plural(count, 'checkpoint')} of {size_text(checkpoint.expected)}; {free}"
    if need <= room:
        return Result.ok(summary, details=details)
    fixes = _fewer_checkpoints(ctx, room // max(checkpoint.expected, 1))
    fixes += [Fix(f"free {size_text(need - room)} on {disk.path or 'that disk'}"), _ANOTHER_DISK]
    share = checkpoint.low // job.launch.nnodes  # each node may write only its own shards
    if share > room and job.train.output_dir and not ctx.machine.is_snapshot:
        return Result.fail(summary, fixes, details=details, rests_on=["train.output_dir"])
    return Result.warn(summary, fixes, details=details)


def _compare_rehearsed(rehearsal: Rehearsal, disk: Disk, room: int, free: str) -> Result:
    """Only a warning: the saves that were skipped are taken to be like those that were seen."""
    summary = f"the run's files take {size_text(rehearsal.kept_bytes)}; {free}"
    saves = plural(rehearsal.saves, "save") if rehearsal.saves else "saves"
    details = [f"{saves} of {size_text(rehearsal.save_bytes)} (measured)"] if rehearsal.save_bytes else []
    if rehearsal.kept_bytes <= room:
        return Result.ok(summary, details=details)
    if rehearsal.steps:
        summary += f", so it is full by step {rehearsal.steps * room // rehearsal.kept_bytes:,}"
    fixes = [Fix("delete old files as new ones are written, or write them less often")]
    if rehearsal.save_bytes and 1 < (fitting := room // rehearsal.save_bytes) < (rehearsal.saves or 0):
        fixes = [Fix(f"keep only the last {plural(fitting - 1, 'checkpoint')}, or save less often")]
    fixes += [Fix(f"free {size_text(rehearsal.kept_bytes - room)} on {disk.path or 'that disk'}"), _ANOTHER_DISK]
    return Result.warn(summary, fixes, details=details)


def _fewer_checkpoints(ctx: Context, fitting: int) -> list[Fix]:
    """Offer to keep or to write only as many as fit."""
    train = ctx.job.train
    fixes = []
    if fitting > 1:
        fixes.append(Fix(f"keep {plural(fitting - 1, 'checkpoint')}", set={"train.keep_checkpoints": fitting - 1}))
    if fitting and train.steps and train.save_every:
        every = ceil(train.steps / fitting)
        fixes.append(Fix(f"save every {every:,} steps", set={"train.save_every": every}))
    return fixes


def _room_for_downloads(ctx: Context) -> Iterator[Result]:
    """Only a warning: the script may pass a `cache_dir` of its own."""
    sizes = {"model.path": ctx.sizes.model} | {f"models.{role}": size for role, size in ctx.sizes.models.items()}
    needs = {name: _stored_bytes(size) for key, name in downloads(ctx).items() if (size := sizes.get(key))}
    hub, env = ctx.machine.hub, {**(ctx.machine.env or {}), **ctx.job.exported}
    cache = env.get("HF_HUB_CACHE") or env.get("HF_HOME") or env.get("TRANSFORMERS_CACHE") or DEFAULT_CACHE
    if hub and hub.cache and (ctx.is_local or cache == DEFAULT_CACHE):
        cache = hub.cache
    disk = _disk_of(cache, ctx.machine.disks or ())
    if not needs or disk is None or disk.free is None or sum(needs.values()) <= disk.free or (hub and hub.is_offline):
        return
    details = [f"{name}: {size_text(size)}" for name, size in needs.items()]
    if not hub or not set(needs) <= set(hub.absent or ()):
        details.append("unless it is in the cache already, which the machine file does not say")
    yield Result.warn(
        f"{size_text(sum(needs.values()))} to download; {size_text(disk.free)} free in {cache}",
        [
            Fix("move the cache to a larger disk", paste=f"export HF_HOME={_roomiest(ctx, sum(needs.values()))}"),
            Fix(f"free {size_text(sum(needs.values()) - disk.free)} on {disk.path or 'that disk'}"),
        ],
        details=details,
        subject="cache",
    )


def _stored_bytes(size: ModelSize) -> int:
    if size.quant_bits:
        return size.parameters * size.quant_bits // 8
    return size.parameters * (4 if size.dtype == "float32" else 2)


def _roomiest(ctx: Context, need: int) -> str:
    roomy = [disk for disk in ctx.machine.disks or () if disk.path and (disk.free or 0) > need]
    largest = max(roomy, key=lambda disk: disk.free or 0, default=None)
    return shlex.quote(posixpath.join(largest.path or "", "huggingface")) if largest else "/LARGER/DISK/huggingface"


def _disk_of(folder: str, disks: Sequence[Disk]) -> Disk | None:
    """Find the disk that was probed for this folder, or else the deepest mount above it."""
    if probed := next((disk for disk in disks if disk.folder == folder), None):
        return probed
    if "$" in folder:
        return None
    path = _with_slashes(folder)
    above = [disk for disk in disks if disk.path and _is_under(path, _with_slashes(disk.path))]
    if not above and path.startswith("~"):
        above = _home_disks(disks)
    elif not above and not path.startswith("/") and path[1:2] != ":":
        above = _working_disks(disks)
    deepest = max(above, key=lambda disk: len(disk.path or ""), default=None)
    return deepest and deepest._replace(writable=None)


def _home_disks(disks: Sequence[Disk]) -> list[Disk]:
    """A machine file does not say whose home it is, so the roomiest counts."""
    homes = [disk for disk in disks if (disk.path or "").startswith(_HOMES)]
    if homes:
        return [max(homes, key=lambda disk: disk.free or 0)]
    return [disk for disk in disks if disk.path == "/"]


def _working_disks(disks: Sequence[Disk]) -> list[Disk]:
    """A machine with one disk has the working directory on it."""
    if len(disks) == 1 and not disks[0].folder:
        return list(disks)
    return [disk for disk in disks if "." in (disk.folder, disk.path)]


def _with_slashes(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


def _is_under(path: str, mount: str) -> bool:
    return f"{path}/".startswith(mount.rstrip("/") + "/")
