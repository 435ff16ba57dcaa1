"""Names, keywords and flags that the installed transformers, TRL or PEFT does not have."""

from collections.abc import Iterator
from dataclasses import replace

from preflight import Arguments, Context, Fix, LibraryUse, Result, arguments_of, nearest, shortened

from ..words import listed

MOST_SHOWN = 4

_RULES = {"name": "installed-names", "keyword": "installed-keywords", "flag": "installed-flags"}


def refused_arguments(ctx: Context) -> Iterator[Result]:
    """Yield a finding for each use of these libraries that their installed source does not allow."""
    imports = ctx.machine.imports
    for use in ctx.job.library_uses if imports else ():
        if imports and use.kind == "name" and use.owners[0] in (imports.missing_names or ()):
            yield _missing_name(ctx, use)
        elif use.words and (arguments := arguments_of(use.owners, ctx.job.installed_arguments)):
            known = arguments._replace(defaults={**dict.fromkeys(use.own_words, ""), **arguments.defaults})
            if refused := [word for word in use.words if not _is_taken(word, use, known)]:
                yield _refused_words(ctx, use, refused, known)


def _is_taken(word: str, use: LibraryUse, known: Arguments) -> bool:
    if use.kind != "flag":
        return known.takes(word)
    # A flag may have dashes for underscores, be shortened, or turn a switch off.
    name = word.replace("-", "_")
    return known.takes(name) or any(one.startswith(name) or f"no_{one}".startswith(name) for one in known.defaults)


def _library(ctx: Context, use: LibraryUse) -> tuple[str, str]:
    """Return the library's name, and that name with its version. TRL's classes hold those of transformers."""
    name = max(owner.replace(" ", ".").partition(".")[0] for owner in use.owners)
    return name, f"{name} {ctx.machine.package_version(name) or 'as installed'}"


def _missing_name(ctx: Context, use: LibraryUse) -> Result:
    library, installed = _library(ctx, use)
    name = use.owners[0].rpartition(".")[2]
    fixes = [Fix(f"do without it, or install the {library} that the script was written for")]
    if name == "AdamW":
        fixes.insert(0, Fix("use torch's own", paste="from torch.optim import AdamW"))
    return _finding(ctx, use, f"{installed} has no {name}", fixes, [f"{use.place} imports it"], name)


def _refused_words(ctx: Context, use: LibraryUse, refused: list[str], known: Arguments) -> Result:
    library, installed = _library(ctx, use)
    lead = "--" if use.kind == "flag" else ""
    taker = f"{use.owners[0].rpartition('.')[2]} of {installed}" if use.kind == "keyword" else installed
    summary = f"{taker} takes no {listed((lead + shortened(word, 40) for word in refused), MOST_SHOWN)}"
    changes = "; ".join(_instead_of(ctx, use, word, known, lead) for word in refused[:MOST_SHOWN])
    fixes = [Fix(changes), Fix(f"install the {library} that the job was written for")]
    return _finding(ctx, use, summary, fixes, [f"in {use.place}"], refused[0])


def _instead_of(ctx: Context, use: LibraryUse, word: str, known: Arguments, lead: str) -> str:
    name = word.replace("-", "_")
    if other := known.other_name(name):
        return f"replace {lead}{word} with {lead}{other}"
    config = use.owners[0].removesuffix("Trainer") + "Config"
    if use.owners[0].endswith("Trainer") and (settings := arguments_of([config], ctx.job.installed_arguments)):
        moved = name if name in settings.defaults else settings.other_name(name)
        if moved:
            return f"give {word} to {config.rpartition('.')[2]} instead, as {moved}"
    if near := nearest(name, known.defaults, cutoff=0.85):
        return f"leave out {lead}{word}, unless you mean {lead}{near}"
    return f"leave out {lead}{word}"


def _finding(ctx: Context, use: LibraryUse, summary: str, fixes: list[Fix], details: list[str], subject: str) -> Result:
    if use.is_sure and (ctx.job.script is None or ctx.job.script.is_launch_certain):
        rests_on = ("machine.python", "shell")
        finding = Result.fail(
            summary, fixes, details=details, subject=subject, rests_on=rests_on, rule=_RULES[use.kind]
        )
    else:
        finding = Result.warn(summary, fixes, details=details, subject=subject)
    return replace(finding, point="start")
