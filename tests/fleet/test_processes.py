"""`preflight fleet` on real processes that meet in a real store."""

import json
import signal
import socket
import sys

import pytest

from tests.fleet.launch import FLEET, free_port, run_together, srun_variables
from tests.stubs import nvml

JSON, SHORT_WAIT = ("--format", "json"), ("--timeout", "8")
KILLER = """\
import os, signal
from preflight import Result, check
from preflight.fleet.member import Member

def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)

if os.environ.get("DIE") == "after answering":
    Member.obey = die

@check("site.killer")
def killer(ctx):
    "Ends this node while it checks itself."
    return die() if os.environ.get("DIE") == "checking" else Result.ok("alive")
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stub driver is a Linux library")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = nvml.build(tmp_path_factory.mktemp("driver"))
    return lambda **machine: nvml.environment(folder, **{"gpus": 4} | machine)


@pytest.fixture
def killer(tmp_path):
    (tmp_path / "killer.py").write_text(KILLER)
    return "--plugin", str(tmp_path / "killer.py")


def srun(variables, *options, nodes=3, prefix=()):
    """`variables` has an entry for each node that starts."""
    port, command = free_port(), [*prefix, *FLEET, *options]
    return run_together(*((command, srun_variables(node, port, nodes) | env) for node, env in variables.items()))


def codes(ended):
    return [one.returncode for one in ended]


def problems(report, id):
    return [
        (one["status"], one["nodes"], one["summary"])
        for one in report["checks"]
        if one["id"] == id and one["status"] in ("warn", "fail")
    ]


def test_three_nodes_with_differing_drivers(driver):
    machines = [driver(), driver(driver="570.86.15"), driver(faults={"2.remap": "0 1"})]
    few_files = ("sh", "-c", 'ulimit -Sn 256 && exec "$@"', "-")  # node 0 raises it, and must still report it
    ended = srun(dict(enumerate(machines)), *JSON, prefix=few_files)
    report = json.loads(ended[0].stdout)
    assert codes(ended) == [1, 1, 1]
    assert [one.stdout + one.stderr for one in ended[1:]] == ["", ""]
    assert [one[:2] for one in problems(report, "cuda.health")] == [("fail", ["gpu03"])]
    assert problems(report, "fleet.drift") == [("warn", ["gpu02"], "driver is 570.86.15, not 580.95.05")]
    assert report["sbatch_exclude"] == "gpu03"


def test_an_absent_node_is_named(driver):
    ended = srun({0: driver(), 2: driver()}, *SHORT_WAIT)
    assert codes(ended) == [1, 1]
    assert "gpu02: did not arrive in 8 s" in ended[0].stdout
    assert ended[0].stdout.endswith("sbatch --exclude=gpu02\n")


@pytest.mark.parametrize("when", ["checking", "after answering"])
def test_a_killed_node_is_named(driver, killer, when):
    ended = srun({0: driver(), 1: driver(), 2: driver() | {"DIE": when}}, *SHORT_WAIT, *JSON, *killer)
    report = json.loads(ended[0].stdout)
    assert codes(ended) == [1, 1, -signal.SIGKILL]
    assert [one["state"] for one in report["nodes"]] == ["checked", "checked", "silent"]
    assert report["sbatch_exclude"] == "gpu03"


def test_the_others_name_node_0_when_it_is_killed(killer):
    ended = srun({0: {"DIE": "checking"}, 1: {}, 2: {}}, *SHORT_WAIT, *killer)
    assert codes(ended) == [-signal.SIGKILL, 1, 1]
    assert all("gpu01 leads the fleet, and does not answer" in one.stderr for one in ended[1:])


def test_bad_input_on_every_node_is_said_once_and_exits_2_everywhere(tmp_path):
    ended = srun({0: {}, 1: {}}, "--config", str(tmp_path / "absent.yaml"), nodes=2)
    assert codes(ended) == [2, 2]
    assert ["no such file" in one.stderr for one in ended] == [True, False]


def test_torchrun_with_a_process_for_each_rank(driver):
    port = str(free_port())

    def agent(node):
        shape = ("--nnodes", "2", "--nproc-per-node", "2", "--node-rank", str(node))
        meeting = ("--master-addr", "127.0.0.1", "--master-port", port)
        job = ("--set", "launch.device=cpu", "--set", f"launch.master_port={port}")
        choice = ("--select", "dist.rendezvous", "--select", "fleet.drift", "--strict")
        command = [sys.executable, "-m", "torch.distributed.run", *shape, *meeting, *FLEET[1:], *job, *choice]
        return command, driver(gpus=4 - node) | {"GLOO_SOCKET_IFNAME": "lo"}

    ended = run_together(agent(0), agent(1))
    assert codes(ended) == [1, 1]
    assert ended[0].stdout.count("a fleet of 2 nodes; 2 nodes × 2 ranks on CPU") == 1 and ended[1].stdout == ""
    assert "#1: GPU count is 3" in ended[0].stdout
    assert "in use" not in ended[0].stdout  # the fleet's own port


def test_a_taken_port_is_bad_input():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        (ended,) = run_together((FLEET, srun_variables(0, holder.getsockname()[1])))
    assert ended.returncode == 2
    assert "set MASTER_PORT to a free port" in ended.stderr
