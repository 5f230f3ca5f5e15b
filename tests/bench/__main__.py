"""Run the same work on Turnwheel and its peers, and print each row."""

import argparse
import signal
from fnmatch import fnmatch
from time import perf_counter

from tests.bench import chart, report
from tests.bench.rows import ROWS
from tests.bench.runner import ROOT, Runner


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", metavar="ROW_PATTERN", help="a row's id, its first words, or a glob"
    )
    parser.add_argument("--list", action="store_true", help="list the rows and run nothing")
    parser.add_argument(
        "--write", action="store_true", help="update docs/benchmark.md and its chart"
    )
    arguments = parser.parse_args()
    if arguments.write and arguments.patterns:
        parser.error("--write publishes one whole run, so it takes no pattern.")
    for pattern in arguments.patterns:
        if not matching([pattern]):
            parser.error(f"No row matches {pattern!r}. See --list.")
    return arguments


def matching(patterns):
    globs = [glob for pattern in patterns for glob in (pattern, f"{pattern}-*")]
    return [row for row in ROWS if any(fnmatch(row.id, glob) for glob in globs)]


def main():
    arguments, start, results = parse_arguments(), perf_counter(), []
    rows = matching(arguments.patterns or ["*"])
    if arguments.list:
        print("\n".join(f"{row.id:24}{row.title}" for row in rows))
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    with Runner() as runner:
        for result in runner.run(rows):
            clock = f"{perf_counter() - start:4.0f} s"
            print(clock, report.line(result), flush=True)
            results.append(result)
    if arguments.write and not any(result.failed for result in results if not result.row.limit):
        report.rewrite(ROOT / "docs/benchmark.md", results)
        (ROOT / "docs/images/benchmark.svg").write_text(chart.draw(results), encoding="utf-8")
    if failed := [result.row.id for result in results if result.failed]:
        raise SystemExit(f"A contender failed in {', '.join(failed)}. Its error is above.")


if __name__ == "__main__":
    main()
