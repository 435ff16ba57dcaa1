"""`preflight measure` on the virtual GPU, and on a "real" one, which the virtual GPU plays for preflight too."""

import json
import os
from dataclasses import replace

import pytest

from preflight.runner import virtual_gpu
from tests.measure.scripts import MiB, Run, on_linux, python, torchrun, write_script
from tests.runner.virtual_gpu.harness import cards, cuda_torch
from tests.support import run_preflight

pytestmark = on_linux

GiB = 1024 * MiB
# 256 MiB of weights, and 64 MiB of activations a sample.
WIDE = """
    import argparse, copy
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int)
    batch = parser.parse_args().batch_size
    assert torch.cuda.is_available()
    class Wide(torch.nn.Sequential): pass
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    model = Wide(*(torch.nn.Linear(2048, 2048, bias=False, device="cuda") for _ in range(16)))
    average = copy.deepcopy(model).requires_grad_(False)
    if "RANK" in os.environ:
        dist.init_process_group("nccl")
        torch.distributed.fsdp.fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(100):
        torch.cuda.reset_peak_memory_stats()
        model(torch.ones(batch, 512, 2048, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def as_real(tmp_path, gpus):
    """Variables under which preflight itself finds these cards."""
    (tmp_path / "device").mkdir()
    return virtual_gpu.environment(gpus, str(tmp_path / "device"), base=os.environ)


@cuda_torch
def test_a_batch_that_is_too_large_fails_and_a_second_run_confirms_another(tmp_path):
    write_script(tmp_path, WIDE)
    run = Run(tmp_path, "--gpu=T4", command=python("--batch-size", "400"))

    assert (run.status("memory.gpu"), run.status("job.script")) == ("fail", "pass")
    terms = run.gpu["terms"]
    assert terms["Wide (weights)"] == terms["Wide (frozen)"] == terms["optimizer state"] / 2 == 256 * MiB
    assert 400 * 64 * MiB < terms["activations"] < run.gpu["allocated"] <= run.gpu["reserved"]
    assert "train.py:" in run.gpu["phase"] and "H100" in run.text("memory.gpu")
    fix = run.checks["memory.gpu"]["fixes"][0]
    batch = fix["set"]["train.batch_size"]
    assert "second run" in fix["text"] and f"--batch-size {batch}" in fix["text"] and 140 < batch < 200


@cuda_torch
def test_sharded_ranks_are_followed_and_scale_to_other_counts(tmp_path):
    write_script(tmp_path, "    import torch.distributed.fsdp" + WIDE)
    run = Run(tmp_path, "--gpu=H100:8", "-o", "kept.yaml", command=[*torchrun(8), "--batch-size", "4"])

    assert run.status("memory.gpu") == "pass" and run.value("train.strategy") == "fsdp"
    state = run.gpu["terms"]["optimizer state"]
    assert 512 * MiB / 8 <= state < 512 * MiB / 4 and "NCCL" in run.gpu["terms"]
    assert "the script" in run.host["measured"]
    fewer = run_preflight("--config=kept.yaml", "--gpu=H100", "--nproc=2", "--format=json", cwd=tmp_path)
    assert json.loads(fewer.stdout)["estimates"]["gpu"]["terms"]["optimizer state"] == 4 * state


@cuda_torch
def test_without_a_card_one_is_assumed_and_a_cycle_finds_the_peak_of_evaluation(tmp_path):
    body = """
        model = torch.nn.Sequential(torch.nn.Linear(8, 1)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in DataLoader(range(10**9)):
            model(torch.ones(8, device="cuda")).sum().backward()
            optimizer.step()
        model.eval()
        scores = torch.empty(2**30, device="cuda")
        torch.save(model.state_dict(), "last.pt")
    """
    write_script(tmp_path, body)
    run = Run(tmp_path, "--cycle", "--virtual")

    assert run.gpu["phase"].startswith("evaluation") and run.gpu["allocated"] > 4 * GiB
    assert "--gpu H100" in run.text("job.config") and run.status("memory.gpu") == "pass"


@cuda_torch
def test_a_real_gpu_is_measured_as_it_is(tmp_path):
    write_script(tmp_path, WIDE)
    run = Run(tmp_path, command=python("--batch-size", "4"), env=as_real(tmp_path, cards("A100-40GB")))

    assert run.measured("gpu.virtual") is False and run.status("memory.gpu") == "pass"
    assert run.gpu["terms"]["Wide (weights)"] == 256 * MiB and "CUDA libraries" not in run.host["terms"]


@cuda_torch
@pytest.mark.parametrize(("free", "status"), [(None, "fail"), (2 * GiB, "warn")])
def test_running_out_of_a_real_gpu_fails_unless_others_held_it(tmp_path, free, status):
    # The virtual GPU carries on when it is full, so torch's own cap raises the error.
    write_script(tmp_path, "    torch.cuda.set_per_process_memory_fraction(0.1)" + WIDE)
    gpus = [replace(gpu, free=free or gpu.free) for gpu in cards("T4")]
    run = Run(tmp_path, command=python("--batch-size", "400"), env=as_real(tmp_path, gpus))

    assert run.status("memory.gpu") == run.status("job.script") == status
    assert "--virtual" in run.text("job.script")
    assert status == "warn" or "preflight measure --virtual" in run.text("memory.gpu")


@cuda_torch
def test_bf16_on_a_card_without_it_fails(tmp_path):
    body = """
        if not torch.cuda.is_bf16_supported(including_emulation=False):
            raise ValueError("Your setup doesn't support bf16/gpu.")
    """
    write_script(tmp_path, body)
    run = Run(tmp_path, "--gpu=V100")

    assert run.status("job.script") == "fail" and "fp16" in run.text("job.script")


@cuda_torch
def test_where_shapes_vary_the_batch_that_is_tried_is_one_that_passes(tmp_path):
    write_script(tmp_path, WIDE.replace("batch, 512,", "batch, 512 - 100 * (step % 2),"))
    run = Run(tmp_path, "--gpu=T4", command=python("--batch-size", "150"))

    assert run.status("memory.gpu") == "warn" and "longer batches" in run.text("memory.gpu")
    assert "second run" in run.checks["memory.gpu"]["fixes"][0]["text"]


@cuda_torch
def test_a_compiled_model_with_a_triton_kernel_of_its_own_trains_on_several_ranks(tmp_path):
    body = """
        import triton, triton.language as tl

        @triton.jit
        def fill(target, SIZE: tl.constexpr):
            tl.store(target + tl.arange(0, SIZE), 1.0)

        dist.init_process_group("nccl")
        torch.cuda.set_device(dist.get_rank())
        layers = torch.nn.Sequential(torch.nn.Linear(2048, 2048, bias=False), torch.nn.Tanh()).cuda()
        model = torch.nn.parallel.DistributedDataParallel(torch.compile(layers, fullgraph=True))
        optimizer = torch.optim.AdamW(model.parameters())
        while True:
            batch = torch.empty(8, 2048, device="cuda")
            fill[(1,)](batch, 1024)
            model(batch).sum().backward()
            optimizer.step()
    """
    write_script(tmp_path, body)
    run = Run(tmp_path, "--gpu=L4:2", "--steps=2", command=torchrun(2))

    assert run.status("job.script") == "pass", run.done.stderr
    assert run.gpu["terms"]["Sequential (weights)"] == 16 * MiB
