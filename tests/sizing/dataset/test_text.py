"""Formats that are parsed into Python objects, against what Python really allocates for them."""

import csv
import json
import random

import pytest

from preflight.sizing.dataset.objects import POINTER_BYTES, allocated, measure
from tests.sizing.dataset.samples import RECORDS, as_lines, held_by, records, sentence, size_of, why_unsized


def assert_close(size, load, samples=0.15):
    held, loaded = held_by(load)
    assert size.low_bytes <= held <= size.high_bytes
    assert size.ram_bytes == pytest.approx(held, rel=0.15)  # tracemalloc leaves out the allocator's rounding
    assert size.samples == pytest.approx(len(loaded), rel=samples)


@pytest.mark.parametrize("kind", RECORDS)
def test_jsonl(tmp_path, kind):
    path = tmp_path / "train.jsonl"
    path.write_text(as_lines(records(kind)))
    assert_close(size_of(path), lambda: [json.loads(line) for line in path.read_text().splitlines()])


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("kind", RECORDS)
def test_one_json_document(tmp_path, kind, indent):
    path = tmp_path / "train.json"
    path.write_text(json.dumps(records(kind), indent=indent))
    size = size_of(path)
    assert_close(size, lambda: json.loads(path.read_text()), samples=0.5 if kind == "long tail" else 0.15)
    assert size.parse_bytes == pytest.approx(path.stat().st_size, rel=0.01)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: {"info": {"year": 2017}, "images": rows[:500], "annotations": rows[500:]},
        lambda rows: {f"frame-{number}": row for number, row in enumerate(rows)},
        lambda rows: [[box["box"] for box in row["boxes"]] for row in rows],
        lambda rows: [json.dumps(row) for row in rows],
    ],
    ids=["sections", "keyed", "bare numbers", "JSON in strings"],
)
def test_json_of_other_layouts(tmp_path, wrap):
    path = tmp_path / "labels.json"
    path.write_text(json.dumps(wrap(records("boxes"))))
    size, (held, _) = size_of(path), held_by(lambda: json.loads(path.read_text()))
    assert size.low_bytes <= held <= size.high_bytes
    assert size.ram_bytes == pytest.approx(held, rel=0.25)  # a float of 24 bytes takes 32


def test_lines_under_the_suffix_json(tmp_path):
    for name in ("a.json", "a.jsonl"):
        (tmp_path / name).write_text(as_lines(records("text")))
    assert size_of(tmp_path / "a.json").ram_bytes == pytest.approx(size_of(tmp_path / "a.jsonl").ram_bytes, rel=0.05)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-16", "\r\n"), ("utf-8", "\r\n")])
def test_however_it_was_saved(tmp_path, encoding, newline):
    rows = records("text")
    (tmp_path / "plain.jsonl").write_text(as_lines(rows))
    (tmp_path / "odd.jsonl").write_text(as_lines(rows), encoding=encoding, newline=newline)
    plain, odd = size_of(tmp_path / "plain.jsonl"), size_of(tmp_path / "odd.jsonl")
    assert odd.ram_bytes == pytest.approx(plain.ram_bytes, rel=0.05)


def test_the_sample_covers_the_whole_file_and_its_error_widens_the_range(tmp_path):
    even, mixed = tmp_path / "even.jsonl", tmp_path / "mixed.jsonl"
    even.write_text(as_lines(records("tokens")))
    mixed.write_text(as_lines(records("text") + records("tokens")))
    assert_close(size_of(mixed), lambda: [json.loads(line) for line in mixed.read_text().splitlines()])
    assert size_of(even).error < 0.02 < size_of(mixed).error


def test_a_small_file_is_counted_exactly_and_may_be_cut_short(tmp_path):
    path = tmp_path / "train.jsonl"
    path.write_text(as_lines(records("text", 50)) + '\n{"id": 50, "te')
    assert (size_of(path).samples, size_of(path).error) == (50, 0)


def test_shards_of_unequal_size(tmp_path):
    for number, count in enumerate([3000, 10, 400]):
        (tmp_path / f"part-{number}.jsonl").write_text(as_lines(records("chat", count)))
    lines = [line for path in tmp_path.iterdir() for line in path.read_text().splitlines()]
    assert_close(size_of(tmp_path), lambda: list(map(json.loads, lines)))


@pytest.mark.parametrize(("files", "rows"), [(1000, 3), (20, 700)], ids=["small", "large"])
def test_a_json_file_for_each_sample(tmp_path, files, rows):
    text = json.dumps({"lanes": records("boxes", rows)})
    for number in range(files):
        (tmp_path / f"{number}.json").write_text(text)
    assert_close(size_of(tmp_path), lambda: [json.loads(text) for _ in range(files)], samples=0.01)


def test_lines_of_text(tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_text("".join(row["text"] + "\n" for row in records("text")))
    size = size_of(path)
    assert_close(size, lambda: path.read_text().splitlines())
    assert size.low_bytes <= path.stat().st_size  # as one string


def test_text_without_line_ends(tmp_path):
    path = tmp_path / "text8.txt"
    path.write_text("a few words " * 1_000_000)
    assert size_of(path).ram_bytes == pytest.approx(12_000_000, rel=0.01)


@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
def test_csv_with_cells_of_several_lines(tmp_path, delimiter):
    path, chance = tmp_path / "reviews.csv", random.Random(1)
    with path.open("w", newline="") as file:
        rows = [
            [number, f'"{sentence(chance, 9)}",\n{sentence(chance, 20)}', chance.random()] for number in range(5000)
        ]
        csv.writer(file, delimiter=delimiter).writerows([["id", "review", "score"], *rows])
    with path.open(newline="") as file:
        assert_close(size_of(path), lambda: list(csv.reader(file, delimiter=delimiter)))


def test_a_csv_of_numbers_may_be_packed(tmp_path):
    path, chance = tmp_path / "table.csv", random.Random(1)
    path.write_text("".join(",".join(f"{chance.random():.4f}" for _ in range(20)) + "\n" for _ in range(5000)))
    size = size_of(path)
    assert size.values == pytest.approx(100_000, rel=0.02)
    assert size.low_bytes <= 100_000 * 4


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.jsonl", b"not json\n" * 9, "not valid JSON"),
        ("a.jsonl", b"[" * 200_000, "not valid JSON"),
        ("a.jsonl", b'"' + b"x" * 20_000_000, "a line is longer than"),
        ("a.json", b"[" * 6_000_000, "not valid JSON"),
        ("a.json", b"<html>" * 100_000, "not valid JSON"),
        ("a.csv", b"PK\3\4\0\0" * 99, "not a text file"),
        ("a.jsonl", b"\n\n", "no samples"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_parsed_is_unknown(tmp_path, name, content, reason):
    (tmp_path / name).write_bytes(content)
    assert reason in why_unsized(tmp_path / name)


@pytest.mark.parametrize("values", [[n / 3 for n in range(40)], list(range(200, 300)), [-100, 7, 2**70] * 9])
def test_a_long_list_of_numbers_costs_what_its_items_do_one_by_one(values):
    whole, items = measure([values], 1), measure(values, 1)
    assert whole.values == len(values)
    assert whole.ram - allocated(values) - POINTER_BYTES == items.ram - len(values) * POINTER_BYTES
