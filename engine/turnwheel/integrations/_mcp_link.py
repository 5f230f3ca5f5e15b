"""The connection to one MCP server. Everything here runs on the shared event loop."""

from __future__ import annotations

import asyncio
import atexit
import base64
import logging
import os
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import PurePosixPath
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any, TextIO
from urllib.parse import urlsplit

import msgspec
from attrs import frozen

from turnwheel.errors import ConfigError, OutcomeUnknown, ToolFailed
from turnwheel.records.model import File, Image, ToolSpec
from turnwheel.records.secrets import describe, scrub
from turnwheel.records.values import MAX_VALUE_BYTES
from turnwheel.runtime.loops import on_loop
from turnwheel.runtime.process import after_fork, in_thread

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult

log = logging.getLogger("turnwheel.mcp")
Transport = Callable[["Link"], AbstractAsyncContextManager[Any]]

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+|input:[\w-]+)(?::-((?:[^{}]|\{[^{}]*\})*))?\}")
# The SDK reports an answer that it could not read as if the server had sent these errors.
_UNREADABLE = ("Failed to parse JSON response", "Failed to parse SSE message", "SSE stream failed")
_MAX_PAGES = 100
_STATELESS_REVISION = "2026-07-28"  # From here on, a call that asks for input ends, and is resent.
_CANNOT_WAIT = (
    "The server asked for a person's input in mid-call. A run can wait for that only with "
    f"servers of MCP revision {_STATELESS_REVISION} or later, so upgrade the server."
)
_STDERR_CHARS = 500
_open: set[Link] = set()

Part = str | Image | File

# What every provider takes. Anything else would fail the next request, so it is only named.
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_DOCUMENTS = ("application/pdf",)


@frozen
class Listing:
    """What a server offers."""

    tools: list[ToolSpec]
    instructions: str | None = None


class InputRequired(Exception):
    """The server ended a call with `requests` for a person. It wants `state` sent back."""

    def __init__(self, requests: dict[str, Any], state: str | None) -> None:
        self.requests, self.state = requests, state


class StateExpired(ToolFailed):
    """The server has forgotten what it asked, and refused the call before its tool ran."""


