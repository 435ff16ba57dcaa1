"""Headers of real weights files, and of damaged and hostile ones."""

import argparse
import io
import os
import pickle
import struct
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.sizing.model.errors import Unsized
from preflight.sizing.model.weights import size_file
from tests.sizing.model.files import sizes_of, warnings_of, write_header, write_json, write_safetensors

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")


def network():
    return torch.nn.Sequential(torch.nn.Linear(30, 20), torch.nn.BatchNorm1d(20), torch.nn.Linear(20, 10))


PARAMETERS = sum(weight.numel() for weight in network().parameters())


def archive(data, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as file:
        file.writestr("archive/data.pkl", data)
    return buffer.getvalue()


def test_safetensors_are_counted_without_their_buffers(tmp_path):
    tensors = network().half().state_dict()
    safetensors.save_file(tensors, tmp_path / "net.safetensors", metadata={"format": "pt"})
    found = size_file(str(tmp_path / "net.safetensors"))
    assert (found.format, found.parameters, found.dtype) == ("safetensors", PARAMETERS, "float16")
    assert found.total_bytes == sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("suffix", [".pt", ".pth", ".ckpt", ".bin"])
@pytest.mark.parametrize("zipped", [True, False])
def test_torch_files_are_counted_in_both_formats(tmp_path, suffix, zipped):
    torch.save(network().state_dict(), tmp_path / f"net{suffix}", _use_new_zipfile_serialization=zipped)
    model = sizes_of(tmp_path / f"net{suffix}").model
    assert (model.parameters, model.dtype, model.weights.format) == (PARAMETERS, "float32", "torch")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_whole_pickled_module_is_counted(tmp_path, protocol):
    torch.save(network(), tmp_path / "net.pt", pickle_protocol=protocol)
    assert size_file(str(tmp_path / "net.pt")).parameters == PARAMETERS


def test_optimizer_state_and_an_average_count_as_bytes_but_not_as_parameters(tmp_path):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, 30)).sum().backward()
    optimizer.step()
    state = {"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()], "epoch": 3}
    torch.save(state | {"model_ema": network().state_dict()}, tmp_path / "last.ckpt")
    found = sizes_of(tmp_path / "last.ckpt", "model.checkpoint").checkpoint
    assert found.parameters == PARAMETERS
    assert found.total_bytes == pytest.approx(4 * 4 * PARAMETERS, rel=0.05)


def test_tied_and_expanded_tensors_count_once(tmp_path):
    weight = torch.ones(100, 10)
    torch.save({"embedding": weight, "head": weight.detach(), "fill": torch.ones(1).expand(10**9)}, tmp_path / "a.pt")
    found = size_file(str(tmp_path / "a.pt"))
    assert (found.parameters, found.total_bytes) == (1001, 4004)


@pytest.mark.parametrize("has_index", [True, False])
def test_shards_are_summed_and_a_missing_one_is_noticed(tmp_path, has_index):
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    write_safetensors(tmp_path / names[0], a=[10**5, 10**4])
    write_safetensors(tmp_path / names[1], b=[10**5, 3 * 10**4])
    if has_index:
        write_json(tmp_path / "model.safetensors.index.json", {"weight_map": dict(zip("ab", names, strict=True))})
    assert sizes_of(tmp_path).model.weights[:5] == ("safetensors", 8 * 10**9, 6 * 10**9, 4 * 10**9, "bfloat16")
    (tmp_path / names[1]).unlink()
    sizes = sizes_of(tmp_path)
    assert sizes.model is None
    assert (names[1] if has_index else "1 of 2 shards") in warnings_of(sizes)


def test_checkpoints_of_several_epochs_are_one_model(tmp_path):
    for name in ("epoch1.pt", "epoch2.pt", "optimizer.pt"):
        torch.save(network().state_dict(), tmp_path / name)
    assert sizes_of(tmp_path).model.parameters == PARAMETERS


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_pickle_is_never_run(tmp_path, zipped):
    state = {"weight": torch.ones(7), "hook": MakesAFolder(tmp_path / "made")}
    torch.save(state, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert size_file(str(tmp_path / "a.pt")).parameters == 7
    assert not (tmp_path / "made").exists()


def _cycle():
    loop = []
    loop.append(loop)
    return pickle.dumps(loop)


def _doubling():
    """2 ** 200 paths through 200 tuples."""
    return b"\x80\x02N" + b"2\x86" * 200 + b"."


BAD_FILES = {
    "empty": b"",
    "text": b"<html>Sign in</html>",
    "git-lfs": b"version https://git-lfs.github.com/spec/v1\n",
    "header longer than the file": struct.pack("<Q", 2**62) + b"{}",
    "header nested deeply": struct.pack("<Q", 10**5) + (b'{"a":' * 10**5)[: 10**5],
    "plain pickle": pickle.dumps({"a": 1}),
    "cycle": archive(_cycle()),
    "doubling": archive(_doubling()),
    "nested deeply": archive(b"\x80\x02N" + b"\x85" * 10**5 + b"."),
    "lying length": archive(b"\x80\x04\x8e" + struct.pack("<Q", 2**40)),
    "endless line": archive(b"\x80\x02c" + bytes(2**27), zipfile.ZIP_DEFLATED),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_a_warning_that_names_it(tmp_path, name):
    (tmp_path / "weights.bin").write_bytes(BAD_FILES[name])
    sizes = sizes_of(tmp_path / "weights.bin")
    assert sizes.model is None
    assert "weights.bin" in warnings_of(sizes) and "no answer" not in warnings_of(sizes)


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [10**6, 10**6], "data_offsets": [0, 16]},
        {"dtype": "F32", "shape": [10**6], "data_offsets": [0, 4 * 10**6]},
        {"dtype": "F4", "shape": [10**6], "data_offsets": [0, 16]},
        {"dtype": "F32", "shape": [-2, -2], "data_offsets": [0, 16]},
        {"dtype": "F32", "shape": [4], "data_offsets": [16, 0]},
        {"dtype": "F32", "shape": [4], "data_offsets": [0, 16, 32]},
        {"dtype": [], "shape": [4], "data_offsets": [0, 16]},
        "tensor",
    ],
)
def test_a_lying_header_is_refused(tmp_path, entry):
    with pytest.raises(Unsized, match=r"header|disagree"):
        size_file(str(write_header(tmp_path / "a.safetensors", {"weight": entry}, 16)))


