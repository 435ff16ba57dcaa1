"""The cures follow where the job died."""

import io

import pytest

from preflight.explain import explain_log

OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1024.00 MiB. GPU 0 has a total capacity of "
    "79.25 GiB of which 310.00 MiB is free. Of the allocated memory {} GiB is allocated by PyTorch, and 120.00 MiB "
    "is reserved by PyTorch but unallocated."
)
FULL = OOM.format("77.10")
STORE_TIMEOUT = (
    "torch.distributed.DistBackendError: [1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via "
    "c10d key-value store by key '0', but store->get('0') got error: wait timeout after 1800000ms"
)
WATCHDOG = "[rank1]:[E ProcessGroupNCCL.cpp:616] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL()"


def traceback(error, *frames):
    lines = ["Traceback (most recent call last):", '  File "/job/train.py", line 9, in <module>', "    main()"]
    for frame in frames:
        file, function = frame.split(":")
        lines += [f'  File "/env/site-packages/{file}", line 5, in {function}', "    call()"]
    return "\n".join([*lines, error])


def cause_of(*lines):
    return explain_log(io.BytesIO("\n".join([*lines, ""]).encode())).causes[0]


def advice(cause):
    return "\n".join(fix.full_text for fix in cause.fixes)


@pytest.mark.parametrize(
    ("frames", "cure", "batch_helps"),
    [
        (["torch/optim/adam.py:_init_group"], "shard the optimizer", False),
        (["deepspeed/runtime/engine.py:_take_model_step"], "shard the optimizer", False),
        (["torch/serialization.py:_load"], "map_location", False),
        (["torch/optim/optimizer.py:load_state_dict", "torch/optim/optimizer.py:_cast"], "map_location", False),
        (["torch/nn/modules/module.py:to", "torch/nn/modules/module.py:_apply"], "in bf16", False),
        (["transformers/trainer.py:save_model"], "sharded checkpoints", False),
        (["transformers/trainer.py:evaluation_loop", "model.py:forward"], "evaluate in smaller", False),
        (["model.py:forward", "torch/nn/functional.py:cross_entropy"], "fused or chunked loss", True),
        (["model.py:forward", "model.py:eager_attention_forward"], "sdpa", True),
        (["torch/optim/adam.py:step", "module.py:training_step"], "halve the batch", True),  # Lightning's closure
        (["torch/_tensor.py:backward"], "halve the batch", True),
    ],
)
def test_a_gpu_shortage(frames, cure, batch_helps):
    cause = cause_of(traceback(FULL, *frames))
    assert cause.id == "gpu-oom" and cure in cause.fixes[0].full_text
    assert ("halve the batch" in advice(cause)) == batch_helps


def test_last_words_alone_do_not_rule_out_the_batch():
    assert "halve the batch" in advice(cause_of("Loading checkpoint shards: 100%", FULL))


def test_a_card_that_others_fill():
    assert "58.8 GiB of this GPU was held by other" in cause_of(traceback(OOM.format("20.00"))).fixes[0].text


@pytest.mark.parametrize(
    "lines",
    [
        [traceback(STORE_TIMEOUT, "accelerate/state.py:main_process_first", "torch/c10d.py:barrier")],
        ["Map (num_proc=8):  40%|####  | 400/1000 [29:58<45:00, 4.59 examples/s]" + WATCHDOG],
        ["Tokenizing:  40%|##  | 400/1000 [29:58<45:00, 4.59 it/s][rank1]:[W5 socket.cpp:4] poll", STORE_TIMEOUT],
    ],
)
def test_a_wait_for_the_rank_that_prepares_the_data(lines):
    cause = cause_of(*lines)
    assert "still loading data" in cause.summary and "preprocess" in cause.fixes[0].text
    assert "--ddp_timeout" in advice(cause)


def test_a_timeout_after_the_data_was_ready_keeps_its_usual_cures():
    cause = cause_of("Map: 100%|######| 1000/1000 [00:02<00:00, 459.00 examples/s]", WATCHDOG)
    assert "never joined" in cause.summary and "preprocess" not in advice(cause)


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        ("RuntimeError: Expected to have finished reduction in the prior iteration", "find_unused_parameters=True"),
        ("RuntimeError: Expected to mark a variable ready only once.", "use_reentrant=False"),
        ("ValueError: Expected more than 1 value per channel when training, got input size", "drop_last=True"),
    ],
)
def test_exceptions_with_a_known_cure(error, cure):
    assert cure in cause_of(traceback(error, "model.py:forward")).fixes[0].full_text
