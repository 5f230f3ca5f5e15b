"""Measures of one stored run: its size, and the time to read it back."""

import json
from functools import partial
from pathlib import Path
from statistics import mean, median

from tests.bench.contenders import open_contender
from tests.bench.measures import mean_seconds, new_id, timed, warmed_up
from tests.bench.work import ANSWER, require

SPREAD = 10  # snapshots loaded, at even distances through the run
LOADS = 3  # of each


def size(job):
    """The bytes of a new database that holds one run."""
    contender = open_contender(job)
    contender.check(contender.drive(run_id := new_id()))
    contender.check(contender.saved(run_id))
    figures = _contents(contender.runs, run_id) if job["adapter"] == "turnwheel" else {}
    contender.close()
    files = list(Path(job["database"]).parent.iterdir())
    require(len(files) == 1, f"closing left {[file.name for file in files]}")
    figures["file"] = files[0].stat().st_size
    figures["file_per_step"] = figures["file"] / contender.work.steps
    return lambda: figures


def _contents(runs, run_id):
    import attrs

    def is_set(field, value):
        return value != field.default

    messages = [attrs.asdict(message, filter=is_set) for message in runs.get(run_id).messages]
    text = json.dumps(messages, separators=(",", ":"), ensure_ascii=False)
    return {"messages": len(text.encode()), "snapshots": sum(map(len, runs.store.read(run_id)))}


def reading(job):
    contender = warmed_up(job)
    contender.check(contender.drive(run_id := new_id()))
    steps, snapshots = contender.work.steps, contender.snapshots(run_id)
    require(len(snapshots) >= 2 * steps - 1, f"{len(snapshots)} snapshots")

    def whole(run_id, snapshot):
        return contender.read(contender.saved(run_id, snapshot)).steps

    def seconds_to(read, part):
        snapshot = snapshots[len(snapshots) * part // SPREAD - 1]
        expected = steps * part // SPREAD
        times, outcomes = zip(*(timed(read, run_id, snapshot) for _ in range(LOADS)), strict=True)
        if read is whole:
            require(abs(outcomes[0] - expected) <= 1, f"a snapshot of {outcomes[0]} steps")
        else:
            results = map(contender.work.lookup, range(expected - 2, expected + 1))
            unfinished = [(False, text) for text in ("", *results)]
            possible = [(True, ANSWER)] if part == SPREAD else unfinished
            require(outcomes[0] in possible, "a wrong status or last message")
        return median(times)

    return lambda: {
        key: mean(seconds_to(read, part) for part in range(1, SPREAD + 1))
        for key, read in (("glance", contender.glance), ("whole", whole))
    }


def history(job):
    contender = warmed_up(job)
    contender.check(contender.drive(run_id := new_id()))
    expected = len(contender.snapshots(run_id))

    def check(entries):
        require(len(entries) == expected, f"a history of {len(entries)} snapshots")

    return lambda: {"history": mean_seconds(partial(contender.history, run_id), check)}


def replay(job):
    contender = warmed_up(job)
    contender.check(contender.drive(run_id := new_id()))

    def check(report):
        require(report.divergence is None, f"the replay diverged: {report.divergence}")
        contender.check(report.result)

    action = partial(contender.agent.replay, run_id)
    check(action())
    return lambda: {"step": mean_seconds(action, check) / contender.work.steps}
