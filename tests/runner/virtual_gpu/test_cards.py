"""The machine that a script sees, and its memory."""

import ctypes
import os
import resource

import pytest
import torch

from preflight.records.gpu import Gpu
from preflight.records.units import GiB, MiB
from preflight.runner.agent.observers.gpu import peak
from preflight.runner.agent.substitutes import device
from tests.runner.virtual_gpu.harness import on_virtual_gpu

SMALL = [Gpu(name="Small", memory=4 * GiB + 768 * MiB, capability="8.6")]
ALLOCATORS = ["", "expandable_segments:True", "max_split_size_mb:128"]


def take(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def ran_out_uncaught():
    return device.report().ran_out and not device.report().catches_out_of_memory


@on_virtual_gpu("H100:8")
def test_the_script_sees_the_cards():
    assert device.is_present()
    assert torch.cuda.device_count() == 8
    assert not torch.cuda.is_initialized()
    card = torch.cuda.get_device_properties(7)
    assert (card.name, card.major, card.minor) == ("NVIDIA H100 80GB HBM3", 9, 0)
    assert (card.total_memory, card.multi_processor_count) == (81079 * MiB, 132)
    assert torch.cuda.mem_get_info() == ((81079 - 768) * MiB, 81079 * MiB)


@on_virtual_gpu("T4")
def test_an_old_card_has_no_native_bfloat16():
    assert not torch.cuda.is_bf16_supported(including_emulation=False)


@on_virtual_gpu([Gpu(name=name, memory=8 * GiB) for name in "ABC"], CUDA_VISIBLE_DEVICES="2,0")
def test_visible_devices_are_honoured():
    assert [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())] == ["C", "A"]


@on_virtual_gpu(CUDA_VISIBLE_DEVICES="")
def test_no_visible_device_is_no_gpu():
    assert not torch.cuda.is_available()


@on_virtual_gpu(PREFLIGHT_CPUS="96")
def test_python_sees_the_targets_cpus():
    assert os.cpu_count() == len(os.sched_getaffinity(0)) == 96


@on_virtual_gpu()
def test_the_cards_memory_costs_no_ram():
    source = take(MiB).cpu()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    held = [torch.ones(GiB, device="cuda") for _ in range(15)] + [source.cuda() for _ in range(500)]
    assert torch.cuda.memory_allocated() == sum(tensor.nbytes for tensor in held)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before < 100 * MiB


@pytest.mark.parametrize("settings", ALLOCATORS)
@on_virtual_gpu(SMALL)
def test_a_full_card_frees_its_cache_and_has_not_run_out(settings):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
    for size in (1, 2, 3, 3.5):
        take(int(size * GiB))
    assert not device.report().ran_out
    assert peak.report().reserved <= 4 * GiB


@pytest.mark.parametrize("settings", ALLOCATORS)
@on_virtual_gpu(SMALL)
def test_a_run_carries_on_past_the_cards_size_and_reports_its_need(settings):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
    held = [take(3 * GiB) for _ in range(3)]
    assert peak.report().reserved == pytest.approx(len(held) * 3 * GiB, rel=0.01)
    assert ran_out_uncaught()
    assert "test_cards.py:" in device.report().ran_out_at


@on_virtual_gpu(SMALL)
def test_a_script_that_expects_to_run_out_is_noticed():
    try:
        take(8 * GiB)
    except torch.cuda.OutOfMemoryError:
        take(GiB)
    assert device.report().catches_out_of_memory


@on_virtual_gpu([Gpu(name="Busy", memory=8 * GiB, free=2 * GiB)])
def test_other_processes_leave_less():
    take(2 * GiB)
    assert device.report().ran_out


@on_virtual_gpu()
def test_pinned_and_managed_memory_is_the_hosts():
    pinned = torch.empty(256 * MiB, dtype=torch.uint8, pin_memory=True)
    assert pinned.is_pinned() and not torch.empty(8).is_pinned()
    ctypes.CDLL(None).cudaMallocManaged(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(GiB), 1)
    assert device.report().host_bytes == GiB + 256 * MiB
    pinned.fill_(1)  # it now shows in the process's own RAM
    assert device.report().host_bytes == GiB
    assert torch.cuda.memory_reserved() == 0


@on_virtual_gpu(fault="the virtual GPU does not answer cudaIpcGetMemHandle")
def test_an_unanswered_call_is_named():
    take(8).untyped_storage()._share_cuda_()


@on_virtual_gpu(fault="the process crashed in libc.so.6 while it ran on the virtual GPU")
def test_a_crash_is_named():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(take(8).data_ptr())
