"""What the job was doing, from its own output and from the frames of a traceback."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from preflight.explain.signatures.hangs import LAST_WORDS
from preflight.explain.signatures.signature import Signature
from preflight.records.explanation import Line
from preflight.records.units import shortened

MOST_LINES_BACK = 2000
MOST_CHARACTERS = 400  # of each
LAST_OUTPUT_CHARACTERS = 136
STEPS_THAT_PROVE_LIFE = 3  # a dying job still closes a progress bar or two

TRAINING = "training"
LOADING_WEIGHTS = "loading weights"
LOADING_DATA = "loading data"
SAVING = "saving a checkpoint"
EVALUATING = "evaluating"
BUILDING = "loading a compiled extension"
MEETING = "connecting the ranks"
PLACING = "putting the model on the GPU"
STEPPING = "in the optimizer's step"
FORWARD = "in the forward pass"

_SAID = {
    SAVING: r"\bsaving\b.{0,40}(?:model|checkpoint|ckpt|state|weights)|writing model shards",
    LOADING_WEIGHTS: r"\b(?:load|restor|resum)(?:e|ing)?(?:\b|_).{0,40}"
    r"(?:weights|checkpoint|ckpt|model|state.dict|pretrained)",
    LOADING_DATA: r"\b(?:(?:pre-?)?load|cach|read|prepar|preprocess|tokeniz|build|scann)(?:e|ing)?\b.{0,40}"
    r"(?:data|images|labels|samples|annotations|corpus|frames|shard)|generating \w+ split|^map\b.{0,20}:|^dataset\w*:"
    r"|^tokenizing\b|\d examples/s",
    BUILDING: r"(?:building|loading) extension module",
    MEETING: r"init_process_group|initializing (?:ddp|distributed|torchbackend|process group)|rendezvous'ing",
    EVALUATING: r"\b(?:evaluating|validating|running (?:evaluation|validation)|validation dataloader|sanity checking)",
    TRAINING: r"running training|start(?:ing)? (?:to )?train|training start",
}
_ACTIVITY = [(doing, re.compile(pattern, re.IGNORECASE)) for doing, pattern in _SAID.items()]
_STEP = re.compile(r"(?:\b|_)(?:step|iter(?:ation)?|epoch|loss)\b['\"]?[ :=\[#]{1,4}(\d[\d.]*(?:\]\[ *\d+)?)", re.I)
_BAR = re.compile(r"\| *(\d+)/\d+ \[")
# A progress bar ends no line, so another rank writes on after it.
AFTER_A_BAR = re.compile(r"(?:(?<=/s\])|(?<=/it\]))(?=\[rank\d+\]:)")
_PROGRESS = re.compile(r"(?<![\d/.])(\d{1,9}) ?/ ?(\d{1,9})(?![\d/.])")
_SUCCESS = re.compile(
    r"training (?:is |has )?(?:complete|finished|done)|finished training|train_runtime|Trainer\.fit` stopped"
    r"|successfully (?:finished|completed)|(?:exits|finished|completed) successfully|^(?:all )?(?:done|finished)\W*$",
    re.IGNORECASE,
)
_NOT_THE_JOBS = re.compile(
    r"torch[./]distributed[./]|Warning: |warnings\.warn|^wandb: |NCCL (?:INFO|WARN)|Killing subprocess|frame #\d"
    r'|\[[EW]\d* |File "|^(?:\[\w+\]:)?\W*$|OMP_NUM_THREADS|^(?:srun|slurmstepd): '
)
_IN_FRAME = {
    SAVING: r"serialization\.py.* in _?save|in _?save_(?:checkpoint|pretrained|model|file)",
    LOADING_WEIGHTS: r"serialization\.py.* in _?load"
    r"|in (?:load_state_dict|from_pretrained|_?load_(?:checkpoint|weights|model))",
    LOADING_DATA: r"torch[/\\]utils[/\\]data|in __getitem__|main_process_first|zero_first"
    r"|in _?(?:load|prepare|preprocess|tokenize)\w*_data(?:sets?)?\b",
    EVALUATING: r"in _?(?:eval(?:uate|uation)?(?:_loop|_step|_model)?|validat(?:e|ion)(?:_step)?|prediction_step)$",
    PLACING: r"modules[/\\]module\.py.* in _apply|in _configure_distributed_model"
    r"|(?:parallel[/\\]distributed|fully_sharded_data_parallel)\.py.* in __init__",
    MEETING: r"in init_process_group|rendezvous",
    BUILDING: r"cpp_extension\.py",
    "importing": r"in _find_and_load|in import_module",
    STEPPING: r"[/\\]optim[/\\]|in (?:_take_model_step|_configure_zero_optimizer)",
    "in the backward pass": r"in backward\b",
    FORWARD: r"in (?:forward|training_step|compute_loss)\b",
}
_FRAMES = [(doing, re.compile(pattern)) for doing, pattern in _IN_FRAME.items()]


_LAST_WORDS = [(signature, re.compile("|".join(signature.patterns))) for signature in LAST_WORDS]
# What other ranks print as they start, while the first already waits.
_STARTING = re.compile(
    r"[GTIH]PU available|[Ss]eed set to|handled by Slurm|CUDA_VISIBLE_DEVICES|distributed_backend="
    r"|Setting ds_accelerator|cdb=None|16.?bit|Tensor Cores|\^C"
)


class Hang(NamedTuple):
    """A last line after which jobs are known to wait for ever."""

    signature: Signature
    line: Line


class Activity(NamedTuple):
    """The job's own output between two clues."""

    doing: str | None = None
    last_output: Line | None = None
    steps: int = 0  # different ones, up to the number that proves life
    succeeded: bool = False
    hang: Hang | None = None


