"""`TURNWHEEL_FULL=1` runs these suites at full size, which takes some minutes."""

import itertools
import os

import pytest

FULL = os.environ.get("TURNWHEEL_FULL") == "1"
STORES, DRIVERS = ("sqlite", "postgres", "redis"), ("sync", "async")


def spread(name, values):
    """Run each value on every store and driver at full size. Otherwise they take turns."""
    if FULL:
        cases = itertools.product(values, DRIVERS, STORES)
    else:
        pairs = itertools.product(values, DRIVERS)
        cases = ((*pair, store) for pair, store in zip(pairs, itertools.cycle(STORES)))
    names = (name, "via", "store_url")
    return pytest.mark.parametrize(names, list(cases), indirect=names[1:])
