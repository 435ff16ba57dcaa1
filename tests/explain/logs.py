"""Pieces of logs, in the shapes that Python and the launchers print."""

import io

from preflight.explain import explain_log

PEER_GONE = (
    "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:411"
)
GPU_FULL = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 39 GiB"
)


def explained(*parts):
    data = b"".join(part if isinstance(part, bytes) else part.encode() + b"\n" for part in parts)
    return explain_log(io.BytesIO(data))


def ids(*parts):
    return [cause.id for cause in explained(*parts).causes]


def first(*parts):
    return explained(*parts).causes[0]


def raised(exception, rank=None, top="<module>", inner='"/src/model.py", line 40, in run'):
    lines = [
        "Traceback (most recent call last):",
        f'  File "/src/train.py", line 9, in {top}',
        "    main()",
        f"  File {inner}",
        "    out = layer(x)",
        "          ^^^^^^^^",
        *exception.split("\n"),
    ]
    return "\n".join(line if rank is None else f"[rank{rank}]: {line}" for line in lines)


def steps(count=5, start=0):
    return "\n".join(f"step {number} | loss {9 / (number + 1):.3f}" for number in range(start, start + count))


def failed(code, rank=0, closed=()):
    prefix = "0312 10:00:00.000 7 torch/distributed/elastic/multiprocessing/api.py:869]"
    closings = [f"W{prefix} Sending process {100 + other} closing signal SIGTERM" for other in closed]
    report = f"E{prefix} failed (exitcode: {code}) local_rank: {rank} (pid: {100 + rank}) of binary: /env/bin/python"
    return "\n".join([*closings, report])


def table(*entries, host="gpu07", first_rank=0):
    """Of (local rank, exit code), the root cause last."""
    lines = [raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "), "train.py FAILED"]
    for rank, code in entries:
        lines += [
            f"  host      : {host}",
            f"  rank      : {first_rank + rank} (local_rank: {rank})",
            f"  exitcode  : {code} (pid: {100 + rank})",
            "  error_file: <N/A>",
        ]
    return "\n".join(lines)


def died(code, rank=0, closed=(), **options):
    return failed(code, rank, closed) + "\n" + table(*((other, -15) for other in closed), (rank, code), **options)
