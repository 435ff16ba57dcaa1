"""Faults of the environment, messages of several lines, and hangs."""

import io
import json

import pytest

from preflight.explain.blocks import BLOCK_BYTES, read_blocks
from preflight.render.explanation import print_explanation
from tests.explain.logs import GPU_FULL, died, explained, first, ids, raised, steps

WINDOWS = r'"C:\env\lib\site-packages\torch\distributed\distributed_c10d.py", line 9, in _new_process_group_helper'
NO_NCCL = "RuntimeError: Distributed package doesn't have NCCL built in"
EXTENSIONS_ROOT = "Using /h/.cache/torch_extensions/py311_cu121 as PyTorch extensions root..."
MEMBER = "Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/4"

EXCEPTIONS = {
    "build": [
        "subprocess.CalledProcessError: Command '['/usr/bin/gcc', '/tmp/main.c']' returned non-zero exit status 1.",
        "subprocess.CalledProcessError: Command '['which', 'c++']' returned non-zero exit status 1.",
        r"subprocess.CalledProcessError: Command '['C:\\VS\\cl.EXE', 'main.c']' returned non-zero exit status 2.",
        "FileNotFoundError: [Errno 2] No such file or directory: '/usr/local/cuda/bin/nvcc'",
        "ImportError: /h/.cache/torch_extensions/py311_cu124/cpu_adam/cpu_adam.so: cannot open shared object file: No",
        "torch._inductor.exc.InvalidCxxCompiler: No working C++ compiler found in torch._inductor.config.cpp.cxx",
        "torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:\nRuntimeError: Failed to find C compiler.",
        "torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:\nCppCompileError: C++ compile error",
        "RuntimeError: Unable to JIT load the async_io op due to it not being compatible",
    ],
    "shadowed-library": [
        "ImportError: /env/nvidia/cusparse/lib/libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1, version",
        "ImportError: /env/torch/lib/libtorch_cuda.so: undefined symbol: ncclCommRegister",
        "OSError: /env/libcublas.so.11: symbol cublasLtGetStatusString version libcublasLt.so.11 not defined in file",
        "RuntimeError: cuDNN version incompatibility: PyTorch was compiled  against (8, 9, 2) but found runtime",
        "RuntimeError: cuDNN error: CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH",
    ],
    "system-library": [
        "ImportError: libGL.so.1: cannot open shared object file: No such file or directory",
        "OSError: libmpi.so.40: cannot open shared object file: No such file or directory",
        "RuntimeError: Failed to import a.b because of the following error:\nlibsox.so: cannot open shared object file",
        r'OSError: [WinError 126] The specified module could not be found. Error loading "C:\torch\lib\fbgemm.dll"',
        "ModuleNotFoundError: No module named '_bz2'",
    ],
    "abi": [
        "RuntimeError: Numpy is not available",
        "RuntimeError: \n        CUDA Setup failed despite GPU being available. Please run the following command",
        "AttributeError: /env/libbitsandbytes_cpu.so: undefined symbol: cquantize_blockwise_fp16_nf4",
        "NotImplementedError: No operator found for `attention` with inputs:\n" + "   key : shape=(1, 2)\n" * 6
        + "    xFormers wasn't build with CUDA support",
    ],
    "precision": [
        "ValueError: Your setup doesn't support bf16/gpu.",
        "RuntimeError: Current CUDA Device does not support bfloat16. Please switch dtype to float16.",
        "ValueError: --tf32 requires Ampere or a newer GPU arch, cuda>=11 and torch>=1.7",
        "ValueError: Attempting to unscale FP16 gradients.",
        "RuntimeError: \"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'",
        "RuntimeError: expected scalar type Half but found Float",
        "RuntimeError: expected mat1 and mat2 to have the same dtype, but got: float != c10::BFloat16",
        "RuntimeError: Input type (torch.cuda.HalfTensor) and weight type (torch.cuda.FloatTensor) should be the same",
        "Exception: Current loss scale already at minimum - cannot decrease scale anymore. Exiting run.",
    ],
    "main-guard": ["RuntimeError: \n        An attempt has been made to start a new process before the"],
    "damaged-weights": [
        "safetensors_rust.SafetensorError: Error while deserializing header: MetadataIncompleteBuffer",
        "_pickle.UnpicklingError: invalid load key, 'v'.",
        "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory",
    ],
    "windows-distributed": [
        "torch.distributed.DistStoreError: use_libuv was requested but PyTorch was built without libuv support",
        "RuntimeError: makeDeviceForHostname(): unsupported gloo device",
    ],
    "no-kernel-image": ["RuntimeError: FlashAttention only supports Ampere GPUs or newer."],
    "gpu-fault": ["RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"],
    "host-oom": ['OSError: [WinError 1455] The paging file is too small. Error loading "C:\\cudnn64_8.dll"'],
    "python-error": [
        "RuntimeError: expected scalar type Long but found Float",
        "RuntimeError: Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the same",
        "subprocess.CalledProcessError: Command '['./fetch_acc', 'x']' returned non-zero exit status 1.",
    ],
}  # fmt: skip


