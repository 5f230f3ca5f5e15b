"""Who is calling, and the little that is taken from a request, whichever protocol it speaks."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any

from attrs import field, frozen
from starlette.exceptions import HTTPException

from turnwheel.api.agent import Agent
from turnwheel.errors import ConfigError
from turnwheel.records.model import File, Image, Message
from turnwheel.records.values import check_labels, check_name


def tool_names(names: Container[str]) -> Container[str]:
    """A string is refused, because every part of it would count as a name."""
    if isinstance(names, str) or not isinstance(names, Container):
        raise ConfigError(f"Tools are named in a list, such as ['refund'], not {names!r:.60}.")
    return names


def _caller_id(id: str) -> str:
    return check_name(id, "A caller's id", ConfigError)


def _labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    return check_labels(labels or {})


@frozen
class Caller:
    """The person behind a request, as `identify` vouches for them.

    A new chat gets `labels`, and each new turn gets `context`. `may_approve` names the tools whose
    calls this caller may approve or reject, and whose arguments they therefore see.
    """

    id: str = field(converter=_caller_id)
    labels: Mapping[str, str] = field(default=None, converter=_labels, kw_only=True)
    context: Mapping[str, Any] | None = field(default=None, kw_only=True)
    may_approve: Container[str] = field(default=(), converter=tool_names, kw_only=True)


def chat_run_id(agent: Agent[Any], caller_id: str, chat_id: str) -> str:
    """The id of the run that holds one caller's chat. No two callers can arrive at the same."""
    names = [agent.definition.id, _caller_id(caller_id), check_name(chat_id, "A chat's id")]
    return "chat_" + sha256("\n".join(names).encode()).hexdigest()[:32]


MAX_ATTACHMENTS = 100
_DATA_URL = re.compile(r"data:[\w.+-]+/[\w.+-]+(?:;[\w-]+=[\w.-]+)*;base64,[A-Za-z0-9+/]+={0,2}")
_HALF_PAIR = re.compile(
    rb"\\ud(?:[89ab]\w\w(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w\\ud)[c-f]\w\w)", re.IGNORECASE
)


@frozen
class Decision:
    """A caller's answer to the question `approval_id`."""

    approval_id: str
    is_approved: bool
    reason: str | None = None


@frozen
class Incoming:
    """A request to a chat. `key` is the id of `message`, which may have been sent before.

    With `rewrites`, the client has dropped whatever it held after that message.
    """

    chat_id: str
    decisions: Sequence[Decision] = ()
    message: Message | None = None
    key: str = ""
    rewrites: bool = False


def well_formed(body: bytes) -> bytes:
    """JavaScript cuts an emoji in two when it shortens text, and the parser refuses the half."""
    unmistakable = body.replace(rb"\\", rb"\u005c")  # Now each backslash begins an escape.
    return _HALF_PAIR.sub("\ufffd".encode(), unmistakable)


def user_message(texts: Iterable[str], attached: Sequence[tuple[str, str | None]]) -> Message:
    """A message from its texts, and from the URL and the name of each attachment."""
    if len(attached) > MAX_ATTACHMENTS:
        raise HTTPException(413, f"A message may have at most {MAX_ATTACHMENTS} attachments.")
    # Some model servers fetch a link themselves, from inside your network.
    if not all(_DATA_URL.fullmatch(url) for url, _ in attached):
        raise HTTPException(400, "An attachment must be a base64 data: URL, not a link or empty.")
    text = "\n\n".join(texts)
    if not (text.strip() or attached):
        raise HTTPException(400, "The message has no text and no attachment.")
    images = [Image(url) for url, _ in attached if url.startswith("data:image/")]
    files = [File(url, name) for url, name in attached if not url.startswith("data:image/")]
    return Message.user(text, images, files)