class Link:
    """Connects when needed, and tells a call that was not sent from one that got no answer."""

    def __init__(self, name: str, transport: Transport, timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.stderr: TextIO | None = None
        self._name, self._transport, self._timeout = f"MCP server {name!r}", transport, timeout
        self._secrets: set[str] = set()
        self._lock, self._stop = asyncio.Lock(), asyncio.Event()
        self._holder: asyncio.Task[None] | None = None
        self._client: Client | None = None
        self._trouble = ""
        self._calls = 0

    async def listing(self) -> Listing:
        client, cursor = await self._ready(), None
        specs: list[ToolSpec] = []
        for _ in range(_MAX_PAGES):
            try:
                page = await asyncio.wait_for(client.list_tools(cursor=cursor), self._timeout)
            except Exception as error:
                cause = self._explain(error)
                raise ConfigError(f"The {self._name} did not list its tools: {cause}") from None
            specs += [ToolSpec(t.name, t.description or "", t.input_schema) for t in page.tools]
            cursor = page.next_cursor
            # Older revisions did not say, and their servers often end with an empty cursor.
            if cursor is None or (not cursor and client.protocol_version < _STATELESS_REVISION):
                return Listing(specs, client.instructions)
        raise ConfigError(f"The {self._name} lists tools past the limit of {_MAX_PAGES} pages.")

    async def call(
        self, name: str, input: Any, tell: Callable[[str], object], as_value: bool, **resent: Any
    ) -> Any:
        """`tell` is given the server's progress, and `resent` goes to the SDK's `call_tool`.

        With `as_value`, structured content is given as it is, and not as text for a model.
        """

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            count = f"{progress:g} of {total:g}" if total else f"{progress:g}"
            text = f"{message} ({count})" if message and total else message or count
            tell(scrub(text, self._secrets))

        client = await self._ready()
        self._calls += 1
        try:
            result = await client.call_tool(name, input, progress_callback=on_progress, **resent)
        except InputRequired:
            raise
        except Exception as error:
            if refusal := _refusal(error):
                is_stale = getattr(error, "data", None) == {"reason": "invalid_request_state"}
                failure = StateExpired if is_stale else ToolFailed
                raise failure(describe(refusal, self._secrets)) from None
            cause = self._explain(error)
            raise OutcomeUnknown(f"The {self._name} gave no answer: {cause}") from None
        finally:
            self._calls -= 1
            self._read_stderr()
        parts = _parts_of(result)
        if result.is_error:
            raise ToolFailed(scrub(_text_of(parts) or "The tool failed.", self._secrets))
        if not all(isinstance(part, str) for part in parts):
            return parts
        has_value = as_value and result.structured_content is not None
        return _value_of(result) if has_value else _text_of(parts)

    async def close(self) -> None:
        async with self._lock:
            await self._disconnect()

    def expand(self, text: str) -> str:
        """Fill in each `${NAME}` and `${NAME:-default}`, and keep NAME's value out of errors."""

        def value_of(match: re.Match[str]) -> str:
            name, default = match.groups()
            if default is not None and not os.environ.get(name):
                return self.expand(default)
            if name.startswith("input:"):
                raise ConfigError(f"only an editor can ask for {match[0]}. Use ${{NAME}} for it.")
            if name not in os.environ:
                raise ConfigError(f"set the environment variable {name}.")
            self._secrets.add(os.environ[name])
            return os.environ[name]

        return _VARIABLE.sub(value_of, text)

    def hidden(self, values: Mapping[str, str]) -> dict[str, str]:
        """`values` expanded. They stay out of errors."""
        expanded = {name: self.expand(value) for name, value in values.items()}
        for value in expanded.values():
            self.hide(value)
        return expanded

    def hide(self, value: str) -> None:
        """Keep `value` out of errors, and also the token in `Bearer TOKEN`."""
        self._secrets.update([value, *value.split()])

    async def _ready(self) -> Client:
        async with self._lock:
            if not (self._client and (self._calls or await self._answers(self._client))):
                await self._disconnect()
                await self._connect()
            assert self._client
            return self._client

    async def _answers(self, client: Client) -> bool:
        """A call sent to a server that died while idle would wrongly count as maybe done."""
        from mcp.shared.exceptions import SessionNotFoundError

        try:
            await asyncio.wait_for(client.list_tools(), self._timeout)
        except Exception as error:  # An error reply, such as a rate limit, proves that it is alive.
            return _is_a_reply(error) and not isinstance(error, SessionNotFoundError)
        return True

    async def _connect(self) -> None:
        try:  # This runs in a thread, because it takes a second and the loop is shared.
            await asyncio.wrap_future(in_thread(import_module, "mcp"))
        except ImportError as error:
            advice = "MCP tools need the 'mcp' extra: pip install 'turnwheel[mcp]'"
            raise ConfigError(f"{advice} ({error})") from None
        self._stop, self._trouble, settled = asyncio.Event(), "", asyncio.Event()
        self._holder = asyncio.create_task(self._hold(settled))
        _open.add(self)
        await settled.wait()
        if not self._client:
            raise ConfigError(f"Cannot connect to the {self._name}: {self._trouble}")

    async def _hold(self, settled: asyncio.Event) -> None:
        """The SDK's contexts must be entered and left by one task, which is this one."""
        import anyio
        from mcp import Client

        client = Client(
            self._transport(self),
            cache=None,
            validate_tool_results=False,
            elicitation_callback=_refuse_to_wait,
            middleware=[_ask_only_between_calls],
        )
        with TemporaryFile("a+", encoding="utf-8", errors="replace") as self.stderr:
            try:
                with anyio.fail_after(self._timeout) as deadline:
                    async with client:
                        deadline.deadline, self._client = float("inf"), client
                        settled.set()
                        await self._stop.wait()
            except Exception as error:
                self._trouble = self._explain(error)
            finally:
                self._client = self.stderr = None
                _open.discard(self)
                settled.set()

    async def _disconnect(self) -> None:
        self._client = None
        if self._holder:
            self._stop.set()
            await asyncio.wait([self._holder])

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text = f"nothing came within {self._timeout:g} seconds"
        if not isinstance(error, TimeoutError):
            from_http = hasattr(error.__cause__, "request")
            text = describe(error.__cause__ or error if from_http else error, self._secrets)
        said = self._read_stderr()[-_STDERR_CHARS:]
        return f"{text}. Its last words: {said}" if said else text

    def _read_stderr(self) -> str:
        """Move what the child process printed to the log, less any secrets."""
        if not self.stderr:
            return ""
        self.stderr.seek(0)
        said = self.stderr.read().strip()
        self.stderr.truncate(0)
        if said := said and scrub(said, self._secrets):
            log.info("%s: %s", self._name, said)
        return said


async def _ask_only_between_calls(message: Any, send: Any) -> Any:
    """An older revision asks within a live call, which cannot outlast a process. So it is not told
    that we take questions. A newer one's questions end the call here, before the SDK answers them.
    """
    if message.method == "initialize":
        offered = {k: v for k, v in message.params["capabilities"].items() if k != "elicitation"}
        message = replace(message, params={**message.params, "capabilities": offered})
    result = await send(message)
    if message.method == "tools/call" and (requests := result.get("inputRequests")):
        raise InputRequired(requests, result.get("requestState"))
    return result


async def _refuse_to_wait(context: object, params: object) -> Any:
    from mcp.types import INVALID_REQUEST, ErrorData

    log.warning(_CANNOT_WAIT)
    return ErrorData(code=INVALID_REQUEST, message=_CANNOT_WAIT)


def _is_a_reply(error: Exception) -> bool:
    """Whether the server itself sent this error."""
    from mcp import MCPError
    from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError

    if isinstance(error, ConnectionClosedError | RequestTimeoutError):
        return False
    return isinstance(error, MCPError) and not error.message.startswith(_UNREADABLE)


def _refusal(error: Exception) -> BaseException | None:
    """The error that shows that a call failed, or `None` if it may have run."""
    from mcp.client.oauth import OAuthError

    from turnwheel.integrations._mcp_http import NotRunError

    if isinstance(error.__cause__, NotRunError):
        return error.__cause__
    return error if _is_a_reply(error) or isinstance(error, OAuthError) else None


def _parts_of(result: CallToolResult) -> list[Part]:
    parts = [_part(block) for block in result.content]
    structured = result.structured_content
    if structured is not None and not _repeats(structured, result):
        parts.append(msgspec.json.encode(structured).decode())
    return parts


def _text_of(parts: list[Part]) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))


