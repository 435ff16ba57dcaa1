"""`--online`, against a stand-in for the Hub on the loopback interface."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.sizing.model.files import TINY_LLAMA, TINY_LLAMA_PARAMETERS, sizes_of, warnings_of

CONFIG = "/acme/net/resolve/main/config.json"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Authorization"]))
        reply = self.server.routes.get(self.path, 404)
        if isinstance(reply, bytes):  # not HTTP at all
            self.wfile.write(reply)
            return
        self.send_response(reply if isinstance(reply, int) else 307 if isinstance(reply, str) else 200)
        self.send_header("Location", reply if isinstance(reply, str) else "")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass


def serve():
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.routes, server.seen, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def storage():
    yield from serve()


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "HF_TOKEN", "HF_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    for server in serve():
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


def test_the_hub_is_asked_only_with_the_flag(hub):
    hub.routes[CONFIG] = TINY_LLAMA
    assert "--online" in warnings_of(sizes_of("acme/net")) and not hub.seen
    sizes = sizes_of("acme/net", online=True)
    assert sizes.model.parameters == TINY_LLAMA_PARAMETERS and not warnings_of(sizes)
    assert hub.seen == [(CONFIG, None)]


def test_an_unknown_family_takes_the_count_of_the_hub(hub):
    hub.routes = {CONFIG: {"model_type": "novel"}, "/api/models/acme/net": {"safetensors": {"total": 12345}}}
    model = sizes_of("acme/net", online=True).model
    assert (model.parameters, model.guessed) == (12345, False)


def test_an_adapter_leads_to_its_base_model(hub):
    hub.routes = {CONFIG: TINY_LLAMA, "/a/b/resolve/main/adapter_config.json": {"base_model_name_or_path": "acme/net"}}
    assert sizes_of("a/b", online=True).model.parameters == TINY_LLAMA_PARAMETERS


def test_the_token_follows_a_redirect_only_within_the_hub(hub, storage, tmp_path):
    (tmp_path / "token").write_text("made-up\n")
    hub.routes = {CONFIG: "/moved", "/moved": f"{storage.url}/blob"}
    storage.routes["/blob"] = TINY_LLAMA
    assert sizes_of("acme/net", online=True).model.parameters == TINY_LLAMA_PARAMETERS
    assert [token for _, token in hub.seen + storage.seen] == ["Bearer made-up", "Bearer made-up", None]


def test_a_config_cannot_choose_the_endpoint(hub, storage):
    sizes_of("acme/net", online=True, **{"launch.env": {"HF_ENDPOINT": storage.url}})
    assert hub.seen and not storage.seen


@pytest.mark.parametrize(
    ("reply", "says"),
    [
        (401, "HF_TOKEN"),
        (404, "not on disk"),
        (503, "try again"),
        (CONFIG, "307"),
        ([1, 2], "no JSON object"),
        (b"nonsense\r\n\r\n", "cannot be reached"),
        (b"HTTP/1.0 200 OK\r\n\r\n<html>", "not valid JSON"),
    ],
)
def test_a_bad_reply_is_a_warning(hub, reply, says):
    hub.routes[CONFIG] = reply
    sizes = sizes_of("acme/net", online=True)
    assert sizes.model is None and says in warnings_of(sizes)


def test_the_table_makes_up_for_a_gated_model(hub):
    hub.routes["/meta-llama/Llama-3.1-8B/resolve/main/config.json"] = 403
    sizes = sizes_of("meta-llama/Llama-3.1-8B", online=True)
    assert sizes.model.parameters == 8_030_261_248 and not warnings_of(sizes)
