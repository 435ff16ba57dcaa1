"""Values are right where they are small, and plausible elsewhere."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from preflight.runner.agent import blame
from preflight.runner.agent.substitutes import device
from tests.runner.virtual_gpu.harness import on_virtual_gpu
from tests.runner.virtual_gpu.steps import WIDTH, layers, train


def unknown(*shape):
    """Values that nobody has computed."""
    return torch.empty(shape, device="cuda")


def uses_values(place):
    lengths = torch.tensor([3, 1, 2], device=place)
    mask = torch.arange(4, device=place) < lengths[:, None]
    table = torch.arange(12.0).view(3, 4).to(place)
    filled = torch.zeros(3, 4, device=place)
    filled[mask] = table[mask] * 2
    filled[1].add_(1)
    filled[filled > 10] = -1
    return [
        table[mask].tolist(),
        table.masked_select(mask).sum().item(),
        filled.t().cpu().tolist(),
        torch.where(mask)[1].tolist(),
        [part.tolist() for part in lengths.repeat_interleave(lengths).unique(return_counts=True)],
        lengths.bincount().tolist(),
        nn.functional.one_hot(lengths).shape,
        bool(mask.all()),
        torch.equal(table, filled),
        torch.cumsum(lengths, 0, out=torch.empty_like(lengths)).tolist(),
    ]


@on_virtual_gpu()
def test_small_values_are_those_of_the_cpu():
    assert uses_values("cuda") == uses_values("cpu")
    with torch.inference_mode():
        assert uses_values("cuda") == uses_values("cpu")
    assert ThreadPoolExecutor().submit(uses_values, "cuda").result() == uses_values("cpu")
    report = device.report()
    assert (report.invented_reads, report.invented_shape_at) == ((), None)


@on_virtual_gpu()
def test_many_small_weights_do_not_crowd_out_a_mask():
    weights = [torch.zeros(2**16, device="cuda") for _ in range(2000)]
    assert device.report().resident_bytes < len(weights) * weights[0].nbytes / 10
    assert torch.ones(2048, 2048, dtype=torch.bool, device="cuda").tril().sum() == 2048 * 2049 // 2


@on_virtual_gpu()
def test_invented_values_look_healthy():
    for tensor in (unknown(8, 8), unknown(1024, 1024), unknown(8192, 8192)):
        assert torch.isfinite(tensor).all() and not torch.isnan(tensor).any()
        assert not (~tensor.isfinite()).any()
        assert math.isfinite((tensor - 1).log().sum().item())
        assert torch.allclose(tensor, tensor.half().float())


@on_virtual_gpu()
def test_invented_values_pass_assertions_and_true_ones_need_not():
    scores = unknown(8, 8)
    assert (scores < 0).all() and (scores > 1).any().item()
    if (scores > 0).any():
        raise ValueError("positive")
    torch.distributions.Categorical(unknown(512, 512).softmax(-1)).log_prob(torch.zeros(512, device="cuda"))
    torch.distributions.Dirichlet(scores).log_prob(scores)
    with pytest.raises(AssertionError):
        assert (torch.ones(8, device="cuda") < 0).all()


@on_virtual_gpu()
def test_a_read_before_training_is_told_from_a_later_one():
    torch.cuda.init()
    nn.Linear(4, 4)(torch.ones(4))
    model = layers(1 if unknown(4, 4).sum().item() > 0 else 2)
    train(model)
    model[0].weight.sum().item()
    report = device.report()
    assert len(report.invented_reads) == 2
    assert report.early_invented_reads == report.invented_reads[:1]


@on_virtual_gpu()
def test_a_score_before_training_decides_nothing_and_a_self_test_may():
    with torch.no_grad():
        scores = unknown(4, 4)
        scores[scores > 0.5].sum().item(), scores.cpu()
        assert (device.report().early_invented_reads, device.report().invented_shape_at) == ((), None)
        is_exact = torch.allclose(scores, scores.half().float())
    assert is_exact and len(device.report().early_invented_reads) == 1


@on_virtual_gpu(needs=["torchmetrics"])
def test_a_metric_leaves_the_shapes_fixed():
    from torchmetrics import Accuracy

    Accuracy("multiclass", num_classes=8).cuda()(unknown(32, 8), torch.ones(32, dtype=torch.long, device="cuda"))
    report = device.report()
    assert (report.early_invented_reads, report.invented_shape_at) == ((), None)


@on_virtual_gpu()
def test_loss_scaling_skips_no_step():
    model, scaler = layers(), torch.amp.GradScaler()
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.autocast("cuda"):
        loss = model(unknown(8, WIDTH)).mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert len(optimizer.state) == 4
    assert scaler.get_scale() == 65536


@on_virtual_gpu()
def test_a_router_spreads_its_tokens_and_does_so_again_when_recomputed():
    router, experts, counts = nn.Linear(WIDTH, 64, device="cuda"), layers(1), []

    def mixture(tokens):
        chosen = router(tokens).softmax(-1).topk(2).indices
        rows = [torch.where(chosen == expert)[0] for expert in range(64)]
        counts.append(list(map(len, rows)))
        return sum(experts(tokens[some]).sum() for some in rows)

    checkpoint(mixture, unknown(4096, WIDTH), use_reentrant=False).backward()
    assert sum(counts[0]) == 2 * 4096
    assert 64 < min(counts[0]) <= max(counts[0]) < 256
    assert counts[0] == counts[1]
    assert device.report().invented_shape_at


@on_virtual_gpu(needs=["torchvision"])
def test_a_detector_keeps_a_plausible_number_of_boxes():
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

    with torch.device("cuda"):
        model = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=3)
        target = {"boxes": torch.tensor([[20.0, 30, 220, 260]]), "labels": torch.tensor([1])}
    report = train(model, lambda model: sum(model([torch.rand(3, 320, 320).cuda()], [target]).values()), steps=1)
    assert report.highest.allocated < 2**30
    assert len(model.eval()([torch.rand(3, 320, 320).cuda()])[0]["boxes"]) <= 100


@on_virtual_gpu()
def test_a_forked_worker_loads_data():
    batches = torch.utils.data.DataLoader(torch.arange(8), 4, num_workers=1, pin_memory=True)
    torch.cuda.init()
    assert [batch.cuda(non_blocking=True).sum().item() for batch in batches] == [6, 22]


@on_virtual_gpu()
def test_an_invented_value_may_be_to_blame_until_a_step_has_ended():
    torch.arange(4, device="cuda").sum().item()
    assert not blame.follows_invented_value()
    unknown(4, 4).sum().item()
    assert blame.follows_invented_value()
    train(layers(1), steps=1)
    assert not blame.follows_invented_value()


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@on_virtual_gpu()
def test_drawing_initial_weights_decides_nothing(place):
    model = nn.Sequential(*(nn.Linear(4096, 4096, device=place) for _ in range(3)))
    for layer in model:
        nn.init.trunc_normal_(layer.weight, std=0.02)
    assert device.report().invented_reads == ()
