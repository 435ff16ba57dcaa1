"""GPUs and their driver."""

import os
import sys

from preflight.machine.nvidia.child import ANSWER_SECONDS, Answers, Survey
from preflight.machine.nvidia.gpus import gpu_from
from preflight.machine.nvidia.libraries import find_libraries
from preflight.machine.nvidia.system import Cards, find_cards, jetson_model
from preflight.machine.target import Target
from preflight.records.gpu import DRIVER_LIBRARIES, LIBCUDA, Driver, Gpu

_INIT_ERRORS = {
    4: ("blocked", "NVML: insufficient permissions"),
    9: ("unloaded", "NVML: driver not loaded"),
    12: ("missing", "libnvidia-ml.so.1 was not found"),
    15: ("lost", "NVML: a GPU is lost"),
    17: ("blocked", "NVML: GPU access blocked by the operating system"),
    18: ("mismatch", "NVML: driver/library version mismatch"),
}


def probe_nvidia(
    target: Target, seconds: float = ANSWER_SECONDS, survey: Survey | None = None
) -> tuple[tuple[Gpu, ...] | None, Driver, str | None]:
    """The GPUs, the driver, and the maker of any other accelerator."""
    if not target.reads_gpus:
        return None, Driver(), None
    answers = (survey or Survey(target.environ)).answers(seconds)
    libraries = _libraries(target, answers)
    problem, detail = _problem(answers)
    gpus: tuple[Gpu, ...] | None = None
    if "count" in answers.system:
        found = (answers.gpus.get(number, {}) for number in range(answers.system["count"]))
        gpus = tuple(gpu_from(one, target) for one in found if not one.get("hidden"))  # CUDA does not count those
    elif problem in ("missing", "unloaded") and (board := jetson_model(target)):
        gpus, problem, detail = (Gpu(name=board, unified=True),), None, None
    elif problem == "missing" and LIBCUDA in (libraries or ()):
        problem = "unreadable"  # CUDA may work: a container can have it without NVML
    elif problem in ("missing", "unloaded"):
        gpus = ()
    cards = Cards(0, None) if gpus else find_cards(target)
    version = answers.system.get("libcuda") or answers.system.get("cuda")
    driver = Driver(
        version=answers.system.get("driver"),
        cuda=f"{version // 1000}.{version % 1000 // 10}" if version else None,
        libraries=None if libraries is None else tuple(libraries),
        compat=_is_compat((libraries or {}).get(LIBCUDA)) or None,
        problem=problem,
        problem_detail=detail,
        is_slow=answers.is_slow or None,
        cards=cards.nvidia or None,
    )
    return gpus, driver, cards.other_maker if gpus == () else None


def _problem(answers: Answers) -> tuple[str | None, str | None]:
    if error := answers.system.get("error"):
        return _INIT_ERRORS.get(error, ("unreadable", f"NVML could not start: error {error}"))
    return answers.problem, answers.detail


def _libraries(target: Target, answers: Answers) -> dict[str, str] | None:
    if sys.platform != "linux":
        return None
    found = find_libraries([*DRIVER_LIBRARIES, *(target.spec.value("requires.libraries") or ())], target)
    if "libcuda" in answers.system:  # NVML has just loaded it, wherever it lies
        found.setdefault(LIBCUDA, "")
    return found


def _is_compat(libcuda: str | None) -> bool:
    """NVIDIA's package keeps it in a folder named `compat`, and conda's in `cuda-compat`."""
    if not libcuda:
        return False
    folders = os.path.realpath(libcuda).split(os.sep)[:-1]
    return any(name == "compat" or name.startswith("cuda-compat") for name in folders)
