"""The shell reader, against bash itself."""

import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.job.commands.shell.state import Pass, State
from preflight.job.commands.shell.tokens import ShellError
from preflight.job.commands.shell.walk import Walk
from preflight.job.scope import Scope
from tests.job.support import write

ARGUMENTS = ["--gpus", "4", "two words"]
needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")

SCRIPTS = [
    r"""show a\ b "c  d" 'e $f' "" $'g\th' i#j "k\"l\m" # comment""",
    "show a \\\n  b\\\nc \\\n  --d=1",
    'A="x  y"; B=$A; show $A "$A" ${A}z "${B}"z pre$A',
    "A=1; A+=2; E=; show $A ${U:-d e} \"${U:-'d' e}\" ${E-no} ${E:-yes} ${A:+set} ${U:+no} ${V:=v} $V ${A:?}",
    'A=(one "t w o"\n # comment\n three); A+=(four); show "${A[@]}" ${A[1]} "${A[*]}" ${#A[@]} $A "${A[@]:2}"',
    'declare -a A=(--x=1 \\\n --y 2); E=(); show "${E[@]}" "${A[@]}"',
    "N=4; M=$((N * 2 + $N / 3)); show $M $(( (M - 20) / 4 )) $((M % 4)) $(expr $N \\* 3) `echo hi`",
    "F=a/b/c.tar.gz; show ${F##*/} ${F#*/} ${F%.*} ${F%%.*} ${F/b/x} ${F//a/} ${#F} ${F:2:3}",
    'show "$@" $# $1 "${3}" ${4:-none} "${@:2}" "$*"; shift 2; show $@; set -- a b; show $2',
    'G=8; while [[ $# -gt 0 ]]; do case $1 in -g|--gpus) G=$2; shift 2;; *) R="$1"; shift;; esac; done; show $G "$R"',
    "for a in x --n=3 y; do case $a in (--n=*) N=${a#*=};; esac; done; show $N; for a; do show $a; done",
    'if [ -z "$U" ]; then A=1; else A=2; fi; if [ $A -gt 1 ]; then B=1; elif [[ $A == 1* ]]; then B=2; fi; show $A $B',
    '[ -n "$U" ] && A=1 || A=2; [[ -z $U && ! $A = 3 ]] && B=4; (( A > 1 )) && C=5; test a != a || show $A $B $C',
    "f() { local A=in; B=$1; show $A $2; }; A=out; f p q; show $A $B; function g { show g; return; show no; }; g",
    "A=1; (A=2; show $A); { A=3; }; echo | A=4; show $A",
    'C="show \'a b\' \\$X"; X=late; eval $C; eval "$C" more',
    "cat > /dev/null <<EOF\nshow hidden's\nEOF\nshow after 2>&1 </dev/null; : <<-'X'\n\tshow no\n\tX\nshow last",
    'show "$(dirname a/b/c.sh)" $(basename "a/b c") "$(cd "$(dirname ./x)" && pwd)"',
    'source ./settings.sh; show $FROM_FILE "$HERE"',
    'unset A; A=1; unset A; show ${A:-gone}; export B="x y" C=$1; show "$B" $C; exit; show never',
]


def walk(text, is_strict=False, arguments=ARGUMENTS, **environment):
    walker = Walk(State(Pass(is_strict), Scope(environment), "job.sh", arguments))
    walker.script(text)
    return walker.calls


def shown(text, **options):
    return [list(call.words[1:]) for call in walk(text, **options) if call.words[0] == "show"]


def shown_by_bash(text):
    script = "show() { for word; do printf '%s\\1' \"$word\"; done; printf '\\2'; }\n" + text
    done = subprocess.run(["bash", "-c", script, "job.sh", *ARGUMENTS], capture_output=True, text=True, env={})
    assert not done.stderr
    return [call.split("\1")[:-1] for call in done.stdout.split("\2")[:-1]]


@needs_bash
@pytest.mark.parametrize("text", SCRIPTS)
def test_gives_the_words_that_bash_gives(text):
    write("settings.sh", 'FROM_FILE=7\nHERE=$(basename "${BASH_SOURCE[0]}")')
    assert shown(text) == shown(text, is_strict=True) == shown_by_bash(text) != []


