"""Where jobs wait for ever. A hang prints no error, so it shows in where the log ends, or where Ctrl-C found it."""

from preflight.explain.signatures.signature import Signature, check_with
from preflight.records.result import Fix

WHERE_IT_WAITS = Fix("if it hangs, see where each rank waits", paste="py-spy dump --pid PID")

_UNLOCK = (
    Fix("if no compiler is running, remove the lock", paste="find ~/.cache/torch_extensions -name lock -delete"),
    check_with("cuda.jit", "list the locks that no process holds"),
)
_MEET = (
    Fix("start as many ranks as the job expects, on every node, with one address and port that all can reach"),
    check_with("dist", "compare the launch with the allocation"),
)

# Each counts only as the last that the job printed.
LAST_WORDS = (
    Signature(
        "stale-lock",
        "the log stops where torch waits for an extension's lock, which a killed build leaves behind",
        (
            r"as PyTorch extensions root\.\.\.",
            r"Lock file exists in build directory",
            r"Setting up PyTorch plugin \S+\.\.\.$",
        ),
        _UNLOCK,
        "likely",
    ),
    Signature(
        "stale-lock",
        "the log stops where it waits for a file's lock",
        (r"waiting to acquire lock on", r"Lock \d+ not acquired on", r"Attempting to acquire lock"),
        (Fix("end the process that holds it, or remove the lock file; a cache on NFS may need a local disk"),),
        "likely",
    ),
    Signature(
        "nccl",
        "the log stops at the first collective, as when the GPUs or nodes cannot reach each other",
        (
            r"NCCL INFO (?:Channel|Connected all|Launch mode|Using network|.{0,200}Init (?:START|COMPLETE))",
            r"NCCL version \d",
            r"distributed processes registered",
            r"DDP processes registered",
            r"Completed store-based barrier",
        ),
        (
            Fix("try it without peer-to-peer", paste="export NCCL_P2P_DISABLE=1"),
            Fix("test NCCL's settings and a real all-reduce", paste="preflight --live -- YOUR LAUNCH COMMAND"),
            WHERE_IT_WAITS,
        ),
        "possible",
    ),
    Signature(
        "rendezvous",
        "the log stops while the ranks wait for each other",
        (
            r"nitializing (?:ddp|distributed|deepspeed distributed): GLOBAL_RANK",
            r"Waiting in store based barrier",
            r"Added key: store_based_barrier_key",
            r"Initializing TorchBackend in DeepSpeed",
            r"nitializing (?:torch distributed|(?:the )?process group)",
            r"distributed init \(rank \d",
            r"Rendezvous'ing worker group",
            r"waiting for clients",
        ),
        _MEET,
        "likely",
    ),
)

SIGNATURES = (
    Signature(
        "stale-lock",
        "it was waiting for an extension's lock, which a killed build leaves behind",
        (r"KeyboardInterrupt", r"Error: "),
        _UNLOCK,
        "likely",
        frame=r"file_baton\.py.{0,20} in wait",
    ),
    Signature(
        "stale-lock",
        "a file's lock was never released",
        (r"The file lock '.{0,400}' could not be acquired",),
        (Fix("end the process that holds it, or remove the lock file"),),
        only_raised=True,
    ),
    Signature(
        "rendezvous",
        "it was interrupted while the ranks waited for each other",
        (r"KeyboardInterrupt",),
        _MEET,
        "likely",
        frame=r"in (?:_create_c10d_store|_store_based_barrier|_\w+_rendezvous_handler)",
    ),
)
