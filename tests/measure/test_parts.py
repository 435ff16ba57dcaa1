import ast
import os
import pathlib

import pytest

from preflight.live.agents.first_rank import is_guarded
from preflight.live.agents.own_memory import object_bytes
from preflight.live.child import START
from preflight.measure import tree
from preflight.measure.segments import Shared
from preflight.measure.tally import Tally
from tests.measure.scripts import MiB, on_linux


@pytest.mark.parametrize(
    "source",
    [
        "if rank == 0:\n    load()",
        "if dist.get_rank() == 0:\n    for part in parts:\n\n        load()",
        "if args.local_rank in [-1, 0]:\n    load()",
        "if int(os.environ.get('RANK', 0)) == 0:\n    load()",
        "if accelerator.is_main_process:\n    load()",
        "if rank != 0:\n    wait()\nelse:\n    load()",
        "if not rank:\n    load()",
        "def prepare():\n    if rank > 0:\n        return\n    load()",
        "state = load() if rank == 0 else None",
    ],
)
def test_a_branch_for_the_first_rank_is_recognised(source):
    assert is_guarded(source.splitlines())


@pytest.mark.parametrize(
    "source",
    [
        "if __name__ == '__main__':\n    load()",
        "if rank == 0:\n    print()\nload()",
        "if rank == 0:\n    print()\nif cached:\n    load()",
        "if args.local_rank != -1:\n    load()",
        "if args.lora_rank > 0:\n    load()",
        "def log():\n    if rank != 0:\n        return\ndef prepare():\n    load()",
    ],
)
def test_other_code_is_every_ranks(source):
    assert not is_guarded(source.splitlines())


def tally_of(*events, is_rank=True):
    """A number is a look at the rank, in MiB; a mapping is a message of the agent's."""
    tally = Tally(is_rank)
    for event in events:
        tally.hear(event) if isinstance(event, dict) else tally.see(event * MiB, 0, Shared())
    return {name: size // MiB for name, size in tally.values().items() if size}


def test_rank_0s_share_lasts_until_it_is_freed():
    alone = (100, {"alone": True}, 600, {"alone": False})
    assert tally_of(*alone, 650, 600, 700) == {"setup_bytes": 200, "first_rank_setup_bytes": 500}
    assert tally_of(*alone, 100, 900) == {"setup_bytes": 900}


def test_a_process_that_may_be_the_whole_job_is_not_multiplied():
    assert tally_of(500, is_rank=False) == {"first_rank_setup_bytes": 500}
    assert tally_of(500, {"world_size": 4}, 500, is_rank=False) == {"setup_bytes": 500}


def test_a_queue_that_shm_refused_counts_in_full():
    loader = {"loader": {"num_workers": 4, "prefetch_factor": 2}}
    refusal = {"error": "RuntimeError: unable to allocate shared memory(shm) for file </torch_1_2_3>"}
    assert tally_of(loader, {"batch_bytes": 20 * MiB}, refusal)["shm_bytes"] == 180


def test_shared_objects_and_the_data_of_arrays_are_not_copied_on_read():
    row = [float(number) for number in range(1000)]
    assert object_bytes([row] * 10_000) < MiB
    assert object_bytes([bytes(MiB) for _ in range(10)]) < MiB / 10
    assert object_bytes([str(number) * 20 for number in range(10**4, 10**5)]) == pytest.approx(90_000 * 160, rel=0.1)


@on_linux
def test_an_old_kernels_smaps_gives_the_same_share():
    from_smaps = tree.share_in(tree.read_proc(os.getpid(), "smaps"))
    assert from_smaps == pytest.approx(tree.tree_bytes([os.getpid()]), rel=0.1, abs=8 * MiB)


@pytest.mark.parametrize("agent", sorted(pathlib.Path(START).parent.glob("*.py")), ids=lambda path: path.stem)
def test_agents_need_only_python_3_8(agent):
    nodes = list(ast.walk(ast.parse(agent.read_text(), feature_version=(3, 8))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert not [module for module in modules if module.partition(".")[0] in ("preflight", "psutil", "yaml", "rich")]
