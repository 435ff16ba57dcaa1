"""`preflight fleet --live` across network namespaces: each node has its own address, on a bridge of our own."""

import json
import subprocess

import pytest

from tests.fleet.launch import FLEET, run_together, srun_variables

# The second interface of the third node leads nowhere. Everything ends with this shell.
NETWORK = """\
set -e
mount -t tmpfs none /run
ip link add name bridge0 type bridge
ip link set bridge0 up
for n in 1 2 3; do
    ip netns add node$n
    ip link add name port$n type veth peer name eth0 netns node$n
    ip link set port$n master bridge0 up
    ip -n node$n address add 10.77.0.$n/24 dev eth0
    ip -n node$n link set eth0 up
    ip -n node$n link set lo up
done
ip -n node3 link add name eth1 type veth peer name unplugged
ip -n node3 address add 10.76.0.3/24 dev eth1
ip -n node3 link set eth1 up
ip -n node3 link set unplugged up
echo ready
read -r done
"""


@pytest.fixture
def on_node():
    """Gives the words that run a command on a node."""
    command = ["sh", "-c", 'exec unshare -rmn sh -c "$0"', NETWORK]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        if holder.stdout.readline() != "ready\n":
            pytest.skip("cannot make network namespaces")
        enter = ["nsenter", "--target", str(holder.pid), "--user", "--mount", "--preserve-credentials", "--wd"]
        yield lambda node: [*enter, "ip", "netns", "exec", f"node{node + 1}"]


def test_the_all_reduce_crosses_nodes_and_finds_the_one_that_is_cut_off(on_node):
    options = ["--live", "--nproc", "1", "--set", "launch.device=cpu", "--select", "live.allreduce", "--format", "json"]

    def launch(node, interface):
        variables = {"MASTER_ADDR": "10.77.0.1", "GLOO_SOCKET_IFNAME": interface}
        return [*on_node(node), *FLEET, *options], srun_variables(node, 29500) | variables

    ended = run_together(launch(0, "eth0"), launch(1, "eth0"), launch(2, "eth1"))
    report = json.loads(ended[0].stdout)
    found = {one["status"]: one["nodes"] for one in report["checks"] if one["id"] == "live.allreduce"}
    assert [one.returncode for one in ended] == [1, 1, 1]
    assert found == {"pass": ["gpu01", "gpu02"], "fail": ["gpu03"]}
    assert report["sbatch_exclude"] == "gpu03"
