"""The probe, through the real pynvml and a compiled stand-in for the driver."""

import ctypes.util
import json
import os

import psutil
import pytest

from preflight.machine.file import machine_data, machine_from
from preflight.machine.nvidia import probe_nvidia
from preflight.machine.target import Target
from preflight.records.gpu import Health, Link
from preflight.records.machine import Machine
from preflight.records.settings import Setting
from preflight.records.spec import JobSpec
from preflight.records.units import GiB, MiB
from tests.stubs import nvml
from tests.support import JOB_FILE, run_preflight

without_a_driver = pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="there is a real driver")


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    return nvml.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def probe(stub, tmp_path):
    def probe(*arguments, seconds=60, **options):
        target = Target(JobSpec(), nvml.environment(stub, *arguments, **options), sysroot=str(tmp_path))
        gpus, driver, accelerator = probe_nvidia(target, seconds)
        machine = Machine(gpus=gpus, driver=driver, accelerator=accelerator)
        assert machine_from(json.loads(json.dumps(machine_data(machine))), "file") == machine
        return machine

    return probe


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def card(address, vendor):
    return {f"sys/bus/pci/devices/{address}/{name}": text for name, text in (("vendor", vendor), ("class", "0x030200"))}


def test_a_healthy_node(probe):
    machine = probe(2, "H100", driver="570.86.15", cuda="12.8")
    assert (machine.driver.version, machine.driver.cuda, machine.driver.problem) == ("570.86.15", "12.8", None)
    assert "libcuda.so.1" in machine.driver.libraries
    gpu = machine.gpus[1]
    assert (gpu.name, gpu.capability, gpu.uuid) == ("NVIDIA H100 80GB HBM3", "9.0", nvml.uuid(1))
    assert (gpu.memory, gpu.free, gpu.reserved) == (81559 * MiB, 81079 * MiB, 480 * MiB)
    assert gpu.link == Link(4, 16, 16, nvlinks=18, peer_access=True)
    assert gpu.health == Health(False, 0, False, False, (), "ready")


@pytest.mark.parametrize("fault", [nvml.UNSUPPORTED, nvml.NO_PERMISSION, nvml.NO_FUNCTION])
def test_a_query_without_an_answer_is_unknown(probe, fault):
    keys = "memory ecc remap throttle nvlinks p2p fabric processes compute_mode pcie_width pcie_max_width"
    machine = probe(2, "H100", faults=dict.fromkeys(keys.split(), fault))
    gpu = machine.gpus[0]
    assert (gpu.health, gpu.link) == (Health(lost=False), Link(pcie_generation=4))
    assert (gpu.memory, gpu.processes, gpu.compute_mode, machine.driver.problem) == (None, None, None, None)


def test_an_older_driver_gives_memory_in_the_first_format(probe):
    gpu = probe(faults={"memory_v2": nvml.NO_FUNCTION}).gpus[0]
    assert (gpu.memory, gpu.reserved) == (80 * GiB, None)


def test_faults_are_read_from_each_gpu(probe):
    faults = {"0.ecc": 2, "0.ecc_lifetime": 9, "1.remap": "1 1", "1.throttle": 0xC4, "1.fabric": "3 5"}
    faults |= {"2.handle": nvml.LOST, "3.memory": nvml.LOST, "4.handle": nvml.NO_PERMISSION}
    first, second, third, fourth = (gpu.health for gpu in probe(5, faults=faults).gpus)
    assert first.ecc_errors == 2
    assert second == Health(False, 0, True, True, ("overheating", "power brake"), "failed")
    assert (third.lost, fourth.lost) == (True, True)


def test_other_processes_are_named_and_our_own_memory_is_free(probe, tmp_path):
    write(tmp_path, {"proc/4194000/comm": "trainer\n"})
    processes = f"4194000 {3 * GiB} {os.getpid()} {GiB}"
    gpu = probe(faults={"processes": processes, "memory": f"{80 * GiB} 0 {4 * GiB}"}).gpus[0]
    assert (gpu.processes, gpu.free) == (((4194000, "trainer", 3 * GiB),), 77 * GiB)


def test_mig_instances_replace_their_gpu(probe):
    faults = {"0.mig": 2, "memory_v2": 0}
    for slot, size in enumerate((10, 20)):
        faults |= {f"0.mig{slot}.uuid": f"MIG-{slot}", f"0.mig{slot}.memory": f"{size * GiB} 0 0"}
    gpus = probe(2, faults=faults).gpus
    assert [gpu.memory for gpu in Machine(gpus=gpus).visible_gpus] == [10 * GiB]
    assert [gpu.memory for gpu in Machine(gpus=gpus, env={"CUDA_VISIBLE_DEVICES": "MIG-1"}).visible_gpus] == [20 * GiB]


