"""The work that the agent records of a step."""

import os
import statistics
import time
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from preflight.runner.agent.observers.work import loading, step
from preflight.runner.events import EvaluationRecorded, StepRecorded
from tests.runner.virtual_gpu.harness import on_virtual_gpu


def listen(steps=3):
    events = []
    step.install(lambda: steps, is_virtual=True, report=events.append)
    return events


def recorded(model, loss_of, steps=3):
    """Train, and return the last record."""
    events = listen(steps)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number in range(steps):
        loss_of(number).backward()
        optimizer.step()
        optimizer.zero_grad()
    return events[-1]


def total(work, field, **wanted):
    matching = (one for one in work.kernels if all(getattr(one, name) == value for name, value in wanted.items()))
    return sum(getattr(one, field) for one in matching)


def on_card(*shape, **options):
    return torch.empty(*shape, device="cuda", **options).normal_()


@on_virtual_gpu()
def test_products_convolutions_and_attention_count_as_in_torch_s_own_counter():
    from torch.utils.flop_counter import FlopCounterMode

    model = nn.ModuleList([nn.Conv2d(8, 64, 3, padding=1), nn.Linear(64, 3 * 64)]).cuda().half()
    images = on_card(4, 8, 32, 32, dtype=torch.half)

    def loss_of(_):
        tokens = model[1](model[0](images).flatten(2).mT).unsqueeze(1)
        return functional.scaled_dot_product_attention(*tokens.chunk(3, -1)).sum()

    work = recorded(model, loss_of).work
    with FlopCounterMode(display=False) as counter:
        loss_of(0).backward()
    assert total(work, "operations", arithmetic="16-bit") == counter.get_total_flops()
    assert total(work, "launches", kind="unknown") == 0


@on_virtual_gpu()
def test_tf32_is_seen_and_weights_do_not_follow_the_batch():
    torch.set_float32_matmul_precision("high")
    model, rows = nn.Linear(512, 256, bias=False).cuda(), on_card(100, 512)
    work = recorded(model, lambda _: model(rows).sum()).work
    assert total(work, "operations", phase="forward", arithmetic="tf32") == 2 * 100 * 512 * 256
    assert total(work, "fixed_traffic", phase="forward", kind="product") == 4 * 512 * 256
    assert total(work, "traffic", phase="optimizer") == 3 * 4 * 512 * 256


@on_virtual_gpu()
def test_steps_of_different_sizes_are_averaged():
    model = nn.Linear(512, 512).cuda()
    record = recorded(model, lambda number: model(on_card(1000 * number + 1000, 512)).sum(), steps=5)
    assert total(record.work, "operations", phase="forward", kind="product") == 2 * 4000 * 512 * 512
    assert 1.4 < record.spread < 5 / 3


@on_virtual_gpu()
def test_of_steps_that_are_alike_only_one_is_recorded():
    events, model = listen(6), nn.Linear(64, 64).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(6):
        model(on_card(1000, 64)).sum().backward()
        optimizer.step()
    assert len(events) == 1


