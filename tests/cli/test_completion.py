import pytest

from tests.support import run_preflight


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("preflight mea", ["measure"]),
        ("preflight measure --cy", ["--cycle"]),
        ("preflight --gpu H2", ["H20", "H200"]),
        ("preflight plan --set train.seq_", ["train.seq_len="]),
    ],
)
def test_a_shell_gets_its_completions(tmp_path, line, words):
    answer = tmp_path / "answer"
    asking = {"_ARGCOMPLETE": "1", "COMP_LINE": line, "COMP_POINT": str(len(line))}
    run_preflight(env=asking | {"_ARGCOMPLETE_STDOUT_FILENAME": str(answer)}, cwd=tmp_path)
    assert answer.read_text().split() == words
