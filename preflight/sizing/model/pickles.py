"""The outline of a pickle, read from its opcodes. Nothing is imported, called or built."""

import pickletools
import warnings
from typing import IO, Any

from preflight.records.units import MiB

MAX_PICKLE_BYTES = 64 * MiB  # tensor data lies outside the pickle
MAX_OPCODES = 1_500_000  # a tensor takes about 35
MAX_NAME_LENGTH = 300

_IMPORTING = ("GLOBAL", "STACK_GLOBAL")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}


class Pickled:
    """A container, a class, or the call that would have made an object."""

    __slots__ = ("arguments", "children", "name")

    def __init__(self, name: str = "", arguments: Any = ()) -> None:
        self.name = name  # of the class or function, without its module
        self.arguments = arguments if isinstance(arguments, tuple) else ()
        self.children: list[tuple[Any, Any]] = []  # key and value; the key is None in a list or an object's state


class _Metered:
    """Refuses a length that a pickle lies about before anything is allocated for it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._left = file, MAX_PICKLE_BYTES

    def read(self, size: int) -> bytes:
        self._left -= size
        if self._left < 0:
            raise ValueError("too much")
        return self._file.read(size)

    def readline(self) -> bytes:
        line = self._file.readline(self._left)
        self._left -= len(line)
        return line


def outline(file: IO[bytes], imports: dict[str, None] | None = None) -> Any:
    """Read one pickle. Numbers, text and tuples are themselves; all else is a `Pickled`.

    `imports` collects the dotted names that loading it would import.
    """
    machine = _Machine({} if imports is None else imports)
    metered: Any = _Metered(file)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # damaged text opcodes hold invalid escapes
            for count, (opcode, argument, _) in enumerate(pickletools.genops(metered)):
                if opcode.name == "STOP":
                    return machine.stack.pop()
                if count > MAX_OPCODES:
                    break
                machine.apply(opcode, argument)
    except (ValueError, LookupError, AttributeError, OverflowError):
        pass
    raise ValueError("its index of tensors is damaged or too large")


class _Machine:
    def __init__(self, imports: dict[str, None]) -> None:
        self._imports = imports
        self.stack: list[Any] = []
        self._outer: list[list[Any]] = []  # the stacks below each mark
        self._memo: dict[int, Any] = {}

    def apply(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        name = opcode.name
        if name == "MARK":
            self._outer.append(self.stack)
            self.stack = []
        elif name.endswith("PUT") or name == "MEMOIZE":
            self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
        elif name.endswith("GET"):
            self.stack.append(self._memo[argument])
        else:
            taken = self._take(opcode.stack_before)
            if name in _IMPORTING:
                self._imports[_dotted(argument, taken)] = None
            self.stack += [_result(name, argument, taken)] * len(opcode.stack_after)

    def _take(self, wanted: list[pickletools.StackObject]) -> list[Any]:
        count, marked = len(wanted), []
        if pickletools.markobject in wanted:
            count, marked, self.stack = wanted.index(pickletools.markobject), self.stack, self._outer.pop()
        return [self.stack.pop() for _ in range(count)][::-1] + marked


def _dotted(argument: str | None, taken: list[Any]) -> str:
    """GLOBAL has a module and a name as its argument; STACK_GLOBAL takes them from the stack."""
    parts = argument.split(" ") if argument else [part for part in taken if isinstance(part, str)]
    return ".".join(part[:MAX_NAME_LENGTH] for part in parts)


def _result(name: str, argument: Any, taken: list[Any]) -> Any:
    if "TUPLE" in name:
        return tuple(taken)
    if name in _IMPORTING:
        return Pickled((argument or taken[1]).rpartition(" ")[2])
    if name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
        return Pickled(taken[0].name, taken[1])
    if name == "BINPERSID":
        return Pickled("persistent id", taken[0])
    if name in ("SETITEM", "SETITEMS", "DICT"):
        node = Pickled() if name == "DICT" else taken.pop(0)
        node.children.extend(zip(taken[::2], taken[1::2], strict=True))
        return node
    if name in ("APPEND", "APPENDS", "ADDITEMS", "BUILD", "LIST"):
        node = Pickled() if name == "LIST" else taken.pop(0)
        node.children += [(None, value) for value in taken]
        return node
    if name == "DUP":
        return taken[0]
    return _CONSTANTS.get(name, Pickled() if argument is None else argument)
