"""Exceptions that have no cause of their own, and yet have a known cure."""

import re
from typing import NamedTuple

from preflight.explain.signatures.signature import check_with
from preflight.records.result import Fix

_PACKAGES = check_with("python.packages", "see which packages are missing, or disagree")
_POSIX_ONLY = r"No module named '(?:fcntl|resource|pwd|termios)'|'signal' has no attribute 'SIG|context for 'fork'"


class Diagnosis(NamedTuple):
    """What an exception's message means."""

    pattern: str
    what: str
    fixes: tuple[Fix, ...]  # `{0}` in the first is the pattern's first group


_DIAGNOSES = (
    Diagnosis(
        f"{_POSIX_ONLY}|Windows not yet supported", "this code does not run on Windows", (Fix("run it under WSL"),)
    ),
    Diagnosis(
        r"No module named '([\w.]{1,80})'",
        "a package is missing",
        (Fix("install the package that has {0}, in the environment that the launcher uses"), _PACKAGES),
    ),
    Diagnosis(
        r"cannot import name .{0,200}-packages|is required for a normal functioning|VersionConflict|requires the latest"
        r"|^AttributeError: module '(?:torch|numpy|transformers|PIL|jax|scipy|distutils|huggingface_hub)[\w.]*' has no"
        r"|does not recognize this architecture|did not match any variant of untagged enum|Descriptors cannot",
        "the installed versions do not go together",
        (Fix("install the versions that the project's requirements name"), _PACKAGES),
    ),
    Diagnosis(
        r"^ImportError|PackageNotFoundError|DistributionNotFound",
        "an import failed",
        (Fix("install or upgrade what it names, in the environment that the launcher uses"), _PACKAGES),
    ),
    Diagnosis(
        r"GatedRepoError|gated repo|401 Client Error|RepositoryNotFoundError|is not a valid model identifier",
        "the Hub refused the download",
        (Fix("check the name, accept the model's terms on its page, and give the job a token in HF_TOKEN"),),
    ),
    Diagnosis(
        r"couldn't connect to 'http|LocalEntryNotFoundError|Max retries exceeded|URLError|OfflineModeIsEnabled",
        "a download failed",
        (Fix("download it beforehand, from a machine that has a network, into a cache that the job can read"),),
    ),
    Diagnosis(
        r"Weights only load failed",
        "torch.load refuses pickled objects since torch 2.6",
        (Fix("if you trust the file, allow them", paste="torch.load(path, weights_only=False)"),),
    ),
    Diagnosis(
        r"Check batch related parameters|not compatible with .{0,40}device_map|config values that mismatch"
        r"|must be (?:evenly )?divisible by|loaded (?:with `device_map|in 8-bit precision on)|not used by the HfArg",
        "the framework refuses these settings",
        (Fix("change the settings that it names"), check_with("job", "see all that it would refuse")),
    ),
    Diagnosis(
        r"Expected to have finished reduction in the prior|has parameters that were not used in producing",
        "under DDP, some parameters got no gradient",
        (
            Fix(
                "let DDP look for them; the Trainer takes --ddp_find_unused_parameters true",
                paste="DistributedDataParallel(model, find_unused_parameters=True)",
            ),
            Fix("freeze them, which is faster; this lists them", paste="export TORCH_DISTRIBUTED_DEBUG=DETAIL"),
        ),
    ),
    Diagnosis(
        r"Expected to mark a variable ready only once|has been marked as ready twice",
        "under DDP, a parameter got its gradient twice",
        (Fix("checkpoint with use_reentrant=False, and leave find_unused_parameters off"),),
    ),
    Diagnosis(
        r"Expected more than 1 value per channel when training",
        "BatchNorm got a batch of one sample",
        (
            Fix("drop each epoch's last, short batch", paste="DataLoader(..., drop_last=True)"),
            Fix("if every batch has one sample, use more, or SyncBatchNorm or GroupNorm; to evaluate, call eval()"),
        ),
    ),
    Diagnosis(
        r"in your SLURM bash script|configured in SLURM",
        "the trainer and Slurm disagree on the ranks",
        (Fix("ask for one task per GPU with --ntasks-per-node, and as many --nodes as the trainer's num_nodes"),),
    ),
    Diagnosis(
        r"Can't (?:pickle|get) local object|Can't pickle <function <lambda>",
        "a spawned process cannot be given this object",
        (Fix("define it at the top level of a module, or load data with num_workers=0"),),
    ),
    Diagnosis(
        r"^PermissionError|Read-only file system",
        "the job may not use this path",
        (Fix("choose a folder that its user can write to; for a cache, set HF_HOME or XDG_CACHE_HOME"),),
    ),
    Diagnosis(
        r"^FileNotFoundError", "a file is missing", (Fix("check that path on every node, and the working directory"),)
    ),
)


def diagnose(message: str) -> Diagnosis | None:
    """Say what lies behind an exception, given its name and message. None means that the script may be at fault."""
    for diagnosis in _DIAGNOSES:
        if match := re.search(diagnosis.pattern, message):
            first, *others = diagnosis.fixes
            return diagnosis._replace(fixes=(Fix(first.text.format(*match.groups()), paste=first.paste), *others))
    return None
