"""Every row of the benchmark, and its target."""

from attrs import evolve

from tests.bench.table import Figure, Lead, Over, Row, Setup, Trial, Under, Within
from tests.bench.work import NO_STEP_LIMIT, Work

TURNWHEEL = Setup("Turnwheel", "turnwheel")
RELEASE_0_1 = Setup("Turnwheel 0.1", "turnwheel", revision="a90bf0b")
COMMITS = Setup("two bare commits", "commits")
PHASEO = Setup("phaseo-agent-sdk", "phaseo")
BURR = Setup("Burr tuned", "burr")
BURR_COPYING = Setup("Burr", "burr", (("copying", True),))
DBOS = Setup("DBOS", "dbos")
GRAPH = Setup("LangGraph", "langgraph")
DELTA = Setup("LangGraph delta", "langgraph", (("snapshot_every", 100),))
DELTA_ONLY = Setup("LangGraph delta-only", "langgraph", (("snapshot_every", NO_STEP_LIMIT),))
GRAPH_SQL = Setup("LangGraph by SQL", "langgraph", (("sql", True),))
LANGCHAIN = Setup("LangChain", "langchain")
PYDANTIC_AI = Setup("Pydantic AI", "pydantic_ai")
SDKS = (PYDANTIC_AI, Setup("OpenAI Agents", "openai_agents"), LANGCHAIN)

RUNTIMES = (PHASEO, *SDKS)  # These run tools from a schema.
FLOORS = (BURR, GRAPH)  # In memory, these check nothing and keep nothing.
SAVED = (GRAPH, DELTA, BURR, DBOS)

STORES = {"memory": "Memory", "sqlite": "SQLite", "postgres": "PostgreSQL", "redis": "Redis"}
DATABASES = ("sqlite", "postgres")
STEPS = "running:steps"
LINEAR = Within(1.3)


def figure(setup, measure, work, key):
    return Figure(setup.name, Trial(setup, measure, work), key)


def race(id, title, work, peers, target, measure=STEPS, key="step", beside=(), **options):
    """Turnwheel against peers, on the same work."""

    def figures(setups):
        return tuple(figure(setup, measure, work, key) for setup in setups)

    ours = figure(TURNWHEEL, measure, work, key)
    return Row(id, title, ours, figures(peers), target, figures(beside), **options)


def contrast(id, title, work, label, changes, target, measure=STEPS, key="step"):
    """Turnwheel against itself, on work with some fields changed."""
    other = evolve(figure(TURNWHEEL, measure, work._replace(**changes), key), label=label)
    return Row(id, title, figure(TURNWHEEL, measure, work, key), (other,), target)


def step_rows():
    for steps in (8, 200):
        work, title = Work(steps=steps), f"Memory, {steps} steps"
        floors = (*FLOORS, BURR_COPYING)
        yield race(f"memory-{steps}", title, work, RUNTIMES, Lead(5), beside=floors)
    for store, steps, peers, target, over_floor in (
        ("sqlite", 8, (*SAVED, BURR_COPYING), Lead(2), Within(1.3)),
        ("sqlite", 200, (*SAVED, BURR_COPYING, DELTA_ONLY), Lead(5), Within(2)),
        ("postgres", 8, SAVED, Lead(2), None),
        ("postgres", 200, (*SAVED, DELTA_ONLY), Lead(3.5), None),
    ):
        work, title = Work(store, steps), f"{STORES[store]}, {steps} steps"
        yield race(f"{store}-{steps}", title, work, peers, target)
        if over_floor:
            yield race(f"commits-{steps}", f"{title}, over the floor", work, [COMMITS], over_floor)
    for store in ("memory", "sqlite"):
        work, title = Work(store, 200), f"{STORES[store]}, 200 steps, over the last release"
        yield race(f"release-{store}", title, work, [RELEASE_0_1], Within(1.1))
    for id, title, steps, streamed, target in (
        ("http", "HTTP", 8, False, None),
        ("http", "HTTP", 200, False, Lead(3)),
        ("http-streamed", "HTTP streamed", 8, True, Lead(3)),
        ("http-streamed", "HTTP streamed", 200, True, Lead(3)),
    ):
        work = Work(steps=steps, http=True, streamed=streamed)
        yield race(f"{id}-{steps}", f"{title}, {steps} steps", work, RUNTIMES, target)


