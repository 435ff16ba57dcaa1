from tests.support import text_of, verdicts

OLD = {"name": "GTX 1080 Ti", "memory": "11GiB", "capability": "6.1", "count": 2}
NEW = {"name": "A100", "memory": "80GiB", "capability": "8.0"}
ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def test_leaving_out_a_gpu_never_moves_the_job_to_another_that_torch_has_no_code_for():
    def advice(*gpus):
        return text_of(verdicts({"launch.nproc": 1}, {"gpus": list(gpus), "env": ORDER})["cuda.arch"])

    assert "leave out" not in advice(OLD)
    assert "CUDA_VISIBLE_DEVICES=2" in advice(OLD, NEW)
