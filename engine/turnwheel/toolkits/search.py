"""Lets a model find the few tools that it needs among many."""

from __future__ import annotations

import json
import re
import sqlite3
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from turnwheel import ConfigError, Message, RunView, Tool, ToolFailed, define_tool

_MAX_FOUND = 5
_MAX_QUERY_WORDS = 64
_FILLER = re.compile(
    "an?|about|are|at|be|by|can|do|does|for|from|i|in|is|it|my|of|on|s|that|the|this|to|what|which|with"
)
# Tools are named with any word of a group.
_SYNONYMS = (
    ("create", "make", "new", "add"),
    ("get", "read", "retrieve", "fetch", "show", "view"),
    ("list", "all"),
    ("update", "edit", "modify", "change"),
    ("delete", "remove"),
    ("search", "find"),
    ("send", "post"),
    ("folder", "folders", "directory"),
    ("repo", "repos", "repository"),
)
_INDEX = "CREATE VIRTUAL TABLE tools USING fts5(name, description, parameters, tokenize=porter)"
# A word counts most in a tool's name, and least in its parameters.
_SEARCH = "SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 4, 2, 1), rowid LIMIT ?"


def tool_search(
    tools: Iterable[Tool | Callable[..., Any]],
    always: Iterable[Tool | Callable[..., Any] | str] = (),
) -> Callable[[RunView], list[Tool]]:
    """A value for `tools=`. The model sees `always`, `find_tools`, and what it has found so far.

    `always` holds further tools, or the ids of some of `tools`.
    """
    if isinstance(always, str):
        raise ConfigError(f"always must be a list, as in always=[{always!r}].")
    given, wanted = list(tools), list(always)
    every = [define_tool(tool) for tool in given]
    every += [define_tool(each) for each in wanted if not (isinstance(each, str) or each in given)]
    for id, count in Counter(["find_tools", *(tool.id for tool in every)]).items():
        if count > 1:
            raise ConfigError(f"Two tools have the id {id!r}. Rename or drop one.")
    hidden, shown = {tool.id: tool for tool in every}, []
    for id in (each if isinstance(each, str) else define_tool(each).id for each in wanted):
        if id not in hidden:
            raise ConfigError(f"always names {id!r} twice, or it is not among the tools.")
        shown.append(hidden.pop(id))
    return _Offer([*shown, _finder(list(hidden.values()))], hidden)


def _finder(tools: list[Tool]) -> Tool:
    rows = [(_spaced(tool.id), tool.spec.description, _parameter_words(tool)) for tool in tools]

    @define_tool(read_only=True)
    def find_tools(query: str) -> dict[str, list[str]]:
        """Search for more tools. Use this whenever none of your tools fits the task.

        Args:
            query: A few keywords for the action and its object, such as "create calendar event".
        """
        # An index takes milliseconds to build, and a kept one would need care in threads and forks.
        with closing(sqlite3.connect(":memory:")) as index:
            index.execute(_INDEX)
            index.executemany("INSERT INTO tools VALUES (?, ?, ?)", rows)
            best = index.execute(_SEARCH, (_any_word(query), _MAX_FOUND)).fetchall()
        if not best:
            raise ToolFailed("No tool matches. Try other words.")
        return {"now_available": [tools[row - 1].id for (row,) in best]}

    return find_tools


def _any_word(query: str) -> str:
    """An FTS5 query. The model's own words stand in it twice, so they outweigh their synonyms."""
    words = re.findall(r"[^\W_]+", _spaced(query).lower())[:_MAX_QUERY_WORDS]
    words = [word for word in words if not _FILLER.fullmatch(word)]
    words += [
        other for word in words for other in next((g for g in _SYNONYMS if word in g), [word])
    ]
    return " OR ".join(f'"{word}"' for word in words) or '""'


def _spaced(name: str) -> str:
    """`getUser` as two words. The index itself splits `get_user`."""
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", name)


def _parameter_words(tool: Tool) -> str:
    named = tool.parameters.get("properties", {}).items()
    return " ".join(
        f"{_spaced(name)} {schema.get('description', '')}"
        for name, schema in named
        if isinstance(schema, dict)
    )


class _Offer:
    """Reads what was found from the conversation, so that restarts, forks and edits all agree."""

    def __init__(self, shown: list[Tool], hidden: dict[str, Tool]) -> None:
        self._shown, self._hidden = shown, hidden
        # What a run had found by each step, for as long as that step's last message lives.
        self._found: dict[tuple[str, int], tuple[weakref.ref[Message], dict[str, Tool]]] = {}

    def __call__(self, run: RunView) -> list[Tool]:
        found: dict[str, Tool] = {}
        unread = []
        for at in reversed(range(len(run.messages))):
            known = self._found.get((run.run_id, at))
            if known and known[0]() is run.messages[at]:
                found = known[1]
                break
            unread.append(run.messages[at])
        for message in reversed(unread):
            if message.name == "find_tools" and message.outcome == "ok":
                found = found | self._named_in(message)
        if unread:
            key = run.run_id, len(run.messages) - 1
            self._found[key] = weakref.ref(unread[0], partial(self._found.pop, key)), found
        return [*self._shown, *found.values()]

    def _named_in(self, result: Message) -> dict[str, Tool]:
        """A deploy may have removed a tool since, and a fork may have replaced the result."""
        with suppress(ValueError, LookupError, TypeError):
            ids = json.loads(result.content)["now_available"]
            return {id: self._hidden[id] for id in ids if id in self._hidden}
        return {}
