"""Splits bytes into server-sent events, with no I/O."""

from collections.abc import Iterator

_BOM = b"\xef\xbb\xbf"


class EventParser:
    """`pending` is the size of the event being read, so that a caller can bound it."""

    def __init__(self) -> None:
        self.pending = 0
        self._line: list[bytes] = []
        self._name = b""
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> Iterator[tuple[str, bytes]]:
        """The name and data of each event that this chunk completes."""
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        for line in chunk.splitlines(keepends=True):
            self.pending += len(line)
            self._line.append(line)
            if not line.endswith((b"\n", b"\r")):
                return
            line = b"".join(self._line).rstrip(b"\r\n").removeprefix(_BOM)
            self._line.clear()
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._name = value.strip()
            elif not line:
                name, data = self._name, b"\n".join(self._data)
                self._name, self._data, self.pending = b"", [], 0
                if data:
                    yield name.decode(errors="replace"), data
