"""The variables with which trackers do without their servers, and compilers leave their caches alone."""

import os

_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",  # not WANDB_DISABLED, with which transformers refuses `report_to="wandb"`
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",  # it would pass for a read
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_ERROR_TRACKING_ENABLE": "0",
}

# An autotuner would keep timings from a virtual GPU, or from one rank alone, for the real job.
_COMPILER_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "CUDA_CACHE_PATH": "cuda",
    "PYTORCH_KERNEL_CACHE_PATH": "kernels",
}


def variables(folder: str, keep_writes: bool, is_fenced: bool) -> dict[str, str]:
    """Return the variables to lay over the job's. Private caches go inside `folder`."""
    chosen = dict(_TRACKERS_OFF) if is_fenced else {}
    for name, cache in _COMPILER_CACHES.items():
        chosen[name] = os.path.join(folder, cache)
        os.makedirs(chosen[name], exist_ok=True)
    if keep_writes:  # a build that is killed leaves a lock, on which the real job would wait for ever
        chosen["TORCH_EXTENSIONS_DIR"] = os.path.join(folder, "extensions")
    else:
        chosen["PYTHONDONTWRITEBYTECODE"] = "1"
    return chosen
