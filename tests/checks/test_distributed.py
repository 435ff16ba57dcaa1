import json
import socket
from dataclasses import replace

import pytest

from preflight import engine
from preflight.job import read_job
from preflight.job.native import read_settings
from preflight.records.measurement import Measurement, RankComparison, RunOutcome
from preflight.records.request import Request
from preflight.records.script import ScriptFacts
from preflight.records.spec import JobSpec
from tests.support import JOB_FILE, facts_for, run_preflight, text_of, verdicts

TWO = {"launch.nproc": 2}
NODES = {"launch.nproc": 8, "launch.nnodes": 2}
BUSY = {"network": {"busy_ports": [29400, 29500, 29501]}}
INFINIBAND = {"infiniband": True, "infiniband_devices": ["mlx5_0", "mlx5_10"]}


def launched(command):
    return read_job(Request(command=tuple(command.split())))


def reading_of(job, **fields):
    return JobSpec(read_settings(job, JOB_FILE), sources=(JOB_FILE,), **fields)


def nccl(env, job=TWO, **machine):
    return verdicts(job, {"env": env, **machine})["dist.nccl"]


@pytest.mark.parametrize(
    ("value", "status"),
    [
        *((value, "pass") for value in ("ens", "=ens5", "eth0,ens5", "^docker,lo", "^=ens", "lo", "x", "")),
        *((value, "fail") for value in ("eth0", "=ens", "eth0, ens5", "^lo,ens", '"ens5"', "ENS5")),
    ],
)
def test_interface_filters(value, status):
    assert nccl({"NCCL_SOCKET_IFNAME": value}).status == status


def test_an_interface_that_is_missing_fails_only_a_job_that_surely_uses_it():
    env = {"NCCL_SOCKET_IFNAME": "eth0"}
    assert nccl(env).fixes[0].paste == "export NCCL_SOCKET_IFNAME=ens5"
    assert nccl(env, {"launch.nproc": 1}).status == nccl(env, TWO | {"launch.device": "cpu"}).status == "skip"
    assert nccl(env, network={"interfaces": None}).status == nccl(env, login_node=True).status == "skip"
    guess = reading_of(TWO)
    guess = replace(guess, settings={key: value._replace(origin="guessed") for key, value in guess.settings.items()})
    assert nccl(env, guess).status == "warn"
    assert nccl(env, TWO | {"launch.env": {"NCCL_SOCKET_IFNAME": "ens5"}}).status == "pass"


@pytest.mark.parametrize(
    ("name", "value", "says"),
    [
        ("NCCL_P2P_DISABLE", "true", "NCCL_P2P_DISABLE=1"),
        ("NCCL_SHM_DISABLE", "2", "only 1 counts"),
        ("NCCL_P2P_LEVEL", "nvl", "NCCL_P2P_LEVEL=NVL"),
        ("NCCL_DEBUG", "WARNING", "NCCL_DEBUG=WARN"),
        ("NCCL_BUFFSIZE", "8M", "NCCL_BUFFSIZE=8388608"),
        ("NCCL_SOCKET_IFNAMES", "ens5", "NCCL_SOCKET_IFNAME=ens5"),
        ("NCCL_DISABLE_P2P", "1", "NCCL_P2P_DISABLE=1"),
        ("NCCL_NVLS_DISABLE", "1", "NCCL_NVLS_ENABLE=0"),
        ("NCLL_DEBUG", "INFO", "NCCL_DEBUG=INFO"),
        ("nccl_debug", "INFO", "NCCL_DEBUG=INFO"),
        ("NCCL_ASYNC_ERROR_HANDLING", "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING=1"),
    ],
)
def test_a_setting_that_is_misread_warns(name, value, says):
    verdict = nccl({name: value})
    assert verdict.status == "warn" and says in text_of(verdict)


