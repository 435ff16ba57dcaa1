"""Large values that follow from true ones are computed when they are read, and doubt about the rest is local."""

import ctypes

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from preflight.records.units import GiB, MiB
from preflight.runner.agent import blame, hooks
from preflight.runner.agent.substitutes import device
from preflight.runner.agent.substitutes.values import recipes
from tests.runner.virtual_gpu.harness import on_virtual_gpu
from tests.runner.virtual_gpu.steps import WIDTH, layers, train
from tests.runner.virtual_gpu.test_values import unknown


def uses_large_values(place):
    source = torch.rand(200_000, 3, generator=torch.Generator().manual_seed(0))
    points = source.to(place, copy=True)
    source.zero_()
    cells = (points * 50).long()
    before = points.sum(1)
    points[::2] *= 2
    points.add_(points)
    table = torch.eye(112, device=place).repeat(8, 1, 1)
    table[0, :5] = 1
    sorted_points, order = points[:, 0].sort(stable=True)
    return [
        len((cells[:, 0] * 2500 + cells[:, 1] * 50 + cells[:, 2]).unique()),
        int((points > 1).sum()),
        int((before > 1).sum()),
        len(torch.nonzero(table == 0)),
        points.masked_select(points > 3).shape,
        order[:3].tolist(),
        sorted_points[-1].item(),
        torch.add(cells, 1, out=torch.empty_like(cells)).max().item(),
        torch.zeros_like(points[:1].expand(100_000, 3)).add_(1).sum().item(),
    ]


@on_virtual_gpu()
def test_large_values_are_those_of_the_cpu():
    assert uses_large_values("cuda") == uses_large_values("cpu")
    with torch.inference_mode():
        assert uses_large_values("cuda") == uses_large_values("cpu")
    assert not blame.follows_invented_value()
    assert device.report().resident_bytes == 0


@on_virtual_gpu()
def test_what_is_never_read_is_never_computed():
    noise = torch.randn(4096, 4096, device="cuda").exp().cumsum(0)
    weights = nn.Linear(WIDTH, WIDTH, bias=False).cuda()
    pictures = torch.zeros(64, 3, 224, 224).cuda()
    assert device.report().resident_bytes == 0
    del noise, weights, pictures


@on_virtual_gpu()
def test_a_recomputed_pass_draws_the_same_large_mask():
    model, counts = layers(1), []

    def drop_rows(rows):
        kept = rows[torch.rand(len(rows), 64, device="cuda")[:, 0] < 0.3]
        counts.append(len(kept))
        return model(kept)

    checkpoint(drop_rows, unknown(8192, WIDTH), use_reentrant=False).sum().backward()
    assert counts[0] == counts[1] == pytest.approx(0.3 * 8192, rel=0.1)
    assert not device.report().invented_shape_at


@on_virtual_gpu()
def test_a_running_total_does_not_keep_every_batch():
    total = torch.zeros((), device="cuda")
    for step in range(20):
        total += torch.ones(2**18).cuda().sum()
        hooks.step_ends.fire(step, None)
    assert device.report().resident_bytes < 3 * MiB
    assert total.item() == 20 * 2**18


@on_virtual_gpu()
def test_beyond_the_time_allowed_large_values_are_invented_and_small_ones_are_not():
    recipes.STEP_SECONDS = -1
    assert torch.ones(1024, 1024, dtype=torch.bool, device="cuda").tril().sum() == 1024 * 1025 // 2
    assert not blame.follows_invented_value()
    torch.ones(1024, 1024, device="cuda").sum().item()
    assert blame.follows_invented_value()


@on_virtual_gpu()
def test_what_an_unseen_kernel_may_have_written_is_not_true():
    neighbours, scores = torch.full((8,), -1, device="cuda"), torch.zeros(2**20, device="cuda")
    ctypes.CDLL(None).cuLaunchKernel()
    torch.ones(8, device="cuda").gather(0, neighbours)
    assert not device.report().bad_index
    scores.nonzero()
    assert blame.follows_invented_value()


@on_virtual_gpu()
def test_a_small_invented_mask_leaves_only_its_own_tensors_in_doubt():
    def loss_of(model):
        scores = model(torch.randn(64, WIDTH, device="cuda"))
        return scores[scores > 0.5].sum() + model(torch.randn(2**16, WIDTH, device="cuda")).sum()

    assert train(layers(), loss_of).highest.allocated > 2 * GiB
    report = device.report()
    assert report.invented_shape_at and not report.unbounded_at
    assert 0 < report.may_vanish < 8 * MiB and 0 < report.may_grow < 8 * MiB


