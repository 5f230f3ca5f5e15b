"""The store protocol as calls to store.lua."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from heapq import merge, nlargest
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import msgspec
from attrs import evolve

from turnwheel import AgentError, Commit, Page, Query, RunSummary, Signal, StoreError
from turnwheel_stores import _index, _remote, _rules
from turnwheel_stores.redis.database import Database

_DIGITS = 18  # Each half of a rank is padded to this, so that ranks sort as text.
_SCAN_LIMIT = 500  # A script blocks the whole server, so each one is kept short.
_summary = msgspec.json.Decoder(RunSummary).decode

_Range = tuple[str, str, str]  # It holds a sorted set's name, and the bounds to read between.
_Ranked = tuple[_index.Rank, RunSummary]


class RedisStore:
    """Keeps runs under keys named `turnwheel:*`.

    After a lost connection, a call is tried again for `retry_seconds`.
    """

    notifies = True

    def __init__(
        self, url: str, *, create: bool = True, retry_seconds: float = _remote.RETRY_SECONDS
    ) -> None:
        self._db = Database(url, create=create, retry_seconds=retry_seconds)

    def append(self, commit: Commit, /) -> Sequence[Signal]:
        return _rules.single_outcome(self.append_many([commit]))

    def append_many(self, commits: Sequence[Commit], /) -> Sequence[_rules.Outcome]:
        """Append to several runs in one script. Each gets its signals or its refusal."""
        return _rules.send_batch(self._append_many, commits)

    def read(self, run_id: str, start: int = 0, stop: int | None = None) -> Sequence[bytes]:
        # Redis includes both bounds, and takes -1 for the end.
        bounds = (1, 0) if stop == 0 else (start, (stop or 0) - 1)
        found: Sequence[Sequence[bytes]] = self._db.call("read", run_id, *bounds)
        if not found:
            raise _rules.not_found(run_id)
        return found[0]

    def read_many(self, run_ids: Sequence[str], /) -> Mapping[str, Sequence[bytes]]:
        found = self._db.call("read_many", _remote.to_json(run_ids))
        return {id: snapshots for id, snapshots in zip(run_ids, found, strict=True) if snapshots}

    def read_checkpointed(
        self, run_id: str, stop: int | None = None
    ) -> tuple[Sequence[bytes], Sequence[bytes]]:
        found = self._db.call("read_checkpointed", run_id, "" if stop is None else stop)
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

    def renew_many(self, leases: Sequence[_rules.Lease], /) -> Sequence[_rules.Outcome]:
        return _rules.send_batch(self._renew_many, leases)

    def release(self, run_id: str, token: str) -> None:
        self._db.call("release", run_id, token)

    def signal(self, run_id: str, data: bytes) -> None:
        if not self._db.call("signal", run_id, secrets.token_hex(16), data):
            raise _rules.not_found(run_id)

    def delete(self, run_id: str) -> None:
        self._db.call("delete", run_id, self._db.call("rank", run_id))

    def publish(self, topic: str, data: bytes) -> None:
        """Send `data` to the topic's subscribers. If the server is out of reach, it is dropped."""
        self._db.publish(topic, data)

    def subscribe(self, topic: str, receive: Callable[[bytes], None]) -> Callable[[], None]:
        """Call `receive` on the listening thread, until the returned function is called."""
        return self._db.subscribe(topic, receive)

    def close(self) -> None:
        self._db.close()

    def _append_many(self, commits: Sequence[Commit]) -> Sequence[_rules.Outcome]:
        # As separate arguments, the parts would take many writes to the socket. After each write,
        # this thread would wait for a busy event loop to give up the interpreter.
        parts = [*map(_parts, commits)]
        described = _remote.to_json([*map(_describe, commits, parts)])
        replies = self._db.call("append", b"".join(chain([described, b"\n"], *parts)))
        return [
            _outcome(reply, partial(_remote.refusal, commit))
            for commit, reply in zip(commits, replies, strict=True)
        ]

    def _renew_many(self, leases: Sequence[_rules.Lease]) -> Sequence[_rules.Outcome]:
        replies = self._db.call("renew", _remote.to_json(leases), urgent=True)
        return [
            _outcome(reply, partial(_remote.lease_refusal, run_id))
            for (run_id, _, _), reply in zip(leases, replies, strict=True)
        ]

    def _rarest_tag(self, query: Query, phases: Sequence[int]) -> str:
        tags = _index.narrowing_tags(query)
        if len(tags) == 1:
            return tags[0]
        sizes: Sequence[int] = self._db.call(
            "sizes", _remote.to_json(tags), _remote.to_json(phases)
        )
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

        def fetch(ranges: Sequence[_Range], count: int) -> Any:
            request = {**options, "ranges": ranges, "count": min(count, _SCAN_LIMIT)}
            return self._db.call("scan", _remote.to_json(request))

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
    run = commit.summary
    wake = dict(_index.places_of(run)).get(_index.ASLEEP)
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
        "phase": str(_index.phase_of(run)),
        "wake": wake is not None and _padded(wake),
        "created": _padded(run.created_at_ms),
        "tags": None if commit.seq else _index.tags_of(run),
    }


def _outcome(reply: Any, refusal: Callable[[int], AgentError]) -> _rules.Outcome:
    if not reply:
        return ()
    accepted, length, first, waiting = reply
    return [Signal(*each) for each in enumerate(waiting, first)] if accepted else refusal(length)


def _padded(*numbers: int) -> str:
    return "".join(f"{number:0{_DIGITS}}" for number in numbers)


def _decode(run_id: bytes, encoded: bytes) -> RunSummary:
    try:
        return _summary(encoded)
    except msgspec.DecodeError as error:
        name = run_id.decode(errors="replace")
        raise StoreError(f"The index fields of run {name!r} are corrupt: {error}") from error
