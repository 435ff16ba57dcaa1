"""The machine that a job really gets."""

from dataclasses import replace

import pytest

from preflight import InputError, engine
from preflight.job.native import read_settings
from preflight.records.cards import CARDS, cards_meant, find_card, parse_choice
from preflight.records.spec import JobSpec
from tests.support import JOB_FILE, context_for, facts_for, verdicts

LOGIN_NODE = {"login_node": True, "gpus": [], "runtime": "slurm"}
BUSY_AND_IDLE = [{"memory": "80GiB", "free": "1GiB", "count": 2}, {"memory": "80GiB", "count": 2}]


def spec(job, **fields):
    return JobSpec(read_settings(job, JOB_FILE), sources=(JOB_FILE,), **fields)


@pytest.mark.parametrize(
    ("written", "name"),
    [("h100", "H100"), ("a100-40gb", "A100-40GB"), ("A100_40G", "A100-40GB"), ("RTX 4090", "4090"), ("l40-s", "L40S")],
)
def test_case_and_dashes_of_a_card_do_not_matter(written, name):
    assert find_card(written).name == name


def test_each_card_is_found_by_its_name_and_by_the_driver_s():
    assert [(find_card(card.name), find_card(card.title)) for card in CARDS] == [(card, card) for card in CARDS]


@pytest.mark.parametrize(("text", "cure"), [("H10O", "nearest are H100"), ("H100:0", "H100:8"), ("H100:x", "H100:8")])
def test_a_wrong_card_is_refused_with_its_cure(text, cure):
    with pytest.raises(InputError, match=cure):
        parse_choice(text)


def test_chosen_cards_are_one_per_rank_and_the_rest_is_the_machine_file_s():
    facts = facts_for({"launch.nproc": 3})
    machine = engine.context_of(facts._replace(request=replace(facts.request, gpu=parse_choice("4090")))).machine
    assert [gpu.capability for gpu in machine.gpus] == ["8.9"] * 3
    assert machine.memory == facts.machine.memory


@pytest.mark.parametrize(("params", "status"), [("1B", "pass"), ("3B", "warn"), ("13B", "fail")])
def test_a_job_that_names_a_card_of_two_sizes_is_decided_only_by_both(params, status):
    job = {"model.path": "gpt2", "model.params": params, "train.batch_size": 1, "train.seq_len": 64}
    job |= {"resources.gpus": 1, "resources.gpu": "a100"}
    assert verdicts(spec(job, scheduler="slurm"), LOGIN_NODE)["memory.gpu"].status == status


def test_a_slice_of_a_card_is_no_card():
    assert cards_meant("a100_1g.5gb") == cards_meant("") == []


def test_a_container_gets_the_gpus_that_it_names():
    job = spec({"resources.gpus": 2, "resources.gpu_ids": "2,3"}, scheduler="docker")
    assert [gpu.free for gpu in context_for(job, {"gpus": BUSY_AND_IDLE}).machine.gpus] == [None, None]


def test_a_variable_that_the_job_removes_is_gone():
    job = {"launch.nproc": 4, "launch.unset": "CUDA_VISIBLE_DEVICES"}
    assert verdicts(job, {"env": {"CUDA_VISIBLE_DEVICES": "0"}})["cuda.devices"].status == "pass"


def test_a_job_that_is_submitted_from_inside_another_gets_its_own_gpus():
    inside = {"env": {"SLURM_JOB_ID": "7"}, "runtime": "slurm", "gpus": [{"memory": "80GiB"}]}
    job = {"launch.nproc": 8, "resources.gpus": 8}
    assert verdicts(spec(job, scheduler="slurm"), inside)["cuda.devices"].status == "fail"
    assert verdicts(spec(job, scheduler="slurm", is_submitted=True), inside)["cuda.devices"].status == "pass"


@pytest.mark.parametrize("windows", [{"wsl": {"host_memory": "64GiB"}}, {"platform": "win32"}])
def test_a_gpu_under_windows_spills_and_does_not_fail(windows):
    machine = {"gpus": [{"memory": "16GiB", "capability": "8.9"}], "memory": {"total": "64GiB"}}
    assert verdicts({"model.params": "1.3B"}, machine)["memory.gpu"].status == "fail"
    assert "spills" in verdicts({"model.params": "1.3B"}, machine | windows)["memory.gpu"].summary
    assert verdicts({"model.params": "13B"}, machine | windows)["memory.gpu"].status == "fail"
