"""cuda.driver, cuda.arch and cuda.libraries."""

import pytest

from preflight.records.gpu import Driver
from preflight.records.script import ScriptFacts
from preflight_checks.cuda.targets import Support, support, targets_of
from tests.checks.cuda import JOB, NO_GPU, cards, foreign, judged
from tests.support import text_of

OLD_DRIVER = {"driver": {"version": "470.82.01", "cuda": "11.4"}}
NO_TORCH = {"torch": {"installed": False, "version": None, "cuda": None, "archs": None}}
GUESSED = {"python": {"guessed": True}}
AUTO = {"launch.device": "auto"}
OPTIX = {"requires.libraries": ["libnvoptix.so.1"]}


@pytest.mark.parametrize(
    ("job", "machine", "status", "words"),
    [
        (JOB, OLD_DRIVER, "fail", "whl/cu118"),
        (None, OLD_DRIVER, "fail", "570 or later"),
        (AUTO, OLD_DRIVER, "warn", "is_available() is False"),
        (foreign(), OLD_DRIVER, "warn", "stops at 11.4"),
        (JOB, OLD_DRIVER | GUESSED, "warn", "--python"),
        (JOB, OLD_DRIVER | {"wsl": {"version": 2}}, "fail", "Windows' NVIDIA driver"),
        (JOB, {"driver": {"cuda": "11.4", "compat": True}}, "warn", "forward-compatibility"),
        (JOB, {"driver": {"version": "470.82.01", "cuda": None}}, "fail", "stops at 11.4"),
        (JOB, {"driver": {"version": "525.60.13", "cuda": "12.0"}}, "pass", "newer PTX"),
        (JOB, {"driver": {"cuda": "10.1"}, "torch": {"cuda": "10.2"}}, "fail", "440 or later"),
        (JOB, {"torch": {"cuda": None}}, "fail", "whl/cu126"),
        (None, {"torch": {"cuda": None}}, "warn", "CPU-only"),
        (AUTO, {"torch": {"cuda": None}}, "warn", "CPU-only"),
        (AUTO, NO_GPU | {"torch": {"cuda": None}}, "skip", "no GPU"),
        (JOB, NO_TORCH, "fail", "not installed"),
        (JOB, NO_TORCH | GUESSED, "warn", "--python"),
        (None, NO_TORCH, "warn", "pip install torch"),
        (foreign(script=ScriptFacts(("torch",))), NO_TORCH, "fail", "not installed"),
        (JOB, {"gpus": None, "driver": {"problem": "mismatch"}}, "fail", "reboot"),
        (None, {"gpus": None, "driver": {"problem": "mismatch"}}, "fail", "reboot"),
        ({"launch.device": "cpu"}, {"gpus": None, "driver": {"problem": "mismatch"}}, "skip", "CPU"),
        (JOB, {"gpus": None, "driver": {"problem": "hung"}}, "warn", "does not answer"),
        (JOB, {"gpus": [], "driver": {"problem": "unloaded", "cards": 2}}, "fail", "modprobe"),
        (None, {"gpus": [], "driver": {"problem": "missing", "cards": 2}}, "warn", "2 NVIDIA cards"),
    ],
)
def test_driver(job, machine, status, words):
    verdict = judged("driver", job, machine)
    assert verdict.status == status
    assert words in text_of(verdict)


@pytest.mark.parametrize(
    ("archs", "capability", "expected"),
    [
        ("sm_86", "8.9", Support.NATIVE),
        ("sm_86", "8.0", Support.NONE),
        ("sm_70", "8.0", Support.NONE),
        ("sm_100", "12.0", Support.NONE),
        ("sm_120", "12.1", Support.NATIVE),
        ("sm_70 compute_70", "12.0", Support.PTX),
        ("7.0+PTX", "8.6", Support.PTX),
        ("compute_90", "8.6", Support.NONE),
        ("sm_90a compute_90a", "10.0", Support.NONE),
        ("sm_100a", "10.3", Support.NONE),
        ("sm_100f", "10.3", Support.NATIVE),
        ("compute_100f", "12.0", Support.NONE),
        ("sm_80", "8.7", Support.NONE),
        ("sm_87", "8.9", Support.NONE),
        ("sm_101", "11.0", Support.NATIVE),
        ("sm_80", None, Support.UNKNOWN),
    ],
)
def test_which_code_runs_where(archs, capability, expected):
    assert support(targets_of(archs.split()), capability, "12.8", Driver(cuda="12.8")) is expected


