"""Sockets and signals reach only the run's own processes. Every target here is a mock that the test has made."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

from preflight.runner.sandbox import Sandbox, programs
from preflight.runner.spec import RankLayout
from tests.runner.sandbox.support import compiled, needs_compiler, output_of, python, run, shell, succeeded

ADDRESSES = [
    (socket.AF_INET, ("127.0.0.1", 0)),
    (socket.AF_UNIX, "db.sock"),
    (socket.AF_UNIX, f"\0db-{os.getpid()}"),
]


@pytest.fixture
def outsider():
    with subprocess.Popen(["sleep", "300"], start_new_session=True) as process:
        yield process
        process.kill()


def assert_is_unreached(server):
    server.setblocking(False)
    with pytest.raises(BlockingIOError):
        server.accept() if server.type == socket.SOCK_STREAM else server.recv(1)


@pytest.mark.parametrize("keep_writes", [False, True])
@pytest.mark.parametrize(("family", "address"), ADDRESSES, ids=["loopback", "path", "abstract"])
def test_a_connection_to_an_outsider_is_refused(family, address, keep_writes):
    with socket.create_server(address, family=family) as server:
        connect = python(f"import socket; socket.socket({family}).connect({server.getsockname()!r})")
        done = run(connect, keep_writes=keep_writes)
        assert "ConnectionRefusedError" in done.stderr
        assert done.held.startswith("held back a connection to ")
        assert_is_unreached(server)
        assert succeeded(connect, keep_writes=keep_writes, allow_network=True).held is None


@pytest.mark.parametrize(("family", "address"), ADDRESSES, ids=["loopback", "path", "abstract"])
def test_a_datagram_to_an_outsider_is_lost(family, address):
    with socket.socket(family, socket.SOCK_DGRAM) as server:
        server.bind(address)
        source = f"""
import contextlib, socket
client, address = socket.socket({family}, socket.SOCK_DGRAM), {server.getsockname()!r}
print(client.sendto(b"abc", address), client.sendmsg([b"a", b"b"], [], 0, address))
with contextlib.suppress(ConnectionRefusedError):
    client.connect(address)
    client.send(b"abc")
    assert client.getsockname()[0] == "127.0.0.1"
"""
        assert output_of(python(source)) == "3 2\n"
        assert_is_unreached(server)


@pytest.mark.parametrize("keep_writes", [False, True])
def test_the_runs_own_sockets_work(keep_writes):
    source = f"""
import socket, subprocess, sys
for family, address in {[(int(family), address) for family, address in ADDRESSES]} + [(2, ("", 0)), (2, None), (1, "")]:
    server = socket.socket(family)
    address is None or server.bind(address)
    server.listen()
    address = ("localhost", server.getsockname()[1]) if family == 2 else server.getsockname()
    connect = f"import socket; socket.socket({{family}}).connect({{address!r}})"
    subprocess.run([sys.executable, "-Sc", connect], check=True)
server, client = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 0))
client.sendto(b"there", server.getsockname())
server.sendto(*server.recvfrom(9))
one, other = socket.socketpair()
socket.send_fds(one, [b"x"], [1])
print(client.recv(9).decode(), len(socket.recv_fds(other, 1, 1)[1]), socket.if_nameindex()[0][1])
"""
    done = succeeded(python(source), keep_writes=keep_writes)
    assert (done.stdout, done.held) == ("there 1 lo\n", None)


def test_the_same_port_on_another_address_is_not_the_runs():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        source = f"import socket as s; own = s.create_server(('127.0.0.2', {port})); s.socket().connect(('', {port}))"
        assert "ConnectionRefusedError" in run(python(source)).stderr
        assert_is_unreached(server)


def test_trying_a_port_on_which_nothing_listens_is_not_held_back():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert succeeded(python(f"import socket; socket.socket().connect_ex({unused.getsockname()})")).held is None


@needs_compiler
def test_a_static_program_is_fenced_in():
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"""
#include <arpa/inet.h>
int main() {{
    struct sockaddr_in address = {{AF_INET, htons({server.getsockname()[1]}), {{htonl(INADDR_LOOPBACK)}}}};
    return !!connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&address, sizeof address);
}}"""
        assert run([compiled(source, "-static")]).returncode == 1
        assert_is_unreached(server)


@pytest.mark.skipif(os.getuid() != 0, reason="needs root")
def test_names_and_users_are_still_looked_up(tmp_path):
    """In namespaces of its own, with a mock on DNS's port and one on nslcd's socket."""
    prefix = ["unshare", "--mount", "--net", "--uts", "sh", "-c", 'mount -t tmpfs none /run && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("may not make namespaces")
    client = """
