"""Reading and changing running frames, in each Python that is at hand."""

import glob
import os
import subprocess
import sys

import pytest

from preflight.runner.agent.rehearsal import stack

PYENV = os.path.expanduser("~/.pyenv/versions/3.{}.*/bin/python")
PYTHONS = [sys.executable, *(path for minor in range(8, 15) for path in glob.glob(PYENV.format(minor)))]
TRIAL = """
import contextlib, runpy, sys, types
stack = types.SimpleNamespace(**runpy.run_path(sys.argv[1]))
if sys.version_info < (3, 9):
    sys.exit(stack.is_supported())
assert stack.is_supported()

def meddle(outer, inner):
    frame = sys._getframe(1)
    assert stack.loop_iterators(frame) == [outer, inner]
    assert (stack.variables(frame)["plain"], stack.variables(frame)["shared"]) == (1, 2)
    stack.assign(frame, "plain", 10**6)
    stack.assign(frame, "shared", 10**7)
    stack.enumerate_index(inner).value += 5

def loops(shared):
    plain, outer, inner = 1, iter(range(1)), enumerate("ab")
    with contextlib.nullcontext():
        for _ in outer:
            try:
                for index, _ in inner:
                    if not index:
                        [plain, meddle(outer, inner)]
            finally:
                pass
    return plain, (lambda: shared)(), index

assert loops(2) == (10**6, 10**7, 6)
assert [[len(one) for one in stack.lists_being_built(sys._getframe())] for _ in "abc"] == [[0], [1], [2]]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only measure uses it")
@pytest.mark.parametrize("python", PYTHONS, ids=lambda path: path.split(os.sep)[-3])
def test_variables_and_loop_iterators_are_found_and_changed(python):
    done = subprocess.run([python, "-c", TRIAL, stack.__file__], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
