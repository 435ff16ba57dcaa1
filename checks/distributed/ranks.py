"""Do the ranks keep in step?"""

from collections.abc import Iterator

from preflight import Collective, Context, Fix, Mismatch, Result, check, duration_text, plural

_EVEN_BATCHES = Fix("give every rank the same number of batches, or train inside `with Join([model]):`")
_ON_EVERY_RANK = Fix("call the collective on every rank, outside any `if rank == 0`")
_MORE_TIME = Fix("give init_process_group more time", paste="timeout=datetime.timedelta(hours=2)")
_SHORT_TRIAL = Fix("run the job through one evaluation and one save with TORCH_DISTRIBUTED_DEBUG=DETAIL")
_UNWRAPPED = Fix("where one rank evaluates alone, have it call `model.module`")


@check("dist.ranks")
def ranks_agree(ctx: Context) -> Iterator[Result]:
    """Under `measure`, the first and the last rank enter the same collectives, and neither waits too long."""
    run = ctx.measurement
    if not run or not run.ranks or run.changes.to_the_job:
        yield Result.skip("two ranks were not measured")
        return
    if run.ranks.mismatch:
        yield _hang(run.ranks.mismatch, run.ranks.doubt or run.gpu.doubt)
    if wait := run.ranks.long_wait:
        yield Result.warn(
            f"one rank waited {wait.seconds:.0f} s for another here, and their timeout is {wait.timeout:g} s",
            [_MORE_TIME, Fix("do that work before the job starts")],
            details=[f"at {wait.line}"] if wait.line else [],
        )
    timeout, evaluation = run.ranks.evaluation_timeout, ctx.time.evaluation if ctx.time else None
    if timeout and evaluation and evaluation > timeout:
        yield Result.warn(
            f"rank 0 evaluates alone for about {duration_text(evaluation)}, "
            f"and the others wait only {duration_text(timeout)} before they time out",
            [_MORE_TIME, Fix("evaluate on all ranks")],
        )
    agreement = f"the first and the last rank agreed on {plural(run.ranks.agreed, 'collective')}"
    if run.ranks.is_partial and not run.ranks.mismatch:
        yield Result.undecided(f"{agreement}, and then could not be kept in step", _SHORT_TRIAL)
    else:
        yield Result.ok(agreement)


def _hang(mismatch: Mismatch, doubt: str | None) -> Result:
    summary = f"the ranks would hang: rank 0 {_doing(mismatch.first)} while the last rank {_doing(mismatch.last)}"
    kinds = [collective.kind for collective in mismatch if collective]
    fixes = [_ON_EVERY_RANK]
    if any("gradients" in kind for kind in kinds):
        fixes.append(_EVEN_BATCHES)
    if any("buffers" in kind for kind in kinds):
        fixes += [_UNWRAPPED, _EVEN_BATCHES]
    if doubt:
        return Result.warn(summary, fixes, details=[f"the real ranks may agree: {doubt}"])
    return Result.fail(summary, fixes)


def _doing(collective: Collective | None) -> str:
    if collective is None:
        return "has ended"
    return f"is in {collective.kind}" + (f" ({collective.line})" if collective.line else "")
