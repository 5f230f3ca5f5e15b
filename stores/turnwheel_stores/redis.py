"""A store in Redis. It refuses a server whose settings let it forget commits.

Each operation is one call of scripts/redis.lua, and is safe to repeat.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from heapq import merge, nlargest
from itertools import chain, count, islice
from operator import itemgetter
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec
from attrs import evolve

from turnwheel import Commit, ConfigError, Page, Query, RunSummary, Signal, StoreError
from turnwheel_stores import _index, _remote, _rules

with _rules.needs_extra("redis"):
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

_FORMAT_KEY = "turnwheel:format"
_RAISE_FORMAT = """
    local found = tonumber(redis.call('GET', KEYS[1]) or 0)
    if found < tonumber(ARGV[1]) then redis.call('SET', KEYS[1], ARGV[1]) end"""
# With these values, Redis keeps every write. The volatile policies evict only keys that
# expire, and the store has none.
_SAFE_SETTINGS = {
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
    "maxmemory-policy": "noeviction",
}
_HARMLESS_PREFIX = "volatile-"
_CONFIRM_SECONDS = 25.0
_DIGITS = 18  # Each half of a rank is padded to this, so that ranks sort as text.
_SCAN_LIMIT = 500  # A script blocks the whole server, so each one is kept short.
_summary = msgspec.json.Decoder(RunSummary).decode

_Range = tuple[str, str, str]  # It holds a sorted set's name, and the bounds to read between.
_Ranked = tuple[_index.Rank, RunSummary]


def _is_demoted(error: Exception) -> bool:
    """Whether the server has become a replica. Redis 6 wraps that error when a script meets it."""
    replica_errors = redis.ReadOnlyError, redis.exceptions.MasterDownError
    return isinstance(error, replica_errors) or "-READONLY" in str(error)


def _transient(error: Exception) -> bool:
    lost = isinstance(error, redis.ConnectionError | redis.TimeoutError)
    return (lost and not isinstance(error, redis.AuthenticationError)) or _is_demoted(error)


class RedisStore(_remote.ServerStore[redis.Redis]):
    """Keeps runs under keys named `turnwheel:*`.

    After a lost connection, a call is tried again for `retry_seconds`.
    """

    _driver = _remote.Driver(
        redis.RedisError,
        (redis.ResponseError, redis.DataError),
        redis.exceptions.NoPermissionError,
        _transient,
    )

    def __init__(
        self, url: str, *, create: bool = True, retry_seconds: float = _remote.RETRY_SECONDS
    ) -> None:
        _remote.without_secrets(url)  # This refuses a URL whose password a driver would print.
        url, self._accepts_loss = _split_url(url)
        connect = self._connect = partial(_client, url)
        link = partial(_Link, connect)
        super().__init__(url, retry_seconds, connect, connect, link, redis.Redis.publish)
        try:
            self._retry(partial(self._set_up, create), once=True)
        except ConfigError:
            raise
        except (TypeError, ValueError):
            raise _remote.bad_url() from None

    def append(self, commit: Commit, /) -> Sequence[Signal]:
        return _rules.single_outcome(self.append_many([commit]))

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> Sequence[bytes]:
        # Redis includes both bounds, and takes -1 for the end.
        bounds = (1, 0) if stop == 0 else (start, (stop or 0) - 1)
        found: Sequence[Sequence[bytes]] = self._call("read", run_id, *bounds)
        if not found:
            raise _rules.not_found(run_id)
        return found[0]

    def read_many(self, run_ids: Sequence[str], /) -> Mapping[str, Sequence[bytes]]:
        found = self._call("read_many", _remote.to_json(run_ids))
        return {id: snapshots for id, snapshots in zip(run_ids, found, strict=True) if snapshots}

    def read_checkpointed(
        self, run_id: str, stop: int | None = None
    ) -> tuple[Sequence[bytes], Sequence[bytes]]:
        found = self._call("read_checkpointed", run_id, "" if stop is None else stop)
        if not found:
            raise _rules.not_found(run_id)
        return found[0], found[1]

    def list(self, query: Query, /) -> Page:
        below, wanted = _index.cursor_rank(query), query.limit + 1
        if prefix := query.id_prefix:
            ids = "ids", f"({prefix}{_index.LAST_CHARACTER}", f"[{prefix}"
            matches = self._scan(query, [ids], must_be_free=query.due, skip=0)
            ranked = nlargest(wanted, (each for each in matches if not below or each[0] < below))
        else:
            phases, after = _index.phases_for(query), query.created_after_ms
            tag = self._rarest_tag(query, phases)
            high = f"({_padded(*below)}" if below else "+"
            low = "-" if after is None else f"[{_padded(after + 1)}"
            ranges = [(f"index:{phase}:{tag}", high, low) for phase in phases]
            ranked = [*islice(self._scan(query, ranges, must_be_free=query.due), wanted)]
        return _index.page(ranked, query.limit)

    def list_due(self, query: Query, now_ms: int) -> Page:
        last, phases = _index.cursor_rank(query), _index.phases_for(evolve(query, due=True))
        tag = self._rarest_tag(query, phases)
        low = f"[{_padded(last[0], last[1] + 1)}" if last else "-"
        ranges = [(f"index:{phase}:{tag}", low, "+") for phase in phases]
        ranges.append((f"index:{_index.ASLEEP}:{tag}", low, f"({_padded(now_ms + 1)}"))
        matches = self._scan(evolve(query, due=False), ranges, must_be_free=True, upwards=True)
        return _index.page([*islice(matches, query.limit + 1)], query.limit)

    def renew(self, run_id: str, token: str, seconds: float) -> Sequence[Signal]:
        return _rules.single_outcome(self.renew_many([(run_id, token, seconds)]))

    def release(self, run_id: str, token: str) -> None:
        self._call("release", run_id, token)

    def signal(self, run_id: str, data: bytes) -> None:
        self._require_current_format()
        if not self._call("signal", run_id, secrets.token_hex(16), data):
            raise _rules.not_found(run_id)

    def read_signals(self, run_id: str) -> Sequence[Signal]:
        return _rules.single_outcome([_outcome(self._call("read_signals", run_id), run_id)])

    def delete(self, run_id: str) -> None:
        self._require_current_format()
        self._call("delete", run_id, self._call("rank", run_id))

    def _set_up(self, create: bool) -> None:
        with self._connect() as client:
            if not self._accepts_loss:
                self._check_settings(client)
            self._number = int(client.connection_pool.connection_kwargs.get("db", 0))
            self._script = client.register_script(_remote.script("redis.lua"))
            self._format = int(client.get(_FORMAT_KEY) or 0)
            _rules.check_format(self._name, self._format, create)
            if create and self._format < _rules.FORMAT:
                if self._format == 2:
                    _drop_checkpoints(client)
                client.eval(_RAISE_FORMAT, 1, _FORMAT_KEY, _rules.FORMAT)
                self._format = _rules.FORMAT

    def _call(self, *arguments: str | bytes | float, urgent: bool = False) -> Any:
        """Run one operation. Urgent ones have their own pool, so that a busy one causes no wait."""
        client = (self._reserved if urgent else self._shared).get()

        def run() -> Any:
            try:
                return self._script(args=arguments, client=client)
            except redis.ResponseError as error:
                if _is_demoted(error):  # A new connection finds the new primary at the same name.
                    client.connection_pool.disconnect(inuse_connections=False)
                raise

        return self._retry(run)

    def _channel(self, topic: str) -> str:
        """Channels are shared by all the databases of one server."""
        return f"turnwheel:{self._number}:{topic.encode('unicode_escape').decode()}"

    def _check_settings(self, client: redis.Redis) -> None:
        """Refuse a server that can forget a commit."""
        wanted = ", ".join(f"`{name} {value}`" for name, value in _SAFE_SETTINGS.items())
        try:
            found: dict[Any, Any] = {}
            for name in _SAFE_SETTINGS:
                found.update(client.config_get(name))
        except redis.ResponseError:  # Managed servers often forbid CONFIG.
            found = {}
        unsafe = [
            f"`{name} {value}`"
            for name, value in found.items()
            if value != _SAFE_SETTINGS[name] and not value.startswith(_HARMLESS_PREFIX)
        ]
        if unsafe:
            problem = f"has {' and '.join(unsafe)}, so it can forget commits"
        elif len(found) < len(_SAFE_SETTINGS):
            problem = "does not show its settings to CONFIG GET, so it may forget commits"
        else:
            return
        raise ConfigError(
            f"{self._name} {problem}, and a tool call could then run twice. It needs"
            f" {wanted}. To use it as it is, add `?accept_loss=true` to the URL."
        )

    def _append_many(self, commits: Sequence[Commit]) -> Sequence[_rules.Outcome]:
        # As separate arguments, the parts would take many writes to the socket. After each write,
        # this thread would wait for a busy event loop to give up the interpreter.
        parts = [*map(_parts, commits)]
        described = _remote.to_json([*map(_describe, commits, parts)])
        replies = self._call("append", b"".join(chain([described, b"\n"], *parts)))
        return [*map(_outcome, replies, (commit.run_id for commit in commits), commits)]

    def _renew_many(self, leases: Sequence[_rules.Lease]) -> Sequence[_rules.Outcome]:
        replies = self._call("renew", _remote.to_json(leases), urgent=True)
        return [*map(_outcome, replies, (run_id for run_id, _, _ in leases))]

    def _rarest_tag(self, query: Query, phases: Sequence[int]) -> str:
        tags = _index.narrowing_tags(query)
        if len(tags) == 1:
            return tags[0]
        sizes: Sequence[int] = self._call("sizes", _remote.to_json(tags), _remote.to_json(phases))
        return tags[sizes.index(min(sizes))]

    def _scan(
        self,
        query: Query,
        ranges: Sequence[_Range],
        *,
        must_be_free: bool,
        upwards: bool = False,
        skip: int = 2 * _DIGITS,
    ) -> Iterator[_Ranked]:
        """The matches in some ranges, merged. One call reads the start of them all."""
        options = {"must_be_free": must_be_free, "upwards": upwards, "skip": skip}

        def fetch(ranges: Sequence[_Range], most: int) -> Any:
            request = {**options, "ranges": ranges, "count": min(most, _SCAN_LIMIT)}
            return self._call("scan", _remote.to_json(request))

        def follow(within: _Range, reply: Any) -> Iterator[_Ranked]:
            while True:
                last, *rows = reply
                for member, rank, encoded in rows:
                    rank = member[:skip] or rank  # A sleeper's rank holds its wake time.
                    if query.matches(run := _decode(member[skip:], encoded)):
                        yield (int(rank[:_DIGITS]), int(rank[_DIGITS:])), run
                if not last:
                    return
                [reply] = fetch([(within[0], f"({last.decode()}", within[2])], _SCAN_LIMIT)

        starts = fetch(ranges, max(query.limit, 0) + 1)
        return iter(merge(*map(follow, ranges, starts), key=itemgetter(0), reverse=not upwards))


def _parts(commit: Commit) -> list[bytes]:
    """The commit's summary, its snapshots and any checkpoint."""
    checkpoint = [] if commit.checkpoint is None else [commit.checkpoint]
    return [_remote.to_json(commit.summary), *commit.snapshots, *checkpoint]


