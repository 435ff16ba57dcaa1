"""A GAN that upscales images, on synthetic data. No formula could size it: it holds four models and steps two.

preflight measure --gpu 4090 -- python examples/upscaler.py --batch-size 32
"""

import argparse
import copy
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

SIZE = 256
SCALE = 4


def convolutions(*widths, stride=1):
    layers = []
    for before, after in pairwise(widths):
        layers += [nn.Conv2d(before, after, 3, stride, padding=1), nn.LeakyReLU(0.2)]
    return layers


class Generator(nn.Sequential):
    def __init__(self):
        super().__init__(*convolutions(3, *[768] * 24), nn.Conv2d(768, 3 * SCALE**2, 1), nn.PixelShuffle(SCALE))


class Discriminator(nn.Sequential):
    def __init__(self):
        super().__init__(*convolutions(3, 128, 256, 512, 1024, 2048, stride=2), nn.Conv2d(2048, 1, 1))


class PerceptualEncoder(nn.Sequential):
    def __init__(self):
        super().__init__(*convolutions(3, 128, 128), *convolutions(128, 512, 1024, 2048, 2048, stride=2))


class Photos(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return torch.rand(3, SIZE, SIZE)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=32)
    args = parser.parse_args()

    with torch.device("cuda"):
        generator, discriminator = Generator(), Discriminator()
        encoder = PerceptualEncoder().requires_grad_(False)
    average = copy.deepcopy(generator).requires_grad_(False)
    generator_optimizer = torch.optim.AdamW(generator.parameters(), 1e-4)
    discriminator_optimizer = torch.optim.AdamW(discriminator.parameters(), 1e-4)

    for photos in DataLoader(Photos(), args.batch_size, num_workers=2):
        real = photos.cuda()
        fake = generator(functional.avg_pool2d(real, SCALE))

        discriminator_optimizer.zero_grad()
        functional.softplus(discriminator(fake.detach()) - discriminator(real)).mean().backward()
        discriminator_optimizer.step()

        generator_optimizer.zero_grad()
        loss = functional.l1_loss(encoder(fake), encoder(real)) - 0.1 * discriminator(fake).mean()
        loss.backward()
        generator_optimizer.step()

        with torch.no_grad():
            for kept, weight in zip(average.parameters(), generator.parameters(), strict=True):
                kept.lerp_(weight, 0.001)


if __name__ == "__main__":
    main()
