"""What a script's calls say about the job."""

import ast
import random
from textwrap import dedent

import pytest

from tests.job.script.support import read, setting
from tests.job.support import config, line_for, values, write
from tests.support import context_for, text_of, verdicts

HEAD = """
import argparse, os, sys, torch
from torch.utils.data import DataLoader
parser = argparse.ArgumentParser()
parser.add_argument("-n", "--count", type=int, default=16)
parser.add_argument("--amp", action="store_true")
parser.add_argument("--arch", default="resnet18")
args = parser.parse_args()
"""
TRAINER = """
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
model = AutoModelForCausalLM.from_pretrained("meta-llama/Llama-3.1-8B", torch_dtype=torch.bfloat16)
settings = TrainingArguments("out", per_device_train_batch_size=2, bf16=True)
Trainer(model=model, args=settings).train()
"""
PLAIN_TRAINER = TRAINER.replace("from peft import LoraConfig", "")
TWO_RANKS = "torchrun --nproc_per_node=2"


def after_head(text, arguments="", **options):
    return read(HEAD + dedent(text), arguments, **options)


@pytest.mark.parametrize(
    ("text", "arguments", "batch"),
    [
        ("DataLoader(data, args.count)", "", (16, "stated")),
        ("DataLoader(data, batch_size=args.count * 2)", "-n 4", (8, "stated")),
        ("options = {'batch_size': 3}\noptions.update(shuffle=True)\nDataLoader(data, **options)", "", (3, "stated")),
        ("def make(size=5):\n    return DataLoader(data, size)\nmake()", "", (5, "stated")),
        ("if args.amp:\n    args.count = 64\nDataLoader(data, args.count)", "--amp", (64, "stated")),
        ("if args.amp:\n    args.count = 64\nDataLoader(data, args.count)", "", (16, "stated")),
        ("if os.path.exists('x'):\n    args.count = 64\nDataLoader(data, args.count)", "", (16, "guessed")),
        ("vars(args).update(load())\nDataLoader(data, args.count)", "", (16, "guessed")),
        ("for k, v in load():\n    setattr(args, k, v)\nDataLoader(data, args.count)", "", (16, "guessed")),
        ("val_loader = DataLoader(data, 99)\nloader = DataLoader(data, 7)", "", (7, "stated")),
        ("a = DataLoader(data, 7)\nb = DataLoader(data, 9)", "", (7, "guessed")),
        ("DataLoader(data, int(os.environ.get('SIZE', 6)))", "", (6, "guessed")),
        ("DataLoader(data, work_out())", "", None),
    ],
)
def test_the_batch_is_as_certain_as_the_way_to_it(text, arguments, batch):
    assert setting(after_head(text, arguments), "train.batch_size") == batch


def test_a_batch_that_is_divided_follows_the_ranks():
    spec = after_head("DataLoader(data, args.count // torch.distributed.get_world_size())", "-n 64", launcher=TWO_RANKS)
    context = context_for(spec)
    assert (context.job.train.batch_size, context.what_if({"launch.nproc": 4}).job.train.batch_size) == (32, 16)
    assert line_for(spec, "train.batch_size", 8) == "--count 16"


def test_data_parallel_splits_the_batch_over_the_gpus():
    spec = after_head("torch.nn.DataParallel(model)\nDataLoader(data, 64)")
    assert context_for(spec, {"gpus": [{"memory": "24GiB", "count": 4}]}).job.train.batch_size == 16


def test_a_fix_names_the_flag_or_the_line_that_holds_the_value():
    spec = after_head("DataLoader(data, args.count, num_workers=8)")
    assert line_for(spec, "train.batch_size", 4) == "--count 4"
    assert line_for(spec, "loader.num_workers", 2) == "num_workers=2  # DataLoader(...) at train.py:8"


def test_a_config_wins_over_the_script():
    write("c.yaml", "batch_size: 3")
    assert read("import torch\ntorch.utils.data.DataLoader(data, 64)", "c.yaml").value("train.batch_size") == 3


def test_a_research_script():
    text = """
        from torchvision import models, transforms
        transforms.RandomResizedCrop(192)
        model = models.__dict__[args.arch]()
        torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        with torch.autocast("cuda", dtype=torch.bfloat16, enabled=args.amp):
            pass
    """
    keys = ("model.path", "model.input_shape", "optimizer.name", "optimizer.momentum", "train.precision")
    assert values(after_head(text, "--amp --arch resnet50"), *keys) == (
        "resnet50",
        (3, 192, 192),
        "sgd",
        0.9,
        "bf16-mixed",
    )
    assert after_head(text).value("train.precision") is None


def test_a_model_that_is_only_run_is_a_guess():
    text = "import timm\nmodel = timm.create_model('resnet50')\n"
    assert setting(read(text), "model.path") == ("resnet50", "guessed")
    assert setting(read(text + "import torch\ntorch.optim.AdamW([])"), "model.path") == ("resnet50", "stated")


