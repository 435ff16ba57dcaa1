"""The C library against NVIDIA's headers and torch's imports."""

import importlib.metadata
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from preflight.runner import virtual_gpu
from tests.runner.virtual_gpu.harness import cuda_torch

NATIVE = Path(virtual_gpu.LIBRARY).with_name("native")

# NVIDIA's compiler brings this header. Without it, the others need only these to be defined.
HOST_DEFINES = "".join(f"#define {name}\n" for name in ("__device_builtin__", "__host__", "__device__", "CUDARTAPI"))
HOST_DEFINES += "#define __align__(n) __attribute__((aligned(n)))\n#define __builtin_align__(n) __align__(n)\n"

LAYOUTS = """
#include <driver_types.h>
#include "layouts.h"
#define SAME(theirs, ours, field) \\
    _Static_assert(offsetof(struct theirs, field) == offsetof(struct ours, field), #field);
#define AT(field, offset) _Static_assert(offsetof(struct cudaDeviceProp, field) == (offset), #field);
#define CHECK(field, type, in_12, in_13, attribute) AT(field, MAJOR == 13 ? in_13 : in_12) \\
    _Static_assert(sizeof(((struct cudaDeviceProp *)0)->field) == sizeof(type), #field);
PROPERTIES(CHECK)
AT(name, 0) AT(uuid, PROPERTIES_UUID_OFFSET) AT(totalGlobalMem, PROPERTIES_MEMORY_OFFSET)
_Static_assert(sizeof(struct cudaDeviceProp) == (MAJOR == 13 ? PROPERTIES_BYTES_13 : PROPERTIES_BYTES_12), "size");
_Static_assert(sizeof(struct cudaPointerAttributes) >= sizeof(struct pointer_attributes), "size");
SAME(cudaPointerAttributes, pointer_attributes, device)
SAME(cudaPointerAttributes, pointer_attributes, devicePointer)
SAME(cudaPointerAttributes, pointer_attributes, hostPointer)
SAME(cudaFuncAttributes, function_attributes, maxThreadsPerBlock)
SAME(cudaFuncAttributes, function_attributes, ptxVersion)
SAME(cudaFuncAttributes, function_attributes, binaryVersion)
SAME(cudaFuncAttributes, function_attributes, maxDynamicSharedSizeBytes)
"""

# The real library answers these without a GPU, or they belong to a feature that nothing here reaches.
LEFT_TO_NVIDIA = r"cupti.*|cuFile.*|cusparseLt.*|.*(GetErrorString|GetVersion|GetCudartVersion|GetProperty)"

pytestmark = pytest.mark.skipif(not shutil.which("cc") or not shutil.which("nm"), reason="needs a C toolchain")


def files_of(distribution, pattern):
    try:
        files = importlib.metadata.files(distribution)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"{distribution} is not installed")
    return [Path(file.locate()) for file in files if file.match(pattern)]


def symbols(path, option):
    listing = subprocess.run(["nm", "-D", option, path], capture_output=True, text=True, check=True).stdout
    return set(re.findall(r" ((?:__cuda|cu)\w+)", listing))


def check_layouts(distribution, major, folder):
    (folder / "crt").mkdir()
    (folder / "crt" / "host_defines.h").write_text(HOST_DEFINES)
    headers = files_of(distribution, "include/driver_types.h")[0].parent
    command = ["cc", "-fsyntax-only", "-xc", "-", f"-DMAJOR={major}", f"-I{folder}", f"-I{headers}", f"-I{NATIVE}"]
    done = subprocess.run(command, input=LAYOUTS, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_layouts_are_those_of_cuda_12(tmp_path):
    check_layouts("nvidia-cuda-runtime-cu12", 12, tmp_path)


@cuda_torch
def test_the_layouts_are_those_of_cuda_13(tmp_path):
    check_layouts("nvidia-cuda-runtime", 13, tmp_path)


@cuda_torch
def test_each_stub_writes_where_nvidias_headers_have_an_output_of_its_type():
    packages = ("cuda-runtime", "cublas", "cudnn-cu13", "cufft", "cusolver", "cusparse")
    text = "".join(path.read_text("latin-1") for one in packages for path in files_of(f"nvidia-{one}", "include/*.h"))
    text = re.sub(r"/\*.*?\*/|//[^\n]*|__dv\([^()]*\)", "", text, flags=re.DOTALL)
    declared = dict(re.findall(r"\b(cu\w+)\s*\(([^;(){}]*\*[^;(){}]*)\)\s*;", text))
    stubs = [stub for stub in runpy.run_path(NATIVE / "generate.py")["stubs"]() if stub.name in declared]
    outputs = [(stub, declared[stub.name].split(",")[at - 1]) for stub in stubs for at in stub.outputs]
    assert len(outputs) > 100
    for stub, argument in outputs:
        assert "*" in argument and "const" not in argument, stub
        assert ("size_t" in argument) == stub.answer.startswith("size_t"), stub


@cuda_torch
def test_every_call_that_torch_links_to_is_taken_over():
    imported = set().union(*(symbols(path, "--undefined-only") for path in files_of("torch", "torch/lib/*.so")))
    assert len(imported) > 500
    missing = imported - symbols(virtual_gpu.LIBRARY, "--defined-only")
    assert {name for name in missing if not re.fullmatch(LEFT_TO_NVIDIA, name)} == set()
