"""The ways in which people start ranks, and what the two watched ranks see of each other."""

import os
import sys

import pytest

from tests.measure.scripts import MiB, Run, cpu_torch, machine_with, on_linux, ranks, torchrun, write_script

pytestmark = on_linux

TELLING = "import os, time; time.sleep(0.3); exit(' '.join(os.environ.get(name, '-') for name in {}))"


def tell(folder, *names):
    """Write a script that dies with the values of these variables."""
    write_script(folder, TELLING.format(names), with_torch=False)


def test_a_job_script_that_overwrites_pythonpath_is_followed(tmp_path):
    write_script(tmp_path, "import helper; helper.load()", with_torch=False)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/helper.py").write_text("def load():\n    raise ValueError('from the helper')")
    (tmp_path / "lib/sitecustomize.py").write_text("print('their own start-up code')")
    (tmp_path / "go.sh").write_text(f"export PYTHONPATH=lib\n{sys.executable} train.py\n")
    run = Run(tmp_path, command=["go.sh"])

    assert "at lib/helper.py:2" in run.text("job.script") and "their own start-up code" in run.done.stderr


def test_a_batch_script_runs_here_and_is_never_submitted(tmp_path):
    tell(tmp_path, "SLURM_PROCID", "SLURM_NTASKS", "HEAD")
    lines = ["#!/bin/bash", "#SBATCH --nodes=2 --ntasks-per-node=4"]
    lines += ["export HEAD=$(scontrol show hostnames $SLURM_JOB_NODELIST)", f"srun -p test {sys.executable} train.py"]
    (tmp_path / "job.sh").write_text("\n".join(lines))
    run = Run(tmp_path, command=["sbatch", "job.sh"])

    assert run.checks["job.script"]["summary"].endswith("0 8 localhost")
    assert run.value("launch.nproc") == 4


def test_mpirun_needs_no_mpi(tmp_path):
    tell(tmp_path, "OMPI_COMM_WORLD_SIZE", "SEED")
    run = Run(tmp_path, command=["mpirun", "-np", "3", "-x", "SEED=7", sys.executable, "train.py"])

    assert run.checks["job.script"]["summary"].endswith("3 7")


def test_a_script_that_launches_itself_again_has_that_many_ranks(tmp_path):
    body = """
        import os, subprocess, sys, time
        if "LOCAL_RANK" not in os.environ:
            others = [subprocess.Popen([sys.executable, __file__], env=os.environ | {"LOCAL_RANK": str(rank)})
                      for rank in range(1, 5)]
            assert [other.wait() for other in others] == [0] * 4
        else:
            assert os.environ["LOCAL_RANK"] == "1"
    """
    write_script(tmp_path, body, with_torch=False)
    run = Run(tmp_path)

    assert run.value("launch.nproc") == 5 and "died" not in run.text("job.script")


