"""How a script starts its ranks and its loader's workers, and whether it touches CUDA before it forks."""

import ast
import re
from collections.abc import Mapping
from typing import NamedTuple

from preflight.job.scope import Scope
from preflight.job.script.flow import Flow, Step, argument
from preflight.records.job import Job
from preflight.records.keys import START_METHODS
from preflight.records.machine import Machine
from preflight.records.source import Source
from preflight.records.spec import JobSpec, Origin, Setting

PYTHONS_DEFAULT, UNKNOWN = "default", "unknown"  # start methods, besides the three that have names
NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"  # makes is_available() safe before a fork

# device_count(), manual_seed() and empty_cache() are not here: they leave CUDA as it is.
_STARTS_CUDA = (
    r"torch\.cuda\.(init|is_available|current_device|set_device|get_device_\w+|synchronize|mem_get_info|"
    r"is_bf16_supported|(current|default)_stream|Stream|\w+Tensor)|.*\.cuda|import tinycudann"
)
_LIGHTNING = {"ddp_fork": "fork", "ddp_notebook": "fork", "ddp_spawn": "spawn"}


class _Start(NamedTuple):
    step: Step
    method: str
    ranks: ast.expr | None
    uses_cuda: bool  # the children are seen to
    after: Step | None = None  # the first step that touched CUDA before it


def read_processes(tree: ast.Module, text: str, file: str, job: JobSpec, scope: Scope) -> tuple[JobSpec, str | None]:
    """The settings that the script shows, and the line that touches CUDA before its ranks are forked."""
    variables = {**scope.inherited, **(job.value("launch.env") or {})}
    script = _Script(tree, asks_nvml=variables.get(NVML_CHECK) == "1" or NVML_CHECK in text)
    settings = script.loader_settings(file) | script.device_settings(file, text)
    start = next((start for start in script.starts if start.step.is_certain), next(iter(script.starts), None))
    is_launched = job.value("launch.launcher") not in (None, "none")
    # Under a launcher, a script's own way to start ranks is mostly a branch that is not taken.
    if not start or (is_launched and not (start.step.is_certain and start.method in ("fork", PYTHONS_DEFAULT))):
        return JobSpec(settings), None
    source = Source("script", file=file, line=start.step.node.lineno)
    is_certain = start.step.is_certain and (not start.after or (start.after.is_certain and start.uses_cuda))
    origin: Origin = "stated" if is_certain else "guessed"
    if count := script.count_of(start):
        settings["launch.nproc"] = Setting(count, "guessed", source)
    touch = start.after and f"{file}:{start.after.node.lineno}: {_shown(start.after)}"
    if start.method == UNKNOWN:
        return JobSpec(settings), None
    if start.method != PYTHONS_DEFAULT:
        settings["launch.start_method"] = Setting(start.method, origin, source)
        settings.setdefault("loader.start_method", Setting(start.method, origin, source.with_remark("as its ranks")))
        return JobSpec(settings), touch if start.method == "fork" else None

    def follow_python(job: Job, machine: Machine) -> Mapping[str, Setting]:
        from preflight.job.resolve import default_start_method

        return {
            "launch.start_method": Setting(
                default_start_method(machine), origin, source.with_remark("Python's default")
            )
        }

    return JobSpec(settings, rules=(follow_python,)), touch


def _shown(step: Step) -> str:
    return step.name if step.name.startswith("import ") else f"{step.name.lstrip('.')}()"