def test_what_images_clouds_and_frameworks_set_is_left_alone():
    env = {
        "NCCL_VERSION": "2.27.3",
        "NCCL_TIMEOUT": "1800",
        "NCCL_DEBUG": "info",
        "NCCL_P2P_DISABLE": "0",
        "NCCL_FASTRAK_IFNAME": "eth1",
        "NCCL_GPUDIRECTTCPX_CTRL_DEV": "eth0",
        "NCCL_HOME": "/x",
        "NNODES": "2",
        "TORCH_NCCL_BLOCKING_WAIT": "1",
        "NCCL_BLOCKING_WAIT": "1",
        "NCCL_NET_GDR_LEVEL": "PHB",
    }
    assert nccl(env).summary == "10 settings, and none is wrong"
    assert nccl({"NCCL_BLOCKING_WAIT": "1"}, torch={"version": "2.1.2"}).status == "pass"


def test_a_setting_from_a_file_is_mended_there():
    lines = [
        {"file": "/etc/nccl.conf", "name": "NCCL_SOCKET_IFNAME", "value": "eth0"},
        {"file": "/etc/nccl.conf", "name": "export NCCL_DEBUG", "value": "INFO"},
    ]
    text = text_of(nccl({"NCCL_SOCKET_IFNAME": "eth0"}, network={"nccl_lines": lines}))
    assert "in /etc/nccl.conf:\nNCCL_SOCKET_IFNAME=ens5" in text and "ignores the line for NCCL_DEBUG" in text


@pytest.mark.parametrize(
    ("env", "network", "status"),
    [
        ({"NCCL_IB_HCA": "mlx5_1"}, INFINIBAND, "pass"),
        ({"NCCL_IB_HCA": "=mlx5_0:1"}, INFINIBAND, "pass"),
        ({"NCCL_IB_HCA": "=mlx5_1"}, INFINIBAND, "warn"),
        ({"NCCL_IB_DISABLE": "1"}, INFINIBAND, "warn"),
        ({"NCCL_IB_DISABLE": "1", "FI_PROVIDER": "efa"}, INFINIBAND, "pass"),
        ({"NCCL_IB_DISABLE": "1"}, {}, "pass"),
        ({"NCCL_NET": "IB"}, {}, "warn"),
        ({"NCCL_SOCKET_IFNAME": "lo"}, {}, "warn"),
    ],
)
def test_across_nodes(env, network, status):
    assert nccl(env, NODES, network=network).status == status


@pytest.mark.parametrize(
    ("driver", "env", "status"),
    [("535.104.05", {}, "warn"), ("535.104.05", {"NCCL_P2P_DISABLE": "1"}, "pass"), ("550.54.14", {}, "pass")],
)
def test_rtx_40_peer_to_peer(driver, env, status):
    gpus = [{"name": "NVIDIA GeForce RTX 4090", "memory": "24GiB", "capability": "8.9", "count": 2}]
    assert nccl(env, gpus=gpus, driver={"version": driver}).status == status


@pytest.mark.parametrize(
    ("options", "torch", "status"),
    [
        ("", "2.8.0", "fail"),
        ("", "2.11.0", "warn"),
        ("", "2.12.0", "pass"),
        ("--master_port 29500", "2.12.0", "fail"),
        ("--master_port 29502", "2.8.0", "pass"),
        ("--standalone", "2.8.0", "pass"),
        ("--rdzv_backend c10d", "2.8.0", "warn"),
        ("--rdzv_backend c10d --rdzv_endpoint localhost:29500", "2.8.0", "warn"),
        ("--rdzv_backend c10d --rdzv_endpoint localhost:0", "2.8.0", "pass"),
        ("--nnodes 2 --master_addr node0 --node_rank 0", "2.12.0", "fail"),
        ("--nnodes 2 --master_addr node0 --node_rank 1", "2.12.0", "pass"),
        ("--nnodes 2 --master_addr node0", "2.12.0", "warn"),
    ],
)
def test_a_busy_port_under_torchrun(options, torch, status):
    job = launched(f"torchrun --nproc_per_node 2 {options} train.py")
    assert verdicts(job, BUSY | {"torch": {"version": torch}})["dist.rendezvous"].status == status


