import json
import os
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from preflight.inputs import files, scalars
from preflight.inputs.documents import load_document, parse_document
from preflight.records.errors import InputError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "# café\ntrain:\n  batch_size: 8\n"),
        ("a.json", '{\n"train": {"batch_size": 8,}, // café\n}'),
        ("a.toml", "# café\n[train]\nbatch_size = 8\n"),
        ("a", "[train]\nbatch_size = 8\n"),
    ],
)
def test_any_editor_gives_the_same_values(tmp_path, encoding, newline, name, text):
    (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
    assert load_document(str(tmp_path / name)).data == {"train": {"batch_size": 8}}


def test_yaml_numbers_mean_what_they_look_like():
    data = parse_document("a: 1e9\nb: 010\nc: 1:4\nd: 3.10\ne: !custom 5\n", "a.yaml").data
    assert (data["a"], data["b"], data["c"], scalars.text(data["d"]), data["e"]) == (1e9, 10, "1:4", "3.10", "5")


def test_anchors_and_merges_are_followed():
    data = parse_document("base: &b {x: 1, y: 2}\nmine: {<<: *b, y: 3}\n", "a.yaml").data
    assert data["mine"] == {"x": 1, "y": 3}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", BOMB, "once aliases are expanded"),
        ("a.yaml", "a: " + "[" * 100_000, "nest"),
        ("a.yaml", "a: &a [*a]", "no finished anchor"),
        ("a.yaml", "a:\n\tb: 1", "line 2.*not tabs"),
        ("a.json", "[" * 100_000, "nested more than 100"),
        ("a.json", '{"a": ' + "[" * 200 + "]" * 200 + "}", "nested more than 100"),
        ("a.toml", "a." * 100_000 + "b = 1", "nested more than 100"),
        ("a.toml", "a = " + "[" * 100_000, "nested more than 100"),
    ],
    ids=range(8),
)
def test_beyond_the_limits_is_refused(name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        parse_document(text, name)


def test_files_that_are_not_text_files(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "READ_SECONDS", 2)
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "binary").write_bytes(b"PK\3\4\0\0\0\0")
    os.mkfifo(tmp_path / "fifo")
    expected = {"missing": "no such file", ".": "folder", "loop": "cannot be read", "binary": "not a text"}
    for name, message in (expected | {"fifo": "pipe without a writer", "/dev/zero": "larger than"}).items():
        with pytest.raises(InputError, match=message):
            load_document(str(tmp_path / name))


def test_a_write_replaces_the_target_of_a_link_and_keeps_its_mode(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "real").chmod(0o600)
    (tmp_path / "link").symlink_to("real")
    files.write_text(str(tmp_path / "link"), "new")
    assert (tmp_path / "real").read_text() == "new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir(tmp_path)) == ["link", "real"]


@pytest.mark.parametrize(
    ("written", "size"),
    [("64GiB", 2**36), ("64 gi", 2**36), ("64G", 2**36), ("1GB", 10**9), ("1.5KiB", 1536), ("1e9", 10**9), (5, 5)],
)
def test_sizes(written, size):
    assert scalars.size(written) == size


@pytest.mark.parametrize("written", ["-1", "lots", "1,5GiB", "nan", "1e999", True, [1], "1.5"])
def test_what_is_no_size(written):
    with pytest.raises(ValueError, match="a size such as"):
        scalars.size(written)


WORDS = st.text("abcxyz _-:#é'\"", max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**9), 10**9) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=10,
)


@given(st.dictionaries(WORDS, VALUES))
def test_we_read_what_the_libraries_write(data):
    assert parse_document(yaml.safe_dump(data), "a.yaml").data == data
    assert parse_document(json.dumps(data), "a.json").data == data


@given(st.text("ab1.e:-[]{},&*!?|>'\"#=<\n\t ", max_size=40), st.sampled_from(["a.yaml", "a.json", "a.toml", "a"]))
def test_any_text_is_read_or_refused(text, name):
    with suppress(InputError):
        assert parse_document(text, name).path == name
