"""accelerate, deepspeed, tune, axolotl and llamafactory-cli."""

import argparse

import pytest

from preflight.job.commands.launchers import accelerate
from preflight.job.commands.reader import read_command
from preflight.job.scope import Scope
from tests.job.support import command, line_for, origin, values, warnings, write
from tests.support import context_for

FSDP = "distributed_type: FSDP\nnum_processes: 16\nnum_machines: 2\nmixed_precision: bf16\nfsdp_config: {}\n"
ONE_GPU = {"gpus": [{"name": "GPU", "memory": "24GiB", "capability": "8.6"}]}


def test_knows_which_of_accelerates_options_take_a_value():
    parser = pytest.importorskip("accelerate.commands.launch").launch_command_parser()
    for action in parser._actions:
        for flag in action.option_strings:
            words = [flag, *(["x"] if action.nargs != 0 else []), "trainer", "--flag"]
            program = tuple(word for word in accelerate.read(words, Scope()).program if word != "-m")
            assert program == ("trainer", "--flag") or action.nargs == argparse.OPTIONAL, flag


def test_accelerate_counts_the_ranks_of_all_machines():
    write("fsdp.yaml", FSDP)
    spec = command("accelerate launch --config_file fsdp.yaml train.py")
    assert values(spec, "launch.nproc", "launch.nnodes", "train.strategy") == (8, 2, "fsdp")
    assert str(spec.settings["launch.nproc"].source) == "fsdp.yaml: num_processes"
    assert line_for(spec, "launch.nproc", 4) == "num_processes: 8"


def test_accelerates_options_win_over_its_file():
    write("fsdp.yaml", FSDP)
    spec = command("accelerate launch --config_file fsdp.yaml --num-processes 4 --mixed_precision fp16 train.py")
    assert values(spec, "launch.nproc", "train.precision") == (2, "fp16-mixed")
    assert line_for(spec, "launch.nproc", 1) == "--num-processes 2"


def test_accelerate_without_a_file():
    spec = command("accelerate launch --use_deepspeed --zero_stage 3 --gpu_ids 2,3 train.py")
    job = context_for(spec).job
    assert (job.train.strategy, job.launch.nproc) == ("zero3", 2)


def test_accelerate_starts_one_rank_on_one_gpu_unless_told_otherwise():
    def ranks(options):
        return context_for(command(f"accelerate launch --num_processes 4 {options} t.py"), ONE_GPU).job.launch.nproc

    assert (ranks(""), ranks("--multi_gpu")) == (1, 4)


def test_accelerates_default_file_is_this_hosts(tmp_path):
    write("home/accelerate/default_config.yaml", FSDP)
    words, variables = ["accelerate", "launch", "train.py"], {"HF_HOME": str(tmp_path / "home")}
    assert read_command(words, Scope(variables, is_local=True)).value("launch.nproc") == 8
    assert read_command(words, Scope(variables)).value("launch.nproc") == "auto"


def test_nothing_is_certain_about_sharding_when_accelerates_file_is_missing():
    spec = command("accelerate launch --config_file gone.yaml --num_processes 8 --mixed_precision bf16 train.py")
    assert not context_for(spec).job.is_certain("train.strategy")
    assert "gone.yaml" in warnings(spec)[0]


@pytest.mark.parametrize(
    ("options", "ranks", "nodes"),
    [
        ("", 2, 1),
        ("--num_gpus 4", 4, 1),
        ("--include localhost:0,1,5", 3, 1),
        ("-i a:0@b:0", 1, 2),
        ("--hostfile hosts", 8, 2),
    ],
)
def test_deepspeed(options, ranks, nodes):
    write("hosts", "a slots=8\n# c slots=8\nb slots=8\n")
    job = context_for(command(f"CUDA_VISIBLE_DEVICES=6,7 deepspeed {options} train.py")).job
    assert (job.launch.nproc, job.launch.nnodes) == (ranks, nodes)


def test_deepspeed_ignores_visible_devices_once_it_is_given_a_count():
    assert len(context_for(command("CUDA_VISIBLE_DEVICES=7 deepspeed --num_gpus 4 t.py")).machine.visible_gpus) == 4


@pytest.mark.parametrize("flags", ["--deepspeed ds.json", "--deepspeed --deepspeed_config ds.json"])
def test_the_scripts_deepspeed_config_is_followed(flags):
    write("ds.json", '{"train_micro_batch_size_per_gpu": 3, "zero_optimization": {"stage": 2}}')
    assert values(command(f"deepspeed train.py {flags}"), "train.strategy", "train.batch_size") == ("zero2", 3)


def test_tune():
    write(
        "8B.yaml",
        """
        model: {_component_: torchtune.models.llama3_1.llama3_1_8b}
        checkpointer: {_component_: torchtune.training.FullModelHFCheckpointer}
        batch_size: 2
        dtype: bf16
        optimizer: {_component_: torch.optim.AdamW}
        """,
    )
    spec = command("tune run --nproc_per_node 4 full_finetune_distributed --config 8B.yaml batch_size=16")
    assert values(spec, "launch.nproc", "train.strategy", "train.batch_size") == (4, "fsdp", 16)
    assert line_for(spec, "train.batch_size", 8) == "batch_size=8"
    single = command("tune run full_finetune_single_device --config 8B.yaml")
    assert values(single, "launch.nproc", "train.strategy", "launch.master_port") == (1, "ddp", 0)


def test_tunes_own_configs_are_found_beside_it(tmp_path):
    (tmp_path / write("env/bin/tune")).chmod(0o755)
    write("env/lib/python3.11/site-packages/recipes/configs/llama3/8B_lora.yaml", "batch_size: 5\nlr: 1\n")
    scope = Scope({"PATH": str(tmp_path / "env/bin")}, is_local=True)
    words = ["tune", "run", "lora_finetune_single_device", "--config", "llama3/8B_lora"]
    assert read_command(words, scope).value("train.batch_size") == 5


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        ("axolotl train a.yml", "auto"),
        ("axolotl train a.yml --num-processes 2", 2),
        ("axolotl train a.yml --launcher torchrun -- --nproc_per_node=3", 3),
        ("accelerate launch --num_processes 4 -m axolotl.cli.train a.yml", 4),
    ],
)
def test_axolotl(line, ranks):
    write("a.yml", "base_model: some/model\nmicro_batch_size: 2\nsequence_len: 1024\n")
    assert values(command(line), "launch.nproc", "train.batch_size") == (ranks, 2)


def test_axolotls_flags_override_its_file():
    write("a.yml", "base_model: some/model\nmicro_batch_size: 2\nsequence_len: 1024\n")
    spec = command("axolotl train a.yml --micro-batch-size 7")
    assert (spec.value("train.batch_size"), origin(spec, "train.batch_size")) == (7, "stated")


def test_llamafactory():
    write("sft.yaml", "model_name_or_path: some/model\nstage: sft\nper_device_train_batch_size: 1\n")
    assert command("llamafactory-cli train sft.yaml").value("launch.nproc") == "auto"
    spec = command("NPROC_PER_NODE=2 llamafactory-cli train sft.yaml cutoff_len=4096", NNODES="3")
    assert values(spec, "launch.nproc", "launch.nnodes", "train.seq_len") == (2, 3, 4096)
    assert line_for(spec, "launch.nproc", 1) == "NPROC_PER_NODE=1"
