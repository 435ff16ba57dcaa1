"""The commands that install a torch, or a driver, that suits the machine."""

import shlex
from typing import NamedTuple

from preflight import Context, Fix, release

from .gpus import capabilities, in_use
from .targets import driver_cuda, first_branch, number_of

COMPANIONS = ("torchaudio", "torchvision")  # each release is built for one release of torch

_INDEX = "https://download.pytorch.org/whl"


class Flavour(NamedTuple):
    """One CUDA build of torch's official wheels."""

    cuda: str
    oldest: int  # compute capabilities that its newest wheel runs on
    newest: int


# Official Linux wheels, those with the newest torch first. For advice only: verdicts come from the installed binary.
_FLAVOURS = (Flavour("13.0", 75, 129), Flavour("12.6", 50, 99), Flavour("12.8", 75, 129), Flavour("11.8", 37, 99))


def pip(ctx: Context) -> str:
    """Return the command that runs pip in the job's interpreter."""
    return f"{shlex.quote(ctx.machine.python.path or 'python')} -m pip"


def install_torch(ctx: Context) -> list[Fix]:
    """The wheel for these GPUs and this driver; where the driver rules them all out, the newer driver too."""
    numbers = [number_of(capability) for capability in capabilities(in_use(ctx))]
    if any(gpu.unified and gpu.capability != "12.1" for _, gpu in in_use(ctx)):
        return [Fix("install NVIDIA's torch wheel for this board's JetPack")]
    suitable = [one for one in _FLAVOURS if all(one.oldest <= number <= one.newest for number in numbers)]
    if not suitable:
        return [Fix("install a nightly torch, or build it with TORCH_CUDA_ARCH_LIST set for these GPUs")]
    present = release(driver_cuda(ctx.machine.driver))[:1]
    usable = [one for one in suitable if not present or release(one.cuda)[:1] <= present]
    cuda = (usable or suitable)[0].cuda
    text = f"install torch for CUDA {cuda}" + ("" if usable else f", and a driver {first_branch(cuda)}")
    again = " --force-reinstall" if ctx.machine.torch.installed is not False else ""
    names = " ".join(["torch", *(one.name for one in ctx.machine.extensions or () if one.name in COMPANIONS)])
    return [Fix(text, paste=f"{pip(ctx)} install{again} {names} --index-url {_INDEX}/cu{cuda.replace('.', '')}")]


def install_companion(ctx: Context, name: str) -> Fix:
    """pip picks the release that asks for this torch, once torch is pinned."""
    torch, text = ctx.machine.torch, f"install the {name} that is made for this torch"
    if not release(torch.version) or not (torch.cuda or torch.flavour == "cpu"):
        return Fix(text)
    flavour = f"cu{torch.cuda.replace('.', '')}" if torch.cuda else "cpu"
    pinned = "torch==" + ".".join(map(str, release(torch.version)))
    install = f"{pip(ctx)} install {name} {pinned} --index-url {shlex.quote(f'{_INDEX}/{flavour}')}"
    return Fix(text, paste=f"{pip(ctx)} uninstall -y {name}\n{install}")


def update_driver(ctx: Context, cuda: str | None) -> Fix:
    """Return the fix that installs a driver for this version of CUDA."""
    if ctx.machine.wsl:
        return Fix(f"update Windows' NVIDIA driver to {first_branch(cuda)}; install none inside WSL")
    whose = "the host's" if ctx.machine.runtime in ("docker", "kubernetes") else "the"
    return Fix(f"update {whose} NVIDIA driver to {first_branch(cuda)}")


def name_the_interpreter(ctx: Context) -> list[Fix]:
    """Suggest --python, where the job's interpreter was only guessed."""
    guessed = Fix("if the job runs in another environment, name it", paste="preflight --python .venv/bin/python ...")
    return [guessed] if ctx.machine.python.guessed else []


def reach_the_gpus(ctx: Context) -> list[Fix]:
    """For a machine that shows no GPU at all."""
    machine = ctx.machine
    if machine.runtime == "docker":
        return [Fix("start the container with the GPUs", paste="docker run --gpus all ...")]
    if machine.runtime == "kubernetes":
        return [Fix("ask for GPUs", paste=f"resources: {{limits: {{nvidia.com/gpu: {ctx.job.launch.nproc}}}}}")]
    if machine.runtime == "slurm":
        return [Fix("ask Slurm for GPUs", paste=f"#SBATCH --gpus-per-node={ctx.job.launch.nproc}")]
    if machine.wsl:
        return [Fix("install NVIDIA's driver in Windows, and none inside WSL; then run `wsl --shutdown`")]
    if machine.driver.problem == "unloaded":
        return [Fix("load the driver; if that fails, reinstall it for this kernel", paste="sudo modprobe nvidia")]
    if machine.driver.cards:
        return [Fix("install NVIDIA's driver, and reboot")]
    return [Fix("judge the machine that has the GPUs: `preflight snapshot` there, and --machine here")]
