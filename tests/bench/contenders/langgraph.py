"""Bare LangGraph: a model node and a tool node over plain dicts, with no LangChain messages."""

import operator
import os
from itertools import chain
from typing import Annotated, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from tests.bench.contenders import KEY, POOL_SIZE, Contender, plain
from tests.bench.work import NO_STEP_LIMIT, words


def extend(messages, writes):
    return [*messages, *chain.from_iterable(writes)]


class Cipher:
    """AES-GCM from OpenSSL, which is faster than the PyCryptodome cipher that LangGraph offers."""

    def __init__(self):
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self.aes = AESGCM(KEY)

    def encrypt(self, plaintext):
        nonce = os.urandom(12)
        return "aes", nonce + self.aes.encrypt(nonce, plaintext, None)

    def decrypt(self, ciphername, ciphertext):
        return self.aes.decrypt(ciphertext[:12], ciphertext[12:], None)


class Adapter(Contender):
    def open(self, snapshot_every=None, sql=False):
        """With `snapshot_every`, messages are a `DeltaChannel` that is saved whole that often."""
        work, self.channel, self.searches_with_sql = self.work, operator.add, sql
        if snapshot_every:
            self.channel = DeltaChannel(extend, snapshot_frequency=snapshot_every)
        if work.window:
            self.channel = lambda messages, more: self.trimmed(messages + more)
        saves = work.store != "memory"
        self.options = {"durability": "sync"} if saves else {}
        # A task for each call is how LangGraph saves each result as it arrives.
        self.fans_out = saves and work.calls > 1
        if work.delegated:
            self.child = self._graph(self._child_model, self._tools).compile()
        nodes = self._model, self._delegate if work.delegated else self._tools
        if work.asynchronous:
            nodes = self._amodel, self._atools
        if work.streamed:
            nodes = self._streamed_model, self._tools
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
        from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
        from langgraph.checkpoint.sqlite import SqliteSaver

        serde = EncryptedSerializer(Cipher()) if self.work.encrypted else None
        return SqliteSaver(plain.connect(self.database), serde=serde)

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

    def _streamed_model(self, state, writer):
        message = plain.reply(self.work, state["messages"])
        for word in words(message["text"]):
            writer(word)
        return self._route(message)

    def _child_model(self, state):
        return self._route(plain.child_reply(state["messages"]))

    def _route(self, message):
        """A `Command`, which is faster than a conditional edge."""
        update, calls = {"messages": [message]}, message["tool_calls"]
        if self.fans_out:
            tasks = [Send("tools", {"messages": [{"tool_calls": [call]}]}) for call in calls]
            return Command(update=update, goto=tasks)
        return Command(update=update, goto="tools") if calls else update

    def _tools(self, state):
        results = []
        for call in state["messages"][-1]["tool_calls"]:
            n = call["input"]["n"]
            if self.work.needs_approval(n):
                interrupt(call)
            results.append(plain.result(call, self.work.lookup(n, state.get("context"))))
        return {"messages": results}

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

    follow_up = pause = run

    async def arun(self, run_id):
        return await self.graph.ainvoke(self._input(), self._config(run_id), **self.options)

    def stream(self, run_id):
        config, modes = self._config(run_id), ["custom", "values"]
        for mode, item in self.graph.stream(
            self._input(), config, stream_mode=modes, **self.options
        ):
            if mode == "custom":
                self.heard.append(item)
        return item

    def approve(self, run_id):
        return self.graph.invoke(Command(resume=True), self._config(run_id), **self.options)

    def saved(self, run_id, snapshot=None):
        config = snapshot or self._config(run_id)
        if self.work.asynchronous:
            return self.loop.run_until_complete(self.graph.aget_state(config)).values
        return self.graph.get_state(config).values

    def glance(self, run_id, snapshot):
        state = self.graph.get_state(snapshot)
        return not state.next, state.values["messages"][-1]["text"]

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
        """The saver cannot list threads, so SQL does. With `sql`, it fetches checkpoints too."""
        execute = self.saver.conn.execute
        if not self.searches_with_sql:
            for (id,) in execute("SELECT DISTINCT thread_id FROM checkpoints").fetchall():
                yield id, self.saver.get(self._config(id))
            return
        latest = """SELECT thread_id, type, checkpoint FROM checkpoints WHERE rowid IN (
            SELECT rowid FROM (SELECT rowid, max(checkpoint_id) FROM checkpoints
            GROUP BY thread_id, checkpoint_ns))"""
        for id, *stored in execute(latest):
            yield id, self.saver.serde.loads_typed(tuple(stored))

    def history(self, run_id):
        return list(self.graph.get_state_history(self._config(run_id)))

    def snapshots(self, run_id):
        """SQL lists the checkpoints, since the saver would load each of them."""
        on_postgres = self.work.store == "postgres"
        select = f"""SELECT checkpoint_id FROM checkpoints
            WHERE thread_id = {"%s" if on_postgres else "?"} ORDER BY checkpoint_id"""
        rows = self.saver.conn.execute(select, [run_id]).fetchall()
        ids = [row["checkpoint_id" if on_postgres else 0] for row in rows]
        return [{"configurable": {"thread_id": run_id, "checkpoint_id": id}} for id in ids]

    def read(self, outcome):
        return plain.transcript(outcome["messages"])

    def close(self):
        self.saver.conn.close()
