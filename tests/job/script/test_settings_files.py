"""Scripts that take their settings from a file, and defaults that they make no use of."""

import json

import pytest

from tests.job.script.support import read, setting
from tests.job.support import write
from tests.support import context_for

FROM_JSON = """
import argparse
from dataclasses import dataclass
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, HfArgumentParser, Trainer, TrainingArguments

@dataclass
class Own:
    model_name_or_path: str = None
    mode: str = "qlora"
    lora_rank: int = 64

parser = argparse.ArgumentParser()
parser.add_argument("--train_args_file")
own, arguments = HfArgumentParser((Own, TrainingArguments)).parse_json_file(parser.parse_args().train_args_file)
quantization = BitsAndBytesConfig(load_in_4bit=True) if own.mode == "qlora" else None
model = AutoModelForCausalLM.from_pretrained(own.model_name_or_path, quantization_config=quantization)
if own.mode != "full":
    model = get_peft_model(model, LoraConfig(r=own.lora_rank))
Trainer(model=model, args=arguments).train()
"""
DEVICES = """
import argparse, torch
parser = argparse.ArgumentParser()
parser.add_argument("--devices", default="0,1,2,3")
parser.add_argument("--batch_size", type=int, default=8)
args = parser.parse_args()
"""


@pytest.mark.parametrize(("written", "method"), [({}, "qlora"), ({"mode": "lora"}, "lora"), ({"mode": "full"}, "full")])
def test_the_file_that_a_dataclass_is_filled_from_decides_the_branch(written, method):
    write("a.json", json.dumps({"model_name_or_path": "gpt2", "per_device_train_batch_size": 3, **written}))
    spec = read(FROM_JSON, "--train_args_file a.json")
    assert (spec.value("model.path"), spec.value("train.batch_size")) == ("gpt2", 3)
    assert (spec.value("model.method") or "full") == method


def test_a_default_list_of_devices_starts_no_ranks_by_itself():
    assert setting(read(DEVICES), "launch.nproc") is None
    assert setting(read(DEVICES + "from engine import launch\nlaunch(args)"), "launch.nproc") == (4, "guessed")


def test_a_model_that_is_built_from_a_config_is_that_configs():
    script = (
        "import torch, transformers\nfrom own import Net\n"
        "net = Net(transformers.AutoConfig.from_pretrained('sizes/small.json'))\n"
        "torch.optim.AdamW(net.parameters())\n"
    )
    assert setting(read(script), "model.path") == ("sizes/small.json", "guessed")


@pytest.mark.parametrize(("trainer", "is_fused"), [("trl.SFTTrainer", True), ("transformers.Trainer", False)])
def test_only_trls_trainers_spare_the_logits(trainer, is_fused):
    script = f"import transformers, trl\n{trainer}(model='gpt2', args=transformers.TrainingArguments()).train()"
    job = context_for(read(script), {"packages": {"trl": "1.20.0"}}).job
    assert (job.train.loss == "fused") == is_fused
