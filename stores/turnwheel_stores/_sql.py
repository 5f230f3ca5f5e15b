"""What the SQLite and PostgreSQL stores share: how rows are packed, and the list query."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
from attrs import evolve

from turnwheel import Page, Query, RunStatus, RunSummary, StoreError
from turnwheel_stores import _index

# One row holds all the snapshots of one append, as a MessagePack array.
pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(list[bytes]).decode
_labels = msgspec.json.Decoder(dict[str, str]).decode

_SUMMARY = """id, agent_id, status, seq, r.created_at_ms, updated_at_ms, r.phase & 1, step_count,
    total_tokens, cost, labels, parent_id, forked_from"""
_COUNT_LIMIT = 5000  # Counting further would cost more than a usual list does.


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


def histories(appends: Iterable[tuple[str, int, bytes]]) -> dict[str, list[bytes]]:
    """Each run's snapshots, from all of its appends in order, each given with the run's id."""
    return {
        run_id: snapshots(run_id, [row[1:] for row in rows], 0, None)
        for run_id, rows in groupby(appends, itemgetter(0))
    }


def summary(row: Sequence[Any]) -> RunSummary:
    """A summary from a row that starts with its fields in order."""
    run_id, agent, status, seq, created, updated, needed, steps, tokens, cost, labels = row[:11]
    try:
        status, labels = RunStatus(status), _labels(labels)
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        raise StoreError(f"The index fields of run {run_id!r} are corrupt: {error}") from error
    counters = seq, created, updated, bool(needed), steps, tokens, cost
    return RunSummary(run_id, agent, status, *counters, labels, *row[11:14])


def page(rows: Iterable[Sequence[Any]], query: Query) -> Page:
    """A page from the rows that `Dialect.select` finds."""
    return _index.page([((row[14], row[15]), summary(row)) for row in rows], query.limit)


class Dialect(NamedTuple):
    """The parts of the list query that differ between databases."""

    tags: str  # This names the table of tags.
    runs: str  # This is the source of summaries and leases, under the name `r`.
    now: str  # This gives the time, in the unit of `lease_until`.
    parameter: str  # This formats a named parameter.
    wake: str = "wake_at_ms"  # Format 1 has no such column.

    def in_format(self, format: int) -> "Dialect":
        return self._replace(wake="NULL") if format < 2 else self

    def select(self, query: Query, due_at_ms: int | None = None) -> tuple[str, dict[str, object]]:
        """The statement that finds one more match than `query.limit`, and its parameters.

        With `due_at_ms`, it finds the runs that are due by then, oldest first.
        """
        values: dict[str, object] = {}

        def bind(value: object) -> str:
            values[name := f"p{len(values)}"] = value
            return self.parameter.format(name)

        sweeps = due_at_ms is not None
        query = evolve(query, due=True) if sweeps else query
        direction, beyond = ("ASC", ">") if sweeps else ("DESC", "<")
        tags, phases = [bind(tag) for tag in _index.narrowing_tags(query)], _index.phases_for(query)
        if query.id_prefix and not sweeps:
            by, source, start = "r", self.runs, ""
            ranges = [f"r.phase IN ({', '.join(map(str, phases))})"]
        else:
            by, source = "t", f"{self.tags} t CROSS JOIN {self.runs}"
            if len(tags) == 1:
                start, tag = "", tags.pop()
            else:
                start, tag = self._rarest(tags, phases), "(SELECT tag FROM rarest)"
            within = [f"t.phase = {phase}" for phase in phases]
            if sweeps:
                within.append(f"t.phase = {_index.ASLEEP} AND t.created_at_ms <= {bind(due_at_ms)}")
            ranges = [f"t.tag = {tag} AND {each} AND r.number = t.number" for each in within]
        filters = [*map(self._has_tag, tags), *self._filters(query, bind)]
        if query.created_after_ms is not None:
            filters.append(
                f"{'r' if sweeps else by}.created_at_ms > {bind(query.created_after_ms)}"
            )
        if rank := _index.cursor_rank(query):
            last = ", ".join(map(bind, rank))
            filters.append(f"({by}.created_at_ms, {by}.number) {beyond} ({last})")
        limit = bind(max(query.limit, 0) + 1)
        order = f"ORDER BY rank_time {direction}, rank_number {direction} LIMIT {limit}"
        first_of_each = " UNION ALL ".join(
            f"""SELECT * FROM (
                SELECT {_SUMMARY}, {self.wake} AS wake,
                {by}.created_at_ms AS rank_time, {by}.number AS rank_number
                FROM {source} WHERE {" AND ".join([each, *filters])} {order}) AS found"""
            for each in ranges
        )
        return f"{start} {first_of_each} {order}", values

    def _filters(self, query: Query, bind: Callable[[object], str]) -> Iterator[str]:
        """The conditions on a run's own row."""
        if prefix := query.id_prefix:
            yield f"id >= {bind(prefix)} AND id < {bind(prefix + _index.LAST_CHARACTER)}"
        if query.status:
            yield f"status IN ({', '.join(bind(str(each)) for each in query.status)})"
        if query.due:
            yield f"coalesce(lease_until, 0) <= {self.now}"
        if query.updated_before_ms is not None:
            yield f"updated_at_ms < {bind(query.updated_before_ms)}"

    def _has_tag(self, tag: str) -> str:
        # As a scalar, this stays one lookup for each run. A planner would turn EXISTS into a join.
        return f"""(SELECT 1 FROM {self.tags} o WHERE o.tag = {tag} AND o.phase = r.phase
            AND o.created_at_ms = r.created_at_ms AND o.number = r.number) IS NOT NULL"""

    def _rarest(self, tags: Sequence[str], phases: Sequence[int]) -> str:
        """A WITH clause that picks the tag with the fewest runs in `phases`."""
        sizes = " UNION ALL ".join(
            f"""SELECT {tag} AS tag, count(*) AS size FROM (
                SELECT 1 FROM {self.tags} WHERE tag = {tag}
                AND phase IN ({", ".join(map(str, phases))})
                ORDER BY phase, created_at_ms LIMIT {_COUNT_LIMIT}) AS sample"""
            for tag in tags
        )
        return f"WITH rarest AS (SELECT tag FROM ({sizes}) AS sizes ORDER BY size, tag LIMIT 1)"


def progress(run: RunSummary) -> tuple[object, ...]:
    """The index fields that a step changes."""
    return str(run.status), run.seq, run.updated_at_ms, run.step_count, run.total_tokens, run.cost
