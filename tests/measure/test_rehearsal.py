"""The rehearsal, from the command to the report."""

import importlib.util
import json

import pytest

from tests.measure.scripts import MiB, Run, cpu_torch, machine_with, on_linux, ranks, torchrun, write_script
from tests.runner.virtual_gpu.harness import cuda_torch

pytestmark = on_linux

GiB = 1024 * MiB
ON_THE_CPU = ("--cycle", "--set=launch.device=cpu")
SETUP = """
    model = torch.nn.Sequential(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    def train_step():
        model.train()(torch.ones(2, 8)).sum().backward()
        optimizer.step()
"""


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"{module} is not installed")


def counts(run):
    return tuple(run.measured(f"rehearsal.{name}") for name in ("steps", "evaluations", "saves"))


@cpu_torch
def test_a_run_is_rehearsed_to_its_end_and_its_checkpoints_are_counted(tmp_path):
    body = """
    batches = DataLoader(range(1000))
    for epoch in range(400):
        for batch in batches:
            train_step()
        model.eval()(torch.ones(2, 8))
        scores = torch.ones(300, 2**18)
        time.sleep(0.2)
        del scores
        torch.save(torch.ones(2**20), f"{epoch}.pt")
    """
    write_script(tmp_path, SETUP + body)
    (tmp_path / "machine.json").write_text(json.dumps({"gpus": [], "disks": [{"path": "/", "free": "1.2GiB"}]}))
    run = Run(tmp_path, *ON_THE_CPU, "--machine=machine.json")

    assert counts(run) == (400_000, 400, 400) and run.value("train.save_every") == 1000
    assert run.report["rehearsed"] == {
        "reached": ["an epoch's end", "evaluation", "saving", "the last step"],
        "missed": [],
    }
    assert run.measured("rehearsal.kept_bytes") == pytest.approx(1600 * MiB, rel=0.01)
    assert run.status("system.disk") == "warn" and "full by step 307," in run.text("system.disk")
    assert run.host["expected"] - run.measured("host.import_bytes") > 300 * MiB
    assert not list(tmp_path.glob("*.pt"))


@cpu_torch
def test_the_quick_look_says_that_the_rest_was_not_seen(tmp_path):
    write_script(tmp_path, "train(range(1000))")
    run = Run(tmp_path, "--set=launch.device=cpu")

    assert run.checks["job.config"]["undecided"] and "the rest of the run" in run.text("job.config")
    assert run.done.returncode == 0


@cpu_torch
def test_a_leak_of_ram_is_named_with_its_line_and_its_step(tmp_path):
    body = """
    kept = []
    for step in range(100_000):
        train_step()
        kept.append(torch.ones(2**18))
    """
    write_script(tmp_path, SETUP + body)
    run = Run(tmp_path, *ON_THE_CPU, *machine_with(tmp_path, "8GiB"))

    assert run.status("memory.host") == "fail"
    assert "keeps 1 MiB more with each step, so it is full by step 7," in run.text("memory.host")


@cpu_torch
@pytest.mark.parametrize(
    ("late", "steps", "status", "code"),
    [
        ("undefined_name", 10**6, "fail", 1),
        ("torch.nn.Linear(2, 2)(torch.ones(2, dtype=torch.float64)[None])", 10**6, "fail", 1),
        ("assert False", 300, "fail", 1),  # confirmed by a run without jumps
        ("assert len(set(taken)) == step + 1", 300, "pass", 0),  # only the jumps were to blame
        ("assert len(set(taken)) == step + 1", 10**8, "warn", 4),
    ],
)
def test_a_death_after_a_jump_fails_only_once_it_is_confirmed(tmp_path, late, steps, status, code):
    body = f"""
    taken = []
    for step in range({steps}):
        train_step()
        taken.append(step)
        if step == {steps - 10}:
            {late}
    """
    write_script(tmp_path, SETUP + body)
    run = Run(tmp_path, *ON_THE_CPU)

    assert (run.status("job.script"), run.done.returncode) == (status, code)


@cpu_torch
@pytest.mark.parametrize(("key", "status"), [("step", "pass"), ("epoch", "warn")])
def test_a_script_that_resumes_by_itself_is_started_again_from_its_first_checkpoint(tmp_path, key, status):
    body = f"""
    start = torch.load("last.pt")[{key!r}] if os.path.exists("last.pt") else 0
    assert start in (0, 1000)
    for step in range(start + 1, 5001):
        train_step()
        if step % 1000 == 0:
            torch.save({{"step": step}}, "last.pt")
    """
    write_script(tmp_path, SETUP + body)
    run = Run(tmp_path, *ON_THE_CPU)

    assert run.status("job.script") == status and "resuming" in run.text("job.script")


RANKS = """
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(model)
    batches = DataLoader(range(500 - 20 * rank))
    for epoch in range(10):
        for index, batch in enumerate(batches):
            train_step()
            {ending}
        dist.barrier()
"""


@cpu_torch
def test_ranks_with_unequal_numbers_of_batches_would_hang(tmp_path):
    write_script(tmp_path, SETUP + RANKS.format(ending=""))
    run = Run(tmp_path, "--cycle", *ranks(4))

    assert run.status("dist.ranks") == "fail"
    assert "all-reduce of gradients" in run.text("dist.ranks") and "last rank is in barrier" in run.text("dist.ranks")


@cpu_torch
def test_ranks_that_agree_on_when_to_stop_do_not_hang(tmp_path):
    ending = """is_last = torch.tensor(int(index + 1 == len(batches)))
            dist.all_reduce(is_last, dist.ReduceOp.MAX)
            if is_last: break"""
    write_script(tmp_path, SETUP + RANKS.format(ending=ending))
    run = Run(tmp_path, "--cycle", *ranks(4))

    assert run.status("dist.ranks") == "pass" and run.value("train.steps") == 4400