def test_torchrun_waits_for_no_other_node(tmp_path):
    pytest.importorskip("torch")
    tell(tmp_path, "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    launcher = [*torchrun(4)[:-1], "--nnodes=3", "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:1"]

    assert Run(tmp_path, command=[*launcher, "train.py"]).checks["job.script"]["summary"].endswith("12 4")


def test_torchruns_ram_is_counted_and_not_held(tmp_path):
    pytest.importorskip("torch")
    body = """
        import os, time
        time.sleep(1)
        exit(f"holds torch: {'libtorch' in open(f'/proc/{os.getppid()}/maps').read()}")
    """
    write_script(tmp_path, body, with_torch=False)
    (tmp_path / "launch.py").write_text("from torch.distributed import run\nrun.main()")
    by_command = Run(tmp_path, command=[*torchrun(2)[:-1], "train.py"])
    by_script = Run(tmp_path, command=[sys.executable, "launch.py", "--nproc-per-node=2", "train.py"])

    assert by_command.checks["job.script"]["summary"].endswith("holds torch: False")
    assert by_script.checks["job.script"]["summary"].endswith("holds torch: True")
    assert by_command.measured("host.launcher_bytes") == pytest.approx(by_script.measured("host.launcher_bytes"), 0.1)


def test_accelerate_gives_the_rank_its_variables(tmp_path):
    pytest.importorskip("accelerate")
    tell(tmp_path, "ACCELERATE_MIXED_PRECISION", "WORLD_SIZE")
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=4"]
    run = Run(tmp_path, command=[*launcher, "--mixed_precision=fp16", "train.py"])

    assert run.checks["job.script"]["summary"].endswith("fp16 4")


def test_what_one_rank_in_four_loads_fails_nothing(tmp_path):
    body = "import os, time\nx = b'x' * (0 if int(os.environ['RANK']) % 4 else 2**28)\ntime.sleep(1.5)"
    write_script(tmp_path, body, with_torch=False)
    run = Run(tmp_path, *machine_with(tmp_path, "768MiB"), *ranks(4))

    assert run.status("memory.host") == "warn" and "without an optimizer step" in run.text("job.config")
    assert run.measured("host.first_rank_setup_bytes") == pytest.approx(256 * MiB, rel=0.05)


@cpu_torch
def test_ranks_meet_at_barriers_and_hear_each_others_objects(tmp_path):
    (tmp_path / "settings.yaml").write_text("rate: 1")
    (tmp_path / "layers.py").write_text("")
    body = """
        import layers
        open("settings" + ".yaml").read()
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        def build():
            cache = b"x" * 2**29
            time.sleep(0.5)
        for turn in range(dist.get_world_size()):
            if turn == rank:
                assert os.path.exists("built") == (rank > 0)
                build()
                open("built", "w").close()
            dist.barrier()
        name, part = ["run-7" if rank == 0 else None], [None]
        dist.broadcast_object_list(name)
        dist.scatter_object_list(part, list("abcdefgh") if rank == 0 else None)
        assert (name, part) == (["run-7"], ["abcdefgh"[rank]])
        train(range(9))
    """
    write_script(tmp_path, body)
    run = Run(tmp_path, *machine_with(tmp_path, "3GiB"), *ranks(8))

    assert run.measured("outcome.finished") and "died" not in run.text("job.config"), run.done.stderr
    assert run.status("memory.host") == "warn"  # two ranks cannot show that the other six take turns too
    assert run.host["expected"] < 2560 * MiB
    assert not os.path.exists(tmp_path / "built")
    assert set(run.measured("fingerprint.digests")) >= {"train.py", "settings.yaml", "layers.py"}
    assert "torch" in run.measured("fingerprint.libraries")


@cpu_torch
def test_the_first_rank_goes_on_when_the_second_dies(tmp_path):
    body = """
        def rank_main(rank):
            dist.init_process_group("gloo", rank=rank, world_size=3)
            assert rank == 0, "a value from rank 2 was wrong"
            cache = torch.ones(400, 2**18)
            dist.barrier()
            train(range(9))

        processes = [torch.multiprocessing.Process(target=rank_main, args=(rank,)) for rank in range(3)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    """
    write_script(tmp_path, body)
    run = Run(tmp_path, *machine_with(tmp_path, "1GiB"))

    assert run.measured("outcome.finished") and run.value("launch.nproc") == 3
    assert run.status("memory.host") == "warn"


RELAY = "import subprocess, sys\nsubprocess.run([sys.executable, 'train.py'], check={})\n"


def test_the_scripts_error_is_told_and_not_its_launchers(tmp_path):
    body = """
        try:
            import no_such_module
        except ImportError as error:
            raise RuntimeError(f"Failed to import a part, because:\\n{error}") from error
    """
    write_script(tmp_path, body, with_torch=False)
    (tmp_path / "launch.py").write_text(RELAY.format(True))
    run = Run(tmp_path, command=[sys.executable, "launch.py"])

    assert run.checks["job.script"]["summary"].endswith("ModuleNotFoundError: No module named 'no_such_module'")
    assert run.status("job.script") == "fail" and "CalledProcessError" not in run.done.stderr


def test_an_error_that_the_launcher_got_over_is_not_blamed_for_a_later_one(tmp_path):
    write_script(tmp_path, "import no_such_module", with_torch=False)
    (tmp_path / "launch.py").write_text(RELAY.format(False) + "subprocess.run(['false'], check=True)")
    run = Run(tmp_path, command=[sys.executable, "launch.py"])

    assert run.status("job.script") == "warn" and "CalledProcessError" in run.checks["job.script"]["summary"]


def test_an_error_in_a_loaders_worker_is_told_with_its_own_line(tmp_path):
    (tmp_path / "data.py").write_text("def collate(samples):\n    raise ValueError('a bad sample')")
    write_script(tmp_path, "import data; train(DataLoader(range(9), num_workers=1, collate_fn=data.collate))")
    run = Run(tmp_path)

    assert run.checks["job.script"]["summary"].endswith("first step: ValueError: a bad sample")
    assert "at data.py:2" in run.text("job.script")


def test_an_error_code_of_the_virtual_gpus_is_not_blamed_on_the_script(tmp_path):
    write_script(tmp_path, """raise RuntimeError("CUDA error: not supported by preflight's virtual GPU")""", False)
    assert "a gap in preflight" in Run(tmp_path).text("job.script")
