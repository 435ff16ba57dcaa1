"""Degrees of parallelism, and batches that the ranks share."""

from preflight.job.dialects.toolkit.reader import Changes, ConfigReader, Table
from preflight.records.job import Job


def read_degrees(reader: ConfigReader, **names: str) -> None:
    """Read each kind's degree from its keys, as in `tensor="tp_size tp"`. A degree below 2 changes nothing."""
    for kind, written in names.items():
        key, name = f"train.{kind}_parallel", reader.tree.first(*written.split())
        if name and reader.trial().number(name) not in (-1, 0, 1):
            reader.read_table({key: (name, None)})


def offer_context(reader: ConfigReader, names: str) -> None:
    """Let a fix turn on context parallelism, in a framework where one key does so."""
    reader.spell_as("train.context_parallel", reader.tree.first(*names.split()) or names.split()[0])


def read_replicas(reader: ConfigReader, name: str) -> None:
    """Read the number of whole copies under hybrid sharding. Each is spread over its share of the ranks."""
    copies = reader.count(name)
    if copies > 1:
        reader.state("train.shard_group", 1, name)
        reader.revise("train.shard_group", lambda job, _: max(1, _ranks_per_layer(job) // copies))


def _ranks_per_layer(job: Job) -> int:
    return job.world_size // (job.train.tensor_parallel * job.train.pipeline_parallel)


def read_shared_batch(reader: ConfigReader, names: str, default: int | None = None) -> None:
    """Read the samples of one optimizer step, from which accumulation follows."""
    name = reader.tree.first(*names.split()) or names.split()[0]
    if reader.trial().number(name) != -1:
        reader.read("train.global_batch_size", name, default=default)
    samples = reader.value("train.global_batch_size")
    reader.assume("train.grad_accum", 1)

    def changes(steps: int, job: Job) -> Changes:
        after = steps * (job.train.batch_size or 1) * job.parallelism.data
        return {} if after == samples else {name: after}

    reader.spell("train.grad_accum", changes)


def read_ray_cluster(reader: ConfigReader, table: Table) -> None:
    """Read the ranks that Ray starts. They hold whatever starts the driver, such as `srun` with its one task."""
    reader.read_table(table)
    ranks = {key: reader.settings[key] for key in table if isinstance(reader.value(key), int)}
    stated = {key: setting._replace(origin="stated") for key, setting in ranks.items() if setting.origin == "framework"}
    reader.rules.append(lambda job, machine: ranks | stated if job.launch.launcher == "srun" else {})
    reader.assume("launch.device", "cuda")
