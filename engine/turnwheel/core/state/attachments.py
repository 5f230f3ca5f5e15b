"""Stores each file once in a run, however often it is sent."""

from __future__ import annotations

import re
from hashlib import sha256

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
