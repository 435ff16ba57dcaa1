"""Real shared libraries, and Python environments made of them. Each skips the test when its compiler is missing."""

import shutil
import subprocess
from pathlib import Path

import pytest

TORCH_SYMBOLS = {"libc10.so": "_ZN3c105errorEv", "libtorch_cpu.so": "_ZN2at5emptyEv"}
REMOVED_SYMBOL = "_ZN3c107removedEv"
VERSION_PY = "from typing import Optional\n__version__ = '2.8.0+cu128'\ncuda: Optional[str] = '12.8'\nhip = None\n"


def tool(name):
    return shutil.which(name) or pytest.skip(f"no {name}")


def write(path, text=""):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def shared_library(path, source="", *inputs):
    """From C source, and any objects or flags."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    command = [tool("gcc"), "-shared", "-fPIC", "-o", path, "-Wl,--no-as-needed", *inputs, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return Path(path)


def kernel_object(folder, name, *archs, flags=()):
    """One source file that nvcc has compiled for targets such as `sm_80` and `compute_80`."""
    source = write(folder / f"{name}.cu", f"__global__ void {name}(float *x) {{ x[0] = 1; }}")
    codes = [f"-gencode=arch=compute_{arch.partition('_')[2]},code={arch}" for arch in archs]
    command = [tool("nvcc"), "-c", "-Xcompiler", "-fPIC", *codes, *flags, "-o", source.with_suffix(".o"), source]
    done = subprocess.run(command, capture_output=True, text=True)
    if "Unsupported gpu architecture" in done.stderr:
        pytest.skip(f"this nvcc cannot build for {archs}")
    assert done.returncode == 0, done.stderr
    return source.with_suffix(".o")


def calling(*symbols):
    return "".join(f"void {symbol}(void); void use{symbol}(void) {{ {symbol}(); }}" for symbol in symbols)


def torch_package(folder):
    """A CUDA build of torch as the probe sees one. Importing it raises."""
    write(folder / "__init__.py", "raise SystemExit('torch was imported')")
    write(folder / "version.py", VERSION_PY)
    for name, symbol in TORCH_SYMBOLS.items():
        shared_library(folder / "lib" / name, f"void {symbol}(void) {{}}", f"-Wl,-soname,{name}")
    strings = 'const char *one = "sm_90", *flags = "joined to sm_75 sm_80 sm_90a compute_90";'
    shared_library(folder / "lib/libtorch_python.so", strings)
    return folder


def virtual_environment(prefix, version="3.8"):
    """Its interpreter, which is no program, and its site-packages."""
    write(prefix / "pyvenv.cfg", f"include-system-site-packages = false\nversion = {version}.1\n")
    write(prefix / "bin/python").chmod(0o755)
    site = prefix / f"lib/python{version}/site-packages"
    site.mkdir(parents=True)
    return prefix / "bin/python", site
