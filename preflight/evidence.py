"""What a finding must have behind it to fail a job, and when a run outranks it. Pure."""

from dataclasses import replace
from typing import NamedTuple

from preflight.records.context import PYTHON, Context
from preflight.records.report import Verdict
from preflight.records.result import Result
from preflight.records.versions import release, satisfies

FACT = "fact"  # as a finding's rule: it copies no program, but follows from the machine or from what a run showed
SHELL = "shell"  # in `rests_on`: no command that we did not follow runs before the launch
SCRIPT = "script:"  # the same for the script's code, up to one of the points of `ScriptFacts.unseen`

# These checks mostly predict what another program will do, so a failure of theirs that names no rule only warns.
COPYING_CHECKS = (
    *("job.script", "job.settings", "job.slurm", "python.packages"),
    *("dist.fork", "dist.nccl", "dist.rendezvous", "system.hub", "system.platform"),
)


class Rule(NamedTuple):
    """Logic of another program that a check copies. tests/test_rules.py shows each to that program."""

    program: str  # a distribution, where it has a range of versions
    since: str | None = None  # None: every release that takes the setting, so its version need not be known
    frameworks: tuple[str | None, ...] = ()  # whose jobs are known to go through that code; empty means any job
    launchers: tuple[str, ...] = ()  # likewise


# The newest release series to which the rules were shown. A later one may have lifted them.
NEWEST_TRIED = {"torch": "2.14", "transformers": "5.27", "trl": "1.21", "deepspeed": "0.20"}

_TRAINER = ("transformers", "trl")  # these hand the settings on unchanged; those that are built on them repair some
_TORCHRUN = ("torchrun", "torch.distributed.launch")

RULES = {
    "argparse": Rule("argparse"),
    "main-guard": Rule("multiprocessing"),
    "installed-names": Rule("the library"),  # read from the installed source, so they hold for any release
    "installed-keywords": Rule("the library"),
    "installed-flags": Rule("the library"),
    "fp16-weights": Rule("torch", frameworks=(*_TRAINER, None)),
    "fp16-adapters": Rule("torch", frameworks=(*_TRAINER, None)),
    "bf16-weights": Rule("torch", "1.10", (*_TRAINER, None)),
    "weights-only": Rule("torch", "2.6"),
    "persistent-workers": Rule("torch", frameworks=_TRAINER),
    "quant-storage": Rule("torch", frameworks=_TRAINER),
    "torch-rank-flag": Rule("torch", launchers=("torch.distributed.launch",)),
    "torchrun-nodes": Rule("torch", launchers=_TORCHRUN),
    "torchrun-node-rank": Rule("torch", launchers=_TORCHRUN),
    "gloo-interface": Rule("torch"),
    "nccl-needs-gpus": Rule("torch"),
    "nccl-interface": Rule("NCCL"),
    "tf32": Rule("transformers", frameworks=_TRAINER),
    "bf16": Rule("transformers", frameworks=_TRAINER),
    "prefetch": Rule("transformers", frameworks=_TRAINER),
    "zero3-device-map": Rule("transformers", frameworks=(*_TRAINER, None)),
    "enforced-requirements": Rule("transformers"),
    "needs-flash_attn": Rule("transformers", frameworks=(*_TRAINER, None)),
    "needs-bitsandbytes": Rule("transformers", frameworks=_TRAINER),
    "needs-deepspeed": Rule("transformers", frameworks=(*_TRAINER, None)),
    "needs-liger_kernel": Rule("transformers", frameworks=(*_TRAINER, None)),
    "needs-vllm": Rule("trl", frameworks=("trl",)),
    "group-size": Rule("trl", frameworks=("trl",)),
    "generations": Rule("trl", "0.15", ("trl",)),
    "generation-batch": Rule("trl", "0.19", ("trl",)),
    "global-batch": Rule("deepspeed", frameworks=(*_TRAINER, None)),
    "deepspeed-rank-flag": Rule("deepspeed", launchers=("deepspeed",)),
    "deepspeed-nvcc": Rule("deepspeed"),
}


def on_evidence(finding: Result, check_id: str, ctx: Context) -> Result:
    """Lower a failure to a warning unless all that it rests on is known. No check decides this for itself."""
    if finding.status != "fail":
        return finding
    doubts = [_doubt_about(name, ctx) for name in finding.rests_on]
    if not any(doubts):
        doubts = [_doubt_about_rule(finding.rule, check_id, ctx)]
    if not any(doubts):
        return finding
    reason = f"only a warning, as {' and '.join(dict.fromkeys(filter(None, doubts)))}"
    return replace(finding, status="warn", details=(*finding.details, reason))


def _doubt_about(name: str, ctx: Context) -> str | None:
    job = ctx.job
    if name == SHELL:
        return job.unseen and f"`{job.unseen}` runs first, and may change this"
    if name.startswith(SCRIPT):
        place = job.script.unseen.get(name.removeprefix(SCRIPT)) if job.script else None
        return place and f"{place} runs first, and may change this"
    if ctx.is_certain(name):
        return None
    if name == PYTHON:
        return "the job may run in another Python environment"
    return f"{name} is {'a guess' if job.origin(name) == 'guessed' else 'assumed'}"


def _doubt_about_rule(name: str | None, check_id: str, ctx: Context) -> str | None:
    if name == FACT or (name is None and check_id not in COPYING_CHECKS):
        return None
    rule = RULES.get(name or "")
    if rule is None:
        return "this rule was not tried on the program itself"
    framework, launcher = ctx.job.train.framework, ctx.job.launch.launcher
    if rule.frameworks and framework not in rule.frameworks:
        return f"this rule was not tried on {framework or 'a job of this kind'}"
    if rule.launchers and launcher not in rule.launchers:
        return f"this rule was not tried on {launcher}"
    version = ctx.machine.package_version(rule.program)
    if rule.since and not (version and ctx.is_certain(PYTHON)):
        return f"the job's version of {rule.program} is unknown"
    is_older = rule.since and not satisfies(version, f">={rule.since}")
    is_newer = rule.program in NEWEST_TRIED and release(version)[:2] > release(NEWEST_TRIED[rule.program])
    if is_older or is_newer:
        return f"this rule is not known to hold for {rule.program} {version}"
    return None


def may_be_fatal(verdict: Verdict) -> bool:
    """Say whether a check fails, or would if the rule that it copies were sure. No fix should lead to either."""
    if verdict.id == "python.packages":  # one that may be missing can be installed
        return verdict.status == "fail"
    was_lowered = any(finding.rests_on for finding in verdict.problems)
    return verdict.status == "fail" or (was_lowered and verdict.id in COPYING_CHECKS)


def was_run_past(finding: Result, ctx: Context) -> bool:
    """Say whether a measurement of this very job, in this environment, got past the point that a problem is about."""
    run, machine = ctx.measurement, ctx.machine
    if run is None or finding.point is None or finding.status not in ("warn", "fail"):
        return False
    if any(run.changes) or not (run.outcome.finished or run.outcome.steps):
        return False
    # A machine file describes another environment than the one that ran. So does one that has lost a package since.
    if machine.is_snapshot or not machine.python.path:
        return False
    if not run.is_fresh and not all(map(machine.package_version, run.fingerprint.libraries)):
        return False
    return finding.point == "start" or bool(run.outcome.steps and run.gpu.allocated)
