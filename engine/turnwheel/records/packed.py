"""Keeps a long run small: each file is stored once, and old parts stay packed until read."""

from __future__ import annotations

import re
from bisect import bisect
from collections.abc import Callable, Collection, Iterator, MutableSequence, Sequence
from hashlib import sha256
from itertools import accumulate, chain, islice
from typing import Any, TypeVar, overload

_MARK = b'"url":"'
_DATA_OR_LOOKALIKE = re.compile(rb'"url":"(data:[^"\\]{100,}(?=")|stored:)')
_DATA_OR_REFERENCE = re.compile(rb'"url":"(data:[^"\\]{100,}(?=")|stored:(?::|[0-9a-f]{64}))')
_REFERENCE = b"stored:"


class Attachments:
    """In stored JSON, a `data:` URL that came before is written as `stored:` and its digest.

    `first_seen` gives, by digest, the snapshot that holds the URL itself. A checkpoint supplies
    it with those `snapshots`, which are searched only when one of their URLs is needed.
    `new_bytes` is the size of the URLs that have become known since.
    """

    def __init__(
        self, first_seen: dict[str, int] | None = None, snapshots: dict[int, bytes] | None = None
    ) -> None:
        self.first_seen, self._unsearched = first_seen or {}, snapshots or {}
        self.new_bytes = 0
        self._urls: dict[str, bytes] = {}

    def shrink(self, data: bytes, seq: int | None) -> bytes:
        """JSON with references in place of the URLs that are known. `seq` makes the rest known."""

        def replace(found: re.Match[bytes]) -> bytes:
            if found[1] == _REFERENCE:  # A user's own text that looks like one gets a second colon.
                return found[0] + b":"
            digest = sha256(found[1]).hexdigest()
            if digest in self.first_seen:
                return _MARK + _REFERENCE + digest.encode()
            self._remember(digest, found[1], seq)
            return found[0]

        return _DATA_OR_LOOKALIKE.sub(replace, data) if _MARK in data else data

    def expand(self, data: bytes, seq: int | None) -> bytes:
        """The reverse of `shrink`."""

        def replace(found: re.Match[bytes]) -> bytes:
            if found[1].startswith(_REFERENCE):
                digest = found[1].removeprefix(_REFERENCE).decode()
                return _MARK + (_REFERENCE if digest == ":" else self._url(digest) or found[1])
            self._remember(sha256(found[1]).hexdigest(), found[1], seq)
            return found[0]

        return _DATA_OR_REFERENCE.sub(replace, data) if _MARK in data else data

    def _url(self, digest: str) -> bytes | None:
        seq = self.first_seen.get(digest, -1)
        if snapshot := self._unsearched.get(seq):
            urls = _DATA_OR_LOOKALIKE.findall(snapshot)
            self._urls |= {sha256(url).hexdigest(): url for url in urls if url != _REFERENCE}
            self._unsearched.pop(seq, None)  # Another thread may have done the same.
        return self._urls.get(digest)

    def _remember(self, digest: str, url: bytes, seq: int | None) -> None:
        if seq is not None and digest not in self.first_seen:
            self._urls[digest], self.first_seen[digest] = url, seq
            self.new_bytes += len(url)


T = TypeVar("T")
Block = tuple[int, bytes]  # A block is a count of items, and those items packed.


class PackedLog(MutableSequence[T]):
    """A list whose first items are in `blocks`. Only the items after those can be changed."""

    def __init__(self, blocks: Sequence[Block], unpack: Callable[[bytes], list[T]]) -> None:
        self._blocks, self._unpack = blocks, unpack
        self._starts = [0, *accumulate([count for count, _ in blocks])]
        self._unpacked: dict[int, list[T]] = {}
        self._recent: list[T] = []

    def __len__(self) -> int:
        return self._starts[-1] + len(self._recent)

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(map(self._part, range(len(self._starts))))

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [*map(self._at, range(len(self))[index])]
        return self._at(index if index >= 0 else range(len(self))[index])

    def __setitem__(self, index: Any, item: Any) -> None:
        self._recent[self._recent_index(index)] = item

    def __delitem__(self, index: Any) -> None:
        del self._recent[self._recent_index(index)]

    def insert(self, index: int, value: T) -> None:
        self._recent.insert(self._recent_index(index), value)

    def copy(self) -> PackedLog[T]:
        """The log as it stands, which later changes do not reach."""
        copied = PackedLog[T]((), self._unpack)
        vars(copied).update(vars(self), _recent=list(self._recent))
        return copied

    def _recent_index(self, index: int) -> int:
        if index < self._starts[-1]:
            raise IndexError(f"Item {index} is packed, and cannot be changed.")
        return index - self._starts[-1]

    def _at(self, index: int) -> T:
        part = bisect(self._starts, index) - 1
        return (self._unpacked.get(part) or self._part(part))[index - self._starts[part]]

    def _part(self, number: int) -> list[T]:
        if number == len(self._blocks):
            return self._recent
        if number not in self._unpacked:
            self._unpacked[number] = self._unpack(self._blocks[number][1])
        return self._unpacked[number]


class Names(Collection[str]):
    """A set of one-line names. Those from `packed`, one to a line, are searched in place."""

    def __init__(self, packed: str = "", count: int = 0) -> None:
        self._packed, self._packed_count = f"\n{packed}", count
        self._recent: dict[str, None] = {}

    def __len__(self) -> int:
        return self._packed_count + len(self._recent)

    def __contains__(self, name: object) -> bool:
        return name in self._recent or f"\n{name}\n" in self._packed

    def __iter__(self) -> Iterator[str]:
        return chain(self._packed.split("\n")[1:-1], self._recent)

    def add(self, name: str) -> None:
        if name not in self:
            self._recent[name] = None

    def pack_from(self, start: int) -> str:
        """The names that were added after the first `start`."""
        return "".join(
            f"{name}\n" for name in islice(self._recent, start - self._packed_count, None)
        )
