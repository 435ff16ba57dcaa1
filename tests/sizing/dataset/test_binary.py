"""Formats that are sized from their headers, against the libraries that load them."""

import random
import struct

import pytest

from tests.sizing.dataset.samples import records, size_of, why_unsized

np = pytest.importorskip("numpy")
Image = pytest.importorskip("PIL.Image")
pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")


@pytest.mark.parametrize(
    "case",
    ["jpg RGB", "jpg L", "JPEG CMYK", "png RGB", "png RGBA", "png L", "png P", "png I;16", "bmp RGB", "webp RGB"],
)
def test_an_image_counts_as_decoded(tmp_path, case):
    suffix, mode = case.split()
    Image.new(mode, (300, 200)).save(path := tmp_path / f"a.{suffix}")
    with Image.open(path) as image:
        assert size_of(path).ram_bytes == np.asarray(image).nbytes


@pytest.mark.parametrize("case", ["gif P", "tif RGB", "tif L", "tif F", "pgm L", "ppm RGB", "webp RGBA", "png LA"])
def test_an_image_whose_channels_are_in_doubt_is_inside_the_range(tmp_path, case):
    suffix, mode = case.split()
    Image.new(mode, (300, 200)).save(path := tmp_path / f"a.{suffix}")
    with Image.open(path) as image:
        for array in (np.asarray(image), np.asarray(image.convert("RGB"))):
            assert size_of(path).low_bytes <= array.nbytes <= size_of(path).high_bytes


def test_class_folders_of_images_of_many_sizes(tmp_path):
    chance, decoded = random.Random(1), 0
    for number in range(1500):
        (folder := tmp_path / f"class-{number % 7}").mkdir(exist_ok=True)
        width, height = chance.randint(8, 160), chance.randint(8, 160)
        Image.new("RGB", (width, height)).save(folder / f"{number}.{chance.choice(['jpg', 'png'])}")
        decoded += width * height * 3
    size = size_of(tmp_path)
    assert (size.format, size.samples, size.dtype) == ("images", 1500, "uint8")
    assert size.low_bytes <= decoded <= size.high_bytes
    assert size.ram_bytes == pytest.approx(decoded, rel=0.1)


def test_a_few_broken_images_are_passed_over(tmp_path):
    for number in range(20):
        Image.new("RGB", (10, 10)).save(tmp_path / f"{number}.png")
    (tmp_path / "broken.png").write_text("<html>404</html>")
    size = size_of(tmp_path)
    assert size.low_bytes <= 20 * 300 <= size.ram_bytes <= 21 * 300


def test_an_image_that_lies(tmp_path):
    Image.new("RGB", (10, 10)).save(path := tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:16] + struct.pack(">II", 2**30, 2**30) + path.read_bytes()[24:])
    assert "claims more pixels" in why_unsized(path)


@pytest.mark.parametrize("dtype", ["u1", "?", "<f2", ">f4", "i8", "c8", "U7", "S3", "M8[ns]", "i4,(2,3)f8"])
def test_npy(tmp_path, dtype):
    np.save(path := tmp_path / "a.npy", array := np.zeros((50, 3, 8), dtype))
    size = size_of(path)
    assert (size.samples, size.low_bytes, size.ram_bytes) == (50, array.nbytes, array.nbytes)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    save(path := tmp_path / "a.npz", x=np.zeros((1000, 28, 28), "u1"), y=np.zeros(1000, "i8"))
    assert (size_of(path).samples, size_of(path).ram_bytes) == (1000, 1000 * (28 * 28 + 8))


def test_labels_beside_an_array_add_no_samples(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((1000, 64), "f4"))
    np.save(tmp_path / "y.npy", np.zeros(1000, "i8"))
    assert (size_of(tmp_path).samples, size_of(tmp_path).ram_bytes) == (1000, 1000 * (256 + 8))