def test_a_busy_port_in_everyday_situations():
    job = TWO | {"launch.master_port": 29500}

    def status(job, **machine):
        return verdicts(job, BUSY | machine)["dist.rendezvous"].status

    assert verdicts(job, BUSY)["dist.rendezvous"].fixes[0].set == {"launch.master_port": 29502}
    assert status(job, taken_at="2026-01-01T00:00:00Z") == "warn"
    assert status(reading_of(job, local_rank=0)) == status(job, login_node=True) == status({}) == "skip"


def test_a_port_that_is_really_held():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = f"launch.master_port={server.getsockname()[1]}"
        done = run_preflight("--nproc", 2, "--set", port, "--select", "dist.rendezvous", "--format", "json")
    assert (done.returncode, json.loads(done.stdout)["status"]) == (1, "fail")


@pytest.mark.parametrize(
    ("job", "status"),
    [
        (NODES | {"launch.master_addr": "localhost"}, "fail"),
        (NODES | {"launch.master_addr": "127.0.0.1", "launch.node_rank": 0}, "warn"),
        (NODES | {"launch.master_addr": "10.0.0.1"}, "pass"),
        (TWO | {"launch.master_addr": "localhost"}, "pass"),
    ],
)
def test_the_address(job, status):
    assert verdicts(job)["dist.rendezvous"].status == status


@pytest.mark.parametrize(
    ("device", "env", "status"),
    [("cpu", "ens", "fail"), ("cuda", "ens", "warn"), ("cpu", "ens5", "pass"), ("cpu", "", "warn")],
)
def test_gloos_interface(device, env, status):
    machine = {"env": {"GLOO_SOCKET_IFNAME": env}, "network": {"hostname_is_loopback": True}}
    assert verdicts(NODES | {"launch.device": device}, machine)["dist.rendezvous"].status == status


@pytest.mark.parametrize(
    ("job", "status"),
    [
        ({"launch.start_method": "fork"}, "warn"),
        ({"launch.start_method": "fork", "launch.device": "cpu"}, "skip"),
        ({"launch.start_method": "spawn"}, "pass"),
        ({"loader.num_workers": 4, "loader.start_method": "fork"}, "pass"),
        ({"loader.num_workers": 4, "loader.start_method": "fork", "dataset.cache": "gpu"}, "warn"),
    ],
)
def test_forks(job, status):
    assert verdicts(TWO | job)["dist.fork"].status == status


def test_the_line_that_touches_cuda_before_a_fork_is_named():
    job = reading_of({"launch.start_method": "fork"}, script=ScriptFacts(cuda_before_fork="train.py:12: x.cuda()"))
    assert "train.py:12" in text_of(verdicts(job)["dist.fork"])


def test_nccl_cannot_join_ranks_on_the_cpu():
    job = {"launch.nproc": 2, "launch.device": "cpu", "launch.backend": "nccl"}
    verdict = verdicts(job)["dist.nccl"]
    assert verdict.status == "fail" and verdict.fixes[0].set == {"launch.backend": "gloo"}
    assert verdicts(job | {"launch.device": "auto"}, {"gpus": []})["dist.nccl"].status == "skip"


@pytest.mark.parametrize(("is_partial", "status"), [(False, "pass"), (True, "warn")])
def test_ranks_that_could_not_be_compared_to_the_end_do_not_pass(is_partial, status):
    run = Measurement(outcome=RunOutcome(finished=True), ranks=RankComparison(agreed=9, is_partial=is_partial))
    report = engine.report_on(facts_for({"launch.nproc": 4}, {}).with_measurement(run))
    assert next(one for one in report.checks if one.id == "dist.ranks").status == status
