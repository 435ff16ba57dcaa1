"""Will the script start?"""

from collections.abc import Iterator
from dataclasses import replace

from preflight import ArgumentRefusal, Context, Fix, Result, ScriptFacts, check, nearest, plural, release

from .measured import script_findings

DASHED_RANK_SINCE = (2, 0)  # torch.distributed.launch passed --local_rank before, and --local-rank since
MOST_SHOWN = 4


@check("job.script")
def script_starts(ctx: Context) -> Iterator[Result]:
    """The script accepts its flags, and under `measure` it runs."""
    script = ctx.job.script
    findings = [replace(finding, rule="fact") for finding in script_findings(ctx)]
    if script and not findings:  # a run says more than a reading
        read = [*_rank_flag(ctx, script), *_refused_arguments(script)]
        findings = [replace(finding, point="start") for finding in read]
    if findings:
        yield from findings
    elif script and script.has_only_these_flags:
        yield Result.ok(f"the script accepts the command; it defines {plural(len(script.flags), 'flag')}")
    elif script:
        yield Result.skip("not all of the script's flags could be seen")
    else:
        yield Result.skip("no script was read")


def _refused_arguments(script: ScriptFacts) -> Iterator[Result]:
    refusal = script.refusal
    if refusal is None:
        return
    summary, fixes = _refusal_text(refusal, script)
    details = [f"its parser would stop it, at {refusal.place}"]
    # A command is often given to us in short, without the arguments that do not bear on its size.
    if refusal.kind == "missing" or not refusal.is_sure or not script.is_launch_certain:
        yield Result.warn(summary, fixes, details=details, subject="flags")
    else:
        rests_on = ["shell"]  # a command may have edited the script
        if refusal.expected.startswith("one of"):  # and unseen code may have added to a list of choices
            rests_on.append("script:parser")
        yield Result.fail(summary, fixes, details=details, subject="flags", rests_on=rests_on, rule="argparse")


def _refusal_text(refusal: ArgumentRefusal, script: ScriptFacts) -> tuple[str, list[Fix]]:
    words = [word[:60] for word in refusal.words[:MOST_SHOWN]]
    listed = ", ".join(words)
    if refusal.kind == "flag":
        return f"the script does not define {listed}", [_instead_of(flag, script) for flag in words]
    if refusal.kind == "value":
        return f"the script refuses {' '.join(words)}", [Fix(f"give {words[0]} {refusal.expected}")]
    if refusal.kind == "word" and " " in words:
        return "a space after a backslash reaches the script as an argument", [Fix("end the line with the backslash")]
    if refusal.kind == "word":
        return f"the script has no use for the argument {listed}", [Fix("leave it out, or put its flag before it")]
    return f"the script requires {listed}", [Fix("add what is missing to the command")]


def _instead_of(flag: str, script: ScriptFacts) -> Fix:
    by_letters = {known.replace("_", "-").lstrip("-"): known for known in script.flags}
    near = nearest(flag.replace("_", "-").lstrip("-"), by_letters, cutoff=0.75)
    if near:
        return Fix(f"replace {flag}", paste=by_letters[near])
    return Fix(f"leave out {flag}; an option of the launcher goes before the script")


def _rank_flag(ctx: Context, script: ScriptFacts) -> Iterator[Result]:
    """Some launchers tell each rank its number by a flag, which the script must then define."""
    if script.rank_flag is None:
        return
    launcher, torch = ctx.job.launch.launcher, release(ctx.machine.torch.version)
    is_torchs = script.rank_flag == "--local-rank"
    flag = "--local_rank" if torch and torch < DASHED_RANK_SINCE else script.rank_flag
    if script.accepts(flag):
        return
    depends_on_torch = is_torchs and (script.accepts("--local_rank") or script.accepts("--local-rank"))
    switch = "--use-env" if flag == "--local-rank" else "--use_env"
    fixes = [
        Fix("define both spellings", paste='parser.add_argument("--local-rank", "--local_rank", type=int, default=0)'),
        Fix(f"read LOCAL_RANK in the script, and give the launcher {switch if is_torchs else '--no_local_rank'}"),
    ]
    summary = f"{launcher} passes {flag}, which the script does not define"
    details = ["torch 2.0 changed the spelling from --local_rank to --local-rank"] if depends_on_torch else []
    if not script.is_launch_certain or (depends_on_torch and not torch):
        yield Result.warn(summary, fixes, details=details, subject="rank")
    else:
        rests_on = ["shell", "machine.python"] if depends_on_torch else ["shell"]
        rule = "torch-rank-flag" if is_torchs else "deepspeed-rank-flag"
        yield Result.fail(summary, fixes, details=details, subject="rank", rests_on=rests_on, rule=rule)
