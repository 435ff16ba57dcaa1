"""python.packages and the toolchain checks, on machines that a file describes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet

from preflight.records.script import ScriptFacts
from preflight.records.versions import satisfies
from tests.checks.cuda import cards, foreign
from tests.support import text_of, verdicts

TRAINER = {"launch.nproc": 1, "train.framework": "transformers"}
FLASH = TRAINER | {"train.attention": "flash", "requires.packages": ["flash_attn"]}
QLORA = TRAINER | {"model.method": "qlora"}
OFFLOAD = TRAINER | {"train.strategy": "zero2", "train.offload": "optimizer", "requires.packages": ["deepspeed"]}
FUSED = TRAINER | {"requires.packages": ["deepspeed"], "requires.operators": ["fused_adam"]}
LIGER = TRAINER | {"requires.packages": ["liger_kernel"]}
TOOLS = ["nvcc", "ninja", "cc", "c++"]
V100 = {"gpus": [cards("Tesla V100", "7.0")]}


def lacking(*names):
    return {"imports": {"missing": list(names)}}


def importing(*names):
    return foreign(script=ScriptFacts(names))


def expect(id, job, machine, status, words=""):
    verdict = verdicts(job, machine)[id]
    assert verdict.status == status
    assert words in text_of(verdict)
    assert all(finding.fixes for finding in verdict.problems)


@pytest.mark.parametrize(
    ("job", "machine", "status", "words"),
    [
        (foreign(FLASH), lacking("flash_attn"), "fail", "pip install flash-attn --no-build-isolation"),
        (foreign(FLASH), {"extensions": []}, "fail", "torch's own attention"),
        (foreign(FLASH), {"extensions": [], "taken_at": "2026-01-01"}, "warn", "flash_attn"),
        (foreign(FLASH), {"extensions": None}, "skip", "unknown"),
        (foreign(FLASH), {"extensions": [{"name": "flash_attn_2_cuda"}]}, "skip", "unknown"),
        (foreign(FLASH), {"packages": {"Flash_Attn": "2.8.0"}}, "skip", "unknown"),
        (foreign(FLASH), lacking("flash_attn") | {"packages": {"kernels": "0.12.0"}}, "skip", ""),
        (foreign(FLASH), lacking("flash_attn") | V100, "skip", ""),  # installing it is not the cure
        (foreign(FLASH | {"train.framework": "llamafactory"}), lacking("flash_attn"), "warn", "flash_attn"),
        (foreign(TRAINER | {"train.attention": "flash"}), lacking("flash_attn"), "pass", ""),  # flex_attention
        ({"train.attention": "flash"}, lacking("flash_attn"), "warn", "train.attention is flash"),
        ({"train.attention": "flash"}, {"extensions": []}, "skip", "unknown"),
        ({"train.strategy": "zero3"}, lacking("deepspeed"), "warn", "deepspeed"),
        (foreign(QLORA), lacking("bitsandbytes"), "fail", "model.method is qlora"),
        (foreign(TRAINER, {"model.method": "qlora"}), lacking("bitsandbytes"), "warn", "only a warning"),
        (foreign(QLORA, {"train.framework": "trl"}), lacking("bitsandbytes"), "warn", "train.framework"),
        (foreign(QLORA, {"train.framework": "trl"}, script=ScriptFacts(("trl",))), lacking("bitsandbytes"), "fail", ""),
        (foreign(QLORA | {"train.framework": "torchtune"}), lacking("bitsandbytes"), "pass", ""),
        (foreign(QLORA | {"requires.packages": ["hqq"]}), lacking("bitsandbytes"), "skip", ""),
        (foreign(QLORA), {"platform": "win32", "extensions": []}, "skip", "unknown"),
        (foreign(TRAINER | {"optimizer.name": "paged_adamw"}), lacking("bitsandbytes"), "fail", "own AdamW"),
        (foreign({"train.framework": "trl", "generation.engine": "vllm"}), lacking("vllm"), "fail", "vllm"),
        (foreign(LIGER), lacking("liger_kernel"), "fail", "pip install liger-kernel"),
        (foreign(LIGER), lacking("liger_kernel") | {"login_node": True}, "warn", "only a warning"),
        (foreign(LIGER), {"packages": {"torch": "2.8.0"}}, "skip", "unknown"),
        (foreign(LIGER), {"packages": None, "imports": None}, "skip", "unknown"),
    ],
)
def test_packages_that_settings_imply(job, machine, status, words):
    expect("python.packages", job, machine, status, words)


def test_empty_entries_of_a_machine_file_say_nothing():
    machine = {"imports": {"conflicts": [{}], "missing_libraries": [{}], "shadowed": [{}]}}
    expect("python.packages", foreign(TRAINER), machine, "pass")


def test_a_guessed_environment_leaves_it_undecided():
    machine = lacking("timm") | {"python": {"guessed": True}}
    (finding,) = verdicts(importing("timm"), machine)["python.packages"].findings
    assert finding.is_undecided and "--python" in finding.fixes[-1].paste


def test_bitsandbytes_without_its_library_fails_a_job_that_quantizes():
    missing = [{"package": "bitsandbytes", "library": "libbitsandbytes_cuda128.so"}]
    machine = {"imports": {"missing_libraries": missing}, "packages": {"bitsandbytes": "0.45.0"}}
    expect("python.packages", foreign(QLORA | {"launch.device": "cuda"}), machine, "fail", "--upgrade")
    expect("python.packages", foreign(TRAINER), machine, "pass")


@pytest.mark.parametrize(
    ("imports", "torch", "packages", "words"),
    [
        ("torch", "2.2.2", {"numpy": "2.0.0"}, "install 'numpy<2'"),
        ("torch", "2.2.2", {"numpy": "1.26.4"}, None),
        ("torch", "2.3.0a0+vendor", {"numpy": "2.0.0"}, None),
        ("torch", "2.2.2", {"numpy": None}, None),
        ("torchvision", "2.6.0", {"torchvision": "0.20.1"}, "not made for torch 2.6.0"),
        ("torchvision", "2.6.0", {"torchvision": "0.21.0+cu124"}, None),
        ("torch", "2.6.0", {"torchvision": "0.20.1"}, None),
        ("diffusers", "2.6.0", {"diffusers": "0.27.2", "huggingface_hub": "0.30.0"}, "cached_download"),
        ("torch", "2.6.0", {"diffusers": "0.27.2", "huggingface_hub": "0.30.0"}, None),
    ],
)
def test_clashes_that_versions_alone_show(imports, torch, packages, words):
    machine = {"torch": {"version": torch}, "packages": packages}
    expect("python.packages", importing(imports), machine, "warn" if words else "skip", words or "")


@pytest.mark.parametrize(
    ("model", "version", "words"),
    [
        ("Qwen/Qwen3-8B", "4.50.3", "transformers>=4.51"),
        ("Qwen/Qwen3-8B", "4.51.0.dev0", None),
        ("models/Meta-Llama-3.1-8B/", "4.42.4", "transformers>=4.43"),
        ("meta-llama/Meta-Llama-3-8B", "4.42.4", None),
        ("Qwen/Qwen3-8B", None, None),
    ],
)
def test_a_model_that_is_newer_than_transformers(model, version, words):
    machine = {"packages": {"transformers": version}}
    expect(
        "python.packages", foreign(TRAINER | {"model.path": model}), machine, "warn" if words else "skip", words or ""
    )


def jit(deepspeed=None, **fields):
    return {"jit": {"tools": TOOLS} | fields, "packages": {"deepspeed": deepspeed}}


@pytest.mark.parametrize(
    ("job", "machine", "status", "words"),
    [
        (OFFLOAD, jit(nvcc="11.8"), "fail", "CUDA_HOME=/usr/local/cuda-12.8"),
        (OFFLOAD, jit(nvcc="12.1"), "pass", "nvcc 12.1"),
        (OFFLOAD, jit("0.9.5", nvcc="11.8"), "pass", "compilers"),
        (OFFLOAD, jit("0.20.3", tools=TOOLS[1:]), "pass", "compilers"),
        (OFFLOAD, jit(nvcc="11.8", operators=["cpu_adam"]), "skip", "no nvcc suits"),
        (OFFLOAD, jit(nvcc="11.8") | {"env": {"DS_SKIP_CUDA_CHECK": "1"}}, "skip", "no nvcc suits"),
        (OFFLOAD | {"requires.operators": []}, jit(nvcc="11.8"), "skip", "no nvcc suits"),
        (OFFLOAD | {"requires.packages": []}, jit(nvcc="11.8"), "skip", "no nvcc suits"),  # FSDP's offload
        (OFFLOAD, jit(nvcc="12.8", python_headers=False), "fail", "python3.11-dev"),
        (OFFLOAD, jit(nvcc="12.8", locks=[{"path": "/c/cpu_adam/lock", "age_seconds": 9000}]), "fail", "rm /c/"),
        (FUSED, jit(tools=TOOLS[1:]), "fail", "fused_adam needs nvcc"),
        (FUSED, jit(nvcc="12.4") | {"gpus": [cards("RTX 5090", "12.0")]}, "warn", "cannot build for capability 12.0"),
        (FUSED | {"requires.operators": []}, jit("0.16.4", tools=[]), "fail", "importing DeepSpeed needs nvcc"),
        (FUSED | {"requires.operators": []}, jit(tools=[]), "warn", "importing DeepSpeed needs nvcc"),
        (LIGER, jit(tools=[], triton_cache=False), "fail", "needs a C compiler"),
        (LIGER, jit(tools=[], triton_cache=True), "warn", "needs a C compiler"),
        (LIGER, jit(tools=[]) | {"platform": "win32"}, "skip", ""),
        (TRAINER | {"train.compile": True}, jit(python_headers=False), "warn", "Python.h"),
        (TRAINER, jit(tools=[], python_headers=False), "skip", "nothing that needs it"),
    ],
)
def test_toolchains(job, machine, status, words):
    expect("cuda.jit", foreign(job), machine, status, words)


def test_a_job_that_chooses_its_toolkit_is_not_judged_by_a_files():
    chooses = foreign(OFFLOAD, exported={"CUDA_HOME": "/usr/local/cuda-12.8"})
    expect("cuda.jit", chooses, jit(nvcc="11.8"), "skip", "unknown")


def having(name, **fields):
    return {"extensions": [{"name": name, **fields}]}


MOSTLY_PTX = [{"archs": ["sm_80a"], "files": 20}, {"archs": ["sm_75", "compute_75"], "files": 9}]
VLLM = having("vllm", archs=["sm_75", "sm_80a", "compute_75"], ptx_needs="13.2", groups=MOSTLY_PTX)


@pytest.mark.parametrize(
    ("job", "machine", "status", "words"),
    [
        (foreign(FLASH), having("flash_attn_2_cuda", missing_symbols=["_ZN3c10"]), "fail", "FORCE_BUILD"),
        (foreign(FLASH), having("flash_attn", archs=["sm_90"]), "fail", "no code"),
        (foreign(FLASH), V100 | {"extensions": None}, "fail", "does not support the Tesla V100"),
        (foreign(FLASH), V100 | having("flash_attn", version="1.0.9", archs=["sm_70"]), "pass", ""),
        (importing("flash_attn"), V100 | having("flash_attn", archs=["sm_80"]), "warn", "however it is built"),
        (foreign(LIGER), {"gpus": [cards("Tesla P100", "6.0")]}, "fail", "capability 7.0"),
        (foreign(QLORA), having("bitsandbytes", archs=[]), "fail", "without CUDA"),
        (foreign(TRAINER), having("torchao", archs=["sm_90a"], missing_symbols=["_ZN3c10"]), "skip", "optional"),
        (importing("fast"), having("other", archs=["sm_90a", "sm_100f"]), "skip", "optional"),
        ({"requires.extensions": ["fast"]}, having("fast", archs=["sm_90a"]), "fail", "no code"),
        ({"requires.extensions": ["vllm"]}, VLLM, "warn", "driver to 595 or later"),
    ],
)
def test_extensions_that_settings_imply(job, machine, status, words):
    expect("cuda.extensions", job, machine, status, words)


numbers = st.lists(st.integers(0, 3), min_size=1, max_size=5).map(lambda parts: ".".join(map(str, parts)))
clauses = st.builds("{}{}".format, st.sampled_from(["<", "<=", "==", "!=", ">=", ">"]), numbers)


@given(numbers, st.sampled_from(["", "+cu128", "+cpu.abi"]), st.lists(clauses, min_size=1, max_size=3))
def test_versions_compare_as_packaging_compares_them(version, local, wanted):
    specifier = ",".join(wanted)
    assert satisfies(version + local, specifier) == SpecifierSet(specifier).contains(version + local)
