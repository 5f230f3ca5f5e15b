"""`TURNWHEEL_FULL=1` runs these suites at full size, which takes some minutes."""

import os
from itertools import cycle, product

import pytest

FULL = os.environ.get("TURNWHEEL_FULL") == "1"
STORES, DRIVERS = ("sqlite", "redis", "postgres"), ("sync", "async")


def spread(**parameters):
    """Run each case on every store and driver at full size. Otherwise those take turns."""
    cases = product(*parameters.values())
    rows = product(cases, DRIVERS, STORES) if FULL else zip(cases, cycle(DRIVERS), cycle(STORES))
    fixtures = ["via", "store_url"]
    values = [(*case, driver, store) for case, driver, store in rows]
    return pytest.mark.parametrize([*parameters, *fixtures], values, indirect=fixtures)
