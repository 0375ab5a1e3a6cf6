"""A reader of Thrift's compact protocol, for the parts of Parquet's metadata that Arrow does not show.

A struct is a sequence of fields that ends with a zero byte. A field starts with a byte whose low four bits give its
type, and whose high four bits give the step from the previous field's number. If they are 0, the number itself follows.
"""

from typing import Any

# The protocol's type codes. A boolean field has its value in its type code.
_TRUE = 1
_FALSE = 2
_BYTE = 3
_INTEGERS = (4, 5, 6)  # of 16, 32 and 64 bits
_DOUBLE = 7
_BINARY = 8
_LIST = 9
_SET = 10
_STRUCT = 12

_LONG_LIST = 15  # in a list's header, in place of a length that follows as a varint


class Cursor:
    """Reads values from bytes, one after another. It raises `IndexError` if the bytes end before the value does."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.position = 0

    def struct(self) -> dict[int, Any]:
        """Return a struct's fields by their numbers. Doubles and strings stay bytes."""
        fields: dict[int, Any] = {}
        number = 0
        while header := self._byte():
            step, kind = divmod(header, 16)
            number = number + step if step else self._integer()
            fields[number] = kind == _TRUE if kind in (_TRUE, _FALSE) else self._value(kind)
        return fields

    def varint(self) -> int:
        """Return an unsigned integer that is stored seven bits to a byte. A set high bit means that more follow."""
        value = 0
        shift = 0
        while True:
            byte = self._byte()
            value |= (byte & 127) << shift
            if byte < 128:
                return value
            shift += 7

    def take(self, size: int) -> bytes:
        """Return the next `size` bytes."""
        self.position += size
        return self.content[self.position - size : self.position]

    def _byte(self) -> int:
        self.position += 1
        return self.content[self.position - 1]

    def _integer(self) -> int:
        """Return a signed integer. The zigzag encoding stores 0, -1, 1, -2, ... as 0, 1, 2, 3, ..."""
        zigzag = self.varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def _value(self, kind: int) -> Any:
        if kind in _INTEGERS:
            return self._integer()
        if kind == _STRUCT:
            return self.struct()
        if kind in (_BINARY, _DOUBLE):
            return self.take(8 if kind == _DOUBLE else self.varint())
        if kind in (_LIST, _SET):
            length, element_kind = divmod(self._byte(), 16)
            if length == _LONG_LIST:
                length = self.varint()
            return [self._value(element_kind) for _ in range(length)]
        if kind in (_TRUE, _FALSE, _BYTE):
            return self._byte()
        raise OSError(f"its metadata holds a value of the unknown kind {kind}")
