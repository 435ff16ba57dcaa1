"""Which of several failures is the cause."""

import re

import pytest

from tests.explain.logs import GPU_FULL, PEER_GONE, died, explained, failed, first, ids, raised, steps, table

TIMEOUT = "[rank0]:[E312 ProcessGroupNCCL.cpp:607] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL("
DURING = "\nDuring handling of the above exception, another exception occurred:\n"
STOPPED = (
    "W0312 10:00:00.0 7 torch/distributed/elastic/agent/server/api.py:704] Received 15 death signal, shutting down"
)


def test_the_first_rank_to_fail_is_the_cause():
    log = raised("KeyError: 'x'", 2), raised(GPU_FULL, 0), raised(PEER_GONE, 1), died(1, 0, closed=[1, 2])
    cause, other = explained(*log).causes
    assert (cause.id, cause.rank, cause.certainty, cause.summary) == ("python-error", 2, "certain", "KeyError: 'x'")
    assert (other.id, other.certainty) == ("gpu-oom", "possible")


def test_the_first_attempt_is_the_cause():
    assert ids(failed(-9), raised("RuntimeError: Address already in use"), died(1)) == ["host-oom", "port-in-use"]
    assert ids(raised("ValueError: x", 0), failed(1), steps(), died(-9)) == ["python-error", "host-oom"]


def test_restarts_are_counted():
    assert "4 times" in first(*[failed(-9)] * 3, died(-9)).findings[0]


@pytest.mark.parametrize("rank", [None, 0])
def test_a_kill_explains_what_the_other_ranks_raise(rank):
    cause, *others = explained(raised("RuntimeError: the group broke", rank), died(-9, 1)).causes
    assert (cause.id, cause.rank, cause.certainty, others) == ("host-oom", 1, "likely", [])


def test_a_kill_that_is_only_in_the_table_is_found():
    assert first(raised(PEER_GONE, 0), failed(1, 0), table((1, -9), (0, 1))).rank == 1


def test_the_launchers_own_kills_are_not_causes():
    assert ids(raised("ValueError: x", 0), failed(1, 0, closed=[1]), table((1, -9), (0, 1))) == ["python-error"]
    assert ids(failed(3, 0, closed=[1]), table((1, -9), (0, 3))) == ["exit-code"]


def test_a_crash_while_an_exception_ends_the_rank_is_not_the_cause():
    assert ids(raised("ValueError: x", 0), died(-11, 0)) == ["python-error"]


def test_a_rank_that_exits_without_a_word_is_named():
    cause = first(raised(PEER_GONE, 0), died(3, 1))
    assert (cause.id, cause.rank) == ("exit-code", 1)


@pytest.mark.parametrize("bystander", [(TIMEOUT, died(-6)), (STOPPED,), (raised(PEER_GONE, 0), died(1))])
def test_the_guilty_node_may_come_last(bystander):
    cause = first(*bystander, died(-9, 3, first_rank=8))
    assert (cause.id, cause.rank) == ("host-oom", 11)
    assert ids(*bystander, raised("ValueError: x", 9), died(1, 1)) == ["python-error"]


def test_a_timeout_alone_is_the_cause_of_the_abort():
    assert ids(steps(), TIMEOUT, "terminate called after throwing", died(-6, closed=[1])) == ["nccl"]


def test_a_scheduler_makes_a_kill_certain_or_innocent():
    cause = first(died(-9), "slurmstepd: error: Detected 1 oom_kill event in StepId=4.0.")
    assert (cause.id, cause.certainty, len(cause.quotes)) == ("host-oom", "certain", 2)
    limit = "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2025-01-02T03:04:05 DUE TO TIME LIMIT ***"
    assert ids(STOPPED, limit, "srun: error: n1: task 0: Killed") == ["time-limit"]
    assert ids(STOPPED, "Exit Code:    137") == ["terminated"]
    assert ids("Reason: Evicted", "The node was low on resource: memory.", "Exit Code: 137") == ["host-oom"]
    assert ids("srun: error: n1: task 0: Exited with exit code 1", limit.replace(" DUE TO TIME LIMIT", "")) == [
        "exit-code"
    ]


def test_a_chain_of_exceptions_has_one_cause():
    assert ids(raised(GPU_FULL, top="step"), DURING, raised("RuntimeError: training failed")) == ["gpu-oom"]
    assert ids(raised("KeyError: 0", 0), DURING, raised(GPU_FULL, 0)) == ["gpu-oom"]
    assert ids(raised(PEER_GONE), DURING, raised("RuntimeError: training failed")) == ["peer-lost"]
    assert first(raised("KeyError: 0"), DURING, raised("ValueError: no split")).summary == "ValueError: no split"


def test_a_workers_own_exception_is_the_one_shown():
    wrapper = raised("OSError: Caught OSError in DataLoader worker process 0.", 0)
    original = raised("OSError: image is truncated", 0, "_worker_loop", '"/src/data.py", line 7, in __getitem__')
    cause = first(wrapper, original.replace("Trace", "Original Trace"), died(1))
    assert (cause.summary, cause.doing) == ("OSError: image is truncated", "loading data")
    assert any("data.py" in quote.text for quote in cause.quotes)


@pytest.mark.parametrize("error", [raised("ConnectionError: hub", top="fetch"), raised("ImportError: x"), GPU_FULL])
def test_an_error_that_the_job_outlives_is_no_cause(error):
    clean = explained(steps(), error, steps(start=5))
    assert (clean.causes, clean.dismissed[0].reason) == ((), "the job went on after it")
    assert ids(error, steps(), died(-11)) == ["segfault"]


