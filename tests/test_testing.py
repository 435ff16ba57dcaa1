"""A plugin's author tests a check with the public API alone."""

import pytest

from preflight import Fix, InputError, Result, check, run_checks
from preflight.testing import make_context, run_check


@check("site.ranks")
def at_most_four_ranks(ctx):
    if ctx.job.launch.nproc > 4:
        return Result.fail("too many ranks", Fix("launch 4", set={"launch.nproc": 4}), rests_on=["launch.nproc"])
    return Result.ok("few enough")


def test_a_check_is_judged_as_in_a_report():
    verdict = run_check(at_most_four_ranks, {"launch.nproc": 8})
    assert (verdict.id, verdict.status, verdict.fixes[0].paste) == ("site.ranks", "fail", "launch.nproc: 4")
    assert run_check(at_most_four_ranks, {"launch.nproc": 4}).status == "pass"


def test_a_failure_that_rests_on_a_guess_is_a_warning_that_says_so():
    verdict = run_check(at_most_four_ranks, guessed={"launch.nproc": 8})
    assert (verdict.status, verdict.details) == ("warn", ("only a warning, as launch.nproc is a guess",))


def test_a_context_takes_the_keys_of_a_machine_file():
    ctx = make_context({"model.params": "1B"}, {"memory": {"total": "8GiB"}})
    assert ctx.capacity("host").free == 8 * 2**30
    assert ctx.capacity("gpu") is None


@pytest.mark.parametrize(
    "misspelt",
    [
        lambda ctx: Result.ok(ctx.job.origin("launch.nprocs")),
        lambda ctx: Result.ok(ctx.job.is_certain("launch.nprocs")),
        lambda ctx: Result.fail("no", rests_on=["launch.nprocs"]),
        lambda ctx: Result.fail("no", Fix("fewer", set={"launch.nprocs": 1})),
    ],
)
def test_a_misspelt_key_is_an_error(misspelt):
    with pytest.raises(InputError, match=r"the nearest is launch\.nproc"):
        run_check(misspelt, {})


def test_a_misspelt_fix_is_reported_and_the_finding_stays(tmp_path):
    (tmp_path / "machine.yaml").write_text("cpus: 4")
    (tmp_path / "site.py").write_text(
        "from preflight import *\n"
        "@check('site.x')\n"
        "def x(ctx): return Result.fail('no', Fix('fewer', set={'launch.nprocs': 1}))"
    )
    report = run_checks(machine=tmp_path / "machine.yaml", plugins=tmp_path / "site.py", select="site", quiet=True)
    assert report.status == "fail"
    assert "the nearest is launch.nproc" in report.checks[-1].details[0]
