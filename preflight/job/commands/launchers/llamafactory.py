"""`llamafactory-cli train`, which starts torchrun on every visible GPU and takes its options from variables."""

from collections.abc import Sequence

from preflight.job.commands.launchers.draft import FREE_PORT, Launch, launcher_draft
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
    draft = launcher_draft("llamafactory-cli", scope)
    for key, (name, default) in _VARIABLES.items():
        draft.spell(key, f"{name}=")
        if option := from_variable(scope, name):
            draft.state(key, option)
        else:
            draft.assume(key, default)
    return Launch(draft.spec(), ("-m", "llamafactory.launcher", *words))