def test_an_exception_at_the_top_stays_possible_until_the_job_ends_well():
    cause = first(raised(GPU_FULL), steps())
    assert (cause.id, cause.certainty) == ("gpu-oom", "possible")
    assert ids(raised(GPU_FULL), steps(), "Training complete") == []
    assert ids(raised(GPU_FULL), steps(), "Saving model checkpoint to out") == []
    assert ids(raised(GPU_FULL), steps(), died(-11)) == ["segfault"]


def test_a_log_that_is_cut_inside_a_traceback():
    cause = first(steps(), raised("").rstrip())
    assert (cause.id, cause.certainty) == ("python-error", "likely") and "model.py" in cause.quotes[0].text
    assert ids(died(-9), raised("").rstrip()) == ["host-oom"]


def test_advice_is_no_failure():
    advice = "Tip: if you see CUDA out of memory, lower --batch"
    assert (ids(advice), ids(advice, raised("KeyError: 1"))) == ([], ["python-error"])


@pytest.mark.parametrize(
    ("line", "id"),
    [
        ("/env/bin/python: No module named trainer", "python-error"),
        ("job.sh: line 4: torchrun: command not found", "exit-code"),
        (
            raised("RuntimeError: object on a CUDA device but torch.cuda.is_available() is False."),
            "driver",
        ),
    ],
)
def test_a_launch_that_never_began(line, id):
    assert ids("job.sh: line 2: module: command not found", line) == [id]


def test_a_log_that_ends_in_steps_has_outlived_a_message():
    assert ids(GPU_FULL, steps(2)) == []


def test_an_exception_that_is_only_in_the_launchers_table():
    cause = first(died(1, 1), "  traceback : " + raised("KeyError: 1", top="wrapper"))
    assert (cause.summary, cause.rank) == ("KeyError: 1", 1)


def test_a_handled_exception_gives_way_to_the_fatal_one():
    assert first(raised("OSError: no cache", top="fetch"), raised("KeyError: 1")).summary == "KeyError: 1"


def test_done_clears_only_what_was_handled():
    assert ids(raised("OSError: no cache", top="fetch"), "Training complete") == []
    assert ids(raised("OSError: no data"), "Done") == ["python-error"]
    assert ids("Error executing job with overrides: []", raised("KeyError: 1", top="main"), "Done") == ["python-error"]


def test_other_ranks_may_run_on_after_the_exception():
    assert ids(raised("ValueError: x"), steps(), died(1)) == ["python-error"]
    assert ids(raised("ValueError: x", 1), steps()) == ["python-error"]


def test_bars_that_close_after_a_crash_prove_nothing():
    bars = [f"  3%|#   | 30/1000 [00:1{rank}<09:00,  2.0{rank}it/s]" for rank in range(8)]
    assert ids(raised(GPU_FULL), *bars, "wandb: train/epoch 1", "wandb: train/loss 2") == ["gpu-oom"]


def test_code_that_a_traceback_quotes_is_no_evidence():
    log = raised("KeyError: 1").replace("out = layer(x)", 'if "CUDA out of memory" in known[str(e)]:')
    assert ids(log) == ids(re.sub(r"(?m)^ +", "", log)) == ["python-error"]


def test_a_warning_bears_out_its_own_cause():
    warning = (
        "UserWarning: RTX 5090 with CUDA capability sm_120 is not compatible with the current PyTorch installation"
    )
    cause = first(warning, raised("RuntimeError: CUDA error: no kernel image is available for execution"))
    assert "sm_120" in cause.quotes[0].text


def test_a_harmless_warning_is_set_aside():
    result = explained("UserWarning: tinycudann was built for lower compute capability (70)", "optixutils", died(-11))
    assert "tinycudann" in result.dismissed[0].quote.text and "tinycudann" not in str(result.causes)
    assert "NVIDIA_DRIVER_CAPABILITIES" in result.causes[0].fixes[0].paste


def test_faulthandlers_innermost_frame_is_quoted():
    frames = '  File "/src/ops.py", line 3 in trace', '  File "/src/train.py", line 9 in <module>'
    cause = first("Fatal Python error: Segmentation fault", "Current thread 0x7f (most recent call first):", *frames)
    assert "ops.py" in cause.quotes[1].text


def test_fragmentation_is_blamed_only_when_it_is_large():
    def cure(unused):
        return first(f"{GPU_FULL}, and {unused} is reserved by PyTorch but unallocated.").fixes[0].paste

    assert "expandable_segments" in cure("9.10 GiB") and "expandable_segments" not in cure("91.00 MiB")


@pytest.mark.parametrize(
    ("output", "doing"),
    [
        ("Loading Dataset ...\nheight 2.1, pitch 0.0", "loading data"),
        ("Loading checkpoint shards:  50%|#####     | 1/2 [00:09<00:09,  9.1s/it]", "loading weights"),
        ("Loading data\nLoad weights from pretrained checkpoint", "loading weights"),
        ("Map (num_proc=8):  12%|#   | 120/1000 [00:01<00:09]", "loading data"),
        ("Loading weights\n" + steps(), "training"),
        (steps() + "\nSaving model checkpoint to out/checkpoint-500", "saving a checkpoint"),
        ("hello", None),
    ],
)
def test_what_the_job_was_doing(output, doing):
    cause = first(output, raised(PEER_GONE, 0), died(-9, 1))
    assert (cause.doing, cause.last_output.text) == (doing, output.split("\n")[-1])
