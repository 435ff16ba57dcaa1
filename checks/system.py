"""What the operating system allows the job, apart from memory: files, processes and CPUs."""

import math
from collections.abc import Iterator

from preflight import UNLIMITED, Context, Fix, GiB, Result, check, plural, size_text

# Descriptors in one rank. Those of a worker and of a tensor are measured (torch 2.13); the rest are allowances.
FILES_PER_WORKER = 4  # its queue and its exit pipes
TENSORS_PER_BATCH = 8  # each queued one holds a descriptor
FILES_PER_RANK = 100  # Python, logs, data and the GPU's device files
FILES_PER_NCCL_PEER = 16  # sockets and shared segments, for each rank on the node
ROOMY_OPEN_FILES = 65536

# Processes and threads, which the same limits count. Allowances, but for the least that a worker has.
TASKS_PER_RANK = 32  # torch's pools, and the helpers of CUDA and NCCL
TASKS_PER_WORKER = 4
LEAST_TASKS_PER_WORKER = 3  # itself, its queue's feeder, and the rank's feeder of the queue to it

RDMA_LOCKED_MEMORY = GiB  # NVIDIA asks for no limit at all; below this, registering buffers is known to fail

_LIMIT_LINES = {
    "open files": {"docker": "docker run --ulimit nofile={value} ...", "shell": "ulimit -n {value}"},
    "locked memory": {"docker": "docker run --ulimit memlock=-1 ...", "shell": "ulimit -l unlimited"},
    "processes": {"docker": "docker run --pids-limit {value} ...", "shell": "ulimit -u {value}"},
}


@check("system.limits")
def limits_are_high_enough(ctx: Context) -> Iterator[Result]:
    """The limits on open files, locked memory and processes are high enough."""
    limits = ctx.machine.limits
    problems = [*_open_files(ctx), *_locked_memory(ctx), *_processes(ctx), *_address_space(ctx)]
    known = []
    if limits.open_files is not None:
        known.append(f"{_count(limits.open_files)} open files")
    if limits.locked_memory is not None:
        known.append(f"{size_text(limits.locked_memory)} locked memory")
    if limits.processes not in (None, UNLIMITED):
        known.append(f"{limits.processes:,} processes")
    if problems:
        yield from problems
    elif known:
        yield Result.ok(", ".join(known))
    else:
        yield Result.skip("the limits are unknown")


def _count(limit: int) -> str:
    return "unlimited" if limit == UNLIMITED else f"{limit:,}"


def _raise(ctx: Context, what: str, value: int = 0, needs_admin: str = "") -> Fix:
    place = "docker" if ctx.machine.runtime == "docker" and needs_admin else "shell"
    aim = f"raise the limit on {what}" + (f"; {needs_admin}" if needs_admin and place == "shell" else "")
    return Fix(aim, paste=_LIMIT_LINES[what][place].format(value=value))


def _open_files(ctx: Context) -> Iterator[Result]:
    job, loader = ctx.job, ctx.job.loader
    limit, hard = ctx.machine.limits.open_files, ctx.machine.limits.open_files_hard
    need = FILES_PER_RANK + loader.num_workers * (FILES_PER_WORKER + loader.prefetch_factor * TENSORS_PER_BATCH)
    if job.uses_nccl:
        need += FILES_PER_NCCL_PEER * job.launch.nproc
    if limit is None or need <= limit:
        return
    wanted = max(ROOMY_OPEN_FILES, 2 * need)
    if hard is None or hard >= need:
        fix = _raise(ctx, "open files", min(wanted, hard or wanted))
    else:
        fix = _raise(ctx, "open files", wanted, f"the hard one is {hard:,}, so set nofile in /etc/security/limits.conf")
    summary = f"a rank may need {need:,} open files; the limit is {limit:,}"
    details = []
    if loader.num_workers:
        batches = f"{plural(loader.num_workers, 'worker')} × {loader.prefetch_factor} queued batches"
        details.append(f"{batches}, and each tensor in them holds one")
    # A script may lift its own limit up to the hard one, and NCCL does.
    if hard is not None and FILES_PER_WORKER * loader.num_workers > hard:
        yield Result.fail(summary, fix, details=details, subject="open_files", rests_on=["loader.num_workers"])
    else:
        yield Result.warn(summary, fix, details=details, subject="open_files")


def _locked_memory(ctx: Context) -> Iterator[Result]:
    job, machine, limit = ctx.job, ctx.machine, ctx.machine.limits.locked_memory
    crosses_nodes = job.uses_nccl and job.launch.nnodes > 1 if job.is_described else bool(machine.gpus)
    uses_rdma = crosses_nodes and machine.network.infiniband and (machine.env or {}).get("NCCL_IB_DISABLE") != "1"
    if uses_rdma and limit is not None and limit < RDMA_LOCKED_MEMORY:
        where = "set LimitMEMLOCK for slurmd" if machine.runtime == "slurm" else "see /etc/security/limits.conf"
        yield Result.warn(
            f"InfiniBand needs locked memory; the limit is {size_text(limit)}",
            _raise(ctx, "locked memory", needs_admin=f"if that is refused, {where}"),
            details=["NCCL fails in ibv_reg_mr or ibv_create_cq when it cannot lock its buffers"],
            subject="locked_memory",
        )


