"""Estimates what a reply cost from the table of list prices in `genai-prices`, if installed."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from attrs import evolve, frozen

from turnwheel import ModelResponse, UsageSummary


@frozen
class Charge:
    """The part of a reply's work that one model did. `terms` pick a price, as `speed` does."""

    model: str
    usage: UsageSummary
    terms: dict[str, Any]
    hour_long_writes: int = 0
    web_searches: int = 0


class PriceList:
    """The prices of the service at `url`, or else those of `vendor`.

    With neither, as for a server of the user's own, nothing is estimated.
    """

    def __init__(self, vendor: str | None = None, url: str | None = None) -> None:
        sources = ("provider_api_url", url), ("provider_id", vendor)
        self._sources = [{name: value} for name, value in sources if value]
        self._known: dict[str, dict[str, str] | None] = {}  # A search that fails is slow.

    def may_load(self, response: ModelResponse) -> bool:
        """Whether pricing this may load the table, which takes some tenths of a second."""
        return not self._known and self._needs_price(response)

    def priced(self, response: ModelResponse, charges: Iterable[Charge]) -> ModelResponse:
        """The response with an estimate, if it has no cost and the table knows its models."""
        if not self._needs_price(response):
            return response
        try:
            cost = sum(map(self._price, charges))
        except Exception:  # The reply has been paid for, so nothing here may lose it.
            return response
        return evolve(response, usage=evolve(response.usage, cost=cost, estimated=True))

    def _needs_price(self, response: ModelResponse) -> bool:
        return bool(response.usage.cost is None and response.usage.total_tokens and self._sources)

    def _price(self, charge: Charge) -> float:
        model = charge.model.removeprefix("models/")  # Google lists its models in this way.
        if model not in self._known:
            self._known[model] = next((s for s in self._sources if _lists(s, model)), None)
        if (source := self._known[model]) is None:
            raise LookupError(model)
        usage = charge.usage
        return _calculate(
            source,
            model,
            {name: value for name, value in charge.terms.items() if value},
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cached_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            cache_write_1h_tokens=charge.hour_long_writes,
            output_reasoning_tokens=usage.reasoning_tokens,
            web_searches=charge.web_searches,
        )


def _lists(source: dict[str, str], model: str) -> bool:
    try:
        _calculate(source, model, {})
    except (ImportError, LookupError):
        return False
    return True


def _calculate(source: dict[str, str], model: str, terms: dict[str, Any], **counts: int) -> float:
    table = import_module("genai_prices")
    price = table.calc_price(table.Usage(**counts), model, price_context=terms or None, **source)
    return float(price.total_price)
