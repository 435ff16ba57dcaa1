"""cuda.extensions and cuda.jit."""

import pytest

from preflight import engine
from preflight.records.request import Request
from preflight.records.script import ScriptFacts
from tests.checks.cuda import JOB, NO_GPU, cards, foreign, judged
from tests.support import facts_for, text_of

NEEDS = {"requires.extensions": ["ops"]}
UNLINKED = {"archs": ["sm_80"], "missing_symbols": ["_ZN3c104goneEv"]}
TOOLS = ["nvcc", "ninja", "cc", "c++"]


def having(name="ops", **fields):
    return {"extensions": [{"name": name, **fields}]}


def importing(name):
    return foreign(script=ScriptFacts((name,)))


def groups(*pairs):
    archs = [arch for arch, _ in pairs]
    return having(archs=archs, groups=[{"archs": [arch], "files": files} for arch, files in pairs])


@pytest.mark.parametrize(
    ("job", "machine", "status", "words"),
    [
        (NEEDS, having(archs=["sm_75"]), "fail", 'TORCH_CUDA_ARCH_LIST="8.0"'),
        ({"requires.extensions": ["ops.cuda"]}, having(archs=["sm_75"]), "fail", "no kernel image"),
        (importing("ops"), having(archs=["sm_75"]), "fail", "no code for the A100"),
        (JOB, having(archs=["sm_75"]), "warn", "--ignore cuda.extensions:ops"),
        (None, having(archs=["sm_75"]), "warn", "no code"),
        (foreign(script=ScriptFacts(("torch",))), having(archs=["sm_75"]), "warn", "no code"),
        (foreign(guessed={"requires.extensions": ("ops",)}), having(archs=["sm_75"]), "warn", "no code"),
        (NEEDS, having(archs=["sm_75"]) | {"python": {"guessed": True}}, "warn", "--python"),
        (NEEDS, having(archs=["sm_75"], jit=True, path="/a b/ops"), "warn", "rm -r '/a b/ops'"),
        (importing("torchvision"), having("torchvision", archs=["sm_75"]), "warn", "torch==2.8.0"),
        (JOB, having("torchvision", archs=["sm_90"]) | {"torch": {"archs": ["sm_90"]}}, "skip", "torch's build"),
        (NEEDS, having(archs=["sm_75", "compute_75"]), "warn", "PTX"),
        (JOB, having(archs=["sm_75", "compute_75"]), "pass", "ops"),
        (NEEDS, having(archs=["compute_75"], ptx_needs="13.0"), "fail", "580 or later"),
        (NEEDS, groups(("sm_75", 9), ("sm_80", 1)), "warn", "parts of ops"),
        (NEEDS, groups(("sm_80", 9), ("sm_90", 1)), "pass", "ops"),
        (NEEDS, groups(("sm_90a", 9), ("sm_80", 1)), "pass", "ops"),
        (NEEDS, having(archs=[]), "warn", "without CUDA"),
        (NEEDS, having(), "skip", "unknown"),
        (NEEDS, having(archs=["sm_80"], cuda="11"), "warn", "libcudart.so.11"),
        (NEEDS, having(**UNLINKED), "fail", "undefined symbol: _ZN3c104goneEv"),
        (NEEDS | {"launch.device": "cpu"}, NO_GPU | having(**UNLINKED), "fail", "another torch"),
        (NEEDS, having(**UNLINKED, partly_links=True), "warn", "another torch"),
        (JOB, having(**UNLINKED), "warn", "another torch"),
        (importing("xformers"), having("xformers", **UNLINKED), "warn", "another torch"),
        (importing("torchvision"), having("torchvision", version="0.22.1", **UNLINKED), "fail", "whl/cu128"),
        (importing("torchvision"), having("torchvision", version="0.14.1", **UNLINKED), "warn", "another torch"),
        (NEEDS, {}, "fail", "not installed"),
        (NEEDS, {"taken_at": "2026-01-01"}, "warn", "snapshot"),
    ],
)
def test_extensions(job, machine, status, words):
    verdict = judged("extensions", job, machine)
    assert verdict.status == status
    assert words in text_of(verdict)


