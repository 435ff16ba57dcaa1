"""Imports torch once under the virtual GPU's library, and runs each test in a fork that then starts CUDA."""

import importlib
import json
import os
import sys
import traceback

import torch._dynamo  # every optimizer imports it, which takes seconds

from preflight.runner.agent import frames, hooks
from preflight.runner.agent.observers.gpu import peak
from preflight.runner.agent.substitutes import device, groups


def run(order):
    os.environ.update(order["env"])
    os.chdir(order["folder"])
    output = os.open("output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    try:
        frames.learn_torch(torch)
        hooks.install()
        device.install()
        groups.install(lambda *_: None)
        groups.quiet_ddp(lambda *_: None)
        peak.install()
        getattr(importlib.import_module(order["module"]), order["name"]).body(**order["arguments"])
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


if __name__ == "__main__":
    for line in sys.stdin:
        pid = os.fork()
        if not pid:
            os._exit(run(json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
