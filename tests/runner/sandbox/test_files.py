"""The script reads back what it wrote, and the real files never change."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runner.sandbox.support import compiled, needs_compiler, output_of, python, run, shell, succeeded

OPERATIONS = [sys.executable, str(Path(__file__).with_name("operations.py"))]


def test_random_operations_end_as_they_do_on_real_files(project, tmp_path):
    for case in range(40):
        (project / str(case)).mkdir()
    subprocess.run([*OPERATIONS, "before", "150"], check=True, capture_output=True)
    copy = shutil.copytree(project, tmp_path / "copy", symlinks=True)
    really = subprocess.run([*OPERATIONS, "after", "80"], cwd=copy, check=True, capture_output=True, text=True)
    assert output_of([*OPERATIONS, "after", "80"]).splitlines() == really.stdout.splitlines()


@pytest.mark.parametrize(
    ("commands", "said"),
    [
        ("echo new > out/last.pt; cat out/last.pt", "new"),
        ("echo more >> out/train.log; cat out/train.log", "precious more"),
        ("sed -i s/precious/cheap/ out/train.log; cat out/train.log; ls out", "cheap last.pt train.log"),
        ("rm -rf out; ls; mkdir out; ls -A out; echo empty", "empty"),
        ("mv out old; cd old; rm last.pt; basename $(pwd -P); ls; cat train.log", "old train.log precious"),
        ("cp -a out copy; tar cf a.tar copy; rm -r copy; tar xf a.tar; find copy -type f | wc -l", "2"),
        ("ln out/last.pt hard; echo new > hard; cat out/last.pt", "new"),
        ("ln -s $PWD/out soft; echo new > soft/../out/last.pt; cat soft/last.pt", "new"),
        ("exec 3< out/last.pt; echo new > /dev/fd/3; cat out/last.pt", "new"),
        ("chmod 600 out/last.pt; touch -d @86400 out/last.pt; stat -c '%a %Y' out/last.pt", "600 86400"),
        ("env -i /bin/sh -c 'echo new > out/last.pt'; cat out/last.pt", "new"),
        ("printf '#!/bin/sh\\ncat $(dirname $0)/last.pt' > out/go; chmod +x out/go; out/go", "precious"),
        ("mkdir out/logs; sleep 0.02; tar cf a.tar out; mv out old; tar cf a.tar old; tar tf a.tar | wc -l", "4"),
        ("mkfifo pipe; echo through > pipe & cat pipe; wait", "through"),
        ("for i in $(seq 20); do echo $i >> out/train.log & done; wait; wc -l < out/train.log", "21"),
        ("echo quiet > /dev/null; echo loud > /dev/stdout", "loud"),
    ],
)
def test_shell_commands(commands, said):
    assert output_of(shell(commands)).split() == said.split()


def test_a_deep_tree_can_be_removed(project):
    (project / "a/b/c/d/e/f/g/h").mkdir(parents=True)
    assert output_of(shell("rm -r a; ls")) == "out\n"


def test_native_writers_and_loader_workers():
    source = """
import numpy, sqlite3, tempfile, torch, safetensors.torch
tempfile.tempdir = "/tmp"  # the test's own may be too long for the workers' sockets
torch.save(torch.ones(2), "out/last.pt")
safetensors.torch.save_file({"w": torch.ones(3)}, "out/train.log")
with sqlite3.connect("runs.db") as database:
    database.executescript("pragma journal_mode=wal; create table t(x); insert into t values (4)")
print(torch.load("out/last.pt").sum().item(), safetensors.torch.load_file("out/train.log")["w"].sum().item())
print(sqlite3.connect("runs.db").execute("select x from t").fetchone()[0])
print(sum(torch.utils.data.DataLoader(range(5), num_workers=2)).item())
"""
    assert output_of(python(source)).split() == ["2.0", "3.0", "4", "10"]


def test_a_mapped_file_keeps_its_holes(project):
    with open(project / "tokens.bin", "wb") as file:
        file.seek(2**30)
        file.write(b"old")
    source = """
import mmap, os
with open("tokens.bin", "r+b") as file:
    mmap.mmap(file.fileno(), 0)[-1:] = b"!"
