"""Asks `accelerate launch` which variables it would give its ranks. Nothing is launched."""

from __future__ import annotations

import importlib
import os
from typing import Any, Callable


def main(words: list[str], send: Callable[[Any], None]) -> None:
    launch: Any = importlib.import_module("accelerate.commands.launch")
    options = launch._validate_launch_command(launch.launch_command_parser().parse_args(words))[0]
    options.main_process_port = 0  # or it refuses while another job has the usual one
    if options.use_deepspeed and not options.cpu:
        options.deepspeed_fields_from_accelerate_config = ",".join(options.deepspeed_fields_from_accelerate_config)
        variables = launch.prepare_deepspeed_cmd_env(options)[1]
    elif (options.use_fsdp or options.multi_gpu or options.use_megatron_lm) and not options.cpu:
        variables = launch.prepare_multi_gpu_env(options)
    else:
        variables = launch.prepare_simple_launcher_cmd_env(options)[1]
    send({name: value for name, value in variables.items() if os.environ.get(name) != value})
