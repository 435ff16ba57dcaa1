"""What it takes to measure a LoRA fine-tune of Mistral 7B: python -m benchmarks.virtual.cost

RAM is the highest sum of the process tree's proportional set sizes, mapped libraries included. CPU time is compared
with that of the script's own imports. Exits 1 above 2 GiB, or above three times the imports.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from benchmarks.virtual.runs import WORKLOADS, environment, finetune_command, measure_command, peak_in
from preflight.records.units import GiB

POLL_SECONDS = 0.5

# transformers imports next to nothing until one of its classes is named.
IMPORTS = "import torch; from transformers import AutoModelForCausalLM, Trainer"

JOB = {
    "launch.nproc": 1,
    "train.strategy": "ddp",
    "train.batch_size": 2,
    "train.seq_len": 2048,
    "train.activation_checkpointing": True,
    "model.method": "lora",
    "model.lora_rank": 16,
    "model.lora_targets": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "model.lora_dropout": 0.1,
    "model.lora_dtype": "float32",
}


def cost_of(command, cache):
    """Return its CPU seconds, RAM and output. Times are sampled, since a killed rank is nobody's waited-for child."""
    seconds, ram = {}, 0
    with tempfile.TemporaryFile() as output:
        root = psutil.Popen(command, cwd=WORKLOADS, env=environment(cache), stdout=output, stdin=subprocess.DEVNULL)
        while root.poll() is None:
            with suppress(psutil.Error):  # a process ended while it was read
                tree = [root, *root.children(recursive=True)]
                seconds |= {process.pid: sum(process.cpu_times()[:2]) for process in tree}
                ram = max(ram, sum(process.memory_full_info().pss for process in tree))
            time.sleep(POLL_SECONDS)
        output.seek(0)
        return sum(seconds.values()), ram, output.read()


def main():
    with tempfile.TemporaryDirectory() as folder:
        command = measure_command("A100-80GB", finetune_command(folder, "Mistral-7B-v0.1", JOB), "--no-cycle")
        imports, _, _ = cost_of([sys.executable, "-c", IMPORTS], folder)
        seconds, ram, output = cost_of(command, folder)
    print(f"GPU peak {peak_in(output) / GiB:.2f} GiB, in {ram / GiB:.2f} GiB of RAM")
    print(f"{seconds:.1f} CPU seconds, {seconds / imports:.2f} × the {imports:.1f} of importing torch and transformers")
    return ram > 2 * GiB or seconds > 3 * imports


if __name__ == "__main__":
    sys.exit(main())
