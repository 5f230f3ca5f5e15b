"""What a run has used, in the detail that budgets need."""

from __future__ import annotations

from attrs import Factory, evolve, frozen

from turnwheel.records.model import NO_USAGE, UsageSummary


@frozen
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
