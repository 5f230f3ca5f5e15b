"""Who is calling, and which run each of their chats is."""

from __future__ import annotations

from collections.abc import Container, Mapping
from hashlib import sha256
from typing import Any

from attrs import field, frozen

from turnwheel.api.agent import Agent
from turnwheel.errors import ConfigError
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
