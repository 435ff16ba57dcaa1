"""`docker run`, and the parts of it that a Compose file shares."""

import os
import re
from collections.abc import Iterable, Sequence

from preflight.inputs import scalars
from preflight.job.commands.launchers.builder import OptionBuilder
from preflight.job.commands.launchers.options import Grammar, Option, scan
from preflight.job.scope import Scope, is_unresolved
from preflight.records.settings import Note
from preflight.records.spec import JobSpec
from preflight.records.units import MiB, flag_size

DEFAULT_SHM = 64 * MiB  # Docker's and containerd's

_SWITCHES = "rm interactive tty detach privileged init read_only publish_all quiet no_healthcheck oom_kill_disable"
_SHORT = {"i": "interactive", "t": "tty", "d": "detach", "P": "publish_all", "q": "quiet"}
GRAMMAR = Grammar(
    (*_SWITCHES.split(), "sig_proxy"), _SHORT | {"m": "memory", "e": "env", "v": "volume", "w": "workdir"}
)


def read(words: Sequence[str], scope: Scope) -> tuple[JobSpec, tuple[str, ...], Scope]:
    """Return what the container is given, the command inside it, and that command's scope."""
    scanned = scan(words, GRAMMAR)
    options = scanned.options
    builder = OptionBuilder("docker run", scope)
    for key, name in (("resources.memory", "memory"), ("resources.shm", "shm_size")):
        builder.read(key, options.get(name), size)
        builder.spell(key, f"--{name.replace('_', '-')}=", size_text)
    builder.read("resources.cpus", options.get("cpus"))
    mounts = [option.value for name, option in scanned.in_order if name in ("volume", "mount", "tmpfs")]
    shares_ipc = "ipc" in options and options["ipc"].value not in ("private", "shareable")
    settle_shm(
        builder,
        shares_ipc or any("/dev/shm" in mount for mount in mounts),
        bool(scanned.unresolved) or "shm_size" in options,
    )
    assignments = (option.value.partition("=") for name, option in scanned.in_order if name == "env")
    variables = {name: value if equals else scope.variable(name) for name, equals, value in assignments}
    if "gpus" in options:
        _read_gpus(options["gpus"], builder)
    elif options.keys() & {"runtime", "device"}:
        devices = " ".join(option.value for name, option in scanned.in_order if name == "device")
        ids = ",".join(re.findall(r"nvidia\.com/gpu=(\S+)", devices)) or variables.get("NVIDIA_VISIBLE_DEVICES")
        read_gpu_ids(ids or "all", "the container's devices", builder)
    elif not scanned.unresolved:
        note_no_gpu(builder, "--gpus all")
    inside = container_scope(scope).exporting({name: value for name, value in variables.items() if value is not None})
    inside = with_binds(
        inside, [option.value for name, option in scanned.in_order if name == "volume"], scope.folders[0]
    )
    inside = inside.entering(options["workdir"].value) if "workdir" in options else inside
    entrypoint = (options["entrypoint"].value,) if "entrypoint" in options else ()
    return builder.spec(scheduler="docker"), (*entrypoint, *scanned.rest[1:]), inside


def container_scope(outside: Scope) -> Scope:
    """Return the scope inside a container, which has none of the host's variables."""
    return outside._replace(inherited={}, exported={}, removed=frozenset(), is_local=False, in_container=True)


def with_binds(scope: Scope, volumes: Iterable[str], folder: str) -> Scope:
    """Add mounts, `HOST:CONTAINER[:OPTIONS]`, with paths from `folder`. A bare name is a volume that we cannot see."""
    pairs = [volume.split(":")[:2] for volume in volumes if volume.startswith(("/", ".", "~")) and ":" in volume]
    binds = [(os.path.normpath(inside), os.path.join(folder, os.path.expanduser(ours))) for ours, inside in pairs]
    return scope._replace(binds=tuple(binds))


def settle_shm(builder: OptionBuilder, is_replaced: bool, is_given: bool) -> None:
    """Settle the size of /dev/shm. `is_replaced`: the container sees another than its own, so a size has no effect."""
    if is_replaced:
        builder.settings.pop("resources.shm", None)
        del builder.spellings["resources.shm"]
    elif not is_given:
        builder.assume("resources.shm", DEFAULT_SHM)


def note_no_gpu(builder: OptionBuilder, cure: str) -> None:
    """Note that the container is given no GPU."""
    text = builder.scope.located("the container asks for no GPU")
    builder.notes.append(Note(text, f"add `{cure}`, or pass --set launch.device=cpu", "launch.device"))


def _read_gpus(option: Option, builder: OptionBuilder) -> None:
    """`all`, `2`, `"device=0,1"`, `all,capabilities=utility`"""
    value = option.value.strip("\"'")
    if devices := re.search(r"device=([^=\"']*?)(,\w+=|[\"']|$)", value):
        read_gpu_ids(devices[1], builder.what(option), builder)
        builder.spell("resources.gpus", option.lead)
        return
    count = value.removeprefix("count=").partition(",")[0]
    if count not in ("all", "-1") and "=" not in count:
        builder.read("resources.gpus", option._replace(value=count))


def read_gpu_ids(ids: str, name: str, builder: OptionBuilder) -> None:
    """Read a list of the host's GPUs, such as `2,3`, which the container then numbers from 0."""
    listed = tuple(dict.fromkeys(filter(None, map(str.strip, ids.split(",")))))
    if is_unresolved(ids):
        builder.unknown("resources.gpus", f"{name} is {scalars.shown(ids)}")
    elif listed and not {"all", "none", "void"}.intersection(listed):
        builder.state("resources.gpus", len(listed), name)
        builder.state("resources.gpu_ids", listed, name)


def size(text: str) -> int:
    """Read a size. Docker's `g`, `gb` and `GiB` are all binary."""
    return scalars.size(re.sub(r"(?i)(?<=[kmgtp])b$", "", text.strip()))


def size_text(size: int) -> str:
    """Write a size as Docker takes it."""
    return flag_size(size).lower()
