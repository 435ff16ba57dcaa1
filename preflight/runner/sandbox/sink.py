"""The server that takes the HTTP requests which must not leave the run, and answers that they succeeded."""

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

from preflight.records.units import MiB
from preflight.runner.agent.fence import HELD, SINK, Fence

MOST_KEPT_BYTES = MiB  # of a body; one that shapes the answer is small
_LOOPBACK_IN_KEY = "00000000000000000000ffff7f000001"
_COMMIT = "0" * 40
_S3_RESULT = b"<Result><UploadId>0</UploadId><ETag>0</ETag></Result>"


@contextmanager
def serving(fence: Fence) -> Iterator[None]:
    """Serve on a port of loopback, which counts as the run's own, while the block lasts."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        fence.register(f"tcp-{port}-{_LOOPBACK_IN_KEY}")
        fence.append(SINK, str(port))
        threading.Thread(target=_accept, args=(server, fence), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown(socket.SHUT_RDWR)


def _accept(server: socket.socket, fence: Fence) -> None:
    with suppress(OSError):
        while True:
            threading.Thread(target=_answer, args=(*server.accept(), fence), daemon=True).start()


def _answer(connection: socket.socket, address: Any, fence: Any) -> None:
    with connection, suppress(OSError, ValueError):  # the script may be killed at any moment
        _Handler(connection, address, fence)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # with which a client that expects "100 Continue" gets it
    server: Any  # the fence

    def __getattr__(self, name: str) -> Any:
        """Take every method alike."""
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._pretend

    def _pretend(self) -> None:
        url = urlsplit(self.path)
        host = url.netloc.rpartition("@")[2] or self.headers.get("Host", "")
        hub_answer = _answer_of_the_hub(f"http://{host}", url.path, self._read_body())
        # Only the host is named, as a webhook's path is its secret.
        self.server.append(HELD, f"request {self.command} to {host}" if hub_answer is None else "logging the Hub")
        if "AWS4" in self.headers.get("Authorization", "") and "X-Amz-Target" not in self.headers:
            kind, content = "application/xml", _S3_RESULT
        else:
            kind, content = "application/json", json.dumps(hub_answer or {}).encode()
        self.send_response(200)
        for name, value in {"Content-Type": kind, "Content-Length": len(content), "ETag": '"0"'}.items():
            self.send_header(name, str(value))
        self.send_header("Connection", "close")  # the client's next request must go its own way
        self.end_headers()
        self.wfile.write(content)

    def _read_body(self) -> bytes:
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self._read(int(self.headers.get("Content-Length", 0)))
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            self._read(size + len(b"\r\n"))
        while self.rfile.readline().strip():  # trailers
            pass
        return b""

    def _read(self, size: int) -> bytes:
        first = data = self.rfile.read(min(size, MOST_KEPT_BYTES))
        while data and (size := size - len(data)):
            data = self.rfile.read(min(size, MOST_KEPT_BYTES))
        return first

    def log_message(self, *arguments: Any) -> None:
        """Print nothing."""


def _answer_of_the_hub(site: str, path: str, body: bytes) -> dict[str, Any] | None:
    """Return what the Hub's client must hear to get through `push_to_hub`, or None for another request."""
    if path.endswith("/info/lfs/objects/batch"):
        return {"objects": []}  # none needs uploading
    if "/api/" not in path:
        return None
    if path.endswith("/validate-yaml"):
        return {}
    if "/commit/" in path:
        return {
            "commitUrl": f"{site}/preflight/discarded/commit/{_COMMIT}",
            "commitOid": _COMMIT,
            "pullRequestUrl": None,
        }
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        asked = json.loads(body)
        if path.endswith("/repos/create"):
            return {"url": f"{site}/{asked.get('organization') or 'preflight'}/{asked['name']}"}
        if "/preupload/" in path:
            return {"files": [{**file, "uploadMode": "lfs", "shouldIgnore": False} for file in asked["files"]]}
    return None
