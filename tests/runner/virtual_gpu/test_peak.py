"""What is alive at the peak."""

import copy
import linecache

import pytest
import torch

from preflight.records.units import GiB
from preflight.runner.agent import frames
from preflight.runner.agent.observers.gpu import peak
from tests.runner.virtual_gpu.harness import on_virtual_gpu
from tests.runner.virtual_gpu.steps import LAYER_BYTES, WIDTH, layers, phase, train


@on_virtual_gpu()
def test_there_is_no_peak_before_cuda_starts():
    assert peak.report() is None
    assert not torch.cuda.is_initialized()


@on_virtual_gpu()
def test_each_part_of_the_peak_is_named():
    model = layers()
    average = copy.deepcopy(model).requires_grad_(False)
    report = train(model)
    size = len(average) * LAYER_BYTES
    assert report.highest.phase == "optimizer"
    assert sorted((part.is_trained, part.size) for part in report.highest.models) == [(False, size), (True, size)]
    assert (report.highest.gradients, report.highest.optimizer) == (size, 2 * size)
    assert report.highest.activations < 2048  # the loss
    assert report.highest.allocated == torch.cuda.max_memory_allocated()
    for one in report.peaks:
        parts = (getattr(one, part) for part in ("gradients", "optimizer", "activations", "other"))
        assert one.weights + sum(parts) == one.allocated


@pytest.mark.parametrize("autocast", [False, True])
@on_virtual_gpu()
def test_activations_are_what_grows_with_the_batch(autocast):
    model = layers(16)

    def activations(rows):
        def loss_of(model):
            with torch.autocast("cuda", enabled=autocast):
                return model(torch.randn(rows, WIDTH, device="cuda")).mean()

        return phase(train(model, loss_of), "forward").activations

    small = activations(1024)
    assert activations(8192) == pytest.approx(8 * small, rel=0.02)


@on_virtual_gpu()
def test_a_generators_activations_stay_activations_through_the_discriminators_step():
    generator, critic = layers(16), layers(1)
    optimizers = [torch.optim.AdamW(model.parameters()) for model in (critic, generator)]
    for _ in range(2):
        fake = generator(torch.randn(8192, WIDTH, device="cuda"))
        for optimizer, images in zip(optimizers, (fake.detach(), fake), strict=True):
            critic(images).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    forward = phase(peak.report(), "forward")
    assert forward.activations >= 17 * fake.nbytes
    assert forward.other <= 2 * fake.nbytes


@on_virtual_gpu()
def test_the_line_is_the_users():
    def loss_of(model):
        torch.ones(GiB, device="cuda")  # the peak
        return model(torch.ones(1, WIDTH, device="cuda")).sum()

    path, line = train(layers(), loss_of).highest.line.split(":")
    assert linecache.getline(path, int(line)).endswith("# the peak\n")


@on_virtual_gpu()
def test_the_peak_survives_a_reset_that_the_script_still_sees():
    torch.ones(GiB, device="cuda")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    report = train(layers())
    assert report.highest.allocated == report.reserved == 4 * GiB
    assert 16 * LAYER_BYTES < torch.cuda.max_memory_allocated() < GiB


@on_virtual_gpu()
def test_evaluation_has_a_peak_of_its_own():
    model = layers()
    train(model)
    with torch.no_grad():
        model.eval()(torch.ones(2**17, WIDTH, device="cuda"))
    report = train(model.train())
    assert report.highest.phase == "evaluation"
    assert report.step_peak < GiB < report.highest.activations


@on_virtual_gpu("H100:2")
def test_the_fullest_card_counts():
    held = torch.ones(8, device="cuda:0"), torch.ones(GiB, device="cuda:1")
    assert peak.report().highest.allocated == held[1].nbytes


@on_virtual_gpu()
def test_a_few_frozen_weights_count_with_their_model():
    model = layers()
    model.positions = torch.nn.Parameter(torch.zeros(WIDTH, device="cuda"), requires_grad=False)
    assert [part.is_trained for part in train(model).highest.models] == [True]


@on_virtual_gpu()
def test_a_model_that_no_optimizer_steps_is_frozen():
    teacher, student = layers(2), layers(1)
    weights = {part.is_trained: part.size for part in train(student).highest.models}
    assert weights == {False: len(teacher) * LAYER_BYTES, True: LAYER_BYTES}


def test_a_job_without_code_of_its_own_names_no_line_that_only_passes_the_step_on():
    stack = [("/env/site-packages/accelerate/accelerator.py", 9), ("/env/site-packages/trl/sft.py", 5)]
    assert frames.user_line(stack) == "trl/sft.py:5"
    assert frames.user_line([*stack, ("train.py", 3)]) == "train.py:3"