def test_many_arrays_are_samples_unless_the_job_counts_more(tmp_path):
    for number in range(200):
        np.save(tmp_path / f"{number}.npy", np.zeros((100, 16), "f4"))
    assert (size_of(tmp_path).samples, size_of(tmp_path).ram_bytes) == (200, 200 * 6400)
    assert size_of(tmp_path, samples=20_000).samples == 20_000


def test_pickled_objects_are_never_loaded(tmp_path):
    np.save(path := tmp_path / "a.npy", np.array([{"a": 1}], object))
    assert "pickled objects" in why_unsized(path)


TABLES = {
    "numbers": lambda: pa.table({"x": np.arange(200_000.0), "y": np.zeros(200_000, "u1"), "z": np.ones(200_000, "f2")}),
    "text": lambda: pa.Table.from_pylist(records("text", 6000)),
    "growing": lambda: pa.Table.from_pylist(records("growing", 3000)),
    "tokens": lambda: pa.Table.from_pylist(records("tokens")),
    "chat": lambda: pa.Table.from_pylist(records("chat")),
    "repeats": lambda: pa.table({"label": ["a rather long name of a class", "another"] * 50_000}),
    "categories": lambda: pa.table({"label": pa.array(["cat", "dog"] * 50_000).dictionary_encode()}),
}


def write_arrow(path, table, new=pa.ipc.new_file, rows=None, compression=None):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max_chunksize=rows)


WRITERS = {
    "whole.parquet": lambda path, table: parquet.write_table(table, path),
    "groups.parquet": lambda path, table: parquet.write_table(table, path, row_group_size=len(table) // 40),
    "old.parquet": lambda path, table: parquet.write_table(table, path, write_statistics=False, version="1.0"),
    "plain.parquet": lambda path, table: parquet.write_table(table, path, use_dictionary=False, compression="zstd"),
    "whole.arrow": write_arrow,
    "stream.arrow": lambda path, table: write_arrow(path, table, pa.ipc.new_stream, rows=len(table) // 20),
    "lz4.feather": lambda path, table: write_arrow(path, table, rows=len(table) // 3, compression="lz4"),
    "zstd.arrow": lambda path, table: write_arrow(path, table, pa.ipc.new_stream, compression="zstd"),
}


@pytest.mark.parametrize("kind", TABLES)
def test_tables(tmp_path, kind):
    table = TABLES[kind]()
    for name, write in WRITERS.items():
        write(tmp_path / name, table)
        size = size_of(tmp_path / name)
        assert size.samples == len(table), name
        is_text = (kind, size.format) == ("categories", "Parquet")  # not every reader makes categories of it again
        loaded = (table.cast(pa.schema({"label": pa.string()})) if is_text else table).nbytes
        assert size.low_bytes <= loaded <= size.high_bytes, name
        assert size.ram_bytes == pytest.approx(loaded, rel=0.1), name


def test_a_long_arrow_stream_is_scaled_from_its_start(tmp_path):
    write_arrow(path := tmp_path / "a.arrow", table := TABLES["numbers"](), pa.ipc.new_stream, rows=200)
    assert size_of(path).samples == pytest.approx(len(table), rel=0.01)
    assert size_of(path).ram_bytes == pytest.approx(table.nbytes, rel=0.01)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("rows", [10, 6000])
def test_parquet_sorted_by_length(tmp_path, order, rows):
    table = pa.Table.from_pylist(records("growing", 6000)[::order])
    parquet.write_table(table, path := tmp_path / "a.parquet", row_group_size=rows)
    assert size_of(path).low_bytes <= table.nbytes <= size_of(path).high_bytes


@pytest.mark.parametrize("name", ["a.npy", "a.npz", *WRITERS])
def test_a_file_that_was_cut_short(tmp_path, name):
    path = tmp_path / name
    if name in WRITERS:
        WRITERS[name](path, TABLES["numbers"]())
    else:
        (np.save if name == "a.npy" else np.savez)(path, np.zeros(1000))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 7])
    assert f"cannot be sized: {name}" in why_unsized(path)