def test_a_directory_that_claims_gigabytes_is_not_read(tmp_path):
    with (tmp_path / "a.pt").open("wb") as file:
        file.write(b"PK\x03\x04")
        file.seek(2**32)
        file.write(struct.pack("<4s4H2LH", b"PK\x05\x06", 0, 0, 1, 1, 2**32 - 16, 16, 0))
    with pytest.raises(Unsized, match="damaged"):
        size_file(str(tmp_path / "a.pt"))


def test_a_pipe_and_a_symlink_loop_do_not_hang(tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    (tmp_path / "config.json").symlink_to("config.json")
    said = warnings_of(sizes_of(tmp_path))
    assert "not a regular file" in said and "config.json cannot be read" in said


def _samples():
    state, samples = network().state_dict(), []
    for zipped in (True, False):
        torch.save(state, buffer := io.BytesIO(), _use_new_zipfile_serialization=zipped)
        samples.append(buffer.getvalue())
    return [*samples, safetensors.save(state)]


SAMPLES = _samples()
CHANGES = st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.binary(max_size=4)), min_size=1, max_size=4)


def changed(data, changes):
    data = bytearray(data)
    for share, new in changes:
        start = int(share * len(data))
        data[start : start + max(len(new), 1)] = new
    return bytes(data)


@pytest.mark.parametrize("sample", range(3))
@pytest.mark.parametrize("kept", [0.01, 0.3, 0.5])
def test_a_truncated_file_is_refused(tmp_path, sample, kept):
    (tmp_path / "a.bin").write_bytes(SAMPLES[sample][: int(len(SAMPLES[sample]) * kept)])
    with pytest.raises(Unsized):
        size_file(str(tmp_path / "a.bin"))


@settings(max_examples=300)
@given(st.integers(0, 3), CHANGES)
def test_damage_is_refused_or_stays_within_the_file(tmp_path, sample, changes):
    if sample == 3:  # behind a checksum that holds
        index = zipfile.ZipFile(io.BytesIO(SAMPLES[0])).read("archive/data.pkl")
        data = archive(changed(index, changes)) + bytes(5000)
    else:
        data = changed(SAMPLES[sample], changes)
    (tmp_path / "a.bin").write_bytes(data)
    try:
        found = size_file(str(tmp_path / "a.bin"))
    except Unsized as problem:
        assert "a.bin" in str(problem)
    else:
        assert 0 < found.total_bytes <= len(data)


@pytest.mark.parametrize("zipped", [True, False])
def test_what_a_safe_load_refuses_is_named(tmp_path, zipped):
    plain = {"weight": torch.nn.Parameter(torch.zeros(3)), "shape": torch.Size([3]), "seen": {1}, "raw": b"x"}
    for name, saved in (("plain", plain), ("args", plain | {"args": argparse.Namespace(lr=1)})):
        torch.save(saved, tmp_path / name, _use_new_zipfile_serialization=zipped)
    torch.load(tmp_path / "plain", weights_only=True)
    assert size_file(str(tmp_path / "plain")).unsafe_globals == ()
    with pytest.raises(pickle.UnpicklingError, match=r"argparse\.Namespace"):
        torch.load(tmp_path / "args", weights_only=True)
    assert size_file(str(tmp_path / "args")).unsafe_globals == ("argparse.Namespace",)
