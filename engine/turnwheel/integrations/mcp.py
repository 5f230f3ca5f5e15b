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
from attrs import Factory, define, evolve

from turnwheel.definition.contexts import RuntimeContext
from turnwheel.definition.tools import Gate, Tool, is_portable_name, refuse_unknown_options
from turnwheel.errors import ConfigError, ToolFailed
from turnwheel.integrations import _mcp_link
from turnwheel.integrations._mcp_link import InputRequired, Link, Listing, StateExpired, Transport
from turnwheel.kernel.waits import InputRequest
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
# Other programs' settings are ignored, except those that would then do more, or less, than meant.
_NOT_FOLLOWED = {
    "disabled": "is disabled",
    "envFile": "has an envFile, which is not read. Name its variables in env, as ${NAME}",
    "headersHelper": "has a headersHelper, which is not run. Use headers, or MCPServer.http",
    **{
        key: f"has {key}, which is not followed. Remove it, and choose the tools with `only`"
        for key in ("disabledTools", "excludeTools", "includeTools")
    },
}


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

    `${NAME}` or `${NAME:-default}` in a command, argument, URL, header or `env` value is read from
    the environment on connecting. Those values, and all of `env` and `headers`, stay out of errors.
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
        transport = partial(_mcp_link.stdio, words, variables, str(cwd) if cwd else None)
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

    @classmethod
    def load(cls, path: str | Path, name: str, *, connect_timeout: float = 30) -> Self:
        """The server `name` of an `mcpServers` JSON file. A child runs in the file's folder."""
        entry, folder = _read_entry(Path(path), name), Path(path).absolute().parent
        if entry.command:
            env = {k: v if isinstance(v, str) else json.dumps(v) for k, v in entry.env.items()}
            cwd = entry.cwd if entry.cwd.startswith("${") else folder / entry.cwd
            args = [*map(str, entry.args)]
            return cls.stdio(
                entry.command, args, env=env, cwd=cwd, name=name, connect_timeout=connect_timeout
            )
        return cls.http(
            entry.address, headers=entry.headers, name=name, connect_timeout=connect_timeout
        )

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

    async def _execute(self, name: str, input: Any, ctx: RuntimeContext) -> Any:
        """Call a tool. While its server wants a person's input, return the next question."""
        # Whoever hears of progress must not hold up the loop that all servers share.
        tell = partial(asyncio.get_running_loop().call_soon_threadsafe, ctx.progress)  # type: ignore[arg-type]
        interview, has_restarted = _Interview(), False
        if ctx.inquiry:
            interview = msgspec.json.decode(ctx.inquiry.memo, type=_Interview)
            interview.answer(ctx.inquiry.answer)
        while not (question := interview.next_question(self.name)):
            call = partial(Link.call, as_value=ctx.is_in_program, **interview.resent())
            try:
                return await asyncio.wrap_future(on_loop(self._on_link(call, name, input, tell)))
            except InputRequired as required:
                interview.begin_round(required.requests, required.state)
            except StateExpired:
                if has_restarted:
                    raise
                interview, has_restarted = _Interview(reusable=interview.given), True
        return question

    async def _on_link(self, method: Callable[..., Any], *args: Any) -> Any:
        """The connection lives on the shared loop, so that any thread or loop can use it."""
        # A forked process has another loop, and needs a link of its own.
        if not self._link or self._link.loop is not asyncio.get_running_loop():
            self._link = self._new_link()
        return await method(self._link, *args)


class _Entry(msgspec.Struct, rename="camel"):
    """One server of an `mcpServers` file. Editors differ in what they call its address."""

    type: str = ""
    command: str = ""
    args: list[str | int] = []
    env: dict[str, str | int | float | bool] = {}
    cwd: str = ""
    url: str = ""
    server_url: str = ""
    http_url: str = ""
    headers: dict[str, str] = {}

    @property
    def address(self) -> str:
        return self.http_url or self.server_url or self.url


def _read_entry(file: Path, name: str) -> _Entry:
    try:
        config = msgspec.convert(json.loads(file.read_bytes()), dict[str, Any])
        servers = msgspec.convert(
            config.get("mcpServers", config.get("servers", {})), dict[str, Any]
        )
        if name not in servers:
            raise ValueError(
                f"no such server is under mcpServers. It has: {', '.join(servers) or 'none'}"
            )
        entry = msgspec.convert(servers[name], _Entry)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file} must be plain JSON, with no comments: {error}.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot load {name!r} from {file}: {error}.") from None
    problems = [advice for key, advice in _NOT_FOLLOWED.items() if servers[name].get(key)]
    if entry.type == "sse":
        problems.append("uses the old SSE transport. Give its streamable HTTP url")
    if bool(entry.command) == bool(entry.address):
        problems.append("needs either a command or a url")
    if problems:
        raise ConfigError(f"The server {name!r} of {file} {problems[0]}.")
    return entry


@define
class _Interview:
    """The questions of one call. It is stored with the pause, so that any process can go on.

    A server forgets its `state` after a while, or with its process. The call then starts again,
    and the answers that were `given` are `reusable`, once each, for the very same questions.
    """

    state: str | None = None
    requests: dict[str, Any] = Factory(dict)
    responses: dict[str, Any] = Factory(dict)
    given: list[tuple[Any, Any]] = Factory(list)
    reusable: list[tuple[Any, Any]] = Factory(list)

    def begin_round(self, requests: dict[str, Any], state: str | None) -> None:
        if other := {each["method"] for each in requests.values()} - {"elicitation/create"}:
            raise ToolFailed(f"The server asked for {min(other)}, which Turnwheel does not offer.")
        self.state, self.responses = state, {}
        self.requests = {key: request["params"] for key, request in requests.items()}

    def answer(self, content: Any) -> None:
        key, asked = next(iter(self.requests.items()))
        self.responses[key] = None if asked.get("mode") == "url" else content
        self.given.append((self.requests.pop(key), content))

    def next_question(self, server: str) -> InputRequest | None:
        for asked in list(self.requests.values()):
            earlier = next((each for each in self.reusable if each[0] == asked), None)
            if earlier is None:
                return _question(server, asked, msgspec.json.encode(self).decode())
            self.reusable.remove(earlier)
            self.answer(earlier[1])
        return None

    def resent(self) -> dict[str, Any]:
        if not self.responses:
            return {}
        from mcp.types import ElicitResult

        results = {k: ElicitResult(action="accept", content=v) for k, v in self.responses.items()}
        return {"input_responses": results, "request_state": self.state}


def _question(server: str, asked: dict[str, Any], memo: str) -> InputRequest:
    text = f"The MCP server {server!r} asks: {asked['message']}"
    if asked.get("mode") == "url":
        return InputRequest(
            f"{text} If you trust the address, visit it, then answer.", {"url": asked["url"]}, memo
        )
    # The protocol's forms are flat, and have no place for other fields.
    schema = {**_usable(asked["requestedSchema"]), "additionalProperties": False}
    return InputRequest(text, {"schema": schema}, memo)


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