@pytest.mark.parametrize(("built", "driver", "runs"), [("12.8", "12.4", False), ("12.6", "12.5", True)])
def test_ptx_needs_a_driver_that_knows_its_version(built, driver, runs):
    level = support(targets_of(["compute_70"]), "8.0", built, Driver(cuda=driver))
    assert level is (Support.PTX if runs else Support.PTX_TOO_NEW)


@pytest.mark.parametrize(
    ("capability", "archs", "driver", "status", "words"),
    [
        ("12.0", ["sm_90"], "12.8", "fail", "whl/cu128"),
        ("12.0", ["sm_90"], "13.0", "fail", "whl/cu130"),
        ("6.1", ["sm_75"], "13.0", "fail", "whl/cu126"),
        ("14.0", ["sm_120"], "14.0", "fail", "nightly"),
        ("8.7", ["sm_80"], "12.8", "fail", "JetPack"),
        ("12.0", ["sm_90", "compute_90"], "12.8", "warn", "only through PTX"),
        ("9.0", ["sm_80", "compute_80"], "12.2", "fail", "570 or later"),
        ("8.9", ["sm_86"], "12.8", "pass", "8.9"),
        ("8.9", ["gfx90a"], "12.8", "skip", "unknown"),
    ],
)
def test_arch(capability, archs, driver, status, words):
    machine = {"gpus": [cards("Card", capability)], "torch": {"archs": archs}, "driver": {"cuda": driver}}
    for job in (JOB, None, AUTO, foreign()):
        verdict = judged("arch", job, machine)
        assert verdict.status == status
        assert words in text_of(verdict)


@pytest.mark.parametrize(
    ("ranks", "env", "status"),
    [
        (1, {}, "warn"),
        (2, {}, "fail"),
        (1, {"CUDA_VISIBLE_DEVICES": "0"}, "warn"),  # CUDA's first is the faster one
        (1, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "fail"),
        (1, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "1"}, "pass"),
    ],
)
def test_an_old_display_card_fails_only_a_job_that_must_land_on_it(ranks, env, status):
    machine = {"gpus": [cards("GT 1030", "6.1"), cards("RTX 3090", "8.6")], "env": env}
    assert judged("arch", {"launch.nproc": ranks}, machine).status == status


@pytest.mark.parametrize(
    ("job", "machine", "status", "words"),
    [
        (OPTIX, {"runtime": "docker"}, "fail", "-e NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics"),
        (OPTIX, {"runtime": "kubernetes", "env": {"NVIDIA_DRIVER_CAPABILITIES": "video"}}, "fail", 'video,graphics"}'),
        (OPTIX, {"runtime": "host"}, "fail", "libnvidia-gl"),
        (foreign(guessed={"requires.libraries": ("libnvoptix.so.1",)}), {}, "warn", "missing"),
        ({"requires.libraries": ["libcuda.so"]}, {}, "pass", "found"),
        ({"requires.libraries": ["libown.so"]}, {}, "fail", "LD_LIBRARY_PATH"),
        ({"requires.libraries": ["libown.so"]}, {"taken_at": "2026-01-01"}, "warn", "snapshot"),
        ({"requires.libraries": ["libcudnn.so.9"]}, {}, "warn", "missing"),
        (JOB, {"driver": {"libraries": []}}, "fail", "libcuda.so.1"),
        (JOB, {"driver": {"libraries": []}, "taken_at": "2026-01-01"}, "warn", "libcuda.so.1"),
        (OPTIX | {"resources.gpus": 2}, NO_GPU, "skip", "unknown"),
    ],
)
def test_libraries(job, machine, status, words):
    verdict = judged("libraries", job, machine)
    assert verdict.status == status
    assert words in text_of(verdict)
