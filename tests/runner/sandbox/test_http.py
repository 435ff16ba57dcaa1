"""Python's HTTP clients read, and send nothing else. Trackers' real clients are tested where they are installed."""

import importlib.util

import pytest

from preflight.runner.sandbox.held_back import ALLOW_NETWORK, Held, Interference
from tests.runner.sandbox.support import run, succeeded, with_clients

# Each defines `ask(method, url)`, which returns the body over a connection that is kept alive.
CLIENTS = {
    "http.client": """
import http.client
connections = {}
def ask(method, url):
    host = url.split("/")[2]
    connection = connections.setdefault(host, http.client.HTTPConnection(host))
    connection.request(method, "/" + url.split("/", 3)[3], None if method == "GET" else iter([b"x", b"y"]))
    return connection.getresponse().read()
""",
    "urllib.request": """
from urllib.request import Request, urlopen
ask = lambda method, url: urlopen(Request(url, None if method == "GET" else b"x", method=method)).read()
""",
    "requests": "import requests; session = requests.Session(); ask = lambda *words: session.request(*words).content",
    "httpx": "import httpx; client = httpx.Client(); ask = lambda *words: client.request(*words).content",
    "httpx2": """
import asyncio, httpx2
client, loop = httpx2.AsyncClient(), asyncio.new_event_loop()
ask = lambda *words: loop.run_until_complete(client.request(*words, content=b"")).content
""",
    "aiohttp": """
import aiohttp, asyncio
loop, sessions = asyncio.new_event_loop(), []
async def fetch(*words):
    sessions[:] = sessions or [aiohttp.ClientSession(trust_env=True)]
    return await (await sessions[0].request(*words)).read()
ask = lambda *words: loop.run_until_complete(fetch(*words))
""",
}

TRACKERS = {
    "wandb": "import wandb; wandb.login(key='0' * 40); wandb.init(project='p', mode='online').log({'a': 1})",
    "mlflow": """
import mlflow, os
mlflow.set_tracking_uri(os.environ["SITE"]); mlflow.set_experiment("x")
with mlflow.start_run() as run:
    mlflow.log_metric("a", 1); mlflow.log_artifact("out/last.pt")
assert mlflow.MlflowClient(os.environ["SITE"]).get_run(run.info.run_id).data.metrics == {"a": 1}
""",
    "comet_ml": """
import comet_ml
comet_ml.Experiment(api_key="0" * 25).log_metric("a", 1); comet_ml.end()
comet_ml.start(api_key="0" * 25, online=True).log_metric("a", 1)
""",
    "boto3": """
import boto3, os
s3 = boto3.client("s3", endpoint_url=os.environ["SITE"], aws_access_key_id="a", aws_secret_access_key="b")
open("big", "wb").truncate(9 << 20)
s3.upload_file("big", "bucket", "latest.pt"); s3.put_object(Bucket="bucket", Key="a", Body=b"x")
s3.delete_object(Bucket="bucket", Key="old.pt")
""",
}


def needs(module):
    if not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")


@pytest.mark.parametrize("client", CLIENTS)
def test_reads_go_out_and_writes_only_seem_to(site, client):
    needs(client)
    source = """
import http.server, os, socket, threading
url = os.environ["SITE"]
print(ask("GET", url + "/a"), ask("PUT", url + "/secret"), ask("DELETE", url + "/b"), ask("GET", url + "/c"))
class Own(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(200); self.end_headers(); self.wfile.write(b"own"); self.connection.shutdown(1)
        self.rfile.read()
own = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Own)
threading.Thread(target=own.serve_forever, daemon=True).start()
print(ask("POST", f"http://localhost:{own.server_port}/"))
"""
    done = succeeded(with_clients(CLIENTS[client] + source))
    assert done.stdout == "b'weights' b'{}' b'{}' b'weights'\nb'own'\n"
    assert site.heard == ["GET /a", "GET /c"]
    assert done.held == f"held back PUT to {site.address}, DELETE to {site.address}"


