"""Where the ranks meet."""

from collections.abc import Container, Iterator

from preflight import Context, Fix, Result, check, release

from .interfaces import best_interface, interfaces_text, is_virtual
from .variables import assign, count_key, shown, unset

DEFAULT_PORT = 29500
C10D_PORT = 29400
LAST_PORT = 65535
# Given no port, torchrun on one node takes a free one. 2.10 does not yet, and 2.12 does.
MAY_PICK_A_PORT, PICKS_A_PORT = (2, 11), (2, 12)

_TORCH_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


@check("dist.rendezvous")
def ranks_can_meet(ctx: Context) -> Iterator[Result]:
    """The port is free, and every node can use the address."""
    job = ctx.job
    if not job.is_described:
        yield Result.skip("no job was given")
    elif job.inside_rank:
        yield Result.skip("the launcher has already opened the port")
    elif _has_no_way_to_meet(ctx):
        yield _lone_node(ctx)
    elif job.world_size == 1 and job.launch.master_port is None:
        yield Result.skip("one rank has nobody to meet")
    else:
        yield _port(ctx)
        yield from _address(ctx)
        yield from _gloo_interface(ctx)


def _has_no_way_to_meet(ctx: Context) -> bool:
    """Lightning starts the ranks of one node. Only a scheduler, a launcher or variables tell it of the others."""
    job = ctx.job
    if job.train.framework != "lightning" or job.launch.nnodes == 1 or job.launch.launcher != "none":
        return False
    names = {*job.exported, *(ctx.machine.env or {})}
    is_told = any(name in ("MASTER_ADDR", "NODE_RANK") or name.startswith(("SLURM_", "LSB_")) for name in names)
    return not is_told and not job.scheduler and not job.launch.master_addr


def _lone_node(ctx: Context) -> Result:
    return Result.warn(
        f"Lightning waits for {ctx.job.launch.nnodes} nodes, and nothing tells them where to meet",
        [
            Fix("train on this node alone", set={"launch.nnodes": 1}),
            Fix(
                "or start it on every node, each with its own number",
                paste=f"MASTER_ADDR=ADDRESS_OF_NODE_0 MASTER_PORT={DEFAULT_PORT} NODE_RANK=0 python ...",
            ),
        ],
        details=[f"from {ctx.job.settings['launch.nnodes'].source}"],
        subject="address",
    )


def _unseen(ctx: Context) -> list[str]:
    """A launcher opens its port and takes its address before any of the script has run."""
    return ["shell"] if ctx.job.launch.launcher in _TORCH_LAUNCHERS else ["shell", "script:ranks"]


def _inherited(ctx: Context, name: str) -> str:
    """A launcher sets MASTER_ADDR and MASTER_PORT itself, so ours count only without one."""
    return (ctx.machine.env or {}).get(name, "").strip() if ctx.job.launch.launcher in (None, "none", "srun") else ""


def _node_rank(ctx: Context) -> int | None:
    """A command that names no rank may be shown to us without the part that differs between nodes."""
    return None if ctx.job.origin("launch.node_rank") == "framework" else ctx.job.launch.node_rank


def _port(ctx: Context) -> Result:
    launch, busy = ctx.job.launch, ctx.machine.network.busy_ports
    inherited = _inherited(ctx, "MASTER_PORT") if launch.master_port is None else ""
    if inherited and not _is_port(inherited):
        fix = assign(ctx, "give a number", "MASTER_PORT", str(DEFAULT_PORT))
        return Result.warn(f"{shown(ctx, 'MASTER_PORT')} is not a port", fix, subject="port")
    port = int(inherited or DEFAULT_PORT) if launch.master_port is None else launch.master_port
    is_default = port == DEFAULT_PORT and ctx.job.origin("launch.master_port") != "stated" and not inherited
    torch = release(ctx.machine.torch.version)
    may_pick = is_default and launch.nnodes == 1 and launch.launcher in (None, *_TORCH_LAUNCHERS)
    if port == 0 or (may_pick and torch >= PICKS_A_PORT and launch.launcher):
        return Result.ok("the launcher takes a free port", subject="port")
    if launch.node_rank:
        return Result.ok(f"node 0 opens port {port}, and this is node {launch.node_rank}", subject="port")
    if busy is None:
        return Result.skip("the busy ports are unknown", subject="port")
    if port not in busy:
        return Result.ok(f"port {port} is free", subject="port")
    fixes = _port_fixes(ctx, port, busy, is_inherited=bool(inherited))
    if doubt := _why_it_may_not_matter(ctx, may_pick and (not torch or torch >= MAY_PICK_A_PORT)):
        return Result.warn(f"port {port} is in use", fixes, details=[doubt], subject="port")
    rests_on = ["launch.master_port", *_unseen(ctx)]
    return Result.fail(f"port {port} is in use", fixes, subject="port", rests_on=rests_on, rule="fact")


def _is_port(text: str) -> bool:
    return text.isdecimal() and len(text) < 6 and int(text) <= LAST_PORT


