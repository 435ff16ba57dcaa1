import pytest

from tests.checks.cuda import JOB, cards, judged
from tests.support import text_of

WELL = {"health": {"lost": False, "ecc_errors": 0}, "link": {"pcie_width": 16, "pcie_max_width": 16, "nvlinks": 12}}
BOTH = {"launch.nproc": 2}


def second(name="A100-SXM4", **fields):
    return {"gpus": [cards(name, "8.0", **WELL), cards(name, "8.0", **WELL | fields)]}


@pytest.mark.parametrize(
    ("machine", "statuses", "words"),
    [
        (second(), "pass pass pass", "does not report row remaps"),
        (second(health={"lost": True}), "fail fail fail", "lost GPU 1"),
        (second(health={"remap_failed": True}), "fail fail warn", "CUDA_VISIBLE_DEVICES=0"),
        (second(health={"ecc_errors": 3}), "warn warn pass", "3 uncorrected ECC errors on GPU 1"),
        (second(health={"reset_pending": True}), "warn warn pass", "--gpu-reset -i 1"),
        (second(health={"throttled": ["power brake"]}), "warn warn pass", "power brake"),
        (second(health={"fabric": "starting"}), "warn warn pass", "fabricmanager"),
        (second(link={"pcie_width": 4, "pcie_max_width": 16}), "warn warn pass", "x4, not x16"),
        (second("RTX Laptop GPU", link={"pcie_width": 8, "pcie_max_width": 16}), "pass pass pass", "no fault"),
        (second(link={"nvlinks": 0}), "warn warn pass", "0 of 12 NVLinks"),
        (second("A100-PCIE", link={"nvlinks": 0}), "pass pass pass", "no fault"),
        (second(compute_mode="prohibited"), "warn fail pass", "-c DEFAULT -i 1"),
        (second(processes=[{"pid": 7, "name": "python", "memory": "9GiB"}]), "warn warn pass", "python (pid 7)"),
        (second(free="10GiB"), "warn warn pass", "14 GiB"),
        (second(free="23GiB"), "pass pass pass", "no fault"),
        ({"gpus": None, "driver": {"problem": "lost"}}, "fail fail fail", "lost a GPU"),
    ],
)
def test_a_fault_of_the_second_gpu_with_no_job_two_ranks_and_one(machine, statuses, words):
    found = [judged("health", job, machine) for job in (None, BOTH, JOB)]
    assert [verdict.status for verdict in found] == statuses.split()
    assert words in text_of(found[0])


def test_a_lost_gpu_that_the_job_cannot_see_warns():
    assert (
        judged("health", JOB, second(health={"lost": True}) | {"env": {"CUDA_VISIBLE_DEVICES": "0"}}).status == "warn"
    )


def test_a_cpu_job_is_not_failed_by_a_gpu():
    assert judged("health", {"launch.device": "cpu"}, second(health={"lost": True})).status == "skip"
