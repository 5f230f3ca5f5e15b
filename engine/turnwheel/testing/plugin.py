"""The pytest plugin, which collects each `ReplaySuite`. It loads nothing until it meets one."""

import sys
from typing import Any


def pytest_pycollect_makeitem(collector: Any, name: str, obj: object) -> Any:
    replays = sys.modules.get("turnwheel.testing.replays")
    if replays and type(obj) is replays.ReplaySuite and collector.funcnamefilter(name):
        from turnwheel.testing.suites import SuiteCollector

        return SuiteCollector.from_parent(collector, name=name, suite=obj)
    return None
