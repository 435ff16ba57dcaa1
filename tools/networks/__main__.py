"""Measure named architectures: python -m tools.networks [PATTERN]. Without one, it measures those that the table lacks.

It needs a CUDA build of torch with timm, torchvision, diffusers, peft and ultralytics, and no GPU.
"""

import gc
import itertools
import os
import re
import subprocess
import sys
import tempfile

from preflight.records.cards import parse_choice
from preflight.runner import virtual_gpu
from tools.writing import read_table, write_table

CARD = "A100-80GB"
ON_THE_VIRTUAL_GPU = "--inside"


def launch(arguments: list[str]) -> int:
    """Start this script again, on the virtual GPU."""
    if problem := virtual_gpu.why_unavailable():
        sys.exit(problem)
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, **virtual_gpu.environment(virtual_gpu.gpus_of(parse_choice(CARD)[0], 1), folder)}
        command = [sys.executable, "-m", "tools.networks", ON_THE_VIRTUAL_GPU, *arguments]
        return subprocess.run(command, env=env | {"YOLO_CONFIG_DIR": folder, "TORCH_CPP_LOG_LEVEL": "ERROR"}).returncode


def measure_all(pattern: str | None) -> int:
    """Measure, and write the table after each model. Return how many failed."""
    import torch

    from preflight.runner.agent.substitutes import device
    from tools.networks import diffusion, vision
    from tools.networks.footprints import measure

    device.install()
    table, failures = read_table("networks"), 0
    lists = (vision.timm_subjects, vision.torchvision_subjects, vision.yolo_subjects, diffusion.subjects)
    for subject in itertools.chain.from_iterable(subjects() for subjects in lists):
        is_wanted = re.fullmatch(pattern, subject.names.split()[0]) if pattern else subject.names not in table
        if not is_wanted:
            continue
        try:
            table[subject.names] = measure(subject)
        except Exception as error:  # one library's fault must not end the others' runs
            failures += 1
            print(f"{subject.names}: {error!r:.300}")
        write_table("networks", table)
        gc.collect()
        torch.cuda.empty_cache()
    return failures


if __name__ == "__main__":
    if sys.argv[1:2] == [ON_THE_VIRTUAL_GPU]:
        sys.exit(1 if measure_all("".join(sys.argv[2:]) or None) else 0)
    sys.exit(launch(sys.argv[1:]))
