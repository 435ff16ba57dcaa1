import json
import resource
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.machine.file import SCHEMA, load_machine
from preflight.machine.sharing import without_secrets
from preflight.machine.wslconfig import parse_wslconfig
from preflight.records.host import Wsl
from preflight.records.machine import Machine
from preflight.records.units import MiB
from tests.stubs import binaries, nvml
from tests.support import run_preflight

KEPT = Path(__file__).with_name("snapshots")  # written by earlier releases: add to them, and never edit one

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stub driver is a Linux library")


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """The options and variables of a WSL machine with 16 GiB, two GPUs, a CUDA torch and an unlinkable extension."""
    folder = tmp_path_factory.mktemp("node")
    python, site = binaries.virtual_environment(folder / "venv")
    binaries.torch_package(site / "torch")
    links = (f"-L{site}/torch/lib", "-lc10")
    binaries.shared_library(site / "apex/_C.cpython-38.so", binaries.calling(binaries.REMOVED_SYMBOL), *links)
    files = {
        "proc/meminfo": "MemTotal: 16300000 kB\nMemAvailable: 16000000 kB\nSwapFree: 0 kB\n",
        "proc/sys/kernel/osrelease": "6.6.87.2-microsoft-standard-WSL2\n",
        "mnt/c/Users/me/.wslconfig": "[wsl2]\nmemory=16gb\n# proxy hunter2\nkernelCommandLine=token=hunter2\n",
        "etc/nccl.conf": "NCCL_P2P_DISABLE=true\nNCCL_PLUGIN_PASSWORD=hunter2\n",
    }
    for name, text in files.items():
        binaries.write(folder / "root" / name, text)
    env = nvml.environment(nvml.build(folder / "driver"), gpus=2, faults={"0.ecc": 2})
    return ("--python", python, "--sysroot", folder / "root"), env


def statuses(*arguments, **options):
    done = run_preflight("--format", "json", *arguments, **options)
    assert done.stdout, done.stderr
    return {check["id"]: check["status"] for check in json.loads(done.stdout)["checks"]}


def job(*settings):
    return [word for setting in settings for word in ("--set", setting)]


@pytest.mark.parametrize(
    ("settings", "failing"),
    [
        ((), None),
        (("launch.nproc=2", "model.params=125M", "loader.num_workers=2"), None),
        (("launch.nproc=4",), "cuda.devices"),
        (("model.params=30B",), "memory.gpu"),
        (("launch.nproc=2", "dataset.samples=40000", "dataset.sample_bytes=1MiB", "dataset.cache=ram"), "memory.host"),
        (("requires.extensions=[apex]",), "cuda.extensions"),
    ],
)
def test_a_snapshot_gets_the_verdicts_of_the_live_machine(node, tmp_path, settings, failing):
    options, env = node
    assert run_preflight("snapshot", "-o", "node.json", *options, env=env, cwd=tmp_path).returncode == 0
    live = statuses(*options, *job(*settings), env=env, cwd=tmp_path)
    assert statuses("--machine", "node.json", *job(*settings), cwd=tmp_path) == live
    assert (live["wsl.config"], live["cuda.health"]) == ("warn", "warn")
    assert failing is None or live[failing] == "fail"


def test_it_holds_no_secret(node):
    options, env = node
    names = ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "SLURM_JWT", "NCCL_AUTH_TOKEN", "TORCH_HUB_PASSWORD")
    secrets = dict.fromkeys((*names, "ANYTHING"), "hunter2") | {"TORCH_INDEX": "https://me:hunter2@example.com/"}
    command = ("--", "env", "HF_TOKEN=hunter2", "python", "train.py", "--api-key", "hunter2")
    done = run_preflight("snapshot", *options, *command, env=env | secrets | {"NCCL_DEBUG": "INFO"})
    data = json.loads(done.stdout)
    assert "hunter2" not in done.stdout + done.stderr
    assert (data["schema"], data["env"]["NCCL_DEBUG"], data["env"]["NCCL_P2P_DISABLE"]) == (SCHEMA, "INFO", "true")
    assert "memory=16gb" in data["wsl"]["config"] and data["taken_at"]


_KEYS = st.sampled_from(["memory", "Swap", "processors", "memroy", "kernel", " memory ", "# memory", "; swap"])
_VALUES = st.sampled_from(["8GB", "8gb", '"8GB"', "8 GB", "0", "4", "1.5GB", "8GB # hunter2", "C:\\hunter2", ""])
_LINES = st.tuples(_KEYS, _VALUES).map("=".join) | st.sampled_from(["[wsl2]", "[ wsl2 ]", "[experimental]", "hunter2"])


@given(st.lists(_LINES, max_size=8).map("\n".join))
def test_masking_a_wslconfig_keeps_what_wsl_makes_of_it(text):
    def meaning(config):
        parsed = parse_wslconfig(config)
        return parsed.memory, parsed.swap, parsed.processors, len(parsed.dropped)

    masked = without_secrets(Machine(wsl=Wsl(config=text))).wsl.config
    assert "hunter2" not in masked
    assert meaning(masked) == meaning(text)


def test_a_write_that_fails_midway_leaves_the_old_file_whole(tmp_path):
    (target := tmp_path / "node.json").write_text("the old one")
    done = run_preflight(
        "snapshot",
        "-o",
        target,
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)),
    )
    assert (done.returncode, target.read_text()) == (2, "the old one")
    assert "cannot be written" in done.stderr
    assert list(tmp_path.iterdir()) == [target]


def test_two_snapshots_of_one_machine_do_not_differ(tmp_path):
    for name in ("a.json", "b.json"):
        run_preflight("snapshot", "-o", name, cwd=tmp_path)
    done = run_preflight("diff", "a.json", "b.json", cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "PASS  no difference that matters")


def test_a_file_without_its_flag_is_bad_usage():
    done = run_preflight("snapshot", "node.json")
    assert done.returncode == 2 and "goes after -o" in done.stderr


def test_the_snapshot_of_the_first_release_still_opens_and_means_the_same():
    machine = load_machine(path := str(KEPT / "schema-1.json"))
    assert (machine.hostname, machine.driver.version, machine.torch.cuda) == ("node-01", "580.95.05", "13.0")
    assert [(gpu.memory, gpu.capability, gpu.health.ecc_errors) for gpu in machine.gpus] == [
        (81559 * MiB, "9.0", 0)
    ] * 2
    assert "sm_90" in next(one for one in machine.extensions if one.name == "torchvision").archs
    fits = statuses("--machine", path, *job("launch.nproc=2", "requires.extensions=[torchvision]"))
    assert {fits[f"cuda.{name}"] for name in ("devices", "driver", "arch", "extensions", "health")} == {"pass"}
    assert statuses("--machine", path, "--nproc", "3")["cuda.devices"] == "fail"