@pytest.mark.parametrize(
    "text",
    [
        "import tyro\n@dataclass\nclass A:\n    size: int = 4\nDataLoader(data, tyro.cli(A).size)",
        "import fire\ndef main(size=4):\n    DataLoader(data, size)\nfire.Fire(main)",
        "import click\n@click.command()\n@click.option('--size', default=4)\n"
        "def main(size):\n    DataLoader(data, size)\nmain()",
        "import transformers\n@dataclass\nclass A:\n    size: int = field(default=4)\n"
        "(a,) = transformers.HfArgumentParser(A).parse_args_into_dataclasses()\nDataLoader(data, a.size)",
        "size = 4\nexec(open('configurator.py').read())\nDataLoader(data, size)",
    ],
    ids=["tyro", "fire", "click", "transformers", "exec"],
)
def test_other_parsers(text):
    text = "from dataclasses import dataclass, field\nfrom torch.utils.data import DataLoader\n" + text
    assert [read(text, arguments).value("train.batch_size") for arguments in ("", "--size 9")] == [4, 9]


def test_a_trainers_keywords_are_read_as_its_config():
    spec = read(PLAIN_TRAINER)
    keys = ("model.path", "train.batch_size", "train.precision", "train.framework")
    assert values(spec, *keys) == ("meta-llama/Llama-3.1-8B", 2, "bf16-true", "transformers")
    assert line_for(spec, "train.batch_size", 1).startswith("per_device_train_batch_size=1  # TrainingArguments")
    assert line_for(spec, "train.activation_checkpointing", True).startswith("gradient_checkpointing=True  #")


@pytest.mark.parametrize(
    ("more", "fails"),
    [
        ("", True),
        ("model.add_adapter(LoraConfig(r=4))", False),
        ("for weight in model.model.parameters():\n    weight.requires_grad = False", False),
    ],
)
def test_a_script_fails_only_if_it_leaves_the_trainer_to_its_defaults(more, fails):
    spec = read((TRAINER if "Lora" in more else PLAIN_TRAINER).replace("settings =", f"{more}\nsettings ="))
    assert (verdicts(spec, {"gpus": [{"memory": "40GiB"}]})["memory.gpu"].status == "fail") == fails


def test_a_lightning_trainer():
    spec = read("import lightning as L\nL.Trainer(devices=4, num_nodes=2, precision='bf16-mixed')")
    assert values(spec, "launch.nproc", "launch.nnodes", "train.precision") == (4, 2, "bf16-mixed")


@pytest.mark.parametrize(
    ("text", "insists"),
    [
        ("model.cuda()", True),
        ("device = torch.device('cuda', 0)\nmodel.to(device)", True),
        ("torch.distributed.init_process_group('nccl')", True),
        ("assert torch.cuda.is_available()", True),
        ("if not torch.cuda.is_available():\n    raise RuntimeError('no GPU')", True),
        ("for epoch in range(3):\n    for batch in DataLoader(data):\n        batch.cuda()", True),
        ("# needs no cuda\nprint('cuda')", False),
        ("if args.amp:\n    model.cuda()", False),
        ("def unused():\n    model.cuda()", False),
        ("try:\n    model.cuda()\nexcept Exception:\n    pass", False),
        ("model.to('cuda' if torch.cuda.device_count() else 'cpu')", False),
        ("for gpu in range(torch.cuda.device_count()):\n    torch.cuda.get_device_name(gpu)", False),
        ("if not torch.cuda.is_available():\n    sys.exit(0)\nmodel.cuda()", False),
        ("def main():\n    if nothing():\n        return\n    model.cuda()\nmain()", False),
    ],
)
def test_whether_it_insists_on_cuda(text, insists):
    assert (setting(after_head(text), "launch.device") == ("cuda", "stated")) == insists


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("", "fail"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '0,1'", "pass"),
        ("os.environ.update(CUDA_VISIBLE_DEVICES=choose())", "pass"),
        ("os.environ.pop('CUDA_VISIBLE_DEVICES', None)", "pass"),
        ("del os.environ['CUDA_VISIBLE_DEVICES']", "pass"),
        ("if choose():\n    os.environ['CUDA_VISIBLE_DEVICES'] = '3'", "pass"),
    ],
)
def test_variables_that_it_sets_replace_the_machines(text, status):
    spec = after_head(f"{text}\nmodel.cuda()", launcher=TWO_RANKS)
    assert verdicts(spec, {"env": {"CUDA_VISIBLE_DEVICES": "0"}})["cuda.devices"].status == status