with open("tokens.bin", "rb") as file:
    print(os.pread(file.fileno(), 3, 2**30).decode(), os.stat("tokens.bin").st_blocks < 2**12)
"""
    assert output_of(python(source)) == "ol! True\n"


def test_changes_through_a_descriptor_that_was_opened_to_read():
    output_of(python("import os; file = os.open('out/last.pt', 0); os.fchmod(file, 0); os.utime(file, (0, 0))"))


def test_a_module_that_the_script_writes_can_be_imported():
    assert output_of(python("import json; open('made.py', 'w').write('print(7)'); import made")) == "7\n"


def test_a_script_that_blocks_or_handles_every_signal_still_runs():
    source = """
import os, signal, subprocess
signal.signal(signal.SIGSYS, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
redirect = [(os.POSIX_SPAWN_OPEN, 1, "out/last.pt", os.O_WRONLY | os.O_TRUNC, 0)]
os.waitpid(os.posix_spawn("/bin/echo", ["echo", "new"], {}, file_actions=redirect), 0)
print(signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, []), flush=True)
subprocess.run(["cat", "last.pt"], cwd="out")
"""
    assert output_of(python(source)) == "True\nnew\n"


def test_threads_and_processes_that_write_at_once():
    source = """
import multiprocessing, os, threading
def work(worker):
    for step in range(30):
        os.makedirs(f"out/{step % 5}", exist_ok=True)
        open(f"out/{step % 5}/{worker}", "w").close()
        with open("out/train.log", "a") as log:
            log.write("step\\n")
        os.listdir("out")
threading.stack_size(2**16)
kinds = [multiprocessing.get_context("fork").Process] * 3 + [threading.Thread] * 3
workers = [kind(target=work, args=[number]) for number, kind in enumerate(kinds)]
for action in ("start", "join"):
    for worker in workers:
        getattr(worker, action)()
print(len(open("out/train.log").readlines()), sum(len(names) for _, _, names in os.walk("out")))
"""
    assert output_of(python(source)) == "181 32\n"


def test_a_socket_with_a_long_name_and_an_awkward_tmpdir(tmp_path, monkeypatch):
    awkward = tmp_path / ("a long name " * 9)
    awkward.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(awkward))
    source = """
import socket
server = socket.create_server("s" * 100, family=socket.AF_UNIX)
for address in ("s" * 100, server.getsockname()):
    socket.socket(socket.AF_UNIX).connect(address)
"""
    output_of(python(source))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the machine code is x86-64's")
@needs_compiler
def test_a_library_that_is_built_during_the_run_and_calls_the_kernel_itself(project):
    (project / "raw.c").write_text(
        'int drop(const char *path) { long r = 87; __asm__ volatile("syscall" : "+a"(r) : "D"(path) : "rcx", "r11");'
        " return r; }"
    )
    source = "import ctypes, os; os.system('cc -shared raw.c -o raw.so'); ctypes.CDLL('./raw.so').drop(b'out/last.pt')"
    assert output_of(python(source + "; print(os.listdir('out'))")) == "['train.log']\n"


@needs_compiler
@pytest.mark.parametrize("linking", ["-static", "-static-pie"])
def test_a_static_program_reads_and_writes_like_any_other(linking):
    source = """
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int main(int count, char **words) {
    char text[999] = "";
    FILE *file = fopen("out/last.pt", "a");
    fputs(words[count - 1], file), fclose(file), readlink("/proc/self/exe", text, 998), puts(text), fflush(stdout);
    return system("cat out/last.pt");
}"""
    tool = compiled(source, linking)
    assert output_of([tool, "new"]).split() == [os.path.abspath(tool), "precious", "new"]


def test_a_script_whose_interpreter_the_job_has_made():
    commands = "cp /bin/sh my-sh; printf '#!%s/my-sh -e\\necho $0 $1' $PWD > go; chmod +x go; ./go on"
    assert output_of(shell(commands)) == "./go on\n"


@needs_compiler
def test_a_library_is_still_found_along_the_path_of_the_program_that_opens_it(project):
    os.rename(compiled("int seven(void) { return 7; }", "-shared", "-fPIC"), "out/libseven.so")
    source = '#include <dlfcn.h>\nint main() { return !dlopen("libseven.so", RTLD_NOW); }'
    output_of([compiled(source, f"-Wl,-rpath,{project}/out,--enable-new-dtags,--no-as-needed", "-ldl")])


@pytest.mark.parametrize(
    ("use", "said", "is_copied"),
    [
        ("print(open('big', 'r+b').read(3))", "b'old'", False),
        ("import numpy; print(numpy.memmap('big')[0])", "111", False),
        ("import numpy; data = numpy.memmap('big'); data[1] = 33; print(open('big').read(3))", "o!d", True),
        ("file = open('big', 'r+b', 0); file.read(1); file.write(b'!'); print(open('big').read(3))", "o!d", True),
        ("import os; open('big', 'r+').truncate(2); print(os.path.getsize('big'))", "2", True),
        ("import fcntl; print(fcntl.lockf(file := open('big', 'r+'), fcntl.LOCK_EX))", "None", True),
    ],
)
def test_a_large_file_that_is_opened_for_update_is_copied_only_for_a_write(use, said, is_copied):
    with open("big", "wb") as file:
        file.write(b"old")
        file.truncate(2**27)
    other_mapping = "import mmap; mmap.mmap(-1, 9)[0] = 1"
    done = succeeded(python(f"{use}\n{other_mapping}"))
    assert (done.stdout.strip(), bool(done.files_written)) == (said, is_copied)
    assert os.path.abspath("big") in done.files_read


def test_a_real_fault_still_meets_the_scripts_handler():
    with open("big", "wb") as file:
        file.truncate(2**27)
    source = """
