"""From a command's name to the interpreter behind it: launcher scripts, `env`, and version managers' shims."""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress

from preflight.machine.software.files import entries, start_of
from preflight.records.versions import release

ASK_SECONDS = 4.0
MAX_HOPS = 5
_IN_AN_ENVIRONMENT = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")


def find_interpreter(command: str, environ: Mapping[str, str], may_run: bool) -> str | None:
    """Find the interpreter behind a name on PATH, a launcher such as `torchrun`, or an environment's folder.

    A wrapper that cannot be seen through is asked where its interpreter is, but only if `may_run`.
    """
    path = _locate(command, environ)
    for _ in range(MAX_HOPS):
        if not path:
            break
        head = start_of(path, 1024)
        if not head.startswith("#!"):
            if _is_python(os.path.realpath(path)):
                return path
            return _asked(path) if may_run and _is_python(path) else _beside(path)
        if pyenv := re.search(r'PYENV_ROOT="([^"]+)"', head):
            path = _pyenv_choice(pyenv[1], os.path.basename(path), environ)
        elif named := _named_in(head):
            path = _locate(named, environ)
        elif _is_python(path):
            return _asked(path) if may_run else None
        else:
            path = _beside(path) if "python" in head else None  # uv's relocatable scripts name no folder
    return None


def _is_python(path: str) -> bool:
    return os.path.basename(path).lower().startswith(("python", "pypy", "platform-python"))


def _locate(command: str, environ: Mapping[str, str]) -> str | None:
    """Symlinks stay as they are: a virtual environment is known by where its `python` link lies."""
    path = os.path.expanduser(command)
    found = None if "\0" in path else shutil.which(path, path=environ.get("PATH", os.defpath))
    inside = (os.path.join(path, name) for name in _IN_AN_ENVIRONMENT)
    if not (found and _is_python(found)):  # a folder named `env` is not meant to be the program of that name
        found = next(filter(os.path.isfile, inside), found)
    return os.path.abspath(found) if found else None


def _beside(path: str) -> str | None:
    python = os.path.join(os.path.dirname(path), "python.exe" if path.endswith(".exe") else "python")
    return python if python != path and os.path.isfile(python) else None


def _named_in(script: str) -> str | None:
    """The interpreter in a shebang, or on the `exec` line that installers write where a shebang would be too long."""
    first, _, rest = script[2:].partition("\n")
    if long := re.match(r"""'''exec' (?:"([^"$]+)"|'([^']+)'|([^\s"']+)) """, rest):
        return long[1] or long[2] or long[3]
    return next(filter(_is_python, first.split()), None)


def _pyenv_choice(root: str, name: str, environ: Mapping[str, str]) -> str | None:
    """pyenv's own rule, because running a shim takes longer than our whole check."""
    versions = environ.get("PYENV_VERSION", "").replace(":", " ")
    folder, above = "", os.getcwd()
    while not versions and folder != above:
        folder, above = above, os.path.dirname(above)
        versions = start_of(os.path.join(folder, ".python-version"))
    for version in (versions or start_of(os.path.join(root, "version")) or "system").split():
        if version == "system":
            folders = environ.get("PATH", "").split(os.pathsep)
            others = os.pathsep.join(one for one in folders if one.rstrip("/") != os.path.join(root, "shims"))
            return _locate(name, {"PATH": others})
        installed = entries(os.path.join(root, "versions"))
        matching = [one for one in installed if one.startswith(f"{version}.")]  # `3.11` means the latest of those
        chosen = version if version in installed else max(matching, key=release, default=version)
        if os.path.isfile(path := os.path.join(root, "versions", chosen, "bin", name)):
            return path
    return None


def _asked(python: str) -> str | None:
    """Run a wrapper to learn its interpreter: the last resort, where no file tells."""
    import subprocess

    command = [python, "-I", "-S", "-c", "import sys; print(sys.executable)"]
    with suppress(OSError, ValueError, IndexError, subprocess.SubprocessError):
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=ASK_SECONDS, check=True)
        path = os.fsdecode(done.stdout).splitlines()[-1]
        return path if os.path.isfile(path) else None
    return None
