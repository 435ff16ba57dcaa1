"""Fixes that change a variable, in the place where it was set."""

import shlex

from preflight import Context, Fix


def count_key(ctx: Context) -> str:
    """Return the key that shows a job to have several ranks: one that is certain, if there is one."""
    has_nodes = ctx.job.launch.nnodes > 1 and (ctx.is_certain("launch.nnodes") or ctx.job.launch.nproc == 1)
    return "launch.nnodes" if has_nodes else "launch.nproc"


def shown(ctx: Context, name: str) -> str:
    """Return `NAME=value`, with quotes where a blank or a stray character would go unseen."""
    value = (ctx.machine.env or {}).get(name, "")[:60]
    return f"{name}={value if value.isprintable() and ' ' not in value else repr(value)}"


def _file_of(ctx: Context, name: str) -> str | None:
    value = (ctx.machine.env or {}).get(name)
    lines = () if name in ctx.job.launch.env else ctx.machine.network.nccl_lines or ()
    return next((line.file for line in lines if (line.name, line.value) == (name, value)), None)


def assign(ctx: Context, aim: str, name: str, value: str) -> Fix:
    """Return a fix that gives a variable this value."""
    if file := _file_of(ctx, name):
        return Fix(f"{aim}, in {file}", paste=f"{name}={value}")
    change = {"launch.env": {**ctx.job.launch.env, name: value}} if ctx.job.is_described else None
    return Fix(aim, set=change, paste=f"export {name}={shlex.quote(value)}")


def unset(ctx: Context, aim: str, name: str) -> Fix:
    """Return a fix that removes a variable."""
    if file := _file_of(ctx, name):
        return Fix(f"{aim}: remove {name} from {file}")
    if name in ctx.job.launch.env:
        return Fix(f"{aim}: remove {name} from the launch")
    return Fix(aim, paste=f"unset {shlex.quote(name)}")


def rename(ctx: Context, name: str, right: str) -> Fix:
    """Return a fix that gives a variable its right name."""
    value = (ctx.machine.env or {})[name]
    if file := _file_of(ctx, name):
        return Fix(f"rename it in {file}", paste=f"{right}={value}")
    return Fix("rename it where it is set", paste=f"unset {shlex.quote(name)}\nexport {right}={shlex.quote(value)}")