@cuda_torch
@pytest.mark.parametrize(("options", "steps"), [((), 2), (("--steps=3",), 3)])
def test_a_quick_look_takes_fewer_steps_where_they_are_heavy(tmp_path, options, steps):
    body = """
    model = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(100):
        model(torch.ones(8, device="cuda")).sum().backward()
        for _ in range(25_000):
            model.bias.view(2, 4)
        optimizer.step()
    """
    write_script(tmp_path, body)
    run = Run(tmp_path, "--no-cycle", "--gpu=T4", *options)

    assert run.measured("outcome.steps") == steps and run.report["time"]["step"]


@cuda_torch
def test_small_values_are_reduced_and_objects_of_unlike_sizes_are_gathered(tmp_path):
    body = """
    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank())
    total, largest = (torch.tensor([dist.get_rank(), 4], device="cuda") for _ in range(2))
    dist.all_reduce(total)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    assert (total.tolist(), largest.tolist()) == ([1, 8], [1, 4])
    own, everyone = "word " * 50 * dist.get_rank(), [None, None]
    dist.all_gather_object(everyone, own)
    dist.gather_object(own, None if dist.get_rank() else everyone)
    train(range(9))
    """
    write_script(tmp_path, body)
    run = Run(tmp_path, "--gpu=T4:2", "--nproc=2")

    assert run.status("job.script") == "pass" and "died" not in run.text("job.config")


@cuda_torch
def test_the_last_rank_is_watched_and_what_it_leaves_on_gpu_0_is_charged(tmp_path):
    body = """
    rank = int(os.environ["LOCAL_RANK"])
    stray = torch.empty(2**28, device="cuda:0")
    torch.cuda.set_device(rank)
    stage = torch.nn.Linear(2**14, 2**15 if rank == 3 else 8, device="cuda")
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.1)
    for step in range(1000):
        stage(torch.ones(2**14, device="cuda")).sum().backward()
        optimizer.step()
    """
    write_script(tmp_path, body)
    run = Run(tmp_path, "--cycle", "--gpu=T4:4", command=torchrun(4))

    assert run.gpu["allocated"] > 4 * GiB and run.gpu["terms"]["other ranks' tensors on GPU 0"] > 3 * GiB


@cuda_torch
@needs("pytorch_lightning")
def test_lightning(tmp_path):
    body = """
    import pytorch_lightning as pl
    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)
        def training_step(self, batch, index):
            self.log("loss", loss := self.layer(batch[0]).sum())
            if self.current_epoch == 17:
                torch.empty(2**30, device=self.device)
            return loss
        def validation_step(self, batch, index):
            self.log("score", self.layer(batch[0]).sum())
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())
    data = lambda rows: DataLoader(TensorDataset(torch.ones(rows, 8)), batch_size=10)
    pl.Trainer(max_epochs=50, accumulate_grad_batches=2).fit(Net(), data(5000), data(3000))
    """
    write_script(tmp_path, body)
    run = Run(tmp_path, "--cycle", "--gpu=T4")

    assert counts(run) == (12_500, 50, 50) and run.measured("rehearsal.evaluation_batches") == 300
    assert run.gpu["allocated"] > 4 * GiB and run.measured("outcome.steps") < 80
    assert run.report["rehearsed"]["missed"] == []
    assert run.report["measurement"]["rehearsal"].get("resumes") is None  # only its logger looked into the folder


@cuda_torch
@needs("transformers")
def test_trainer(tmp_path):
    body = """
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint
    rows = lambda count: [{"input_ids": [1] * 8, "labels": [1] * 8}] * count
    arguments = TrainingArguments(
        "out", num_train_epochs=3, per_device_train_batch_size=4, gradient_accumulation_steps=2, eval_strategy="steps",
        eval_steps=1000, save_steps=500, save_total_limit=2, warmup_steps=100, report_to=[],
    )
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2))
    trainer = Trainer(model, arguments, train_dataset=rows(20_000), eval_dataset=rows(4000))
    trainer.train(get_last_checkpoint("out"))
    """
    write_script(tmp_path, body)
    run = Run(tmp_path, "--cycle", "--gpu=T4")

    assert run.status("job.script") == "pass", run.done.stderr
    assert counts(run) in ((7500, 7, 15), (7500, 8, 15)) and run.measured("outcome.steps") < 80
    assert "resuming" in run.report["rehearsed"]["reached"] and run.report["rehearsed"]["missed"] == []


@cuda_torch
@needs("accelerate")
def test_accelerate_on_several_ranks(tmp_path):
    body = """
    from accelerate import Accelerator
    accelerator = Accelerator(gradient_accumulation_steps=2)
    data = lambda rows: DataLoader(TensorDataset(torch.ones(rows, 8)), batch_size=10)
    model = torch.nn.Sequential(torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, training, validation = accelerator.prepare(model, optimizer, data(40_000), data(8000))
    for epoch in range(20):
        model.train()
        for (batch,) in training:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).sum())
                optimizer.step()
                optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            scores = [accelerator.gather_for_metrics(model(batch)) for (batch,) in validation]
        accelerator.save_state("out")
    """
    write_script(tmp_path, body)
    run = Run(tmp_path, "--cycle", "--gpu=T4:4", command=torchrun(4))

    assert counts(run) == (10_000, 20, 20) and run.measured("outcome.steps") < 80
    assert (run.status("job.script"), run.status("dist.ranks")) == ("pass", "pass")
