"""What Windows does otherwise: no NCCL, no fork, and no memory beyond RAM and the page file."""

from collections.abc import Iterator

from preflight import Context, Fix, GiB, Result, check, plural, release, size_text

# What a process commits by importing a CUDA torch, touched or not. Allowances, from users' reports of error 1455.
COMMIT_PER_PROCESS = 3 * GiB // 2
OLD_COMMIT_PER_PROCESS = 3 * GiB
READ_ONLY_KERNELS = (11, 7)  # before this CUDA, the kernels in its DLLs were writable, and so counted in full

_USE_WSL = Fix("run the job under WSL 2")


@check("system.platform")
def platform_can_start_it(ctx: Context) -> Iterator[Result]:
    """Spawned workers find a `__main__` guard; on Windows, the job needs no NCCL, and fits the page file."""
    is_windows = ctx.machine.platform == "win32"
    problems = list(_main_guard(ctx))
    if is_windows and ctx.job.is_described:
        problems += [*_nccl(ctx), *_posix_modules(ctx), *_triton(ctx), *_page_file(ctx)]
    if problems:
        yield from problems
    elif is_windows and ctx.job.is_described:
        yield Result.ok("the job asks for nothing that Windows lacks")
    else:
        yield Result.skip("this is not Windows" if ctx.job.is_described else "no job was given")


def _nccl(ctx: Context) -> Iterator[Result]:
    job = ctx.job
    if job.launch.backend != "nccl":
        return
    summary = "torch has no NCCL on Windows"
    fixes = [Fix("use gloo", set={"launch.backend": "gloo"}), _USE_WSL]
    details = ["""starting the process group dies with "Distributed package doesn't have NCCL built in\""""]
    if job.origin("launch.backend") != "default":
        yield Result.fail(summary, fixes, details=details, subject="nccl", rests_on=["launch.backend"], rule="fact")
    elif job.world_size > 1 and job.train.framework not in ("kohya", "ultralytics"):  # those two pick gloo here
        details.append("most trainers choose NCCL for several GPUs unless they are told otherwise")
        yield Result.warn(summary, fixes, details=details, subject="nccl")


def _posix_modules(ctx: Context) -> Iterator[Result]:
    script = ctx.job.script
    for site in script.import_sites if script else ():
        if site.is_posix_only and site.path_is_known:
            fixes = [Fix("import it in a `try`, and do without it here"), _USE_WSL]
            summary = f"{site.place} imports {site.name}, which Windows lacks"
            yield Result.fail(summary, fixes, subject=site.name, rule="fact")


def _triton(ctx: Context) -> Iterator[Result]:
    imports = ctx.machine.imports
    if ctx.job.train.compile and ctx.job.uses_cuda and imports and "triton" in (imports.missing or ()):
        fixes = [Fix("do not compile", set={"train.compile": False}), Fix("install triton-windows"), _USE_WSL]
        yield Result.warn("torch.compile needs Triton, which torch for Windows lacks", fixes, subject="triton")


def _main_guard(ctx: Context) -> Iterator[Result]:
    """Without fork, each new process imports the script again, and would start processes of its own."""
    job = ctx.job
    place = job.script.unguarded_start if job.script else None
    if not place or job.loader.start_method == "fork" or job.launch.start_method == "fork":
        return
    fixes = [Fix("put the code that trains under a guard", paste='if __name__ == "__main__":\n    main()')]
    if job.loader.num_workers:
        fixes.append(Fix("load without workers", set={"loader.num_workers": 0}))
    yield Result.fail(
        f"{place} starts processes without a __main__ guard",
        fixes,
        details=[f"they start by {job.loader.start_method}, so each runs the script again, and dies at that line"],
        subject="main-guard",
        rests_on=_reasons_not_to_fork(ctx),
        rule="main-guard",
    )


def _reasons_not_to_fork(ctx: Context) -> list[str]:
    if ctx.machine.platform == "win32":
        return []
    if ctx.job.origin("loader.start_method") == "default":
        return ["machine.python", "script:workers"]
    return ["loader.start_method"]


def _page_file(ctx: Context) -> Iterator[Result]:
    """Windows promises no more memory than RAM and the page file hold, whether or not it is ever touched."""
    job, memory, cuda = ctx.job, ctx.machine.memory, release(ctx.machine.torch.cuda)
    ram = memory.total if memory.available is None else memory.available
    if not cuda or ram is None or memory.swap is None:
        return
    each = OLD_COMMIT_PER_PROCESS if cuda < READ_ONLY_KERNELS else COMMIT_PER_PROCESS
    ranks, workers, room = job.launch.nproc, job.loader.num_workers, ram + memory.swap
    processes = ranks * (1 + workers)
    on_gpus = ranks * ctx.estimates.gpu.expected if ctx.estimates.gpu else 0  # the driver backs it with commit
    need = processes * each + on_gpus
    if need <= room:
        return
    fixes = [Fix(f"let Windows manage the page file, or make it at least {size_text(need - ram)}")]
    fewer = (room - on_gpus) // (each * ranks) - 1
    if 0 <= fewer < workers:
        fixes.insert(0, Fix(f"use {plural(fewer, 'worker')} per rank", set={"loader.num_workers": fewer}))
    details = [f"{processes} × {size_text(each)}, as each rank and each worker loads torch's CUDA libraries"]
    if on_gpus:
        details.append(f"{size_text(on_gpus)} of GPU memory, which counts too")
    details.append('it ends in "[WinError 1455] The paging file is too small"')
    summary = f"may commit {size_text(need)}; RAM and the page file have {size_text(room)}"
    yield Result.warn(summary, fixes, details=details, subject="page-file")
