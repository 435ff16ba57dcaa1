"""A training loop for tests that run on the virtual GPU."""

import torch
from torch import nn

from preflight.runner.agent.observers.gpu import peak

WIDTH = 2048
LAYER_BYTES = 4 * WIDTH * WIDTH


def layers(count=4):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False, device="cuda") for _ in range(count)))


def train(model, loss_of=None, optimizer=None, steps=2, rows=512):
    """Return the report of the peaks."""
    optimizer = optimizer or torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    for _ in range(steps):
        loss = loss_of(model) if loss_of else model(torch.randn(rows, WIDTH, device="cuda")).float().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return peak.report()


def phase(report, name):
    return next(one for one in report.peaks if one.phase == name)
