"""How launchers, schedulers and shells report a process that ended, and what each signal and exit code means."""

import re
from typing import NamedTuple

from preflight.explain.signatures.distributed import RESUME
from preflight.explain.signatures.memory import LESS_RAM, LESS_SHM
from preflight.explain.signatures.signature import EARLIER_FAILURE, Signature, Weight
from preflight.records.result import Fix

# Linux's numbers, whatever system reads the log, and the words that a shell prints for them.
_SIGNALS = {
    1: ("SIGHUP", "Hangup"),
    2: ("SIGINT", "Interrupt"),
    4: ("SIGILL", "Illegal instruction"),
    6: ("SIGABRT", "Aborted"),
    7: ("SIGBUS", "Bus error"),
    8: ("SIGFPE", "Floating point exception"),
    9: ("SIGKILL", "Killed"),
    11: ("SIGSEGV", "Segmentation fault"),
    15: ("SIGTERM", "Terminated"),
    31: ("SIGSYS", "Bad system call"),
}
_NUMBERS = {name.lower(): number for number, names in _SIGNALS.items() for name in names}
_WINDOWS_CRASHES = (0xC0000005, 0xC00000FD)  # access violation, stack overflow


class ExitReport(NamedTuple):
    """A pattern with a `code` or a `signal` group, and perhaps `rank` and `pid`."""

    pattern: str
    kind: str
    after: str = ""  # what the text before it must hold


# A launcher that ends the other ranks names them: their signals are its own.
CLOSINGS = tuple(rf"{verb} process (\d{{1,9}})\b" for verb in ("Sending", "Terminating", "Closing", "to shutdown"))
TABLE_RANK = r"rank +: (\d{1,7}) \(local_rank"  # torchrun's table has the global rank above each exit code

FIRST = "first"  # a launcher names the first of its ranks to fail, and so ends an attempt
FINAL = "final"  # a process of the job is dead
LOOSE = "loose"  # something ended, but perhaps only a helper that the job can do without

_CODE = r"(?P<code>-?\d{1,10})\b"
_RANK, _PID = r"(?P<rank>\d{1,7})", r"(?P<pid>\d{1,9})"
_WORDS = "|".join(words for _, words in _SIGNALS.values())
_PROMPT = r"(?:^\s*|\d: +\d+ |^\s*\d+ |\]\+? *|\.\.\. ?|\d(?:Z|:) |\| )$"
_A_LAUNCH = r"Command '\[?'?\S{0,300}(?:python[\d.]*|torchrun|deepspeed|accelerate)['\s]"
_NO_HELPER = r"(?: \(core dumped\)|: \d+|$| {2,}| (?=python|torchrun))(?! *(?:nvidia-smi|tail|sleep|watch|tensorboard))"

REPORTS = (
    ExitReport(rf"failed \(exitcode: {_CODE}\)(?: local_rank: {_RANK}(?: \(pid: {_PID})?)?", FIRST),
    ExitReport(rf"exits with return code = {_CODE}", FIRST),
    ExitReport(rf"Child process with PID {_PID} terminated with code {_CODE}", FIRST),
    ExitReport(r"terminated with signal (?P<signal>SIG[A-Z0-9]+)", FINAL),
    ExitReport(rf"terminated with exit code {_CODE}", FINAL),
    ExitReport(r"died with <Signals\.(?P<signal>SIG[A-Z0-9]+)", FINAL),
    ExitReport(rf"returned non-zero exit status {_CODE}", FINAL, _A_LAUNCH),
    ExitReport(rf"exitcode *: *{_CODE} \(pid: {_PID}", FINAL),
    ExitReport(rf"Signal (?P<signal>\d{{1,2}}) \(SIG\w+\) received by PID {_PID}", FINAL),
    ExitReport(r"exited on signal (?P<signal>\d{1,2})\b", FINAL),
    ExitReport(rf"srun: error: \S+: tasks? [\d,-]+: (?:(?P<signal>{_WORDS})|Exited with exit code {_CODE})", FINAL),
    ExitReport(rf"Fatal Python error: (?P<signal>{_WORDS})", FINAL),
    ExitReport(r"Caught signal (?P<signal>\d{1,2}) \(", FINAL),
    ExitReport(r"Received (?:Signals\.)?(?P<signal>SIG[A-Z]+|\d{1,2}) death signal", FINAL),
    ExitReport(r"got signal: (?P<signal>\d{1,2})\b", FINAL),
    ExitReport(r"is killed by signal: (?P<signal>Segmentation fault|Illegal instruction|Aborted)", FINAL),
    ExitReport(rf"zsh: (?P<signal>(?i:{_WORDS}))", FINAL),
    *(ExitReport(f"{_SIGNALS[n][1]}{_NO_HELPER}", FINAL, _PROMPT) for n in (4, 6, 7, 8, 9, 11, 15)),
    *(ExitReport(rf"{_SIGNALS[n][1]} \(core dumped\)", FINAL) for n in (4, 6, 7, 8, 11)),
    ExitReport(rf"xit (?:[Cc]ode|status):? +{_CODE}", LOOSE),
    ExitReport(rf"xitCode\"?: +{_CODE}", LOOSE),
    ExitReport(rf"xited with (?:code|status):? {_CODE}", LOOSE),
    ExitReport(rf"Exited \({_CODE}\)", LOOSE),
)  # fmt: skip

