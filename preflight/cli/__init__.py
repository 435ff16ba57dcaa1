"""The command line: parse arguments, call the library, set the exit code. One module per command."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from preflight.records.errors import InputError

BAD_INPUT, OUR_BUG, INTERRUPTED = 2, 3, 130
COMPLETING = "_ARGCOMPLETE"  # a shell sets it when it asks for completions

COMMANDS = {
    "run": "check, then become the launch command",
    "measure": "rehearse the whole run, on a virtual GPU if need be",
    "plan": "say which GPUs to rent, and how many",
    "explain": "say why a launch died, from its log",
    "snapshot": "write this machine as a machine file",
    "diff": "show what differs between machine files",
    "fleet": "one report for all nodes, under torchrun or srun",
    "list": "show the installed checks",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return its exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if COMPLETING in os.environ:
        from preflight.cli.completion import typed_command

        arguments = typed_command()
    command = arguments.pop(0) if arguments and arguments[0] in COMMANDS else "check"
    try:
        code: int = import_module(f"preflight.cli.{command}").main(arguments)
    except InputError as error:
        say_error(f"preflight: {error}")
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        report_bug(error)
        return OUR_BUG
    return code


def say_error(message: str) -> None:
    """Write one line to stderr."""
    from preflight.render.stream import write

    write(sys.stderr, message + "\n")


def report_bug(error: Exception) -> None:
    """Tell the user that the fault is ours, without a traceback unless they ask."""
    import traceback

    frame = traceback.extract_tb(error.__traceback__)[-1]
    say_error(
        f"preflight: this is a bug in preflight, not in your job: {type(error).__name__}: {error}\n"
        f"  at {os.path.basename(frame.filename)}:{frame.lineno}; PREFLIGHT_DEBUG=1 shows the traceback to report"
    )
    if os.environ.get("PREFLIGHT_DEBUG"):
        traceback.print_exception(error)
