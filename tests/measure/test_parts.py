import ast
import os
import pathlib
import sys

import pytest

from preflight import engine
from preflight.interpreter import local_python
from preflight.live.trials import AGENT
from preflight.measure.batch import with_batch, with_run
from preflight.records import observations
from preflight.records.cards import parse_choice
from preflight.records.observations import GpuPeak
from preflight.records.request import Request
from preflight.records.settings import Setting
from preflight.records.source import Source
from preflight.records.spec import JobSpec
from preflight.runner import agent, events, tree
from preflight.runner.agent.memory import object_bytes
from preflight.trace import __file__ as trace_file
from tests.measure.scripts import MiB, on_linux

AGENTS = [pathlib.Path(AGENT), *pathlib.Path(agent.__file__).parent.rglob("*.py")]
AGENTS += map(pathlib.Path, (events.__file__, observations.__file__, trace_file.replace("__init__", "script")))


@pytest.mark.parametrize(
    ("key", "value", "source", "command", "changed"),
    [
        ("batch_size", 32, Source("command", "--bs"), "t.py --lr 32 --bs 32", "t.py --lr 32 --bs 8"),
        ("batch_size", 32, Source("command", "--batch_size"), "t.py --batch-size=32", "t.py --batch-size=8"),
        ("batch_size", 32, Source("command", "data.batch"), "t.py data.batch=32", "t.py data.batch=8"),
        ("global_batch_size", 256, Source("command", "--total"), "t.py --total 256", "t.py --total 64"),
        ("batch_size", 32, Source("script", "--batch"), "t.py", "t.py --batch 8"),
        ("batch_size", 32, Source("config", "batch_size", "a.yaml"), "t.py --config a.yaml", None),
        ("batch_size", 48, Source("command", "--bs"), "t.py --bs 48", None),  # the loader had another size
    ],
)
def test_the_flag_that_sets_the_batch_is_changed(key, value, source, command, changed):
    spec = JobSpec({f"train.{key}": Setting(value, "stated", source)})
    other = with_batch(command.split(), spec, 32, 8)
    assert (other and " ".join(other.command)) == changed
    assert not other or changed.endswith(other.flag)


def test_a_second_run_shows_what_grows_with_the_batch():
    first = GpuPeak(phase="forward", batch_size=32, activations=100, other=270)
    second = GpuPeak(phase="forward", batch_size=2, activations=6, other=64)
    assert [(peak.activations, peak.other) for peak in with_run([first], [second])] == [(320, 50), (20, 50)]


def test_shared_objects_and_the_data_of_arrays_are_not_copied_on_read():
    row = [float(number) for number in range(1000)]
    assert object_bytes([row] * 10_000) < MiB
    assert object_bytes([bytes(MiB) for _ in range(10)]) < MiB / 10
    assert object_bytes([str(number) * 20 for number in range(10**4, 10**5)]) == pytest.approx(90_000 * 160, rel=0.1)


@on_linux
def test_an_old_kernels_smaps_gives_the_same_share():
    from_smaps = tree.share_in(tree.read_proc(os.getpid(), "smaps"))
    assert from_smaps == pytest.approx(tree.tree_bytes([os.getpid()]), rel=0.1, abs=8 * MiB)


@pytest.mark.parametrize("path", sorted(AGENTS), ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def test_agents_need_only_python_3_8(path):
    nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert not [module for module in modules if module.partition(".")[0] in ("preflight", "psutil", "yaml", "rich")]


@pytest.mark.parametrize("node", [{"gpu": parse_choice("H100")}, {"machine": "node.json"}])
def test_python_may_name_an_environment_s_folder_whichever_node_is_judged(node, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "node.json").write_text('{"python": {"path": "/elsewhere/python"}}')
    (tmp_path / "env/bin").mkdir(parents=True)
    (tmp_path / "env/bin/python").symlink_to(sys.executable)
    request = Request(python="env", **node)
    assert local_python(engine.context_of(engine.gather(request)), request) == str(tmp_path / "env/bin/python")
