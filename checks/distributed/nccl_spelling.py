"""Settings that NCCL or torch never reads, or reads as something else."""

import re
from collections.abc import Iterator, Sequence

from preflight import Context, Fix, Result, nearest, release

from .nccl_names import READ_BY_NCCL, RENAMED, meant, opposite
from .variables import assign, rename, shown

RENAMED_IN = (2, 2)

_P2P_LEVELS = ("LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS")
_DEBUG_LEVELS = ("VERSION", "WARN", "INFO", "ABORT", "TRACE")
_YES, _NO = ("true", "yes", "on", "y", "enable", "enabled"), ("false", "no", "off", "n", "disable", "disabled")


def misspelt(ctx: Context, names: Sequence[str]) -> Iterator[Result]:
    """Find the variables, and the lines of NCCL's files, that do not do what they seem to."""
    for name in names:
        yield from _name(ctx, name)
        yield from _value(ctx, name, (ctx.machine.env or {})[name])
    for file, name_as_split, value in ctx.machine.network.nccl_lines or ():
        written = name_as_split or ""
        if (clean := written.replace("\ufeff", "").strip().removeprefix("export ").strip()) != written:
            yield Result.warn(
                f"NCCL ignores the line for {clean} in {file}",
                Fix("write it without `export`, blanks or quotes", paste=f"{clean}={_bare(value or '')}"),
                subject=clean,
            )


def _name(ctx: Context, name: str) -> Iterator[Result]:
    env, torch = ctx.machine.env or {}, release(ctx.machine.torch.version)
    old = name.removeprefix("TORCH_")
    if name in RENAMED and torch >= RENAMED_IN and f"TORCH_{name}" not in env:
        yield Result.warn(f"torch 2.2 renamed {name}", rename(ctx, name, f"TORCH_{name}"), subject=name)
    elif name != old and old in RENAMED and torch and torch < RENAMED_IN and old not in env:
        yield Result.warn(f"torch before 2.2 ignores {name}", rename(ctx, name, old), subject=name)
    elif switch := opposite(name):
        if switch not in env:
            fix = assign(ctx, "use that one", switch, str(int(_bare(env[name]).lower() in ("0", *_NO))))
            yield Result.warn(f"nothing reads {name}; the switch is {switch}", fix, subject=name)
    elif (right := meant(name)) and right not in env:
        yield Result.warn(f"nothing reads {name}; did you mean {right}?", rename(ctx, name, right), subject=name)


def _value(ctx: Context, name: str, value: str) -> Iterator[Result]:
    if misreading := _misreading(name, value):
        what, right = misreading
        fix = assign(ctx, "write it as it is read", name, right)
        yield Result.warn(f"{shown(ctx, name)} {what}", fix, subject=name)


def _misreading(name: str, value: str) -> tuple[str, str] | None:
    """Return what becomes of the value, and the one that was meant."""
    bare = _bare(value)
    word = bare.lower()
    if name.removeprefix("TORCH_") == "NCCL_ASYNC_ERROR_HANDLING" and word in (*_YES, *_NO):
        return "makes torch raise an error", str(int(word in _YES))
    if name not in READ_BY_NCCL or not word or name == "NCCL_SOCKET_IFNAME":
        return None
    if name == "NCCL_DEBUG":
        is_valid = value.upper() in _DEBUG_LEVELS or word in (*_NO, "none", "0", "error")  # silence was meant
        return None if is_valid else ("is no log level", nearest(bare.upper(), _DEBUG_LEVELS) or "INFO")
    if name == "NCCL_P2P_LEVEL":
        is_valid = value in _P2P_LEVELS or value[0].isdigit()
        return None if is_valid else ("is ignored", nearest(bare.upper(), _P2P_LEVELS) or "NVL")
    if word in _YES:
        return "is read as 0", "1"
    if size := re.fullmatch(r"([0-9]{1,9}) ?([kmg])i?b?", word):
        return f"is read as {size[1]}", str(int(size[1]) << 10 * " kmg".index(size[2]))
    if value[0] in "\"'" and word != "0":
        return "keeps its quotes", bare
    if name in ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE") and word.isdecimal() and word.lstrip("0") not in ("", "1"):
        return "is ignored: only 1 counts", "1"
    return None


def _bare(value: str) -> str:
    return value.strip().strip("\"'")
