import json
from collections.abc import Mapping
from types import UnionType
from typing import Annotated, Union, get_args, get_origin, get_type_hints

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.inputs.documents import parse_document
from preflight.machine.file import machine_data, machine_from
from preflight.records.errors import InputError
from preflight.records.machine import Machine
from preflight.records.software import Torch
from preflight.records.units import UNLIMITED, GiB


def read(text):
    return machine_from(parse_document(text, "node.yaml").data, "node.yaml")


def test_a_file_as_a_person_writes_it():
    machine = read("""
        Schema: "1"
        runtime: Docker
        taken_at: 2026-01-05T09:00:00Z
        memory: {total: 512GiB, available: , limit: "64Gi"}
        gpus: [{name: A100, memory: 40960MiB, capability: 8.0, count: "3"}]
        python: {version: 3.10}
        limits: {open_files: 1e3, locked_memory: Unlimited}
        env: {CUDA_VISIBLE_DEVICES: 0, NCCL_DEBUG: }
    """)
    assert (machine.runtime, machine.is_snapshot, machine.python.version) == ("docker", True, "3.10")
    assert (machine.memory.total, machine.memory.available, machine.memory.limit) == (512 * GiB, None, 64 * GiB)
    assert [gpu.capability for gpu in machine.gpus] == ["8.0"] * 3
    assert (machine.limits.open_files, machine.limits.locked_memory) == (1000, UNLIMITED)
    assert machine.env == {"CUDA_VISIBLE_DEVICES": "0", "NCCL_DEBUG": ""}


def test_absent_is_unknown_and_empty_is_none():
    assert read("cpus: 4").gpus is None
    assert read("gpus: []").gpus == ()
    assert read("torch: {version: 2.8.0}").torch.flavour is None
    assert read("torch: {version: 2.8.0, cuda: null}").torch.flavour == "cpu"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("memory: {totl: 1GiB}", "memory.totl.*nearest is memory.total"),
        ("memory: 64GiB", "memory is '64GiB'; write a mapping"),
        ("gpus: [{memory: big}]", r"gpus\[0\].memory is 'big'; write a size"),
        ("gpus: [{count: 1e12}]", "more than 1024 GPUs"),
        ("schema: 2", "upgrade preflight"),
        ("[1]", "not a machine file"),
    ],
)
def test_errors_name_the_file_the_key_and_the_cure(text, message):
    with pytest.raises(InputError, match=f"node.yaml.*{message}"):
        read(text)


WORD = st.text("abcXYZ019._é", min_size=1, max_size=6)
LEAVES = {
    "capability": st.sampled_from(["7.5", "8.0", "12.0"]),
    "version": WORD,
    "size": st.integers(0, 2**60),
    "size limit": st.integers(0, 2**60) | st.just(UNLIMITED),
    "count limit": st.integers(0, 2**31) | st.just(UNLIMITED),
    bool: st.booleans(),
    int: st.integers(0, 2**31),
    float: st.floats(0, 1024),
    str: WORD,
    Torch: st.sampled_from([Torch(), Torch(version="2.8.0", flavour="cpu"), Torch(flavour="cuda", cuda="12.10")]),
}


def values_of(kind):
    """Follows the records' types, so that a new field is covered the day it is added."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return st.none() | values_of(arguments[0])
    if origin is tuple:
        return st.lists(values_of(arguments[0]), max_size=2).map(tuple)
    if origin is Mapping:
        return st.dictionaries(WORD, values_of(arguments[1]), max_size=2)
    if origin is Annotated or kind in LEAVES:
        return LEAVES[arguments[1] if origin is Annotated else kind]
    members = {name: values_of(hint) for name, hint in get_type_hints(kind, include_extras=True).items()}
    return st.builds(kind, **members | ({"runtime": st.sampled_from([None, "slurm"])} if kind is Machine else {}))


@settings(max_examples=50)
@given(values_of(Machine))
def test_machine_files_round_trip(machine):
    assert machine_from(parse_document(json.dumps(machine_data(machine)), "a.json").data, "a.json") == machine


def test_a_rocm_build_without_cuda_is_no_cpu_build():
    assert machine_from({"torch": {"version": "2.8.0+rocm6.4", "cuda": None}}, "m.yaml").torch.flavour == "rocm"
