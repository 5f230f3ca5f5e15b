"""What a row of the benchmark is made of."""

from attrs import frozen

from tests.bench.work import Work

# By figure: the kind of quantity, and what it is counted for. Only a rate is better when higher.
UNITS = {
    "step": ("seconds", "/step"),
    **dict.fromkeys(["warm", "cold"], ("seconds", "/turn")),
    "call": ("seconds", "/call"),
    "rate": ("rate", " steps/s"),
    "deltas": ("rate", " deltas/s"),
    **dict.fromkeys(["search", "stats", "replay"], ("rate", " runs/s")),
    **dict.fromkeys(["process", "history", "glance", "whole", "list"], ("seconds", "")),
    **dict.fromkeys(["first", "scrub", "sweep"], ("seconds", "")),
    "file_per_step": ("bytes", "/step"),
    **dict.fromkeys(["file", "snapshots", "messages", "peak", "growth"], ("bytes", "")),
}


@frozen
class Setup:
    """A library in one configuration: a module of `contenders`, and options for its `open`.

    With a `revision`, Turnwheel's packages are taken from that commit of this repository.
    """

    name: str
    adapter: str
    options: tuple[tuple[str, int], ...] = ()
    revision: str | None = None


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
class Lead:
    """Turnwheel is at least this many times better than the best of the others."""

    times: float

    def judge(self, ours, theirs, kind):
        ratio = ours / theirs if kind == "rate" else theirs / ours
        return ratio, ratio >= self.times


@frozen
class Within:
    """Turnwheel's figure is at most this many times the other."""

    times: float

    def judge(self, ours, theirs, kind):
        return ours / theirs, ours / theirs <= self.times


@frozen
class Under:
    """Turnwheel's figure is at most this."""

    limit: float

    def judge(self, ours, theirs, kind):
        return None, ours <= self.limit


@frozen
class Over:
    """Turnwheel's figure is at least this."""

    limit: float

    def judge(self, ours, theirs, kind):
        return None, ours >= self.limit


@frozen
class Row:
    """The target is judged against `others`. The figures `beside` them are only shown."""

    id: str
    title: str
    ours: Figure
    others: tuple[Figure, ...]
    target: Lead | Within | Under | Over | None
    beside: tuple[Figure, ...] = ()
    rounds: int = 7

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
        """Those of `figures` that have a value, best first."""
        found = [figure for figure in figures if figure in self.values]
        return sorted(found, key=self.values.get, reverse=self.kind == "rate")

    def judge(self):
        """The ratio, and the verdict. A row that lacks a figure to judge has no ratio."""
        if set(self.failed) - set(self.row.beside):
            return None, "FAILED"
        if self.row.target is None:
            return None, ""
        best = next(map(self.values.get, self.ranked(self.row.others)), None)
        ratio, met = self.row.target.judge(self.values[self.row.ours], best, self.kind)
        return ratio, "met" if met else "MISSED"
