"""Operators and libraries that need answers of their own."""

import os

import pytest
import torch
from torch import nn

from preflight.runner.agent.substitutes import device
from tests.runner.virtual_gpu.harness import cards, on_virtual_gpu
from tests.runner.virtual_gpu.steps import LAYER_BYTES, WIDTH, layers, phase, train


def large(*shape, **options):
    return torch.randn(*shape, device="cuda", requires_grad=True, **options)


def ones(*shape):
    return torch.ones(*shape, dtype=torch.long, device="cuda")


def sparse_product():
    matrix = torch.eye(600).to_sparse().cuda()
    return torch.sparse.mm(matrix, large(600, 600))


OPERATORS = {
    "convolution": lambda: nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).cuda()(large(4, 8, 64, 64)),
    "transposed": lambda: nn.ConvTranspose3d(4, 4, 3).cuda()(large(2, 4, 32, 32, 32)),
    "lstm": lambda: nn.LSTM(64, 96, 2, dropout=0.1, bidirectional=True, proj_size=32).cuda()(large(128, 16, 64))[0],
    "gru": lambda: nn.GRU(64, 96, 2).cuda()(large(128, 16, 64))[0],
    "embedding": lambda: nn.Embedding(4096, 64).cuda()(ones(8, 1024)),
    "jit": lambda: large(512, 512).erfinv(),
    "fft": lambda: torch.fft.irfft2(torch.fft.rfft2(large(512, 512))),
    "qr": lambda: torch.linalg.qr(large(512, 512))[0],
    "svd": lambda: torch.linalg.svd(large(512, 512))[1],
    "eigh": lambda: torch.linalg.eigh(large(512, 512))[0],
    "inverse": lambda: torch.linalg.inv(large(8, 128, 128)),
    "cholesky": lambda: torch.linalg.cholesky(large(512, 512)),
    "sort": lambda: large(2**20).sort()[0].cumsum(0),
    "grid": lambda: nn.functional.grid_sample(large(2, 8, 96, 96), large(2, 96, 96, 2), align_corners=True),
    "ctc": lambda: nn.functional.ctc_loss(large(200, 8, 64), ones(8, 20), ones(8) * 200, ones(8) * 20),
    "sample": lambda: large(8, 50000).softmax(-1).multinomial(1) * large(1),
    "sparse": sparse_product,
}


@pytest.mark.parametrize("name", OPERATORS)
@on_virtual_gpu()
def test_an_operator_runs_forward_and_backward(name):
    loss = OPERATORS[name]().sum()
    loss.backward()
    assert loss.is_cuda and loss.isfinite()


@on_virtual_gpu([*cards("L4"), *cards("V100"), *cards("T4"), *cards("B200")])
def test_sorting_works_on_cards_that_torch_has_no_code_of_their_own_for():
    for card in range(torch.cuda.device_count()):
        with torch.cuda.device(card):
            large(64, 64)[ones(64)].sum().backward()
            large(2**20).sort()[0].cumsum(0)


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@on_virtual_gpu()
def test_fused_attention_keeps_no_scores(backend):
    query = large(1, 8, 8192, 64, dtype=torch.bfloat16)
    with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend)):
        nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True).sum().backward()
    assert torch.cuda.max_memory_allocated() < 8 * 8192 * 8192 / 4


@on_virtual_gpu()
def test_a_recurrent_network_says_that_its_buffers_are_a_guess():
    model = nn.LSTM(64, 64).cuda()
    assert train(model, lambda model: model(large(8, 8, 64))[0].sum()).cudnn == "recurrent"
    assert device.report().has_guessed_sizes


@on_virtual_gpu()
def test_a_cuda_graph_is_captured():
    model, batch, graph = layers(), torch.ones(512, WIDTH, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        result = model(batch)
    graph.replay()
    assert result.shape == batch.shape


@on_virtual_gpu()
def test_the_profiler_runs_without_a_fault():
    with torch.profiler.profile() as profile:
        large(512, 512).sin()
    assert "aten::sin" in [event.key for event in profile.key_averages()]


@on_virtual_gpu(needs=["triton"])
def test_a_compiled_model_is_fused_and_keeps_its_caches_to_itself():
    model = nn.Sequential(layers(1), *(nn.Tanh() for _ in range(12)))
    activation_bytes = 4 * 16384 * WIDTH
    report = train(torch.compile(model, fullgraph=True), rows=16384)
    assert 2 * activation_bytes < phase(report, "forward").activations < 6 * activation_bytes
    assert os.listdir("triton") and os.listdir("inductor")


@on_virtual_gpu(needs=["bitsandbytes"])
def test_quantized_weights_and_a_paged_optimizer():
    import bitsandbytes as bnb

    frozen = bnb.nn.Linear4bit(WIDTH, WIDTH, bias=False, quant_type="nf4").cuda()
    model = nn.Sequential(layers(1), frozen)
    report = train(model, optimizer=bnb.optim.PagedAdamW8bit(model[0].parameters()))
    assert report.highest.weights - LAYER_BYTES == pytest.approx(LAYER_BYTES / 8, rel=0.15)
    assert device.report().host_bytes == 2 * WIDTH * WIDTH
    assert report.highest.optimizer < WIDTH * WIDTH / 8


@on_virtual_gpu()
def test_a_network_can_be_traced_as_tensorboards_add_graph_does():
    blocks = [nn.Conv2d(3, 64, 3, padding=1), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64)]
    traced = torch.jit.trace(nn.Sequential(*blocks).cuda().eval(), torch.zeros(1, 3, 32, 32).cuda())
    assert str(traced.inlined_graph).count("aten::_convolution") == 2
