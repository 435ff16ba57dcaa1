import os
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from preflight.runner.sandbox import Sandbox
from preflight.runner.sandbox.downloads import cache_folders
from tests.runner.sandbox.support import output_of, python, run, shell

DOWNLOAD = """
mkdir -p {hub}/models--a--b/{{blobs,refs,snapshots/1}} {hub}/.locks; cd {hub}/models--a--b
echo weights > blobs/x.incomplete; mv blobs/x.incomplete blobs/x; ln -s ../../blobs/x snapshots/1/model.bin
echo half > blobs/y.incomplete; ln -s ../../blobs/y snapshots/1/other.bin
printf 1 > refs/main; touch ../.locks/x
"""
KEPT = ["models--a--b/blobs/x", "models--a--b/refs/main", "models--a--b/snapshots/1/model.bin"]


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if not path.is_dir())


@pytest.fixture
def hub():
    return Path(os.environ["XDG_CACHE_HOME"], "huggingface/hub")


def test_only_finished_downloads_are_kept(hub):
    assert run(shell(DOWNLOAD.format(hub=hub))).summary.endswith("; kept 9 B of downloads")
    assert files_in(hub) == KEPT
    assert (hub / KEPT[-1]).read_text() == "weights\n"


def test_the_hubs_client_finds_its_download_again(monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {"ETag": '"abc"', "X-Repo-Commit": "1" * 40, "Content-Length": "7"}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"weights")

    fetch = "import huggingface_hub as hub; print(open(hub.hf_hub_download('a/b', 'model.bin')).read())"
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        assert output_of(python(fetch)) == "weights\n"
        server.shutdown()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert subprocess.check_output(python(fetch), text=True) == "weights\n"


def test_a_cache_on_another_disk_than_scratch_space(hub, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as small:
        monkeypatch.setattr("tempfile.tempdir", small)
        disk = output_of(shell(DOWNLOAD.format(hub=hub) + "stat -c %d blobs/x"))
    assert int(disk) == hub.stat().st_dev
    assert files_in(os.environ["HOME"]) == [f".cache/huggingface/hub/{name}" for name in KEPT]


def test_what_a_cache_held_is_neither_replaced_nor_deleted(hub):
    hub.mkdir(parents=True)
    for name in "ab":
        (hub / name).write_text("old")
    output_of(shell(f"echo new > {hub}/a; rm {hub}/b"))
    assert [(hub / name).read_text() for name in "ab"] == ["old", "old"]


def test_a_file_that_is_still_open_is_not_finished(hub):
    hub.mkdir(parents=True)
    with Sandbox() as scratch:
        command = shell(f"echo whole > {hub}/a; exec 3> {hub}/b; echo ready; exec sleep 60")
        child = subprocess.Popen(command, env=scratch.variables(os.environ), stdout=subprocess.PIPE)
        child.stdout.readline()
        scratch.note_open_files([child.pid])
        with child:
            child.kill()
    assert files_in(hub) == ["a"]


def test_every_measurement_builds_the_dataset_cache(hub):
    built = hub.with_name("datasets") / "json"
    for _ in range(2):
        assert output_of(shell(f"[ -e {built} ] || echo first; mkdir -p {built}; touch {built}/a.arrow")) == "first\n"


def test_the_jobs_variables_say_where_the_caches_are():
    folders = cache_folders({"HOME": "/h", "HF_HOME": "/big/hf", "TORCH_HOME": "/big/torch"})
    assert {"/big/hf/hub", "/big/hf/datasets/downloads", "/big/torch/hub/checkpoints", "/h/.cache/clip"} < {*folders}
