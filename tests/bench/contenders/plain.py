"""Messages as plain dicts, for the libraries that have no agent loop of their own.

The keys are not `role` and `content`: LangGraph's `DeltaChannel` would turn such dicts into
LangChain messages, which are slower.
"""

import sqlite3

from tests.bench.work import Transcript


def user(text):
    return {"speaker": "user", "text": text}


def assistant(text, numbers):
    calls = [{"id": f"call_{n}", "name": "lookup", "input": {"n": n}} for n in numbers]
    return {"speaker": "assistant", "text": text, "tool_calls": calls}


def result(call, text):
    return {"speaker": "tool", "text": text, "tool_call_id": call["id"]}


def reply(work, messages):
    return assistant(*work.reply(work.step_after(len(messages))))


def child_reply(messages):
    """A sub-agent looks up the number that it is given, and answers with the record."""
    last = messages[-1]["text"]
    return assistant("", [int(last)]) if len(messages) == 1 else assistant(last, ())


def transcript(messages):
    return Transcript.of([(message["speaker"], message["text"]) for message in messages])


def connect(path):
    """SQLite at its fastest setting that syncs each commit."""
    connection = sqlite3.connect(path, check_same_thread=False)
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
    return connection
