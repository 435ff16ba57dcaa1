"""Folding nodes' answers into one report, and showing it."""

import json
import sys
import tracemalloc
from io import StringIO

import pytest

from preflight.fleet.allreduce import AllreduceFindings
from preflight.fleet.hostlist import expand
from preflight.fleet.merge import merge
from preflight.fleet.messages import node_data, node_from
from preflight.judge import Selection
from preflight.machine.file import machine_from
from preflight.records.fleet import Node
from preflight.records.report import Verdict
from preflight.records.result import Fix, Result
from preflight.render.fleet import print_fleet
from tests.support import HEALTHY, overlay

USUAL = machine_from(HEALTHY, "usual")
OLD_DRIVER = machine_from(overlay(HEALTHY, {"driver": {"version": "535.183.01"}}), "old")
FINE, LOST_GPU = Result.ok("fine"), Result.fail("GPU 3 is lost", Fix("reboot", paste="sudo reboot"))


def node(number, machine=USUAL, **findings):
    verdicts = tuple(Verdict(id.replace("_", "."), (one,)) for id, one in ({"cuda_health": FINE} | findings).items())
    return Node(number, f"gpu{number:03}", "checked", "", "8 ranks on GPU", machine, verdicts)


def merged(*nodes, allreduce=None, ignore=(), strict=False):
    return merge(nodes, allreduce, Selection(ignore=ignore), strict)


def shown(report, format="table", **options):
    print_fleet(report, out := StringIO(), format, **options)
    return out.getvalue()


def troubled(count):
    """Every node has its own figures, and one in forty has one of many faults."""
    nodes = []
    for number in range(count):
        findings = {"memory_host": Result.warn(f"needs 900 GiB; {number}.5 GiB free", "use fewer workers")}
        if number % 40 == 0:
            findings[f"site_fault{number // 40 % 20}"] = LOST_GPU
        nodes.append(node(number, OLD_DRIVER if number % 50 == 7 else USUAL, **findings))
    return nodes


def test_findings_that_differ_only_in_their_figures_fold_together():
    report = merged(*troubled(6)[1:])
    assert [len(one.nodes) for one in report.findings if one.id == "memory.host"] == [5]
    assert "all 5 nodes, such as: needs 900 GiB" in shown(report)


def test_only_nodes_whose_absence_would_help_are_excluded():
    too_big = [Result.fail("needs 2 TiB; the limit is 1 TiB", "less"), Result.fail("needs more than the RAM", "less")]
    alike = [node(number, memory_host=too_big[number % 2]) for number in range(3)]
    assert merged(*alike).exclude == ()
    assert "no node stands out" in shown(merged(*alike))
    report = merged(*alike, node(3, memory_host=too_big[0], cuda_health=LOST_GPU))
    assert report.exclude == ("gpu003",)
    assert "the rest fail alike" in shown(report)


def test_drift_warns_and_excludes_only_when_strict():
    nodes = (node(0), node(1, OLD_DRIVER), node(2))
    report = merged(*nodes)
    assert (report.exit_code(False), report.exclude) == (0, ())
    assert "gpu001: driver is 535.183.01, not 570.86.15" in shown(report)
    assert "sbatch --exclude=gpu001" in shown(report)
    assert merged(*nodes, strict=True).exclude == ("gpu001",)


@pytest.mark.parametrize(("ignore", "status"), [("fleet.drift", "skip"), ("fleet.drift:driver.version", "pass")])
def test_drift_can_be_ignored(ignore, status):
    report = merged(node(0), node(1, OLD_DRIVER), node(2), ignore=(ignore,), strict=True)
    assert [one.finding.status for one in report.findings if one.id == "fleet.drift"] == [status]
    assert (report.exit_code(True), report.exclude) == (0, ())


def test_a_nameless_node_is_reported_by_number_and_never_pasted():
    report = merged(node(0), Node(1, None, "absent", "did not arrive"))
    assert report.exclude == ("node#1",)
    assert "no host name for node#1" in shown(report) and "sbatch" not in shown(report)


def test_a_node_outside_the_all_reduce_does_not_pass_it():
    nodes = [node(number, live_allreduce=FINE) for number in range(3)]
    report = merged(*nodes, allreduce=AllreduceFindings({0: FINE, 1: FINE}))
    found = {one.finding.status: one.nodes for one in report.findings if one.id == "live.allreduce"}
    assert found == {"pass": ("gpu000", "gpu001"), "skip": ("gpu002",)}


def test_an_answer_crosses_as_json():
    sent = node(4, cuda_health=Result.fail("lost", Fix("fewer", {"launch.nproc": 4}, "--nproc 4"), details=["why"]))
    assert node_from(4, json.loads(json.dumps(node_data(sent))), None) == sent


@pytest.mark.parametrize("change", [{"verdicts": 3}, {"verdicts": {"a": [["?", "", [], [], None]]}}, {"machine": [1]}])
def test_an_answer_of_another_release_fails_only_its_node(change):
    assert merged(node(0), node_from(1, node_data(node(1)) | change, "gpu001")).exclude == ("gpu001",)


def test_every_format_gives_the_nodes_to_exclude():
    report = merged(node(0), node(1, cuda_health=LOST_GPU), node(2, cuda_health=LOST_GPU), node(3, OLD_DRIVER))
    data = json.loads(shown(report, "json"))
    assert (data["status"], data["exclude"], data["sbatch_exclude"]) == ("fail", ["gpu001", "gpu002"], "gpu[001-002]")
    assert [one["status"] for one in data["nodes"]] == ["pass", "fail", "fail", "warn"]
    for format in ("table", "markdown"):
        assert "sbatch --exclude='gpu[001-002]'" in shown(report, format)
        assert "sbatch --exclude='gpu[001-003]'" in shown(report, format)


def test_quiet_says_nothing_of_a_healthy_fleet():
    assert shown(merged(node(0), node(1)), quiet=True) == ""


def test_a_thousand_troubled_nodes_fit_a_small_screen(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    report = merged(*troubled(1000))
    lines = shown(report).splitlines()
    assert sum(max(1, -(-len(line) // 80)) for line in lines) < 24
    assert expand(lines[-1].split("'")[1]) == [f"gpu{number:03}" for number in range(0, 1000, 40)]
    assert "site.fault19" in shown(report, verbose=True)


def test_work_and_memory_grow_no_faster_than_the_fleet():
    def cost(count):
        nodes, calls = troubled(count), 0

        def counting(*event):
            nonlocal calls
            calls += 1

        tracemalloc.start()
        sys.setprofile(counting)
        try:
            shown(merged(*nodes), "json")
            return calls, tracemalloc.get_traced_memory()[1]
        finally:
            sys.setprofile(None)
            tracemalloc.stop()

    (few_calls, small_peak), (calls, peak) = cost(60), cost(300)
    assert calls < 6 * few_calls and peak < 6 * small_peak
