from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.fleet.hostlist import compress, expand


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("gpu[01-03,07],login1", ["gpu01", "gpu02", "gpu03", "gpu07", "login1"]),
        ("n[9-10]", ["n9", "n10"]),
        ("n[099-100]", ["n099", "n100"]),
        ("head", ["head"]),
    ],
)
def test_lists_go_both_ways(text, hosts):
    assert expand(text) == hosts
    assert compress(reversed(hosts)) == text


def test_several_ranges_in_one_name():
    assert expand("r[1-2]n[1,3]") == ["r1n1", "r1n3", "r2n1", "r2n3"]


@pytest.mark.parametrize("text", ["gpu[1-", "gpu[3-1]", "gpu[a]", "n[0-999999999]", "[0-999][0-999][0-999]"])
def test_nonsense_and_bombs_are_refused(text):
    with pytest.raises(ValueError):
        expand(text)


@given(st.sets(st.from_regex(r"[ab]-?[019]{0,3}[ab]?[019]{0,3}", fullmatch=True), max_size=30))
def test_a_compressed_list_names_the_same_hosts(hosts):
    assert sorted(expand(compress(hosts))) == sorted(hosts)


@given(st.text("ab019[],- \n٣", max_size=20))
def test_any_text_is_read_or_refused(text):
    with suppress(ValueError):
        assert all(host and "[" not in host for host in expand(text))
