"""What the job asks of Slurm, against what its launcher expects and what a node has."""

import shlex
from collections.abc import Iterator
from functools import partial

from preflight import Allocation, Context, Fix, Result, check, plural, size_text

# Each node runs its own copy of these. DeepSpeed and Ray reach the other nodes by themselves.
_PER_NODE_LAUNCHERS = ("torchrun", "torch.distributed.launch", "accelerate", "tune", "llamafactory-cli", "swift")
_RANK_KEYS = ("launch.node_rank", "launch.nnodes")


@check("job.slurm")
def slurm_starts_every_rank(ctx: Context) -> Iterator[Result]:
    """Slurm can grant the request, and starts the nodes and ranks that the job waits for."""
    allocation = ctx.job.allocation
    if allocation is None:
        yield Result.skip("the job names neither sbatch nor srun")
        return
    findings = [*_line_ends(ctx, allocation), *_no_gpu(ctx, allocation), *_too_large(ctx), *_no_nodes(allocation)]
    if ctx.job.launch.launcher in _PER_NODE_LAUNCHERS:
        findings += _launcher_nodes(ctx, allocation)
    elif ctx.job.train.framework == "lightning":
        findings += _lightning(ctx, allocation)
    else:
        findings += _one_rank_for_all(ctx, allocation)
    yield from findings or [Result.ok("the launch agrees with what Slurm is asked for")]


def _line_ends(ctx: Context, allocation: Allocation) -> Iterator[Result]:
    if not allocation.dos_file:
        return
    summary = f"sbatch refuses {allocation.dos_file}: it has DOS line ends"
    fix = Fix("convert it", paste=f"sed -i 's/\\r$//' {shlex.quote(allocation.dos_file)}")
    yield Result.warn(summary, fix, subject="line-ends")


def _no_gpu(ctx: Context, allocation: Allocation) -> Iterator[Result]:
    job = ctx.job
    is_for_gpus = job.is_certain("launch.device") or job.launch.launcher in _PER_NODE_LAUNCHERS or job.model.path
    if allocation.asks_for_gpus is False and job.launch.device == "cuda" and is_for_gpus:
        yield Result.warn(
            "the job asks Slurm for no GPU",
            Fix("ask for one for each rank", paste=f"#SBATCH --gpus-per-node={job.launch.nproc}"),
            details=["most clusters then hide a node's GPUs from the job, even in a partition that has them"],
            subject="gpus",
        )


def _too_large(ctx: Context) -> Iterator[Result]:
    """Only a warning, because the cluster may have larger nodes than the one that we were shown."""
    node, asked = ctx.node, ctx.job.resources
    if ctx.runs_elsewhere or ctx.is_local or (ctx.machine.is_imagined and not node.is_snapshot):
        return
    if ctx.machine.memory.total not in (None, node.memory.total):  # `--ram` speaks of another node
        return
    is_whole = "SLURM_JOB_ID" not in (node.env or {})  # an allocation shows only its own share of GPUs and CPUs
    excess = []
    if is_whole and asked.gpus and node.gpus and asked.gpus > len(node.gpus):
        excess.append(f"{asked.gpus} GPUs, of {len(node.gpus)}")
    if asked.memory and node.memory.total and asked.memory > node.memory.total:
        excess.append(f"{size_text(asked.memory)} of RAM, of {size_text(node.memory.total)}")
    if is_whole and asked.cpus and node.cpus and asked.cpus > node.cpus:
        excess.append(f"{asked.cpus:g} CPUs, of {node.cpus:g}")
    if excess:
        yield Result.warn(
            f"the job asks each node for more than this one has: {'; '.join(excess)}",
            Fix(
                "ask for less on each node, and for more nodes; this lists what they have",
                paste="sinfo -o '%P %G %m %c'",
            ),
            details=['unless the cluster has larger ones, sbatch says "Requested node configuration is not available"'],
            subject="request",
        )


def _no_nodes(allocation: Allocation) -> Iterator[Result]:
    expected = allocation.expected_nodes
    if allocation.omits_nodes and allocation.has_step and expected and expected.number > 1:
        yield Result.warn(
            f"the job waits for {expected.number} nodes, and the batch script asks for one",
            Fix("ask for them, unless you give sbatch --nodes yourself", paste=f"#SBATCH --nodes={expected.number}"),
            details=[f"from {expected.source}"],
            subject="nodes",
        )


