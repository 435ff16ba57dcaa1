import io

from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from preflight.render.page import Page


def drawn(rows, **options):
    stream = io.StringIO()
    with Page(stream) as page:
        page.grid(rows, **options)
    return stream.getvalue().split("\n")[:-1]


def test_columns_align_and_the_last_one_wraps_under_itself():
    lines = drawn([["a", "1 GiB", "word " * 20], ["long", "100 GiB", "x"]], indent=2, right=(1,))
    assert lines == ["  a       1 GiB  " + "word " * 11 + "word", " " * 17 + "word " * 7 + "word", "  long  100 GiB  x"]


def test_a_size_stays_on_one_line():
    assert drawn([["x" * 73 + " (90.9 GiB)"]]) == ["x" * 73, "(90.9 GiB)"]


def test_a_number_stays_with_what_it_counts():
    assert drawn([["x" * 75 + " GPU 0"]]) == ["x" * 75, "GPU 0"]
    assert drawn([["x" * 75 + " 120 s"]]) == ["x" * 75, "120 s"]


def test_colour_is_added_around_the_text_only(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert drawn([[("FAIL", "bold red"), "[red]text[/]"]]) == ["\x1b[1;31mFAIL\x1b[0m  [red]text[/]"]


CELLS = st.lists(st.sampled_from(["a", "word", " ", "\n", "\t", "模型", "1 GiB", "x" * 90]), max_size=30).map("".join)


@given(st.integers(1, 4).flatmap(lambda columns: st.lists(st.tuples(*[CELLS] * columns), max_size=3)))
def test_no_line_is_too_wide_and_no_text_is_lost(rows):
    lines = drawn(rows, indent=2)
    assert all(cell_len(line) <= 80 for line in lines)
    assert sorted("".join("".join(lines).split())) == sorted("".join("".join(map("".join, rows)).split()))


def test_a_long_key_is_folded_between_its_words():
    lines = drawn([["x" * 60, "architecture.gradient_checkpointing_policy"]])
    assert [line.split()[-1] for line in lines[:2]] == ["architecture.gradient_", "checkpointing_policy"]


def test_a_product_stays_on_one_line():
    assert drawn([["x" * 74 + " 8 × 2048"]]) == ["x" * 74, "8 × 2048"]


def test_a_long_path_in_the_last_column_stays_within_the_page():
    lines = drawn([["k" * 20, "v" * 20, "a/" * 25 + "train.yaml: key"]])
    assert max(map(len, lines)) <= 80
