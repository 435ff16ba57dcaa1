"""`--live`: proving that the stack works, by choosing the tests that this job needs and running them."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from preflight.inputs import scalars
from preflight.inputs.files import locate
from preflight.live.trials import Trial, TrialRunner
from preflight.records.capacity import host_capacity
from preflight.records.context import Context
from preflight.records.errors import InputError
from preflight.records.live import TIME_LIMIT_VARIABLE, LocalRanks, Outcome, cause_of
from preflight.records.units import GiB, plural

TESTS = ("imports", "gpu", "allreduce", "loader")
DEFAULT_SECONDS = 90.0  # for each test: the first `import torch` from a network disk can take a minute
MAX_SECONDS = 86_400
PROCESS_BYTES = 1 * GiB  # kept free for each child, so that a test cannot itself exhaust the machine
MAX_RANKS = 64


def run_tests(
    ctx: Context, say: Callable[[str], None], reason_to_skip: Callable[..., str | None]
) -> tuple[Outcome, ...]:
    """Run the selected tests that this job needs, each in processes of its own. See `Selection.reason_to_skip`."""

    def wanted(test: str, subject: str | None = None) -> bool:
        return not reason_to_skip(f"live.{test}", subject, whole=subject is None)

    if reason := _obstacle(ctx):
        return tuple(Outcome(test, "", "skipped", reason) for test in TESTS)
    if not any(map(wanted, TESTS)):
        return ()
    runner = runner_for(ctx, _time_limit())
    outcomes = [_test_import(ctx, runner, "torch", say)]
    if outcomes[0].is_broken:
        return (*outcomes, *(Outcome(test, "", "skipped", "torch does not import") for test in TESTS[1:]))
    outcomes += [_test_import(ctx, runner, name, say) for name in _needed_extensions(ctx) if wanted("imports", name)]
    gpus = list(_test_gpus(ctx, runner, say)) if wanted("gpu") else []
    outcomes += gpus
    if wanted("allreduce"):
        outcomes.append(_test_allreduce(ctx, runner, gpus, say))
    if wanted("loader"):
        outcomes.append(_test_loader(ctx, runner, say))
    return tuple(outcomes)


def runner_for(ctx: Context, seconds: float) -> TrialRunner:
    """Return a runner with the job's interpreter and variables."""
    return TrialRunner(ctx.machine.python.path or "python", ctx.job.launch.env, seconds)


def can_reduce(outcomes: Sequence[Outcome]) -> bool:
    """Whether this node is fit to join others in an all-reduce."""
    imports_torch = any(one.subject == "torch" and one.state == "ok" for one in outcomes)
    return imports_torch and not any(one.is_broken for one in outcomes if one.test in ("gpu", "allreduce"))


def local_ranks_for(ctx: Context, outcomes: Sequence[Outcome]) -> LocalRanks:
    """Choose the job's ranks, as far as RAM and GPUs allow. Without a job: one on each GPU, or two on the CPU."""
    gpus = sum(outcome.test == "gpu" and outcome.state != "skipped" for outcome in outcomes)
    gpus = gpus or len(ctx.machine.visible_gpus or ())  # when their own test was not selected
    wanted = ctx.job.launch.nproc
    if not ctx.job.is_described:
        wanted = gpus if ctx.job.uses_cuda and gpus else 2
    if gpus and ctx.job.launch.backend == "nccl":  # cuda.devices judges the count; `srun` may show each task one GPU
        wanted = min(wanted, gpus)
    return LocalRanks(ctx.job.launch.backend, min(wanted, _processes_that_fit(ctx)))


def all_reduce(
    runner: TrialRunner, local_ranks: LocalRanks, first_rank: int, world_size: int, store: Mapping[str, Any]
) -> Outcome:
    """Run this node's ranks, which meet the others in `store`."""
    trials = []
    for local_rank in range(local_ranks.ranks):
        place = {"rank": first_rank + local_rank, "local_rank": local_rank, "world_size": world_size}
        env = {name.upper(): str(value) for name, value in place.items()}
        env["NCCL_DEBUG"] = runner.env.get("NCCL_DEBUG") or os.environ.get("NCCL_DEBUG") or "WARN"  # or it hides why
        arguments = {**place, "backend": local_ranks.backend, "store": store, "seconds": runner.seconds}
        trials.append(Trial("allreduce", local_ranks.backend, arguments, env))
    outcomes = [result.outcome for result in runner.run(trials, together=True)]
    cause = cause_of(outcomes)
    if cause.state == "skipped":
        return cause
    if not cause.is_broken:
        return cause._replace(message=f"{plural(world_size, 'rank')} summed correctly over {local_ranks.backend}")
    return cause._replace(evidence=(f"on rank {first_rank + outcomes.index(cause)} of {world_size}", *cause.evidence))


