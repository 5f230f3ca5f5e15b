"""Results as text: lines for a terminal, and the tables of docs/benchmark.md."""

import os
import platform
import re
import sqlite3
import subprocess
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from tests.bench.rows import SECTIONS
from tests.bench.table import UNITS, Lead, Over, Under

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
    "pydantic-ai-slim",
)
COLUMNS = ("Row", "Work", "Turnwheel", "Against", "Ratio", "Target", "Result")
FIGURES = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- /figures -->)", re.DOTALL)


def digits(number):
    """Three significant digits, or all of the whole ones."""
    return f"{number:,.{0 if number >= 99.95 else 1 if number >= 9.995 else 2}f}"


def quantity(value, kind):
    scale, unit = next((each for each in SCALES[kind] if value >= each[0]), SCALES[kind][-1])
    return digits(value / scale) + unit


def target_text(result):
    target = result.row.target
    if target is None:
        return "none"
    if isinstance(target, Under | Over):
        return f"{'≤' if isinstance(target, Under) else '≥'} {quantity(target.limit, result.kind)}"
    return f"{'≥' if isinstance(target, Lead) else '≤'} {target.times:g}×"


def cells(result):
    """Turnwheel's figure, the others from best to worst, the ratio, the target and the verdict."""
    row, (ratio, verdict) = result.row, result.judge()
    shown = {figure: quantity(value, result.kind) for figure, value in result.values.items()}
    ours = shown[row.ours] + UNITS[row.ours.key][1] if row.ours in shown else "failed"
    others = [f"{figure.label} {shown[figure]}" for figure in result.ranked(row.others)]
    others += [f"({figure.label} {shown[figure]})" for figure in result.ranked(row.beside)]
    others += [f"{figure.label} failed" for figure in result.failed if figure != row.ours]
    return ours, others, f"{digits(ratio)}×" if ratio else "", target_text(result), verdict


def line(id, ours, others, ratio, target, verdict):
    return f"{id:24}{ours:>18}{ratio:>8}  {target:9}{verdict:8}{'; '.join(others)}"


def heading():
    return line("Row", "Turnwheel", ["Against, best first"], "Ratio", "Target", "Result")


def tally(results):
    counts = Counter(result.judge()[1] for result in results)
    return ", ".join(
        f"{count} {verdict.lower() or 'with no target'}" for verdict, count in counts.most_common()
    )


def rewrite(page, results):
    """Put the tables between the page's markers."""
    text, found = FIGURES.subn(lambda _: markdown(results), page.read_text(encoding="utf-8"))
    if not found:
        raise SystemExit(f"{page} lacks the lines <!-- figures --> and <!-- /figures -->.")
    page.write_text(text, encoding="utf-8")


def markdown(results):
    by_row = {result.row: result for result in results}
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    lines = [
        "",
        f"Of {len(results)} rows: {tally(results)}.",
        "",
        "- Command: `python -m tests.bench --write`",
        f"- Hardware: {hardware()}",
        f"- Software: {software()}",
        f"- Packages: {packages}",
    ]
    for title, rows in SECTIONS.items():
        lines += ["", f"### {title}", "", _table_line(COLUMNS), _table_line(["---"] * len(COLUMNS))]
        for row in rows:
            ours, others, *rest = cells(by_row[row])
            lines.append(_table_line([f"`{row.id}`", row.title, ours, "<br>".join(others), *rest]))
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
