"""`axolotl train CONFIG [--launcher NAME] [--KEY VALUE ...] [-- LAUNCHER OPTIONS]`"""

from collections.abc import Sequence

from preflight.job.commands.launchers import accelerate, python, torchrun
from preflight.job.commands.launchers.builder import Launch
from preflight.job.scope import Scope


def read(words: Sequence[str], scope: Scope) -> Launch:
    split = words.index("--") if "--" in words else len(words)
    own, options = list(words[:split]), list(words[split + 1 :])
    launcher = _take(own, "launcher") or "accelerate"
    for name in ("num_processes", "main_process_port"):
        if (value := _take(own, name)) and launcher == "accelerate":
            options = [f"--{name}={value}", *options]
    program = ("-m", "axolotl.cli.train", *own)
    if launcher == "python":
        return python.read(program, scope)
    if launcher != "torchrun":
        return accelerate.read([*options, *program], scope)
    if any("--rdzv_endpoint" in word for word in options):
        options = ["--rdzv_backend=c10d", *options]
    return torchrun.read([*options, *program], scope)


def _take(words: list[str], name: str) -> str | None:
    """Removes an option, and returns its value."""
    for at, word in enumerate(words):
        flag, equals, value = word.partition("=")
        if flag.replace("-", "_") == f"__{name}":
            del words[at]
            return value if equals or at == len(words) else words.pop(at)
    return None
