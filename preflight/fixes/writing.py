"""A change of job keys, in the words of the user's own files and flags. Pure."""

import re
import shlex
from collections.abc import Iterable, Sequence

from preflight.inputs.secrets import is_secret_flag
from preflight.inputs.yaml_reader import yaml_value
from preflight.job.commands.kinds import SHELL_SUFFIXES
from preflight.records.job import Job
from preflight.records.request import Request
from preflight.records.units import size_text

UNKNOWN_COMMAND = "YOUR LAUNCH COMMAND"
LEFT_OUT = "..."  # in place of what may be a secret
_PLAIN_VARIABLES = ("CUDA_", "NCCL_", "TORCH_", "PYTORCH_", "OMP_", "PATH=", "PYTHONPATH=", "LD_LIBRARY_PATH=")

# The frameworks whose whole launch follows from one config.
_TRAINING_COMMANDS = {"axolotl": "axolotl train", "llamafactory": "llamafactory-cli train"}


def can_apply(keys: Iterable[str], changed: Job) -> bool:
    """False where the user's framework is known to have no way to say it."""
    spellings = changed.spellings
    return all(key not in spellings or spellings[key](changed.value(key), changed) is not None for key in keys)


def has_setting(job: Job, key: str) -> bool:
    """Say whether the user's script or framework is known to have this feature. A job in our own keys has them all."""
    if key in job.spellings:
        return True
    is_described_by_us = all(source.kind in ("option", "job file") for source in job.sources)
    return is_described_by_us or job.origin(key) in ("stated", "guessed")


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


def measure_command(request: Request, job: Job) -> str:
    """Return the line that measures the job of this request."""
    words = ["preflight", "measure"]
    options = {
        "--gpu": request.gpu,
        "--ram": request.ram and size_text(request.ram).replace(" ", "").replace(",", ""),
        "--machine": request.machine,
        "--python": request.python,
    }
    for option, value in options.items():
        if value:
            words += [option, str(value)]
    return f"{shlex.join(words)} -- {launch_command(request, job)}"


def launch_command(request: Request, job: Job) -> str:
    """Return the line that launches the job of this request, without its secrets, or a placeholder for it."""
    return shlex.join(_without_secrets(request.command) or _command_of(request.configs, job)) or UNKNOWN_COMMAND


def _command_of(configs: Sequence[str], job: Job) -> list[str]:
    """Return the command that runs a job script or a framework's config, where that is all that was given."""
    if len(configs) != 1:
        return []
    if configs[0].endswith(SHELL_SUFFIXES):
        return ["sbatch" if configs[0].endswith((".sbatch", ".slurm")) else "bash", configs[0]]
    is_config = [source.kind for source in job.sources if source.kind != "option"] == ["config"]
    program = _TRAINING_COMMANDS.get(job.train.framework or "")
    return [*program.split(), configs[0]] if program and is_config else []


def _without_secrets(command: Sequence[str]) -> list[str]:
    words: list[str] = []
    for before, word in zip(("", *command), command, strict=False):
        is_value = before.startswith("-") and "=" not in before and is_secret_flag(before) and not word.startswith("--")
        if is_value or (_may_be_secret(word) and not re.match(r"-[\w.-]+$|[\w.-]+=", word)):
            words.append(LEFT_OUT)
        elif _may_be_secret(word) and "=" in word:
            words.append(f"{word.partition('=')[0]}={LEFT_OUT}")
        else:
            words.append(word)
    return words


def _may_be_secret(word: str) -> bool:
    """Any variable may, but for search paths and those that set up CUDA, NCCL and torch."""
    is_variable = re.match(r"[A-Z][A-Z0-9_]*=(?!\d{1,6}$)", word) is not None
    return is_secret_flag(word) or (is_variable and not word.startswith(_PLAIN_VARIABLES))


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
