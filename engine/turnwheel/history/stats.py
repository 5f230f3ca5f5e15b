"""Statistics over digests, in memory that does not grow with the number of runs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate

from attrs import Factory, define, field, fields, frozen

from turnwheel.errors import ConfigError
from turnwheel.history.digests import ERRORS, CallDigest, Digest, RequestDigest
from turnwheel.records.runs import FAILED, FINISHED
from turnwheel.records.wording import moment

_KEYS: dict[str, Callable[[Digest], str | None]] = {
    "agent": lambda digest: digest.run.agent_id,
    "day": lambda digest: moment(digest.run.created_at_ms)[:10],
    "version": lambda digest: digest.version,
}
GROUPINGS = ("tool", "model", *_KEYS)


@frozen(kw_only=True)
class Stats:
    """The figures of one group. `key` is `None` for runs that lack the version or label.

    `count`, `errors` and the percentiles are of calls when grouped by tool, of model requests
    when grouped by model, and otherwise of runs. `cost` leaves out the `unpriced` replies.
    """

    key: str | None
    count: int
    errors: int
    error_rate: float
    calls: int
    tool_errors: int
    tool_error_rate: float
    rejections: int
    rejection_rate: float
    p50_ms: int | None
    p95_ms: int | None
    p99_ms: int | None
    input_tokens: int
    output_tokens: int
    total_tokens: int
    cached_tokens: int
    cache_hit_rate: float
    cost: float | None
    unpriced: int
    waited_ms: int


@define
class _Tally:
    count: int = 0
    errors: int = 0
    calls: int = 0
    tool_errors: int = 0
    rejections: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    cached_tokens: int = 0
    cost: float | None = None
    unpriced: int = 0
    waited_ms: int = 0
    latencies: Counter[int] = field(default=Factory(Counter), metadata={"private": True})

    def add_one(self, is_error: bool, took_ms: int | None) -> None:
        self.count += 1
        self.errors += is_error
        if took_ms is not None:
            # Three significant digits keep the number of distinct values small.
            self.latencies[round(took_ms, 3 - len(str(took_ms)))] += 1

    def add_call(self, call: CallDigest) -> None:
        self.calls += 1
        self.tool_errors += call.outcome in ERRORS
        self.rejections += call.outcome == "rejected"

    def add_usage(self, request: RequestDigest) -> None:
        usage = request.usage
        self.input_tokens += usage.get("input_tokens", 0)
        self.output_tokens += usage.get("output_tokens", 0)
        self.total_tokens += usage.get("total_tokens", 0)
        self.cached_tokens += usage.get("cached_tokens", 0)
        if "cost" in usage:
            self.cost = (self.cost or 0) + usage["cost"]
        elif usage or not request.error:
            self.unpriced += 1

    def percentile(self, percent: int) -> int | None:
        values = sorted(self.latencies)
        ranks = accumulate(self.latencies[value] for value in values)
        wanted = self.latencies.total() * percent / 100
        return next((v for v, rank in zip(values, ranks, strict=True) if rank >= wanted), None)

    def stats(self, key: str | None) -> Stats:
        return Stats(
            key=key,
            error_rate=self.errors / (self.count or 1),
            tool_error_rate=self.tool_errors / (self.calls or 1),
            rejection_rate=self.rejections / (self.calls or 1),
            cache_hit_rate=self.cached_tokens / (self.input_tokens or 1),
            p50_ms=self.percentile(50),
            p95_ms=self.percentile(95),
            p99_ms=self.percentile(99),
            **{f.name: getattr(self, f.name) for f in fields(_Tally) if not f.metadata},
        )


def stats_of(digests: Iterable[Digest], by: str = "agent") -> list[Stats]:
    """A row for each group: days in order, and any others with the largest first.

    `by` is `tool`, `model`, `agent`, `day`, `version` or `label:NAME`.
    """
    tallies: defaultdict[str | None, _Tally] = defaultdict(_Tally)
    key_of = None if by in ("tool", "model") else _key_function(by)
    for digest in digests:
        if key_of:
            _add_run(tallies[key_of(digest)], digest, by == "agent")
        elif by == "tool":
            for call in digest.calls:
                tally = tallies[call.name]
                tally.add_one(call.outcome in ERRORS, call.took_ms)
                tally.add_call(call)
                tally.waited_ms += call.waited_ms
        else:
            for request in digest.requests:
                tally = tallies[request.model]
                tally.add_one(request.error is not None, request.took_ms)
                tally.add_usage(request)
    rows = [tally.stats(key) for key, tally in tallies.items()]
    return sorted(rows, key=lambda row: (0 if by == "day" else -row.count, row.key or ""))


def _key_function(by: str) -> Callable[[Digest], str | None]:
    if by.startswith("label:") and (name := by.removeprefix("label:")):
        return lambda digest: digest.run.labels.get(name)
    if by not in _KEYS:
        raise ConfigError(
            f"Runs cannot be grouped by {by!r}. Use {', '.join(GROUPINGS)} or label:NAME."
        )
    return _KEYS[by]


def _add_run(tally: _Tally, digest: Digest, counts_sub_agents: bool) -> None:
    """A sub-agent's run and its waits are part of its parent's, so they are not counted again."""
    run, working_ms = digest.run, 0
    longest_calls: dict[int, int] = {}  # The calls of one step may overlap.
    for request in digest.requests:
        tally.add_usage(request)
        working_ms += request.took_ms
    for call in digest.calls:
        tally.add_call(call)
        longest_calls[call.step] = max(longest_calls.get(call.step, 0), call.took_ms or 0)
    if run.parent_id is None or counts_sub_agents:
        working_ms += sum(longest_calls.values())
        tally.add_one(run.status is FAILED, working_ms if run.status in FINISHED else None)
    if run.parent_id is None:
        tally.waited_ms += digest.waited_ms
