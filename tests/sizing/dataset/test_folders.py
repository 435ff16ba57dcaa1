"""Finding and counting a dataset's files."""

import os
import threading

import pytest

from preflight.sizing import dataset
from preflight.sizing.dataset import listing
from tests.sizing.dataset.samples import as_lines, records, size_of, sized, why_unsized
from tests.support import text_of, verdicts

IMAGE = b"P6 10 10 255\n" + bytes(300)


def write(root, *names, content=IMAGE):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("", 5), ("train", 3), ("train/?.ppm", 1), ("*/*.ppm", 3), ("**/a*.ppm", 3), ("t*", 3), ("**", 5), ("v[1]", 1)],
)
def test_folders_and_globs(tmp_path, pattern, count):
    write(tmp_path, "a.ppm", "train/a.ppm", "train/cats/a2.ppm", "train/cats.ppm/b.PPM", "v[1]/b.ppm")
    write(tmp_path, ".cache/a.ppm", "train/._a.ppm", "__MACOSX/a.ppm")
    assert size_of(tmp_path / pattern).samples == count


def test_a_large_folder_is_counted_exactly_and_sampled_evenly(tmp_path):
    write(tmp_path, *(f"{number}.ppm" for number in range(3000)), *(f"{number}.txt" for number in range(1000)))
    kinds = listing.list_files(str(tmp_path), listing.Pattern(), lambda: False).kinds
    assert {suffix: kind.files for suffix, kind in kinds.items()} == {"ppm": 3000, "txt": 1000}
    order = [entry.path for entry in os.scandir(tmp_path) if entry.name.endswith(".ppm")]
    assert len(set(kinds["ppm"].paths)) == listing.SAMPLED_FILES
    assert 0.4 < len({*order[:1500]} & {*kinds["ppm"].paths}) / listing.SAMPLED_FILES < 0.6


def test_of_very_many_folders_only_some_are_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "ENOUGH_ENTRIES", 100)
    names = [f"{folder}/{number}.ppm" for folder in range(400) for number in range(1 + folder % 5)]
    write(tmp_path, *names)
    size = size_of(tmp_path)
    assert size.error > 0
    assert size.low_bytes <= len(names) * 300 <= size.ram_bytes * (1 + size.error)


def test_of_images_and_labels_either_or_both_may_be_cached(tmp_path):
    write(tmp_path, *(f"images/{number}.ppm" for number in range(500)))
    write(tmp_path, "labels/all.jsonl", content=as_lines(records("boxes", 500)).encode())
    images, labels, both = (size_of(tmp_path / name) for name in ("images", "labels", ""))
    assert (both.low_bytes, both.ram_bytes) == (images.low_bytes, labels.ram_bytes)
    assert both.high_bytes == images.high_bytes + labels.high_bytes


def test_a_readme_changes_nothing(tmp_path):
    write(tmp_path, *(f"{number}.ppm" for number in range(100)))
    before = size_of(tmp_path)
    write(tmp_path, "README.md", "classes.txt", content=b"cats\n")
    assert size_of(tmp_path) == before


@pytest.mark.parametrize("name", ["a.h5", "a.tar", "a.pkl", "a.pt", "a.jsonl.gz", "data"])
def test_an_unknown_format_warns_and_has_no_upper_bound(tmp_path, name):
    write(tmp_path, name, content=bytes(10_000))
    write(tmp_path, "index.json", content=b"[1]")
    found = verdicts({"dataset.path": str(tmp_path), "dataset.cache": "ram"})
    assert found["memory.host"].status == "warn"
    assert "could not size the dataset" in found["memory.host"].summary
    assert "cannot be sized" in text_of(found["job.config"])


def test_a_format_does_not_matter_without_a_cache_or_with_stated_sizes(tmp_path):
    write(tmp_path, "a.h5")
    assert sized(tmp_path, cache="none") == sized(tmp_path, samples=10, sample_bytes=100) == (None, "")


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("data/train", "does not exist yet"),
        ("train.jsonl", "does not exist yet"),
        ("*.npy", "holds no files yet"),
        (".", "holds no files yet"),
        ("tatsu-lab/alpaca", "not a local path"),
        ("s3://bucket/train", "not a local path"),
    ],
)
def test_data_that_is_not_here(tmp_path, monkeypatch, path, reason):
    monkeypatch.chdir(tmp_path)
    assert reason in why_unsized(path)


def test_pipes_and_devices_are_never_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.jsonl")
    (tmp_path / "endless.txt").symlink_to("/dev/zero")
    for name in ("pipe.jsonl", "endless.txt", ""):
        assert "no regular file" in why_unsized(tmp_path / name)
    write(tmp_path, "a.ppm")
    assert size_of(tmp_path).samples == 1


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, "data/a.ppm", "store/b.ppm", "store/more/c.ppm", "elsewhere/d.ppm")
    links = {
        "b.ppm": "../store/b.ppm",
        "more": "../store/more",
        "up": "..",
        "here": ".",
        "loop": "loop",
        "x.ppm": "x.ppm",
    }
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    assert size_of(tmp_path / "data").samples == 3
    assert "leads nowhere" in why_unsized(tmp_path / "data" / "loop")


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads everything")
def test_unreadable_files(tmp_path):
    write(tmp_path, "a.ppm")
    (tmp_path / "a.ppm").chmod(0)
    assert "permission denied" in why_unsized(tmp_path)


def test_a_stalled_mount(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(dataset, "STALLED_SECONDS", 0.05)
    monkeypatch.setattr(dataset, "_locate", lambda *_: released.wait() and None)
    try:
        assert "no answer" in why_unsized(tmp_path)
    finally:
        released.set()


def test_a_count_that_ran_out_of_time_is_a_lower_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "LISTING_SECONDS", -1)
    write(tmp_path, *(f"{number}.ppm" for number in range(1100)))
    found = verdicts({"dataset.path": str(tmp_path), "dataset.cache": "ram"})
    assert "too many files" in text_of(found["job.config"])
    assert "could not size the dataset" in found["memory.host"].summary
