"""Imports torch once, and rehearses each script in a fork, with no supervisor."""

import json
import os
import runpy
import sys
import traceback

import torch._dynamo  # every optimizer imports it, which takes seconds

from preflight.runner.agent import barrier, channel, frames, hooks, ranks
from preflight.runner.agent.observers import errors
from preflight.runner.agent.rehearsal import director
from preflight.runner.events import StepEnded


def rehearse(folder):
    os.environ[channel.FOLDER] = folder
    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    director.ask = channel.send
    barrier.leave = lambda: os._exit(0)
    frames.learn_torch(torch)
    ranks.join_if_alone()
    hooks.install()
    hooks.step_ends.connect(lambda number, optimizer: channel.send(StepEnded(number, 0)))
    director.install()
    try:
        runpy.run_path(os.path.join(folder, "train.py"), run_name="__main__")
    except BaseException as error:
        traceback.print_exc()
        errors.report(error)
    ranks.end()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for line in sys.stdin:
        pid = os.fork()
        if not pid:
            try:
                rehearse(json.loads(line))
            finally:
                os._exit(1)
        print(os.waitpid(pid, 0)[1], flush=True)
