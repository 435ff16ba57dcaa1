"""A batch script's `#SBATCH` lines, and the options of `sbatch` itself."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace

from preflight.job.commands.launchers import slurm
from preflight.job.commands.launchers.options import Option, scan
from preflight.job.commands.launchers.prefixes import Command
from preflight.job.merge import merge
from preflight.records.spec import Note

MAX_LINES = 2000  # that are searched for directives
MAX_DIRECTIVE_LENGTH = 1024

_MEMORY_OPTIONS = ("mem", "mem_per_cpu", "mem_per_gpu")
_SIZING = r"#SBATCH\s+(--(mem|gres|gpus|nodes|ntasks|cpus)|-[NncG])"


def has_directives(text: str) -> bool:
    return re.search(r"^#SBATCH\b", text, re.MULTILINE) is not None


def submitted(command: Command, text: str, given: Mapping[str, Option]) -> Command:
    """The command with what Slurm is asked for. `given` are sbatch's own options, which win over the script's."""
    scope = command.scope
    if scope.variable("SLURM_JOB_ID") and os.path.basename(scope.file) == "slurm_script":
        return command  # Slurm's copy of the running script: what was granted is known, and may differ
    directives, notes = _directives(text, scope.file)
    if given.keys() & _MEMORY_OPTIONS:
        directives = {name: option for name, option in directives.items() if name not in _MEMORY_OPTIONS}
    request, scope = slurm.read_request("sbatch", directives | dict(given), scope)
    request = replace(request, notes=(*request.notes, *notes))
    return command._replace(scope=scope, request=merge(command.request, request))


def _directives(text: str, file: str) -> tuple[dict[str, Option], list[Note]]:
    """sbatch reads them down to the first command. Of a heterogeneous job, we read the first component."""
    options: dict[str, Option] = {}
    lines = enumerate(text.split("\n")[:MAX_LINES], start=1)
    for _, line in lines:
        if line.startswith("#SBATCH"):
            words = _words(line[len("#SBATCH") : MAX_DIRECTIVE_LENGTH])
            if words[:1] in (["hetjob"], ["packjob"]):
                return options, [Note(f"{file}: only the first component of the heterogeneous job was read")]
            for name, option in scan(words, slurm.SBATCH).options.items():
                options[name] = option._replace(lead=f"#SBATCH {option.lead}")
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    late = next((number for number, line in lines if re.match(_SIZING, line)), None)
    if late is None or "<<" in text:  # a here-document may be a batch script of its own
        return options, []
    return options, [Note(f"{file}: sbatch ignores the #SBATCH on line {late}", "move it above the first command")]


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line, comments=True)
    except ValueError:
        return line.partition("#")[0].split()
