"""What is measured, inside a contender's process.

A measure takes a job, sets up, and returns a function that takes one sample: figures by name.
"""

from time import perf_counter
from uuid import uuid4

from tests.bench.contenders import open_contender
from tests.bench.measures.durability import check_durability

SAMPLE_SECONDS = 0.06
WARM_UP_RUNS = 3


def new_id():
    return uuid4().hex


def timed(function, *args):
    start = perf_counter()
    outcome = function(*args)
    return perf_counter() - start, outcome


def mean_seconds(action, check, prepare=tuple):
    """Repeat `action(*prepare())` for a sample's length. Only `action` is timed."""
    times, end = [], perf_counter() + SAMPLE_SECONDS
    while not times or perf_counter() < end:
        seconds, outcome = timed(action, *prepare())
        check(outcome)
        times.append(seconds)
    return sum(times) / len(times)


def warmed_up(job):
    """A contender that has done short runs, and has shown that it saves them durably."""
    contender = open_contender(job)
    work, contender.work = contender.work, contender.work.warm_up()
    for _ in range(WARM_UP_RUNS):
        contender.check(contender.drive(run_id := new_id()))
    if work.store != "memory" and hasattr(contender, "saved"):
        contender.work.check(contender.read(contender.saved(run_id)))
        check_durability(contender)
    contender.work = work
    return contender
