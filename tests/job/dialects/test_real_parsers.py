"""Every fix that is offered to a TRL job is parsed by TRL and transformers themselves."""

import shlex

import pytest

from preflight.fixes.remedies import REMEDIES
from tests.job.dialects.support import fix, launched

pytestmark = pytest.mark.cuda_torch

BASE = "--model_name_or_path Qwen/Qwen2.5-7B --output_dir out"
V100 = {"gpus": [{"name": "V100", "memory": "32GiB", "capability": "7.0", "count": 8}]}


def offered(ctx):
    ladders = [*REMEDIES["gpu"](ctx.job, ctx.machine), *REMEDIES["host"](ctx.job, ctx.machine)]
    changes = [remedy.changes for ladder in ladders for remedy in ladder[:2]]
    changes = [one for one in changes if "launch.nproc" not in one]  # those go to accelerate
    changes += [{"train.precision": precision} for precision in ("fp16-mixed", "bf16-mixed")]
    return [lines for one in changes if (lines := fix(ctx, one))]


def pasted(flags, lines):
    words = shlex.split(flags)
    for line in lines.splitlines():
        if line.startswith("# leave out "):
            words.remove(line.split()[-1])
        else:
            words += shlex.split(line)
    return words


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sft", "--bf16 true --gradient_checkpointing false --attn_implementation eager --dataloader_num_workers 4"),
        ("dpo", "--fp16 true --use_peft --load_in_8bit --optim adamw_torch"),
        ("grpo", "--dtype bfloat16 --bf16 true --max_completion_length 2048 --use_vllm --vllm_mode colocate"),
    ],
)
def test_trl_takes_each_fix(command, flags, monkeypatch):
    trl = pytest.importorskip("trl")
    arguments = getattr(trl, f"{command.upper()}Config")
    # It sets up devices and DeepSpeed. The one rule of it that a fix could break is asserted below.
    monkeypatch.setattr(arguments, "__post_init__", lambda self: None)
    parser = trl.TrlParser((arguments, trl.ModelConfig))
    fixes = offered(launched(f"trl {command} {BASE} {flags} --num_processes 2", V100))
    assert len(fixes) > 5
    for lines in fixes:
        training, model = parser.parse_args_into_dataclasses(pasted(f"{BASE} {flags}", lines))
        assert not (training.bf16 and training.fp16), lines
        assert not (model.load_in_4bit and model.load_in_8bit), lines
