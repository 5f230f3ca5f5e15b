"""What the SQLite and PostgreSQL stores share: how rows are packed, and the list query."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from attrs import frozen

from turnwheel import Page, Query, RunStatus, RunSummary, StoreError
from turnwheel_stores import _index

# One row holds all the snapshots of one append, as a MessagePack array.
pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(list[bytes]).decode
_labels = msgspec.json.Decoder(dict[str, str]).decode

_SUMMARY = """id, agent_id, status, seq, r.created_at_ms, updated_at_ms, r.phase & 1, step_count,
    total_tokens, cost, labels, parent_id, forked_from, r.number"""


def snapshots(
    run_id: str, appends: Iterable[tuple[int, bytes]], start: int, stop: int | None
) -> list[bytes]:
    """Cut a range out of consecutive appends, each given with the run's length after it."""
    found: list[bytes] = []
    first = start
    for length, packed in appends:
        try:
            batch = _unpack(packed)
        except (msgspec.DecodeError, TypeError) as error:
            raise StoreError(f"Run {run_id!r} is corrupt before seq {length}: {error}") from error
        if not found:
            first = min(start, length - len(batch))
        found += batch
        if first + len(found) != length or first < 0:
            raise StoreError(f"Run {run_id!r} is corrupt: snapshots before {length} are missing.")
        if stop is not None and length >= stop:
            break
    return found[start - first : None if stop is None else max(stop - first, 0)]


def summary(row: Sequence[Any]) -> RunSummary:
    """A summary from a row that starts with its fields in order."""
    run_id, agent, status, seq, created, updated, needed, steps, tokens, cost, labels = row[:11]
    try:
        status, labels = RunStatus(status), _labels(labels)
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        raise StoreError(f"The index fields of run {run_id!r} are corrupt: {error}") from error
    counters = seq, created, updated, bool(needed), steps, tokens, cost
    return RunSummary(run_id, agent, status, *counters, labels, row[11], row[12])


def page(rows: Iterable[Sequence[Any]], query: Query) -> Page:
    """A page from the rows that `Dialect.select` finds."""
    return _index.page([((row[4], row[13]), summary(row)) for row in rows], query.limit)


@frozen
class Dialect:
    """The parts of the list query that differ between databases."""

    tags: str  # the table of tags
    runs: str  # the source, named `r`, of summaries and leases
    now: str  # the time, in the unit of `lease_until`
    parameter: str  # a format for a named parameter

    def select(self, query: Query) -> tuple[str, dict[str, object]]:
        """The statement that finds one more match than `query.limit`, and its parameters."""
        values: dict[str, object] = {}

        def bind(value: object) -> str:
            values[name := f"p{len(values)}"] = value
            return self.parameter.format(name)

        limit = f"LIMIT {bind(max(query.limit, 0) + 1)}"
        tags = [bind(tag) for tag in _index.tags_of(query)]
        if query.id_prefix:
            end = query.id_prefix + _index.LAST_CHARACTER
            by, source, others = "r", self.runs, tags[:-1]
            ranges = [f"id >= {bind(query.id_prefix)} AND id < {bind(end)}"]
        else:
            by, source, others = "t", f"{self.tags} t CROSS JOIN {self.runs}", tags[1:-1]
            ranges = [
                f"t.tag = {tags[0]} AND t.phase = {phase} AND r.number = t.number"
                for phase in _index.phases_for(query)
            ]
        filters = [
            f"""EXISTS (SELECT 1 FROM {self.tags} o WHERE o.tag = {tag} AND o.phase = r.phase
                AND o.created_at_ms = r.created_at_ms AND o.number = r.number)"""
            for tag in others
        ]
        if query.status:
            filters.append(f"status IN ({', '.join(bind(str(each)) for each in query.status)})")
        if query.due:
            filters.append(f"r.phase & 1 = 1 AND coalesce(lease_until, 0) <= {self.now}")
        if query.created_after_ms is not None:
            filters.append(f"{by}.created_at_ms > {bind(query.created_after_ms)}")
        if query.updated_before_ms is not None:
            filters.append(f"updated_at_ms < {bind(query.updated_before_ms)}")
        if rank := _index.cursor_rank(query):
            filters.append(f"({by}.created_at_ms, {by}.number) < ({', '.join(map(bind, rank))})")
        newest_of_each = " UNION ALL ".join(
            f"""SELECT * FROM (
                SELECT {_SUMMARY} FROM {source} WHERE {" AND ".join([within, *filters])}
                ORDER BY {by}.created_at_ms DESC, {by}.number DESC {limit}) AS newest"""
            for within in ranges
        )
        return f"{newest_of_each} ORDER BY created_at_ms DESC, number DESC {limit}", values


def progress(run: RunSummary) -> tuple[object, ...]:
    """The index fields that a step changes."""
    return str(run.status), run.seq, run.updated_at_ms, run.step_count, run.total_tokens, run.cost
