"""Model files for the tests, and sizing them as a job would."""

import json
import math

from preflight.job.native import read_settings
from preflight.records.spec import JobSpec
from preflight.sizing import size_files
from tests.support import JOB_FILE

TINY_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 100,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
TINY_LLAMA_PARAMETERS = 2 * 100 * 16 + 2 * (4 * 16 * 16 + 3 * 16 * 32 + 2 * 16) + 16


def sizes_of(path, key="model.path", online=False, **keys):
    return size_files(JobSpec(read_settings({key: str(path), **keys}, JOB_FILE)), online)


def sizes_for(keys):
    return size_files(JobSpec(read_settings(keys, JOB_FILE)))


def warnings_of(sizes):
    return "\n".join(f"{note.text}: {note.fix}" for note in sizes.notes if note.fix)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def write_header(path, header, data_bytes):
    """The data is a hole in the file, so it can be of any size."""
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + data_bytes)
    return path


def write_safetensors(path, **shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    return write_header(path, header, end)
