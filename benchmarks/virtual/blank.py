"""Writes a checkpoint of zeros that takes no room on disk: python -m benchmarks.virtual.blank FOLDER

The folder holds the model's config.json. This runs in a process of its own, so that the benchmarks stay small.
"""

import json
import sys
from pathlib import Path

import torch
import transformers


def main(folder):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, weight in model.named_parameters():
        start, end = end, end + 2 * weight.numel()
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(folder, "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


if __name__ == "__main__":
    main(sys.argv[1])