def _describe(commit: Commit, parts: Sequence[bytes]) -> dict[str, object]:
    """The rest of the commit, and the size of each of its `parts`."""
    run, phase = commit.summary, _index.phase_of(commit)
    wake = dict(_index.places(phase, run.created_at_ms, run.wake_at_ms)).get(_index.ASLEEP)
    if wake is not None and wake >= 10**_DIGITS:
        raise OverflowError(f"the wake time {wake} is too large")
    return {
        "run_id": commit.run_id,
        "seq": commit.seq,
        "count": len(commit.snapshots),
        "sizes": [*map(len, parts)],
        "token": commit.token,
        "take": commit.take,
        "release": commit.release,
        "ack": commit.ack,
        "phase": str(phase),
        "wake": wake is not None and _padded(wake),
        "created": _padded(run.created_at_ms),
        "tags": None if commit.seq else _index.tags_of(run),
    }


def _outcome(reply: Any, run_id: str, commit: Commit | None = None) -> _rules.Outcome:
    if not reply:
        return ()
    is_accepted, length, first, waiting = reply
    return _remote.outcome((is_accepted, length, count(first), waiting), run_id, commit)


def _padded(*numbers: int) -> str:
    return "".join(f"{number:0{_DIGITS}}" for number in numbers)


def _decode(run_id: bytes, encoded: bytes) -> RunSummary:
    try:
        return _summary(encoded)
    except msgspec.DecodeError as error:
        name = run_id.decode(errors="replace")
        raise StoreError(f"The index fields of run {name!r} are corrupt: {error}") from error