class _Script:
    def __init__(self, tree: ast.Module, asks_nvml: bool) -> None:
        self._flow = Flow(tree)
        self._asks_nvml = asks_nvml
        self._calls = [(node, self._flow.name(node.func)) for node in ast.walk(tree) if isinstance(node, ast.Call)]
        self._chosen: tuple[Step, str] | None = None  # by set_start_method
        self._uses_cuda: dict[str, bool] = {}
        self.starts: list[_Start] = []
        touch: Step | None = None
        for step in self._flow.steps(tree.body):
            if not isinstance(step.node, ast.Call) or self._touches_cuda(step):
                is_first = not touch or (step.is_certain and not touch.is_certain)
                touch = step if is_first and self._touches_cuda(step) else touch
            elif step.name.endswith("multiprocessing.set_start_method"):
                self._chosen = step, self._method(argument(step.node, "method", 0), UNKNOWN)
            elif start := self._start_of(step, step.node):
                self.starts.append(start._replace(after=touch))

    def _touches_cuda(self, step: Step) -> bool:
        if step.name == "torch.cuda.is_available":
            return not self._asks_nvml
        if re.fullmatch(_STARTS_CUDA, step.name):
            return True
        if not isinstance(step.node, ast.Call) or step.name == "torch.device":
            return False
        if step.name.endswith(".to"):
            return self._is_cuda_device(argument(step.node, "device", 0))
        return step.name.startswith("torch.") and self._is_cuda_device(argument(step.node, "device"))

    def _is_cuda_device(self, node: ast.expr | None) -> bool:
        node = self._flow.value(node)
        if isinstance(node, ast.Call) and self._flow.name(node.func) == "torch.device" and node.args:
            node = node.args[0]
        if isinstance(node, ast.JoinedStr) and node.values:
            node = node.values[0]
        return str(self._flow.constant(node)).startswith("cuda")

    def _method(self, node: ast.expr | None, otherwise: str) -> str:
        """From a name such as "spawn", or from `get_context("spawn")`."""
        node = self._flow.value(node)
        if isinstance(node, ast.Call) and self._flow.name(node.func).endswith(".get_context"):
            node = argument(node, "method", 0)
        method = self._flow.constant(node)
        return otherwise if node is None else str(method) if method in START_METHODS else UNKNOWN

    def _start_of(self, step: Step, call: ast.Call) -> _Start | None:
        name, count = step.name, argument(call, "nprocs", 2)
        worker = argument(call, "fn", 0)
        if re.fullmatch(r"torch\.multiprocessing\.(spawn\.)?spawn", name):
            return _Start(step, "spawn", count, self._child_uses_cuda(worker))
        if re.fullmatch(r"torch\.multiprocessing\.(spawn\.)?start_processes", name):
            method = self._method(argument(call, "start_method", 5), "spawn")
            return _Start(step, method, count, self._child_uses_cuda(worker))
        if name.endswith("notebook_launcher"):
            return _Start(step, "fork", argument(call, "num_processes", 2), uses_cuda=True)
        if (strategy := self._flow.constant(argument(call, "strategy"))) in _LIGHTNING:
            return _Start(step, _LIGHTNING[str(strategy)], argument(call, "devices"), uses_cuda=False)
        return self._process(step, call) if name.endswith(".Process") else None

    def _process(self, step: Step, call: ast.Call) -> _Start | None:
        """A `Process` is a rank if its function uses CUDA or takes a rank. Any other is a harmless helper."""
        worker = argument(call, "target", 1)
        function = self._flow.functions.get(self._flow.name(worker)) if worker else None
        parameters = " ".join(parameter.arg for parameter in function.args.args) if function else ""
        uses_cuda = self._child_uses_cuda(worker)
        if not uses_cuda and not re.search(r"rank|gpu", parameters):
            return None
        step_of_choice, method = self._chosen or (step, PYTHONS_DEFAULT)
        if step.name.endswith("multiprocessing.Process"):
            return _Start(
                step._replace(is_certain=step.is_certain and step_of_choice.is_certain), method, None, uses_cuda
            )
        context = call.func.value if isinstance(call.func, ast.Attribute) else None
        return _Start(step, self._method(context, method), None, uses_cuda)

    def _child_uses_cuda(self, worker: ast.expr | None) -> bool:
        name = self._flow.name(worker) if worker else ""
        if name in self._flow.functions and name not in self._uses_cuda:
            steps = self._flow.steps(self._flow.functions[name].body)
            self._uses_cuda[name] = any(self._needs_cuda(step) for step in steps)
        return self._uses_cuda.get(name, False)

    def _needs_cuda(self, step: Step) -> bool:
        if isinstance(step.node, ast.Call) and step.name.endswith("init_process_group"):
            return self._flow.constant(argument(step.node, "backend", 0)) == "nccl"
        return step.name != "torch.cuda.is_available" and self._touches_cuda(step)

    def count_of(self, start: _Start) -> int | str | None:
        node = self._flow.value(start.ranks)
        if isinstance(node, ast.Call) and self._flow.name(node.func) == "torch.cuda.device_count":
            return "auto"
        count = self._flow.constant(node)
        return count if type(count) is int and 0 < count < 2**16 else None

    def loader_settings(self, file: str) -> dict[str, Setting]:
        for call, name in self._calls:
            context = argument(call, "multiprocessing_context") if name.endswith("DataLoader") else None
            if (method := self._method(context, UNKNOWN)) != UNKNOWN:
                return {"loader.start_method": Setting(method, "stated", Source("script", file=file, line=call.lineno))}
        if not self._chosen or self._chosen[1] == UNKNOWN:
            return {}
        step, method = self._chosen
        origin: Origin = "stated" if step.is_certain else "guessed"
        return {"loader.start_method": Setting(method, origin, Source("script", file=file, line=step.node.lineno))}

    def device_settings(self, file: str, text: str) -> dict[str, Setting]:
        """A script whose only backend is gloo, and that never mentions a GPU, trains on the CPU."""
        groups = [call for call, name in self._calls if name.endswith("init_process_group")]
        if not groups or any(self._flow.constant(argument(call, "backend", 0)) != "gloo" for call in groups):
            return {}
        source = Source("script", file=file, line=groups[0].lineno)
        settings = {"launch.backend": Setting("gloo", "stated", source)}
        if not re.search(r"cuda|gpu|\.to\(|accelerat|trainer", text, re.IGNORECASE):
            settings["launch.device"] = Setting("cpu", "guessed", source)
        return settings