WITH_CONTEXT = Work(steps=20, context_records=1000)
# A shape's id, title and work; then its peers that save nothing, and those that save each step.
SHAPES = (
    ("2000", "2,000 steps", Work(steps=2000), (PHASEO, LANGCHAIN), (DELTA_ONLY, DBOS)),
    ("1mb", "1 MB results", Work(result_bytes=1_000_000), RUNTIMES, SAVED),
    ("tools", "100 tools", Work(steps=20, tools=100), RUNTIMES, SAVED),
    ("calls", "20 calls in a turn", Work(calls=20), RUNTIMES, SAVED),
    ("non-latin", "non-Latin text", Work(steps=20, alphabet="mixed"), RUNTIMES, SAVED),
    ("context", "100 KB context", WITH_CONTEXT, RUNTIMES, SAVED),
    ("async", "async", Work(steps=20, asynchronous=True), SDKS, SAVED),
    ("streamed", "streamed", Work(steps=20, streamed=True), RUNTIMES, (GRAPH, DELTA, BURR)),
)


def shape_rows():
    for id, title, work, unsaved, saved in SHAPES:
        yield race(f"memory-{id}", f"Memory, {title}", work, unsaved, Lead(2), beside=FLOORS)
        stored = work._replace(store="sqlite")
        yield race(f"sqlite-{id}", f"SQLite, {title}", stored, saved, Lead(2))
    work = Work("sqlite", 20, encrypted=True)
    yield race("sqlite-encrypted", "SQLite, encrypted", work, (GRAPH, DELTA, DBOS), Lead(2))
    work = Work("sqlite", delegated=True)
    yield race("sub-agents", "Sub-agent calls", work, SAVED, Lead(2), key="call")


def conversation_rows():
    for key in ("warm", "cold"):
        work, title = Work("sqlite", 2, turns=200), f"200-turn conversation, {key}"
        yield race(f"conversation-{key}", title, work, SAVED, Lead(2), "turns:conversation", key)
    for store in DATABASES:
        work, measure = Work(store, 2, turns=2000, window=40), ("turns:late_turn", "cold")
        id, title = f"turn-{store}", f"A cold turn after 2,000, window of 40, {STORES[store]}"
        yield race(id, title, work, [GRAPH], Lead(2), *measure, beside=(BURR, DBOS))
        yield contrast(f"{id}-flat", title, work, "after 20", {"turns": 20}, Within(1.5), *measure)


def process_rows():
    for id, title, work, peers in (
        ("memory", "memory", Work(), (*FLOORS, *RUNTIMES)),
        ("sqlite", "SQLite", Work("sqlite"), (GRAPH, BURR, DBOS)),
        ("http", "HTTP", Work(http=True), RUNTIMES),
    ):
        title = f"Import, build and run, {title}"
        yield race(f"start-{id}", title, work, peers, Lead(1), "running:start_up", "process")
    work, title = Work("sqlite", 50, gated=True), "Continue a paused run in a new process"
    yield race("resume", title, work, SAVED, Lead(1), "running:resume", "process")


def crowd_rows():
    for store, lead in (("sqlite", 4), ("postgres", 2)):
        work = Work(store, 4, runs=1000, latency=0.05, asynchronous=True)
        for key, what, target in (
            ("rate", "throughput", Lead(lead)),
            ("peak", "peak memory", Lead(1)),
            ("growth", "memory over idle", Lead(1)),
        ):
            id, title = f"crowd-{store}-{key}", f"1,000 runs at once, {STORES[store]}, {what}"
            yield race(id, title, work, SAVED, target, "running:crowd", key, rounds=1)
    work, title = Work("redis", 10, runs=200, asynchronous=True), "200 runs at once, Redis"
    other = "on PostgreSQL", {"store": "postgres"}
    yield contrast("crowd-redis", title, work, *other, Lead(1), "running:crowd", "rate")
    work, title = Work("sqlite", runs=500), "500 chats streaming at once over HTTP"
    yield race("chats", title, work, [PYDANTIC_AI], Lead(5), "serving:chats", "deltas")


