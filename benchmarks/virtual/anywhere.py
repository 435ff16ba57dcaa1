"""Large jobs from a config and a tokenizer alone: python -m benchmarks.virtual.anywhere [PART...]

quick     Llama 3.1 70B on 32 cards, with --no-cycle, in at most 4 × the CPU time of the 7B LoRA job of cost.py
whole     The same through its saves, in at most 2 GiB of RAM
counted   Qwen2.5 0.5B needs within 5% of the RAM of a run that holds its weights, and has the same GPU peak
grpo      One step of 64 × 1,024 new tokens on SmolLM2 135M, in at most 2 × the CPU time of that job

CPU times move by a tenth from run to run, so a ratio is of the medians of runs in turn. Exits 1 if any part misses its
target.
"""

import json
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.virtual.cost import JOB, cost_of
from benchmarks.virtual.runs import PUBLISHED, finetune_command, measure_command, peak_in, write_config
from preflight.records.units import GiB

ROUNDS = 5
SHARDED = ("fsdp2", "zero3")
NODE = ["torchrun", "--nproc_per_node=8"]
FOUR_NODES = [*NODE, "--nnodes=4", "--node_rank=0", "--master_addr=127.0.0.1"]

WORDS = ["<pad>", "<unk>", "a", "b", "</s>"]
TOKENIZER = {
    "model": {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(WORDS)}, "unk_token": "<unk>"},
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "added_tokens": [],
}
TOKENIZER_CONFIG = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "pad_token": "<pad>"}


class Run(NamedTuple):
    seconds: float
    ram: int  # that measuring took
    host: int  # that the job needs on a node
    gpu: int
    has_saved: bool

    def __str__(self):
        needs = f"needs {self.host / GiB:.2f} GiB of RAM a node and {self.gpu / GiB:.2f} allocated a GPU"
        return f"{needs}; took {self.seconds:.0f} CPU seconds and {self.ram / GiB:.2f} GiB"


def measured(scratch, gpu, command, *options):
    seconds, ram, output = cost_of(measure_command(gpu, command, "--fresh", "--timeout=3000", *options), scratch)
    report = json.loads(output)
    host = report["estimates"]["host"]["expected"]
    return Run(seconds, ram, host, peak_in(output), report["measurement"]["outcome"]["saved"])


def trained(scratch, name, launcher, arguments, *options):
    folder = Path(scratch, name)
    write_config(folder, PUBLISHED["models"][name])
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    (folder / "tokenizer_config.json").write_text(json.dumps(TOKENIZER_CONFIG))
    gpu = "H100:8" if launcher[0] == "torchrun" else "H100"
    return measured(scratch, gpu, [*launcher, "trainers.py", str(folder), *arguments], *options)


def against_lora(scratch, jobs):
    """Run each job in turn with the LoRA job, and return their CPU times as multiples of its."""
    lora = finetune_command(scratch, "Mistral-7B-v0.1", JOB)
    jobs = {"7B LoRA": partial(measured, scratch, "A100-80GB", lora), **jobs}
    seconds = {name: [] for name in jobs}
    for _ in range(ROUNDS):
        for name, job in jobs.items():
            run = job("--no-cycle")
            seconds[name].append(run.seconds)
            print(f"{name}, --no-cycle: {run}", flush=True)
    base = statistics.median(seconds.pop("7B LoRA"))
    ratios = {name: statistics.median(times) / base for name, times in seconds.items()}
    for name, ratio in ratios.items():
        print(f"{name}: {ratio:.2f} × the {base:.1f} CPU seconds of the LoRA job")
    return ratios.values()


def quick(scratch):
    jobs = {f"70B {kind}": partial(trained, scratch, "Llama-3.1-70B", FOUR_NODES, [kind]) for kind in SHARDED}
    return [ratio <= 4 for ratio in against_lora(scratch, jobs)]


def whole(scratch):
    for kind in SHARDED:
        run = trained(scratch, "Llama-3.1-70B", FOUR_NODES, [kind])
        print(f"70B {kind}, {'through' if run.has_saved else 'without'} its saves: {run}")
        yield run.has_saved and run.ram <= 2 * GiB


def counted(scratch):
    for kind in ("plain", *SHARDED, "zero3-offload"):
        launcher = ["python"] if kind == "plain" else NODE
        held, run = (
            trained(scratch, "Qwen2.5-0.5B", launcher, [kind, *flags], "--no-cycle", "--steps=2")
            for flags in (["--hold"], [])
        )
        print(f"0.5B {kind}, held: {held}\n0.5B {kind}, counted: {run}, {run.host / held.host - 1:+.1%}")
        yield abs(run.host / held.host - 1) <= 0.05 and run.gpu == held.gpu


def grpo(scratch):
    step = partial(trained, scratch, "SmolLM2-135M", ["python"], ["grpo"], "--steps=1")
    return [ratio <= 2 for ratio in against_lora(scratch, {"GRPO": step})]


def main(names):
    parts = {part.__name__: part for part in (quick, whole, counted, grpo)}
    if set(names) - set(parts):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        results = [result for name in names or parts for result in parts[name](scratch)]
    print(f"{sum(results)} of {len(results)} targets met")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
