"""Limits on what a run may spend."""

from __future__ import annotations

from typing import Any

from attrs import field, frozen

from turnwheel.errors import ConfigError
from turnwheel.records.model import UsageSummary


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
