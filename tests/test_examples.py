from pathlib import Path

import pytest

import preflight
from tests.support import text_of

SCENARIOS = Path(__file__).parent.parent / "examples" / "scenarios"

EXPECTED = {
    "wsl-checkpoint-load": ({"memory.host": "fail"}, "wsl --shutdown"),
    "dataset-cache-six-ranks": ({"memory.host": "fail"}, "6 ranks × 86.7 GiB"),
    "adamw-versus-adam": ({"memory.gpu": "warn"}, "Adam and AdamW hold the same state"),
    "pod-memory-limit": ({"memory.host": "fail", "dist.fork": "warn"}, "limits: {memory: 3Gi}"),
    "tinycudann-70-on-80": ({"cuda.libraries": "fail", "cuda.extensions": "warn"}, "TCNN_CUDA_ARCHITECTURES=80"),
}


@pytest.mark.parametrize("folder", sorted(SCENARIOS.iterdir()), ids=lambda folder: folder.name)
def test_each_scenario_gets_its_verdict(folder):
    statuses, advice = EXPECTED[folder.name]
    report = preflight.run_checks(folder / "job.yaml", machine=folder / "machine.yaml", quiet=True)
    named = [verdict for verdict in report.checks if verdict.id in statuses]
    assert {verdict.id: verdict.status for verdict in named} == statuses
    assert advice in "\n".join(map(text_of, named))
    assert {verdict.id for verdict in report.checks if verdict.status == "fail"} <= {*statuses, "wsl.config"}
