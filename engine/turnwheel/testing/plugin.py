"""The pytest plugin, which collects each `ReplaySuite`. It loads no history until it meets one."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from turnwheel.errors import ConfigError


def pytest_pycollect_makeitem(collector: Any, name: str, obj: object) -> Any:
    replays = sys.modules.get("turnwheel.testing.replays")
    if replays and type(obj) is replays.ReplaySuite and collector.funcnamefilter(name):
        return SuiteCollector.from_parent(collector, name=name, suite=obj)
    return None


class SuiteCollector(pytest.Collector):
    """Its tests are plain functions, so marks and automatic fixtures apply to them."""

    def __init__(self, *, suite: Any, **options: Any) -> None:
        super().__init__(**options)
        self.suite = suite
        self.ran: dict[Path, set[str]] = {}

    def collect(self) -> Iterator[pytest.Item]:
        from turnwheel.history.exports import export_files

        folder = self.path.parent / self.suite.folder
        if not folder.is_dir():
            raise self.CollectError(f"{self.name}: there is no folder {folder}.")
        try:
            files = export_files([folder])
        except ConfigError as error:
            raise self.CollectError(error.message) from None
        for file in files:
            yield self._test(file.relative_to(folder).as_posix(), partial(self._replay, file))
        if self.suite.live_tools:
            yield self._test("live_tools", partial(self._check_live_tools, files))

    def _test(self, name: str, check: Any) -> pytest.Item:
        def test() -> None:
            __tracebackhide__ = True
            check()

        return pytest.Function.from_parent(self, name=name, callobj=test)

    def _replay(self, file: Path) -> None:
        __tracebackhide__ = True
        self.ran[file] = self.suite.check(file)

    def _check_live_tools(self, files: list[Path]) -> None:
        """It replays what this process has not, as when tests are picked or spread out."""
        from turnwheel.history.replay import check_all_ran

        ran = set[str]().union(*self.ran.values())
        for file in files:
            if file not in self.ran and not ran.issuperset(self.suite.live_tools):
                ran |= self.suite.check(file)
        check_all_ran(self.suite.live_tools, ran)
