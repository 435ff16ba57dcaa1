"""A change of job keys, in the words of the user's own files and flags. Pure."""

import re
import shlex
from collections.abc import Iterable, Sequence

from preflight.inputs.yaml_reader import yaml_value
from preflight.job.commands.kinds import SHELL_SUFFIXES
from preflight.records.job import Job
from preflight.records.request import Request
from preflight.records.secrets import is_secret_flag

LONGEST_COMMAND = 200  # a longer one is quicker to recall than to read


def can_apply(keys: Iterable[str], changed: Job) -> bool:
    """False where the user's framework is known to have no way to say it."""
    spellings = changed.spellings
    return all(key not in spellings or spellings[key](changed.value(key), changed) is not None for key in keys)


def spell(keys: Iterable[str], job: Job, changed: Job) -> str:
    """The lines that turn `job` into `changed`. A key that their own format has no known name for gets none."""
    lines = (_line(key, job, changed) for key in keys)
    return "\n".join(dict.fromkeys(line for line in lines if line))


def own_name(job: Job, key: str) -> str:
    """Return what the user's own files or flags call a numeric job key."""
    spelling = job.spellings.get(key)
    line = spelling(1, job.with_values({key: 1})) if spelling else None
    names = re.findall(r"[\w.-]*[A-Za-z][\w.-]*", line or "")
    return names[-1] if names else key


def measure_command(request: Request) -> str:
    """Return the line that measures the job of this request. A command that may hold a secret is not repeated."""
    words = ["preflight", "measure"]
    if request.gpu:
        words += ["--gpu", str(request.gpu)]
    for option, value in (("--machine", request.machine), ("--python", request.python)):
        if value:
            words += [option, value]
    command = shlex.join(request.command or _script_command(request.configs))
    if not command or len(command) > LONGEST_COMMAND or any(map(_may_be_secret, request.command)):
        command = "YOUR LAUNCH COMMAND"
    return f"{shlex.join(words)} -- {command}"


def _script_command(configs: Sequence[str]) -> tuple[str, ...]:
    """Return the command that runs a job script, where that is all that was given."""
    if len(configs) != 1 or not configs[0].endswith(SHELL_SUFFIXES):
        return ()
    return ("sbatch" if configs[0].endswith((".sbatch", ".slurm")) else "bash", configs[0])


def _may_be_secret(word: str) -> bool:
    """Any variable may, but for those that set up CUDA, NCCL and torch."""
    return (
        is_secret_flag(word)
        or re.match(r"(?!CUDA_|NCCL_|(PY)?TORCH_|OMP_)[A-Z][A-Z0-9_]*=(?!\d{1,6}$)", word) is not None
    )


def _line(key: str, job: Job, changed: Job) -> str | None:
    value = changed.value(key)
    source = job.settings[key].source.name if key in job.settings else ""
    if key == "launch.env":
        return "\n".join(
            f"export {name}={shlex.quote(text)}" for name, text in value.items() if job.launch.env.get(name) != text
        )
    if key in job.spellings:
        return job.spellings[key](value, changed)
    if source in ("--nproc", "--nnodes"):
        return f"{source} {value}"
    if source == "--set" or all(one.name.startswith("--") for one in job.sources):
        return "--set " + shlex.quote(f"{key}={yaml_value(value)}")
    if (_has_other_config(job) and job.origin(key) != "stated") or not _has_job_file(job):
        return None
    return f"{key}: {yaml_value(value)}"


def _has_other_config(job: Job) -> bool:
    return any(source.kind == "config" for source in job.sources)


def _has_job_file(job: Job) -> bool:
    """Our key names mean nothing in a command or a job script, and a measurement is not there to be edited."""
    if any(setting.source.kind == "measurement" for setting in job.settings.values()):
        return False
    is_launch = "launch.launcher" in job.given and not job.inside_rank
    return not is_launch or any(source.kind == "job file" for source in job.sources)
