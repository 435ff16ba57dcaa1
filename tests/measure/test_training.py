"""`preflight measure` on scripts that really train."""

import json
import os
import sys

import pytest

from tests.measure.scripts import MiB, Run, cpu_torch, machine_with, on_linux, processes_in, torchrun, write_script
from tests.support import run_preflight

pytestmark = [on_linux, cpu_torch]
pytest.importorskip("torch")


def test_two_ranks_stand_for_all_and_are_kept_for_later(tmp_path):
    write_script(
        tmp_path,
        """
        print("the script's own chatter")
        dist.init_process_group("gloo")
        open(f"rank {dist.get_rank()} {dist.get_world_size()} {os.environ['LOCAL_WORLD_SIZE']}", "w")
        cache = torch.ones(200, 2**18)  # 200 MiB
        if dist.get_rank() == 0:
            only_here = torch.ones(100, 2**18)
            time.sleep(0.5)
        torch.multiprocessing.set_sharing_strategy("file_system")
        def segments():
            workers = torch.multiprocessing.active_children()
            return [name for name in os.listdir("/dev/shm") for one in workers if f"torch_{one.pid}_" in name]
        loader = DataLoader(TensorDataset(cache), batch_size=4, num_workers=2)
        try:
            train(loader, torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1)),
                  lambda: open("segments", "w").write(" ".join(segments())))
        finally:
            open("checkpoint", "w")
        """,
    )
    run = Run(tmp_path, "--keep-writes", "-o", "measured.yaml", command=torchrun(6))

    assert sorted(path.name for path in tmp_path.glob("rank *")) == ["rank 0 6 6", "rank 5 6 6"]
    assert not (tmp_path / "checkpoint").exists()
    assert "step" in run.done.stderr or "queues" in run.done.stderr
    assert 200 * MiB < run.measured("host.rank_bytes") - run.measured("host.import_bytes") < 350 * MiB
    assert run.measured("host.first_rank_bytes") == pytest.approx(100 * MiB, rel=0.3)
    assert run.measured("host.worker_bytes") < 150 * MiB  # summed RSS would count the cache twice more
    assert run.report["estimates"]["shm"]["expected"] == pytest.approx(6 * 5 * 4 * MiB, rel=0.25)
    assert run.host["terms"]["the script"] == 6 * run.measured("host.rank_bytes")
    assert "the script" in run.host["measured"]
    assert run.value("loader.num_workers") == 2
    assert not processes_in(tmp_path)
    ours = (tmp_path / "segments").read_text().split()
    assert ours and not [name for name in ours if os.path.exists(f"/dev/shm/{name}")]

    later = run_preflight("--config=measured.yaml", "--format=json", cwd=tmp_path)
    assert json.loads(later.stdout)["estimates"]["host"] == run.host
    assert "(measured)" in run_preflight("--config=measured.yaml", cwd=tmp_path).stdout


def test_a_cuda_script_that_spawns_its_ranks_runs_without_a_gpu(tmp_path):
    write_script(
        tmp_path,
        """
        class Labels(torch.utils.data.Dataset):
            def __init__(self):
                self.rows = [[float(n + column) for column in range(100)] for n in range(10_000)]  # 40 MiB
            def __len__(self):
                return len(self.rows)
            def __getitem__(self, index):
                return torch.tensor(self.rows[index])

        def rank_main(rank):
            dist.init_process_group("nccl", rank=rank, world_size=4, init_method="tcp://127.0.0.1:1")
            torch.cuda.set_device(rank)
            on_gpu = torch.zeros(300, 2**18, device="cuda")
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).cuda(), device_ids=[rank])
            train(DataLoader(Labels(), num_workers=1, multiprocessing_context="fork"), model)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(rank_main, nprocs=2 + 2)
        """,
    )
    run = Run(tmp_path, command=[sys.executable, "train.py"])

    assert run.measured("outcome.finished"), run.done.stderr
    assert (run.value("launch.nproc"), run.value("launch.device")) == (4, "cuda")
    assert run.measured("host.step_bytes") > 290 * MiB
    assert "model and training step" not in run.host["terms"]
    assert run.host["terms"]["cache copied on read"] == pytest.approx(4 * 40 * MiB, rel=0.2)
    assert "the CPU stood in" in run.text("job.config")


def test_a_rank_that_keeps_growing_is_no_pass(tmp_path):
    write_script(tmp_path, "kept = []\ntrain(range(99), each_step=lambda: kept.append(torch.ones(40, 2**18)))")
    run = Run(tmp_path, *machine_with(tmp_path, "1TiB"))

    assert run.checks["memory.host"]["status"] == "warn"
    assert run.measured("host.growth_bytes") == pytest.approx(40 * MiB, rel=0.1)


def test_a_buffer_that_fills_slowly_counts_whole(tmp_path):
    body = """
        class Replay:
            def __init__(self):
                self.frames = torch.empty(3000, 2**20, dtype=torch.uint8)
        replay, full = Replay(), torch.ones(100, 2**18)
        rows = iter(replay.frames)
        compiled = torch.compile(torch.nn.Linear(8, 1), fullgraph=True, backend="eager")
        train(range(3000), compiled, each_step=lambda: next(rows).fill_(1))
    """
    write_script(tmp_path, body)
    run = Run(tmp_path, *machine_with(tmp_path, "2GiB"))

    assert run.measured("outcome.finished"), run.done.stderr
    assert run.measured("host.unfilled_bytes") == pytest.approx(2995 * MiB, rel=0.01)
    assert run.status("memory.host") == "warn"  # nobody has seen it fill


def test_the_batch_is_that_of_the_loader_that_feeds_the_step(tmp_path):
    body = """
        batches = iter(DataLoader(range(100), batch_size=4))
        for_evaluation = iter(DataLoader(range(100), batch_size=8))
        train(batches)
    """
    write_script(tmp_path, body)
    assert Run(tmp_path).value("train.batch_size") == 4


def test_what_the_script_read_is_recorded_in_any_language(tmp_path):
    for name in ("labels.txt", "native.bin", "images/0.jpg", "unread.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("1")
    body = """
        open("labels.txt").read(), os.listdir("images"), os.getenv("BATCH"), dict(os.environ), os.environ.copy()
        torch.from_file("native.bin", size=1, dtype=torch.uint8)
        torch.compile(lambda x: x + len(os.environ.get("BATCH", "")), fullgraph=True, backend="eager")(torch.ones(1))
        train(range(9))
    """
    write_script(tmp_path, body)
    run = Run(tmp_path, env={"UNREAD": "1"})

    assert set(run.measured("fingerprint.digests")) == {
        "train.py",
        "labels.txt",
        "native.bin",
        "images/*",
        "images/0.jpg",
    }
    assert set(run.measured("fingerprint.variables")) == {"BATCH"}
