"""Every row of the benchmark: those that are published, and the guards against growth."""

from attrs import evolve

from tests.bench.table import Figure, Row, Setup, Trial
from tests.bench.work import NO_STEP_LIMIT, Work

TURNWHEEL = Setup("Turnwheel", "turnwheel")
PHASEO = Setup("phaseo-agent-sdk", "phaseo")
BURR = Setup("Burr", "burr")
DBOS = Setup("DBOS", "dbos")
GRAPH = Setup("LangGraph", "langgraph")
DELTA = Setup("LangGraph", "langgraph", (("snapshot_every", 100),))
DELTA_ONLY = Setup("LangGraph", "langgraph", (("snapshot_every", NO_STEP_LIMIT),))
PYDANTIC_AI = Setup("Pydantic AI", "pydantic_ai")
SDKS = (PYDANTIC_AI, Setup("OpenAI Agents", "openai_agents"), Setup("LangChain", "langchain"))

RUNTIMES = (PHASEO, *SDKS)  # These run tools from a schema.
FLOORS = (BURR, GRAPH)  # In memory, these check nothing and keep nothing.
SAVED = (GRAPH, DELTA, BURR, DBOS)

STEPS = "running:steps"
DATABASES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}
WITH_CONTEXT = Work(steps=20, context_records=1000)


def figure(setup, measure, work, key):
    return Figure(setup.name, Trial(setup, measure, work), key)


def race(id, title, work, peers, measure=STEPS, key="step", beside=(), rounds=7):
    """Turnwheel against peers, on the same work."""

    def figures(setups):
        return tuple(figure(setup, measure, work, key) for setup in setups)

    ours = figure(TURNWHEEL, measure, work, key)
    return Row(id, title, ours, figures(peers), figures(beside), rounds)


def guard(id, title, work, label, changes, limit, measure=STEPS, key="step"):
    """Turnwheel against itself, on work with some fields changed."""
    other = evolve(figure(TURNWHEEL, measure, work._replace(**changes), key), label=label)
    return Row(f"guard-{id}", title, figure(TURNWHEEL, measure, work, key), (other,), limit=limit)


def saving_rows():
    yield race("sqlite-8", "A step of an 8-step run, SQLite", Work("sqlite"), SAVED)
    for store, name in DATABASES.items():
        title = f"A step of a 200-step run, {name}"
        yield race(f"{store}-200", title, Work(store, 200), (*SAVED, DELTA_ONLY))
    work, title = Work("sqlite", 2, turns=200), "A turn of a 200-turn conversation"
    yield race("conversation", title, work, SAVED, "turns:conversation", "turn")
    yield race("sub-agent", "A sub-agent's call", Work("sqlite", delegated=True), SAVED, key="call")
    for store, name in DATABASES.items():
        work = Work(store, 4, runs=1000, latency=0.05, asynchronous=True)
        crowd = {"work": work, "peers": SAVED, "measure": "running:crowd", "rounds": 3}
        yield race(f"crowd-{store}", f"1,000 runs at once, {name}", key="rate", **crowd)
    yield race("crowd-memory", "Peak memory of those runs, PostgreSQL", key="peak", **crowd)


