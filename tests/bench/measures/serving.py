"""Measures of a web server, which `tests.bench.chats` starts and loads."""

from tests.bench.chats import deltas_per_second
from tests.bench.work import Work

APP_NAMES = {"turnwheel": "Turnwheel", "pydantic_ai": "Pydantic AI"}


def chats(job):
    name, work = APP_NAMES[job["adapter"]], Work(*job["work"])
    return lambda: {"deltas": deltas_per_second(name, work.runs)}
