"""Thrift's compact protocol, in which Parquet writes its metadata."""

from collections.abc import Iterator
from typing import Any

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)


class Thrift:
    """Reads structs as dicts by field number. Only integers are kept. Bad data raises ValueError or IndexError."""

    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def _byte(self) -> int:
        self.at += 1
        return self.data[self.at - 1]

    def _unsigned(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        raise ValueError("an endless number")

    def fields(self) -> Iterator[tuple[int, int]]:
        """Yield the number and kind of each field of a struct. The caller reads its value."""
        number = 0
        while byte := self._byte():
            number = number + (byte >> 4) if byte >> 4 else self.value(_I16)
            yield number, byte & 0x0F

    def items(self) -> Iterator[Any]:
        """Yield the values of a list."""
        byte = self._byte()
        kind = _BYTE if byte & 0x0F in (_TRUE, _FALSE) else byte & 0x0F
        for _ in range(self._unsigned() if byte >> 4 == 15 else byte >> 4):
            yield self.value(kind)

    def struct(self) -> dict[int, Any]:
        """Read a struct."""
        return {number: self.value(kind) for number, kind in self.fields()}

    def value(self, kind: int) -> Any:
        """Read a value of this kind."""
        if _I16 <= kind <= _I64:
            number = self._unsigned()
            return (number >> 1) ^ -(number & 1)
        if kind == _STRUCT:
            return self.struct()
        if kind in (_LIST, _SET):
            return list(self.items())
        if not _TRUE <= kind <= _BINARY:
            raise ValueError("a kind of value that Parquet does not use")
        length = self._unsigned() if kind == _BINARY else {_BYTE: 1, _DOUBLE: 8}.get(kind, 0)
        self.at += length
        if self.at > len(self.data):
            raise ValueError("a value beyond the end")
        return None
