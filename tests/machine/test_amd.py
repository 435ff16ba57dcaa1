import pytest

from preflight.machine.amd import probe_amd
from preflight.machine.target import Target
from preflight.records.spec import JobSpec
from preflight.records.units import GiB
from tests.support import verdicts

MI300X = {
    "gpus": [{"name": "AMD Instinct MI300X", "memory": "192GiB", "count": 8}],
    "driver": None,
    "torch": {"version": "2.8.0+rocm6.4", "cuda": None, "archs": []},
}
STEP = {"model.path": "gpt2", "train.batch_size": 8, "train.seq_len": 512}


def test_gpus_are_read_from_the_kernel_and_only_those_that_can_be_opened(tmp_path):
    nodes, drm = "sys/class/kfd/kfd/topology/nodes", "sys/class/drm"
    files = {
        f"{nodes}/0/properties": "cpu_cores_count 64\nsimd_count 0\n",
        f"{nodes}/1/properties": "cpu_cores_count 0\nsimd_count 1216\ndrm_render_minor 128\n",
        f"{nodes}/2/properties": "simd_count 1216\ndrm_render_minor 129\n",
        f"{nodes}/10/properties": "simd_count 24\ngfx_target_version 110003\ndrm_render_minor 130\n",
        f"{drm}/renderD128/device/product_name": "AMD Instinct MI300X OAM\n",
        f"{drm}/renderD128/device/mem_info_vram_total": f"{192 * GiB}\n",
        f"{drm}/renderD128/device/mem_info_vram_used": f"{2 * GiB}\n",
        f"{drm}/renderD130/device/mem_info_vram_total": f"{GiB // 2}\n",
        "dev/dri/renderD128": "",
        "dev/dri/renderD130": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    card, integrated = probe_amd(Target(JobSpec(), {}, sysroot=str(tmp_path)))
    assert (card.vendor, card.memory, card.free) == ("amd", 192 * GiB, 190 * GiB)
    assert (integrated.unified, integrated.memory) == (True, None)


def test_memory_and_ranks_are_judged_and_what_is_nvidia_s_is_skipped():
    found = verdicts(STEP | {"launch.nproc": 8}, MI300X)
    assert [id for id, verdict in found.items() if verdict.problems] == []
    assert (found["memory.gpu"].status, found["cuda.devices"].status, found["cuda.arch"].status) == (
        "pass",
        "pass",
        "skip",
    )
    assert verdicts({"model.params": "70B"}, MI300X)["memory.gpu"].status == "fail"


@pytest.mark.parametrize("name", ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"])
def test_rocm_s_variables_narrow_the_gpus(name):
    found = verdicts(STEP | {"launch.nproc": 4}, MI300X | {"env": {name: "0,1"}})
    assert found["cuda.devices"].summary == "4 ranks, but only 2 GPUs are visible"
