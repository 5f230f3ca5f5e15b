"""What the store contract's tests are made of: writers, races between them, and wrong clocks."""

from __future__ import annotations

import multiprocessing
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, tzinfo
from functools import partial
from typing import Any, Self
from uuid import uuid4

import pytest
from attrs import Factory, define, evolve

from turnwheel import (
    Commit,
    Message,
    ModelRequest,
    ModelResponse,
    Query,
    RunConflict,
    RunStatus,
    RunSummary,
    Signal,
    Store,
    ToolCall,
)

LONG = 600.0  # A lease of this many seconds outlasts any test.
BRIEF = 0.01
EPOCH_MS = 1_800_000_000_000
_DEADLINE = 60.0

Meet = Callable[[], object]
Reopen = Callable[[], Store]
Job = Callable[[Store, Meet], Any]


@define
class Writer:
    """One lease holder's view of a run."""

    store: Store
    run_id: str = "run"
    fields: dict[str, Any] = Factory(dict)
    length: int = 0
    token: str = Factory(lambda: uuid4().hex)

    def commit(self, *snapshots: bytes, **options: Any) -> Commit:
        last = self.length + len(snapshots) - 1
        run = RunSummary(self.run_id, "agent", RunStatus.RUNNING, last, EPOCH_MS, EPOCH_MS, True)
        summary = evolve(run, **self.fields)
        return Commit(self.run_id, self.length, snapshots, summary, self.token, **options)

    def append(self, *snapshots: bytes, **options: Any) -> list[Signal]:
        return self.send(self.commit(*snapshots, **options))

    def send(self, commit: Commit) -> list[Signal]:
        signals = list(self.store.append(commit))
        self.length = commit.seq + len(commit.snapshots)
        return signals

    def renew(self, seconds: float = LONG) -> list[Signal]:
        return list(self.store.renew(self.run_id, self.token, seconds))

    def rival(self) -> Writer:
        return Writer(self.store, self.run_id, dict(self.fields), self.length)

    def stored(self, start: int = 0, stop: int | None = None) -> list[bytes]:
        return list(self.store.read(self.run_id, start, stop))

    def is_refused(self, *snapshots: bytes, **options: Any) -> bool:
        return not wins(self.store, self.commit(*snapshots, **options))


class Calls:
    """A model that makes one of `calls` in each reply, and then answers."""

    def __init__(self, *calls: ToolCall) -> None:
        self.calls = calls

    def generate(self, request: ModelRequest) -> ModelResponse:
        step = sum(message.role == "assistant" for message in request.messages)
        return ModelResponse(Message.assistant("Done.", self.calls[step : step + 1]))


def start(store: Store, run_id: str = "run", lease: float = LONG, **fields: Any) -> Writer:
    writer = Writer(store, run_id, fields)
    writer.append(b"0", take=lease)
    return writer


def wins(store: Store, commit: Commit) -> bool:
    try:
        store.append(commit)
    except RunConflict:
        return False
    return True


def optional(store: Store, name: str) -> Any:
    """An optional member. The test is skipped if the store does not have it."""
    if not hasattr(store, name):
        pytest.skip(f"{name} is optional")
    return getattr(store, name)


def outlast_brief_leases() -> None:
    time.sleep(BRIEF * 5)


def kinds(outcomes: Sequence[Any]) -> list[Any]:
    return [type(each) if isinstance(each, Exception) else [*each] for each in outcomes]


def every_call(store: Store, writer: Writer) -> list[Callable[[], object]]:
    run_id, token = writer.run_id, writer.token
    members = {
        "append_many": ([writer.commit(b"1")],),
        "renew_many": ([(run_id, token, LONG)],),
        "read_many": ([run_id],),
        "list_due": (Query(), 0),
        "read_checkpointed": (run_id,),
    }
    return [
        lambda: writer.append(b"1"),
        writer.stored,
        writer.renew,
        lambda: store.list(Query()),
        lambda: store.signal(run_id, b"stop"),
        *(
            partial(getattr(store, name), *arguments)
            for name, arguments in members.items()
            if hasattr(store, name)
        ),
        lambda: store.release(run_id, token),
        lambda: store.delete(run_id),
    ]


def together(*jobs: Callable[[], Any]) -> list[Any]:
    barrier = threading.Barrier(len(jobs))

    def run(job: Callable[[], Any]) -> Any:
        barrier.wait()
        return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run, jobs))


def race(store: Store, commits: Sequence[Commit]) -> list[Commit]:
    """Send all at once, and return the winners."""
    won = together(*(partial(wins, store, commit) for commit in commits))
    return [commit for commit, winner in zip(commits, won, strict=True) if winner]


def in_processes(reopen: Reopen, *jobs: Job) -> list[Any]:
    """Call each `job(store, meet)` in a forked process. `meet()` waits for all the others."""
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("This system cannot fork.")
    fork = multiprocessing.get_context("fork")
    barrier, results = fork.Barrier(len(jobs), timeout=_DEADLINE), fork.Queue()

    def main(place: int) -> None:
        try:
            with closing(reopen()) as store:
                results.put((place, jobs[place](store, barrier.wait), ""))
        except BaseException:
            results.put((place, None, traceback.format_exc()))
            barrier.abort()

    processes = [fork.Process(target=main, args=(place,)) for place in range(len(jobs))]
    for process in processes:
        process.start()
    try:
        ended = sorted(results.get(timeout=_DEADLINE) for _ in jobs)
    finally:
        for process in processes:
            process.join(1)
            process.kill()
    if failures := "".join(failure for _, _, failure in ended):
        pytest.fail(failures)
    return [result for _, result, _ in ended]


class _LikeItsBase(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__mro__[1])


class _Datetime(datetime, metaclass=_LikeItsBase):
    """The real class reads the system's clock for itself, and this one asks `time.time`."""

    @classmethod
    def now(cls, tz: tzinfo | None = None) -> Self:
        return cls.fromtimestamp(time.time(), tz)

    @classmethod
    def utcnow(cls) -> Self:
        return cls.now(UTC).replace(tzinfo=None)


def shift_clocks(seconds: float) -> None:
    """Move the clocks of `time` and `datetime` for good, also where they were imported by name."""
    real, real_ns = time.time, time.time_ns
    shifted: dict[int, object] = {
        id(_Datetime.__base__): _Datetime,
        id(real): lambda: real() + seconds,
        id(real_ns): lambda: real_ns() + int(seconds * 1e9),
    }
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        for name, value in list(names.items()):
            if id(value) in shifted:
                names[name] = shifted[id(value)]
