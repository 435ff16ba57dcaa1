"""What parsing the training script showed."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

POSIX_ONLY = ("fcntl", "grp", "pty", "pwd", "resource", "termios", "tty")


class Import(NamedTuple):
    """Where a top-level package is first imported."""

    name: str
    place: str
    path_is_known: bool = True  # nothing that runs before it changes where Python imports from

    @property
    def is_posix_only(self) -> bool:
        """Whether it is a module of the standard library that Windows lacks."""
        return self.name in POSIX_ONLY


class ArgumentRefusal(NamedTuple):
    """What a script's parser would stop it for."""

    kind: Literal["flag", "value", "word", "missing"]
    words: tuple[str, ...]  # unknown flags; a flag and its value; words left over; required arguments
    place: str
    expected: str = ""  # instead of the value
    is_sure: bool = True  # every Python's argparse would do so


class ScriptFacts(NamedTuple):
    """Facts of the script that no job key holds. A place is written `train.py:12`."""

    imports: tuple[str, ...] = ()  # top-level packages that it always imports
    cuda_before_fork: str | None = None  # `train.py:12: torch.cuda.is_available()`, when ranks are forked after it
    unguarded_start: str | None = None  # where importing it starts processes, for want of a `__main__` guard
    plain_load: str | None = None  # a `torch.load` that leaves `weights_only` at torch's default
    flags: tuple[str, ...] = ()  # that it defines, with their dashes
    has_only_these_flags: bool = False  # its whole parser was seen, and refuses any other
    takes_prefixes: bool = True  # a flag may be shortened, as argparse allows
    import_sites: tuple[Import, ...] = ()  # of `imports`
    refusal: ArgumentRefusal | None = None
    rank_flag: str | None = None  # that the launcher passes to it, such as `--local-rank`
    shared_gpu: str | None = None  # `train.py:12: set_device()`, by which every rank takes the same GPU
    joins_by_variables: bool = False  # it leaves its rank to the variable RANK
    runs_as_module: bool = False  # with `-m`, so the working directory is on its path, and not its own folder
    is_launch_certain: bool = True  # false where the job may run another copy, other words, or not this at all
    # The first code that we did not follow before each of these points: `parser`, `load`, `workers` and `ranks`.
    unseen: Mapping[str, str] = {}
    argument_classes: tuple[str, ...] = ()  # of transformers and TRL, that hold its trainer's settings

    def accepts(self, flag: str) -> bool:
        """Say whether the script may take a flag such as `--batch-size`. False only where it surely refuses it."""
        if not self.has_only_these_flags or flag in self.flags:
            return True
        if not flag.startswith("--") and flag[:2] in self.flags:  # `-b8`
            return True
        is_shortened = self.takes_prefixes or not flag.startswith("--")
        return is_shortened and any(known.startswith(flag) for known in self.flags)
