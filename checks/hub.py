"""Can the job get its models from the Hugging Face Hub?"""

import re
from collections.abc import Iterator

from preflight import Context, Fix, Result, check

# Repositories whose licence must be accepted. Copies under other owners, such as unsloth's, are open.
_GATED = (
    r"meta-llama/.*",
    r"google/(code|pali|recurrent|shield|med)?gemma(2|-[23]n?)?-\d+(\.\d+)?[bm].*",
    r"black-forest-labs/FLUX\.1-.*",
    r"stabilityai/stable-diffusion-3.*",
)
# These read a folder that the user has filled beforehand, or download from another hub.
_NO_DOWNLOADS = ("litgpt", "megatron", "swift", "torchtitan", "torchtune", "ultralytics")


@check("system.hub")
def models_can_be_fetched(ctx: Context) -> Iterator[Result]:
    """Each model that the job names by its Hub id is cached, or can be downloaded."""
    hub = ctx.machine.hub
    absent = [name for name in dict.fromkeys(downloads(ctx).values()) if hub and name in (hub.absent or ())]
    if hub is None or not (absent or hub.present):
        yield Result.skip("the Hub's cache is unknown" if downloads(ctx) else "the job names no model of the Hub")
        return
    for name in absent:
        if hub.is_offline:
            yield _offline(name, hub.cache)
        elif is_gated(name) and hub.has_token is False:
            yield _without_token(name)
        else:
            yield Result.skip(f"{name} will be downloaded", subject=name)
    if not absent:
        yield Result.ok("no model needs downloading")


def downloads(ctx: Context) -> dict[str, str]:
    """Return the ids that the job may have to download, by their keys."""
    if ctx.job.train.framework in _NO_DOWNLOADS:
        return {}
    hub, ids = ctx.machine.hub, ctx.job.hub_ids
    if hub is None and ctx.sizes.model and ctx.sizes.model.weights:  # they were found beside the job's files
        ids.pop("model.path", None)
    return {key: name for key, name in ids.items() if not hub or name not in (hub.present or ())}


def is_gated(name: str) -> bool:
    """Say whether a repository is known to need a token."""
    return any(re.fullmatch(pattern, name, re.IGNORECASE) for pattern in _GATED)


def _offline(name: str, cache: str | None) -> Result:
    return Result.warn(
        f"{name} is not cached, and the job is offline",
        Fix("download it first", paste=f"HF_HUB_OFFLINE=0 hf download {name}"),
        details=[f"looked in {cache}; a script's own `cache_dir` is not seen"],
        subject=name,
    )


def _without_token(name: str) -> Result:
    return Result.warn(
        f"{name} is gated, and there is no token",
        Fix(f"accept its licence at huggingface.co/{name}, and log in or set HF_TOKEN", paste="hf auth login"),
        details=['its download ends in "401 Client Error", unless the script passes a token itself'],
        subject=name,
    )
