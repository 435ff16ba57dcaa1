"""Trains a small vision transformer on made-up images, with DDP on GPUs or on the CPU.

torchrun --standalone --nproc-per-node 2 examples/train.py
"""

import argparse
import json
import os
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import yaml
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

HERE = Path(__file__).parent


class VisionTransformer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, patch = config["hidden_size"], config["patch_size"]
        self.patches = nn.Conv2d(config["num_channels"], width, patch, stride=patch)
        self.summary = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, (config["image_size"] // patch) ** 2 + 1, width))
        shape = (width, config["num_attention_heads"], config["intermediate_size"])
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(*shape, **options) for _ in range(config["num_hidden_layers"]))
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, config["num_labels"]))

    def forward(self, images):
        tokens = self.patches(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.summary.expand(len(tokens), -1, -1), tokens], dim=1)
        return self.head(self.layers(tokens + self.positions)[:, 0])


def make_dataset(samples, shape, classes):
    """Noise whose brightness tells its class. Every rank makes, and keeps, all of it."""
    chance = torch.Generator().manual_seed(0)
    labels = torch.randint(classes, (samples,), generator=chance)
    images = torch.randint(128, (samples, *shape), generator=chance, dtype=torch.uint8)
    images += (labels * (128 // classes)).byte().view(-1, 1, 1, 1)
    return TensorDataset(images, labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--config", type=Path, default=HERE / "train.yaml")
    parser.add_argument("--steps", type=int, default=100, help="end each epoch after this many steps")
    args = parser.parse_args()
    job = yaml.safe_load(args.config.read_text())
    config = json.loads((args.config.parent / job["model"]["path"] / "config.json").read_text())

    device = torch.device("cpu")
    if job["launch"]["device"] != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    dataset = make_dataset(job["dataset"]["samples"], job["dataset"]["sample_shape"], config["num_labels"])
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, job["train"]["batch_size"], sampler=sampler, num_workers=job["loader"]["num_workers"])
    model = nn.parallel.DistributedDataParallel(VisionTransformer(config).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    for epoch in range(job["train"]["epochs"]):
        sampler.set_epoch(epoch)
        for step, (images, labels) in enumerate(islice(loader, args.steps)):
            loss = nn.functional.cross_entropy(model(images.to(device) / 128 - 1), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 10 == 0 and dist.get_rank() == 0:
                print(f"epoch {epoch}  step {step:3}  loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
