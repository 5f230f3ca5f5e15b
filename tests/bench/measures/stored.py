"""Measures of one stored run: its size, and the time to read it back."""

from pathlib import Path

from tests.bench.contenders import open_contender
from tests.bench.measures import mean_seconds, new_id, warmed_up
from tests.bench.work import require


def size(job):
    """The bytes of a new database that holds one run."""
    contender = open_contender(job)
    contender.check(contender.drive(run_id := new_id()))
    contender.check(contender.saved(run_id))
    contender.close()
    files = list(Path(job["database"]).parent.iterdir())
    require(len(files) == 1, f"closing left {[file.name for file in files]}")
    return lambda: {"file": files[0].stat().st_size}


def reading(job):
    contender = warmed_up(job)
    contender.check(contender.drive(run_id := new_id()))

    def read():
        return contender.read(contender.saved(run_id))

    return lambda: {"read": mean_seconds(read, contender.work.check)}
