"""What the soak commands share."""

import argparse
import tempfile
import time
from contextlib import contextmanager

from tests.support.servers import Postgres, Redis


@contextmanager
def new_store(kind, folder):
    if kind == "sqlite":
        yield f"sqlite:///{folder}/runs.db"
    else:
        with {"postgres": Postgres, "redis": Redis}[kind]() as server:
            yield server.new_database()


def parser(description, **counts):
    options = argparse.ArgumentParser(description=description)
    for name, default in counts.items():
        options.add_argument(f"--{name}", type=int, default=default)
    return options


def report(soak, problems):
    """Run `soak(folder)`, print its figures, and fail if `problems(figures)` finds any."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="turnwheel-soak-") as folder:
        figures = soak(folder)
    for name, value in sorted(figures.items()):
        print(f"{name:<28}{value:>8}")
    print(f"{'seconds':<28}{time.monotonic() - began:>8.0f}")
    if found := problems(figures):
        raise SystemExit(f"FAILED: {found}")