@pytest.mark.parametrize(
    ("text", "is_shared"),
    [
        ("torch.cuda.set_device(0)", True),
        ("model.to('cuda:0')", True),
        ("model.cuda()", True),
        ("torch.cuda.set_device(int(os.environ['LOCAL_RANK']))\nmodel.cuda()", False),
        ("import helpers\nmodel.cuda()", False),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = os.environ['LOCAL_RANK']\nmodel.to('cuda:0')", False),
    ],
)
def test_every_rank_on_one_gpu(text, is_shared):
    spec = after_head(f"torch.distributed.init_process_group('nccl')\n{text}", launcher=TWO_RANKS)
    assert ("take the same GPU" in text_of(verdicts(spec)["dist.nccl"])) == is_shared


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("for batch in DataLoader(data, num_workers=2):\n    pass", "train.py:8"),
        ("for batch in DataLoader(data):\n    pass", None),
        ("if __name__ == '__main__':\n    iter(DataLoader(data, num_workers=2))", None),
    ],
)
def test_processes_that_start_on_import(text, place):
    assert after_head(text).script.unguarded_start == place


@pytest.mark.parametrize("launch", ["python - <<END\n{}\nEND", "cat > t.py <<END\n{}\nEND\npython t.py"])
def test_a_script_in_a_here_document(launch):
    code = "import torch\ntorch.utils.data.DataLoader(data, $SIZE)\nloss.backward()"
    assert config("run.sh", "SIZE=12\n" + launch.format(code)).value("train.batch_size") == 12


@pytest.mark.parametrize(
    "text",
    [
        "def f(n):\n    return f(n + 1) + f(n + 2)\nf(0)",
        "text = 'ab'\n" + "text = text + text\n" * 100,
        "items = [1]\n" + "items = [*items, *items]\n" * 100,
        "items = [1]\n" + "items = [items] * 9 + [items, items, items, items]\n" * 50 + "items == items",
        "n = 9 ** 9 ** 9 ** 9",
        "for a in [1] * 9:\n"
        + "".join(f"{' ' * depth}for a in (1, 2, 3, 4):\n" for depth in range(1, 19))
        + " " * 19
        + "pass",
        "import torch\nn = torch.cuda.device_count()\n"
        + "n = n + n - n\n" * 200
        + "torch.utils.data.DataLoader(data, n)",
        "import train\ntrain.main()",
    ],
    ids=["recursion", "text", "list", "nesting", "power", "loops", "formula", "itself"],
)
def test_a_script_that_grows_without_end_is_still_read(text):
    assert context_for(read(text)).job.script is not None


def test_any_expression_may_stand_anywhere():
    chance = random.Random(0)
    sample = (
        HEAD
        + TRAINER
        + dedent("""
        import lightning, timm, tyro, torch.multiprocessing as mp
        class Options(dict):
            size = {"a": [1, 2.5, None]}
            def __init__(self, *rest, **more):
                super().__init__()
        def work(rank, size=Options().size):
            torch.distributed.init_process_group("nccl", rank=rank)
            os.environ["NCCL_DEBUG"] = f"{rank}"
            for x in DataLoader(tyro.cli(Options), size["a"][0], num_workers=-rank or 2):
                with torch.autocast("cuda", torch.half):
                    timm.create_model(args.arch).to(torch.device("cuda", rank))
            torch.optim.SGD(torch.load("train.py"), momentum=getattr(args, "amp", 0))
        mp.spawn(work, args=(), nprocs=torch.cuda.device_count())
    """)
    )
    for attempt in range(60):
        tree = ast.parse(
            sample
            if attempt % 2
            else sample.replace("Trainer(model", "print(model").replace(
                "settings = T", "settings = lightning.Trainer(devices=2) or t"
            )
        )
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and (node.args or node.keywords)]
        values = [ast.unparse(value) for call in calls for value in (*call.args, *(one.value for one in call.keywords))]
        for call in chance.sample(calls, 6):
            other = ast.parse(
                chance.choice([*values, "[[]]", "{}", "None", "-1", "''", "work", "Options"]), mode="eval"
            ).body
            if call.keywords and chance.random() < 0.5:
                chance.choice(call.keywords).value = other
            elif call.args:
                call.args[chance.randrange(len(call.args))] = other
        assert context_for(read(ast.unparse(tree))).job.script is not None


def test_a_frozen_companion_is_not_taken_for_the_trained_model():
    text = """
    from diffusers import AutoencoderKL
    from models import Denoiser
    vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-ema").to("cuda").eval()
    torch.optim.AdamW(Denoiser().parameters())
    """
    assert setting(after_head(text, "--arch DiT-XL/2"), "model.path")[0] == "DiT-XL/2"


def test_a_backend_that_is_chosen_by_the_device_is_left_to_follow_it():
    text = """
    device = torch.device("cpu")
    if os.path.exists("gpu"):
        device = torch.device("cuda")
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    """
    assert (setting(after_head(text), "launch.backend") or ("nccl",))[0] == "nccl"


def test_a_fix_names_the_batch_s_flag_although_the_script_may_divide_it():
    text = """
    import argparse, os, torch
    parser = argparse.ArgumentParser()
    parser.add_argument("-b", "--batch-size", type=int, default=256)
    args = parser.parse_args()
    if os.path.exists("distributed"):
        args.batch_size = int(args.batch_size / unknown())
    torch.utils.data.DataLoader([], batch_size=args.batch_size, shuffle=True)
    """
    assert line_for(read(dedent(text)), "train.batch_size", 8) == "--batch-size 8"
