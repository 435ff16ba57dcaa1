"""How the job is set up: its precision, its weights, and how it starts processes."""

from preflight.explain.signatures.signature import Signature, check_with
from preflight.records.result import Fix

_SETTINGS = check_with("job.settings", "see which settings this card and framework refuse")
_HALF = r"(?:c10::|struct c10::|torch\.(?:cuda\.)?|at::)?(?:Half|BFloat16|CUDABFloat16Type|b?float16)"
_FETCH_AGAIN = (
    Fix("fetch it again, and compare its size with the original's; a clone needs", paste="git lfs pull"),
    Fix("if the job saved it, resume from the checkpoint before: a full disk or a kill cut this one short"),
)

SIGNATURES = (
    Signature(
        "main-guard",
        "a new process ran the script's top level again",
        (r"to start a new process before the", r"has finished its bootstrapping phase"),
        (
            Fix("move the code that trains under a guard", paste='if __name__ == "__main__":\n    main()'),
            Fix("load data without workers: num_workers=0"),
        ),
    ),
    Signature(
        "precision",
        "this GPU does not support bf16 or tf32",
        (
            r"setup doesn't support bf16",
            r"does not support (?i:bfloat16|bf16)",
            r"bf16 mixed precision requires",
            r"loat16 is (?:only|not) supported (?:on|by|in)",
            r"tf32 requires Ampere",
            r"bf16' requires \.target sm_\d+",
            r"Type (?:bf16|fp16) is not supported",
            r"nsupported conversion from bf16",
        ),
        (Fix("train in fp16 or fp32, or on an Ampere or newer GPU; check too that torch sees the GPU"), _SETTINGS),
        only_raised=True,
    ),
    Signature(
        "precision",
        "this GPU does not support fp8",
        (r"fp8e4nv (?:data type is )?not supported", r"required for FP8 execution", r"_scaled_mm is only supported on"),
        (Fix("train in bf16, or on an Ada, Hopper or newer GPU"),),
    ),
    Signature(
        "precision",
        "the gradient scaler needs fp32 weights",
        (r"Attempting to unscale FP16 gradients", r"_check_and_unscale_cuda\\?\" not implemented for"),
        (Fix("keep the trained weights in fp32, or train in bf16, which needs no scaler"), _SETTINGS),
    ),
    Signature(
        "precision",
        "fp16 overflowed at every loss scale",
        (r"loss scale already at minimum", r"Minimum loss scale reached"),
        (Fix("train in bf16 or fp32, or lower the learning rate"),),
    ),
    Signature(
        "precision",
        "this precision cannot be used here",
        (
            r"FlashAttention only supports? fp16",
            r"Flash Attention 2(?:\.0)? only supports torch\.float16",
            r"16 mixed precision requires a GPU",
            r"recision training with AMP or APEX",
            r"not implemented for '(?:Half|BFloat16|Float8\w*)'",
            r"unsupported ScalarType BFloat16",
            r"CUBLAS_STATUS_NOT_SUPPORTED when calling .{0,300}CUDA_R_16BF",
            r"are unsafe to autocast",
            r"converted to type (?:at|c10)::Half without overflow",
            r"model is in b?float16 precision but you want to use",
            r"t most one of fp16 and bf16 can be True",
            r"fp16 modes cannot be simultaneously enabled",
        ),
        (Fix("use one precision for the model and the trainer, and check that the job is on a GPU"), _SETTINGS),
        only_raised=True,
    ),
    Signature(
        "precision",
        "tensors of two precisions met in one operation",
        (
            rf"xpected scalar type (?:{_HALF} but found (?:Float|{_HALF})|Float but found {_HALF})",
            rf"the same (?:d?type|scalar type)\b.{{0,100}}{_HALF}",
            rf"Input type \((?=.{{0,100}}{_HALF}).{{0,120}}should be the same",
            rf"Found dtype (?:{_HALF} but expected|Float but expected {_HALF})",
            rf"uniform dtype but got .{{0,30}}{_HALF}",
        ),
        (Fix("load every part of the model in one dtype, or run the forward pass under torch.autocast"),),
        "likely",
        only_raised=True,
    ),
    Signature(
        "damaged-weights",
        "a file of weights is cut short, or is not what its name says",
        (
            r"Error while deserializing header",
            r"PytorchStreamReader failed ",
            r"failed finding central directory",
            r"file not found: archive/data",
            r"invalid load key, ",
            r"pickle data was truncated",
            r"unexpected EOF, expected \d+ more bytes",
            r"Invalid magic number; corrupt file",
            r"storage has wrong (?:byte )?size",
            r"Unsupported operand \d+\b",
            r"cloned a repository without having git-lfs",
            r"Unable to load weights from (?:pytorch )?checkpoint",
            r"Consistency check failed: file should be of size",
            r"invalid hash value \(expected",
            r"checksum does not (?:not )?match",
            r"could not parse ModelProto",
            r"model_proto->ParseFromArray",
        ),
        _FETCH_AGAIN,
        only_raised=True,
    ),
    Signature(
        "damaged-weights",
        "a file of weights is empty or cut short",
        (r"EOFError", r"OSError: \[Errno 22\]", r"BadZipFile"),
        _FETCH_AGAIN,
        "likely",
        frame=r"torch[/\\](?:serialization|_weights_only_unpickler)\.py",
    ),
)
