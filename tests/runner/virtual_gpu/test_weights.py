"""Weights in RAM are counted and not held, and data keeps its values."""

import io
import os

import pytest
import torch
from torch import nn

from preflight.runner.agent import memory
from preflight.runner.agent.substitutes import blanks, device
from tests.runner.virtual_gpu.harness import on_virtual_gpu

MiB, GiB = 2**20, 2**30


def counted():
    return blanks.ledger.counted()


def held():
    return memory.anonymous_bytes() - counted()


def real_disk(path):
    return os.stat(path).st_blocks * 512


def big_layer():
    """1 GiB."""
    return nn.Linear(16384, 16384, bias=False)


@on_virtual_gpu()
def test_a_model_is_counted_while_it_is_in_ram():
    before = held()
    model = nn.Sequential(big_layer(), big_layer())
    assert counted() == 2 * GiB
    model.half()
    assert counted() == GiB
    model.cuda()
    assert (counted(), torch.cuda.memory_allocated()) == (0, GiB)
    copies = [weight.cpu() for weight in model.state_dict().values()]
    assert counted() == GiB and all(map(blanks.is_blank, copies))
    assert held() - before < 64 * MiB


@on_virtual_gpu()
def test_weights_that_a_module_draws_itself_are_counted():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Parameter(torch.randn(16, 4096, 4096) * 0.02)
            self.gate = nn.Parameter(torch.zeros(16, 4096, 4096))
            self.down = nn.init.orthogonal_(big_layer().weight)

    before = held()
    model = Experts()
    assert counted() == 3 * GiB and all(map(blanks.is_blank, model.parameters()))
    assert held() - before < 128 * MiB


@on_virtual_gpu()
def test_a_small_model_and_all_data_keep_their_values():
    assert nn.Linear(1024, 1024)(torch.ones(1024)).std() > 0.1
    assert nn.LazyLinear(1024)(torch.ones(1024)).std() > 0.1
    big_layer()
    table = torch.empty(1024, 1024)
    table.numpy()[:] = 3
    assert nn.Embedding.from_pretrained(table)(torch.tensor(5)).sum() == 3 * 1024
    assert torch.randn(1024, 1024).std() > 0.9
    assert not device.report().invented_reads


@on_virtual_gpu()
def test_what_comes_of_blank_weights_is_invented_and_finite():
    model = big_layer()
    model(torch.ones(2, 16384)).sum().backward()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    assert counted() == 4 * GiB
    assert not device.report().invented_reads
    assert model.weight.isfinite().all() and not model.weight.grad.isnan().float().max()
    assert device.report().invented_reads


@pytest.mark.parametrize("through", ["slices", "indices", "numpy"])
@on_virtual_gpu()
def test_zeros_that_fill_with_data_are_not_counted_twice(through):
    before = memory.anonymous_bytes()
    table = torch.zeros(64, MiB, dtype=torch.uint8)
    assert counted() == 64 * MiB
    row = torch.ones(MiB, dtype=torch.uint8)
    for at in range(32):
        if through == "numpy":
            table.numpy()[at] = 1
        else:
            table[at if through == "slices" else torch.tensor([at])] = row
    assert memory.anonymous_bytes() - before == pytest.approx(64 * MiB, abs=16 * MiB)
    assert table[:, ::4096].sum() == 32 * 256 and not blanks.is_blank(table)


@on_virtual_gpu()
def test_buffers_beyond_this_machine_can_be_allocated_and_forked():
    import numpy

    size = 4 * memory.machine_bytes()
    frames, weights = numpy.zeros(size, numpy.uint8), torch.zeros(size, dtype=torch.uint8)
    frames[-1] = weights[-1] = 7
    assert (frames[-2:].tolist(), weights[-2:].clone().tolist()) == ([0, 7], [0, 7])
    assert counted() == pytest.approx(size, abs=MiB)
    if not (child := os.fork()):
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@on_virtual_gpu()
def test_a_storage_that_is_freed_or_shared_is_no_longer_counted():
    weight = big_layer().weight
    weight.untyped_storage().resize_(0)
    zeros = torch.zeros(8 * MiB).share_memory_()
    assert counted() == 0 and not zeros.any()


