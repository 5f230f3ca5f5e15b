"""Measures of Turnwheel alone, in a full store: lists, sweeps and the inspector's pages."""

from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice

import httpx
from attrs import evolve

from tests.bench.contenders import open_contender
from tests.bench.contenders.turnwheel import Model
from tests.bench.measures import mean_seconds, new_id, warmed_up
from tests.bench.work import ANSWER, require
from turnwheel import Commit, Sleep, create_agent, define_tool

WANTED = 50  # paused runs under the label, spread evenly, whatever the store's size
LISTED = 20
BATCH = 500
LABEL, OTHER_LABEL = {"tenant": "wanted"}, {"tenant": "other"}
TOKEN = "bench"


def copier(runs, run_id):
    """Makes commits that copy a run. Driving 100,000 real ones would take minutes."""
    snapshots, (summary,) = runs.store.read(run_id), runs.list(id_prefix=run_id)

    def copy(id, **fields):
        copied = evolve(summary, id=id, **fields)
        return Commit(id, 0, snapshots, copied, new_id(), take=30, release=True)

    return copy


def append_all(runs, commits):
    while batch := list(islice(commits, BATCH)):
        require(not any(runs.store.append_many(batch)), "the store refused a run")


def filled(job):
    """A store of `work.runs` runs, and the ids of the wanted ones, newest first.

    Every other run has either the wanted label or the wanted status, so neither narrows much.
    """
    contender = warmed_up(job)
    runs, total = contender.runs, contender.work.runs
    source = open_contender(job | {"work": contender.work._replace(store="memory", gated=True)})

    def template(labels, status):
        run_id = source.agent.run(source.work.prompt, labels=labels).run.id
        if status == "completed":
            source.approve(run_id)
        return copier(source.runs, run_id)

    wanted = template(LABEL, "paused")
    others = template(LABEL, "completed"), template(OTHER_LABEL, "paused")
    for run in runs.list():
        runs.delete(run.id)
    ids, gap = [new_id() for _ in range(total)], total // WANTED
    commits = (
        (others[number % 2] if number % gap else wanted)(id, created_at_ms=number + 1)
        for number, id in enumerate(ids)
    )
    append_all(runs, commits)
    return contender, ids[::gap][::-1], ids[-1]


def labels(job):
    contender, wanted, _ = filled(job)
    action = partial(contender.runs.list, status="paused", labels=LABEL, limit=LISTED)

    def check(page):
        require([run.id for run in page] == wanted[:LISTED], "the wrong runs were listed")

    check(action())
    return lambda: {"list": mean_seconds(action, check)}


def inspector(contender):
    """A function that gets a page from a new inspector, with no socket in between."""
    from turnwheel.ui import create_app

    transport = httpx.ASGITransport(create_app(contender.runs, token=TOKEN))
    client = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")

    def get(path, **query):
        return contender.loop.run_until_complete(client.get(path, params=query | {"token": TOKEN}))

    get("/static/none")  # This builds the middleware, and reads no run.
    return get


def shows(text, response):
    require(response.status_code == 200, f"the inspector answered {response.status_code}")
    require(text in response.text, f"the page lacks {text!r}")


def first_view(contender, check, path, **query):
    """The seconds that a page takes in a new inspector, which has read no run yet."""
    return mean_seconds(lambda get: get(path, **query), check, lambda: [inspector(contender)])


def run_list(job):
    contender, _, newest = filled(job)
    return lambda: {"page": first_view(contender, partial(shows, newest), "/")}


def run_page(job):
    contender = warmed_up(job)
    contender.check(contender.drive(run_id := new_id()))
    return lambda: {"page": first_view(contender, partial(shows, ANSWER), "/run", id=run_id)}


def idle_sweep(job):
    """A look for due runs in a store whose `work.runs` runs all sleep until tomorrow."""
    contender = warmed_up(job)
    source = open_contender(job | {"work": contender.work._replace(store="memory")})
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    sleeper = source.agent.submit(source.work.prompt, start_at=tomorrow)
    copy = copier(source.runs, sleeper.run.id)
    append_all(contender.runs, (copy(new_id()) for _ in range(contender.work.runs)))

    def check(driven):
        require(not driven, "a sleeping run was driven")

    check(contender.agent.recover())
    return lambda: {"sweep": mean_seconds(contender.agent.recover, check)}


def questions(job):
    """A list of what waits for a person, among `work.runs` runs that are paused on a timer."""
    contender = warmed_up(job)

    def lookup(n: int) -> Sleep:
        return Sleep(86_400)

    napper = evolve(contender.agent.definition, tools=[define_tool(lookup)])
    source = create_agent(napper, store="memory:", client=Model(contender))
    sleeper = source.run(contender.work.prompt).run
    require(sleeper.status == "paused", "the sleeper did not pause")
    copy = copier(source.runs, sleeper.id)
    sleepers = (evolve(copy(new_id()), asks=False) for _ in range(contender.work.runs))
    append_all(contender.runs, sleepers)
    gated = open_contender(job | {"work": contender.work._replace(gated=True)})
    wanted = {gated.run(new_id()).run.id for _ in range(LISTED)}

    def action():
        return {question.run_id for question in contender.runs.questions()}

    def check(found):
        require(found == wanted, "the wrong questions were listed")

    check(action())
    return lambda: {"list": mean_seconds(action, check)}
