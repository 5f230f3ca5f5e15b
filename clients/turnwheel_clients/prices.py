"""Estimates what a reply cost from the table of list prices in `genai-prices`, if installed."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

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
        self._vendor, self._url = vendor, url
        self._unlisted: set[tuple[str, ...]] = set()
        # Loading the table is slow. A vendor's every reply needs it, so that is done now, off any
        # event loop. A gateway reports its cost, and hardly ever needs it.
        self._table = self._load() if vendor else None

    def _load(self) -> Any:
        if not find_spec("genai_prices"):
            return None
        table = import_module("genai_prices")
        with suppress(LookupError):
            self._vendor = (
                table.data_snapshot.get_snapshot().find_provider(None, None, self._url).id
            )
        return table

    def priced(
        self, response: ModelResponse, charges: Sequence[Charge], tier: str | None = None
    ) -> ModelResponse:
        """The response with an estimate, if it has no cost and the table knows its models."""
        usage, models = response.usage, tuple(charge.model for charge in charges)
        if usage.cost is not None or not usage.total_tokens or models in self._unlisted:
            return response
        table = self._table = self._table or (self._url and self._load())
        if not (table and self._vendor):
            self._unlisted.add(models)
            return response
        try:
            cost = sum(
                table.calc_price(
                    table.Usage(**_counts(charge)),
                    charge.model.removeprefix("models/"),  # Google lists its models in this way.
                    provider_id=self._vendor,
                    price_context={"service_tier": tier} if tier else None,
                ).total_price
                for charge in charges
            )
        except LookupError:
            self._unlisted.add(models)  # The table is searched whole for a model that it lacks.
            return response
        except (ValueError, ArithmeticError):  # The counts are impossible.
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
