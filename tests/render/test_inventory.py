from preflight.machine.file import machine_from
from preflight.render.inventory import inventory


def test_an_empty_machine_file_is_all_unknown():
    assert {value for _, value in inventory(machine_from({}, "m.yaml"))} == {"unknown"}


def test_a_gpu_that_is_linked_differently_stands_out():
    link = {"pcie_generation": 4, "pcie_width": 16, "nvlinks": 12}
    gpus = [{"count": 3, "link": link}, {"link": link | {"nvlinks": 0, "peer_access": False}}]
    rows = dict(inventory(machine_from({"gpus": gpus}, "m.yaml")))
    assert rows["GPU links"] == "3 with 12 NVLinks, PCIe 4 x16; 1 with PCIe 4 x16, no peer-to-peer"