import contextlib, socket
socket.socket(socket.AF_UNIX).connect("/var/run/nslcd/socket")
socket.socket(type=socket.SOCK_DGRAM).sendto(b"query", ("127.0.0.1", 53))
with contextlib.suppress(PermissionError):
    socket.sethostname("renamed")
"""
    source = f"""
import fcntl, os, socket, struct, subprocess, sys
from preflight.runner.sandbox import Sandbox
dns = socket.socket(type=socket.SOCK_DGRAM)
fcntl.ioctl(dns, 0x8914, struct.pack("16sH22x", b"lo", 1))  # brings loopback up
dns.bind(("127.0.0.1", 53))
os.mkdir("/run/nslcd")
users = socket.create_server("/run/nslcd/socket", family=socket.AF_UNIX)
with Sandbox() as sandbox:
    subprocess.run([sys.executable, "-c", {client!r}], env=sandbox.variables(os.environ), check=True)
    print(dns.recv(9, socket.MSG_DONTWAIT), socket.gethostname() == "renamed", sandbox.interference().summary)
"""
    said = subprocess.check_output([*prefix, *python(source)], text=True)
    assert said == "b'query' False held back a change to this machine\n"


@pytest.mark.parametrize(
    "command",
    [
        shell("kill $OUTSIDER; while kill -0 $OUTSIDER; do sleep 1; done"),
        shell("kill -9 -- -$OUTSIDER"),
        python("import os, signal; signal.pidfd_send_signal(os.pidfd_open(int(os.environ['OUTSIDER'])), 9)"),
        python("import os; os.setpriority(os.PRIO_PROCESS, int(os.environ['OUTSIDER']), 19)"),
        python("import os; os.setpriority(os.PRIO_PGRP, int(os.environ['OUTSIDER']), 19)"),
        shell("exec 3>> /proc/$OUTSIDER/comm; [ /dev/fd/3 -ef /dev/null ]"),
    ],
)
def test_another_process_is_left_alone(outsider, monkeypatch, command):
    monkeypatch.setenv("OUTSIDER", str(outsider.pid))
    assert str(outsider.pid) in succeeded(command).held
    assert outsider.poll() is None
    assert os.getpriority(os.PRIO_PROCESS, outsider.pid) == os.getpriority(os.PRIO_PROCESS, 0)


def test_the_runs_own_processes_get_their_signals():
    commands = """
sleep 300 & kill $!; wait $! || echo $?
orphan=$(env -i setsid sleep 300 > /dev/null 2>&1 & echo $!); kill $orphan
trap 'echo group' USR1; kill -USR1 0
"""
    done = succeeded(shell(commands))
    assert (done.stdout.split(), done.held) == (["143", "group"], None)


def test_another_programs_pipe_gets_nothing(tmp_path):
    os.mkfifo(tmp_path / "control")
    pipe = os.open(tmp_path / "control", os.O_RDWR | os.O_NONBLOCK)
    assert succeeded(shell("echo stop > ../control")).held == f"held back a write to {tmp_path}/control"
    with pytest.raises(BlockingIOError):
        os.read(pipe, 1)
    os.close(pipe)


@pytest.mark.parametrize("start", ["bash job.sh", "sbatch job.sh", "bash submit.sh"])
def test_a_job_that_submits_its_successor_runs_once(start):
    Path("job.sh").write_text("#!/bin/bash\necho next $(sbatch --parsable --dependency=afterany:1 job.sh)\n")
    Path("submit.sh").write_text("sbatch job.sh\n")
    with Sandbox() as sandbox:
        path = programs.write(sandbox.folder, RankLayout()) + os.pathsep + os.environ["PATH"]
        env = sandbox.variables(os.environ | {"PATH": path, "PREFLIGHT_RUN": sandbox.folder})
        assert subprocess.check_output(sandbox.command(start.split(), env), env=env, text=True) == "next 0\n"
        assert sandbox.interference().summary == "held back the submission of job.sh"