def unsaved_rows():
    work = Work("sqlite", 3, calls=7, latency=0.2, lookup_latency=0.15, asynchronous=True)
    yield race("wait", "The wait for a run with 14 slow lookups, SQLite", work, SDKS, key="run")
    work, title = Work("sqlite", runs=500), "500 chats streaming at once, SQLite"
    yield race("chats", title, work, [PYDANTIC_AI], "serving:chats", "deltas")
    work, title = Work("sqlite", 2, calls=40, program="code"), "A call in code mode, SQLite"
    yield race("code-mode", title, work, [PYDANTIC_AI], key="call")
    for id, title, work in (
        ("200", "A step of a 200-step run", Work(steps=200)),
        ("context", "A step with a 100 KB context", WITH_CONTEXT),
        ("1mb", "A step with a 1 MB result", Work(result_bytes=1_000_000)),
    ):
        yield race(f"memory-{id}", f"{title}, in memory", work, RUNTIMES, beside=FLOORS)
    yield race("http", "A step over HTTP, in memory", Work(http=True), RUNTIMES)
    work = Work(http=True, streamed=True)
    yield race("http-streamed", "A streamed step over HTTP, in memory", work, RUNTIMES)
    for id, title, work, peers in (
        ("memory", "Start a process and run", Work(), (*FLOORS, *RUNTIMES)),
        ("http", "Start a process and run over HTTP", Work(http=True), RUNTIMES),
    ):
        yield race(f"start-{id}", title, work, peers, "running:start_up", "process")


def stored_rows():
    work, peers = Work("sqlite", 200), (*SAVED, DELTA_ONLY)
    yield race("file", "The file of a 200-step run", work, peers, "stored:size", "file", rounds=1)
    title = "Read every message of a 200-step run"
    yield race("read", title, work, SAVED, "stored:reading", "read")
    work = Work("sqlite", 3, runs=2000)
    yield race("search", "Search 2,000 runs for a phrase", work, FLOORS, "bulk:search", "search")
    yield race(
        "replay", "Replay 2,000 runs against today's code", work, (), "bulk:replay", "replay"
    )


def guard_rows():
    work, title = Work("sqlite", 2000), "A step of a 2,000-step run"
    yield guard("steps", title, work, "at 200", {"steps": 200}, 1.3)
    title, none = "A step with a 100 KB context", ("with none", {"context_records": 0})
    yield guard("context", title, WITH_CONTEXT, *none, 1.5)
    for calls in (40, 4000):
        work, title = Work("sqlite", 2, calls=calls, program="function"), "A program's inner call"
        plain = "a plain step", {"steps": calls + 1, "calls": 1, "program": None}
        yield guard(f"program-{calls}", f"{title}, of {calls:,}", work, *plain, 1.5, key="call")
    work, early = Work("sqlite", 2, turns=2000, window=40), ("after 20", {"turns": 20})
    title = "A turn after 2,000, with a window of 40"
    yield guard("turn", title, work, *early, 1.5, "turns:late_turn", "turn")
    for store, name in DATABASES.items():
        work, small = Work(store, 2, runs=100_000), ("among 1,000", {"runs": 1000})
        title = f"List a label's paused runs among 100,000, {name}"
        yield guard(f"labels-{store}", title, work, *small, 2, "browsing:labels", "list")
    for store, name in (DATABASES | {"redis": "Redis"}).items():
        work, none = Work(store, 2, runs=100_000), ("with none", {"runs": 0})
        title = f"An idle sweep with 100,000 sleeping runs, {name}"
        yield guard(f"sweep-{store}", title, work, *none, 1.3, "browsing:idle_sweep", "sweep")
        title = f"List the questions among 100,000 sleeping runs, {name}"
        yield guard(f"questions-{store}", title, work, *none, 1.3, "browsing:questions", "list")
    work, small = Work("sqlite", 2, runs=100_000), ("100 runs", {"runs": 100})
    title = "The inspector's list of 100,000 runs"
    yield guard("ui-list", title, work, *small, 3, "browsing:run_list", "page")
    work, small = Work("sqlite", 1000), ("10 steps", {"steps": 10})
    title = "The inspector's page of a 1,000-step run"
    yield guard("ui-run", title, work, *small, 3, "browsing:run_page", "page")


SECTIONS = {
    "Against peers that save every step": list(saving_rows()),
    "Against peers that save nothing": list(unsaved_rows()),
    "Stored runs, on SQLite": list(stored_rows()),
}
PUBLISHED = [row for rows in SECTIONS.values() for row in rows]
ROWS = [*PUBLISHED, *guard_rows()]