def _port_fixes(ctx: Context, port: int, busy: Container[int], is_inherited: bool) -> list[Fix]:
    free = next(other for other in (*range(port + 1, LAST_PORT), *range(DEFAULT_PORT, port), 0) if other not in busy)
    aim = f"use port {free} on every node" if ctx.job.launch.nnodes > 1 else f"use port {free}"
    other = assign(ctx, aim, "MASTER_PORT", str(free)) if is_inherited else Fix(aim, set={"launch.master_port": free})
    return [other, Fix("end what holds it, if that is a run of yours that hangs", paste=f"ss -ltnp 'sport = :{port}'")]


def _why_it_may_not_matter(ctx: Context, torchrun_may_pick: bool) -> str | None:
    job, launch = ctx.job, ctx.job.launch
    if ctx.machine.is_snapshot:
        return "it was when the snapshot was taken"
    if torchrun_may_pick:
        return "torchrun 2.12 and later takes a free port instead"
    if launch.launcher == "accelerate" and launch.nnodes == 1:
        return "recent versions of accelerate take a free port instead"
    if launch.nnodes > 1 and _node_rank(ctx) is None:
        return "this matters only on the node that opens it"
    if launch.master_port is None:
        return "the job may choose another port"
    if launch.rendezvous == "c10d" or launch.master_port == C10D_PORT:
        return "a c10d rendezvous can share it, if what holds it is another torchrun"
    if job.world_size == 1 and launch.launcher in (None, "none"):
        return "one rank may never open it"
    return None


def _is_loopback(address: str) -> bool:
    address = address.lower().strip("[]")
    return address in ("localhost", "::1", "0.0.0.0", "::") or (address.startswith("127.") and address[-1].isdigit())


def _address(ctx: Context) -> Iterator[Result]:
    job, launch, network = ctx.job, ctx.job.launch, ctx.machine.network
    address = launch.master_addr or _inherited(ctx, "MASTER_ADDR")
    if launch.nnodes == 1 or not _is_loopback(address):
        return
    port = launch.master_port or DEFAULT_PORT
    if _node_rank(ctx) != 0 and port in (network.busy_ports or ()):
        return  # node 0 is already listening here: the nodes share one machine
    best = best_interface(network)
    own = best and not is_virtual(best) and not launch.node_rank and (network.addresses or {}).get(best)
    fix = Fix("give every node the address of node 0, which `hostname -I` prints there")
    if own and not ctx.machine.is_snapshot:
        fix = Fix(f"give every node the address of node 0; this one has {own}", set={"launch.master_addr": own})
    summary = f"{launch.nnodes} nodes cannot meet at {address}"
    details = ["on each node, that address is the node itself"]
    # Node 0 can reach itself that way, and a command that we were not shown may name another address.
    is_whole_command = launch.launcher is not None or job.is_in_our_format
    if _node_rank(ctx) == 0 or not is_whole_command or job.origin("launch.master_addr") != "stated":
        yield Result.warn(summary, fix, details=details, subject="address")
    else:
        rests_on = ["launch.nnodes", *_unseen(ctx)]
        yield Result.fail(summary, fix, details=details, subject="address", rests_on=rests_on, rule="fact")


def _gloo_interface(ctx: Context) -> Iterator[Result]:
    job, network, name = ctx.job, ctx.machine.network, "GLOO_SOCKET_IFNAME"
    setting, best = (ctx.machine.env or {}).get(name, ""), best_interface(network)
    uses_gloo = job.launch.backend == "gloo" and job.world_size > 1
    if len(setting) > 1 and network.interfaces is not None and job.world_size > 1:
        if missing := [entry for entry in setting.split(",") if entry and entry not in network.interfaces]:
            yield _missing_gloo_interface(ctx, missing[0], uses_gloo)
    elif uses_gloo and job.launch.nnodes > 1 and not setting and network.hostname_is_loopback and best:
        yield Result.warn(
            "gloo would give other nodes a loopback address",
            assign(ctx, "name the interface that reaches them", name, best),
            details=["/etc/hosts gives this machine's name a loopback address"],
            subject=name,
        )


def _missing_gloo_interface(ctx: Context, missing: str, uses_gloo: bool) -> Result:
    name, network = "GLOO_SOCKET_IFNAME", ctx.machine.network
    summary, details = f"{name} names {missing[:30]}, which is not up here", [interfaces_text(network)]
    fixes = [unset(ctx, "let gloo choose", name)]
    if best := best_interface(network):
        fixes.insert(0, assign(ctx, "give a whole name that is up", name, best))
    if not uses_gloo:
        details.append("frameworks open gloo groups beside NCCL's")
        return Result.warn(summary, fixes, details=details, subject=name)
    rests_on = ("launch.backend", count_key(ctx), "launch.env", "shell", "script:ranks")
    return Result.fail(summary, fixes, details=details, subject=name, rests_on=rests_on, rule="gloo-interface")
