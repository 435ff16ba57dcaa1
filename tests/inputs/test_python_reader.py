import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.inputs.documents import parse_document
from preflight.inputs.python_reader import calculate, read_python
from preflight.records.errors import InputError


@pytest.mark.parametrize(
    "text",
    [
        "a = 5 * 8 - 2 ** 3 // 3; b = -a / 4; a += 1",
        "a = dict(b=1); c = a; d = {**a, 'e': [a['b'], None, True]}",
        "a, b = 1, 'x'; c = f'{b}-{a}' + '!'",
        "a: int = int(2.5 * 2); on = False; b = 1 if on else 2",
        "a = dict(b=dict(c=1)); a['b']['d'] = 2; a.update(e=3)",
    ],
)
def test_values_are_those_that_python_gives(text):
    names = {}
    exec(text, {}, names)
    names.pop("__annotations__", None)
    assert read_python(text) == names


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("def get_config():\n c = ConfigDict()\n c.train = CN()\n c.train.n = 4\n return c", {"train": {"n": 4}}),
        ("_C = CN()\n_C.DATA = CN()\n_C.DATA.SIZE = 4", {"DATA": {"SIZE": 4}}),
        ("class Config:\n n = 4", {"Config": {"n": 4}}),
        ("from torch.optim import AdamW\nimport torch\na = AdamW\nb = torch.half", {"a": "AdamW", "b": "torch.half"}),
        ("a = L(torch.optim.SGD)(lr=1)", {"a": {"type": "SGD", "lr": 1}}),
    ],
)
def test_the_usual_ways_to_hold_a_config(text, expected):
    assert read_python(text) == expected


@pytest.mark.parametrize(
    "text",
    ["a = count()", "a = 1\nif big:\n a = 2", "a = 1 / 0", "a = 9 ** 9 ** 9", "a = 'x' * 10**12", "a = [x for x in y]"],
)
def test_what_only_the_run_knows_is_unknown(text):
    assert read_python(text)["a"] == "???"


def test_nothing_is_run(tmp_path):
    read_python(f"a = open({str(tmp_path / 'made')!r}, 'w')")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "text",
    [
        "a = [1]\n" + "a = [a, a]\n" * 40,
        "a = 1\n" + "a = [a]\n" * 3000,
        "a = " + "-" * 100_000 + "1",
        "a = (",
        "a = '\0'",
    ],
    ids=["doubling", "deep", "long", "unfinished", "nul"],
)
def test_a_file_beyond_the_limits_is_refused(text):
    with pytest.raises(InputError, match=r"big\.py: not valid"):
        parse_document(text, "big.py")


@pytest.mark.parametrize(("text", "value"), [("(3 + 1) * 8", 32), ("data/4", None), ("1; 2", None), ("", None)])
def test_arithmetic(text, value):
    assert calculate(text) == value


ATOMS = st.sampled_from(["a", "b", "_base_", "torch", "0", "-1.5", "1e999", "2j", "'x'", "b''", "None", "...", "True"])
FORMS = [
    "{}+{}",
    "{}**{}",
    "{}%{}",
    "({}).c[{}]",
    "dict({},c={})",
    "[{},*{}]",
    "{{{}:{}}}",
    "int({},{})",
    "int({})({})",
    "Net(c={},**{})",
    "({},{})",
]
EXPRESSIONS = st.recursive(ATOMS, lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner))
LINES = ["a = {}", "b = {}", "a.c = {}", "a, b = {}", "b += {}", "a.update({})", "_base_.c = {}", "if a: b['c'] = {}"]


@settings(max_examples=200)
@given(st.lists(st.builds(str.format, st.sampled_from(LINES), EXPRESSIONS), max_size=6))
def test_any_file_gives_plain_values(lines):
    def is_plain(value):
        if isinstance(value, dict):
            return all(isinstance(key, str) and is_plain(inner) for key, inner in value.items())
        return all(map(is_plain, value)) if isinstance(value, list) else isinstance(value, str | int | float | None)

    assert is_plain(parse_document("\n".join(lines), "any.py").data)
