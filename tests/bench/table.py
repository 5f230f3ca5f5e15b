"""What a row of the benchmark is made of."""

from attrs import frozen

from tests.bench.work import Work

# By figure: the kind of quantity, and what it is counted for. Only a rate is better when higher.
UNITS = {
    **dict.fromkeys(["step", "turn", "call", "run", "process"], ("seconds", "")),
    **dict.fromkeys(["read", "list", "sweep", "page"], ("seconds", "")),
    "rate": ("rate", " steps/s"),
    "deltas": ("rate", " deltas/s"),
    **dict.fromkeys(["search", "replay"], ("rate", " runs/s")),
    **dict.fromkeys(["file", "peak"], ("bytes", "")),
}


@frozen
class Setup:
    """A library in one configuration: a module of `contenders`, and options for its `open`."""

    name: str
    adapter: str
    options: tuple[tuple[str, int], ...] = ()


@frozen
class Trial:
    """What one process does. `measure` names a function of `measures`, as MODULE:NAME."""

    setup: Setup
    measure: str
    work: Work


@frozen
class Figure:
    """One of the numbers that a trial yields."""

    label: str
    trial: Trial
    key: str


@frozen
class Row:
    """The ratio is to the best of `others`. The figures `beside` them are only shown.

    A guard has a `limit`: its figure may be at most that many times the other.
    """

    id: str
    title: str
    ours: Figure
    others: tuple[Figure, ...]
    beside: tuple[Figure, ...] = ()
    rounds: int = 7
    limit: float | None = None

    @property
    def figures(self):
        return self.ours, *self.others, *self.beside


@frozen
class Result:
    """A row, with the value of each figure. A trial that failed leaves its figures out."""

    row: Row
    values: dict[Figure, float]

    @property
    def kind(self):
        return UNITS[self.row.ours.key][0]

    @property
    def failed(self):
        return [figure for figure in self.row.figures if figure not in self.values]

    def ranked(self, figures):
        """The best figure of each library among `figures`, best first."""
        found = [figure for figure in figures if figure in self.values]
        best = {}
        for figure in sorted(found, key=self.values.get, reverse=self.kind == "rate"):
            best.setdefault(figure.label, figure)
        return list(best.values())

    @property
    def lead(self):
        """How many times better Turnwheel is than the best of the others."""
        if self.failed or not self.row.others:
            return None
        ours, theirs = self.values[self.row.ours], self.values[self.ranked(self.row.others)[0]]
        return ours / theirs if self.kind == "rate" else theirs / ours

    @property
    def is_past_limit(self):
        return bool(self.row.limit and self.lead and 1 / self.lead > self.row.limit)
