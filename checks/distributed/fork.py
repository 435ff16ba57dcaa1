"""CUDA does not survive a fork."""

from collections.abc import Iterator

from preflight import Context, Fix, Result, check

_ERROR = '"Cannot re-initialize CUDA in forked subprocess"'


@check("dist.fork")
def start_method_is_safe(ctx: Context) -> Iterator[Result]:
    """The start method is safe with the way that the job uses CUDA."""
    job = ctx.job
    if not job.is_described or not job.uses_cuda:
        yield Result.skip("the job runs on the CPU" if job.is_described else "no job was given")
        return
    touched = job.script.cuda_before_fork if job.script else None
    if job.launch.start_method != "fork":
        yield Result.ok("each rank starts in a fresh process", subject="ranks")
    elif touched:
        yield Result.warn(
            "CUDA is touched before the ranks are forked",
            [_spawn_ranks(), "move that call into the function that each rank runs"],
            details=[touched, f"a rank that then uses CUDA dies with {_ERROR}"],
            subject="ranks",
        )
    else:
        yield Result.warn(
            "CUDA ranks are started by fork",
            _spawn_ranks(),
            details=[f"any CUDA call before the fork, even torch.cuda.is_available(), ends them with {_ERROR}"],
            subject="ranks",
        )
    if job.dataset.cache == "gpu" and job.loader.num_workers and job.loader.start_method == "fork":
        yield Result.warn(
            "forked workers cannot read a dataset on the GPU",
            Fix("load in the rank itself, as the data is on the GPU already", set={"loader.num_workers": 0}),
            details=[f"a worker that computes on a CUDA tensor dies with {_ERROR}"],
            subject="workers",
        )


def _spawn_ranks() -> Fix:
    return Fix("start them with spawn", set={"launch.start_method": "spawn"})
