import gzip
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The working directory, with an old checkpoint and log. Scratch space and the caches lie beside it."""
    for name in ("project/out", "tmp", "home"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("last.pt", "train.log"):
        (tmp_path / "project/out" / name).write_text("precious\n")
    for name in [name for name in os.environ if name.startswith(("HF_", "TORCH_HOME", "TRANSFORMERS_", "SLURM_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home/.cache"))
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


class Site(BaseHTTPRequestHandler):
    """Answers as a web server, a proxy and the Hub would, and keeps its connections alive."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.heard.append(f"{self.command} {self.path}")
        body, headers = b"weights", {"ETag": '"abc"', "X-Repo-Commit": "1" * 40}
        if "/api/" in self.path:
            body = b"[]"
        if "gzip" in self.path:
            body, headers = gzip.compress(body), {"Content-Encoding": "gzip"}
        headers["Content-Length"] = len(body) + ("cut" in self.path)
        self.close_connection = "cut" in self.path
        self.send_response(200)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_CONNECT = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(monkeypatch):
    """A server outside the run, at $SITE. `heard` lists its requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.heard, server.address = [], f"127.0.0.1:{server.server_port}"
        for name in ("SITE", "HF_ENDPOINT"):
            monkeypatch.setenv(name, f"http://{server.address}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
