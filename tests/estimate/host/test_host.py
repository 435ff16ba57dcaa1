"""The terms of host RAM, each by the arithmetic that the docs give."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.estimate import names
from preflight.job.native import read_settings
from preflight.records.settings import Unmodelled
from preflight.records.spec import JobSpec
from preflight.records.units import GiB, MiB
from tests.support import CONFIG, JOB_FILE, context_for, verdicts

ARRAYS = {"dataset.cache": "ram", "dataset.samples": 2**20, "dataset.sample_shape": [1024], "dataset.dtype": "uint8"}
BATCHES = {"train.batch_size": 3, "loader.sample_shape": [MiB], "loader.dtype": "uint8", "loader.num_workers": 4}
MODEL = {"model.params": 10**9, "launch.nproc": 4}


def host(job, machine=None):
    return context_for(job, machine).estimates.host


def term(job, name, machine=None):
    return next((term for term in host(job, machine).terms if term.name == name), None)


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    path = tmp_path_factory.mktemp("objects") / "train.jsonl"
    path.write_text((json.dumps({"id": 1000, "text": "word " * 200}) + "\n") * 100)
    return {"dataset.cache": "ram", "dataset.path": str(path), "dataset.samples": 10**6}


@pytest.mark.parametrize(("where", "copies"), [("ram", 6), ("shared", 1)])
def test_a_cache_is_held_by_each_rank_or_once(where, copies):
    assert term(ARRAYS | {"launch.nproc": 6, "dataset.cache": where}, names.CACHE).low == copies * GiB


def test_a_cache_for_the_gpu_only_passes_through():
    on_gpu = ARRAYS | {"dataset.cache": "gpu"}
    assert host(on_gpu).phase == names.LOADING_DATA
    assert host(on_gpu).low < GiB < host(on_gpu | {"launch.device": "cpu"}).low


def test_forked_workers_share_arrays_and_copy_the_objects_that_they_read(objects):
    assert term(ARRAYS | {"loader.num_workers": 4}, names.WORKER_GROWTH) is None
    alone, cache = term(objects | {"loader.num_workers": 1}, names.WORKER_GROWTH), term(objects, names.CACHE)
    assert alone.expected == pytest.approx(cache.expected, rel=0.01)
    four = objects | {"loader.num_workers": 4, "train.epochs": 50}
    assert 2 * cache.expected < term(four, names.WORKER_GROWTH).expected < 3 * cache.expected
    kept = term(four | {"loader.persistent_workers": True}, names.WORKER_GROWTH)
    assert kept.expected == pytest.approx(4 * cache.expected, rel=0.01)
    assert kept.low == 0


def test_spawned_workers_get_copies_that_are_certain_only_for_objects(objects):
    spawned = {"loader.num_workers": 2, "loader.start_method": "spawn", "launch.nproc": 3}
    arrays = term(ARRAYS | spawned, names.WORKER_COPIES)
    assert (arrays.low, arrays.expected) == (0, 3 * (2 + 1) * GiB)
    assert term(objects | spawned, names.WORKER_COPIES).low == pytest.approx(6 * term(objects, names.CACHE).low)


def test_python_3_14_no_longer_forks_workers():
    job = ARRAYS | {"loader.num_workers": 2}
    assert term(job, names.WORKER_COPIES) is None
    assert term(job, names.WORKER_COPIES, {"python": {"version": "3.14"}})


def test_queued_and_pinned_batches_count_as_ram():
    assert term(BATCHES, names.QUEUED_BATCHES).expected == 9 * 3 * MiB
    assert term(BATCHES | {"loader.pin_memory": True}, names.PINNED).expected == 10 * 4 * MiB
    assert term(BATCHES | {"loader.pin_memory": True, "launch.device": "cpu"}, names.PINNED) is None


@pytest.mark.parametrize(("load", "copies"), [("copy", 8), ("mmap", 4), ("rank0", 1), ("direct", 0)])
def test_each_way_to_load_weights(load, copies):
    extra = host(MODEL | {"model.load": load}).low - host({"launch.nproc": 4}).low
    assert extra == copies * 4 * 10**9


def test_a_sharded_model_only_fails_the_host_when_its_loading_is_known():
    job = {"model.params": "70B", "launch.nproc": 8, "train.strategy": "fsdp", "train.precision": "bf16-true"}
    assert verdicts(job)["memory.host"].status == "warn"
    assert verdicts(job | {"model.load": "mmap"})["memory.host"].status == "fail"


def test_a_gathered_save_is_charged_only_where_the_job_does_one():
    job = {"model.params": "70B", "launch.nproc": 8, "train.strategy": "fsdp", "model.load": "direct"}
    gathered, sharded, unknown = (
        host(job | save) for save in ({"train.save": "gathered"}, {"train.save": "sharded"}, {})
    )
    assert gathered.phase == names.SAVING and gathered.low > 2 * 70e9
    assert sharded.high < 70e9 and unknown.expected == sharded.expected
    assert unknown.high > 4 * 70e9 and unknown.widest_unknown.key == "train.save"


def test_offloaded_activations_and_models_wait_in_ram():
    job = {"model.path": "gpt2", "train.batch_size": 8, "train.seq_len": 1024, "model.load": "direct"}
    assert term(job | {"train.activation_offload": True}, "offloaded activations").expected > 4 * GiB
    parked = job | {"models.reference": "same", "models.offload": True}
    assert term(parked, names.OFFLOADED_MODELS).expected == pytest.approx(4 * 124.4e6, rel=0.01)


def test_unstated_workers_widen_high_in_another_programs_job_and_are_named_in_ours(objects):
    ours = host(objects)
    theirs = host(JobSpec(read_settings(objects, CONFIG), sources=(CONFIG,)))
    assert "the loader's workers" in ours.uncounted
    assert "the loader's workers" not in host(objects | {"loader.num_workers": 0}).uncounted
    assert theirs.expected == ours.expected and theirs.high > ours.high + 2 * term(objects, names.CACHE).expected
    assert theirs.widest_unknown.key == "loader.num_workers"


def test_what_is_not_modelled_leaves_the_dataset_cache_alone():
    frozen = Unmodelled("frozen layers", 0.125, 3.0)
    job = JobSpec(read_settings(ARRAYS | {"model.params": 1000}, JOB_FILE), sources=(JOB_FILE,), unmodelled=(frozen,))
    assert term(job, names.CACHE) == term(ARRAYS, names.CACHE)


@pytest.mark.parametrize("nodes", [1, 2])
def test_offloaded_state_is_shared_among_nodes(nodes):
    job = MODEL | {"train.strategy": "zero2", "train.offload": "optimizer", "model.load": "direct"}
    assert term(job | {"launch.nnodes": nodes}, names.OFFLOAD).low == pytest.approx(16 * 10**9 / nodes)


def test_the_step_takes_host_ram_on_a_cpu_and_on_unified_memory():
    assert host(MODEL).low < 4 * 5 * 10**9
    assert term(MODEL | {"launch.device": "cpu"}, names.CPU_STEP).low >= 4 * 16 * 10**9
    unified = {"gpus": [{"name": "NVIDIA GB10", "capability": "12.1", "unified": True}]}
    assert term({"model.params": 10**9}, names.UNIFIED, unified).low >= 16 * 10**9


def test_a_frozen_model_on_a_cpu_peaks_as_ddp_starts():
    job = MODEL | {"launch.device": "cpu", "model.trainable_params": 1000}
    assert term(job, names.BROADCAST).expected == 4 * 500 * MiB


@pytest.mark.parametrize("job", [{"dataset.cache": "ram"}, {"model.path": "nobody/unheard-of"}])
def test_what_could_not_be_sized_leaves_no_upper_bound(job):
    assert host(job).high is None


LOADERS = st.fixed_dictionaries(
    {
        "launch.nproc": st.integers(1, 8),
        "loader.num_workers": st.integers(0, 8),
        "train.batch_size": st.integers(1, 64),
        "loader.prefetch_factor": st.integers(1, 4),
        "dataset.samples": st.sampled_from([10, 10**6]),
        "dataset.cache": st.sampled_from(["none", "ram", "shared", "gpu"]),
        "loader.start_method": st.sampled_from(["fork", "spawn"]),
        "loader.pin_memory": st.booleans(),
        "loader.persistent_workers": st.booleans(),
    },
    optional={"dataset.sample_bytes": st.sampled_from([100, 10**6]), "loader.sample_shape": st.just([3, 224, 224])},
)
GROWN = ["launch.nproc", "loader.num_workers", "train.batch_size", "loader.prefetch_factor", "dataset.samples"]


@given(job=LOADERS, key=st.sampled_from(GROWN))
def test_more_never_lowers_a_bound(objects, job, key):
    before, after = (context_for(objects | job | {key: job[key] + more}).estimates for more in (0, 1))
    for old, new in ((before.host, after.host), (before.shm, after.shm)):
        assert old.low <= old.expected <= old.sized_high
        assert old.low <= new.low and old.expected <= new.expected and old.sized_high <= new.sized_high
