"""Whether a run of `preflight measure` showed that the job can learn."""

from collections.abc import Iterator
from dataclasses import replace

from preflight import Context, Fix, Measurement, Result, check, plural

_CAUSES = {
    "checkpoint": (
        "reentrant checkpointing skips the backward pass of a block when none of its inputs needs a gradient",
        Fix("checkpoint with use_reentrant=False; with transformers, call model.enable_input_require_grads()"),
    ),
    "replaced": (
        "the gradients go to other weights, which are in no optimizer",
        Fix("make the optimizer after the model, or its head, has been replaced, copied or wrapped"),
    ),
    "detached": (
        "they are used in the forward pass, but the loss does not lead back to them",
        Fix("look for a detach(), .data, argmax or torch.tensor() before the loss; or freeze them, if that is meant"),
    ),
    "no backward": ("no backward pass ran", Fix("call loss.backward() before optimizer.step()")),
    "unused": (
        "they are frozen, or the loss is computed without them",
        Fix("give the optimizer the weights that are to be trained, and set their requires_grad"),
    ),
}
_INDICES = {
    "label": (
        "label {value} is out of range for {size} classes",
        "number the labels from 0 to {last}, give the model more classes, or make {value} the loss's ignore_index",
    ),
    "id": (
        "id {value} is out of range for an embedding of {size} rows",
        "enlarge the embedding, as resize_token_embeddings does; if it holds positions, shorten the sequences",
    ),
    "index": ("index {value} is out of range for a size of {size}", "keep the indices between 0 and {last}"),
    "probability": (
        "target {value} of a binary cross entropy is not between 0 and 1",
        "scale the targets to that range",
    ),
}


@check("job.training")
def can_learn(ctx: Context) -> Iterator[Result]:
    """What is optimized gets gradients, and labels and indices are in range."""
    run = ctx.measurement
    if not run or run.changes.to_the_job or not (run.gradients or run.bad_index):
        yield Result.skip("no step of this job has been measured")
        return
    for finding in (*_on_indices(run), *_on_gradients(run)):
        # Data that a kept measurement did not see change may have been put right since.
        yield replace(finding, status="warn") if finding.status == "fail" and not run.is_fresh else finding


def _on_indices(run: Measurement) -> Iterator[Result]:
    bad = run.bad_index
    if not bad or bad.kind not in _INDICES:
        return
    numbers = {"value": f"{bad.value:.12g}", "size": f"{bad.size:,}", "last": bad.size - 1}
    summary, fix = (text.format(**numbers) for text in _INDICES[bad.kind])
    place = f"at {bad.line}, in {bad.operator}" if bad.line else f"in {bad.operator}"
    details = [f"{place}; a real GPU stops there with a device-side assertion"]
    if bad.is_certain:
        yield Result.fail(summary, fix, details=details)
    else:
        yield Result.warn(summary, fix, details=[*details, "it may come of a value that the virtual GPU made up"])


def _on_gradients(run: Measurement) -> Iterator[Result]:
    seen = run.gradients
    if not seen or seen.cause not in (None, *_CAUSES):
        return
    names = ", ".join(seen.names) + (", ..." if seen.without > len(seen.names) else "")
    named = [f"no gradient: {names}"] if seen.names else []
    if not seen.cause or (seen.cause == "unused" and not seen.is_wasted):
        unused = f", apart from {plural(seen.without, 'unused tensor')}" if seen.without else ""
        yield Result.ok(f"what is optimized gets gradients{unused}", details=named)
        return
    why, fix = _CAUSES[seen.cause]
    details = [*named, f"{why} ({seen.line})" if seen.line else why]
    if not seen.is_wasted:
        yield Result.warn(
            f"{seen.without} of {seen.optimized} optimized tensors never get a gradient", [fix], details=details
        )
        return
    # A script may go through its optimizer for a while before it starts to learn.
    may_start_later = seen.cause == "no backward" and (not run.rehearsal or bool(run.rehearsal.missed))
    is_certain = run.outcome.steps > 1 and not may_start_later
    finding = Result.fail("nothing that is optimized gets a gradient", [fix], details=details)
    yield finding if is_certain else replace(finding, status="warn")
