"""Running a script so that the user's files stay as they were. `native/scratch.h` says how writes are diverted."""

import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress

from preflight.inputs.files import reason
from preflight.records.errors import InputError
from preflight.runner.sandbox import changes, downloads, janitor, switches
from preflight.runner.sandbox.areas import SHM, Area, make_mirror, plan_areas
from preflight.runner.sandbox.limits import SpaceGuard
from preflight.runner.segments import Segments

LIBRARY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "libsandbox.so")
SETTINGS = "PREFLIGHT_SCRATCH"
TRIAL_SECONDS = 300.0  # a wrapper such as `uv run` may build an environment first

# Exits with 0 only if a program that it starts can overwrite the file, and it then reads the new text.
_TRIAL = """\
import os, sys
if os.spawnv(os.P_WAIT, "/bin/sh", ["sh", "-c", 'printf new > "$0"', sys.argv[1]]) or open(sys.argv[1]).read() != "new":
    sys.exit("it cannot read back what it writes")
"""


class Sandbox:
    """Scratch space for the children of one measurement, which lasts as long as the `with` block.

    Whatever they leave is removed afterwards, by another process if this one is killed. `env` holds the job's
    variables, which say where its caches are.
    """

    FULL_ADVICE = "free some room, set TMPDIR to a larger disk, or pass --keep-writes"

    def __init__(self, keep_writes: bool = False, env: Mapping[str, str] = os.environ) -> None:
        self._keep_writes = keep_writes
        self._root = os.path.join(os.path.realpath(tempfile.gettempdir()), janitor.PREFIX + secrets.token_hex(4))
        self._caches = downloads.cache_folders(env)
        self._areas: list[Area] = []
        self.folder = os.path.join(self._root, "own")  # writes here are real, so children can report through it
        self._reads = os.path.join(self.folder, "reads")
        self.summary: str | None = None  # what was discarded, once the block has ended

    def __enter__(self) -> "Sandbox":
        if not self._keep_writes and not os.path.exists(LIBRARY):
            raise _refusal("preflight was installed without its C library; install a C compiler, then preflight again")
        janitor.clean_up_abandoned(os.path.dirname(self._root))
        with ExitStack() as stack:
            try:
                self._ledger = stack.enter_context(janitor.on_duty(self._root))
                self._make_folders()
            except OSError as error:
                raise InputError(f"no scratch space: {error.filename}: {reason(error)}; set TMPDIR") from None
            stack.callback(self._conclude)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def _make_folders(self) -> None:
        os.mkdir(self.folder)
        if not self._keep_writes:
            self._areas = plan_areas(self._root, self.folder, self._caches)
        mirrors = {area.root: area.mirror for area in self._areas if area.mirror}
        for folder in {area.folder for area in self._areas if area.folder} - {self._root}:
            self._ledger.add("path", folder)
            os.mkdir(folder, 0o700)
        for root, mirror in mirrors.items():
            make_mirror(root, mirror)
        if mirrors:
            self._library = _preloadable(os.path.join(self.folder, "libsandbox.so"))
            self._lock = _make_lock(self._areas, self.folder)
        for cache in self._caches if mirrors else ():
            self._ledger.add("cache", (changes.mirror_of(cache, self._areas), cache))
        self.segments = Segments(mirrors.get(SHM, SHM), lambda path: self._ledger.add("path", path))
        self._guard = SpaceGuard([self.folder, *(mirror for root, mirror in mirrors.items() if root != SHM)])

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return the complete environment for a child that would otherwise get `env`."""
        variables = {**env, **switches.variables(self.folder, self._keep_writes), janitor.MARK: self._root}
        if self._keep_writes:
            return variables
        lines = [self._library, self._lock, self._reads]
        for area in self._areas:
            lines += [area.root, area.mirror or ""]
        variables[SETTINGS] = "\n".join(lines)
        variables["LD_PRELOAD"] = ":".join(filter(None, [self._library, env.get("LD_PRELOAD")]))
        return variables

    def command(self, words: Sequence[str], env: Mapping[str, str]) -> list[str]:
        """Return the words that start a command. `env` loads our library, so even a static program cannot write."""
        if self._keep_writes or not shutil.which(words[0], path=env.get("PATH")):  # the caller then sees it fail
            return list(words)
        return ["/usr/bin/env", "--", *words]

    def verify(self, python: Sequence[str], env: Mapping[str, str]) -> None:
        """Raise InputError unless this interpreter's writes are diverted. `env` is as for `variables`."""
        if self._keep_writes:
            return
        sample = os.path.join(self._root, "sample")
        open(sample, "w").close()
        command = [*python, "-S", "-c", _TRIAL, sample]
        try:
            trial = subprocess.run(
                command, env=self.variables(env), stdin=subprocess.DEVNULL, capture_output=True, timeout=TRIAL_SECONDS
            )
        except OSError as error:
            raise InputError(f"{python[0]}: cannot be started: {reason(error)}; see --python") from None
        except subprocess.TimeoutExpired:
            raise _refusal(f"{python[0]} did not finish a trial write") from None
        if os.path.getsize(sample):
            raise _refusal(f"{python[0]} does not load preflight's library")
        if trial.returncode:
            last_line = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("preflight: ")
            raise _refusal(f"a trial write by {python[0]} failed: {last_line or f'exit code {trial.returncode}'}")

    def adopt(self, pid: int) -> None:
        """Have the session that this child leads ended with the block, even if its processes hide their variables."""
        self._ledger.add_session(pid)

    def is_full(self) -> bool:
        """Say whether the script must be stopped before it fills a disk. Any thread may ask."""
        return self._guard.is_nearly_full()

    def note_open_files(self, pids: Iterable[int]) -> None:
        """Call this before killing: a download that these processes are still writing must not be kept."""
        for path in janitor.files_being_written(pids):
            self._ledger.add("unfinished", path)

    def files_read(self) -> set[str]:
        """Return the real files that the children have opened for reading, whatever their language."""
        with suppress(FileNotFoundError), open(self._reads, "rb") as log:
            return set(os.fsdecode(log.read()).split("\0")[:-1])
        return set()

    def _conclude(self) -> None:
        kept = janitor.finish(self._root)
        self.summary = changes.summary(changes.find(self._areas, self._root), kept)


def _preloadable(link: str) -> str:
    """Return a path to the library that LD_PRELOAD can hold, which parts its entries at spaces and colons."""
    os.symlink(LIBRARY, link)
    for path in (LIBRARY, link):
        if " " not in path and ":" not in path:
            return path
    raise _refusal("its library's path and TMPDIR both hold a space or a colon; set TMPDIR to a plainer path")


def _make_lock(areas: Iterable[Area], own_folder: str) -> str:
    """Create the library's lock file. Its sockets lie beside it, so a short path is best."""
    folder = next((area.root for area in areas if not area.folder and area.root.startswith(f"{SHM}/.")), own_folder)
    os.makedirs(folder, exist_ok=True)
    lock = os.path.join(folder, "lock")
    open(lock, "x").close()
    return lock


def _refusal(why: str) -> InputError:
    return InputError(
        f"cannot keep the script from changing your files: {why}. To let it write to them, pass --keep-writes"
    )
