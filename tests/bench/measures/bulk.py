"""Measures of one pass over every run of a store."""

from tests.bench.contenders import open_contender
from tests.bench.measures import new_id, timed, warmed_up
from tests.bench.work import Work, require

WANTED = 10  # runs that hold the complaint, spread evenly
COMPLAINT = "My Kettle never came."


class Complaining(Work):
    prompt = COMPLAINT


def filled(job):
    """A contender with `work.runs` runs, and the ids of those that hold the complaint."""
    contender = warmed_up(job)
    work, gap = contender.work, contender.work.runs // WANTED
    wanted = {f"{number:032x}" for number in range(0, work.runs, gap)}
    ids = (f"{number:032x}" for number in range(work.runs))
    if job["adapter"] == "turnwheel":
        _copy_runs(job, contender.runs, ids, wanted)
        return contender, wanted
    contender.prepare_to_fill()
    for id in ids:
        contender.work = Complaining(*work) if id in wanted else work
        contender.check(contender.drive(id))
    return contender, wanted


def _copy_runs(job, runs, ids, wanted):
    from tests.bench.measures.browsing import append_all, copier

    source = open_contender(job | {"work": Work(*job["work"])._replace(store="memory")})
    usual, complaint = (
        copier(source.runs, source.agent.run(prompt, run_id=new_id()).run.id)
        for prompt in (source.work.prompt, COMPLAINT)
    )
    for run in runs.list():
        runs.delete(run.id)
    commits = (
        (complaint if id in wanted else usual)(id, created_at_ms=number + 1)
        for number, id in enumerate(ids)
    )
    append_all(runs, commits)


def _search(contender, wanted):
    require(set(contender.search("KETTLE never")) == wanted, "the wrong runs were found")


def _replay(contender, wanted):
    summary = contender.agent.replay_all()
    require((summary.replayed, summary.diverged) == (contender.work.runs, 0), "a wrong replay")


def _rate(key, go_through):
    def measure(job):
        contender, wanted = filled(job)
        go_through(contender, wanted)
        return lambda: {key: contender.work.runs / timed(go_through, contender, wanted)[0]}

    return measure


search, replay = _rate("search", _search), _rate("replay", _replay)