def read_activity(latest_first: Iterable[Line]) -> Activity:
    """Read back through the job's output until it shows what the job was doing, and that it was alive."""
    doing, last_output, succeeded, hang = None, None, False, None
    may_hang = True
    steps: set[tuple[str, ...]] = set()
    for number, written in islice(latest_first, MOST_LINES_BACK):
        whole = AFTER_A_BAR.split(written, maxsplit=1)[0]
        text = whole[-MOST_CHARACTERS:].strip()
        if may_hang and (hang := _hang_at(Line(number, text))):
            may_hang = False
        if _NOT_THE_JOBS.search(text):
            continue
        may_hang = may_hang and _STARTING.search(text) is not None
        last_output = last_output or Line(number, shortened(whole.strip(), LAST_OUTPUT_CHARACTERS))
        succeeded = succeeded or _SUCCESS.search(text) is not None
        counters = _STEP.findall(text)
        if step := (*counters, *_BAR.findall(text)):
            steps.add(step)
        doing = doing or _doing_by_words(text, has_counters=bool(counters))
        if len(steps) == STEPS_THAT_PROVE_LIFE:
            break
    if succeeded or (
        hang and len(steps) == STEPS_THAT_PROVE_LIFE and hang.signature.id != "stale-lock"
    ):  # ranks that train have met
        hang = None
    return Activity(doing, last_output, len(steps), succeeded, hang)


def _hang_at(line: Line) -> Hang | None:
    for signature, pattern in _LAST_WORDS:
        if pattern.search(line.text):
            return Hang(signature, Line(line.number, shortened(line.text, LAST_OUTPUT_CHARACTERS)))
    return None


def _doing_by_words(text: str, has_counters: bool) -> str | None:
    said = next((doing for doing, pattern in _ACTIVITY if pattern.search(text)), None)
    return said or (TRAINING if has_counters else None)


def is_partway(text: str) -> bool:
    """Say whether a line counts towards an end that it has not reached: `366/903`."""
    return any(int(done) < int(total) for done, total in _PROGRESS.findall(text))


def doing_in(frame: str, outer: str | None) -> str | None:
    """Say what a program is doing in this frame of a traceback, given what the frames around it showed."""
    doing = next((doing for doing, pattern in _FRAMES if pattern.search(frame)), outer)
    is_part_of_outer = (outer, doing) in ((EVALUATING, FORWARD), (LOADING_WEIGHTS, STEPPING))
    return outer if is_part_of_outer else doing
