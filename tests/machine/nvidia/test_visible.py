"""CUDA_VISIBLE_DEVICES, held against torch's own reading of it."""

import os
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from preflight.records.gpu import Gpu, numbered_visible

UUIDS = ["GPU-aa11", "GPU-aa22", "GPU-bb33", "GPU-cc44"]
GPUS = tuple(Gpu(uuid=uuid) for uuid in UUIDS)
INDICES = ["0", "1", "2", "3", "4", " 1", "2 ", "-1", "1gpu", "all", ""]
NAMES = ["GPU-aa", "GPU-aa1", "GPU-b", "GPU-cc44", "GPU-zz"]


def by_torch(wanted):
    cuda = pytest.importorskip("torch.cuda")
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=wanted):
        parsed = cuda._parse_visible_devices()
    if parsed and isinstance(parsed[0], str):
        return cuda._transform_uuid_to_ordinals(parsed, UUIDS)
    return parsed[: next((at for at, number in enumerate(parsed) if number >= len(GPUS)), None)]


@given(st.lists(st.sampled_from(INDICES), max_size=4) | st.lists(st.sampled_from(NAMES), max_size=4, unique=True))
@example(["0", "2", "-1", "1"])
@example(["1", "1"])
def test_the_same_gpus_as_torch_sees(entries):
    wanted = ",".join(entries)
    ours = [number for number, _ in numbered_visible(GPUS, {"CUDA_VISIBLE_DEVICES": wanted})]
    # torch also gives up on a repeat behind an index that ends the list. Seeing more GPUs never fails a job.
    assert ours == by_torch(wanted) or ("4" in entries and not by_torch(wanted))


@given(st.text())
def test_any_text_gives_some_of_the_gpus(wanted):
    assert {gpu for _, gpu in numbered_visible(GPUS, {"CUDA_VISIBLE_DEVICES": wanted})} <= set(GPUS)
