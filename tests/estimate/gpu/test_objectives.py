"""Further models, generation and evaluation."""

import pytest

from preflight.records.units import GiB
from tests.estimate.gpu.support import LLAMA, LONG, PARAMETERS, gpu, held, terms

GRPO = LONG | {"train.objective": "grpo", "train.activation_checkpointing": True, "train.seq_len": 1024}


def test_a_preference_pair_is_two_rows():
    assert held(LONG | {"train.objective": "dpo"}, "activations") == 2 * held(LONG, "activations")


def test_a_reward_model_has_no_logits():
    assert not [term for term in gpu(LONG | {"train.objective": "reward"}).terms if term.kind == "logits"]


def test_dpo_implies_a_reference_model_unless_adapters_can_be_switched_off():
    job = LLAMA | {"train.objective": "dpo"}
    implied, stated = (terms(gpu(job | more))["reference model"] for more in ({}, {"models.reference": "same"}))
    assert (implied.low, implied.expected, stated.low) == (0, 2 * PARAMETERS, 2 * PARAMETERS)
    for without in ({"model.method": "lora"}, {"models.reference": "none"}, {"train.objective": "orpo"}):
        assert "reference model" not in terms(gpu(job | without))


def test_a_teacher_is_sharded_with_the_student():
    job = LLAMA | {"train.objective": "distill", "models.teacher": "meta-llama/Llama-3.1-70B"}
    assert terms(gpu(job))["teacher model"].low == pytest.approx(2 * 70.55e9, rel=0.001)
    sharded = job | {"launch.nproc": 8, "train.strategy": "zero3"}
    assert held(sharded, "teacher model") == pytest.approx(held(job, "teacher model") / 8)


@pytest.mark.parametrize("teacher", [{}, {"models.teacher": "nobody/unheard-of"}])
def test_a_teacher_of_unknown_size_leaves_no_upper_bound(teacher):
    estimate = gpu(LLAMA | {"train.objective": "distill"} | teacher)
    assert estimate.high is None and [gap.key for gap in estimate.gaps] == ["models.teacher"]


def test_an_offloaded_model_is_held_only_while_it_runs():
    job = LLAMA | {"train.objective": "dpo", "models.reference": "same"}
    assert gpu(job | {"models.offload": True}).allocated == gpu(job).allocated - 2 * PARAMETERS


def test_a_critic_has_its_own_gradients_and_state():
    job = LLAMA | {"train.objective": "ppo", "models.critic": "same"}
    assert held(job, "critic") == pytest.approx(8 * PARAMETERS)


def test_generation_caches_keys_and_values_for_all_its_sequences():
    job = GRPO | {"generation.batch_size": 256}
    assert gpu(job).phase == "generation"
    assert held(job, "KV cache") == 256 * 1024 * 32 * 2 * 1024 * 2
    assert gpu(job | {"generation.engine": "server"}).phase != "generation"


def test_a_colocated_vllm_takes_its_share_of_the_card_unless_it_sleeps():
    job = GRPO | {"generation.engine": "vllm", "generation.memory_fraction": 0.5}
    alone = gpu(job | {"generation.engine": "server"})
    assert gpu(job).expected - alone.expected == pytest.approx(40 * GiB)
    assert alone.expected < gpu(job | {"generation.sleeps": True}).expected < gpu(job).expected
    assert gpu(job, {"gpus": None}).high is None


def test_a_larger_evaluation_batch_can_be_the_peak():
    job = LONG | {"train.activation_checkpointing": True}
    assert gpu(job | {"train.eval_batch_size": 1}).allocated == gpu(job).allocated
    evaluated = job | {"train.eval_batch_size": 8}
    assert gpu(evaluated).phase == "evaluation" and held(evaluated, "logits") == 8 * 8192 * 128_256 * 10


def test_gathered_logits_follow_the_size_of_the_evaluation_set():
    job = LLAMA | {"train.eval_batch_size": 1, "train.eval_keeps_logits": True}
    assert [gap.key for gap in gpu(job).gaps] == ["train.eval_samples"]
    assert held(job | {"train.eval_samples": 10_000}, "gathered logits") == 2 * 10_000 * 16 * 128_256 * 2
