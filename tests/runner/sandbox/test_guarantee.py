"""Who can use scratch space, when it refuses, and what else it keeps from the outside world."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from preflight.records.errors import InputError
from preflight.runner import sandbox as package
from preflight.runner.sandbox import Sandbox
from tests.runner.sandbox.support import needs_compiler, python, shell, state_of

NOBODY = 65534
AS_ROOT = pytest.mark.skipif(os.getuid() != 0, reason="needs root")

SANDBOX = """
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(int count, char **words) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, FORBIDDEN, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, steps}) || execv(words[1], words + 1);
}
"""


def run_supervisor(prefix, body):
    source = "import os, subprocess, sys\nfrom preflight.runner.sandbox import Sandbox\nwith Sandbox() as scratch:\n"
    done = subprocess.run([*prefix, *python(source + body)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_an_ordinary_user_is_allowed_and_refused_what_the_real_job_is(tmp_path):
    Path("sealed").mkdir(0o555)
    Path("out/train.log").chmod(0o444)
    Path("unlisted/mine").mkdir(parents=True)
    Path("unlisted").chmod(0o111)
    prefix = []
    if os.getuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("needs setpriv")
        subprocess.run(["chown", "-R", str(NOBODY), tmp_path], check=True)
        # It may read root's Python, and has no other privilege. Without the second option, access() would drop that.
        prefix = ["setpriv", f"--reuid={NOBODY}", "--securebits=+no_setuid_fixup"]
        prefix += ["--inh-caps=-all,+dac_read_search", "--ambient-caps=+dac_read_search"]
    before = state_of(".")
    commands = (
        "for f in out/last.pt unlisted/mine/a out/train.log sealed/a; do echo new > $f && cat $f || echo no; done"
    )
    body = (
        f" scratch.verify([sys.executable], os.environ); subprocess.run({shell(commands)}, env=scratch.variables({{}}))"
    )
    assert run_supervisor(prefix, body).split() == ["new", "new", "no", "no"]
    assert state_of(".") == before
    assert not os.listdir(os.environ["TMPDIR"])


def test_it_refuses_without_its_library(monkeypatch):
    monkeypatch.setattr(package, "LIBRARY", "/missing/libsandbox.so")
    with pytest.raises(InputError, match=r"without its C library.*--keep-writes"), Sandbox():
        pass
    with Sandbox(keep_writes=True, allow_network=True) as scratch:
        scratch.verify([sys.executable], os.environ)


@pytest.mark.parametrize("keep_writes", [False, True])
def test_it_refuses_if_the_library_is_not_loaded(monkeypatch, keep_writes):
    monkeypatch.setattr(package, "LIBRARY", __file__)  # the loader only warns
    with Sandbox(keep_writes) as scratch, pytest.raises(InputError, match="does not load preflight's library"):
        scratch.verify([sys.executable], os.environ)


@needs_compiler
@pytest.mark.parametrize(("forbidden", "said"), [("unshare", "diverted"), ("prctl", "filter its system calls")])
def test_inside_a_sandbox_that_forbids_a_system_call(tmp_path, forbidden, said):
    sandbox = tmp_path / "sandbox"
    subprocess.run(
        ["cc", f"-DFORBIDDEN=SYS_{forbidden}", "-xc", "-", "-o", sandbox], input=SANDBOX.encode(), check=True
    )
    body = """\
    try:
        print(scratch.verify([sys.executable], os.environ) or "diverted")
    except Exception as error:
        print(error)
"""
    assert said in run_supervisor([sandbox], body)


@AS_ROOT
def test_the_guard_trips_before_the_disk_is_full():
    mount = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=32m none "$TMPDIR" && exec "$@"', "sh"]
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("may not mount a tmpfs")
    body = """\
    for _ in range(3):
        subprocess.run("head -c 7M /dev/zero >> big", shell=True, env=scratch.variables(os.environ), check=True)
        print(scratch.is_full())
"""
    assert run_supervisor(mount, body).split() == ["False", "False", "True"]


@pytest.mark.parametrize("keep_writes", [False, True])
def test_trackers_are_off_and_compilers_caches_are_private(keep_writes):
    with Sandbox(keep_writes) as scratch:
        variables = scratch.variables({"WANDB_MODE": "online", "TRITON_CACHE_DIR": "/cache", "LD_PRELOAD": "other.so"})
    assert variables["WANDB_MODE"] == "disabled"
    assert variables["TRITON_CACHE_DIR"].startswith(scratch.folder)
    assert variables["LD_PRELOAD"].endswith("other.so")