def _time_limit() -> float:
    text = os.environ.get(TIME_LIMIT_VARIABLE)
    try:
        return scalars.integer(text, least=1, most=MAX_SECONDS) if text else DEFAULT_SECONDS
    except ValueError as error:
        raise InputError(f"{TIME_LIMIT_VARIABLE} is {scalars.shown(text)}; write {error}") from None


def _obstacle(ctx: Context) -> str | None:
    if ctx.runs_elsewhere:
        return "the job runs on another machine"
    if ctx.job.local_rank:
        return "local rank 0 runs the live tests"
    if not ctx.machine.python.path:
        return "the job's Python is unknown; name it with --python"
    return None


def _processes_that_fit(ctx: Context) -> int:
    capacity = host_capacity(ctx.job, ctx.machine)
    return min(MAX_RANKS, max(2, capacity.free // PROCESS_BYTES)) if capacity else MAX_RANKS


def _needed_extensions(ctx: Context) -> list[str]:
    script = ctx.job.script
    installed = {extension.name for extension in ctx.machine.extensions or ()}
    imported = [name for name in (script.imports if script else ()) if name in installed]
    return [name for name in dict.fromkeys([*ctx.job.requires.extensions, *imported]) if name != "torch"]


def _test_import(ctx: Context, runner: TrialRunner, module: str, say: Callable[[str], None]) -> Outcome:
    say(f"live: importing {module}")
    script = ctx.job.launch.script and locate(ctx.job.launch.script, ctx.job.folders)
    folders = [os.path.dirname(os.path.abspath(script)) if script else os.getcwd()] if module != "torch" else []
    return runner.run([Trial("imports", module, {"module": module, "folders": folders})])[0].outcome


def _test_gpus(ctx: Context, runner: TrialRunner, say: Callable[[str], None]) -> Iterator[Outcome]:
    """A process for each GPU, as an error on one spoils CUDA for the whole process."""
    if not ctx.job.uses_cuda:
        reason = "the job runs on the CPU" if ctx.job.is_described else "no CUDA or ROCm GPU that this torch can use"
        yield Outcome("gpu", "", "skipped", reason)
        return
    done, count = 0, len(ctx.machine.visible_gpus or ()) or 1  # torch itself counts those that NVML cannot see
    while done < count:
        say(f"live: multiplying on {plural(count, 'GPU')}")
        numbers = range(done, min(count, done + _processes_that_fit(ctx)))
        for result in runner.run([Trial("gpu", str(number), {"number": number}) for number in numbers]):
            count = max(count, result.gpus)
            yield result.outcome
        done = numbers.stop


def _test_allreduce(ctx: Context, runner: TrialRunner, gpus: list[Outcome], say: Callable[[str], None]) -> Outcome:
    local_ranks = local_ranks_for(ctx, gpus)
    if local_ranks.ranks == 1:
        has_one_gpu = ctx.job.launch.nproc > 1 or not ctx.job.is_described
        why = "only one GPU is visible" if has_one_gpu else "one rank on this node; see --nproc"
        return Outcome("allreduce", local_ranks.backend, "skipped", why)
    if local_ranks.backend == "nccl" and any(outcome.is_broken for outcome in gpus[: local_ranks.ranks]):
        return Outcome("allreduce", local_ranks.backend, "skipped", "a GPU failed its own test")
    say(f"live: all-reduce over {local_ranks.ranks} ranks")
    with tempfile.TemporaryDirectory(prefix="preflight-") as folder:
        outcome = all_reduce(runner, local_ranks, 0, local_ranks.ranks, {"file": os.path.join(folder, "store")})
    if ctx.job.is_described and local_ranks.ranks < ctx.job.launch.nproc:
        note = f"there was RAM and a device to test only {local_ranks.ranks} of the job's {ctx.job.launch.nproc} ranks"
        return outcome._replace(evidence=(*outcome.evidence, note))
    return outcome


def _test_loader(ctx: Context, runner: TrialRunner, say: Callable[[str], None]) -> Outcome:
    say("live: starting a DataLoader worker")
    method = ctx.job.loader.start_method
    return runner.run([Trial("loader", method, {"start_method": method})])[0].outcome
