"""Estimates what a reply cost from the table of list prices in `genai-prices`, if installed."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

from attrs import evolve, frozen

from turnwheel import ModelResponse, UsageSummary


@frozen
class Charge:
    """The part of a reply's work that one model did."""

    model: str
    usage: UsageSummary
    hour_long_writes: int = 0
    web_searches: int = 0


class PriceList:
    """The prices of the service at `url`, or of `vendor` if the table does not know that URL.

    With neither, as for a server of the user's own, nothing is estimated.
    """

    def __init__(self, vendor: str | None = None, url: str | None = None) -> None:
        self._table = None
        self._vendor = vendor
        if (vendor or url) and find_spec("genai_prices"):
            self._table = import_module("genai_prices")
            snapshot = self._table.data_snapshot.get_snapshot()
            with suppress(LookupError):
                self._vendor = snapshot.find_provider(None, None, url).id

    def priced(
        self, response: ModelResponse, charges: Sequence[Charge], tier: str | None = None
    ) -> ModelResponse:
        """The response with an estimate, if it has no cost and the table knows its models."""
        usage = response.usage
        if not (self._table and self._vendor and usage.total_tokens) or usage.cost is not None:
            return response
        try:
            cost = sum(
                self._table.calc_price(
                    self._table.Usage(**_counts(charge)),
                    charge.model,
                    provider_id=self._vendor,
                    price_context={"service_tier": tier} if tier else None,
                ).total_price
                for charge in charges
            )
        except (LookupError, ValueError, ArithmeticError):
            # The model is unknown, or the counts are impossible.
            return response
        return evolve(response, usage=evolve(usage, cost=float(cost), estimated=True))


def _counts(charge: Charge) -> dict[str, int]:
    usage = charge.usage
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read_tokens": usage.cached_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
        "cache_write_1h_tokens": charge.hour_long_writes,
        "output_reasoning_tokens": usage.reasoning_tokens,
        "web_searches": charge.web_searches,
    }