import ctypes, faulthandler, mmap, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
data = mmap.mmap((file := open("big", "r+b")).fileno(), 0)
faulthandler.enable()
data[0] = 1
print("written", flush=True)
ctypes.string_at(0)
"""
    done = run(python(source))
    assert (done.stdout, done.returncode) == ("written\n", -11)
    assert "Segmentation fault" in done.stderr


def test_reads_are_listed_where_writes_are_real():
    done = succeeded(shell("cat out/last.pt /proc/self/stat > new"), keep_writes=True)
    assert [path for path in done.files_read if "/out/" in path or "/proc" in path] == [os.path.abspath("out/last.pt")]
    assert Path("new").read_text().startswith("precious")


@pytest.mark.skipif(not shutil.which("setarch"), reason="needs setarch")
def test_programs_start_without_random_addresses():
    command = ["setarch", "-R", *shell("echo new > out/last.pt; sh -c 'ls out | head -1; cat out/last.pt'")]
    if subprocess.run(["setarch", "-R", "true"], capture_output=True).returncode:
        pytest.skip("may not switch random addresses off")
    assert output_of(command) == "last.pt\nnew\n"
    if shutil.which("cc"):
        compiled("int seven(void) { return 7; }", "-shared", "-fPIC")
        output_of(["setarch", "-R", *python("import ctypes, shutil; ctypes.CDLL(shutil.copy('tool', './made.so'))")])


def test_a_file_in_shared_memory_is_the_users_too():
    kept = Path(f"/dev/shm/dataset-{os.getpid()}")
    kept.write_text("precious")
    try:
        assert output_of(shell(f"echo new > {kept}; cat {kept}; mv {kept} {kept}.moved")) == "new\n"
        assert kept.read_text() == "precious"
        assert not os.path.exists(f"{kept}.moved")
    finally:
        kept.unlink()


@pytest.mark.parametrize(
    ("commands", "summary"),
    [
        ("cat out/last.pt; ls out", None),
        ("echo new > out/last.pt", "discarded the script's writes to 1 file (4 B): out/last.pt"),
        ("rm out/train.log", "discarded the script's 1 deletion: out/train.log"),
        (
            "d=runs/2026-01-01_00-00-00-a-very-long-name; mkdir -p $d; touch $d/log",
            "discarded the script's writes to 1 file (0 B): runs/…/log",
        ),
        (
            "touch a $TMPDIR/b; echo new > out/last.pt; rm out/train.log",
            "discarded the script's writes to 3 files (4 B) and 1 deletion: out/last.pt, out/train.log, …",
        ),
    ],
)
def test_the_summary(commands, summary):
    assert run(shell(commands)).summary == summary
