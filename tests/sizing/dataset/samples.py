"""Writing small datasets, and sizing them as a job that caches them would."""

import json
import random
import tracemalloc

from preflight.job.native import read_settings
from preflight.records.spec import JobSpec
from preflight.sizing.dataset import size_dataset
from tests.support import JOB_FILE

WORDS = ["the", "rank", "loads", "every", "sample", "into", "memory", "before", "training", "starts"]


def sized(path, **keys):
    """The size or None, and the text of the notes."""
    job = {"dataset": {"path": str(path), "cache": "ram", **keys}}
    size, notes = size_dataset(JobSpec(read_settings(job, JOB_FILE), sources=(JOB_FILE,)))
    assert all(note.fix for note in notes)
    return size, "\n".join(note.text for note in notes)


def size_of(path, **keys):
    size, notes = sized(path, **keys)
    assert not notes
    return size


def why_unsized(path):
    size, notes = sized(path)
    assert size is None
    return notes


def held_by(load):
    """What Python really allocates for the result."""
    tracemalloc.start()
    try:
        result = load()
        return tracemalloc.get_traced_memory()[0], result
    finally:
        tracemalloc.stop()


def sentence(chance, words):
    return " ".join(chance.choices(WORDS, k=words))


RECORDS = {
    "text": lambda chance, number: {"id": number, "text": sentence(chance, chance.randint(20, 300))},
    "emoji": lambda chance, number: {"text": sentence(chance, 150) + "🙂" * (chance.random() < 0.5)},
    "chat": lambda chance, number: {"turns": [{"role": "user", "content": sentence(chance, 30)} for _ in range(4)]},
    "tokens": lambda chance, number: {"input_ids": [chance.randrange(50_000) for _ in range(128)]},
    "boxes": lambda chance, number: {"boxes": [{"box": [chance.random() for _ in range(4)], "label": 3}] * 5},
    "growing": lambda chance, number: {"text": sentence(chance, 1 + number // 5)},
    "long tail": lambda chance, number: {"text": sentence(chance, min(50_000, int(30 * chance.paretovariate(1.2))))},
}


def records(kind, count=2000):
    chance = random.Random(1)
    return [RECORDS[kind](chance, number) for number in range(count)]


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