def size_rows():
    work, size = Work("sqlite", 200), "stored:size"
    peers = (*SAVED, DELTA_ONLY)
    file = race("bytes-peers", "File of a 200-step run", work, peers, Lead(2), size, "file")
    messages = (evolve(file.ours, label="the messages", key="messages"),)
    snapshots = evolve(file.ours, key="snapshots")
    yield file
    yield Row("bytes-limit", file.title, file.ours, (), Under(500_000))
    yield Row("bytes-file", file.title, file.ours, messages, Within(2.2))
    yield Row("bytes-snapshots", "Snapshots of a 200-step run", snapshots, messages, Within(1.6))
    work, title = Work("sqlite", 10_000), "File of a 10,000-step run"
    shorter = "at 1,000 steps", {"steps": 1000}
    yield contrast("bytes-linear", title, work, *shorter, Within(1.1), size, "file_per_step")


def reading_rows():
    for store, beside in (("sqlite", [BURR]), ("postgres", [])):
        work, measure, graphs = Work(store, 1000), "stored:reading", (GRAPH, DELTA)
        title = f"at a snapshot of 1,000 steps, {STORES[store]}"
        row = f"read-last-{store}", f"Status and last message {title}", work
        yield race(*row, graphs, Lead(2), measure, "glance", beside)
        row = f"read-all-{store}", f"Every message {title}", work
        yield race(*row, [RELEASE_0_1], Lead(3), measure, "whole", (*graphs, *beside))
    row = "read-history", "List the history of 200 steps, SQLite", Work("sqlite", 200)
    yield race(*row, (), None, "stored:history", "history", beside=graphs)


def bulk_rows():
    work = Work("sqlite", 3, runs=2000)
    for key, title in ("search", "Search"), ("stats", "Statistics of"), ("replay", "Replay"):
        ours = figure(TURNWHEEL, f"bulk:{key}", work, key)
        yield Row(f"bulk-{key}", f"{title} 2,000 three-step runs", ours, (), Over(10_000))
    row = "bulk-search-peer", "Search 2,000 three-step runs", work
    yield race(*row, [GRAPH, GRAPH_SQL], Lead(5), "bulk:search", "search", beside=[BURR])
    work, small = work._replace(runs=200_000), ("2,000 runs", {"runs": 2000})
    title = "Peak memory to search, count and replay 200,000 runs"
    row = contrast("bulk-memory", title, work, *small, LINEAR, "bulk:memory", "peak")
    yield evolve(row, rounds=1)


def growth_rows():
    for store in ("memory", "sqlite"):
        work, title = Work(store, 2000), f"{STORES[store]}, 2,000 steps"
        yield contrast(f"flat-{store}", title, work, "at 20 steps", {"steps": 20}, LINEAR)
    title, none = "Memory, 100 KB context", ("with none", {"context_records": 0})
    yield contrast("flat-context", title, WITH_CONTEXT, *none, Within(1.5))
    work, small = Work("sqlite", 1000), ("at 100 steps", {"steps": 100})
    yield contrast("replay", "Replay 1,000 steps", work, *small, LINEAR, "stored:replay")
    for store in DATABASES:
        work, small = Work(store, 2, runs=100_000), ("among 1,000", {"runs": 1000})
        title = f"List a label's paused runs among 100,000, {STORES[store]}"
        yield contrast(f"labels-{store}", title, work, *small, Within(2), "browsing:labels", "list")
    for store in (*DATABASES, "redis"):
        work, none = Work(store, 2, runs=100_000), ("with none", {"runs": 0})
        title = f"An idle sweep with 100,000 sleeping runs, {STORES[store]}"
        yield contrast(f"sweep-{store}", title, work, *none, LINEAR, "browsing:idle_sweep", "sweep")
    work, small = Work("sqlite", 2, runs=100_000), ("100 runs", {"runs": 100})
    title = "Inspector list, 100,000 runs, first view"
    yield contrast("ui-list", title, work, *small, Within(3), "browsing:run_list", "first")
    for key, what in (("first", "first view"), ("scrub", "a scrub backwards")):
        work, small = Work("sqlite", 1000), ("10 steps", {"steps": 10})
        title = f"Inspector page, 1,000 steps, {what}"
        yield contrast(f"ui-page-{key}", title, work, *small, Within(3), "browsing:run_page", key)


SECTIONS = {
    "A step": list(step_rows()),
    "Other shapes of run": list(shape_rows()),
    "Conversations": list(conversation_rows()),
    "A new process": list(process_rows()),
    "Many runs at once": list(crowd_rows()),
    "A stored run": [*size_rows(), *reading_rows()],
    "A whole store": list(bulk_rows()),
    "Growth with size": list(growth_rows()),
}
ROWS = [row for rows in SECTIONS.values() for row in rows]
