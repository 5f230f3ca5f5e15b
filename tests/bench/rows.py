"""Every row of the benchmark, and its target."""

from attrs import evolve

from tests.bench.table import Figure, Lead, Over, Row, Setup, Trial, Under, Within
from tests.bench.work import NO_STEP_LIMIT, Work

TURNWHEEL = Setup("Turnwheel", "turnwheel")
COMMITS = Setup("two bare commits", "commits")
PHASEO = Setup("phaseo-agent-sdk", "phaseo")
BURR = Setup("Burr tuned", "burr")
BURR_COPYING = Setup("Burr", "burr", (("copying", True),))
DBOS = Setup("DBOS", "dbos")
GRAPH = Setup("LangGraph", "langgraph")
DELTA = Setup("LangGraph delta", "langgraph", (("snapshot_every", 100),))
DELTA_ONLY = Setup("LangGraph delta-only", "langgraph", (("snapshot_every", NO_STEP_LIMIT),))
GRAPH_SQL = Setup("LangGraph by SQL", "langgraph", (("sql", True),))
SDKS = (
    Setup("Pydantic AI", "pydantic_ai"),
    Setup("OpenAI Agents", "openai_agents"),
    Setup("LangChain", "langchain"),
)

LOOPS = (PHASEO, GRAPH, BURR)
UNSAVED = (*LOOPS, *SDKS)
SAVED = (GRAPH, DELTA, BURR, DBOS)
OVER_HTTP = (PHASEO, *SDKS)

STEPS = "running:steps"
LINEAR = Within(1.3)


def figure(setup, measure, work, key):
    return Figure(setup.name, Trial(setup, measure, work), key)


def race(id, title, work, peers, target, measure=STEPS, key="step", **options):
    """Turnwheel against peers, on the same work."""
    ours, *others = (figure(setup, measure, work, key) for setup in (TURNWHEEL, *peers))
    return Row(id, title, ours, tuple(others), target, **options)


def growth(id, title, work, label, smaller, target, measure=STEPS, key="step"):
    """Turnwheel against itself, on work with the `smaller` fields."""
    small = evolve(figure(TURNWHEEL, measure, work._replace(**smaller), key), label=label)
    return Row(id, title, figure(TURNWHEEL, measure, work, key), (small,), target)


def step_rows():
    for steps in (8, 200):
        work, peers = Work(steps=steps), (*UNSAVED, BURR_COPYING)
        yield race(f"memory-{steps}", f"Memory, {steps} steps", work, peers, Lead(5))
    for steps, peers in ((8, SAVED), (200, (*SAVED, DELTA_ONLY))):
        work, title = Work("sqlite", steps), f"SQLite, {steps} steps"
        yield race(f"sqlite-{steps}", title, work, (*peers, BURR_COPYING), Lead(5))
        yield race(f"commits-{steps}", f"{title}, over the floor", work, [COMMITS], Within(2))
    for steps, peers in ((8, (GRAPH, DELTA, DBOS)), (200, (GRAPH, DELTA, DELTA_ONLY, DBOS))):
        work = Work("postgres", steps)
        yield race(f"postgres-{steps}", f"Postgres, {steps} steps", work, peers, Lead(3))
    for id, title, streamed in (("http", "HTTP", False), ("http-streamed", "HTTP streamed", True)):
        for steps in (8, 200):
            work = Work(steps=steps, http=True, streamed=streamed)
            yield race(f"{id}-{steps}", f"{title}, {steps} steps", work, OVER_HTTP, Lead(3))


# A shape's id, title and work; then its peers that save nothing, and those that save each step.
SHAPES = (
    ("2000", "2,000 steps", Work(steps=2000), LOOPS, (DELTA_ONLY, DBOS)),
    ("1mb", "1 MB results", Work(result_bytes=1_000_000), UNSAVED, SAVED),
    ("tools", "100 tools", Work(steps=20, tools=100), UNSAVED, SAVED),
    ("calls", "20 calls in a turn", Work(calls=20), UNSAVED, SAVED),
    ("non-latin", "non-Latin text", Work(steps=20, alphabet="mixed"), UNSAVED, SAVED),
    ("context", "100 KB context", Work(steps=20, context_records=1000), UNSAVED, SAVED),
    ("async", "async", Work(steps=20, asynchronous=True), (GRAPH, BURR, *SDKS), SAVED),
    ("streamed", "streamed", Work(steps=20, streamed=True), LOOPS, (GRAPH, DELTA, BURR)),
)
STORES = {"memory": "Memory", "sqlite": "SQLite", "postgres": "Postgres"}


def shape_rows():
    for id, title, work, unsaved, saved in SHAPES:
        for store, peers in (("memory", unsaved), ("sqlite", saved)):
            stored = work._replace(store=store)
            yield race(f"{store}-{id}", f"{STORES[store]}, {title}", stored, peers, Lead(2))
    work = Work("sqlite", 20, encrypted=True)
    yield race("sqlite-encrypted", "SQLite, encrypted", work, (GRAPH, DELTA, DBOS), Lead(2))
    work = Work("sqlite", 2, turns=200)
    yield race("conversation", "200-turn conversation", work, SAVED, Lead(2), key="turn")
    work = Work("sqlite", delegated=True)
    yield race("sub-agents", "Sub-agent calls", work, SAVED, Lead(2), key="call")


