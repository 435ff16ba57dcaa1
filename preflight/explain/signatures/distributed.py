"""Ranks that cannot start or meet, or that lose each other, and the schedulers above them."""

from preflight.explain.signatures.signature import EARLIER_FAILURE, Signature, Weight, check_with
from preflight.records.result import Fix

_NCCL_DEBUG = Fix("run it again with NCCL's own account of the error", paste="export NCCL_DEBUG=INFO")
_NCCL_TEST = Fix("test NCCL's settings and a real all-reduce", paste="preflight --live -- YOUR LAUNCH COMMAND")
_NO_WINDOWS_RANKS = Fix("train on one GPU without a launcher, or under WSL")
RESUME = Fix("save checkpoints more often, and resume from the last one")

SIGNATURES = (
    Signature(
        "python-error",
        "the script does not take the rank as the launcher passes it",
        (r"error: unrecognized arguments: .{0,400}--local[-_]rank",),
        (Fix('launch with torchrun, and read the rank from os.environ["LOCAL_RANK"]'),),
    ),
    Signature(
        "python-error",
        "the script refused its arguments",
        (r"\.py: error: \w",),
        (Fix("correct them; the script's own go after its name, and the launcher's before it"),),
    ),
    Signature(
        "python-error",
        "Python did not find the script",
        (r": can't open file '", r": No module named [\w.]+$", r": Error while finding module specification for"),
        (Fix("check its path on every node, the working directory, and which Python runs it"),),
    ),
    Signature(
        "exit-code",
        "the shell did not find the launcher",
        tuple(
            f"{name}: (?:command )?not found" for name in ("python", "python3", "torchrun", "accelerate", "deepspeed")
        ),
        (Fix("activate the job's environment before the launch, on every node"),),
        weight=Weight.VAGUE,
    ),
    Signature(
        "exit-code",
        "the job script has DOS line ends",
        (r"\$'\\r': command not found", r"\^M: bad interpreter", r"Batch script contains DOS line breaks"),
        (Fix("convert them", paste="sed -i 's/\\r$//' YOUR_SCRIPT.sh"),),
        weight=Weight.VAGUE,
    ),
    Signature(
        "scheduler",
        "Slurm refused the request",
        (r"Batch job submission failed: ", r"srun: error: Unable to (?:create|allocate) "),
        (Fix("compare the request with the nodes and limits", paste="preflight --config YOUR_JOB.sbatch"),),
    ),
    Signature(
        "windows-distributed",
        "torch has no NCCL on Windows",
        (r"Distributed package doesn't have NCCL built",),
        (Fix("use gloo", paste='init_process_group("gloo")'), _NO_WINDOWS_RANKS),
    ),
    Signature(
        "windows-distributed",
        "torch has no libuv on Windows",
        (r"use_libuv was requested but PyTorch was buil",),
        (Fix("do without it; torchrun may not heed this", paste="set USE_LIBUV=0"), _NO_WINDOWS_RANKS),
    ),
    Signature(
        "windows-distributed",
        "the ranks cannot connect on Windows",
        (r"unsupported gloo device", r"system error: 10049 ", r"No rendezvous handler for (?:env|tcp)://"),
        (Fix("meet on the loopback address", paste="set MASTER_ADDR=127.0.0.1"), _NO_WINDOWS_RANKS),
        "likely",
        only_raised=True,  # a first try at another of the host's names fails harmlessly
    ),
    Signature(
        "port-in-use",
        "another process holds the port where the ranks meet",
        (
            r"ddress already in use",
            r"EADDRINUSE",
            r"The server socket has failed to listen on any",
            r"Only one usage of each socket address",
        ),
        (
            Fix(
                "use another port; on one node, --standalone takes a free one", paste="torchrun --master-port 29501 ..."
            ),
            Fix("end what holds it, if that is a run of yours that hangs", paste="ss -ltnp"),
        ),
    ),
    Signature(
        "nccl",
        "two ranks were given the same GPU",
        (r"Duplicate GPU detected",),
        (
            Fix("launch no more ranks than there are GPUs", paste="--nproc-per-node=gpu"),
            Fix("give each rank its own, first of all", paste='torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'),
        ),
    ),
    Signature(
        "nccl",
        "NCCL found no network interface to use",
        (r"no socket interface found", r"No socket interfaces? found", r"no usable listening interface"),
        (Fix("let NCCL choose", paste="unset NCCL_SOCKET_IFNAME"), check_with("dist.nccl", "see which are up")),
    ),
    Signature(
        "nccl",
        "NCCL could not lock memory for InfiniBand",
        (r"Call to ibv_(?:reg_mr|create_cq|create_qp)\w* failed",),
        (Fix("lift the limit; in Docker, with --ulimit memlock=-1", paste="ulimit -l unlimited"), _NCCL_DEBUG),
        "likely",
    ),
    Signature(
        "nccl",
        "these GPUs cannot reach each other directly",
        (r"peer access is not supported between", r"series doesn't support faster communication"),
        (Fix("turn peer-to-peer off", paste="export NCCL_P2P_DISABLE=1"),),
    ),
    Signature(
        "nccl",
        "a collective timed out: some rank never joined it",
        (
            r"Watchdog caught collective operation timeout",
            r"NCCL watchdog got stuck",
            r"Some NCCL operations have failed or timed out",
            r"Heartbeat monitor timed out",
        ),
        (
            EARLIER_FAILURE,
            Fix(
                "find the rank that does other work, or runs out of data", paste="export TORCH_DISTRIBUTED_DEBUG=DETAIL"
            ),
            _NCCL_TEST,
        ),
        "likely",
        Weight.VAGUE,
    ),
    Signature(
        "nccl",
        "NCCL lost another rank, or the network to it",
        (
            r"ncclRemoteError",
            r"remote process exit",
            r"NCCL communicator was aborted",
            r"retrieving ncclUniqueId from",
            r"NET/IB ?: Got completion",
        ),
        (EARLIER_FAILURE, _NCCL_DEBUG),
        "possible",
        Weight.ECHO,
    ),
    Signature(
        "nccl",
        "NCCL failed",
        (
            r"nccl(?:System|Internal|UnhandledCuda)Error",
            r"ncclInvalid(?:Usage|Argument)",
            r"NCCL [Ee]rror(?: in|:| \d)",
        ),
        (_NCCL_DEBUG, _NCCL_TEST),
        "likely",
        Weight.VAGUE,
    ),
    Signature(
        "rendezvous",
        "gloo found no network interface to use",
        (r"Unable to find address for: ",),
        (Fix("let gloo choose", paste="unset GLOO_SOCKET_IFNAME"),),
    ),
    Signature(
        "rendezvous",
        "the script was started without its launcher",
        (r"env:// rendezvous: environment variable \w+ expected",),
        (Fix("start it with torchrun", paste="torchrun --nproc-per-node=gpu YOUR_SCRIPT.py"),),
    ),
    Signature(
        "rendezvous",
        "the ranks never all met",
        (
            r"RendezvousTimeoutError(?::|$)",
            r"client socket has (?:timed out|failed to connect to any)",
            r"Timed out after \d+ seconds waiting for clients",
            r"Timed out initializing process group",
            r"connectFullMesh failed",
            r"Error: (?:Socket Timeout|wait timeout|connect\(\) timed out)",
        ),
        (
            Fix("start every node with the same --nnodes, address and port, and open that port between them"),
            EARLIER_FAILURE,
        ),
        "likely",
        Weight.VAGUE,
    ),
    Signature(
        "peer-lost",
        "another rank died or hung, and this log does not say why",
        (
            r"Connection closed by (?:remote )?peer",
            r"gloo/transport/.{0,160}(?:Connection reset|Broken pipe|Timed out|Socket|Read error)",
            r"RuntimeError: (?:Connection reset by peer|Broken pipe)",
            r"DistNetworkError: ",
            r"DistStoreError: ",
            r"RendezvousConnectionError(?::|$)",
            r"RendezvousClosedError(?::|$)",
            r"failed to pass monitoredBarrier",
        ),
        (EARLIER_FAILURE,),
        "likely",
        Weight.ECHO,
    ),
    Signature(
        "time-limit",
        "the job reached its time limit",
        (r"DUE TO TIME LIMIT", r"DeadlineExceeded(?:\s|$)", r"active longer than specified deadline", r"TERM_RUNLIMIT"),
        (Fix("ask for more time: #SBATCH --time, or activeDeadlineSeconds in Kubernetes"), RESUME),
    ),
    Signature(
        "terminated",
        "the scheduler took the node away",
        (
            r"DUE TO (?:PREEMPTION|NODE FAILURE|JOB REQUEUE)",
            r"Node failure on ",
            r"Preempted (?:by|in order to)",
            r"terminated in response to imminent node shutdown",
        ),
        (RESUME,),
    ),
    Signature(
        "terminated",
        "Kubernetes stopped the pod",
        (r"Reason: +Evicted", r"failed liveness probe"),
        (Fix("see why, in its events", paste="kubectl describe pod POD"), RESUME),
        weight=Weight.VAGUE,
    ),
)
