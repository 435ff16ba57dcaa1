"""The variables that a job sets or removes, in a shell or in Python."""

from collections.abc import Mapping

from preflight.job.scope import is_unresolved
from preflight.machine.environment import matters
from preflight.records.settings import Setting
from preflight.records.source import Source

# A new value of these replaces the machine's. One such as LD_LIBRARY_PATH mostly extends it.
_REPLACED = ("NCCL_", "GLOO_", "MASTER_", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def variable_settings(changes: Mapping[str, str | None], source: Source) -> dict[str, Setting]:
    """Return `launch.env` and `launch.unset` for these changes, in which None removes a variable.

    A value that only the run knows counts as a removal, so that nothing is judged by the machine's own.
    """
    changes = {name: value for name, value in changes.items() if matters(name, value or "")}
    assigned = {name: value for name, value in changes.items() if value is not None and not is_unresolved(value)}
    removed = [name for name, value in changes.items() if value is None]
    unknown = [name for name in changes if name not in (*assigned, *removed) and name.startswith(_REPLACED)]
    settings = {}
    if assigned:
        settings["launch.env"] = Setting(assigned, "stated", source)
    if removed or unknown:
        hides_gpus = any(name.endswith("_VISIBLE_DEVICES") for name in unknown)
        settings["launch.unset"] = Setting((*removed, *unknown), "guessed" if hides_gpus else "stated", source)
    return settings
