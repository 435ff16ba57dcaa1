"""The ways in which people launch GPU jobs, each followed through real steps on virtual cards."""

import os
import sys

import pytest

from tests.measure.scripts import MiB, Run, on_linux, write_script
from tests.runner.virtual_gpu.harness import cuda_torch

pytestmark = on_linux

RANKS = 4
WEIGHTS = 64 * MiB
MODEL = """
    class Net(torch.nn.Sequential):
        def __init__(self):
            super().__init__(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(4)))

    def rank_main(rank, size):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", init_method="tcp://127.0.0.1:1", rank=rank, world_size=size)
        model = torch.nn.parallel.DistributedDataParallel(Net().cuda(), [rank])
        optimizer = torch.optim.AdamW(model.parameters())
        while True:
            model(torch.ones(8, 2048, device="cuda")).sum().backward()
            optimizer.step()
"""


def program(name):
    return os.path.join(os.path.dirname(sys.executable), name)


def measure(folder, body, command=None):
    write_script(folder, MODEL + body)
    run = Run(folder, f"--gpu=H100:{RANKS}", "--steps=2", command=command)
    assert run.status("job.script") == run.status("memory.gpu") == "pass", run.done.stderr
    assert run.value("launch.nproc") == RANKS and "died" not in run.text("job.config")
    return run


@cuda_torch
def test_spawned_ranks_are_as_many_as_the_cards(tmp_path):
    body = """
    if __name__ == "__main__":
        torch.multiprocessing.spawn(rank_main, (torch.cuda.device_count(),), torch.cuda.device_count())
    """
    assert measure(tmp_path, body).gpu["terms"]["Net (weights)"] == WEIGHTS


@cuda_torch
def test_a_shell_script_starts_a_console_script_that_trains_in_a_subprocess(tmp_path):
    tool = tmp_path / "tool"
    launch = [program("torchrun"), "--nproc_per_node=gpu", "train.py"]
    tool.write_text(f"#!{sys.executable}\nimport subprocess\nsubprocess.run({launch}, check=True)\n")
    tool.chmod(0o755)
    (tmp_path / "go.sh").write_text("set -e\n./tool 2>&1 | tee log.txt\n")
    body = """
    rank_main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    """
    assert measure(tmp_path, body, ["bash", "go.sh"]).gpu["terms"]["optimizer state"] == 2 * WEIGHTS
    assert not (tmp_path / "log.txt").exists()


@cuda_torch
def test_accelerate_takes_every_card_and_shards_with_fsdp(tmp_path):
    body = """
    import accelerate
    accelerator, model = accelerate.Accelerator(), Net()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    while True:
        accelerator.backward(model(torch.ones(8, 2048, device="cuda")).sum())
        optimizer.step()
    """
    run = measure(tmp_path, body, [program("accelerate"), "launch", "--use_fsdp", "--fsdp_version=2", "train.py"])
    assert run.value("train.strategy") == "fsdp"


@cuda_torch
def test_deepspeeds_launcher_runs_zero(tmp_path):
    body = """
    import deepspeed
    model = Net()
    zero = {"stage": 2, "reduce_bucket_size": 2**22}
    config = {"train_micro_batch_size_per_gpu": 8, "bf16": {"enabled": True}, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    while True:
        engine.backward(engine(torch.ones(8, 2048, device="cuda").bfloat16()).mean())
        engine.step()
    """
    run = measure(tmp_path, body, [program("deepspeed"), "train.py"])
    assert run.value("train.strategy") == "zero2"
    assert run.gpu["terms"]["Net (weights)"] == pytest.approx(WEIGHTS / 2, rel=0.01)


@cuda_torch
def test_lightning_starts_its_other_ranks_itself(tmp_path):
    body = """
    import pytorch_lightning as lightning
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()
        def training_step(self, batch):
            return self.net(batch).sum()
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())
    lightning.Trainer(strategy="ddp", max_epochs=1).fit(Task(), DataLoader(torch.ones(512, 2048), batch_size=8))
    """
    assert measure(tmp_path, body).gpu["terms"]["Task (weights)"] == WEIGHTS
    assert not (tmp_path / "lightning_logs").exists()
