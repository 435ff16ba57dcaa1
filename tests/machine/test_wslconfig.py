import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.machine.wslconfig import parse_wslconfig
from preflight.records.units import GiB

EIGHT = [
    "[wsl2]\nmemory=8GB",
    "\ufeff[WSL2] # mine\r\n\t Memory = 8G  # half\r\n",
    '[wsl2]\nmemory="8192MB"\n',
    "[wsl2]\nmemory=8\\\nGB\n",
    "[wsl2]\rmemory=8GB\rswap=0\r",
    "[wsl2]\nswap=0\n[experimental]\nsparseVhd=true\n[wsl2]\nmemory=8589934592\n",
]
DROPPED = [
    *(f"memory={size}" for size in ("8gb", "8Gb", "8 GB", "1.5GB", "8GiB", "50%", "", "'8GB'", "<8GB>", "8GB ; x")),
    *('memory="8GB', "memory: 8GB", "memory=8\\GB", "memroy=8GB", "; memory=8GB", "[experimental]\nmemory=8GB"),
]


@pytest.mark.parametrize("text", EIGHT)
def test_what_wsl_reads(text):
    config = parse_wslconfig(text)
    assert (config.memory, config.dropped) == (8 * GiB, ())


@pytest.mark.parametrize("lines", DROPPED)
def test_a_bad_line_alone_is_dropped(lines):
    config = parse_wslconfig(f"[wsl2]\n{lines}\n[wsl2]\nprocessors=0x10\n")
    assert (config.memory, config.processors) == (None, 16)
    assert [(line.number, line.text) for line in config.dropped] == [(2 + lines.count("\n"), lines.split("\n")[-1])]


@pytest.mark.parametrize("header", ["", "[ wsl2 ]", "[wsl2] ; mine", "[wsl]", "wsl2"])
def test_a_setting_needs_its_section(header):
    assert parse_wslconfig(f"{header}\nmemory=8GB\n").memory is None


def test_the_first_wins_even_if_it_is_invalid():
    assert parse_wslconfig("[wsl2]\nmemory=8GB\nmemory=16GB").memory == 8 * GiB
    assert parse_wslconfig("[wsl2]\nmemory=8gb\nmemory=16GB").memory is None


@pytest.mark.parametrize("filler", ["\\\n", "x\n", "#\n", '"', "9", "[a]\r"])
def test_a_huge_file_ends(filler):
    assert parse_wslconfig("[wsl2]\nswap=0\nmemory=" + filler * 50_000).swap == 0


PIECES = ["[wsl2]", "[wsl", "]", "memory", "swap", "processors", "8GB", "0x", "٣", "\0", "\x1a", *'=-+01 \t\r\n#;"\\']


@given(st.lists(st.sampled_from(PIECES)).map("".join) | st.text())
def test_no_text_breaks_it_or_undoes_an_earlier_line(text):
    config = parse_wslconfig("[wsl2]\nmemory=8GB\n" + text)
    assert config.memory == 8 * GiB
    assert all(3 <= line.number <= 3 + text.count("\n") for line in config.dropped)
