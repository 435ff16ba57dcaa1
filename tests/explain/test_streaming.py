"""The same crash, however the log was written, copied or damaged."""

import gzip
import io
import json
import random
import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.explain import explain_log
from preflight.explain.blocks import BLOCK_BYTES
from preflight.explain.patterns import PATTERNS
from preflight.render.explanation import print_explanation
from tests.explain.logs import GPU_FULL, PEER_GONE, died, explained, failed, first, ids, raised, steps

CRASH = "\n".join(["Loading weights", raised("KeyError: 'é'", 1), raised(PEER_GONE, 0), died(1, 1, closed=[0])]) + "\n"


def each_line(prefix):
    return lambda log: "".join(prefix + line for line in log.splitlines(True)).encode()


FORMS = {
    "crlf": lambda log: log.replace("\n", "\r\n").encode(),
    "cr cr lf": lambda log: log.replace("\n", "\r\r\n").encode(),
    "bom": lambda log: log.encode("utf-8-sig"),
    "utf-16": lambda log: log.encode("utf-16"),
    "utf-16 without a mark": lambda log: log.encode("utf-16-le"),
    "utf-16 big-endian": lambda log: log.encode("utf-16-be"),
    "gzip": lambda log: gzip.compress(log.encode()),
    "joined gzip": lambda log: gzip.compress(log[:300].encode()) + gzip.compress(log[300:].encode()),
    "colour": lambda log: re.sub(r"(\w+Error|line \d+)", "\x1b[1;35m\\1\x1b[0m", log).encode(),
    "no indentation": lambda log: re.sub(r"(?m)^ +|(?<=\]: ) +", "", log).encode(),
    "one line": lambda log: " ".join(log.split()).encode(),
    "srun --label": each_line(" 3: "),
    "kubectl --timestamps": each_line("2025-01-02T03:04:05.678901234Z "),
    "compose": each_line("trainer-1  | "),
    "supervisor": each_line("[2025-01-02, 03:04:05] {pod_manager.py:418} INFO - [base] "),
    "docker json": lambda log: "".join(
        json.dumps({"log": line}, ensure_ascii=False) + "\n" for line in log.splitlines(True)
    ).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike(form):
    (cause,) = explained(FORMS[form](CRASH)).causes
    assert (cause.id, cause.summary, cause.rank, cause.doing) == ("python-error", "KeyError: 'é'", 1, "loading weights")


def test_a_bar_does_not_hide_what_follows_it_or_count_as_lines():
    bar = "".join(f"\rEpoch 0: {n}%|█| {n}/99 [00:01<00:09]" for n in range(50))
    cause = first("start", bar + raised(GPU_FULL))
    assert (cause.id, cause.doing, cause.quotes[-1].number) == ("gpu-oom", "training", 8)
    assert "49/99" in cause.last_output.text


def test_interleaved_tracebacks_without_ranks():
    ours, theirs = raised("KeyError: 1").split("\n"), raised(PEER_GONE).split("\n")
    assert first(*(line for pair in zip(ours, theirs, strict=True) for line in pair)).summary == "KeyError: 1"


def test_a_traceback_drawn_by_rich():
    box = "╭── Traceback (most recent call last) ──╮", '│ ❱ 7 │ raise Bad("CUDA out of memory") │', "╰──╯"
    assert first(*box, "KeyError: 1").summary == "KeyError: 1"


@pytest.mark.parametrize("short", [0, 1, 30, 200, 500])
@pytest.mark.parametrize("filler", [b"x", b"xyz\n"])
def test_a_crash_across_two_blocks(filler, short):
    before = (filler * 2 * BLOCK_BYTES)[: 2 * BLOCK_BYTES - short]
    cause = first(before, b" ", raised(GPU_FULL))
    assert (cause.id, cause.quotes[-1].number) == ("gpu-oom", before.count(b"\n") + 7)


def test_binary_junk_is_passed_over():
    junk = random.Random(0).randbytes(600_000)
    assert ids(b"start\n", junk) == []
    assert ids(b"\0", junk, b"\0" * 5000, b"\n", died(-11), junk) == ["segfault"]


def test_the_last_of_many_like_errors_is_the_fatal_one():
    assert ids(*(part for n in range(300) for part in (GPU_FULL, steps(3, 3 * n))), GPU_FULL) == ["gpu-oom"]


def test_one_killed_node_among_hundreds():
    assert ids(*[failed(-6)] * 200, failed(-9), *[failed(-6)] * 200) == ["host-oom"]


@pytest.mark.parametrize("run", ["1", "1:", "a.", " ", "[", "A", "\x1b[", 'File "', "/dev/shm", "Killed", "host "])
def test_a_long_run_before_an_error_does_not_stall_a_pattern(run):
    assert "gpu-oom" in ids(run * 200 + "? KeyError: x", run * 50_000 + "? KeyError: x", raised(GPU_FULL))


class Repeated:
    def __init__(self, data, size):
        self.data, self.left = data * (BLOCK_BYTES // len(data) + 1), size

    def read(self, size):
        self.left -= size
        return self.data[:size] if self.left >= 0 else b""


@pytest.mark.parametrize(
    "data", [b"x", b"\rstep 1", (steps(2000) + "\n" + CRASH).encode()], ids=["line", "bar", "crashes"]
)
def test_memory_does_not_grow_with_the_log(data):
    def peak(size):
        tracemalloc.start()
        try:
            explain_log(Repeated(data, size))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10 * BLOCK_BYTES) < peak(4 * BLOCK_BYTES) + 2 * BLOCK_BYTES


FRAGMENTS = st.one_of(
    st.sampled_from([*CRASH.splitlines(True), "\n", "\r", "\r\n", " ", "\x1b[", "9" * 5000, "Killed", '{"log":"']),
    st.sampled_from(PATTERNS).flatmap(lambda pattern: st.from_regex(re.compile(pattern.split("(?<")[0]))),
    st.text(max_size=20),
)


@given(st.lists(FRAGMENTS, max_size=12), st.sampled_from(["table", "json", "markdown"]))
def test_no_text_breaks_it(fragments, format):
    result, shown = explained(b"log\n", "".join(fragments).encode(errors="replace")), io.StringIO()
    print_explanation(result, shown, format)
    assert "\x1b" not in shown.getvalue()
    assert all(cause.quotes and cause.fixes for cause in result.causes)
