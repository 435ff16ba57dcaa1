"""What the report says about the run itself."""

from collections.abc import Iterator

from preflight.measure.hardware import Hardware
from preflight.measure.options import RunOptions
from preflight.measure.scratch import Scratch
from preflight.measure.supervisor import Attempt
from preflight.records.measurement import Measurement
from preflight.records.spec import Note
from preflight.records.units import plural


def notes_on(attempt: Attempt, measurement: Measurement, hardware: Hardware, options: RunOptions) -> Iterator[Note]:
    """Yield the notes for `job.config`. Steps and deaths are for `job.script` to tell."""
    if not measurement.death and (stop := _why_it_stopped(attempt, measurement, options)):
        yield stop
    error = attempt.tally.second.heard.get("error")
    if error and not measurement.death:
        text = f"rank 1 died, perhaps only because the other ranks did not run: {error.splitlines()[0]}"
        yield Note(text, "see whether that can happen in the real job", is_undecided=True)
    yield from _on_the_gpu(attempt, measurement, hardware)
    if attempt.discarded and not (measurement.steps or measurement.death):
        yield Note(attempt.discarded)


def _why_it_stopped(attempt: Attempt, measurement: Measurement, options: RunOptions) -> Note | None:
    when = f"after {plural(measurement.steps, 'step')}" if measurement.steps else "before its first step"
    stopped = f"the script was stopped {when}"
    if attempt.reason == "fails":
        return Note(f"{stopped}, as the job cannot fit")
    if attempt.reason == "memory":
        return Note(f"{stopped}: this machine was nearly out of RAM", "measure where there is more", is_undecided=True)
    if attempt.reason == "disk":
        return Note(f"{stopped}: its writes nearly filled the disk", Scratch.FULL_ADVICE, is_undecided=True)
    if attempt.reason == "time":
        longer = f"allow more time: --timeout {4 * options.seconds:.0f}"
        return Note(f"{stopped}: it had run for {options.seconds:g} s", longer, is_undecided=True)
    if not measurement.steps:
        cure = "measure a command that trains with torch.optim"
        return Note("the script ended without an optimizer step", cure, is_undecided=True)
    return None


def _on_the_gpu(attempt: Attempt, measurement: Measurement, hardware: Hardware) -> Iterator[Note]:
    heard = attempt.tally.heard
    if measurement.virtual and hardware.assumed:
        card = hardware.assumed.card.name
        cure = f"name yours, as in --gpu {card}:8; for a job on the CPU, pass --set launch.device=cpu"
        yield Note(f"no card was named, so the job is judged on a virtual {card}", cure, is_undecided=True)
    if measurement.gpu_allocated or measurement.seen.get("launch.device") == "cpu" or "import_bytes" not in heard:
        return
    if hardware.lacking and heard["torch_has_cuda"]:
        yield Note("GPU memory was not measured", hardware.lacking, is_undecided=True)
    elif hardware.gpu == "virtual" and not heard["torch_has_cuda"] and not hardware.assumed:
        cure = "install a CUDA build of torch, which needs no GPU to be measured"
        yield Note("this torch is built for the CPU, so GPU memory was not measured", cure, is_undecided=True)
    elif "moved_bytes" in heard:
        yield Note("the CPU stood in for the GPU, so GPU memory was not measured")
