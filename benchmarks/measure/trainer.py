"""A Hugging Face Trainer script: a small GPT-2 with random weights, on random tokens."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


def main():
    config = GPT2Config(vocab_size=4096, n_positions=128, n_embd=256, n_layer=4, n_head=4)
    tokens = torch.randint(config.vocab_size, (4_000, config.n_positions))
    arguments = TrainingArguments(
        tempfile.gettempdir(),
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=4,
        dataloader_num_workers=1,
        max_steps=15,
        save_strategy="no",
        report_to=[],
    )
    samples = [{"input_ids": row, "labels": row} for row in tokens]
    Trainer(GPT2LMHeadModel(config), arguments, train_dataset=samples).train()


if __name__ == "__main__":
    main()
