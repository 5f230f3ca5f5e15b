"""Tools from Model Context Protocol servers, through the official SDK."""

from __future__ import annotations

import asyncio
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack
from urllib.parse import urlsplit

import msgspec
from attrs import evolve

from turnwheel.definition.tools import Gate, Tool, is_portable_name, refuse_unknown_options
from turnwheel.errors import ConfigError
from turnwheel.integrations import _mcp_link
from turnwheel.integrations._mcp_link import Link, Listing, Transport
from turnwheel.records.model import ToolSpec
from turnwheel.records.values import copy_json
from turnwheel.runtime.loops import on_loop
from turnwheel.schema.json_schema import Schema, pointed_at, validator_for

if TYPE_CHECKING:
    import httpx
    import httpx2

__all__ = ["MCPServer"]

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_NESTED = {"items", "prefixItems", "additionalProperties", "additionalItems", "propertyNames"}
_NESTED |= {"anyOf", "oneOf", "allOf", "not", "if", "then", "else", "contains"}
_CHARACTER_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)
_LOOSE_IN_A_CLASS = re.compile(r"(\\[wdsWDS])-(?!\])|\\.|-(?=\\[wdsWDS])|(?<!^)\[")


class ToolChoices(TypedDict, total=False):
    """Which of a server's tools to offer, and how. Tools go by the server's own names."""

    only: Collection[str]
    require_approval: bool | Collection[str] | Mapping[str, Gate]
    read_only: Collection[str]
    idempotent: Collection[str]
    instructions: bool
    prefix: str
    timeout: float | None
    listing: str | Path


class MCPServer:
    """One server. It is started on first use, and again after it dies or is closed.

    `${NAME}` in a command, argument, URL, header or `env` value is read from the environment on
    connecting. Those values, and all of `env` and `headers`, stay out of errors.
    `instructions` is what the server says about itself, once its tools have been listed.
    """

    def __init__(self, name: str, transport: Transport, connect_timeout: float) -> None:
        self.name = name
        self.instructions: str | None = None
        self._new_link = partial(Link, name, transport, connect_timeout)
        self._link: Link | None = None

    @classmethod
    def stdio(
        cls,
        command: str | Path,
        args: Sequence[str | Path] = (),
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        name: str | None = None,
        connect_timeout: float = 30,
    ) -> Self:
        """A server that runs as a child process. It inherits only a few basic variables."""
        words = [str(word) for word in (command, *_names(args, "args"))]
        variables = {name: str(value) for name, value in (env or {}).items()}
        transport = partial(_mcp_link.stdio, words, variables, cwd)
        return cls(name or Path(command).name, transport, connect_timeout)

    @classmethod
    def http(
        cls,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        auth: httpx.Auth | httpx2.Auth | None = None,
        name: str | None = None,
        connect_timeout: float = 30,
    ) -> Self:
        """A server that speaks streamable HTTP. `auth` may be one of the SDK's OAuth classes."""
        if isinstance(auth, str):  # The client's own error would quote it.
            raise ConfigError("auth takes an httpx.Auth. Put a token in headers.")
        transport = partial(_mcp_link.http, url, dict(headers or {}), auth)
        return cls(name or urlsplit(url).hostname or "http", transport, connect_timeout)

    def tools(self, **choices: Unpack[ToolChoices]) -> list[Tool]:
        """The server's tools. Only `choices` say which are gated or harmless, never its hints.

        `require_approval` is True for all, a list of names, or a gate for each name. `timeout` is
        300 seconds unless set. `listing` names a file that keeps the tools' descriptions: once it
        exists, the server is not needed until a tool is called. The server's instructions go into
        the first tool's description, unless `instructions` is false.
        """
        refuse_unknown_options("tools()", choices, ToolChoices)
        listing = self._listing(choices.get("listing"))
        specs, self.instructions = {spec.id: spec for spec in listing.tools}, listing.instructions
        only = _names(choices.get("only", specs), "only")
        read_only = _names(choices.get("read_only", ()), "read_only")
        idempotent = _names(choices.get("idempotent", ()), "idempotent")
        gates = _gates(choices.get("require_approval", False), specs)
        for option, names in (
            ("only", only),
            ("read_only", read_only),
            ("idempotent", idempotent),
            ("require_approval", gates),
        ):
            if unknown := set(names) - specs.keys():
                raise ConfigError(
                    f"{option} names {min(unknown)!r}, which the MCP server {self.name!r} lacks. "
                    f"Its tools: {', '.join(specs)}."
                )
        tools = [
            Tool(
                _portable(choices.get("prefix", "") + name),
                spec.description,
                _usable(spec.parameters),
                partial(self._execute, name),
                require_approval=gates.get(name, False),
                read_only=name in read_only,
                idempotent=name in idempotent,
                timeout=choices.get("timeout", 300),
            )
            # They are sorted, because a server's own order may change.
            for name, spec in sorted(specs.items())
            if name in only
        ]
        if tools and self.instructions and choices.get("instructions", True):
            # They are the server's words, so they get a description's trust and no more.
            about = f"From the server of this tool, about all of its tools: {self.instructions}"
            tools[0] = evolve(tools[0], description=f"{tools[0].description}\n\n{about}".lstrip())
        return tools

    async def atools(self, **choices: Unpack[ToolChoices]) -> list[Tool]:
        """The async twin of `tools`."""
        return await asyncio.to_thread(self.tools, **choices)

    def close(self) -> None:
        """Disconnect, and stop the child process. It also happens when Python exits."""
        if self._link:
            on_loop(self._on_link(Link.close)).result()

    async def aclose(self) -> None:
        """The async twin of `close`."""
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def _listing(self, path: str | Path | None) -> Listing:
        file = Path(path) if path else None
        if file and file.exists():
            try:
                kept = msgspec.convert(json.loads(file.read_bytes()), Listing | list[ToolSpec])
            except (ValueError, msgspec.ValidationError) as error:
                raise ConfigError(f"{file} is damaged: {error}. Delete it to list anew.") from None
            return kept if isinstance(kept, Listing) else Listing(kept)
        listing: Listing = on_loop(self._on_link(Link.listing)).result()
        if file:
            # Other processes may be reading the file.
            draft = file.with_name(f"{file.name}.{os.getpid()}")
            file.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(msgspec.to_builtins(listing), indent=2) + "\n")
            draft.replace(file)
        return listing

    async def _execute(self, name: str, input: Any, ctx: object) -> Any:
        return await asyncio.wrap_future(on_loop(self._on_link(Link.call, name, input)))

    async def _on_link(self, method: Callable[..., Any], *args: Any) -> Any:
        """The connection lives on the shared loop, so that any thread or loop can use it."""
        # A forked process has another loop, and needs a link of its own.
        if not self._link or self._link.loop is not asyncio.get_running_loop():
            self._link = self._new_link()
        return await method(self._link, *args)


