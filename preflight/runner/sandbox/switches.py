"""The variables that keep a measurement out of trackers and compilers' caches."""

import os

_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",  # not WANDB_DISABLED, with which transformers refuses `report_to="wandb"`
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "OFFLINE",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

# An autotuner would keep timings from a virtual GPU, or from one rank alone, for the real job.
_COMPILER_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "CUDA_CACHE_PATH": "cuda",
    "PYTORCH_KERNEL_CACHE_PATH": "kernels",
}


def variables(folder: str, keep_writes: bool) -> dict[str, str]:
    """Return the variables to lay over the job's. Private caches go inside `folder`."""
    chosen = dict(_TRACKERS_OFF)
    chosen["MLFLOW_TRACKING_URI"] = "sqlite:///" + os.path.join(folder, "mlflow.db")
    for name, cache in _COMPILER_CACHES.items():
        chosen[name] = os.path.join(folder, cache)
        os.makedirs(chosen[name], exist_ok=True)
    if keep_writes:  # a build that is killed leaves a lock, on which the real job would wait for ever
        chosen["TORCH_EXTENSIONS_DIR"] = os.path.join(folder, "extensions")
    else:
        chosen["PYTHONDONTWRITEBYTECODE"] = "1"
    return chosen