def test_a_gpu_that_shares_the_hosts_memory(probe):
    gpu = probe(1, "GB10").gpus[0]
    assert (gpu.unified, gpu.memory) == (True, None)


@pytest.mark.parametrize(
    ("fault", "problem", "gpus"),
    [
        (nvml.NOT_LOADED, "unloaded", ()),
        (nvml.NO_GPU, None, ()),
        (nvml.MISMATCH, "mismatch", None),
        (nvml.BLOCKED, "blocked", None),
        (nvml.LOST, "lost", None),
        (nvml.UNKNOWN, "unreadable", None),
        (nvml.CRASH, "unreadable", None),
    ],
)
def test_a_driver_that_does_not_start(probe, fault, problem, gpus):
    machine = probe(faults={"init": fault})
    assert (machine.driver.problem, machine.gpus) == (problem, gpus)


def test_a_crash_keeps_what_was_learnt_and_names_the_call(probe):
    machine = probe(2, faults={"1.ecc": nvml.CRASH})
    assert [gpu.capability for gpu in machine.gpus] == ["8.0", "8.0"]
    assert machine.driver.problem_detail == "nvmlDeviceGetTotalEccErrors on GPU 1 (signal 11)"


def test_a_call_that_hangs_is_named_and_leaves_no_process(probe):
    before = set(psutil.Process().children())
    for seconds in (1, 30):  # a busy machine may not reach the call within the first
        machine = probe(2, faults={"1.remap": nvml.HANG}, seconds=seconds)
        if "nvmlDeviceGetRemappedRows on GPU 1" in machine.driver.problem_detail:
            break
    assert machine.driver.problem == "hung"
    assert [gpu.memory for gpu in machine.gpus] == [80 * GiB] * 2
    assert set(psutil.Process().children()) <= before


@without_a_driver
@pytest.mark.parametrize(
    ("files", "cards", "accelerator"),
    [
        ({}, None, None),
        (card("0000:01:00.0", "0x10de") | card("0000:02:00.0", "0x1002"), 1, None),
        (card("0000:02:00.0", "0x1002"), None, "amd"),
        (card("0000:00:02.0", "0x8086"), None, None),
    ],
)
def test_without_a_driver_the_bus_says_what_is_there(tmp_path, files, cards, accelerator):
    write(tmp_path, files)
    gpus, driver, maker = probe_nvidia(Target(JobSpec(), {}, sysroot=str(tmp_path)), 60)
    assert (gpus, driver.problem, driver.cards, maker) == ((), "missing", cards, accelerator)


@without_a_driver
def test_a_jetson_has_cuda_without_nvml(tmp_path):
    write(tmp_path, {"etc/nv_tegra_release": "# R35", "proc/device-tree/model": "Jetson AGX Orin\0"})
    (gpu,), driver, _ = probe_nvidia(Target(JobSpec(), {}, sysroot=str(tmp_path)), 60)
    assert (gpu.name, gpu.unified, driver.problem) == ("Jetson AGX Orin", True, None)


def test_libraries_are_found_on_the_jobs_path_and_in_the_loaders_cache(stub, tmp_path):
    write(tmp_path, {"compat/libcuda.so.1": "", "lib/libown.so.2": ""})
    write(tmp_path, {"etc/ld.so.cache": f"glibc-ld.so.cache1.1\0{tmp_path}/lib/libown.so.2\0/gone/libold.so\0"})
    values = {
        "launch.env": {"LD_LIBRARY_PATH": f"{tmp_path}/compat"},
        "requires.libraries": ("libown.so.2", "libold.so"),
    }
    spec = JobSpec({key: Setting(value, "stated", JOB_FILE) for key, value in values.items()})
    _, driver, _ = probe_nvidia(Target(spec, nvml.environment(stub), sysroot=str(tmp_path)), 60)
    assert driver.compat
    assert {"libown.so.2", "libold.so"} & set(driver.libraries) == {"libown.so.2"}


def test_the_command_fails_a_failed_remap(stub):
    env = nvml.environment(stub, 4, faults={"2.remap": "0 1"})
    done = run_preflight("--format", "json", "--select", "cuda.health", env=env)
    health = next(one for one in json.loads(done.stdout)["checks"] if one["id"] == "cuda.health")
    assert (done.returncode, health["summary"]) == (1, "bad memory could not be remapped on GPU 2")