def _names(names: Any, option: str) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Collection):
        raise ConfigError(f"{option} must be a list of strings, not {type(names).__name__}.")
    return list(names)


def _gates(choice: Any, names: Collection[str]) -> Mapping[str, Gate]:
    if isinstance(choice, Mapping):
        return choice
    if isinstance(choice, bool) or callable(choice):
        return dict.fromkeys(names, choice)
    return dict.fromkeys(_names(choice, "require_approval"), True)


def _portable(name: str) -> str:
    """An id that providers accept. It depends on no other tool, so it is the same next time."""
    if is_portable_name(name):
        return name
    digest = sha256(name.encode(errors="replace")).hexdigest()[:6]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:57]}_{digest}"


def _usable(schema: Schema) -> Schema:
    """A copy in which each rule that cannot be enforced is prose. The server still enforces it."""
    schema = {"type": "object", "properties": {}, **copy_json(schema)}
    for node in _nodes(schema):
        if node.get("type") == "array":
            node.setdefault("items", {})  # OpenAI refuses an array without it
    if _compiles(schema):
        return schema
    if "$schema" in schema and not _compiles({"$schema": schema["$schema"]}):
        del schema["$schema"]
    draft = {key: schema[key] for key in schema.keys() & {"$schema"}}
    for node in _nodes(schema):
        if isinstance(pattern := node.get("pattern"), str):
            node["pattern"] = pattern if _compiles({"pattern": pattern}) else _escaped(pattern)
        if broken := [key for key in node if not _holds(key, node, schema, draft)]:
            rules = msgspec.json.encode({key: node.pop(key) for key in broken}).decode()
            node["description"] = f"{node.get('description', '')} {rules}".lstrip()
    if _compiles(schema):
        return schema
    return {"type": "object", "properties": {}, "description": msgspec.json.encode(schema).decode()}


def _escaped(pattern: str) -> str:
    """JavaScript takes the `-` of `[\\w-.]` and the `[` of `[[a]` literally. Say so outright."""

    def escape(match: re.Match[str]) -> str:
        if match[1]:
            return f"{match[1]}\\-"
        return match[0] if match[0].startswith("\\") else f"\\{match[0]}"

    return _CHARACTER_CLASS.sub(lambda match: _LOOSE_IN_A_CLASS.sub(escape, match[0]), pattern)


def _holds(keyword: str, node: Schema, root: Schema, draft: Schema) -> bool:
    """Whether one keyword is valid, leaving aside the schemas within it."""
    value = node[keyword]
    if keyword == "$ref":
        return isinstance(value, str) and pointed_at(value, root) is not None
    if keyword in _BY_NAME and isinstance(value, dict):
        value = {name: _blank(each) for name, each in value.items()}
    elif keyword in _NESTED:
        value = [*map(_blank, value)] if isinstance(value, list) else _blank(value)
    bounds: Schema = {key: node[key] for key in ("minimum", "maximum") if key in node}
    return _compiles(
        {**draft, **(bounds if keyword.startswith("exclusive") else {}), keyword: value}
    )


def _blank(schema: Any) -> Any:
    return {} if isinstance(schema, dict) else schema


def _compiles(schema: Schema) -> bool:
    try:
        validator_for(schema)
    except ValueError:
        return False
    return True


def _nodes(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for each in schema:
            yield from _nodes(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in list(schema.items()):
            if keyword in _BY_NAME and isinstance(value, dict):
                yield from _nodes(list(value.values()))
            elif keyword in _NESTED:
                yield from _nodes(value)
