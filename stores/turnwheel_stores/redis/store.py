"""The store protocol as calls to store.lua."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Sequence
from heapq import nlargest
from importlib.resources import files
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from turnwheel import Commit, Page, Query, RunSummary, Signal, StoreError
from turnwheel_stores import _index, _remote, _rules

FORMAT = 1

_FORMAT_KEY = "turnwheel:format"
_DIGITS = 18  # each half of a rank is padded to this, so that ranks sort as text
_SCAN_LIMIT = 500  # keeps each script short, since it stops the whole server
_summary = msgspec.json.Decoder(RunSummary).decode


class RedisStore:
    """Keeps runs under keys named `turnwheel:*`.

    After a lost connection, a call is tried again for `retry_seconds`.
    """

    def __init__(
        self, url: str, *, create: bool = True, retry_seconds: float = _remote.RETRY_SECONDS
    ) -> None:
        self._server = _remote.Server(url, redis.RedisError, _transient, retry_seconds)
        if not re.fullmatch(r"/?[0-9]*", urlsplit(url).path):  # redis-py would use database 0
            raise _remote.bad_url()
        try:
            self._client = redis.Redis.from_url(
                url, socket_connect_timeout=10, socket_timeout=25, retry=Retry(NoBackoff(), 0)
            )
            found = self._server.call(lambda: self._set_up(create), retry=False)
        except (TypeError, ValueError):
            raise _remote.bad_url() from None
        self._server.check_format(found, FORMAT)
        source = files(__package__).joinpath("store.lua").read_text()
        self._script = self._client.register_script(source)

    def append(self, commit: Commit, /) -> Sequence[Signal]:
        run = commit.summary
        fields = {
            "seq": commit.seq,
            "token": commit.token,
            "take": commit.take,
            "release": commit.release,
            "ack": commit.ack,
            "phase": str(_index.phase_of(run)),
            "created": _padded(run.created_at_ms),
            "tags": None if commit.seq else _index.tags_of(run),
        }
        accepted, length, first, waiting = self._call(
            "append", commit.run_id, *map(_remote.to_json, (fields, run)), *commit.snapshots
        )
        if not accepted:
            raise _remote.refusal(commit, length)
        return [Signal(*each) for each in enumerate(waiting, first)]

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> Sequence[bytes]:
        bounds = (1, 0) if stop == 0 else (start, (stop or 0) - 1)  # inclusive; -1 is the end
        found: Sequence[Sequence[bytes]] = self._call("read", run_id, *bounds)
        if not found:
            raise _rules.not_found(run_id)
        return found[0]

    def list(self, query: Query, /) -> Page:
        below, wanted = _index.cursor_rank(query), query.limit + 1
        if prefix := query.id_prefix:
            end = prefix + _index.LAST_CHARACTER
            matches = self._scan(query, ["ids"], f"({end}", f"[{prefix}", skip=0)
            ranked = nlargest(wanted, (each for each in matches if not below or each[0] < below))
        else:
            tag, after = _index.tags_of(query)[0], query.created_after_ms
            keys = [f"index:{phase}:{tag}" for phase in _index.phases_for(query)]
            high = f"({_padded(*below)}" if below else "+"
            low = "-" if after is None else f"[{_padded(after + 1)}"
            ranked = [*islice(self._scan(query, keys, high, low, skip=2 * _DIGITS), wanted)]
        return _index.page(ranked, query.limit)

    def renew(self, run_id: str, token: str, seconds: float) -> Sequence[Signal]:
        accepted, length, first, waiting = self._call("renew", run_id, token, seconds)
        if not accepted:
            raise _rules.lease_lost(run_id) if length else _rules.not_found(run_id)
        return [Signal(*each) for each in enumerate(waiting, first)]

    def release(self, run_id: str, token: str) -> None:
        self._call("release", run_id, token)

    def signal(self, run_id: str, data: bytes) -> None:
        if not self._call("signal", run_id, secrets.token_hex(16), data):
            raise _rules.not_found(run_id)

    def delete(self, run_id: str) -> None:
        self._call("delete", run_id, self._call("rank", run_id))

    def close(self) -> None:
        self._client.close()

    def _set_up(self, create: bool) -> int:
        found: Any = self._client.get(_FORMAT_KEY)
        if found is None and create:
            self._client.set(_FORMAT_KEY, FORMAT, nx=True)
            return self._set_up(create=False)
        return int(found or 0)

    def _call(self, operation: str, run_id: str, *arguments: str | bytes | float) -> Any:
        return self._server.call(lambda: self._script(args=(operation, run_id, *arguments)))

    def _scan(
        self, query: Query, keys: Sequence[str], high: str | bytes, low: str, skip: int
    ) -> Iterator[tuple[_index.Rank, RunSummary]]:
        """The matches in some sorted sets, merged from `high` down to `low`."""
        count = min(query.limit + 1, _SCAN_LIMIT)
        while rows := self._call("scan", "", high, low, count, skip, *keys):
            rows = nlargest(count, rows)
            for member, rank, encoded, free in rows:
                run = _decode(member[skip:], encoded)
                if query.matches(run) and (free or not query.due):
                    yield (int(rank[:_DIGITS]), int(rank[_DIGITS:])), run
            if len(rows) < count:
                return
            high, count = b"(" + rows[-1][0], min(count * 4, _SCAN_LIMIT)


def _padded(*numbers: int) -> str:
    return "".join(f"{number:0{_DIGITS}}" for number in numbers)


def _decode(run_id: bytes, encoded: bytes) -> RunSummary:
    try:
        return _summary(encoded)
    except msgspec.DecodeError as error:
        name = run_id.decode(errors="replace")
        raise StoreError(f"The index fields of run {name!r} are corrupt: {error}") from error


def _transient(error: Exception) -> bool:
    lost = isinstance(error, redis.ConnectionError | redis.TimeoutError)
    return lost and not isinstance(error, redis.AuthenticationError)
