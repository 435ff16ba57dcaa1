"""How long a run is, and how often it saves.

These keys are read quietly: one that only the run knows is no reason to doubt the rest of the job.
"""

from math import ceil
from typing import Any

from preflight.inputs import scalars
from preflight.job.dialects.toolkit.interpolation import UNKNOWN
from preflight.job.dialects.toolkit.reader import ConfigReader

TRAINER_EPOCHS = 3
TRAINER_SAVE_STEPS = 500


def step_count(written: Any) -> int | None:
    """Return a number of steps. Frameworks write 0, -1 or infinity for no limit."""
    if scalars.text(written).strip().lower() in ("-1", "inf", ".inf", "none"):
        return None
    return int(scalars.number(written)) or None


def read_steps(reader: ConfigReader, steps: str, save_every: str = "") -> None:
    """Read the run's length and the steps between saves, each from the first of its names that is given."""
    reader = reader.quietly()
    reader.read("train.steps", *steps.split(), convert=step_count)
    if save_every:
        names = save_every.split()
        reader.read("train.save_every", *names, convert=step_count)
        reader.spell_as("train.save_every", reader.tree.first(*names) or names[0])


def read_kept(reader: ConfigReader, name: str) -> None:
    """Read how many checkpoints are kept."""
    if kept := reader.count(name):
        reader.state("train.keep_checkpoints", kept, name)
    reader.spell_as("train.keep_checkpoints", name)


def read_trainer_schedule(reader: ConfigReader) -> None:
    """Read the schedule of transformers' Trainer, and axolotl's `saves_per_epoch`. `max_steps` outranks the epochs."""
    read_steps(reader, "max_steps")
    read_kept(reader, "save_total_limit")
    reader = reader.quietly()
    reader.state_if_on("train.saves_optimizer", False, "save_only_model")
    if reader.value("train.steps") or reader.tree.get("max_steps") is UNKNOWN:
        reader.settings.pop("train.epochs", None)
    strategy = reader.word("save_strategy")
    if per_epoch := reader.amount("saves_per_epoch"):
        reader.state("train.saves_per_epoch", per_epoch, "saves_per_epoch")
    elif strategy.endswith("epoch"):
        reader.state("train.saves_per_epoch", 1.0, "save_strategy")
    elif strategy.endswith("steps") or not reader.tree.first("save_strategy"):
        _read_save_steps(reader)


def _read_save_steps(reader: ConfigReader) -> None:
    """A number below 1 is a share of the run."""
    share = reader.amount("save_steps") or 1
    if share >= 1:
        reader.read("train.save_every", "save_steps", default=TRAINER_SAVE_STEPS, convert=step_count)
    elif steps := reader.value("train.steps"):
        reader.state("train.save_every", ceil(share * steps), "save_steps")
    elif epochs := reader.value("train.epochs"):
        reader.state("train.saves_per_epoch", 1 / share / epochs, "save_steps")
    reader.spell_as("train.save_every", "save_steps")