def _part(block: Any) -> Part:
    source = getattr(block, "resource", block)
    if isinstance(text := getattr(source, "text", None), str):
        return text
    data = getattr(source, "data", None) or getattr(source, "blob", None)
    media_type = (getattr(source, "mime_type", None) or "").partition(";")[0].strip().lower()
    try:
        content = base64.b64decode(data or "")
        if content and media_type in _IMAGES:
            return Image.from_bytes(content, media_type)
        if content and media_type in _DOCUMENTS:
            name = PurePosixPath(urlsplit(str(getattr(source, "uri", ""))).path).name
            return File.from_bytes(content, media_type, name or None)
        if content and (media_type.startswith("text/") or media_type.endswith(("json", "xml"))):
            return content.decode()
    except ValueError:
        pass
    about = (getattr(source, name, None) for name in ("mime_type", "uri", "name", "description"))
    named = " ".join(str(each) for each in (block.type, *about) if each)
    return f"[{named}, which cannot be shown]" if data else f"[{named}]"


def _repeats(structured: Any, result: CallToolResult) -> bool:
    """Servers are told to send structured content as text too, and often wrap it in one key."""
    texts = [block.text for block in result.content if block.type == "text"]
    blocks = [block.model_dump(by_alias=True, exclude_none=True) for block in result.content]
    values = [*map(_parsed, texts)]
    shown = [*texts, *values, texts, values, blocks] if result.content else []
    return structured in shown or _unwrapped(structured) in shown


def _value_of(result: CallToolResult) -> Any:
    """What the server's function returned. Its text shows whether a lone key is only a wrapper."""
    structured = result.structured_content
    texts = (_parsed(block.text) for block in result.content if block.type == "text")
    is_wrapped = structured not in texts and (_repeats(structured, result) or not result.content)
    return _unwrapped(structured) if is_wrapped else structured


def _unwrapped(structured: Any) -> Any:
    is_wrapped = isinstance(structured, dict) and structured.keys() in ({"result"}, {"content"})
    return next(iter(structured.values())) if is_wrapped else structured


def _parsed(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text


@asynccontextmanager
async def stdio(
    words: Sequence[str], env: Mapping[str, str], cwd: str | None, link: Link
) -> AsyncIterator[Any]:
    from mcp import StdioServerParameters, stdio_client

    command, *args = map(link.expand, words)
    cwd = cwd and link.expand(cwd)
    server = StdioServerParameters(command=command, args=args, env=link.hidden(env), cwd=cwd)
    assert link.stderr
    async with stdio_client(server, link.stderr) as streams:
        yield streams


@asynccontextmanager
async def http(url: str, headers: Mapping[str, str], auth: Any, link: Link) -> AsyncIterator[Any]:
    from mcp.client.streamable_http import streamable_http_client

    from turnwheel.integrations._mcp_http import Client

    headers = {name: value.strip() for name, value in link.hidden(headers).items()}
    for name, value in headers.items():
        # The client's own error would quote the value.
        if not (value.isascii() and value.isprintable()):
            raise ConfigError(f"the header {name!r} must be one line of ASCII.")
    async with (
        Client(headers, auth, link.hide) as client,
        streamable_http_client(
            link.expand(url),
            http_client=client,
            max_sse_event_size=MAX_VALUE_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams


@atexit.register
def _close_all() -> None:
    for closing in [on_loop(link.close()) for link in list(_open)]:
        closing.result()


after_fork(_open.clear)
