import json
import re

import pytest

from preflight import engine
from tests.support import facts_for, run_preflight, verdicts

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


def fixes_for(folder, name, text, *options):
    (folder / name).write_text(text)
    done = run_preflight("--format", "json", "--select", "memory.gpu", *options, cwd=folder)
    return next(check for check in json.loads(done.stdout)["checks"] if check["id"] == "memory.gpu")["fixes"]


@pytest.mark.parametrize("has_it", [False, True])
def test_accumulation_is_offered_only_to_a_config_that_has_it(tmp_path, has_it):
    config = "model_name: gpt2\nbatch_size: 512\nseq_len: 1024\n" + "grad_accum: 1\n" * has_it
    fixes = fixes_for(tmp_path, "train.yaml", config, "--gpu", "4090", "--config", "train.yaml")
    smaller = next(fix["text"] for fix in fixes if "batch size" in fix["text"])
    assert ("accumulate" in smaller, "a smaller global batch" in smaller) == (has_it, not has_it)


def test_long_sequences_are_split_before_they_are_cut(tmp_path):
    config = (
        "base_model: meta-llama/Llama-3.1-8B\ndatasets: [{path: a/b}]\nsequence_len: 131072\nsample_packing: true\n"
        "micro_batch_size: 1\ngradient_checkpointing: true\nflash_attention: true\nbf16: true\nfsdp_version: 2\n"
        "fsdp_config: {reshard_after_forward: true}\nliger_fused_linear_cross_entropy: true\n"
    )
    fixes = fixes_for(tmp_path, "long.yaml", config, "--gpu", "A100-40GB:8", "--config", "long.yaml")
    assert "context_parallel_size:" in fixes[0]["text"] and "gradient_accumulation_steps:" in fixes[0]["text"]


def test_a_feature_that_the_framework_lacks_is_not_offered(tmp_path):
    config = "model_name: meta-llama/Llama-3.1-8B\nbatch_size: 1\nseq_len: 131072\n"
    fixes = fixes_for(tmp_path, "train.yaml", config, "--gpu", "H100:8", "--config", "train.yaml")
    assert fixes and not any("split each" in fix["text"] or "activations to RAM" in fix["text"] for fix in fixes)


OFFLOADABLE = LLAMA | {"launch.nproc": 1, "train.batch_size": 1, "train.seq_len": 256}
ONE_CARD = {"gpus": [{"memory": "48GiB", "capability": "8.0"}]}


def offloading(ram):
    fixes = verdicts(OFFLOADABLE, ONE_CARD | {"memory": {"total": ram}})["memory.gpu"].fixes
    return [fix.text for fix in fixes if "offload" in fix.text]


def test_offloading_names_the_ram_that_it_takes():
    assert re.search(r"needs [\d.]+ GiB, and 1\d\d GiB of RAM", offloading("1TiB")[0])


def test_offloading_is_not_offered_where_the_ram_would_be_tight():
    job = OFFLOADABLE | {"train.strategy": "zero2", "train.offload": "optimizer"}
    need = engine.context_of(facts_for(job, ONE_CARD)).estimates.host
    assert need.low < need.expected and not offloading((need.low + need.expected) // 2)
