"""Builds the C libraries that `preflight measure` preloads. Everything else is in pyproject.toml.

Each `preflight/**/NAME/native/` folder becomes `NAME/libNAME.so`. The libraries do not link to Python, so one wheel
serves every Python version. They are optional: without a compiler the rest of the package still installs. A release
sets PREFLIGHT_REQUIRE_LIBRARIES, so that a library that does not compile fails the build.
"""

import os
import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# A preloaded library stands in for any other of the same soname.
SONAMES = {"virtual_gpu": "libcuda.so.1"}

# Its signal handler must be ready, with every symbol bound, before another library's constructor opens a file.
LINK_OPTIONS = {"sandbox": ["-Wl,-z,initfirst,-z,now"]}


def library(native: Path) -> Extension:
    """Describe the library that is built from this folder."""
    package = native.parent
    soname = SONAMES.get(package.name, f"lib{package.name}.so")
    return Extension(
        ".".join([*package.parts, f"lib{package.name}"]),
        sources=sorted(path.as_posix() for path in native.glob("*.c")),
        depends=sorted(path.as_posix() for path in native.iterdir() if path.is_file()),
        extra_compile_args=["-O2", "-g0", "-Wall", "-Wextra", "-pthread"],
        extra_link_args=["-pthread", f"-Wl,-soname,{soname}", *LINK_OPTIONS.get(package.name, [])],
        libraries=["dl"],
        optional=not os.environ.get("PREFLIGHT_REQUIRE_LIBRARIES"),
    )


class BuildLibraries(build_ext):
    """Builds plain shared libraries in place of extension modules."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"

    def build_extension(self, ext: Extension) -> None:
        """Add the source that the folder's `generate.py` writes, if it has one."""
        generator = Path(ext.sources[0]).with_name("generate.py")
        listed = ext.sources
        if generator.exists():
            generated = Path(self.build_temp, f"{ext.name}.c")
            generated.parent.mkdir(parents=True, exist_ok=True)
            generated.write_text(runpy.run_path(str(generator))["source"]())
            ext.sources = [*listed, str(generated)]
            ext.include_dirs = [str(generator.parent)]
        try:
            super().build_extension(ext)
        finally:
            ext.sources = listed


class WheelForAnyPython(bdist_wheel):
    """Tags the wheel with its platform alone."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def libraries() -> list[Extension]:
    """Return every library of the package. Preloading needs Linux."""
    if sys.platform != "linux":
        return []
    folders = {source.parent for source in Path("preflight").glob("**/native/*.c")}
    return [library(folder) for folder in sorted(folders)]


setup(ext_modules=libraries(), cmdclass={"build_ext": BuildLibraries, "bdist_wheel": WheelForAnyPython})
