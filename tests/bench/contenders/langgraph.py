"""Bare LangGraph: a model node and a tool node over plain dicts, with no LangChain messages."""

import operator
from itertools import chain
from typing import Annotated, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.types import Command

from tests.bench.contenders import POOL_SIZE, Contender, plain
from tests.bench.work import NO_STEP_LIMIT


def extend(messages, writes):
    return [*messages, *chain.from_iterable(writes)]


class Adapter(Contender):
    def open(self, snapshot_every=None):
        """With `snapshot_every`, messages are a `DeltaChannel` that is saved whole that often."""
        work, self.channel = self.work, operator.add
        if snapshot_every:
            self.channel = DeltaChannel(extend, snapshot_frequency=snapshot_every)
        saves = work.store != "memory"
        self.options = {"durability": "sync"} if saves else {}
        if work.delegated:
            self.child = self._graph(self._child_model, self._tools).compile()
        nodes = self._model, self._delegate if work.delegated else self._tools
        if work.asynchronous:
            nodes = self._amodel, self._atools
        self.saver = self._open_saver() if saves else None
        self.graph = self._graph(*nodes).compile(checkpointer=self.saver)

    def _graph(self, model, tools):
        fields = {"messages": Annotated[list, self.channel]}
        graph = StateGraph(TypedDict("State", fields | ({"context": dict} if self.context else {})))
        graph.add_node("model", model).add_node("tools", tools)
        return graph.add_edge(START, "model").add_edge("tools", "model")

    def _open_saver(self):
        if self.work.asynchronous:
            return self.loop.run_until_complete(self._open_async_saver())
        if self.work.store == "postgres":
            from langgraph.checkpoint.postgres import PostgresSaver

            with PostgresSaver.from_conn_string(self.database) as saver:
                saver.setup()  # its migrations cannot run in a pipeline
            self.opened = PostgresSaver.from_conn_string(self.database, pipeline=True)
            return self.opened.__enter__()
        from langgraph.checkpoint.sqlite import SqliteSaver

        return SqliteSaver(plain.connect(self.database))

    async def _open_async_saver(self):
        if self.work.store == "postgres":
            from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
            from psycopg_pool import AsyncConnectionPool

            session = {"autocommit": True, "prepare_threshold": 0}
            pool = AsyncConnectionPool(
                self.database, min_size=POOL_SIZE, kwargs=session, timeout=600, open=False
            )
            await pool.open(wait=True)
            saver = AsyncPostgresSaver(pool)
        else:
            import aiosqlite
            from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

            saver = AsyncSqliteSaver(
                await aiosqlite.connect(self.database, check_same_thread=False)
            )
        await saver.setup()
        return saver

    def _model(self, state):
        return self._route(plain.reply(self.work, state["messages"]))

    def _child_model(self, state):
        return self._route(plain.child_reply(state["messages"]))

    def _route(self, message):
        """A `Command`, which is faster than a conditional edge."""
        update, calls = {"messages": [message]}, message["tool_calls"]
        return Command(update=update, goto="tools") if calls else update

    def _tools(self, state):
        (call,) = state["messages"][-1]["tool_calls"]
        text = self.work.lookup(call["input"]["n"], state.get("context"))
        return {"messages": [plain.result(call, text)]}

    def _delegate(self, state):
        (call,) = state["messages"][-1]["tool_calls"]
        done = self.child.invoke({"messages": [plain.user(str(call["input"]["n"]))]})
        return {"messages": [plain.result(call, done["messages"][-1]["text"])]}

    # An async graph would send each plain function to a thread.
    async def _amodel(self, state):
        await self.wait_for_model()
        return self._model(state)

    async def _atools(self, state):
        return self._tools(state)

    def _input(self):
        context = {"context": self.context} if self.context else {}
        return {"messages": [plain.user(self.work.prompt)], **context}

    def _config(self, run_id):
        return {"configurable": {"thread_id": run_id}, "recursion_limit": NO_STEP_LIMIT}

    def run(self, run_id):
        return self.graph.invoke(self._input(), self._config(run_id), **self.options)

    follow_up = run

    async def arun(self, run_id):
        return await self.graph.ainvoke(self._input(), self._config(run_id), **self.options)

    def saved(self, run_id):
        config = self._config(run_id)
        if self.work.asynchronous:
            return self.loop.run_until_complete(self.graph.aget_state(config)).values
        return self.graph.get_state(config).values

    def prepare_to_fill(self):
        self.saver.conn.executescript("DELETE FROM checkpoints; PRAGMA synchronous = OFF")

    def search(self, text):
        wanted = text.casefold()
        return [
            thread_id
            for thread_id, checkpoint in self._latest_checkpoints()
            if any(wanted in m["text"].casefold() for m in checkpoint["channel_values"]["messages"])
        ]

    def _latest_checkpoints(self):
        """The saver cannot list threads, so SQL does. Fetching with it is faster too."""
        latest = """SELECT thread_id, type, checkpoint FROM checkpoints WHERE rowid IN (
            SELECT rowid FROM (SELECT rowid, max(checkpoint_id) FROM checkpoints
            GROUP BY thread_id, checkpoint_ns))"""
        for id, *stored in self.saver.conn.execute(latest):
            yield id, self.saver.serde.loads_typed(tuple(stored))

    def read(self, outcome):
        return plain.transcript(outcome["messages"])

    def close(self):
        self.saver.conn.close()
