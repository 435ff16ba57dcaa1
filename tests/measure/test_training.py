"""`preflight measure` on scripts that really train."""

import json
import os
import sys

import pytest

from tests.measure.scripts import MiB, Run, machine_with, on_linux, processes_in, torchrun, write_script
from tests.support import run_preflight

pytestmark = on_linux
pytest.importorskip("torch")


def test_one_rank_stands_for_all_and_is_kept_for_later(tmp_path):
    write_script(
        tmp_path,
        """
        print("the script's own chatter")
        dist.init_process_group("gloo")
        open("world", "w").write(f"{dist.get_rank()} {dist.get_world_size()} {os.environ['LOCAL_WORLD_SIZE']}")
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
    run = Run(tmp_path, "-o", "measured.yaml", command=torchrun(6))

    assert (tmp_path / "world").read_text() == "0 6 6"
    assert not (tmp_path / "checkpoint").exists()
    assert "step" in run.done.stderr or "queues" in run.done.stderr
    assert 200 * MiB < run.value("measured.rank_bytes") - run.value("measured.import_bytes") < 350 * MiB
    assert run.value("measured.first_rank_bytes") == pytest.approx(100 * MiB, rel=0.3)
    assert run.value("measured.worker_bytes") < 150 * MiB  # summed RSS would count the cache twice more
    assert run.report["estimates"]["shm"]["expected"] == pytest.approx(6 * 5 * 4 * MiB, rel=0.25)
    assert run.host["terms"]["the script"] == 6 * run.value("measured.rank_bytes")
    assert "the script" in run.host["measured"]
    assert run.report["job"]["loader.num_workers"] == {"value": 2, "origin": "measured", "source": "the run"}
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
            train(DataLoader(Labels(), num_workers=1), model)

        torch.multiprocessing.spawn(rank_main, nprocs=2 + 2)
        """,
    )
    run = Run(tmp_path, command=[sys.executable, "train.py"])

    assert run.value("measured.finished"), run.done.stderr
    assert (run.value("launch.nproc"), run.value("launch.device")) == (4, "cuda")
    assert run.value("measured.step_bytes") > 290 * MiB
    assert "model and training step" not in run.host["terms"]
    assert run.host["terms"]["cache copied on read"] == pytest.approx(4 * 40 * MiB, rel=0.2)
    assert "the CPU stood in" in run.text("job.config")


def test_a_rank_that_keeps_growing_is_no_pass(tmp_path):
    write_script(tmp_path, "kept = []\ntrain(range(99), each_step=lambda: kept.append(torch.ones(40, 2**18)))")
    run = Run(tmp_path, *machine_with(tmp_path, "1TiB"), command=torchrun(2))

    assert run.checks["memory.host"]["status"] == "warn"
    assert run.value("measured.growth_bytes") == pytest.approx(40 * MiB, rel=0.1)


def test_accelerate_gives_the_rank_its_variables(tmp_path):
    pytest.importorskip("accelerate")
    write_script(
        tmp_path, "import os; exit(os.environ['ACCELERATE_MIXED_PRECISION'] + os.environ['WORLD_SIZE'])", False
    )
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=4"]
    run = Run(tmp_path, command=[*launcher, "--mixed_precision=fp16", "train.py"])

    assert "fp164" in run.checks["job.config"]["summary"]
