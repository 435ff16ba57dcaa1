"""What the report says about the run itself."""

from collections.abc import Iterator

from preflight.measure.hardware import HardwareChoice
from preflight.records.measurement import Measurement
from preflight.records.settings import Note
from preflight.records.units import plural
from preflight.runner import events
from preflight.runner.sandbox import Sandbox
from preflight.runner.spec import RunOptions
from preflight.runner.supervisor import RunResult


def notes_on(run: RunResult, measurement: Measurement, choice: HardwareChoice, options: RunOptions) -> Iterator[Note]:
    """Yield the notes for `job.config`. Steps and deaths are for `job.script` to tell."""
    outcome = measurement.outcome
    if not outcome.death and (stop := _why_it_stopped(run, outcome.steps, options)):
        yield stop
    error = run.stats.second.last(events.ErrorRaised)
    if error and not outcome.death:
        text = f"the last rank died, perhaps only because the other ranks did not run: {error.text.splitlines()[0]}"
        yield Note(text, "see whether that can happen in the real job", is_undecided=True)
    yield from _on_the_gpu(run, measurement, choice)
    if not (outcome.steps or outcome.death):
        yield from (Note(line) for line in (run.discarded, run.held_back) if line)


def _why_it_stopped(run: RunResult, steps: int, options: RunOptions) -> Note | None:
    when = f"after {plural(steps, 'step')}" if steps else "before its first step"
    stopped = f"the script was stopped {when}"
    if run.reason == "stopped":
        return Note(f"{stopped}, as the job cannot fit")
    if run.reason == "memory":
        return Note(f"{stopped}: this machine was nearly out of RAM", "measure where there is more", is_undecided=True)
    if run.reason == "disk":
        return Note(f"{stopped}: its writes nearly filled the disk", Sandbox.FULL_ADVICE, is_undecided=True)
    if run.reason == "time":
        longer = f"allow more time: --timeout {4 * options.seconds:.0f}"
        return Note(f"{stopped}: it had run for {options.seconds:g} s", longer, is_undecided=True)
    if not steps:
        cure = "measure a command that trains with torch.optim"
        return Note("the script ended without an optimizer step", cure, is_undecided=True)
    return None


def _on_the_gpu(run: RunResult, measurement: Measurement, choice: HardwareChoice) -> Iterator[Note]:
    if measurement.gpu.virtual and choice.assumed:
        card = choice.assumed.card.name
        cure = f"name yours, as in --gpu {card}:8; for a job on the CPU, pass --set launch.device=cpu"
        yield Note(f"no card was named, so the job is judged on a virtual {card}", cure, is_undecided=True)
    torch = run.stats.last(events.TorchImported)
    if not torch or measurement.gpu.allocated or measurement.observed_settings.get("launch.device") == "cpu":
        return
    if choice.lacking and torch.has_cuda:
        yield Note("GPU memory was not measured", choice.lacking, is_undecided=True)
    elif choice.hardware.gpu == "virtual" and not torch.has_cuda and not choice.assumed:
        cure = "install a CUDA build of torch, which needs no GPU to be measured"
        yield Note("this torch is built for the CPU, so GPU memory was not measured", cure, is_undecided=True)
    elif run.stats.has(events.TensorsMoved):
        yield Note("the CPU stood in for the GPU, so GPU memory was not measured")
