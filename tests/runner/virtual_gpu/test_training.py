"""What `job.training` is told: indices that are out of range, and weights that get no gradient."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from preflight.runner.agent.observers.gradients import GradientObserver
from preflight.runner.agent.substitutes import device
from tests.runner.virtual_gpu.harness import on_virtual_gpu
from tests.runner.virtual_gpu.test_values import unknown

USES = {
    "cross entropy": lambda ids: functional.cross_entropy(unknown(2, 10), ids),
    "pixels": lambda ids: functional.cross_entropy(
        unknown(2, 10)[..., None, None].expand(-1, -1, 512, 512), ids[:, None, None].repeat(1, 512, 512)
    ),
    "embedding": lambda ids: nn.Embedding(10, 4).cuda()(ids),
    "bag": lambda ids: nn.EmbeddingBag(10, 4).cuda()(ids[None]),
    "gather": lambda ids: unknown(2, 10).gather(-1, ids[:, None]),
    "one hot": lambda ids: functional.one_hot(ids, 10),
    "select": lambda ids: unknown(10, 2).index_select(0, ids),
    "subscript": lambda ids: unknown(2, 10)[:, ids],
}


@pytest.mark.parametrize("use", USES)
@on_virtual_gpu()
def test_an_index_is_out_of_range_only_beyond_the_last(use):
    USES[use](torch.tensor([0, 9]).cuda())
    assert device.report().bad_index is None
    USES[use](torch.tensor([0, 9]).cuda() + 1)
    found = device.report().bad_index
    assert (found.value, found.size, found.is_certain) == (10, 10, True)
    assert "test_training.py:" in found.line


@on_virtual_gpu()
def test_ignored_labels_and_counting_from_the_end_are_in_range():
    scores = unknown(2, 10)
    functional.cross_entropy(scores, torch.tensor([-100, 3]).cuda())
    functional.cross_entropy(scores, torch.tensor([255, 3], dtype=torch.uint8).cuda(), ignore_index=255)
    scores[:, torch.tensor([-10, -1]).cuda()]
    functional.binary_cross_entropy(scores, torch.ones(2, 10).cuda())
    assert device.report().bad_index is None
    functional.cross_entropy(scores, torch.tensor([-1, 3]).cuda())
    assert device.report().bad_index[:2] == ("label", -1)


@on_virtual_gpu()
def test_only_true_values_fail_a_job():
    dist.init_process_group("nccl", rank=0, world_size=2)
    table, received = unknown(4, 4), torch.empty(2, dtype=torch.long, device="cuda")
    table[unknown(4, 4).argmax(1) + 100]
    dist.all_to_all_single(received, torch.tensor([1, 7]).cuda())
    table[received]
    assert device.report().bad_index is None
    table[torch.tensor([table.argmax().item() + 100]).cuda()]
    assert not device.report().bad_index.is_certain


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.pooler = nn.Linear(64, 64), nn.Linear(64, 2), nn.Linear(64, 8)


def account(forward, change=lambda model: model, backward=True):
    observer, model = GradientObserver(), Net().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    model = change(model)
    for step in range(3):
        loss = forward(model, torch.ones(4, 64, device="cuda"), step).sum()
        if backward:
            loss.backward()
        optimizer.step()
        seen = observer.report()
        model.zero_grad()
    return seen


def whole(model, x, step):
    features = model.body(x)
    model.pooler(features)
    return model.head(features)


def with_new_head(model):
    model.head = nn.Linear(64, 3).cuda()
    return model


def without_gradients(model, x, step):
    with torch.no_grad():
        features = model.body(x)
    return model.head(features)


RUNS = {
    "an unused pooler": (lambda: account(whole), ("unused", 2, False)),
    "a late pooler": (
        lambda: account(lambda model, x, step: model.pooler(x) if step == 2 else whole(model, x, step)),
        (None, 0, False),
    ),
    "a body under no_grad": (lambda: account(without_gradients), ("unused", 4, False)),
    "a reentrant checkpoint": (
        lambda: account(lambda model, x, step: model.head(checkpoint(model.body, x, use_reentrant=True))),
        ("checkpoint", 2, False),
    ),
    "a checkpoint": (
        lambda: account(lambda model, x, step: model.head(checkpoint(model.body, x, use_reentrant=False))),
        ("unused", 2, False),
    ),
    "a detached body": (
        lambda: account(lambda model, x, step: model.head(model.body(x).detach())),
        ("detached", 2, False),
    ),
    "a new head": (lambda: account(whole, with_new_head), ("replaced", 2, False)),
    "a copy": (lambda: account(whole, copy.deepcopy), ("replaced", 6, True)),
    "no backward": (lambda: account(whole, backward=False), ("no backward", 6, True)),
}


@pytest.mark.parametrize("name", RUNS)
@on_virtual_gpu()
def test_weights_without_gradients_are_told_apart_by_their_cause(name):
    run, expected = RUNS[name]
    seen = run()
    assert (seen.cause, seen.without, seen.is_wasted) == expected


@on_virtual_gpu()
def test_gradients_that_a_closure_makes_count():
    observer, model = GradientObserver(), nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.step(lambda: model(unknown(4, 4)).sum().backward())
    assert observer.report()[:2] == (2, 0)


@on_virtual_gpu()
def test_watched_weights_can_still_be_swapped():
    observer, model = GradientObserver(), nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD([*model.parameters(), *nn.LazyLinear(4).parameters()])
    model(unknown(4, 4)).sum().backward()
    optimizer.step()
    assert observer.report().without == 0
    torch.__future__.set_swap_module_params_on_conversion(True)
    assert model.half().weight.dtype == torch.float16
