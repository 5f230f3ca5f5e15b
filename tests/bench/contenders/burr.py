"""Burr: a model action and a tool action over plain dicts, in a graph that is built once."""

from burr.core import ApplicationBuilder, GraphBuilder, State, action, when
from burr.core.persistence import SQLitePersister

from tests.bench.contenders import POOL_SIZE, Contender, plain

PARTITION = "bench"
FIELDS = {"reads": ["messages", "calls"], "writes": ["messages", "calls", "next"]}


def replace(state, **fields):
    """`State.update`, without its deep copy of each field that it replaces."""
    return State(state.get_all() | fields)


def graph_of(model, tools):
    return (
        GraphBuilder()
        .with_actions(model=model, tools=tools, end=stop)
        .with_transitions(
            ("model", "tools", when(next="tools")),
            ("tools", "model", when(next="model")),
            ("model", "end", when(next="end")),
            ("model", "model", when(next="model")),  # a new user turn
        )
        .build()
    )


@action(reads=[], writes=[])
def stop(state):
    """Never runs in a finished run: the application halts before it."""
    return state


class Adapter(Contender):
    def open(self):
        self.persister = self.reader = None
        if self.work.store != "memory":
            self._open_persisters()
        tools = self._tools(self._delegate if self.work.delegated else self._lookup)
        self.graph = graph_of(self._model(), tools)
        if self.work.delegated:
            self.child_graph = graph_of(self._child_model(), self._tools(self._lookup))

    def _open_persisters(self):
        """An async run saves through a persister of its own. The sync one reads it back."""
        if self.work.store == "sqlite":
            self.reader = SQLitePersister(self.database, connection=plain.connect(self.database))
        else:
            import psycopg2
            from burr.integrations.persisters.b_psycopg2 import PostgreSQLPersister

            connection = psycopg2.connect(self.database)
            connection.autocommit = True  # This spares each save two of its three round trips.
            self.reader = PostgreSQLPersister(connection)
        self.reader.initialize()
        self.persister = self.reader
        if self.work.asynchronous:
            self.persister = self.loop.run_until_complete(self._open_async_persister())

    async def _open_async_persister(self):
        if self.work.store == "sqlite":
            import aiosqlite
            from burr.integrations.persisters.b_aiosqlite import AsyncSQLitePersister

            connection = await aiosqlite.connect(self.database, check_same_thread=False)
            persister = AsyncSQLitePersister(connection)
        else:
            import asyncpg
            from burr.integrations.persisters.b_asyncpg import AsyncPostgreSQLPersister

            pool = await asyncpg.create_pool(self.database, min_size=POOL_SIZE, max_size=POOL_SIZE)
            persister = AsyncPostgreSQLPersister(pool=pool)
        await persister.initialize()
        return persister

    def ask_postgres(self, query):
        if self.work.asynchronous:
            return self.loop.run_until_complete(self.persister.pool.fetchrow(query))
        cursor = self.persister.connection.cursor()
        cursor.execute(query)
        return cursor.fetchone()

    def _replied(self, state, message):
        calls, messages = message["tool_calls"], [*state["messages"], message]
        return replace(state, messages=messages, calls=calls, next="tools" if calls else "end")

    def _child_model(self):
        @action(**FIELDS)
        def model(state):
            return self._replied(state, plain.child_reply(state["messages"]))

        return model

    def _model(self):
        @action(**FIELDS)
        def model(state):
            return self._replied(state, plain.reply(self.work, state["messages"]))

        @action(**FIELDS)
        async def amodel(state):
            await self.wait_for_model()
            return self._replied(state, plain.reply(self.work, state["messages"]))

        return amodel if self.work.asynchronous else model

    def _tools(self, lookup):
        @action(reads=[*FIELDS["reads"], "context"], writes=FIELDS["writes"])
        def tools(state):
            (call,) = state["calls"]
            messages = [*state["messages"], plain.result(call, lookup(call["input"]["n"], state))]
            return replace(state, messages=messages, calls=[], next="model")

        return tools

    def _lookup(self, n, state):
        return self.work.lookup(n, state["context"])

    def _delegate(self, n, state):
        child = self._builder(self.child_graph, None, [plain.user(str(n))]).build()
        return child.run(halt_before=["end"])[2]["messages"][-1]["text"]

    def _builder(self, graph, run_id, messages):
        builder = ApplicationBuilder().with_graph(graph).with_identifiers(run_id, PARTITION)
        builder = builder.with_state(messages=messages, calls=[], context=self.context)
        builder = builder.with_entrypoint("model")
        return builder.with_state_persister(self.persister) if self.persister else builder

    def _new(self, run_id):
        return self._builder(self.graph, run_id, [plain.user(self.work.prompt)])

    def _reopen(self, run_id):
        builder = ApplicationBuilder().with_graph(self.graph).with_identifiers(run_id, PARTITION)
        builder = builder.initialize_from(self.persister, False, {}, "model")
        return builder.with_state_persister(self.persister).build()

    def run(self, run_id):
        return self._new(run_id).build().run(halt_before=["end"])[2]

    async def arun(self, run_id):
        application = await self._new(run_id).abuild()
        return (await application.arun(halt_before=["end"]))[2]

    def follow_up(self, run_id):
        application = self._reopen(run_id)
        messages = [*application.state["messages"], plain.user(self.work.prompt)]
        application.update_state(replace(application.state, messages=messages, next="model"))
        return application.run(halt_before=["end"])[2]

    def saved(self, run_id):
        return self.reader.load(PARTITION, run_id)["state"]

    def prepare_to_fill(self):
        self.reader.connection.executescript("DELETE FROM burr_state; PRAGMA synchronous = OFF")

    def search(self, text):
        wanted = text.casefold()
        return [
            run_id
            for run_id in self.reader.list_app_ids(PARTITION)
            if any(wanted in each["text"].casefold() for each in self.saved(run_id)["messages"])
        ]

    def read(self, outcome):
        return plain.transcript(outcome["messages"])

    def close(self):
        self.persister.cleanup()
