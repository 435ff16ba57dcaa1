"""Running a script so that nothing of what it does leaves the run.

`native/scratch.h` says how writes are diverted, and `native/fence.h` how sockets and signals are fenced in.
"""

import os
import resource
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress

from preflight.inputs.files import reason
from preflight.records.errors import InputError
from preflight.runner.agent.fence import HELD, REGISTRY, SETTINGS, Fence
from preflight.runner.sandbox import changes, downloads, held_back, janitor, sink, snapshot, switches
from preflight.runner.sandbox.areas import SHM, Area, is_inside, make_mirror, plan_areas, real_areas
from preflight.runner.sandbox.limits import SpaceGuard
from preflight.runner.segments import Segments

LIBRARY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "libsandbox.so")
RLIMIT_LOCKS = 10
TRIAL_SECONDS = 300.0  # a wrapper such as `uv run` may build an environment first

# A program that it starts overwrites one file and signals preflight, in a way that is harmless if it gets through.
_TRIAL = """\
import os, sys
shell = ["sh", "-c", 'printf new > "$0" && kill -s CONT "$1"', *sys.argv[1:]]
if os.spawnv(os.P_WAIT, "/bin/sh", shell) or open(sys.argv[1]).read() != "new":
    sys.exit("it cannot read back what it writes")
"""


