from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.job.configs import read_config
from preflight.job.merge import merge
from preflight.job.native import is_native, read_assignment, read_settings
from preflight.records.errors import InputError
from preflight.records.keys import KEYS
from preflight.records.settings import Setting
from preflight.records.spec import JobSpec
from tests.support import JOB_FILE, context_for


def values(tmp_path, text, name="job.yaml"):
    (tmp_path / name).write_text(text)
    return {key: setting.value for key, setting in read_config(str(tmp_path / name)).settings.items()}


def test_nested_dotted_and_sectioned_keys_are_the_same(tmp_path):
    expected = {"train.batch_size": 8, "model.params": 7 * 10**9}
    assert values(tmp_path, "train: {batch_size: 8}\nmodel: {params: 7B}") == expected
    assert values(tmp_path, "train.batch_size: '8'\nModel.Params: 7e9\nloader:\ntrain.seq_len:") == expected
    assert values(tmp_path, "preflight: {train.batch_size: 8.0, model: {params: 7000M}}") == expected
    assert values(tmp_path, 'model.params = "7b"\n[train]\nbatch-size = 8', "job.toml") == expected


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("train.precision", "BF16_Mixed", "bf16-mixed"),
        ("train.precision", 32, "fp32"),
        ("dataset.cache", True, "ram"),
        ("dataset.cache", "No", "none"),
        ("train.activation_checkpointing", "TRUE", True),
        ("optimizer.name", "AdamW8bit", "adamw_8bit"),
        ("dataset.sample_shape", "3x224x224", (3, 224, 224)),
        ("dataset.dtype", "torch.half", "float16"),
        ("requires.extensions", "apex", ("apex",)),
        ("launch.env", {"NCCL_P2P_DISABLE": 1}, {"NCCL_P2P_DISABLE": "1"}),
    ],
)
def test_values_as_people_write_them(key, written, value):
    assert read_settings({key: written}, JOB_FILE)[key].value == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {batch_sise: 8}", "train.batch_sise.*nearest is train.batch_size"),
        ("trian: {batch_size: 8}", "nearest is train.batch_size"),
        ("lr: 1\nbatch_size: 2\npreflight: {seq_len: 8}", "nearest is train.seq_len"),
        ("train.batch_size: 0", "train.batch_size is 0; write a whole number, 1 or more"),
        ("train.batch_size: true", "whole number"),
        ("train.precision: bf16", "one of fp32, bf16-mixed"),
        ("train: {batch_size: 8}\ntrain.batch_size: 4", "given twice"),
        ("train: {batch_size: 8}\ntrain: {seq_len: 4}", "given twice"),
        ("", "not a training config"),
        ("- a\n- b", "not a training config"),
    ],
)
def test_errors_name_the_file_the_key_and_the_cure(tmp_path, text, message):
    with pytest.raises(InputError, match=f"job.yaml.*{message}"):
        values(tmp_path, text)


@pytest.mark.parametrize("key", ["train.lr", "optimizer.lr", "trainer.precision", "model.name", "data.path", "model"])
def test_one_key_of_their_own_makes_it_the_users_file(key):
    assert not is_native({"train.batch_size": 8, key: 1})


def test_set_takes_yaml_but_paths_stay_text():
    assert read_assignment("dataset.sample_shape=[3, 8]")["dataset.sample_shape"].value == (3, 8)
    assert read_assignment("dataset.path=*.npy")["dataset.path"].value == "*.npy"
    assert read_assignment("dataset.path=runs #2: 010")["dataset.path"].value == "runs #2: 010"
    assert read_assignment("launch.env.OMP_NUM_THREADS=1")["launch.env"].value == {"OMP_NUM_THREADS": "1"}


def test_later_wins_but_a_default_never_replaces_what_was_written():
    def spec(value, origin):
        return JobSpec({"train.batch_size": Setting(value, origin, JOB_FILE)})

    assert merge(spec(1, "stated"), spec(2, "stated")).value("train.batch_size") == 2
    assert merge(spec(1, "guessed"), spec(2, "framework")).value("train.batch_size") == 1
    assert merge(spec(1, "framework"), spec(2, "default")).value("train.batch_size") == 1


def test_what_depends_on_the_machine_is_settled():
    job = context_for({"launch.nproc": "auto", "train.global_batch_size": 128, "train.batch_size": 4}).job
    assert (job.launch.nproc, job.train.grad_accum, job.launch.backend) == (8, 4, "nccl")
    job = context_for(
        {"launch.device": "auto", "launch.nproc": "auto"}, {"gpus": [], "python": {"version": "3.14"}}
    ).job
    assert (job.uses_cuda, job.launch.nproc, job.optimizer.impl) == (False, 1, "loop")
    assert job.loader.start_method == "forkserver"


JUNK = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)


@given(st.sampled_from(sorted(KEYS)), JUNK | st.lists(JUNK, max_size=3) | st.dictionaries(st.text(max_size=3), JUNK))
def test_any_value_is_read_or_refused(key, written):
    with suppress(InputError):
        assert set(read_settings({key: written}, JOB_FILE)) <= {key}


@pytest.mark.parametrize(
    "text",
    [
        "launch:\n  nproc:8\ndataset: {cache: ram}",
        "launch: {nproc:8}",
        "launch.nproc:8",
        "lr: 1\npreflight:\n  launch.nproc:8",
    ],
)
def test_a_key_without_its_space_is_refused_by_name(text):
    with pytest.raises(InputError, match=r"job\.yaml: launch\.nproc: `nproc:8` needs a space; write `nproc: 8`"):
        read_config("job.yaml", text=text)


def test_memory_without_a_unit_is_refused_where_it_cannot_be_bytes():
    with pytest.raises(InputError, match=r"resources\.memory is 64000; write .* 64000MiB"):
        read_assignment("resources.memory=64000")
    assert read_assignment("resources.memory=68719476736")["resources.memory"].value == 2**36
