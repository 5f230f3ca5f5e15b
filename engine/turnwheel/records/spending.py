"""What a run has spent, what its models charge, and what it may spend."""

from __future__ import annotations

from typing import Any

from attrs import Factory, evolve, field, frozen

from turnwheel.errors import ConfigError
from turnwheel.records.model import NO_USAGE, UsageSummary


@frozen(repr=False)
class Spending:
    """`reported` is what the clients said, and `known_cost` the dollars of the replies with a cost.

    `unpriced` holds the usage of the other replies, by model. `guessed_tokens` stands in for
    replies that came with no usage at all.
    """

    reported: UsageSummary = NO_USAGE
    known_cost: float = 0.0
    unpriced: dict[str, UsageSummary] = Factory(dict)
    guessed_tokens: int = 0

    @property
    def usage(self) -> UsageSummary:
        """The total. Its cost is unknown if any reply's is."""
        if self.unpriced and self.reported.cost is not None:
            return evolve(self.reported, cost=None)
        return self.reported

    def after(self, usage: UsageSummary, model: str, guessed_tokens: int = 0) -> Spending:
        """This, with one more reply of `model`."""
        unpriced = self.unpriced
        if usage.cost is None and (usage.total_tokens or model not in unpriced):
            unpriced = {**unpriced, model: unpriced.get(model, NO_USAGE) + usage}
        return Spending(
            self.reported + usage,
            self.known_cost + (usage.cost or 0),
            unpriced,
            self.guessed_tokens + guessed_tokens,
        )

    def __add__(self, other: Spending) -> Spending:
        more = {m: self.unpriced.get(m, NO_USAGE) + usage for m, usage in other.unpriced.items()}
        return Spending(
            self.reported + other.reported,
            self.known_cost + other.known_cost,
            self.unpriced | more,
            self.guessed_tokens + other.guessed_tokens,
        )

    def __sub__(self, earlier: Spending) -> Spending:
        """What was used since `earlier`."""
        if self == earlier:
            return Spending()
        before = earlier.unpriced
        return Spending(
            self.reported - earlier.reported,
            self.known_cost - earlier.known_cost,
            {
                m: u - before.get(m, NO_USAGE)
                for m, u in self.unpriced.items()
                if u != before.get(m)
            },
            self.guessed_tokens - earlier.guessed_tokens,
        )


def _not_negative(record: object, attribute: object, value: Any) -> None:
    if value is not None and not (isinstance(value, int | float) and 0 <= value < float("inf")):
        raise ConfigError(f"A {type(record).__name__} takes numbers from 0 up, not {value!r}.")


@frozen
class Price:
    """Dollars per million tokens. Reasoning costs what other output does.

    `cached` defaults to the input price. `cache_write` defaults to 1.25 times the input price,
    which is what Anthropic and OpenAI charge for the cache writes that they report.
    """

    input: float = field(validator=_not_negative)
    output: float = field(validator=_not_negative)
    cached: float | None = field(default=None, validator=_not_negative)
    cache_write: float | None = field(default=None, validator=_not_negative)

    def of(self, usage: UsageSummary) -> float:
        cached = self.input if self.cached is None else self.cached
        written = 1.25 * self.input if self.cache_write is None else self.cache_write
        fresh = max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
        dollars = fresh * self.input + usage.cached_tokens * cached
        dollars += usage.cache_write_tokens * written
        return (dollars + usage.output_tokens * self.output) / 1e6


def _priced(record: object, attribute: object, prices: Any) -> None:
    if not isinstance(prices, dict) or not all(isinstance(p, Price) for p in prices.values()):
        raise ConfigError("prices must map each model to a Price, as in {model: Price(2, 8)}.")


@frozen(kw_only=True)
class Budget:
    """Limits for a whole run, sub-agents included: total tokens, dollars and active seconds.

    `prices` maps a model string to its `Price`, for models that report no cost.
    """

    tokens: int | None = field(default=None, validator=_not_negative)
    cost: float | None = field(default=None, validator=_not_negative)
    seconds: float | None = field(default=None, validator=_not_negative)
    prices: dict[str, Price] = field(factory=dict, validator=_priced)

    def __or__(self, other: Budget | None) -> Budget:
        """This budget with the limits that `other` sets."""
        if other is None:
            return self
        return Budget(
            tokens=self.tokens if other.tokens is None else other.tokens,
            cost=self.cost if other.cost is None else other.cost,
            seconds=self.seconds if other.seconds is None else other.seconds,
            prices={**self.prices, **other.prices},
        )