def _processes(ctx: Context) -> Iterator[Result]:
    job, limit = ctx.job, ctx.machine.limits.processes
    ranks, workers = job.launch.nproc, job.loader.num_workers
    need = ranks * (TASKS_PER_RANK + workers * TASKS_PER_WORKER)
    if limit is None or need <= limit or job.inside_rank:  # there, the job's own are already subtracted
        return
    summary = f"may need {need:,} processes and threads; {limit:,} are allowed"
    fix = _raise(ctx, "processes", max(4096, 2 * need), "a cgroup's is pids.max, or systemd's TasksMax")
    details = [f"{plural(ranks, 'rank')} × ({TASKS_PER_RANK} + {plural(workers, 'worker')} × {TASKS_PER_WORKER})"]
    least = ranks * (1 + workers * LEAST_TASKS_PER_WORKER)
    if least > limit and job.is_described and not ctx.machine.is_snapshot:
        rests_on = ["launch.nproc", "loader.num_workers"]
        yield Result.fail(summary, fix, details=details, subject="processes", rests_on=rests_on)
    else:
        yield Result.warn(summary, fix, details=details, subject="processes")


def _address_space(ctx: Context) -> Iterator[Result]:
    machine, limit = ctx.machine, ctx.machine.limits.address_space
    mapped = sum(gpu.memory or 0 for gpu in machine.visible_gpus or ())
    if ctx.job.uses_cuda and limit is not None and limit < mapped:
        yield Result.warn(
            f"address space is limited to {size_text(limit)}",
            Fix("lift the limit", paste="ulimit -v unlimited"),
            details=[
                f"CUDA maps up to {size_text(mapped)} of GPU memory into it, and says 'out of memory' if it cannot"
            ],
            subject="address_space",
        )


@check("system.cpu")
def enough_cpus(ctx: Context) -> Result:
    """Ranks, workers and threads fit the CPUs that are allowed."""
    job, cpus = ctx.job, _allowed_cpus(ctx)
    if not job.is_described or not cpus:
        return Result.skip("the CPUs are unknown" if job.is_described else "no job was given")
    ranks = 1 if job.inside_rank else job.launch.nproc  # a running rank may be bound to its own share
    workers, whole = job.loader.num_workers, math.ceil(cpus)
    share = max(whole // ranks, 1)
    there = "1 CPU" if cpus == 1 else f"{cpus:.4g} CPUs"
    used = plural(ranks, "rank") + (f" × {plural(workers, 'worker')}" if workers else "")
    if ranks * max(workers, 1) > whole:
        fewer = Fix(f"use {plural(share, 'worker')} per rank", set={"loader.num_workers": share})
        fixes = [fewer] if workers > share else []
        fixes.append(_more_cpus(ctx, ranks * (workers + 1)))
        return Result.warn(f"{used} share {there}", fixes, details=["they will run, but wait for each other"])
    threads = _omp_threads(ctx, whole)
    if threads > 1 and ranks * threads > whole:
        fix = Fix(f"use {plural(share, 'thread')} per rank", paste=f"export OMP_NUM_THREADS={share}")
        return Result.warn(f"{plural(ranks, 'rank')} × {threads} OpenMP threads share {there}", fix)
    return Result.ok(f"{used} on {there}")


def _variable(ctx: Context, name: str) -> int | None:
    text = (ctx.machine.env or {}).get(name, "").strip()
    return int(text) if text.isdecimal() and len(text) < 10 else None


def _allowed_cpus(ctx: Context) -> float | None:
    return min(filter(None, (ctx.machine.cpus, _variable(ctx, "SLURM_CPUS_ON_NODE"))), default=None)


def _omp_threads(ctx: Context, cpus: int) -> int:
    """Unless told, each rank starts a thread per core; torchrun tells it 1. That hurts where the CPU does the work."""
    untold = ctx.job.launch.launcher in ("none", "deepspeed") and not ctx.job.uses_cuda
    return _variable(ctx, "OMP_NUM_THREADS") or (cpus if untold else 1)


def _more_cpus(ctx: Context, count: int) -> Fix:
    per_task = count // ctx.job.launch.nproc if ctx.job.launch.launcher == "srun" else count
    lines = {
        "docker": f"docker run --cpus={count} ...",
        "kubernetes": f"resources: {{limits: {{cpu: {count}}}}}",
        "slurm": f"#SBATCH --cpus-per-task={per_task}",
    }
    return Fix(f"give the job {count} CPUs, or launch fewer ranks", paste=lines.get(ctx.machine.runtime or "", ""))
