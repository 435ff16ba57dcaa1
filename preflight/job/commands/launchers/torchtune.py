"""`tune run [TORCHRUN OPTIONS] RECIPE --config NAME [KEY=VALUE ...]`"""

import os
import shutil
from collections.abc import Sequence
from glob import escape, glob

from preflight.job.commands.launchers import torchrun
from preflight.job.commands.launchers.builder import LauncherReading, Subcommand, launcher_builder
from preflight.job.commands.launchers.options import ON, Option, scan
from preflight.job.scope import Scope


def read(words: Sequence[str], scope: Scope) -> LauncherReading:
    """Read the words after `tune run`."""
    scanned = scan(words, torchrun.GRAMMAR)
    builder = launcher_builder("tune", scope)
    recipe, arguments = scanned.rest[0] if scanned.rest else "", scanned.rest[1:]
    is_builtin = "/" not in recipe and "." not in recipe
    if is_builtin and recipe.endswith(("_distributed", "_single_device")):
        builder.state("train.strategy", "fsdp" if recipe.endswith("_distributed") else "ddp", f"tune run {recipe}")
        builder.spellings["train.strategy"] = lambda value, job: _recipe_for(value, recipe, job.launch.nproc)
    if "rdzv_endpoint" not in scanned.options:
        scanned.options["standalone"] = Option(ON, "tune run")
    launch = torchrun.read_scanned(scanned, builder)
    folder = _installed_recipes(scope)
    if folder:
        arguments = tuple(
            _builtin_config(word, folder) if before == "--config" else word
            for before, word in zip(scanned.rest, arguments, strict=False)
        )
    if not is_builtin:
        return launch._replace(program=("-m", recipe.removesuffix(".py").replace("/", "."), *arguments))
    # The recipes are no importable package, so tune itself runs them. Without torchrun's options it starts no ranks.
    program = ("-m", "torchtune._cli.tune", "run", recipe, *arguments)
    return launch._replace(program=program, subcommand=Subcommand("tune", recipe, arguments))


def _recipe_for(strategy: str, recipe: str, ranks: int) -> str | None:
    if strategy != "fsdp" or ranks == 1:
        return None
    return f"tune run --nproc_per_node {ranks} {recipe.replace('_single_device', '_distributed')}"


def _installed_recipes(scope: Scope) -> str | None:
    tune = shutil.which("tune", path=scope.variable("PATH")) if scope.is_local else None
    if tune is None:
        return None
    prefix = os.path.dirname(os.path.dirname(tune))
    return next(iter(glob(os.path.join(escape(prefix), "lib", "python*", "*-packages", "recipes"))), None)


def _builtin_config(name: str, recipes: str) -> str:
    """`llama3/8B_lora` names a file inside the installed package."""
    path = os.path.join(recipes, "configs", f"{name}.yaml")
    return path if os.path.isfile(path) else name
