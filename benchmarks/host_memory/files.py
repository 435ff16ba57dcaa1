"""The made-up datasets and the checkpoint, each written when a case first names it."""

import json
import random
from pathlib import Path

import numpy as np
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"
WIDTH = 768


def _array(path):
    np.save(path, np.ones((25_000, 3, 32, 32), "float32"))


def _images(path):
    for label in range(10):
        (path / str(label)).mkdir(parents=True)
        for number in range(150):
            Image.new("RGB", (192, 192), (number, label, 0)).save(path / str(label) / f"{number}.jpg")


def _texts():
    chance = random.Random(0)
    return ({"id": number, "text": "word " * chance.randint(40, 360)} for number in range(120_000))


def _tokens():
    chance = random.Random(0)
    return ({"input_ids": chance.choices(range(50_000), k=256)} for _ in range(20_000))


def _lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _config():
    small = json.loads((EXAMPLES / "vit" / "config.json").read_text())
    return small | {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 10}


def _model(path):
    path.mkdir()
    (path / "config.json").write_text(json.dumps(_config()))


def _checkpoint(path):
    import torch

    from examples.train import VisionTransformer

    torch.save(VisionTransformer(_config()).state_dict(), path)


WRITERS = {
    "array.npy": _array,
    "images": _images,
    "text.jsonl": lambda path: _lines(path, _texts()),
    "tokens.jsonl": lambda path: _lines(path, _tokens()),
    "text.json": lambda path: path.write_text(json.dumps(list(_texts()))),
    "vit": _model,
    "vit.pt": _checkpoint,
}


def written(folder, name):
    path = folder / name
    if not path.exists():
        WRITERS[name](path)
    return str(path)
