"""Whatever a machine file says, no CUDA check crashes, and nothing fails on a guess."""

from hypothesis import given
from hypothesis import strategies as st

from tests.checks.cuda import foreign
from tests.support import verdicts


def some(**fields):
    """Any of these keys, each with one of its values."""
    choices = {key: st.sampled_from(one) if isinstance(one, list) else one for key, one in fields.items()}
    return st.fixed_dictionaries({}, optional=choices)


FLAG = [True, False]
VERSION = [None, "junk", "10.2", "11", "12.8", "13.0.1"]
ARCHS = st.lists(st.sampled_from(["sm_70", "sm_86", "sm_90a", "compute_75", "8.0+PTX", "junk"]), max_size=3)
GPU = some(
    name=["A100-SXM4", "Orin"],
    capability=["6.1", "8.0", "8.7", "12.0"],
    memory=["8GiB"],
    free=[0, "9GiB"],
    compute_mode=["prohibited", "exclusive"],
    mig=st.lists(some(uuid=["MIG-a"]), max_size=2),
    processes=st.lists(some(pid=[1], memory=["1GiB"]), max_size=2),
    link=some(pcie_width=[0, 8], pcie_max_width=[16], nvlinks=[0, 6, 12]),
    health=some(lost=FLAG, ecc_errors=[0, 1], remap_failed=FLAG, reset_pending=FLAG, fabric=["ready", "junk"]),
)
EXTENSION = some(
    name=["ops", "tinycudann", "torchvision"],
    archs=ARCHS,
    groups=st.lists(some(archs=ARCHS, files=[1, 2]), max_size=2),
    builds=[["7.0"], ["8.6", "12.1"]],
    cuda=VERSION,
    ptx_needs=VERSION,
    missing_symbols=[[], ["gone"]],
    path=["/ops"],
    jit=FLAG,
    source_only=FLAG,
)
MACHINE = some(
    gpus=st.none() | st.lists(GPU, max_size=3),
    accelerator=["amd", "apple", "other"],
    driver=some(version=VERSION, cuda=VERSION, libraries=[None, []], problem=["missing", "mismatch", "lost", "junk"]),
    torch=some(installed=FLAG, version=VERSION, cuda=VERSION, flavour=["cpu", "rocm", "xpu"], archs=ARCHS),
    extensions=st.lists(EXTENSION, max_size=2),
    jit=some(nvcc=VERSION, tools=[[]], locks=st.lists(some(path=["lock"], age_seconds=[0, 9999]), max_size=1)),
    env=some(CUDA_VISIBLE_DEVICES=["", "1", "1,0", "MIG-a", "GPU-x"], TORCH_CUDA_ARCH_LIST=["7.0", ";", "junk"]),
    runtime=["docker", "slurm", "host"],
    taken_at=["2026-01-01"],
)
JOB = st.fixed_dictionaries(
    {"launch.nproc": st.sampled_from([1, 2, 4])},
    optional={
        "launch.device": st.sampled_from(["cuda", "auto", "cpu"]),
        "train.precision": st.just("bf16-mixed"),
        "train.attention": st.just("flash"),
        "requires.extensions": st.sampled_from([("ops",), ("tinycudann",)]),
        "requires.libraries": st.just(("libnvoptix.so.1",)),
    },
)


def cuda_failures(job, machine):
    found = [verdict for id, verdict in verdicts(job, machine).items() if id.startswith("cuda.")]
    assert all(finding.fixes for verdict in found for finding in verdict.problems)
    return {verdict.id for verdict in found if verdict.status == "fail"}


@given(st.none() | JOB, MACHINE)
def test_only_a_described_job_fails_for_what_it_lacks(job, machine):
    failures = cuda_failures(job, machine)
    assert job or not failures & {"cuda.devices", "cuda.extensions", "cuda.jit"}


@given(JOB, MACHINE)
def test_guessed_values_fail_nothing_that_one_rank_would_survive(job, machine):
    assert cuda_failures(foreign({}, job), machine) <= cuda_failures(foreign({}), machine)


@given(JOB, MACHINE)
def test_a_login_node_fails_nothing(job, machine):
    assert not cuda_failures(job, machine | {"login_node": True})
