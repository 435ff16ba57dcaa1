import json

import pytest

from preflight.cli import main
from tests.support import HEALTHY, overlay

OLD_DRIVER = {"driver": {"version": "535.183.01"}}


@pytest.fixture
def diff(tmp_path, capsys, monkeypatch):
    """Each keyword is a file: what it lays over the healthy machine."""
    monkeypatch.chdir(tmp_path)

    def run(*options, **machines):
        for name, changes in machines.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(overlay(HEALTHY, changes)))
        code = main(["diff", *(f"{name}.json" for name in machines), *options])
        out = capsys.readouterr().out
        return code, json.loads(out) if "json" in options else out

    return run


def cards(count=8, **fields):
    return {"gpus": [HEALTHY["gpus"][0] | {"count": count} | fields]}


def test_what_always_varies_is_ignored(diff):
    def moment(number):
        return cards(free=f"{number}GiB", uuid=f"GPU-{number}", processes=[{"pid": number}]) | {
            "hostname": f"gpu{number}",
            "taken_at": f"2026-01-0{number}T00:00:00Z",
            "memory": {"total": 2**40 - number * 2**20, "available": f"{number}00GiB", "oom_kills": number},
            "shm": {"free": f"{number}GiB"},
            "disks": [{"path": "/", "free": f"{number}TiB"}],
            "network": {
                "interfaces": ["lo", f"veth{number}"],
                "busy_ports": [number],
                "addresses": {"lo": f"{number}"},
            },
            "limits": {"open_files": 2**20 * number, "processes": 4_100_000 + number},
            "env": {"SLURM_JOB_ID": f"{number}", "MASTER_ADDR": f"n{number}", "NCCL_DEBUG_FILE": f"/log/{number}"},
        }

    code, data = diff("--format", "json", a=moment(1), b=moment(2))
    assert (code, data["status"], data["differences"]) == (0, "pass", [])


def test_what_matters_comes_first_in_a_fixed_order(diff):
    other = cards(7, name="NVIDIA A800") | OLD_DRIVER
    other |= {"torch": {"version": "2.7.1", "nccl": "2.26.2"}, "limits": {"locked_memory": "64KiB"}}
    other |= {"env": {"CUDA_HOME": "/cuda", "NCCL_DEBUG": "INFO", "NCCL_IB_DISABLE": "1"}}
    code, data = diff("--format", "json", a={}, b=other)
    important = ["driver.version", "torch.version", "torch.nccl", "gpus.count", "gpus.name", "limits.locked_memory"]
    assert (code, data["status"]) == (1, "fail")
    assert [(one["key"], one["matters"]) for one in data["differences"]] == [
        *((key, True) for key in [*important, "env.NCCL_IB_DISABLE"]),
        *((key, False) for key in ["env.CUDA_HOME", "env.NCCL_DEBUG"]),
    ]


@pytest.mark.parametrize(
    ("first", "second", "key"),
    [
        ({}, {"memory": {"total": "992GiB"}}, "memory.total"),
        ({"memory": {"limit": "unlimited"}}, {"memory": {"limit": "64GiB"}}, "memory.limit"),
        ({}, {"shm": {"size": "64MiB"}}, "shm.size"),
        ({}, {"driver": {"problem": "mismatch"}}, "driver.version"),
        ({}, {"env": {"CUDA_VISIBLE_DEVICES": "0,1"}}, "gpus.hidden"),
        ({}, {"extensions": [{"name": "apex", "archs": ["sm_80"]}]}, "extensions.apex"),
        (*({"extensions": [{"name": "apex", "version": version}]} for version in ("1.0", "2.0")), "extensions.apex"),
    ],
)
def test_one_difference_that_matters_exits_1(diff, first, second, key):
    code, data = diff("--format", "json", a=first, b=second)
    assert (code, [one["key"] for one in data["differences"]]) == (1, [key])


def test_a_minor_difference_is_shown_and_exits_0(diff):
    machines = {"a": {}, "b": {"env": {"NCCL_DEBUG": "INFO"}}}
    code, out = diff(**machines)
    assert code == 0 and "NCCL_DEBUG" in out
    assert diff("-q", **machines) == (0, "")


def test_what_one_file_does_not_say_is_neither_a_difference_nor_a_pass(diff):
    code, out = diff(a={}, b={"driver": {"version": None}})
    assert code == 0
    assert "unknown for b.json: driver" in out
    assert out.splitlines()[-1].startswith("WARN")


def test_the_odd_one_out_is_named_with_its_host(diff):
    machines = {"a": {}, "b": OLD_DRIVER | {"hostname": "gpu17"}, "c": {}}
    assert diff(**machines)[1].endswith("the odd one out is b.json (gpu17)\n")
    assert diff("--format", "json", **machines)[1]["odd"] == ["b.json"]


def test_in_a_tie_nobody_is_odd(diff):
    assert diff("--format", "json", a={}, b={}, c=OLD_DRIVER, d=OLD_DRIVER)[1]["odd"] == []


def test_two_files_stand_side_by_side_and_the_first_is_the_standard(diff):
    lines = [line.split() for line in diff(good={}, new=OLD_DRIVER)[1].splitlines()]
    assert ["what", "matters", "good.json", "new.json"] in lines
    assert ["driver", "570.86.15", "535.183.01"] in lines
    assert " ".join(lines[-1]).endswith("new.json does not match good.json")


def test_many_files_stay_short(diff):
    machines = {f"n{number}": {"cpus": 1 + number * (number > 50)} for number in range(80)}
    lines = diff(**machines)[1].splitlines()
    assert len(lines) < 16 and max(map(len, lines)) <= 80
    assert all(f"{name}.json" in diff("-v", **machines)[1] for name in ("n7", "n79"))


def test_values_stay_text(diff):
    machines = {"a": {}, "b": {"env": {"NCCL_ALGO": "[red]a|b\x1b[2J"}}}
    assert "[red]a|b\\x1b[2J" in diff(**machines)[1]
    code, out = diff("--format", "markdown", **machines)
    assert code == 1 and out.startswith("## preflight diff: FAIL")
    assert "| NCCL_ALGO | yes | \\[red\\]a\\|b" in out


@pytest.mark.parametrize(("files", "message"), [(["a.json"], "two or more"), (["a.json", "no.json"], "no such file")])
def test_bad_usage_exits_2(tmp_path, monkeypatch, capsys, files, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.json").write_text("{}")
    assert main(["diff", *files]) == 2
    assert message in capsys.readouterr().err
