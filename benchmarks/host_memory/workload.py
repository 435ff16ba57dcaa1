"""The training script that is measured. It does what the job file says, in the way that most scripts would."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from examples.train import VisionTransformer

HOLD_SECONDS = 1.0  # at each peak, so that polling cannot miss it


class Cached(torch.utils.data.Dataset):
    def __init__(self, path, dtype):
        if path.suffix == ".npy":
            self.samples = np.load(path)
        elif path.suffix == ".jsonl":
            with path.open() as file:
                self.samples = [json.loads(line) for line in file]
        elif path.suffix == ".json":
            self.samples = json.loads(text := path.read_text())
            hold()  # as in the last instant of `json.load`
            del text
        else:
            self.samples = [np.array(Image.open(file), dtype) for file in sorted(path.glob("*/*.jpg"))]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample = self.samples[index]
        if isinstance(sample, dict):
            return torch.tensor(sample.get("input_ids") or list(sample["text"].encode()[:128]))
        return torch.from_numpy(sample)


def hold():
    dist.barrier()
    time.sleep(HOLD_SECONDS)


def train(model, batches, prepare=lambda batch: batch):
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        model(prepare(batch)).mean().backward()
        optimizer.step()
        if step == len(batches) - 2:
            hold()


def train_on_cache(job):
    dataset = Cached(Path(job["dataset.path"]), job.get("dataset.dtype"))
    workers = job["loader.num_workers"]
    loader = DataLoader(
        dataset,
        job["train.batch_size"],
        sampler=DistributedSampler(dataset),
        num_workers=workers,
        multiprocessing_context=job.get("loader.start_method") if workers else None,
    )
    train(nn.Linear(64, 8), loader, lambda batch: batch.flatten(1)[:, :64].float())


def train_from_checkpoint(job):
    model = VisionTransformer(json.loads(Path(job["model.path"], "config.json").read_text()))
    state = torch.load(job["model.checkpoint"], mmap=job.get("model.load") == "mmap")
    model.load_state_dict(state)
    hold()
    del state
    if "model.trainable_params" in job:
        model.requires_grad_(False).head.requires_grad_(True)
    train(model, torch.rand(4, job["train.batch_size"], 3, 32, 32))


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    dist.init_process_group("gloo")
    (train_on_cache if "dataset.path" in job else train_from_checkpoint)(job)
    dist.destroy_process_group()
