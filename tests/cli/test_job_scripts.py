"""What a report says of a job that is given as a shell script."""

import pytest

from tests.support import run_preflight

PARSER = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--batch_size')\np.parse_args()\n"


@pytest.fixture
def report(tmp_path):
    def of(text, name="job.sh"):
        (tmp_path / name).write_text(text)
        (tmp_path / "train.py").write_text(PARSER)
        return " ".join(run_preflight("--gpu", "H100:4", "--config", name, cwd=tmp_path).stdout.split())

    return of


@pytest.mark.parametrize("count", ["nvidia-smi -L | wc -l", "python -c 'import torch; torch.cuda.device_count()'"])
def test_counting_the_gpus_leaves_no_question(report, count):
    said = report(f"n=$({count})\ntorchrun --nproc_per_node $n train.py")
    assert "4 ranks" in said
    assert "--nproc N" not in said


@pytest.mark.parametrize(("name", "command"), [("job.sh", "bash job.sh"), ("job.sbatch", "sbatch job.sbatch")])
def test_the_line_that_measures_runs_the_script(report, name, command):
    assert f"preflight measure --gpu H100:4 -- {command}" in report("python train.py", name)


def test_a_guess_does_not_repeat_the_scripts_name(report):
    assert "train.batch_size 4 train.py: --batch_size" in report("python train.py --batch_size 4")


def test_this_hosts_ram_is_not_that_of_a_node_with_other_cards(report):
    assert "than this one has" not in report("srun --mem=900T --gpus-per-node=4 python train.py")


def test_a_space_after_a_backslash_is_named(report):
    assert "a space after a backslash" in report("python train.py \\ \n  --batch_size 4")