open_store = RedisStore


# Connections


def _split_url(url: str) -> tuple[str, bool]:
    """The URL without the store's own option, and whether that option accepts loss."""
    parts = urlsplit(url)
    if not re.fullmatch(r"/?[0-9]*", parts.path):  # Otherwise redis-py would use database 0.
        raise _remote.bad_url()
    options = dict(parse_qsl(parts.query))
    for name in ("decode_responses", "encoding"):  # An app's URL may set these for its own use.
        options.pop(name, None)
    accepts_loss = options.pop("accept_loss", "").lower() in ("true", "yes", "1")
    return f"{url.partition('?')[0]}?{urlencode(options)}", accepts_loss


def _client(url: str) -> redis.Redis:
    return redis.Redis.from_url(
        url,
        socket_connect_timeout=10,
        socket_timeout=25,
        socket_keepalive=True,
        retry=Retry(NoBackoff(), 0),
    )


def _drop_checkpoints(client: redis.Redis) -> None:
    """Those of format 2 are not bound to their runs, and some may have outlived them."""
    for key in client.scan_iter("turnwheel:checkpoints:*", count=1000):
        client.unlink(key, key.replace(b"checkpoints", b"covered", 1))


class _Link:
    """The listening connection."""

    def __init__(self, connect: Callable[[], redis.Redis]) -> None:
        self._client = connect()
        self._pubsub: Any = self._client.pubsub()
        self._arrived: list[tuple[str, bytes]] = []

    def listen(self, channels: Collection[str]) -> None:
        self._pubsub.subscribe(*channels)
        unconfirmed = len(channels)
        while unconfirmed:
            if (kind := self._read(_CONFIRM_SECONDS)) is None:
                raise redis.TimeoutError("The server did not confirm a subscription.")
            unconfirmed -= kind == "subscribe"

    def unlisten(self, channels: Collection[str]) -> None:
        self._pubsub.unsubscribe(*channels)

    def receive(self, timeout: float) -> list[tuple[str, bytes]]:
        if not self._arrived:
            self._read(timeout)
        arrived, self._arrived = self._arrived, []
        return arrived

    def close(self) -> None:
        self._pubsub.close()
        self._client.close()

    def _read(self, timeout: float) -> str | None:
        """Read one reply, keep it if it is a message, and return its kind."""
        if not (reply := self._pubsub.get_message(timeout=timeout)):
            return None
        if reply["type"] == "message":
            self._arrived.append((reply["channel"].decode(), reply["data"]))
        return str(reply["type"])
