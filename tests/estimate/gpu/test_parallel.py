"""How each kind of parallelism divides a GPU's memory."""

import pytest

from preflight.records.units import GiB
from tests.estimate.gpu.support import EMBEDDING, LLAMA, LONG, PARAMETERS, gpu, held, terms

EIGHT = LLAMA | {"launch.nproc": 8, "train.precision": "bf16-mixed", "optimizer.impl": "fused"}
BUSY = EIGHT | {"train.seq_len": 8192, "train.batch_size": 4, "train.attention": "flash"}


def state(job):
    return sum(term.expected for term in gpu(job).terms if term.kind in ("weights", "gradients", "optimizer"))


def test_megatron_holds_18_bytes_a_parameter_and_its_distributed_optimizer_shards_12():
    job = EIGHT | {"train.tensor_parallel": 8}
    assert state(job) == pytest.approx(18 * PARAMETERS / 8, rel=0.02)
    job |= {"launch.nnodes": 4}
    assert state(job) - state(job | {"train.strategy": "zero1"}) == pytest.approx(12 * 3 / 4 * PARAMETERS / 8)


def test_tensor_parallelism_splits_the_stream_only_with_sequence_parallelism():
    job = BUSY | {"train.tensor_parallel": 8, "train.activation_checkpointing": True, "train.batch_size": 32}
    split, whole = (job | {"train.sequence_parallel": is_on} for is_on in (True, False))
    assert held(whole, "activations") == pytest.approx(8 * held(split, "activations"), rel=0.01)
    unknown = gpu(job)
    assert (unknown.low, unknown.expected) == (gpu(split).low, gpu(split).expected)
    assert unknown.high > gpu(whole).expected and unknown.widest_unknown.key == "train.sequence_parallel"


def test_context_parallelism_holds_what_a_shorter_sequence_would():
    job = BUSY | {"train.strategy": "fsdp"}
    assert gpu(job | {"train.seq_len": 4 * 8192, "train.context_parallel": 4}).allocated == gpu(job).allocated


def test_the_first_stage_of_a_pipeline_holds_a_micro_batch_for_each_stage():
    job = BUSY | {"train.loss": "fused", "train.grad_accum": 16, "train.tensor_parallel": 2}
    staged = job | {"train.pipeline_parallel": 4}
    assert gpu(staged).phase.endswith("on the first stage")
    assert held(staged, "activations") == pytest.approx(held(job, "activations"), rel=0.01)
    assert held(staged | {"train.grad_accum": 2}, "activations") == pytest.approx(
        held(job, "activations") / 2, rel=0.02
    )
    assert held(staged, "weights") == pytest.approx(2 * ((PARAMETERS - 2 * EMBEDDING) / 4 + EMBEDDING) / 2)


def test_only_the_last_stage_holds_logits():
    job = BUSY | {"train.pipeline_parallel": 2, "train.grad_accum": 8, "train.activation_checkpointing": True}
    assert gpu(job).phase == "the loss on the last stage"


def test_expert_parallelism_splits_only_the_experts():
    job = EIGHT | {"model.path": "mixtral-8x7b", "train.expert_parallel": 8}
    experts = 32 * 8 * 3 * 4096 * 14336
    assert held(job, "weights") == pytest.approx(2 * (gpu(job).parameters - experts + experts / 8))


def test_expert_parallelism_does_not_shard_again_what_fsdp_has():
    job = EIGHT | {"model.path": "mixtral-8x7b", "train.strategy": "fsdp"}
    assert held(job | {"train.expert_parallel": 8}, "optimizer state") == held(job, "optimizer state")


def test_hybrid_sharding_holds_what_one_group_would():
    job = EIGHT | {"train.strategy": "fsdp"}
    assert gpu(job | {"launch.nnodes": 4, "train.shard_group": "node"}).allocated == gpu(job).allocated


def test_without_resharding_the_whole_model_is_gathered():
    assert held(BUSY | {"train.strategy": "fsdp", "train.reshard": False}, "gathered weights") == 2 * PARAMETERS


def test_fsdp1_holds_the_inputs_of_frozen_layers_and_their_gradients():
    job = LONG | {"launch.nproc": 2, "train.strategy": "fsdp", "train.loss": "fused"}
    job |= {"train.activation_checkpointing": True, "train.batch_size": 8}
    inputs = 32 * 8 * 8192 * 4096 * 2
    first, second = (gpu(job | {"train.fsdp_version": version}) for version in (1, 2))
    assert first.allocated - second.allocated == pytest.approx(inputs, rel=0.1)
    assert gpu(job).widest_unknown.key == "train.fsdp_version"


def test_a_device_map_spreads_one_rank_over_the_cards_that_it_sees():
    job = LLAMA | {"model.path": "meta-llama/Llama-3.1-70B", "model.method": "lora"}
    spread = job | {"model.device_map": "auto"}
    assert gpu(job).low > 128 * GiB > 40 * GiB > gpu(spread).high
    assert "/ 8 GPUs" in terms(gpu(spread))["frozen weights"].formula
    assert gpu(spread, {"env": {"CUDA_VISIBLE_DEVICES": "0"}}).low == gpu(job).low
