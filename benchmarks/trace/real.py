"""torch's own accounting of a real training step on the CPU."""

from itertools import accumulate

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

CASES = {  # the factory in models.py, one sample's shape, and the batch size
    "cnn": ([3, 64, 64], 32),
    "unet": ([3, 64, 64], 8),
    "transformer": ([128], 16),
    "llama": ([512], 4),
}


def job_of(name):
    shape, batch_size = CASES[name]
    model = {"model.factory": f"benchmarks.trace.models:{name}", "model.input_shape": shape}
    return model | {"train.batch_size": batch_size, "launch.device": "cpu", "optimizer.name": "adamw"}


def real_peak(name):
    """The most that torch's allocator holds over two AdamW steps, with the model, as its profiler reports it."""
    from benchmarks.trace import models

    shape, batch_size = CASES[name]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        model = getattr(models, name)()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            _loss(model, name, (batch_size, *shape)).backward()
            optimizer.step()
            optimizer.zero_grad()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def _loss(model, name, shape):
    if name == "llama":
        tokens = torch.randint(1000, shape)
        return model(tokens, labels=tokens, use_cache=False).loss
    if name == "transformer":
        tokens = torch.randint(1000, shape)
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    output = model(torch.randn(shape))
    return nn.functional.mse_loss(output, torch.randn_like(output))
