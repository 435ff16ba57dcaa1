"""What must hold for every job on every machine."""

from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.records.keys import KEYS
from preflight.records.result import SEVERITY
from preflight.records.units import GiB, MiB
from tests.support import context_for, verdicts

CHOICES = (
    *("model.load", "model.method", "train.precision", "train.strategy", "train.offload", "train.attention"),
    *("train.activation_checkpointing", "train.loss", "optimizer.name", "optimizer.impl", "dataset.cache"),
    *("loader.start_method", "launch.start_method", "launch.device"),
)
MODELS = [{}, {"model.params": "1.5B"}, {"model.path": "gpt2"}, {"model.path": "meta-llama/Llama-3.1-8B"}]
DATASETS = [{}, {"dataset.samples": 200_000, "dataset.sample_shape": [3, 224, 224], "dataset.dtype": "float32"}]

JOBS = st.builds(
    lambda model, dataset, rest: model | dataset | rest,
    st.sampled_from(MODELS),
    st.sampled_from(DATASETS),
    st.fixed_dictionaries(
        {
            "launch.nproc": st.integers(1, 8),
            "train.batch_size": st.integers(1, 32),
            "train.seq_len": st.sampled_from([128, 2048]),
            "loader.num_workers": st.integers(0, 8),
        },
        optional={key: st.sampled_from(KEYS[key].kind) for key in CHOICES},
    ),
)
SIZES = st.tuples(st.integers(1, 300), st.sampled_from([64, 1024, 2**18]), st.sampled_from([16, 24, 40, 80]))


def machine(ram_gib, shm_mib, gpu_gib):
    gpus = [{"memory": gpu_gib * GiB, "capability": "8.0", "count": 8}]
    return {"memory": {"total": ram_gib * GiB}, "shm": {"size": shm_mib * MiB}, "gpus": gpus}


def failures(found):
    return {id for id, verdict in found.items() if verdict.status == "fail"}


@given(JOBS)
def test_an_estimate_is_inside_its_own_range(job):
    for estimate in filter(None, context_for(job).estimates):
        assert 0 <= estimate.low <= estimate.expected <= estimate.sized_high


@given(JOBS, st.sampled_from(["launch.nproc", "loader.num_workers", "train.batch_size"]), st.integers(1, 4))
def test_more_ranks_workers_or_batch_never_lower_an_estimate(job, key, more):
    before, after = context_for(job).estimates, context_for(job | {key: job[key] + more}).estimates
    shards_further = key == "launch.nproc" and job.get("train.strategy", "ddp") != "ddp"
    for name in ("host", "shm") if shards_further else ("host", "shm", "gpu"):
        if old := getattr(before, name):
            assert getattr(after, name).expected >= old.expected, name
            assert getattr(after, name).low >= old.low, name


@settings(max_examples=50)
@given(JOBS, SIZES, st.integers(0, 2))
def test_more_memory_never_worsens_a_verdict(job, sizes, which):
    larger = [size * 2 if number == which else size for number, size in enumerate(sizes)]
    before, after = verdicts(job, machine(*sizes)), verdicts(job, machine(*larger))
    assert not [id for id in before if SEVERITY[after[id].status] > SEVERITY[before[id].status]]


@settings(max_examples=50)
@given(JOBS, SIZES)
def test_every_offered_fix_clears_its_failure_and_causes_no_other(job, sizes):
    found = verdicts(job, machine(*sizes))
    for id in failures(found):
        assert found[id].fixes
        for fix in found[id].fixes:
            if fix.set:
                assert failures(verdicts(job | fix.set, machine(*sizes))) <= failures(found) - {id}