@on_virtual_gpu()
def test_an_evaluation_inside_the_step_is_recorded_apart():
    events, model = listen(), nn.Sequential(nn.Linear(64, 64)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model.train()
        for batch in DataLoader(torch.zeros(8, 64), 8):
            model(batch.cuda()).sum().backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for batch in DataLoader(torch.zeros(96, 64), 32):
                model(batch.cuda())
    evaluation, trained = events
    assert isinstance(evaluation, EvaluationRecorded) and isinstance(trained, StepRecorded)
    assert total(evaluation.work, "operations", kind="product") == 2 * 32 * 64 * 64
    assert total(trained.work, "operations", phase="forward", kind="product") == 2 * 8 * 64 * 64
    assert trained.batches == {"Tensor of 8": 1}


@on_virtual_gpu("H100:4", RANK="0", WORLD_SIZE="4")
def test_collectives_and_ddp_s_gradients_are_counted():
    torch.distributed.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(nn.Linear(256, 256, bias=False).cuda())

    def loss_of(_):
        torch.distributed.all_gather([on_card(1000) for _ in range(4)], on_card(1000))
        return model(on_card(8, 256)).sum()

    found = {(one.kind, one.ranks, one.size) for one in recorded(model, loss_of).work.collectives}
    assert found == {("all-reduce", 4, 4 * 256 * 256), ("gather", 4, 4 * 4000)}


@on_virtual_gpu()
def test_what_cannot_be_priced_is_named():
    model = nn.Linear(64, 64).cuda()

    def loss_of(_):
        filled_by_an_extension = torch.empty(4096, 64, device="cuda")
        return torch.cdist(model(filled_by_an_extension), model.weight.detach(), p=1).sum()

    unknown = {one.name for one in recorded(model, loss_of).work.kernels if one.kind == "unknown"}
    assert unknown == {"_cdist_forward", "_cdist_backward", "an extension's kernels"}


@on_virtual_gpu()
def test_a_cuda_graph_counts_each_time_that_it_is_replayed():
    events, model, rows = listen(), nn.Linear(64, 64).cuda(), on_card(1000, 64)
    optimizer, graph = torch.optim.SGD(model.parameters(), 0.1), torch.cuda.CUDAGraph()
    model(rows)
    with torch.cuda.graph(graph), torch.no_grad():
        model(rows)
    for _ in range(3):
        graph.replay()
        graph.replay()
        optimizer.step()
    assert total(events[-1].work, "operations", kind="product") == 2 * 2 * 1000 * 64 * 64


@on_virtual_gpu(needs=["bitsandbytes"])
def test_a_4_bit_layer_is_a_product():
    import bitsandbytes

    frozen = bitsandbytes.nn.Linear4bit(512, 256, bias=False, compute_dtype=torch.bfloat16).cuda()
    model = nn.LayerNorm(512).cuda().bfloat16()
    work = recorded(model, lambda _: frozen(model(on_card(2048, 512, dtype=torch.bfloat16))).sum()).work
    assert total(work, "operations", arithmetic="16-bit") == 2 * 2 * 2048 * 512 * 256
    assert total(work, "launches", kind="unknown") == 0


@on_virtual_gpu(needs=["triton"])
def test_a_triton_kernel_counts_by_its_tensors():
    global tl
    import triton
    import triton.language as tl

    @triton.jit
    def copy(source, target):
        tl.store(target + tl.program_id(0), tl.load(source + tl.program_id(0)))

    model = nn.Linear(64, 64).cuda()

    def loss_of(_):
        rows = torch.empty(1000, 64, device="cuda")
        copy[(rows.numel(),)](on_card(1000, 64), rows)
        return model(rows).sum()

    work = recorded(model, loss_of).work
    assert total(work, "traffic", kind="fused") == 2 * 4 * 1000 * 64
    assert total(work, "launches", kind="unknown") == 0


@on_virtual_gpu()
def test_a_loader_s_work_and_its_waiting_are_timed_apart():
    class Slow:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            began = time.thread_time()
            while time.thread_time() < began + 0.01:
                pass
            time.sleep(0.02)
            return torch.zeros(1)

    events = []
    loading.send = events.append
    loading.install()
    for _ in zip(range(8), DataLoader(Slow(), 2), strict=False):
        pass
    assert [event.dataset for event in events] == ["Slow of 100"] * loading.TIMED_BATCHES
    assert 0.015 < statistics.median(event.seconds for event in events) < 0.05
    assert max(event.blocked_seconds for event in events) > 0.03 or not os.path.exists("/proc/thread-self/schedstat")


@on_virtual_gpu()
def test_on_a_real_card_the_steady_steps_are_timed():
    events, model = [], nn.Linear(8, 8).cuda()
    clock = iter((10, 13, 20, 24, 30, 39))  # the start and the end of steps 3, 4 and 5
    step.time = SimpleNamespace(perf_counter=clock.__next__)
    step.install(lambda: 5, is_virtual=False, report=events.append)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(7):
        optimizer.step()
    assert (len(events), events[-1].work, events[-1].seconds) == (3, None, 4)