@pytest.mark.parametrize("non_blocking", [False, True])
@on_virtual_gpu()
def test_copies_take_as_much_of_the_card_as_those_of_true_weights(non_blocking):
    def peak(weights):
        torch.cuda.reset_peak_memory_stats()
        on_card = torch.empty(2048, 1024, dtype=torch.bfloat16, device="cuda")
        on_card.copy_(weights.t(), non_blocking=non_blocking)
        return torch.cuda.max_memory_allocated()

    blank = blanks.new_blank(8 * MiB).view(torch.float32).view(1024, 2048)
    assert peak(blank) == peak(torch.ones(1024, 2048))


@pytest.mark.parametrize("mmap", [False, True])
@on_virtual_gpu()
def test_torch_saves_weights_as_holes_and_loads_them_as_blank(mmap):
    data = torch.arange(MiB)
    before = held()
    torch.save({"model": big_layer().cuda().state_dict(), "order": data}, "checkpoint.pt")
    assert os.path.getsize("checkpoint.pt") > GiB > 64 * real_disk("checkpoint.pt")
    loaded = torch.load("checkpoint.pt", map_location="cpu", mmap=mmap)
    assert counted() == (0 if mmap else GiB)
    assert blanks.is_blank(loaded["model"]["weight"]) and torch.equal(loaded["order"], data)
    assert held() - before < 64 * MiB


@on_virtual_gpu()
def test_a_true_checkpoint_is_told_from_data_by_its_names():
    blanks.HELD_WEIGHT_BYTES = 0
    states = [{"exp_avg": torch.ones(MiB)} for _ in range(2)]
    file = io.BytesIO()
    torch.save({"model": {"fc.weight": torch.ones(MiB)}, "states": states, "weight": torch.ones(MiB)}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert all(map(blanks.is_blank, [loaded["model"]["fc.weight"], *(one["exp_avg"] for one in loaded["states"])]))
    assert loaded["weight"].sum() == MiB


@on_virtual_gpu()
def test_a_distributed_checkpoint_has_holes_too():
    import torch.distributed.checkpoint as checkpoint

    state, before = big_layer().cuda().state_dict(), held()
    checkpoint.save(state, checkpoint_id="out", no_dist=True)
    assert os.path.getsize("out/__0_0.distcp") > GiB > 64 * real_disk("out/__0_0.distcp")
    checkpoint.load(state, checkpoint_id="out", no_dist=True)
    assert held() - before < 128 * MiB


@on_virtual_gpu(needs=["safetensors"])
def test_safetensors_saves_weights_as_holes_and_still_checks_them():
    from safetensors.torch import load_file, save_file

    weight, data = big_layer().weight.detach().cuda(), torch.arange(MiB)
    save_file({"w": weight, "data": data, "tail": torch.ones(3, dtype=torch.int8)}, "w.safetensors", {"a": "b"})
    assert os.path.getsize("w.safetensors") > GiB > 64 * real_disk("w.safetensors")
    loaded = load_file("w.safetensors")
    assert loaded["w"].shape == weight.shape and blanks.is_blank(loaded["w"])
    assert torch.equal(loaded["data"], data) and loaded["tail"].sum() == 3
    with pytest.raises(RuntimeError, match="share memory"):
        save_file({"a": weight, "b": weight}, "tied.safetensors")


@on_virtual_gpu()
def test_downloaded_weights_show_numpy_nothing_of_what_lay_in_their_place():
    weight = torch.randn(512, 1024, device="cuda", requires_grad=True) * 2
    for _ in range(8):
        torch.full((512, 1024), float("nan"))
        copy = weight.detach().cpu()
        assert blanks.is_blank(copy) and 0 <= copy.numpy().min() <= copy.numpy().max() < 1


@on_virtual_gpu()
def test_a_downloaded_picture_shows_numpy_values_that_vary():
    for side in (256, 1024):
        picture = nn.Conv2d(3, 3, 1).cuda()(torch.ones(1, 3, side, side, device="cuda")).detach().cpu().clamp_(0, 1)
        assert (picture / 2).numpy().std() > 0.05
    assert blanks.is_blank(picture)
