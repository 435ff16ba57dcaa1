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
from preflight.records.allocation import Allocation
from preflight.records.settings import Note

MAX_LINES = 2000  # that are searched for directives
MAX_DIRECTIVE_LENGTH = 1024

_MEMORY_OPTIONS = ("mem", "mem_per_cpu", "mem_per_gpu")
_REMOTE = r"^[^#\n]{0,200}\b(ssh|pdsh|clush|mpirun|srun\b.{0,200}( -w ?|--nodelist|--relative| -r ?\d))"
_SIZING = r"#SBATCH\s+(--(mem|gres|gpus|nodes|ntasks|cpus)|-[NncG])"


def has_directives(text: str) -> bool:
    """Say whether a script is written for sbatch."""
    return re.search(r"^#SBATCH\b", text, re.MULTILINE) is not None


def submitted(command: Command, text: str, given: Mapping[str, Option] | None) -> Command:
    """Return the command with what Slurm is asked for.

    `given` are sbatch's own options, which win over the script's. They are None where we were only shown the script.
    """
    scope = command.scope
    if scope.variable("SLURM_JOB_ID") and os.path.basename(scope.file) == "slurm_script":
        return command  # Slurm's copy of the running script: what was granted is known, and may differ
    directives, notes, is_whole = _directives(text, scope.file)
    omits_nodes = given is None and "nodes" not in directives and not scope.variable("SLURM_JOB_NUM_NODES")
    if given is not None:  # a new job, to which the numbers of one that we may be in do not apply
        inherited = {name: value for name, value in scope.inherited.items() if not name.startswith("SLURM_")}
        scope = scope._replace(inherited=inherited)
    elif omits_nodes:  # `sbatch -N` may yet give them
        scope = scope.inheriting({"SLURM_JOB_NUM_NODES": "$SLURM_JOB_NUM_NODES"})
    if given and given.keys() & _MEMORY_OPTIONS:
        directives = {name: option for name, option in directives.items() if name not in _MEMORY_OPTIONS}
    request, inside = slurm.read_request("sbatch", {**directives, **(given or {})}, scope)
    asked = request.allocation if request.allocation and is_whole else Allocation()
    allocation = asked._replace(
        omits_nodes=omits_nodes and is_whole and not directives.keys() & {"ntasks", "gpus", "nodelist"},
        reaches_other_nodes=re.search(_REMOTE, text, re.MULTILINE) is not None,
        dos_file=scope.file if scope.has_dos_line_ends(scope.file) else None,
    )
    request = replace(request, notes=(*request.notes, *notes), is_submitted=given is not None, allocation=allocation)
    return command._replace(scope=inside, request=merge(command.request, request), tasks=None)


def _directives(text: str, file: str) -> tuple[dict[str, Option], list[Note], bool]:
    """Return the options above the first command, notes on them, and whether they describe the whole job."""
    options: dict[str, Option] = {}
    lines = enumerate(text.split("\n")[:MAX_LINES], start=1)
    for _, line in lines:
        if line.startswith("#SBATCH"):
            words = _words(line[len("#SBATCH") : MAX_DIRECTIVE_LENGTH])
            if words[:1] in (["hetjob"], ["packjob"]):
                return options, [Note(f"{file}: only the first component of the heterogeneous job was read")], False
            for name, option in scan(words, slurm.SBATCH).options.items():
                options[name] = option._replace(lead=f"#SBATCH {option.lead}")
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    late = next((number for number, line in lines if re.match(_SIZING, line)), None)
    if late is None or "<<" in text:  # a here-document may be a batch script of its own
        return options, [], True
    note = Note(f"{file}: sbatch ignores the #SBATCH on line {late}", "move it above the first command")
    return options, [note], True


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line, comments=True)
    except ValueError:
        return line.partition("#")[0].split()