_FAULTHANDLER = Fix("run it again to see the Python line that crashes", paste="export PYTHONFAULTHANDLER=1")
_LIVE = Fix("try torch and each extension on their own", paste="preflight --live -- YOUR LAUNCH COMMAND")
_WHO = Fix("ask what sent it: scancel, docker stop, a deleted pod, a timeout, or earlyoom when RAM is short")

KILLED = Signature("host-oom", "killed by SIGKILL, as when RAM runs out", (), LESS_RAM, "likely")
SEGFAULT = Signature("segfault", "native code crashed with a segmentation fault", (), (_FAULTHANDLER, _LIVE))
CANCELLED = Signature(
    "terminated", "Slurm cancelled the job", (r"CANCELLED AT \S+ \*\*\*",), (_WHO, RESUME), "certain", Weight.VAGUE
)
_BY_SIGNAL = {
    1: Signature(
        "terminated",
        "its terminal closed (SIGHUP)",
        (),
        (
            Fix(
                "start it in tmux or with setsid; nohup does not protect torchrun",
                paste="setsid torchrun ... >log 2>&1 &",
            ),
        ),
        weight=Weight.VAGUE,
    ),
    2: Signature("terminated", "it was interrupted (Ctrl-C)", (), (RESUME,), weight=Weight.VAGUE),
    4: Signature(
        "illegal-instruction",
        "a library needs instructions that this CPU lacks (SIGILL)",
        (),
        (Fix("build that library on this machine, or on the oldest node"), _FAULTHANDLER),
        "likely",
    ),
    6: Signature("aborted", "native code gave up (SIGABRT)", (), (_FAULTHANDLER, _LIVE), weight=Weight.ECHO),
    7: Signature("shm", "a bus error (SIGBUS), as when /dev/shm is full", (), LESS_SHM, "likely"),
    8: Signature("aborted", "native code divided by zero (SIGFPE)", (), (_FAULTHANDLER, _LIVE)),
    9: KILLED,
    11: SEGFAULT,
    15: Signature(
        "terminated", "it was told to stop from outside (SIGTERM)", (), (_WHO, RESUME), "likely", Weight.VAGUE
    ),
    31: Signature(
        "terminated",
        "a sandbox forbade one of its system calls (SIGSYS)",
        (),
        (Fix("allow it in the seccomp profile"),),
    ),
}
INTERRUPTED = _BY_SIGNAL[2]


def meaning(match: re.Match[str]) -> Signature | None:
    """Say what a report's signal or exit code means. None is for a process that ended well."""
    groups = match.groupdict()
    if groups.get("code") is not None:
        return _of_code(int(groups["code"]))
    word = groups.get("signal") or re.split(r" \(|:|  | python| torchrun", match[0])[0].strip()
    number = int(word) if word.isdecimal() else _NUMBERS.get(word.lower(), 0)
    return _BY_SIGNAL.get(number) or _other_signal(word)


def _of_code(code: int) -> Signature | None:
    if code == 0:
        return None
    if code % 2**32 in _WINDOWS_CRASHES:
        return SEGFAULT
    if code < 0:
        return _BY_SIGNAL.get(-code) or _other_signal(str(-code))
    # A shell adds 128 to the signal, and `sys.exit(-9)` wraps round to 247. 255 and 254 are ordinary codes.
    if signature := _BY_SIGNAL.get(code - 128) or (code < 250 and _BY_SIGNAL.get(256 - code)):
        return signature
    fixes = (Fix("keep stderr in the log, where the reason is printed", paste="... >train.log 2>&1"), EARLIER_FAILURE)
    return Signature(
        "exit-code", f"it exited with code {code}, and this log does not say why", (), fixes, weight=Weight.BARE
    )


def _other_signal(name: str) -> Signature:
    return Signature("terminated", f"it was ended by signal {name}", (), (_WHO,), weight=Weight.VAGUE)
