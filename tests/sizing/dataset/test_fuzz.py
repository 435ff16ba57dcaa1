"""Whatever happens to a file, it gets a sane size or a note."""

import io
import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sizing.dataset.samples import as_lines, records, sized

np = pytest.importorskip("numpy")
Image = pytest.importorskip("PIL.Image")
pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")


def write_arrow(file, new, compression):
    table = pa.Table.from_pylist(records("chat", 4))
    with new(file, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max_chunksize=2)


IMAGES = {"jpg": "JPEG", "png": "PNG", "gif": "GIF", "bmp": "BMP", "webp": "WEBP", "tif": "TIFF", "ppm": "PPM"}
WRITERS = {suffix: lambda file, kind=kind: Image.new("RGB", (9, 7)).save(file, kind) for suffix, kind in IMAGES.items()}
WRITERS |= {
    "npy": lambda file: np.save(file, np.zeros((3, 2), "i4,(2,)f4")),
    "npz": lambda file: np.savez_compressed(file, x=np.zeros((3, 2)), y=np.zeros(3)),
    "jsonl": lambda file: file.write(as_lines(records("boxes", 3)).encode()),
    "json": lambda file: file.write(json.dumps(records("boxes", 3)).encode()),
    "csv": lambda file: file.write(b'id,text\n1,"a,\nb"\n2,c\n'),
    "txt": lambda file: file.write("é\nb\n".encode("utf-16")),
    "parquet": lambda file: parquet.write_table(pa.Table.from_pylist(records("boxes", 4)), file),
    "arrow": lambda file: write_arrow(file, pa.ipc.new_stream, None),
    "feather": lambda file: write_arrow(file, pa.ipc.new_file, "lz4"),
}


@cache
def intact(suffix):
    WRITERS[suffix](file := io.BytesIO())
    return file.getvalue()


def assert_sane(path):
    size, notes = sized(path)
    if size is None:
        assert "cannot be sized" in notes
    else:
        assert 0 <= size.low_bytes <= size.ram_bytes <= size.high_bytes < 2**40


PATCHES = st.tuples(st.integers(0, 4000), st.binary(min_size=1, max_size=8) | st.just(b"\xff\xff\xff\x7f"))


@settings(max_examples=300)
@given(
    suffix=st.sampled_from(sorted(WRITERS)), patches=st.lists(PATCHES, max_size=4), end=st.none() | st.integers(0, 999)
)
def test_damaged_files(tmp_path, suffix, patches, end):
    data = bytearray(intact(suffix))
    for place, patch in patches:
        start = place % len(data)
        data[start : start + len(patch)] = patch
    (path := tmp_path / f"a.{suffix}").write_bytes(data[:end])
    assert_sane(path)