@pytest.mark.parametrize(("id", "exception"), [(id, text) for id, texts in EXCEPTIONS.items() for text in texts])
def test_an_exception_is_named(id, exception):
    assert ids(raised(exception)) == [id]
    assert ids(steps(), raised(exception, rank=1), died(1, 1, closed=[0])) == [id]


@pytest.mark.parametrize(
    ("exception", "frame", "id"),
    [
        (NO_NCCL, WINDOWS, "windows-distributed"),
        (NO_NCCL, '"/env/torch/distributed/distributed_c10d.py", line 9, in _new_process_group_helper', "driver"),
        ("EOFError: Ran out of input", '"/env/torch/serialization.py", line 9, in _legacy_load', "damaged-weights"),
        ("IndexError: list index out of range", '"/env/torch/utils/cpp_extension.py", line 9, in _flags', "build"),
        ("KeyboardInterrupt", '"/env/torch/utils/file_baton.py", line 42, in wait', "stale-lock"),
        ("KeyboardInterrupt", '"/env/torch/distributed/rendezvous.py", line 9, in _create_c10d_store', "rendezvous"),
    ],
)
def test_the_innermost_frame_decides(exception, frame, id):
    assert ids(raised(exception, inner=frame)) == [id]


@pytest.mark.parametrize(
    "noise",
    [
        "/usr/bin/ld: cannot find -laio: No such file or directory\ncollect2: error: ld returned 1 exit status",
        "/env/bitsandbytes/libbitsandbytes_cpu.so: undefined symbol: cadam32bit_grad_fp32",
        "A module that was compiled using NumPy 1.x cannot be run in",
        "Could not find plugin libfoo.so: cannot open shared object file",
        "This GPU does not support bf16, so fp16 is used",
        raised("ImportError: libsox.so: cannot open shared object file", top="_load_optional"),
    ],
)
def test_a_complaint_at_start_up_does_not_take_the_blame_for_a_bug(noise):
    assert ids(noise, raised("KeyError: 'label'")) == ["python-error"]


@pytest.mark.parametrize(
    ("exception", "summary"),
    [
        ("ModuleNotFoundError: No module named 'timm'", "a package is missing"),
        ("ImportError: cannot import name 'A' from 'b' (/env/site-packages/b.py)", "the installed versions"),
        ("AttributeError: module 'numpy' has no attribute 'float'.", "the installed versions"),
        ("OSError: You are trying to access a gated repo.", "the Hub refused"),
        ("ImportError: \nLlamaTokenizer requires the SentencePiece library", "an import failed"),
        ("AssertionError: Check batch related parameters. train_batch_size is not equal", "the framework refuses"),
    ],
)
def test_an_exception_that_is_no_bug_is_not_called_one(exception, summary):
    cause = first(raised(exception))
    assert cause.id == "python-error" and cause.summary.startswith(summary)
    assert "correct the script" not in cause.fixes[0].text


@pytest.mark.parametrize("rank", [None, 3])
def test_a_message_that_starts_on_a_later_line(rank):
    cause = first(raised("ValueError: \n\n    the folder holds no images\n    see the manual", rank))
    assert cause.summary == "ValueError: the folder holds no images"


@pytest.mark.parametrize(
    ("ending", "id"),
    [
        (EXTENSIONS_ROOT, "stale-lock"),
        ("Still waiting to acquire lock on /nfs/hub/.locks/a.lock", "stale-lock"),
        (f"{MEMBER}\nGPU available: True (cuda), used: True", "rendezvous"),
        (f"{MEMBER}\n-----\nAll distributed processes registered. Starting with 4 processes\n-----", "nccl"),
        ("n1:7:9 [0] NCCL INFO comm 0x5 rank 0 nranks 2 cudaDev 0 - Init COMPLETE", "nccl"),
    ],
)
def test_a_log_that_stops_where_jobs_hang(ending, id):
    out_of_time = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-02T03:04:05 DUE TO TIME LIMIT ***"
    assert ids("starting", ending) == [id]
    assert ids(ending, out_of_time) == [id, "time-limit"]
    assert ids(ending, raised("KeyboardInterrupt")) == [id, "terminated"]
    assert ids(ending, steps(), out_of_time) == ["time-limit"]
    assert ids(ending, "Loading extension module fused_adam...") == []
    assert ids(ending, raised(GPU_FULL)) == ["gpu-oom"]


@pytest.mark.parametrize(
    ("last", "doing"), [("Loading dataset from /data", "loading data"), ("step 366/903 | loss 1.5", "training")]
)
def test_any_other_log_says_where_it_stops(last, doing):
    shown = {format: io.StringIO() for format in ("table", "json", "markdown")}
    for format, stream in shown.items():
        print_explanation(explained("starting", last), stream, format)
        assert last in stream.getvalue()
    assert json.loads(shown["json"].getvalue())["stopped_at"] == {"line": 2, "text": last, "doing": doing}
    assert explained(last, "Training complete").stopped_at is None


def test_little_of_an_unbroken_line_is_read_and_a_failure_in_it_is_found():
    filler = b"0.123, " * (2 * BLOCK_BYTES)
    assert ids(filler + b" " + GPU_FULL.encode() + b" " + filler) == ["gpu-oom"]
    assert sum(map(len, read_blocks(io.BytesIO(b"KeyError: 1 " * (2 * BLOCK_BYTES))))) < 2 * BLOCK_BYTES
