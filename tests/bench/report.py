"""Results as text: lines for a terminal, and the tables of docs/benchmark.md."""

import os
import platform
import re
import sqlite3
import subprocess
from importlib.metadata import version
from pathlib import Path

from tests.bench.rows import SECTIONS
from tests.bench.table import UNITS

SCALES = {
    "seconds": ((1, " s"), (1e-3, " ms"), (1e-6, " µs")),
    "bytes": ((1e6, " MB"), (1e3, " KB")),
    "rate": ((1, ""),),
}
PACKAGES = (
    "turnwheel",
    "apache-burr",
    "dbos",
    "langchain",
    "langchain-openai",
    "langgraph",
    "langgraph-checkpoint-postgres",
    "langgraph-checkpoint-sqlite",
    "openai",
    "openai-agents",
    "phaseo-agent-sdk",
    "pydantic-ai-harness",
    "pydantic-ai-slim",
)
COLUMNS = ("Work", "Turnwheel", "Best peer", "Turnwheel is", "Other peers")
LEVEL = 1.05  # A smaller ratio is within the noise.
FIGURES = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- /figures -->)", re.DOTALL)


def digits(number):
    """Three significant digits, or all of the whole ones."""
    return f"{number:,.{0 if number >= 99.95 else 1 if number >= 9.995 else 2}f}"


def quantity(value, kind):
    scale, unit = next((each for each in SCALES[kind] if value >= each[0]), SCALES[kind][-1])
    return digits(value / scale) + unit


def verdict(result):
    if not (lead := result.lead):
        return "failed" if result.failed else ""
    better, worse = ("smaller", "larger") if result.kind == "bytes" else ("faster", "slower")
    ratio = max(lead, 1 / lead)
    if ratio < LEVEL:
        return "level"
    return f"{ratio:.{0 if ratio >= 10 else 1}f}× {better if lead > 1 else worse}"


def cells(result):
    """Turnwheel's figure, the best other, and the rest from best to worst."""
    row = result.row
    shown = {figure: quantity(value, result.kind) for figure, value in result.values.items()}
    ours = shown[row.ours] + UNITS[row.ours.key][1] if row.ours in shown else "failed"
    others = [f"{figure.label} {shown[figure]}" for figure in result.ranked(row.others)] or ["none"]
    others += [f"({figure.label} {shown[figure]})" for figure in result.ranked(row.beside)]
    others += [f"{figure.label} failed" for figure in result.failed if figure != row.ours]
    return ours, others[0], ", ".join(others[1:])


def line(result):
    """A race shows Turnwheel's lead, and a guard shows its growth against the limit."""
    row, lead, (ours, best, rest) = result.row, result.lead, cells(result)
    ratio = f"{digits(lead)}×" if lead else ""
    if lead and row.limit:
        ratio = f"{digits(1 / lead)}× {'>' if result.is_past_limit else '≤'} {row.limit:g}×"
    return f"{row.id:22}{ours:>16}{ratio:>14}  {best}  {rest}"


def rewrite(page, results):
    """Put the tables between the page's markers."""
    text, found = FIGURES.subn(lambda _: markdown(results), page.read_text(encoding="utf-8"))
    if not found:
        raise SystemExit(f"{page} lacks the lines <!-- figures --> and <!-- /figures -->.")
    page.write_text(text, encoding="utf-8")


def markdown(results):
    by_row = {result.row: result for result in results}
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    lines = []
    for title, rows in SECTIONS.items():
        lines += ["", f"### {title}", "", _table_line(COLUMNS), _table_line(["---"] * len(COLUMNS))]
        for row in rows:
            ours, best, rest = cells(result := by_row[row])
            lines.append(_table_line([row.title, ours, best, verdict(result), rest]))
    lines += [
        "",
        "### The machine",
        "",
        f"- Hardware: {hardware()}",
        f"- Software: {software()}",
        f"- Packages: {packages}",
    ]
    return "\n".join([*lines, "", ""])


def _table_line(texts):
    return f"| {' | '.join(texts)} |"


def hardware():
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    processor = named[1] if named else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores of {processor}, {memory:.0f} GiB of memory"


def software():
    from tests.support.servers import find_program

    postgres = subprocess.check_output([find_program("postgres"), "--version"], text=True).split()
    redis = subprocess.check_output([find_program("redis-server"), "--version"], text=True).split()
    return (
        f"{platform.system()}, Python {platform.python_version()}, "
        f"SQLite {sqlite3.sqlite_version}, PostgreSQL {postgres[2]}, "
        f"Redis {redis[2].removeprefix('v=')}"
    )