def _launcher_nodes(ctx: Context, allocation: Allocation) -> Iterator[Result]:
    expected, granted = allocation.expected_nodes, allocation.nodes
    if expected is None:
        return
    tasks = allocation.tasks_per_node if allocation.has_step else 1
    if granted and tasks != 1 and expected.number > granted and (tasks is None or expected.number <= granted * tasks):
        return  # the launcher counts each copy of itself as a node
    waits = f"{ctx.job.launch.launcher} waits for {plural(expected.number, 'node')}"
    details = [f"from {expected.source}"]
    if not allocation.has_step and expected.number > 1:
        may_use_pdsh = ctx.job.launch.launcher == "accelerate" and ctx.job.train.strategy.startswith("zero")
        if not allocation.reaches_other_nodes and not may_use_pdsh:
            fix = Fix("start it on every node", paste=f"srun --ntasks-per-node=1 {ctx.job.launch.launcher} ...")
            yield Result.warn(
                f"{waits}, but without srun only the first runs it", fix, details=details, subject="nodes"
            )
    elif granted and granted < expected.number and not allocation.is_part:
        summary = f"{waits}, but Slurm starts it on {granted}"
        fix, keys = _same_nodes(granted), ["launch.nnodes"]
        yield Result.fail(summary, fix, details=details, subject="nodes", rests_on=keys, rule="torchrun-nodes")
    elif granted and granted > expected.number and allocation.has_step:
        summary = f"Slurm starts {ctx.job.launch.launcher} on {granted} nodes, but it expects {expected.number}"
        details.append("the others wait, or train a copy of their own")
        yield Result.warn(summary, _same_nodes(granted), details=details, subject="nodes")
    elif granted and granted > 1 and allocation.has_step:
        yield from _same_node_rank(ctx)


def _same_nodes(granted: int) -> Fix:
    return Fix("give the launcher the number of nodes that Slurm is asked for", set={"launch.nnodes": granted})


def _same_node_rank(ctx: Context) -> Iterator[Result]:
    """A node rank that we can read is the same on every node: each task's own number is unknown to us."""
    rank = ctx.job.settings.get("launch.node_rank")
    if rank is None:
        return
    # Where the command names no rank, a container's hook or a prolog may still give each node one by a variable.
    fail = partial(Result.fail, rests_on=_RANK_KEYS, rule="torchrun-node-rank")
    report = Result.warn if rank.origin == "framework" else fail
    yield report(
        f"every node would call itself node {rank.value}",
        Fix(
            "let each task's own shell fill in its number",
            paste=f"srun bash -c '{ctx.job.launch.launcher} ... {_rank_option(ctx)}=$SLURM_NODEID ...'",
        ),
        details=[f"from {rank.source}", "in the batch script itself, $SLURM_PROCID and $SLURM_NODEID are always 0"],
        subject="rank",
    )


def _rank_option(ctx: Context) -> str:
    options = {"accelerate": "--machine_rank", "llamafactory-cli": "NODE_RANK", "swift": "NODE_RANK"}
    return options.get(ctx.job.launch.launcher or "", "--node_rank")


def _lightning(ctx: Context, allocation: Allocation) -> Iterator[Result]:
    """Under Slurm, Lightning starts no ranks of its own: it takes each task for one."""
    nodes, ranks = allocation.expected_nodes, allocation.expected_ranks
    if nodes and allocation.nodes and nodes.number != allocation.nodes and (allocation.has_step or nodes.number > 1):
        yield Result.warn(
            f"Lightning expects {plural(nodes.number, 'node')}, and Slurm is asked for {allocation.nodes}",
            Fix(f"give the Trainer num_nodes={allocation.nodes}"),
            details=[f"from {nodes.source}", "it then stops with an error, or waits for ranks that never start"],
            subject="nodes",
        )
    tasks = allocation.tasks_per_node
    if not allocation.has_step and ((nodes and nodes.number > 1) or (tasks and tasks > 1)):
        fix = Fix("start a task for each rank", paste="srun python ...")
        yield Result.warn("Lightning waits for Slurm's tasks, and without srun only one starts", fix, subject="ranks")
    elif ranks and tasks and ranks.number != tasks and allocation.has_step:
        yield Result.warn(
            f"Lightning expects {plural(ranks.number, 'rank')} on each node, and Slurm starts {tasks}",
            Fix("start a task for each device", paste=f"#SBATCH --ntasks-per-node={ranks.number}"),
            details=[f"from {ranks.source}"],
            subject="ranks",
        )


def _one_rank_for_all(ctx: Context, allocation: Allocation) -> Iterator[Result]:
    script, name = ctx.job.script, allocation.fixed_rank
    if name and ctx.job.world_size > 1 and script and script.joins_by_variables:
        yield Result.warn(
            f"every task would get the same {name}",
            Fix(
                "let each task's own shell set it",
                paste="srun bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID python ...'",
            ),
            details=["in the batch script itself, $SLURM_PROCID and $SLURM_LOCALID are always 0"],
            subject="rank",
        )