PIECES = st.sampled_from(
    [*"ab ,=", "\\ ", "\\\n", "''", "'x y'", "${A}", "${E}", "${L[@]}", "${U:-u v}", "${A:+p q}", "$((1+2))", "${1}"]
)
WORDS = st.lists(PIECES | st.lists(PIECES, max_size=3).map(lambda parts: f'"{"".join(parts)}"'), max_size=6)


@needs_bash
@settings(max_examples=25)
@given(st.lists(WORDS, min_size=8, max_size=8))
def test_quotes_and_splits_as_bash_does(lines):
    text = "A=' 1  2 '; E=; L=(i 'j k')\n" + "".join(f"show {''.join(words)} end\n" for words in lines)
    assert shown(text) == shown_by_bash(text)


@pytest.mark.parametrize(
    ("text", "likely", "certain"),
    [
        ("N=$(nvidia-smi -L | wc -l); show $N", "$(nvidia-smi)", "$(nvidia-smi)"),
        ("show $UNSET", "$UNSET", "$UNSET"),
        ("N=$((UNSET * 2)); show $N", "$((...))", "$((...))"),
        ("N=1; read N; show $N", "$N", "$N"),
        ("N=1; ((N++)); show $N", "$N", "$N"),
        ("N=${1:-8}; show $N", "8", "$N"),
        ("N=8; if [ -f big ]; then N=2; fi; show $N", "8", "$N"),
        ("if nvidia-smi | grep A100; then N=8; else N=4; fi; show $N", "8", "$N"),
        ("N=8; while getopts n: o; do N=$OPTARG; done; show $N", "8", "$N"),
        ("source gone.sh; show ${N:-8}", "8", "$N"),
        ("N=8; [ -d /x ] && N=4; show $N", "8", "$N"),
        ("cd /x && N=4; show $N", "4", "4"),
    ],
)
def test_what_only_the_run_knows(text, likely, certain):
    assert shown(text, arguments=None) == [[likely]]
    assert shown(text, arguments=None, is_strict=True) == [[certain]]


def test_only_exported_variables_reach_a_command():
    text = "A=1; export B=2; OLD=3; C=4; export C; set -a; D=5; set +a; E=6; unset GONE; F=7 show"
    scope = walk(text, OLD="0", GONE="0")[0].scope
    assert scope.exported == {"B": "2", "OLD": "3", "C": "4", "D": "5", "F": "7"}
    assert scope.variable("GONE") is None


def test_a_file_that_sources_itself_is_read_once():
    write("a.sh", "A=1; . ./b.sh")
    write("b.sh", "B=2; source a.sh")
    assert shown("source a.sh; show $A $B") == [["1", "2"]]


def test_nothing_is_ever_run():
    walk("touch one; A=$(touch two); `touch three`; echo > four; eval touch five; cat > six <<X\nX")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "text",
    [
        "A=xx\n" + "A=$A$A\n" * 60,
        "A=(x x)\n" + 'A=("${A[@]}" "${A[@]}")\n' * 60,
        "f() { f; f; }; f",
        "A='eval $A'; eval 'eval \"$A\"'; B='eval \"$B\"'; f() { eval f; }; f",
        "".join(f"f{n}() {{ f{n + 1}; f{n + 1}; f{n + 1}; }}\n" for n in range(25)) + "f0",
        "$(" * 5000,
        '"${A:-' * 5000,
        "( " * 5000,
        "if a; then " * 5000,
        "show x\n" * 100_000,
        "show 'never closed",
        "if a; then b",
        "cat <<$(a\nb) '",
    ],
    ids=range(13),
)
def test_gives_up_on_what_has_no_end(text):
    with pytest.raises(ShellError):
        walk(text)


SIGNS = "$( $(( )) ${ ${A ${#A ${A[ :- := % / : A= A=( $A $@ $1 << <<- EOF && || ;; [[ ]] $' -eq 1 0"
KEYWORDS = """if then else fi for in do done while case esac function f show export local eval source shift unset
    read set cd test break declare"""
TOKENS = st.sampled_from([*"\n\n  ;&|()<>'\"`\\#{}[]=$*²", *SIGNS.split(), *(f"{word} " for word in KEYWORDS.split())])


@settings(max_examples=500)
@given(st.lists(TOKENS, max_size=25).map("".join), st.booleans())
def test_any_text_is_read_or_refused(text, is_strict):
    with suppress(ShellError):
        assert all(call.words for call in walk(text, is_strict))