def process_rows():
    for id, title, work, peers in (
        ("memory", "memory", Work(), UNSAVED),
        ("sqlite", "SQLite", Work("sqlite"), (GRAPH, BURR, DBOS)),
        ("http", "HTTP", Work(http=True), OVER_HTTP),
    ):
        title = f"Import, build and run, {title}"
        yield race(f"start-{id}", title, work, peers, Lead(2), "running:start_up", "process")
    work, title = Work("sqlite", 50, gated=True), "Continue a paused run in a new process"
    yield race("resume", title, work, SAVED, Lead(2), "running:resume", "process")


def crowd_rows():
    for store in ("sqlite", "postgres"):
        work = Work(store, 4, runs=1000, latency=0.05, asynchronous=True)
        for key, what, target in (
            ("rate", "throughput", Lead(5)),
            ("peak", "peak memory", Lead(2)),
            ("growth", "memory over idle", Lead(2)),
        ):
            id, title = f"crowd-{store}-{key}", f"1,000 runs at once, {STORES[store]}, {what}"
            yield race(id, title, work, (GRAPH, DELTA), target, "running:crowd", key, rounds=1)


def stored_rows():
    work, size = Work("sqlite", 200), "stored:size"
    peers = (*SAVED, DELTA_ONLY)
    file = race("bytes-peers", "File of a 200-step run", work, peers, Lead(2), size, "file")
    messages = (evolve(file.ours, label="the messages", key="messages"),)
    snapshots = evolve(file.ours, key="snapshots")
    yield file
    yield Row("bytes-limit", file.title, file.ours, (), Under(500_000))
    yield Row("bytes-file", file.title, file.ours, messages, Within(2.2))
    yield Row("bytes-snapshots", "Snapshots of a 200-step run", snapshots, messages, Within(1.6))
    for key, title in (
        ("any", "Load a snapshot of 1,000 steps, mean"),
        ("last", "Load a snapshot of 1,000 steps, the last"),
        ("history", "List the history of 1,000 steps"),
    ):
        work = Work("sqlite", 1000)
        yield race(f"read-{key}", title, work, (GRAPH, DELTA), Lead(4), "stored:reading", key)


def growth_rows():
    for store in ("memory", "sqlite"):
        work, title = Work(store, 2000), f"{STORES[store]}, 2,000 steps"
        yield growth(f"flat-{store}", title, work, "at 20 steps", {"steps": 20}, LINEAR)
    work, small = Work("sqlite", 1000), ("at 100 steps", {"steps": 100})
    yield growth("replay", "Replay 1,000 steps", work, *small, LINEAR, "stored:replay")
    for store in ("sqlite", "postgres"):
        work, small = Work(store, 2, runs=100_000), ("among 1,000", {"runs": 1000})
        title = f"List a label's paused runs among 100,000, {STORES[store]}"
        yield growth(f"labels-{store}", title, work, *small, Within(2), "browsing:labels", "list")
    for key in ("first", "repeat"):
        work, small = Work("sqlite", 2, runs=100_000), ("100 runs", {"runs": 100})
        title = f"Inspector list, 100,000 runs, {key} view"
        yield growth(f"ui-list-{key}", title, work, *small, Within(3), "browsing:run_list", key)
    for key in ("first", "repeat"):
        work, small = Work("sqlite", 1000), ("10 steps", {"steps": 10})
        title = f"Inspector page, 1,000 steps, {key} view"
        yield growth(f"ui-page-{key}", title, work, *small, Within(3), "browsing:run_page", key)


def bulk_rows():
    work = Work("sqlite", 3, runs=2000)
    for key, title in ("search", "Search"), ("stats", "Statistics of"), ("replay", "Replay"):
        ours = figure(TURNWHEEL, f"bulk:{key}", work, key)
        yield Row(f"bulk-{key}", f"{title} 2,000 three-step runs", ours, (), Over(10_000))
    title = "Search 2,000 three-step runs"
    yield race(
        "bulk-search-peer", title, work, [GRAPH, GRAPH_SQL], Lead(5), "bulk:search", "search"
    )
    work, small = work._replace(runs=200_000), ("2,000 runs", {"runs": 2000})
    title = "Peak memory to search, count and replay 200,000 runs"
    row = growth("bulk-memory", title, work, *small, LINEAR, "bulk:memory", "peak")
    yield evolve(row, rounds=1)


SECTIONS = {
    "A step": list(step_rows()),
    "Other shapes of run": list(shape_rows()),
    "A new process": list(process_rows()),
    "Many runs at once": list(crowd_rows()),
    "A stored run": list(stored_rows()),
    "A whole store": list(bulk_rows()),
    "Growth with size": list(growth_rows()),
}
ROWS = [row for rows in SECTIONS.values() for row in rows]