class Sandbox:
    """Scratch space and a fence for the children of one measurement, which last as long as the `with` block.

    Whatever they leave is removed afterwards, by another process if this one is killed. `env` holds the job's
    variables, which say where its caches are.
    """

    FULL_ADVICE = "free some room, set TMPDIR to a larger disk, or pass --keep-writes"

    def __init__(
        self, keep_writes: bool = False, env: Mapping[str, str] = os.environ, allow_network: bool = False
    ) -> None:
        self._keep_writes = keep_writes
        self._needs_library = not (keep_writes and allow_network)
        self._root = os.path.join(os.path.realpath(tempfile.gettempdir()), janitor.PREFIX + secrets.token_hex(4))
        self._caches = downloads.cache_folders(env)
        self._number = _new_run_number()
        self.folder = os.path.join(self._root, janitor.OWN)  # writes here are real, so children can report through it
        self._areas = real_areas(self.folder)
        self._fence = Fence(self.folder, is_up=not allow_network)
        self.summary: str | None = None  # what was discarded, once the block has ended

    def __enter__(self) -> "Sandbox":
        if self._needs_library and not os.path.exists(LIBRARY):
            raise _refusal("preflight was installed without its C library; install a C compiler, then preflight again")
        janitor.clean_up_abandoned(os.path.dirname(self._root))
        with ExitStack() as stack:
            try:
                self._ledger = stack.enter_context(janitor.on_duty(self._root))
                self._make_folders()
            except OSError as error:
                raise InputError(f"no scratch space: {error.filename}: {reason(error)}; set TMPDIR") from None
            if self._fence.is_up:
                with suppress(OSError):  # without loopback, a request that must not leave fails instead
                    stack.enter_context(sink.serving(self._fence))
            stack.callback(self._conclude)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def _make_folders(self) -> None:
        os.makedirs(os.path.join(self.folder, REGISTRY))
        if not self._keep_writes:
            self._areas = plan_areas(self._root, self.folder, self._caches)
        mirrors = {area.root: area.mirror for area in self._areas if area.mirror}
        for folder in {area.folder for area in self._areas if area.folder} - {self._root}:
            self._ledger.add("path", folder)
            os.mkdir(folder, 0o700)
        for root, mirror in mirrors.items():
            make_mirror(root, mirror)
        if self._needs_library:
            self._library = _preloadable(os.path.join(self.folder, "libsandbox.so"))
            self._lock = _make_lock(self._areas, self.folder)
        for cache in self._caches if mirrors else ():
            self._ledger.add("cache", (changes.mirror_of(cache, self._areas), cache))
        self.segments = Segments(mirrors.get(SHM, SHM), lambda path: self._ledger.add("path", path))
        self._guard = SpaceGuard([self.folder, *(mirror for root, mirror in mirrors.items() if root != SHM)])

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return the complete environment for a child that would otherwise get `env`."""
        chosen = switches.variables(self.folder, self._keep_writes, self._fence.is_up)
        variables = {**env, **chosen, janitor.MARK: self._root}
        if not self._needs_library:
            return variables
        lines = [self._library, self._lock, self.folder, str(self._number), str(int(self._fence.is_up))]
        for area in self._areas:
            lines += [area.root, area.mirror or ""]
        variables[SETTINGS] = "\n".join(lines)
        variables["LD_PRELOAD"] = ":".join(filter(None, [self._library, env.get("LD_PRELOAD")]))
        return variables

    def command(self, words: Sequence[str], env: Mapping[str, str]) -> list[str]:
        """Return the words that start a command. `env` loads our library, which then starts even a static program."""
        if not self._needs_library or not shutil.which(words[0], path=env.get("PATH")):  # the caller sees it fail
            return list(words)
        return ["/usr/bin/env", "--", *words]

    def verify(self, python: Sequence[str], env: Mapping[str, str]) -> None:
        """Raise InputError unless the sandbox holds this interpreter. `env` is as for `variables`."""
        if not self._needs_library:
            return
        sample = os.path.join(self._root, "sample")
        open(sample, "w").close()
        command = [*python, "-S", "-c", _TRIAL, sample, str(os.getpid())]
        try:
            trial = subprocess.run(
                command, env=self.variables(env), stdin=subprocess.DEVNULL, capture_output=True, timeout=TRIAL_SECONDS
            )
        except OSError as error:
            raise InputError(f"{python[0]}: cannot be started: {reason(error)}; see --python") from None
        except subprocess.TimeoutExpired:
            raise _refusal(f"{python[0]} did not finish a trial write") from None
        if os.path.getsize(sample) and not self._keep_writes:
            raise _refusal(f"{python[0]} does not load preflight's library")
        if trial.returncode:
            last_line = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("preflight: ")
            raise _refusal(f"a trial write by {python[0]} failed: {last_line or f'exit code {trial.returncode}'}")
        if self._fence.is_up and f"signal process {os.getpid()}" not in self._fence.records(HELD):
            raise _refusal(f"{python[0]} does not load preflight's library")
        self.forget_what_was_held()

    def adopt(self, pid: int) -> None:
        """Have the session that this child leads ended with the block, even if its processes hide their variables."""
        self._ledger.add_session(pid)

    def is_full(self) -> bool:
        """Say whether the script must be stopped before it fills a disk. Any thread may ask."""
        return self._guard.is_nearly_full()

    def files_read(self) -> set[str]:
        """Return the real files that the children have opened for reading, whatever their language."""
        return set(self._fence.records("reads"))

    def files_written(self, since: float = 0.0) -> dict[str, int]:
        """Return the files in scratch space that have changed since this time, with their apparent sizes."""
        files = {}
        for path, size in changes.find(self._areas, self._root):
            with suppress(OSError):
                if size is not None and os.lstat(changes.mirror_of(path, self._areas)).st_mtime >= since:
                    files[path] = size
        return files

    def take_snapshot(self) -> bool:
        """Keep the files as they are now, and say whether that could be done."""
        if self._keep_writes:
            return False
        caches = [changes.mirror_of(cache, self._areas) for cache in self._caches]
        return snapshot.take(changes.mirror_of("/", self._areas), caches)

    def as_in_snapshot(self) -> AbstractContextManager[None]:
        """Put the files back as they were then, for as long as the block lasts."""
        return snapshot.restored(changes.mirror_of("/", self._areas))

    def interference(self) -> held_back.Interference:
        """Return what has been held back so far, and what else may have got in the script's way."""
        return held_back.Interference(held_back.read(self._fence), self._fence.is_up, not self._keep_writes)

    def forget_what_was_held(self) -> None:
        """Start the record of what is held back afresh, as for a further command."""
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self.folder, HELD))

    def _conclude(self) -> None:
        kept = janitor.finish(self._root)
        found = [change for change in changes.find(self._areas, self._root) if not self._is_cached(change.path)]
        self.summary = changes.summary(found, kept)

    def _is_cached(self, path: str) -> bool:
        """What has just been kept must not count as discarded, or as deleted."""
        return os.path.lexists(path) and any(is_inside(path, cache) for cache in self._caches)


def _new_run_number() -> int:
    """Return the number by which the library knows the run's processes. It must be valid as a limit on file locks."""
    most = resource.getrlimit(RLIMIT_LOCKS)[1]
    return secrets.randbelow(2**62 if most == resource.RLIM_INFINITY else max(most, 1))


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
        f"cannot keep the script in a sandbox: {why}. To run it without one, pass --keep-writes --allow-network"
    )
