"""`llamafactory-cli train`, which starts torchrun on every visible GPU and takes its options from variables."""

from collections.abc import Sequence

from preflight.job.commands.launchers.builder import FREE_PORT, Launch, launcher_builder
from preflight.job.commands.launchers.options import from_variable
from preflight.job.scope import Scope

_VARIABLES = {
    "launch.nproc": ("NPROC_PER_NODE", "auto"),
    "launch.nnodes": ("NNODES", 1),
    "launch.node_rank": ("NODE_RANK", 0),
    "launch.master_addr": ("MASTER_ADDR", "127.0.0.1"),
    "launch.master_port": ("MASTER_PORT", FREE_PORT),
}


def read(words: Sequence[str], scope: Scope) -> Launch:
    builder = launcher_builder("llamafactory-cli", scope)
    for key, (name, default) in _VARIABLES.items():
        builder.spell(key, f"{name}=")
        if option := from_variable(scope, name):
            builder.read(key, option)
        else:
            builder.assume(key, default)
    return Launch(builder.spec(), ("-m", "llamafactory.launcher", *words))
