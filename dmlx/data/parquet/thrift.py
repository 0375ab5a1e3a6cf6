"""A reader of Thrift's compact protocol, for the parts of Parquet's metadata that Arrow does not show."""

from typing import Any

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _STRUCT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12


class Cursor:
    """Raises `IndexError` if the bytes end before the value does."""

    def __init__(self, content: bytes) -> None:
        self.content, self.position = content, 0

    def struct(self) -> dict[int, Any]:
        """The fields by their numbers. Numbers are ints, lists are lists, and anything else stays bytes."""
        fields, number = dict[int, Any](), 0
        while header := self._byte():
            number, kind = number + (header >> 4) if header >> 4 else self._integer(), header & 15
            fields[number] = kind == _TRUE if kind in (_TRUE, _FALSE) else self._value(kind)
        return fields

    def varint(self) -> int:
        value = shift = 0
        while (byte := self._byte()) & 128:
            value, shift = value | (byte & 127) << shift, shift + 7
        return value | byte << shift

    def take(self, size: int) -> bytes:
        self.position += size
        return self.content[self.position - size : self.position]

    def _byte(self) -> int:
        self.position += 1
        return self.content[self.position - 1]

    def _integer(self) -> int:
        zigzag = self.varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def _value(self, kind: int) -> Any:
        if _I16 <= kind <= _I64:
            return self._integer()
        if kind == _STRUCT:
            return self.struct()
        if kind in (_BINARY, _DOUBLE):
            return self.take(8 if kind == _DOUBLE else self.varint())
        if kind in (_LIST, _SET):
            header = self._byte()
            return [self._value(header & 15) for _ in range(self.varint() if header >> 4 == 15 else header >> 4)]
        if kind in (_TRUE, _FALSE, _BYTE):
            return self._byte()
        raise OSError(f"its metadata holds a value of the unknown kind {kind}")
