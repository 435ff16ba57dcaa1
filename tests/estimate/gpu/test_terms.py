"""What each setting does to the GPU estimate."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight import engine
from preflight.estimate.gpu import estimate_gpu
from preflight.job.native import read_settings
from preflight.job.resolve import resolve
from preflight.records.keys import KEYS
from preflight.records.settings import Unmodelled
from preflight.records.spec import JobSpec
from preflight.records.trace import Trace
from preflight.records.units import GiB
from tests.estimate.gpu.support import EMBEDDING, LLAMA, LONG, PARAMETERS, gpu, held, terms
from tests.support import JOB_FILE, context_for, facts_for, verdicts


@pytest.mark.parametrize(
    ("changes", "bytes_each"),
    [
        ({}, 10),
        ({"optimizer.name": "adam"}, 10),
        ({"optimizer.impl": "fused"}, 8),
        ({"optimizer.impl": "fused", "optimizer.amsgrad": True}, 10),
        ({"optimizer.name": "adamw_8bit"}, 6),
        ({"optimizer.name": "sgd"}, 4),
        ({"train.precision": "bf16-mixed"}, 20),
        ({"launch.nproc": 2}, 12),
        ({"launch.nproc": 2, "train.strategy": "fsdp"}, 5),
        ({"launch.nproc": 2, "launch.nnodes": 2, "train.strategy": "fsdp", "train.precision": "bf16-mixed"}, 5),
        ({"model.method": "lora"}, 2),
    ],
)
def test_bytes_per_parameter(changes, bytes_each):
    assert gpu(LLAMA | changes).allocated / PARAMETERS == pytest.approx(bytes_each, abs=0.05)


def test_each_zero_stage_and_each_offload_holds_less():
    job = LLAMA | {"launch.nproc": 8, "train.precision": "bf16-mixed"}
    ladder = [
        ("ddp", "none"),
        ("zero1", "none"),
        ("zero2", "none"),
        ("zero3", "none"),
        ("zero3", "optimizer"),
        ("zero3", "all"),
    ]
    peaks = [gpu(job | {"train.strategy": name, "train.offload": offload}).allocated for name, offload in ladder]
    assert peaks == sorted(set(peaks), reverse=True)


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("train.activation_checkpointing", [False, "selective", True]),
        ("train.attention", ["eager", "sdpa"]),
        ("train.loss", ["plain", "chunked", "fused"]),
        ("train.compile", [False, True]),
        ("model.lora_dropout", [0.1, 0]),
    ],
)
def test_leaner_settings_hold_less(key, values):
    peaks = [gpu(LONG | {key: value}).allocated for value in values]
    assert peaks == sorted(set(peaks), reverse=True)


def test_quantization_leaves_the_embeddings_and_peft_widens_them():
    job, embeddings = LLAMA | {"model.method": "qlora"}, 2 * 128256 * 4096
    plain = terms(gpu(job | {"model.kbit_upcast": False}))
    assert plain["quantized weights"].expected == (PARAMETERS - embeddings) * 0.5625
    assert (plain["embeddings"].expected, terms(gpu(job))["embeddings"].expected) == (2 * embeddings, 4 * embeddings)


def test_experts_that_may_stay_unquantized_are_named():
    job = LLAMA | {"model.method": "qlora"}
    mixture = gpu(job | {"model.path": "mixtral-8x7b"})
    assert mixture.expected < 46.7e9 < 2 * 45e9 < mixture.high
    old, new = (
        gpu(job | {"model.path": "mixtral-8x7b"}, {"packages": {"transformers": version}})
        for version in ("4.57", "5.0")
    )
    assert old.high < 46.7e9 < 2 * 45e9 < new.expected
    assert not [term for term in gpu(job).terms if "experts" in term.name]


def test_an_8_bit_base_takes_a_byte_a_weight():
    job = LLAMA | {"model.method": "qlora", "model.quant_bits": 8}
    assert held(job, "quantized weights") == PARAMETERS - 2 * EMBEDDING


def test_an_average_is_one_more_copy_of_what_trains():
    assert gpu(LLAMA | {"train.ema": True}).allocated - gpu(LLAMA).allocated == 2 * PARAMETERS


def test_galore_keeps_whole_state_only_for_the_embeddings():
    whole = 2 * EMBEDDING * 4
    assert whole < held(LLAMA | {"optimizer.low_rank": 128}, "optimizer state") < whole + 0.05 * 4 * PARAMETERS


def test_frozen_layers_have_no_state_and_keep_no_activations():
    job = LLAMA | {"train.seq_len": 8192}
    last = job | {"model.trained_layers": 8}
    assert held(last, "optimizer state") == pytest.approx(4 * (PARAMETERS - 2 * EMBEDDING) / 4, rel=0.001)
    assert held(last, "activations") == pytest.approx(held(job, "activations") / 4, rel=0.05)


def test_saved_modules_train_beside_the_adapters():
    more = held(LONG | {"model.saved_modules": ["embed_tokens", "lm_head"]}, "optimizer state")
    assert more - held(LONG, "optimizer state") == pytest.approx(2 * EMBEDDING * 4)


def test_offloaded_activations_leave_a_few_layers_on_the_gpu():
    assert held(LONG | {"train.activation_offload": True}, "activations") == held(LONG, "activations") * 2 / 32


def test_before_torch_2_gradients_outlive_the_step():
    job = LLAMA | {"train.seq_len": 8192, "train.attention": "flash"}
    assert "gradients" not in terms(gpu(job))
    assert held(job, "gradients", {"torch": {"version": "1.13.1"}}) == 2 * PARAMETERS


def test_what_is_not_modelled_scales_only_the_kinds_that_it_names():
    tiled = Unmodelled("tiled layers", 0.25, 1.0, kinds=("activations",))
    plain, widened = gpu(LONG), gpu(JobSpec(read_settings(LONG, JOB_FILE), sources=(JOB_FILE,), unmodelled=(tiled,)))
    assert terms(widened)["activations"].low == pytest.approx(terms(plain)["activations"].low / 4)
    assert terms(widened)["frozen weights"] == terms(plain)["frozen weights"]
    assert widened.widest_unknown.what == "tiled layers"


def test_paged_state_is_neither_certain_nor_counted_by_torch():
    estimate = gpu(LLAMA | {"optimizer.name": "paged_adamw"})
    assert max(estimate.low, estimate.allocated) < 4.1 * PARAMETERS < 12 * PARAMETERS < estimate.expected


@pytest.mark.parametrize(
    ("job", "cure"),
    [
        ({"model.params": "1B", "train.batch_size": 8, "train.seq_len": 512}, "--trace"),
        ({"model.path": "gpt2", "train.batch_size": 8}, "train.seq_len"),
        ({"model.path": "gpt2", "train.seq_len": 512}, "train.batch_size"),
    ],
)
def test_unknown_activations_make_a_lower_bound_and_never_a_pass(job, cure):
    verdict = verdicts(job)["memory.gpu"]
    assert gpu(job).high is None and verdict.status == "warn"
    assert any(cure in fix.text for fix in verdict.fixes)


def test_a_vision_transformer_needs_no_sequence_length():
    assert (
        verdicts({"model.path": "google/vit-base-patch16-224", "train.batch_size": 64})["memory.gpu"].status == "pass"
    )


def test_activations_fail_a_job_only_when_its_batches_reach_their_length():
    job = LONG | {"train.batch_size": 8}
    assert verdicts(job)["memory.gpu"].status == "fail"
    assert verdicts(job | {"train.padded": False})["memory.gpu"].status == "warn"
    stated = read_settings(job | {"train.padded": True}, JOB_FILE)
    stated["train.seq_len"] = stated["train.seq_len"]._replace(origin="guessed")
    assert verdicts(JobSpec(stated, sources=(JOB_FILE,)))["memory.gpu"].status == "warn"


def test_a_partly_frozen_model_is_not_failed_on_its_activations():
    job = LLAMA | {"train.seq_len": 8192, "train.batch_size": 8, "model.trainable_params": "1M", "train.loss": "fused"}
    assert verdicts(job)["memory.gpu"].status == "warn"


def test_a_dataset_on_the_gpu_is_counted_with_or_without_a_model():
    dataset = {"dataset.cache": "gpu", "dataset.samples": 100, "dataset.sample_bytes": "1GiB"}
    assert gpu(LLAMA | dataset).allocated - gpu(LLAMA).allocated == 100 * GiB
    assert verdicts(dataset)["memory.gpu"].status == "fail"
    assert gpu(LLAMA | {"dataset.cache": "gpu"}).high is None


def test_the_context_follows_the_build_and_nccl_the_ranks():
    machines = [None, {"env": {"CUDA_MODULE_LOADING": "EAGER"}}, {"torch": {"version": "1.10.0", "cuda": "11.3"}}]
    contexts = [terms(gpu(LLAMA, machine))["CUDA context"].expected / GiB for machine in machines]
    assert contexts == pytest.approx([0.47, 0.92, 1.78])
    assert held(LLAMA, "CUDA context", {"gpus": [{"name": "H100", "capability": "9.0"}]}) == 760 * 2**20
    pair = LLAMA | {"launch.nproc": 2}
    assert "NCCL" in terms(gpu(pair)) and "NCCL" in terms(gpu(pair | {"launch.device": "auto"}, {"gpus": []}))
    assert "NCCL" not in terms(gpu(LLAMA)) | terms(gpu(pair | {"launch.backend": "gloo"}))


def test_a_trace_replaces_the_formula_until_a_traced_setting_changes():
    def traced(**changes):
        facts = facts_for({"model.factory": "net:make", "train.batch_size": 8} | changes)
        trace = Trace(10**6, 10**6, 4 * GiB, 4, {"train.precision": "fp32"})
        return engine.context_of(facts._replace(sizes=facts.sizes._replace(trace=trace))).estimates.gpu

    assert terms(traced())["traced activations"].expected == 8 * GiB and traced().high is not None
    assert traced(**{"train.precision": "bf16-true"}).high is None


def test_a_checkpoint_holds_weights_and_state_or_only_adapters():
    assert context_for(LLAMA).estimates.checkpoint.expected == 6 * PARAMETERS
    assert context_for(LONG).estimates.checkpoint.expected == 6 * 8 * 32 * (2 * 4096 + 4096 + 1024)


CHOICES = ("model.method", "train.precision", "train.strategy", "train.offload", "train.attention", "train.loss")
CHOICES += ("train.activation_checkpointing", "optimizer.name", "optimizer.impl", "train.objective")
MODELS = [
    "gpt2",
    "gemma-2-2b",
    "qwen3-30b-a3b",
    "deepseek-v2-lite",
    "bert-base",
    "t5-base",
    "whisper-small",
    "vit_b_16",
]
JOBS = st.fixed_dictionaries(
    {
        "model.path": st.sampled_from(MODELS),
        "launch.nproc": st.sampled_from([1, 4]),
        "train.batch_size": st.integers(1, 32),
        "train.seq_len": st.integers(1, 4096),
        "train.grad_accum": st.integers(1, 2),
        "train.tensor_parallel": st.sampled_from([1, 2]),
        "train.pipeline_parallel": st.sampled_from([1, 2]),
        "train.context_parallel": st.sampled_from([1, 2]),
        "train.expert_parallel": st.sampled_from([1, 2]),
        "train.eval_batch_size": st.sampled_from([1, 16]),
        "train.activation_offload": st.booleans(),
        "models.teacher": st.just("gpt2"),
        "train.compile": st.booleans(),
        "train.autocast": st.booleans(),
        **{key: st.sampled_from(KEYS[key].kind) for key in CHOICES},
    }
)


@settings(max_examples=300)
@given(JOBS, st.sampled_from(["train.batch_size", "train.seq_len"]), st.integers(1, 500))
def test_every_bound_is_ordered_and_grows_with_the_batch_and_the_sequence(job, key, more):
    facts = facts_for(job)
    settled = resolve(facts.spec, facts.machine, facts.sizes)
    before, after = (
        estimate_gpu(settled.with_values({key: value}), facts.sizes, facts.machine)
        for value in (job[key], job[key] + more)
    )
    assert [term for term in before.terms if not 0 <= term.low <= term.expected <= term.high] == []
    assert before.allocated < before.expected
    for bound in ("low", "expected", "high", "allocated"):
        assert getattr(after, bound) >= getattr(before, bound), bound


@pytest.mark.parametrize(("name", "bytes_each"), [("Qwen3-32B", 2), ("Qwen3-32B-FP8", 1), ("Qwen3-32B-NVFP4", 0.5)])
def test_frozen_weights_may_stay_in_the_floats_that_they_are_stored_in(name, bytes_each):
    job = {"model.path": f"nvidia/{name}", "model.method": "lora", "train.precision": "bf16-true"}
    estimate = context_for(job).estimates.gpu
    frozen = next(term for term in estimate.terms if term.name == "frozen weights")
    assert (frozen.low, frozen.expected) == (bytes_each * estimate.parameters, 2 * estimate.parameters)
