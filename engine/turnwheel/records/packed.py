"""Keeps a long run small: each file is stored once, and old parts stay packed until read."""

from __future__ import annotations

import re
from bisect import bisect
from collections.abc import Callable, Collection, Iterator, MutableSequence, Sequence
from functools import partial
from hashlib import sha256
from itertools import accumulate, chain, islice
from typing import Any, TypeVar, overload

from attrs import evolve

from turnwheel.errors import StoreError
from turnwheel.records.model import Message

_MARK = b'"url":"'
_DATA_OR_LOOKALIKE = re.compile(rb'"url":"(data:[^"\\]{100,}(?=")|stored:)')
_DATA_OR_REFERENCE = re.compile(rb'"url":"(data:[^"\\]{100,}(?=")|stored:(?::|[0-9a-f]{64}))')
_REFERENCE = b"stored:"


class Attachments:
    """In stored JSON, a `data:` URL that came before is written as `stored:` and its digest.

    `first_seen` gives, by digest, the snapshot that holds the URL itself, and the URL's length. A
    checkpoint supplies it, with a way to `read` a snapshot when one of its URLs is needed.
    `new_bytes` is the size of the URLs that have become known since.
    """

    def __init__(
        self,
        first_seen: dict[str, tuple[int, int]] | None = None,
        read: Callable[[int], bytes] | None = None,
    ) -> None:
        self.first_seen, self._read = first_seen or {}, read
        self.new_bytes = 0
        self._urls: dict[str, bytes] = {}

    def shrink(self, data: bytes, seq: int | None) -> bytes:
        """JSON with references in place of the URLs that are known. `seq` makes the rest known."""
        if data.find(_MARK) < 0:
            return data
        return _DATA_OR_LOOKALIKE.sub(partial(self._shrunk, seq), data)

    def expand(self, data: bytes, seq: int | None) -> bytes:
        """The reverse of `shrink`."""
        if data.find(_MARK) < 0:
            return data
        return _DATA_OR_REFERENCE.sub(partial(self._expanded, seq), data)

    def _shrunk(self, seq: int | None, found: re.Match[bytes]) -> bytes:
        if found[1] == _REFERENCE:  # A user's own text that looks like one gets a second colon.
            return found[0] + b":"
        digest = sha256(found[1]).hexdigest()
        if digest in self.first_seen:
            return _MARK + _REFERENCE + digest.encode()
        self._remember(digest, found[1], seq)
        return found[0]

    def _expanded(self, seq: int | None, found: re.Match[bytes]) -> bytes:
        if found[1].startswith(_REFERENCE):
            digest = found[1].removeprefix(_REFERENCE).decode()
            return _MARK + (_REFERENCE if digest == ":" else self._url(digest) or found[1])
        self._remember(sha256(found[1]).hexdigest(), found[1], seq)
        return found[0]

    def filled_in(self, message: Message) -> Message:
        """A message with the URL itself in the place of each reference among its attachments."""
        found: list[Any] = [*message.images, *message.files]
        if not (found and any(each.url.startswith("stored:") for each in found)):
            return message

        def whole(each: Any) -> Any:
            if not each.url.startswith("stored:"):
                return each
            return evolve(each, url=(self._url(each.url.removeprefix("stored:")) or b"").decode())

        return evolve(message, images=map(whole, message.images), files=map(whole, message.files))

    def inline_length(self, url: str) -> int:
        """The length of a `data:` URL, or of the one that a reference stands for. A link has 0."""
        if url.startswith("stored:"):
            return self.first_seen[url.removeprefix("stored:")][1]
        return len(url) if url.startswith("data:") else 0

    def _url(self, digest: str) -> bytes | None:
        if self._read and digest in self.first_seen and digest not in self._urls:
            urls = _DATA_OR_LOOKALIKE.findall(self._read(self.first_seen[digest][0]))
            self._urls |= {sha256(url).hexdigest(): url for url in urls if url != _REFERENCE}
            if digest not in self._urls:
                raise StoreError("An old attachment is gone, because its run has been replaced.")
        return self._urls.get(digest)

    def _remember(self, digest: str, url: bytes, seq: int | None) -> None:
        if seq is not None and digest not in self.first_seen:
            self._urls[digest], self.first_seen[digest] = url, (seq, len(url))
            self.new_bytes += len(url)


T = TypeVar("T")
Block = tuple[int, bytes]  # A block is a count of items, and at least those, packed.


class PackedLog(MutableSequence[T]):
    """A list whose first items are in `blocks`. Only the items after those can be changed.

    `fill_in` adds to an unpacked item what the blocks leave out, when that item is first read.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        unpack: Callable[[bytes], list[T]],
        fill_in: Callable[[T], T] = lambda item: item,
    ) -> None:
        self._blocks, self._unpack, self._fill_in = blocks, unpack, fill_in
        self._starts = [0, *accumulate([count for count, _ in blocks])]
        self._unpacked: dict[int, list[T]] = {}
        self._filled_in: set[int] = set()
        self._recent: list[T] = []

    def __len__(self) -> int:
        return self._starts[-1] + len(self._recent)

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(map(self._whole_part, range(len(self._starts))))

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

    def first(self, count: int) -> PackedLog[T]:
        """A log of the first `count` items. Only a block that it cuts through is unpacked."""
        whole = bisect(self._starts, count) - 1
        shorter = PackedLog(self._blocks[:whole], self._unpack, self._fill_in)
        shorter._recent = self[self._starts[whole] : count]
        return shorter

    def _recent_index(self, index: int) -> int:
        if index < self._starts[-1]:
            raise IndexError(f"Item {index} is packed, and cannot be changed.")
        return index - self._starts[-1]

    def peek(self, index: int) -> T:
        """An item, perhaps without what `fill_in` adds."""
        part = bisect(self._starts, index) - 1
        return self._part(part)[index - self._starts[part]]

    def _at(self, index: int) -> T:
        part = bisect(self._starts, index) - 1
        items, place = self._part(part), index - self._starts[part]
        if items is not self._recent:
            items[place] = self._fill_in(items[place])
        return items[place]

    def _whole_part(self, number: int) -> list[T]:
        items = self._part(number)
        if items is not self._recent and number not in self._filled_in:
            items[:] = map(self._fill_in, items)
            self._filled_in.add(number)
        return items

    def _part(self, number: int) -> list[T]:
        if number == len(self._blocks):
            return self._recent
        if number not in self._unpacked:
            count, data = self._blocks[number]
            self._unpacked[number] = self._unpack(data)[:count]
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