@pytest.mark.parametrize("through_python", [False, True])
@on_virtual_gpu()
def test_an_invented_selection_may_shrink_to_nothing_or_grow_to_the_whole(through_python):
    rows, counts = 2**15, []

    def loss_of(model):
        chosen = unknown(rows, 1)[:, 0].gt(0.85).nonzero()[:, 0]
        counts.append(len(chosen))
        if through_python:
            return model(torch.randn(len(chosen), WIDTH, device="cuda")).sum()
        return model(torch.randn(rows, WIDTH, device="cuda")[chosen]).sum()

    train(layers(), loss_of)
    report, row_bytes = device.report(), 5 * 4 * WIDTH
    assert counts[0] < rows / 5
    assert report.may_vanish >= counts[0] * row_bytes
    assert 1 <= report.may_grow / ((rows - counts[0]) * row_bytes) < 2


@pytest.mark.parametrize("selects", [False, True])
@on_virtual_gpu()
def test_a_loop_over_an_invented_length_is_followed_only_if_it_selects(selects):
    def loss_of(model):
        tokens, chosen, loss = unknown(512, WIDTH), unknown(512, 16).argmax(1), 0
        for expert in chosen.unique():
            loss = loss + model(tokens[chosen == expert] if selects else tokens).sum()
        return loss

    train(layers(1), loss_of)
    assert (device.report().may_vanish is not None) == selects


def longest_of(durations):
    return max(int(durations.sum(1).max()), 1)


def padded(model):
    frames = longest_of(unknown(4, 4).round().long()) * 256
    return model(torch.zeros(4, frames, WIDTH, device="cuda")).sum()


def cut(model):
    length = unknown(4, 4).argmax().item() + 1
    return model(torch.zeros(4, 4096, WIDTH, device="cuda")[:, :length]).sum()


def ranged(model):
    positions = torch.arange(unknown(4, 4).argmax() + 1, device="cuda")
    return model(positions[:, None].expand(-1, WIDTH).float()).sum()


@pytest.mark.parametrize("loss_of", ["padded", "cut", "ranged"])
@on_virtual_gpu()
def test_an_invented_number_that_becomes_a_size_has_no_bound(loss_of):
    train(layers(1), globals()[loss_of])
    assert "test_large_values.py:" in device.report().unbounded_at


@on_virtual_gpu()
def test_logging_decides_nothing():
    model, history, best, correct = layers(1), [], 0, 0
    print(f"norm {model[0].weight.norm().item()}, {int((model[0].weight != 0).sum())} weights")
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(3):
        labels = torch.randint(WIDTH, (32,), device="cuda")
        scores = model(torch.randn(32, WIDTH, device="cuda"))
        loss = nn.functional.cross_entropy(scores, labels)
        correct += (scores.argmax(1) == labels).sum().item()
        top = scores.topk(5).indices.eq(labels[:, None])[:, :3].sum().item()
        loss.backward()
        history.append((loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 1).item()))
        optimizer.step()
        best = max(best, top)
        print(history[: step + 1], torch.full((2,), best), torch.zeros(len(history)))
    report = device.report()
    assert report.invented_reads and not (report.early_invented_reads or report.unbounded_at)
    assert (report.may_vanish, report.may_grow) == (0, 0)


@on_virtual_gpu()
def test_saving_weights_is_no_reason_for_an_exception():
    model = layers(1)
    train(model, steps=1)
    torch.save(model.state_dict(), "model.pt")
    assert not blame.follows_invented_value()


@on_virtual_gpu()
def test_a_recurrent_layer_leaves_only_its_own_buffers_in_doubt():
    model, tracker = layers(), nn.LSTM(WIDTH, 8).cuda()
    train(model, lambda model: tracker(model(unknown(2**15, WIDTH))[:64])[0].sum())
    assert 0 < device.report().may_grow < device.report().may_vanish < MiB


@on_virtual_gpu("T4")
def test_a_handler_that_only_raises_again_catches_nothing():
    try:
        torch.empty(32 * GiB, dtype=torch.uint8, device="cuda")
    except RuntimeError as error:
        if "out of memory" in str(error):
            print("try a smaller batch")
            raise SystemExit(1) from error
        raise
    assert device.report().ran_out_at and not device.report().catches_out_of_memory
