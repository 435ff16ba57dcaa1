"""The rule of certainty, over every key: a guessed, defaulted or unknown value never turns a job into a FAIL."""

from dataclasses import replace

import pytest

from preflight.job.native import read_settings
from preflight.records.keys import KEYS
from preflight.records.spec import JobSpec
from preflight.records.units import GiB
from tests.support import CONFIG, JOB_FILE, context_for, verdicts

# The lower bounds of two readings differ a little in terms that have nothing to do with the key.
TOLERANCE = 1.02

VALUES_BY_KIND = {
    "boolean": [False, True],
    "count": [1000, 10**9],
    "dtype": ["uint8", "bfloat16", "float32"],
    "fraction": [0.0, 0.9],
    "natural": [0, 8],
    "number": [1, 64],
    "port": [29500],
    "positive": [1, 8],
    "ranks": [1, 8],
    "ranks_or_node": [2, "node"],
    "shape": [[3, 8, 8], [3, 512, 512]],
    "size": [1024, GiB],
}
MODELS = ["gpt2", "meta-llama/Llama-3.1-8B"]
VALUES_BY_KEY = {
    "model.path": MODELS,
    "model.lora_targets": [["q_proj"], ["all-linear"]],
    "model.lora_rank": [1, 256],
    "model.lora_dtype": ["bfloat16", "float32"],
    "model.saved_modules": [["lm_head"]],
    "model.frozen": [["embeddings"]],
    "train.seq_len": [16, 8192],
    "requires.libraries": [["libnvoptix.so.1"]],
    "requires.extensions": [["tinycudann"]],
    "launch.env": [{"CUDA_VISIBLE_DEVICES": ""}, {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}],
    **{f"models.{role}": MODELS for role in ("reference", "teacher", "reward", "critic")},
}

LLM = {"model.path": MODELS[1], "train.batch_size": 4, "train.seq_len": 2048, "launch.nproc": 8}
DATA = {"dataset.samples": 10**6, "dataset.sample_shape": [3, 224, 224], "dataset.dtype": "float32"}
JOBS = {
    "full": LLM | {"train.precision": "bf16-mixed", "train.grad_accum": 2},
    "sharded": LLM | {"train.strategy": "fsdp", "train.precision": "bf16-true", "train.grad_accum": 2},
    "offloaded": LLM | {"train.strategy": "zero3", "train.offload": "optimizer", "train.precision": "bf16-mixed"},
    "adapters": LLM | {"model.method": "qlora", "train.precision": "bf16-true", "train.eval_batch_size": 8},
    "reinforcement": LLM | {"train.objective": "grpo", "generation.engine": "vllm", "train.precision": "bf16-true"},
    "cached": DATA | {"dataset.cache": "ram", "launch.nproc": 8, "train.batch_size": 64, "loader.num_workers": 8},
}


def values_of(name):
    kind = KEYS[name].kind
    return VALUES_BY_KEY.get(name) or (list(kind) if isinstance(kind, tuple) else VALUES_BY_KIND.get(kind, []))


JOB_KEYS = [name for name in KEYS if values_of(name) and not name.startswith("resources.")]


def stated(job):
    return JobSpec(read_settings(job, JOB_FILE), sources=(JOB_FILE,))


def with_guess(job, name, value):
    spec = stated(job | {name: value})
    return replace(spec, settings={**spec.settings, name: spec.settings[name]._replace(origin="guessed")})


def config_with(job, name, value=None, origin="stated"):
    """Another program's config that gives this key as told, or not at all, and every other as our defaults would."""
    defaults = context_for(job).job.settings
    settings = {key: one._replace(origin="stated") for key, one in defaults.items() if not KEYS[key].follows}
    settings.pop(name, None)
    if value is not None:
        settings[name] = read_settings({name: value}, CONFIG)[name]._replace(origin=origin)
    return JobSpec(settings, sources=(CONFIG,))


def lows(spec):
    estimates = context_for(spec).estimates
    return {name: getattr(estimates, name).low for name in ("host", "shm", "gpu") if getattr(estimates, name)}


def excesses(name):
    """Each case in which `low` with this key in doubt is above `low` for a value that it may really have."""
    for title, job in JOBS.items():
        if KEYS[name].describes:  # it would contradict the other description
            job = {key: value for key, value in job.items() if key not in ("model.path", "dataset.sample_shape")}
        doubted = {f"guessed {value}": lows(config_with(job, name, value, "guessed")) for value in values_of(name)}
        if not KEYS[name].opt_in and not KEYS[name].follows:
            doubted["defaulted"] = lows(config_with(job, name))
        for value in values_of(name):
            for resource, need in lows(config_with(job, name, value)).items():
                for how, low in doubted.items():
                    if low.get(resource, 0) > need * TOLERANCE:
                        yield f"{title}: {resource} is {low[resource] / max(need, 1):.2f} × with {how}, against {value}"


@pytest.mark.parametrize("name", JOB_KEYS)
def test_no_value_of_a_guessed_key_needs_less_than_low(name):
    assert list(excesses(name)) == []


def failures(spec, machine):
    return {id for id, verdict in verdicts(spec, machine).items() if verdict.status == "fail"}


POOR_MACHINES = [
    {"gpus": [], "driver": None},
    {"gpus": [{"name": "Tesla P100", "memory": "16GiB", "capability": "6.0"}], "torch": {"archs": ["sm_60"]}},
]


@pytest.mark.parametrize("name", JOB_KEYS)
def test_a_guess_fails_no_check_that_passes_without_it(name):
    job = {"launch.device": "auto"}
    for machine in POOR_MACHINES:
        anyway = failures(stated(job), machine)
        for value in values_of(name):
            assert failures(with_guess(job, name, value), machine) <= anyway, value


def test_our_defaults_are_certain_only_for_a_job_in_our_own_keys():
    ours = stated({"model.params": "8B"})
    assert context_for(ours).job.is_certain("train.precision")
    assert not context_for(replace(ours, sources=(JOB_FILE, CONFIG))).job.is_certain("train.precision")


def test_a_batch_that_is_divided_by_a_guess_is_a_guess():
    job = {"train.global_batch_size": 512, "launch.nproc": 8}
    assert context_for(job).job.is_certain("train.batch_size")
    assert not context_for(with_guess(job, "launch.nnodes", 1)).job.is_certain("train.batch_size")
