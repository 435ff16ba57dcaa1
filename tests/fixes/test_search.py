import re

from tests.support import verdicts

LLAMA = {"model.path": "meta-llama/Llama-3.1-8B", "train.seq_len": 2048, "train.precision": "bf16-mixed"}


def test_ordinary_changes_come_first_although_it_takes_several():
    job = LLAMA | {"launch.nproc": 8, "train.batch_size": 16}
    first = verdicts(job)["memory.gpu"].fixes[0]
    assert len(first.set) > 1
    assert not {"train.offload", "model.method", "train.seq_len", "train.precision"} & first.set.keys()
    assert verdicts(job | first.set)["memory.gpu"].status == "pass"


def test_deepspeed_goes_to_its_next_stage_before_it_offloads():
    job = LLAMA | {"launch.nproc": 8, "train.batch_size": 1, "train.seq_len": 256, "train.strategy": "zero1"}
    fixes = verdicts(job, {"gpus": [{"memory": "40GiB", "capability": "8.0", "count": 8}]})["memory.gpu"].fixes
    assert fixes[0].set["train.strategy"] in ("zero2", "zero3")
    assert "train.offload" not in fixes[0].set


def test_idle_gpus_of_the_machine_are_offered_before_anything_costly():
    job = LLAMA | {"train.batch_size": 1}
    first = verdicts(job)["memory.gpu"].fixes[0]
    assert (first.set["launch.nproc"], first.set["train.strategy"]) == (8, "fsdp")


def test_where_there_are_none_their_number_is_named():
    machine = {"gpus": [{"memory": "40GiB", "capability": "8.0"}]}
    texts = [fix.text for fix in verdicts(LLAMA | {"train.batch_size": 1}, machine)["memory.gpu"].fixes]
    assert any(re.match(r"use [48] such GPUs.*fsdp", text) for text in texts)
