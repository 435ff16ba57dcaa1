import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from preflight.runner.sandbox.downloads import cache_folders
from tests.runner.sandbox.support import output_of, python, shell, succeeded, with_clients

FETCH = "import huggingface_hub as hub; print(open(hub.hf_hub_download('a/b', 'model.bin')).read())"
KEPT = ["models--a--b/blobs/abc", "models--a--b/refs/main", f"models--a--b/snapshots/{'1' * 40}/model.bin"]


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if not path.is_dir())


@pytest.fixture
def hub():
    return Path(os.environ["XDG_CACHE_HOME"], "huggingface/hub")


def test_the_hubs_client_finds_its_download_again(site, hub, monkeypatch):
    done = succeeded(with_clients(FETCH))
    assert (done.stdout, files_in(hub)) == ("weights\n", KEPT)
    assert done.summary.endswith("kept 7 B of downloads")
    assert "model.bin" not in done.summary
    assert "deletion" not in done.summary
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert subprocess.check_output(python(FETCH), text=True) == "weights\n"


@pytest.mark.parametrize(
    ("module", "content"),
    [
        ("urllib.request", "urllib.request.urlopen(url).read()"),
        ("requests", "requests.get(url + '/gzip').content"),
        ("requests", "b''.join(iter(functools.partial(requests.get(url, stream=True).raw.read, 3), b''))"),
        ("httpx2", "httpx2.get(url + '/gzip').content"),
        ("aiohttp", "asyncio.run(fetch(url + '/gzip'))"),
    ],
)
def test_only_what_came_whole_from_the_network_is_kept(site, hub, module, content):
    if not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")
    source = f"""
import asyncio, functools, os, pathlib, urllib.request, {module}
async def fetch(url):
    async with aiohttp.request("GET", url) as response:
        return await response.read()
url, hub = os.environ["SITE"], pathlib.Path("{hub}")
(hub / "m/snapshots/1").mkdir(parents=True)
(hub / "fetched").write_bytes({content})
(hub / "fetched.incomplete").write_bytes(b"weights")
(hub / "invented").write_bytes(b"0000000")
(hub / "m/snapshots/1/blank").symlink_to("../../../invented")
(hub / "pretended").write_bytes(urllib.request.urlopen(url, b"x").read())
"""
    output_of(with_clients(source))
    assert files_in(hub) == ["fetched"]


def test_a_response_that_was_cut_short_is_not_kept(site, hub):
    hub.mkdir(parents=True)
    output_of(
        with_clients(f"""
import os, shutil, urllib.request
shutil.copyfileobj(urllib.request.urlopen(os.environ["SITE"] + "/cut"), open("{hub}/a", "wb", 0))""")
    )
    assert not files_in(hub)


def test_a_cache_on_another_disk_than_scratch_space(site, hub, monkeypatch):
    moves = f"""
import os
os.renames("out", "{hub}/out"); open("made", "w").write("new"); os.replace("made", "{hub}/out/train.log")
print(*[open("{hub}/out/" + name).read() for name in sorted(os.listdir("{hub}/out"))], *os.listdir())
print(os.stat("{hub}/{KEPT[0]}").st_dev)"""
    Path("stays").touch()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as small:
        monkeypatch.setattr("tempfile.tempdir", small)
        said = output_of(with_clients(FETCH + moves))
    assert said.split() == ["weights", "precious", "new", "stays", str(hub.stat().st_dev)]
    assert files_in(os.environ["HOME"]) == [f".cache/huggingface/hub/{name}" for name in KEPT]


def test_what_a_cache_held_is_neither_replaced_nor_deleted(site, hub):
    hub.mkdir(parents=True)
    for name in "ab":
        (hub / name).write_text("old")
    fetch = f"import os, urllib.request as u; u.urlretrieve(os.environ['SITE'], '{hub}/a'); os.remove('{hub}/b')"
    output_of(with_clients(fetch))
    assert [(hub / name).read_text() for name in "ab"] == ["old", "old"]


def test_every_measurement_builds_the_dataset_cache(hub):
    built = hub.with_name("datasets") / "json"
    for _ in range(2):
        assert output_of(shell(f"[ -e {built} ] || echo first; mkdir -p {built}; touch {built}/a.arrow")) == "first\n"


def test_the_jobs_variables_say_where_the_caches_are():
    folders = cache_folders({"HOME": "/h", "HF_HOME": "/big/hf", "TORCH_HOME": "/big/torch"})
    assert {"/big/hf/hub", "/big/hf/datasets/downloads", "/big/torch/hub/checkpoints", "/h/.cache/clip"} < {*folders}