@pytest.mark.parametrize("client", list(CLIENTS)[1:])
def test_through_a_proxy(site, client, monkeypatch):
    needs(client)
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, f"http://{site.address}")
    monkeypatch.setenv("no_proxy", "")
    # A second address of the mock's machine and port, so that no name is looked up.
    source = f"""
host = "127.0.0.2:{site.server_port}"
print(ask("GET", f"http://{{host}}/a"), ask("POST", f"http://{{host}}/b"), ask("POST", f"https://{{host}}/c"))
"""
    assert succeeded(with_clients(CLIENTS[client] + source)).stdout == "b'weights' b'{}' b'{}'\n"
    assert site.heard == [f"GET http://127.0.0.2:{site.server_port}/a"]


def test_allowing_the_network_lets_writes_through(site):
    source = CLIENTS["urllib.request"] + "import os; ask('PUT', os.environ['SITE'] + '/a')"
    assert succeeded(with_clients(source), allow_network=True).held is None
    assert site.heard == ["PUT /a"]


def test_pushing_to_the_hub_seems_to_work(site):
    source = """
from huggingface_hub import HfApi, create_repo, upload_file
print(create_repo("me/model", exist_ok=True).repo_id, HfApi().get_paths_info("me/model", ["a"]))
upload_file(path_or_fileobj=b"weights", path_in_repo="model.bin", repo_id="me/model")
HfApi().upload_folder(folder_path="out", repo_id="me/model", run_as_future=True).result()
"""
    done = succeeded(with_clients(source))
    assert (done.stdout, done.held) == ("me/model []\n", "held back uploads to the Hub")
    assert [line for line in site.heard if not line.startswith("GET")] == ["POST /api/models/me/model/paths-info/main"]


@pytest.mark.parametrize("library", TRACKERS)
def test_a_script_that_logs_or_uploads_still_runs(site, library, monkeypatch):
    needs(library)
    for name in ("WANDB_BASE_URL", "COMET_URL_OVERRIDE"):
        monkeypatch.setenv(name, f"http://{site.address}/")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    assert succeeded(with_clients(TRACKERS[library])).held
    assert not [line for line in site.heard if not line.startswith("GET")]


def test_a_module_is_followed_although_another_finder_goes_first():
    source = """
import importlib.machinery, sys
from preflight.runner.agent.imports import after_import
after_import("wave", lambda module: print(module.__name__))
sys.meta_path.insert(0, importlib.machinery.PathFinder())
import wave
"""
    assert succeeded(with_clients(source)).stdout == "wave\n"


@pytest.mark.parametrize(
    ("held", "error", "is_ours"),
    [
        (Held("connection", "db:5432"), "FileNotFoundError: data.csv", True),
        (Held("request", "POST to api"), "KeyError: 'id'", True),
        (Held("request", "POST to api", is_late=True), "KeyError: 'id'", False),
        (Held("request", "POST to api"), "torch.OutOfMemoryError: CUDA out of memory", False),
        (Held("logging", "MLflow"), "ConnectionRefusedError: [Errno 111] Connection refused", True),
        (Held("logging", "W&B"), "RuntimeError: mat1 and mat2 shapes cannot be multiplied", False),
        (Held("logging", "W&B"), "AttributeError: 'NoneType' object has no attribute 'download'", True),
    ],
)
def test_which_deaths_are_the_sandboxs(held, error, is_ours):
    blame = Interference((held,), is_fenced=True).blame(error, "", was_raised=True)
    assert (blame and blame.fix) == (ALLOW_NETWORK if is_ours else None)


def test_what_is_held_back_after_an_exception_did_not_cause_it(site):
    source = CLIENTS["urllib.request"] + "import atexit, os; atexit.register(ask, 'POST', os.environ['SITE']); 1 / 0"
    assert [held.is_late for held in run(with_clients(source)).interference.held] == [True]
