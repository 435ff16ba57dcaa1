"""The GPU paths of `--live` and `fleet`, with a CUDA build of torch on virtual GPUs."""

import json

import pytest

from preflight.runner import virtual_gpu
from tests.fleet.launch import FLEET, free_port, run_together, srun_variables
from tests.runner.virtual_gpu.harness import cards, cuda_torch
from tests.support import run_preflight

# torch's NCCL backend runs, but the virtual GPU moves nothing, so gloo carries the sum.
SITE = """\
import os, sys
if any(word.endswith("agent.py") for word in sys.orig_argv):
    import torch.distributed as dist
    from preflight.runner.agent.substitutes import device
    from preflight.runner.agent.substitutes.values import shadows
    shadows.NUMBERS.each = 2**20
    device.install()
    over_nccl = dist.all_reduce
    def all_reduce(tensor):
        over_nccl(tensor)
        if "DROP_THE_SUM" not in os.environ:
            over_nccl(carried := tensor.cpu(), group=dist.new_group(backend="gloo"))
            tensor.copy_(carried)
    dist.all_reduce = all_reduce
"""


@pytest.fixture
def machine(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    common = {"PYTHONPATH": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo", "PREFLIGHT_LIVE_SECONDS": "280"}
    yield lambda choice: virtual_gpu.environment(cards(choice), str(tmp_path)) | common
    assert virtual_gpu.faults(str(tmp_path)) == ()


def checks_of(done):
    assert done.stdout, done.stderr
    return {check["id"]: check for check in json.loads(done.stdout)["checks"]}


@cuda_torch
def test_every_gpu_multiplies_and_a_wrong_sum_over_nccl_fails(machine):
    options = ("--live", "--format=json", "--select=live.gpu", "--select=live.allreduce")
    checks = checks_of(run_preflight(*options, env=machine("H100:2") | {"DROP_THE_SUM": "1"}))
    assert checks["live.gpu"]["summary"] == "2 GPUs multiplied correctly"
    assert checks["live.allreduce"]["status"] == "fail"
    assert "summed values are wrong" in json.dumps(checks["live.allreduce"])


@cuda_torch
def test_a_fleet_sums_over_nccl_and_sees_that_its_cards_differ(machine):
    command = [*FLEET, "--live", "--format=json", "--select=live.allreduce", "--select=fleet.drift", "--timeout=280"]
    port = free_port()
    nodes = [machine(card) | srun_variables(node, port, nodes=2) for node, card in enumerate(["H100", "A100"])]
    leader, _ = run_together(*((command, env) for env in nodes))
    assert checks_of(leader)["live.allreduce"]["summary"] == "2 ranks summed across nodes over nccl"
    assert "GPU model is NVIDIA H100 80GB HBM3" in leader.stdout
