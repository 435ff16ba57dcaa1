"""A small language model, on synthetic tokens. Its steps fit a 24 GB card; its first evaluation, an hour in, does not.

preflight measure --gpu 4090 -- python examples/pretrain.py
"""

import argparse

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY, WIDTH, LAYERS, LENGTH = 50_304, 768, 12, 1024
STEPS, EVALUATE_EVERY = 300_000, 25_000


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, WIDTH // 64, 4 * WIDTH, 0.0, batch_first=True) for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    @torch.autocast("cuda", torch.bfloat16)
    def forward(self, tokens):
        hidden = self.embedding(tokens[:, :-1])
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())


@torch.no_grad()
def evaluate(model, batches):
    model.eval()
    loss = sum(model(tokens.cuda()) for (tokens,) in batches) / len(batches)
    model.train()
    return loss.item()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--evaluation-rows", type=int, default=64)
    args = parser.parse_args()

    with torch.device("cuda"):
        model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4)
    validation = DataLoader(TensorDataset(torch.randint(VOCABULARY, (4096, LENGTH + 1))), args.evaluation_rows)

    for step in range(1, STEPS + 1):
        model(torch.randint(VOCABULARY, (12, LENGTH + 1)).cuda()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % EVALUATE_EVERY == 0:
            print(f"step {step}: loss {evaluate(model, validation):.3f}")
            torch.save(model.state_dict(), f"model-{step}.pt")


if __name__ == "__main__":
    main()
