"""Starting the real processes of a fleet on this machine."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from tempfile import TemporaryFile

FLEET = [sys.executable, "-m", "preflight", "fleet"]
PATIENCE = 300


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def srun_variables(node, port, nodes=3, local_rank=0, per_node=1):
    """What `srun` gives a task on gpu01, gpu02 and so on."""
    return {
        "SLURM_JOB_ID": "77",
        "SLURM_STEP_ID": "0",
        "SLURM_PROCID": str(node * per_node + local_rank),
        "SLURM_LOCALID": str(local_rank),
        "SLURM_NODEID": str(node),
        "SLURM_STEP_NUM_NODES": str(nodes),
        "SLURM_STEP_NUM_TASKS": str(nodes * per_node),
        "SLURM_STEP_NODELIST": f"gpu[01-{nodes:02}]",
        "SLURMD_NODENAME": f"gpu{node + 1:02}",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


def run_together(*launches):
    """Each launch is a command and its variables. All start at once, and none outlives the call."""
    with ExitStack() as stack:
        started = []
        for command, env in launches:
            out, err = (stack.enter_context(TemporaryFile("w+")) for _ in range(2))
            variables = os.environ | {"PREFLIGHT_DEBUG": "1"} | env
            process = stack.enter_context(subprocess.Popen(command, env=variables, stdout=out, stderr=err))
            stack.callback(process.terminate)
            started.append((process, out, err))
        return [
            subprocess.CompletedProcess(process.args, process.wait(PATIENCE), _all_of(out), _all_of(err))
            for process, out, err in started
        ]


def _all_of(file):
    file.seek(0)
    return file.read()
