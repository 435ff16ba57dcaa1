"""The ELF and fatbin readers, held against pyelftools and cuobjdump."""

import re
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.machine.software.elf import Unreadable, gnu_hash, open_elf
from preflight.machine.software.fatbin import cuda_for_ptx, read_fatbins
from tests.stubs.binaries import calling, shared_library, tool

DEFINED = [f"function{number}" for number in range(200)]
SOURCE = calling("needed") + "".join(f"void {name}(void) {{}}" for name in DEFINED)
SOURCE += "__attribute__((weak)) void optional(void); void use(void) { optional(); }"


@pytest.fixture(scope="module")
def library(kernels, tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "ops.so"
    return shared_library(path, SOURCE, kernels.turing, kernels.ampere, kernels.special, "-lm", "-s")


def by_cuobjdump(path):
    in_wheel = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/cuobjdump")
    program = next(in_wheel, None) or tool("cuobjdump")
    dump = subprocess.run([program, path], capture_output=True, text=True, check=True).stdout
    images = re.findall(r"Fatbin (elf|ptx) code:\n=+\narch = sm_(\w+)", dump)
    return sorted(f"{'sm' if kind == 'elf' else 'compute'}_{arch}" for kind, arch in images)


def fatbins_of(path):
    with open_elf(str(path)) as elf:
        return read_fatbins(elf)


def test_each_source_file_has_its_own_targets(library):
    expected = [{"sm_75", "compute_75"}, {"sm_86"}, {"sm_90a", "sm_100f"}]
    assert [fatbin.archs for fatbin in fatbins_of(library)] == expected


def test_the_same_targets_as_cuobjdump(library):
    assert sorted(arch for fatbin in fatbins_of(library) for arch in fatbin.archs) == by_cuobjdump(library)


def test_relocatable_code(kernels, tmp_path):
    assert [one.archs for one in fatbins_of(shared_library(tmp_path / "a.so", "", kernels.relocatable))] == [{"sm_80"}]


def test_ptx_names_the_toolkit_that_wrote_it(library):
    printed = subprocess.run([tool("nvcc"), "--version"], capture_output=True, text=True).stdout
    toolkit = re.search(r"release (\d+\.\d+)", printed)[1]
    assert cuda_for_ptx(fatbins_of(library)[0].ptx_isa) == {"12.6": "12.5"}.get(toolkit, toolkit)
    assert [cuda_for_ptx(isa) for isa in ((7, 8), (8, 5), (8, 7))] == ["11.8", "12.5", "12.8"]


def test_the_same_symbols_and_libraries_as_pyelftools(library):
    elffile = pytest.importorskip("elftools.elf.elffile")
    with library.open("rb") as file, open_elf(str(library)) as elf:
        oracle = elffile.ELFFile(file)
        symbols = [one for one in oracle.get_section_by_name(".dynsym").iter_symbols() if one.name]
        undefined = [one for one in symbols if one["st_shndx"] == "SHN_UNDEF"]
        strong = [one.name.encode() for one in undefined if one["st_info"]["bind"] != "STB_WEAK"]
        assert elf.undefined_symbols() == strong
        assert list(elf.dynamic().needed) == [
            tag.needed for tag in oracle.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
        ]
        for one in symbols:
            assert elf.exports(one.name.encode(), gnu_hash(one.name.encode())) == (one not in undefined)


@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_exports_with_either_hash_table(tmp_path, style):
    with open_elf(str(shared_library(tmp_path / "a.so", SOURCE, f"-Wl,--hash-style={style}"))) as elf:
        names = [name.encode() for name in (*DEFINED, "needed", "absent")]
        assert [name.decode() for name in names if elf.exports(name, gnu_hash(name))] == DEFINED


def read_everything(path):
    with suppress(Unreadable), open_elf(str(path)) as elf:
        for read in (
            elf.dynamic,
            elf.needed_versions,
            elf.undefined_symbols,
            lambda: elf.exports(b"use", gnu_hash(b"use")),
        ):
            with suppress(Unreadable):
                read()
        return read_fatbins(elf)
    return []


@settings(max_examples=300)
@given(data=st.data())
def test_a_damaged_library_is_read_or_refused(library, tmp_path_factory, data):
    content = bytearray(library.read_bytes())
    with open_elf(str(library)) as elf:
        tables = [elf.sections[name].offset for name in (".nv_fatbin", ".gnu.hash", ".dynamic", ".dynsym")]
    places = st.builds(int.__add__, st.sampled_from([0, *tables]), st.integers(0, 96))
    places |= st.integers(len(content) - 2048, len(content) - 1)  # the section table
    noise = st.sampled_from([b"\0" * 8, b"\xff" * 8, b"\xff\x7f"]) | st.binary(min_size=1, max_size=4)
    for at, junk in data.draw(st.lists(st.tuples(places, noise), max_size=6)):
        content[at : at + len(junk)] = junk
    damaged = tmp_path_factory.getbasetemp() / "damaged.so"
    damaged.write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    for fatbin in read_everything(damaged):
        assert all(re.fullmatch(r"(sm|compute)_\d{2,3}[af]?", arch) for arch in fatbin.archs)


def test_an_unknown_kind_of_fatbin_is_refused(library, tmp_path):
    with open_elf(str(library)) as elf:
        start = elf.sections[".nv_fatbin"].offset
    with open(shutil.copy(library, tmp_path), "r+b") as file:
        file.seek(start + 4)
        file.write(b"\x02")
    with pytest.raises(Unreadable):
        fatbins_of(file.name)
