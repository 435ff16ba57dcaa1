"""Commands and scripts as READMEs give them, from the reading to the advice."""

import pytest

from preflight.fixes.writing import spell
from tests.job.support import command, config, values, warnings, write
from tests.support import context_for, text_of, verdicts

TRAINER = "torchrun --nproc_per_node 2 train.py --per_device_train_batch_size 1 --model_name_or_path"


def test_litgpt_is_read_through_its_dialect():
    assert (
        command("litgpt finetune_lora meta-llama/Llama-3.1-8B --train.micro_batch_size 2").value("train.batch_size")
        == 2
    )


@pytest.mark.parametrize("start", ["yolo train", "yolo detect train"])
def test_yolo_is_a_known_command(start):
    spec = command(f"{start} data=coco8.yaml model=yolo11n.pt imgsz=320 device=0,1")
    assert values(spec, "launch.nproc", "loader.sample_shape") == (2, (3, 320, 320))
    assert not spec.notes


def test_a_model_behind_an_unset_variable_is_a_warning():
    write("train.py")
    spec = config("job.sh", f"{TRAINER} ./checkpoints/$VERSION")
    assert any("model_name_or_path" in text for text in warnings(spec))


def test_four_bits_with_adapters_is_qlora():
    assert command(f"{TRAINER} gpt2 --lora_enable True --bits 4").value("model.method") == "qlora"


def test_a_script_that_is_not_trls_is_not_told_to_pass_its_flags():
    def advice(flags):
        spec = command(f"{TRAINER} meta-llama/Llama-3.1-8B --max_length 512 {flags}")
        card = {"gpus": [{"memory": "24GiB", "count": 2}], "memory": {"total": "80GiB"}}
        return text_of(verdicts(spec, card)["memory.gpu"])

    assert "lora" in advice("--bf16") and "--use_peft" not in advice("--bf16")
    assert "--use_peft" in advice("--bf16 --dataset_name stanfordnlp/imdb")


def test_a_command_is_never_told_to_write_our_keys():
    job = context_for(command("python train.py")).job
    assert spell(["model.load"], job, job) == ""


def test_a_service_that_reserves_gpus_does_not_pass_on_a_host_without_any():
    spec = config("compose.yaml", "services: {t: {image: x, gpus: [{count: 2}], command: python train.py}}")
    found = verdicts(spec, {"gpus": []})
    assert "elsewhere" in found["job.config"].summary
    assert "fail" not in {verdict.status for verdict in found.values()}
