"""Reads an agent file. Its keys are the keyword arguments of what they build."""

from __future__ import annotations

import json
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import msgspec

from turnwheel.api.agent import Agent, create_agent
from turnwheel.declared.imports import import_from, import_named, nearest
from turnwheel.definition.agent import AgentDefinition
from turnwheel.definition.functions import define_tool
from turnwheel.definition.tools import Tool
from turnwheel.errors import AgentError, ConfigError
from turnwheel.records.budget import Budget, Price
from turnwheel.records.model import ModelSettings

MAX_FILE_BYTES = 2**20
Table = dict[str, Any]
_Seconds = Annotated[float, msgspec.Meta(gt=0)]

AGENT: Table = {
    "id": str,
    "model": str,
    "instructions": str,
    "version": str,
    "max_steps": int,
    "max_parallel_tools": int,
    "model_retries": int,
    "retry_backoff": float,
    "fallback_models": list[str],
    "output_type": str | Table,
    "output_retries": int,
    "human_review": str,
    "shape_messages": str,
    "stop_when": list[str],
    "budget": Table,
    "settings": Table,
    "tools": list[str | Table],
    "mcp": dict[str, Table],
}
BUDGET: Table = {**get_type_hints(Budget), "prices": dict[str, Table]}
TOOL: Table = {
    "use": str,
    "id": str,
    "description": str,
    "require_approval": bool | str,
    "idempotent": bool,
    "timeout": _Seconds,
}
STDIO: Table = {"command": str, "args": list[str], "env": dict[str, str], "cwd": str}
HTTP: Table = {"url": str, "headers": dict[str, str]}
CHOICES: Table = {
    "only": list[str],
    "require_approval": bool | list[str] | dict[str, bool | str],
    "idempotent": list[str],
    "prefix": str,
    "timeout": _Seconds,
    "listing": str,
}


def read_definition(file: Path, opened: ExitStack) -> AgentDefinition[Any]:
    """Paths and imports start from the file's folder. Its MCP servers are added to `opened`."""
    folder = file.absolute().parent
    with _within(str(file)):
        options = _checked(_parse(file), AGENT, "id", "model")
        import_from(folder)
        for key, build in _BUILDERS.items():
            if key in options:
                with _within(key):
                    options[key] = build(options[key])
        for name, server in options.pop("mcp", {}).items():
            with _within(f"mcp.{name}"):
                options.setdefault("tools", []).extend(_served(name, server, folder, opened))
        return AgentDefinition(**options)


def _parse(file: Path) -> Table:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
        if len(data) <= MAX_FILE_BYTES:
            return tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise ConfigError(f"{error.strerror}.") from None
    except UnicodeError as error:
        raise ConfigError(f"Save the file as UTF-8: {error}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"The file is not valid TOML: {error}.") from None
    raise ConfigError(f"The file is past the limit of {MAX_FILE_BYTES:,} bytes.")


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except (AgentError, msgspec.ValidationError) as error:
        raise ConfigError(f"{place}: {error}") from error


def _checked(table: Table, types: Mapping[str, Any], *required: str) -> Table:
    for key, value in table.items():
        if key not in types:
            hint = nearest(key, types) or f" The keys here: {', '.join(types)}."
            if key in AGENT:
                hint = " Move it above the first [table]."
            raise ConfigError(f"Unknown key {key!r}.{hint}")
        with _within(key):
            msgspec.convert(value, types[key])
    for key in required:
        if key not in table:
            raise ConfigError(f"The key {key!r} is missing.")
    return dict(table)


def _imported(value: Any) -> Any:
    return import_named(value) if isinstance(value, str) else value


def _budget(table: Table) -> Budget:
    limits = _checked(table, BUDGET)
    prices = {}
    for model, price in limits.pop("prices", {}).items():
        with _within(f"prices.{model}"):
            prices[model] = Price(**_checked(price, get_type_hints(Price), "input", "output"))
    return Budget(**limits, prices=prices)


def _tool(entry: str | Table) -> Tool:
    table = {"use": entry} if isinstance(entry, str) else entry
    with _within(str(table.get("use", "an entry"))):
        options = _checked(table, TOOL, "use")
        found = import_named(options.pop("use"))
        if "require_approval" in options:
            with _within("require_approval"):
                options["require_approval"] = _gate(options["require_approval"])
        if isinstance(found, AgentDefinition):
            found = create_agent(found, store="memory:")  # a child's runs go to its parent's store
        tool: Tool = define_tool(found.as_tool() if isinstance(found, Agent) else found, **options)
        return tool


def _gate(value: bool | str) -> Any:
    gate = value if isinstance(value, bool) else import_named(value, "true, false or MODULE:NAME")
    if isinstance(value, str) and not callable(gate):
        raise ConfigError(f"{value} is not a function (input, ctx).")
    return gate


def _served(name: str, table: Table, folder: Path, opened: ExitStack) -> list[Tool]:
    from turnwheel.integrations.mcp import MCPServer

    _checked(table, {**STDIO, **HTTP, **CHOICES, "connect_timeout": _Seconds})
    local = "command" in table
    if not (local or "url" in table) or table.keys() & (HTTP if local else STDIO):
        raise ConfigError("Give either command (with args, env, cwd) or url (with headers).")
    choices = {key: value for key, value in table.items() if key in CHOICES}
    reach = {key: value for key, value in table.items() if key not in CHOICES}
    if local:
        reach["cwd"] = folder / reach.get("cwd", "")
    if "listing" in choices:
        choices["listing"] = folder / choices["listing"]
    if isinstance(gates := choices.get("require_approval"), dict):
        choices["require_approval"] = {tool: _gate(gate) for tool, gate in gates.items()}
    server = MCPServer.stdio(**reach, name=name) if local else MCPServer.http(**reach, name=name)
    return opened.enter_context(server).tools(**choices)


_BUILDERS: Table = {
    "budget": _budget,
    "settings": lambda table: ModelSettings(**_checked(table, get_type_hints(ModelSettings))),
    "output_type": _imported,
    "human_review": import_named,
    "shape_messages": import_named,
    "stop_when": lambda paths: [import_named(path) for path in paths],
    "tools": lambda entries: [_tool(entry) for entry in entries],
}
