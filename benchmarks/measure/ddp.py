"""A plain DDP script. Its cache's size shows in no file, and in no flag that preflight knows."""

import argparse
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

FEATURES = 4096


class Frames(Dataset):
    def __init__(self, kind):
        self.kind = kind
        if kind == "objects":
            self.frames = [{"points": [random.random() for _ in range(256)], "id": f"f{n}"} for n in range(18_000)]
        else:
            self.frames = torch.rand(12_000 if kind == "array" else 2_000, FEATURES)

    def __len__(self):
        return len(self.frames)

    def __getitem__(self, index):
        frame = self.frames[index]
        return torch.tensor(frame["points"]).repeat(FEATURES // 256) if self.kind == "objects" else frame


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("kind", choices=("array", "objects", "model"), help="what takes most of the RAM")
    kind = parser.parse_args().kind
    dist.init_process_group("gloo")
    frames = Frames(kind)
    loader = DataLoader(frames, 32 if kind == "model" else 128, sampler=DistributedSampler(frames), num_workers=2)
    width = 2048 if kind == "model" else 32
    layers = [nn.Linear(FEATURES, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, FEATURES)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
