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
from turnwheel.declared.imports import Folder, import_named, nearest
from turnwheel.definition.agent import AgentDefinition, Compaction
from turnwheel.definition.tools import Tool, define_tool
from turnwheel.errors import AgentError, ConfigError
from turnwheel.records.model import ModelSettings
from turnwheel.records.spending import Budget, Price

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
    "check_input": str,
    "check_output": str,
    "stream_unchecked": bool,
    "stop_when": list[str],
    "budget": Table,
    "compaction": Table,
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
    "read_only": bool,
    "idempotent": bool,
    "parallel": bool,
    "background": bool,
    "reconcile": str,
    "timeout": _Seconds,
    "expires_after": _Seconds,
}
STDIO: Table = {"command": str, "args": list[str], "env": dict[str, str], "cwd": str}
HTTP: Table = {"url": str, "headers": dict[str, str], "auth": str}
CHOICES: Table = {
    "only": list[str],
    "require_approval": bool | list[str] | dict[str, bool | str],
    "read_only": list[str],
    "idempotent": list[str],
    "instructions": bool,
    "prefix": str,
    "timeout": _Seconds,
    "listing": str,
}


def read_definition(file: Path, opened: ExitStack) -> AgentDefinition[Any]:
    """Paths and imports start from the file's folder. Its MCP servers are added to `opened`."""
    with _within(str(file)):
        options = _checked(_parse(file), AGENT, "id", "model")
        folder = Folder(file.absolute().parent)
        for key, build in _BUILDERS.items():
            if key in options:
                with _within(key):
                    options[key] = build(options[key], folder)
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


def _imported(value: Any, folder: Folder) -> Any:
    return import_named(value, folder) if isinstance(value, str) else value


def _model(name: str, folder: Folder) -> str:
    """A scripted model names a module, which must be the one beside the file too."""
    provider, *path = name.split(":")
    if provider == "scripted" and len(path) == 2:
        return f"scripted:{folder.module_name(path[0])}:{path[1]}"
    return name


def _budget(table: Table, folder: Folder) -> Budget:
    limits = _checked(table, BUDGET)
    prices = {}
    for model, price in limits.pop("prices", {}).items():
        with _within(f"prices.{model}"):
            prices[model] = Price(**_checked(price, get_type_hints(Price), "input", "output"))
    return Budget(**limits, prices=prices)


def _tool(entry: str | Table, folder: Folder) -> Tool:
    table = {"use": entry} if isinstance(entry, str) else entry
    with _within(str(table.get("use", "an entry"))):
        options = _checked(table, TOOL, "use")
        found = import_named(options.pop("use"), folder)
        for key, build in (("require_approval", _gate), ("reconcile", _imported)):
            if key in options:
                with _within(key):
                    options[key] = build(options[key], folder)
        if isinstance(found, AgentDefinition):
            found = create_agent(found)
        tool: Tool = define_tool(found.as_tool() if isinstance(found, Agent) else found, **options)
        return tool


def _gate(value: bool | str, folder: Folder) -> Any:
    if isinstance(value, bool):
        return value
    if not callable(gate := import_named(value, folder, "true, false or MODULE:NAME")):
        raise ConfigError(f"{value} is not a function (input, ctx).")
    return gate


def _served(name: str, table: Table, folder: Folder, opened: ExitStack) -> list[Tool]:
    from turnwheel.integrations.mcp import MCPServer

    _checked(table, {**STDIO, **HTTP, **CHOICES, "file": str, "connect_timeout": _Seconds})
    ways = [way for way in (STDIO, HTTP, {"file": str}) if table.keys() & way]
    if len(ways) != 1 or not table.keys() & {"command", "url", "file"}:
        raise ConfigError(
            "Give either command (with args, env, cwd) or url (with headers, auth), "
            "or else an mcpServers file."
        )
    choices = {key: value for key, value in table.items() if key in CHOICES}
    reach = {key: value for key, value in table.items() if key not in CHOICES}
    if "command" in reach:
        reach["cwd"] = folder.path / reach.get("cwd", "")
    if "auth" in reach:
        reach["auth"] = import_named(reach["auth"], folder)
    if "listing" in choices:
        choices["listing"] = folder.path / choices["listing"]
    if isinstance(gates := choices.get("require_approval"), dict):
        choices["require_approval"] = {tool: _gate(gate, folder) for tool, gate in gates.items()}
    if "file" in reach:
        server = MCPServer.load(folder.path / reach.pop("file"), name, **reach)
    else:
        server = (MCPServer.stdio if "command" in reach else MCPServer.http)(**reach, name=name)
    return opened.enter_context(server).tools(**choices)


_BUILDERS: Table = {
    "model": _model,
    "fallback_models": lambda names, folder: [_model(name, folder) for name in names],
    "budget": _budget,
    "compaction": lambda table, _: Compaction(
        **_checked(table, get_type_hints(Compaction), "at_tokens")
    ),
    "settings": lambda table, _: ModelSettings(**_checked(table, get_type_hints(ModelSettings))),
    "output_type": _imported,
    "human_review": import_named,
    "shape_messages": import_named,
    "check_input": import_named,
    "check_output": import_named,
    "stop_when": lambda paths, folder: [import_named(path, folder) for path in paths],
    "tools": lambda entries, folder: [_tool(entry, folder) for entry in entries],
}
