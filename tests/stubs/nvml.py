"""A compiled stand-in for NVIDIA's driver, under the real `pynvml`. One build serves every machine.

folder = build(tmp_path)
run_preflight(env=environment(folder, gpus=8, model="H100", faults={"3.handle": LOST}))
"""

import os
import shutil
import subprocess
from pathlib import Path

MiB = 2**20

# Faults, for any key of nvml.c.
UNSUPPORTED, NO_PERMISSION, NOT_LOADED, NO_LIBRARY, NO_FUNCTION = "!3", "!4", "!9", "!12", "!13"
LOST, BLOCKED, MISMATCH, NO_GPU, UNKNOWN, HANG, CRASH = "!15", "!17", "!18", "!28", "!999", "!hang", "!crash"

_DATA_CENTRE = {"ecc": 0, "remap": "0 0", "p2p": 0}
MODELS = {  # name, capability, MiB, and what else it answers
    "A100": ("NVIDIA A100-SXM4-80GB", "8 0", 81920, _DATA_CENTRE | {"nvlinks": "12 12"}),
    "H100": ("NVIDIA H100 80GB HBM3", "9 0", 81559, _DATA_CENTRE | {"nvlinks": "18 18", "fabric": "3 0"}),
    "V100": ("Tesla V100-SXM2-32GB", "7 0", 32768, {"ecc": 0, "retired_pending": 0, "nvlinks": "6 6", "p2p": 0}),
    "T4": ("Tesla T4", "7 5", 15360, {"ecc": 0, "retired_pending": 0}),
    "RTX 4090": ("NVIDIA GeForce RTX 4090", "8 9", 24564, {"p2p": 1}),
    "RTX 5090": ("NVIDIA GeForce RTX 5090", "12 0", 32607, {"p2p": 1}),
    "GB10": ("NVIDIA GB10", "12 1", None, {"pcie_width": 1}),
}


def build(folder):
    """Compile the library into `folder` and return that. Skips the test when there is no C compiler."""
    compiler = shutil.which("cc") or shutil.which("gcc")
    if not compiler:
        import pytest

        pytest.skip("no C compiler")
    library = Path(folder) / "libnvidia-ml.so.1"
    library.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True)
    return library.parent


def uuid(number):
    return f"GPU-{number:02x}a1b2c3-0000-4000-8000-00000000c0de"


def environment(folder, gpus=1, model="A100", driver="580.95.05", cuda="13.0", faults=None):
    """The variables that make a new process see this machine.

    `gpus` is a count, or a list of model names. `faults` holds keys of nvml.c, each with an answer or a fault:
    `{"init": MISMATCH}`, `{"ecc": 2}` for every GPU, `{"3.remap": "0 1"}` for one, `{"0.mig1.memory": ...}`.
    """
    models = [model] * gpus if isinstance(gpus, int) else gpus
    major, minor = map(int, cuda.split("."))
    version = 1000 * major + 10 * minor
    answers = {"init": 0, "driver": driver, "cuda": version, "libcuda": version, "count": len(models)}
    faults = faults or {}
    for number, one in enumerate(models):
        answers |= {f"{number}.{key}": value for key, value in _answers(number, one).items() if key not in faults}
    variables = {f"NVML_STUB_{key.replace('.', '_')}": str(value) for key, value in (answers | faults).items()}
    folders = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    return variables | {"LD_LIBRARY_PATH": os.pathsep.join(folders)}


def _answers(number, model):
    name, capability, mebibytes, others = MODELS[model]
    return {
        "handle": 0,
        "name": name,
        "uuid": uuid(number),
        "capability": capability,
        "memory": f"{mebibytes * MiB} {480 * MiB} 0" if mebibytes else UNSUPPORTED,
        "memory_v2": 0,
        "processes": "",
        "compute_mode": 0,
        "throttle": 0x1,  # idle
        "pcie_generation": 4,
        "pcie_width": 16,
        "pcie_max_width": 16,
    } | others