@pytest.mark.parametrize(
    ("builds", "gpus", "status", "words"),
    [
        ([70], ["8.0"], "warn", "FullyFusedMLP"),
        ([75, 80, 90], ["8.6"], "warn", "built for 80, and slower on 86"),
        ([75, 86], ["8.6"], "pass", "tinycudann"),
        ([86], ["8.0"], "fail", "TCNN_CUDA_ARCHITECTURES=80"),
        ([86], ["8.6", "7.5"], "fail", "TCNN_CUDA_ARCHITECTURES=75,86"),  # the oldest visible GPU decides
        ([103], ["12.0"], "fail", "Could not find"),  # its PTX would run, but the loader never tries it
        ([121], ["12.1"], "pass", "tinycudann"),
    ],
)
def test_tinycudann_picks_its_build_by_its_own_rule(builds, gpus, status, words):
    archs = [f"{kind}_{build}" for build in builds for kind in ("sm", "compute")]
    machine = having("tinycudann", archs=archs) | {"gpus": [cards(f"Card {one}", one) for one in gpus]}
    verdict = judged("extensions", {"requires.extensions": ["tinycudann"]}, machine)
    assert verdict.status == status
    assert words in text_of(verdict)
    assert "TORCH_CUDA_ARCH_LIST" not in text_of(verdict)


def test_one_extension_can_be_ignored():
    machine = {"extensions": [{"name": "apex", "archs": ["sm_70"]}, {"name": "ops", "archs": ["sm_80"]}]}
    facts = facts_for(JOB, machine)._replace(request=Request(machine="m", ignore=("cuda.extensions:apex",)))
    assert {one.id: one.status for one in engine.report_on(facts).checks}["cuda.extensions"] == "pass"


def locked(age, torch="2.8.0"):
    return {"jit": {"locks": [{"path": "/cache/ops/lock", "age_seconds": age}]}, "torch": {"version": torch}}


@pytest.mark.parametrize(
    ("job", "machine", "status", "words"),
    [
        (JOB, locked(7200), "warn", "rm /cache/ops/lock"),
        (NEEDS, locked(7200), "fail", "2 hours old"),
        (NEEDS, locked(60), "warn", "another node"),
        (NEEDS, locked(7200) | {"taken_at": "2026-01-01"}, "warn", "stale lock"),
        (NEEDS, locked(7200, torch="2.14.1"), "skip", "unknown"),
        (JOB, {"jit": {"nvcc": "12.4", "tools": TOOLS}}, "pass", "nvcc 12.4"),
        (JOB, {"jit": {"nvcc": "11.8", "tools": TOOLS}}, "skip", "nothing that needs it"),
        (NEEDS, having(source_only=True) | {"jit": {"nvcc": "11.8", "tools": TOOLS}}, "warn", "CUDA 12.8 toolkit"),
        (NEEDS, having(source_only=True) | {"jit": {"tools": TOOLS[1:]}}, "warn", "ops needs nvcc"),
        (JOB, having(jit=True) | {"jit": {"nvcc": "12.4"}, "gpus": [cards("B", "12.0")]}, "warn", "cannot build"),
        ({"train.compile": True}, {"jit": {"tools": []}}, "warn", "torch.compile needs a C compiler"),
        ({"train.strategy": "zero2", "train.offload": "optimizer"}, {"jit": {"tools": ["c++"]}}, "warn", "ninja"),
        (JOB, {"env": {"TORCH_CUDA_ARCH_LIST": "7.5;9.0"}}, "warn", "leaves out this GPU's 8.0"),
        (JOB, {"env": {"TORCH_CUDA_ARCH_LIST": "8.0 12.0"}, "torch": {"version": "2.4.0"}}, "warn", "'12.0'"),
    ],
)
def test_jit(job, machine, status, words):
    verdict = judged("jit", job, machine)
    assert verdict.status == status
    assert words in text_of(verdict)


@pytest.mark.parametrize(
    "text",
    [
        *("8.0", "7.5+PTX", "8.0 9.0a", "8.0;8.6+PTX", "Ampere", "Turing;Hopper", "8.0 Ampere+Tegra"),
        *("80", "sm_80", "8.0,8.6", "8.0;", "8.0  8.6", "ampere", "8.0+ptx", "8.0;10.0f", '"8.0"'),
    ],
)
def test_the_arch_list_is_read_as_torch_reads_it(text, monkeypatch):
    cpp_extension = pytest.importorskip("torch.utils.cpp_extension")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", text)
    try:
        accepted = bool(cpp_extension._get_cuda_arch_flags())
    except ValueError:
        accepted = False
    assert ("torch refuses" in judged("jit", JOB, {"env": {"TORCH_CUDA_ARCH_LIST": text}}).summary) != accepted
