"""Puts a Chat Completions stream back together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from attrs import Factory, define

from turnwheel import ModelDelta, ToolCall
from turnwheel_clients.formats.wire import Assembler, Json, ReportedFailure, dig, present

_TEXT_FIELDS: dict[str, Literal["text", "reasoning"]] = {
    "reasoning_content": "reasoning",
    "reasoning": "reasoning",
    "content": "text",
    "refusal": "text",
}
_GROWING_DETAILS = ("text", "summary", "data")


def content_text(content: Any) -> str:
    """Some servers send a list of parts where the format has a string."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") == "text")
    return content or ""


def thinking_text(content: Any) -> str:
    parts = content if isinstance(content, list) else ()
    return "".join(content_text(p["thinking"]) for p in parts if p.get("type") == "thinking")


@define
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = Factory(list)
    extra_content: Any = None

    def is_followed_by(self, id: str, name: str, arguments: str) -> bool:
        """Whether a fragment in this call's place begins another call."""
        if id and self.id:
            return id != self.id
        if not (name and self.name):
            return False
        # With no ids to go by, a name is either repeated on every fragment or a new call's.
        so_far = "".join(self.arguments)
        is_whole = so_far.endswith("}") and isinstance(ToolCall.parse("", "", so_far).input, dict)
        return name != self.name or (is_whole and bool(arguments))

    def whole(self) -> Json:
        function = {"name": self.name, "arguments": "".join(self.arguments)}
        return {"id": self.id, "function": function, "extra_content": self.extra_content}


class ChatAssembler(Assembler):
    def __init__(self) -> None:
        self._reply: Json = {}
        self._finish_reason: str | None = None
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}  # `None` is the latest call
        self._details: dict[object, Json] = {}
        self._extra_content: Any = None
        self._annotations: list[Json] = []

    def feed(self, kind: str, event: Json) -> Iterator[ModelDelta]:
        for name in ("id", "model", "provider", "usage", "service_tier"):
            if value := event.get(name):
                self._reply[name] = value
        if usage := dig(event, "x_groq", "usage"):
            self._reply["usage"] = usage
        for choice in event.get("choices") or ():
            if choice.get("error"):
                raise ReportedFailure(choice)
            if not choice.get("index"):
                self._finish_reason = choice.get("finish_reason") or self._finish_reason
                yield from self._add(choice.get("delta") or {})

    def _add(self, delta: Json) -> Iterator[ModelDelta]:
        if thought := thinking_text(delta.get("content")):
            self._texts["thinking"].append(thought)
            yield ModelDelta("reasoning", thought)
        for name, kind in _TEXT_FIELDS.items():
            is_copy = name == "reasoning" and delta.get("reasoning_content")
            if delta.get(name) and not is_copy:
                self._texts[name].append(text := content_text(delta[name]))
                yield ModelDelta(kind, text)
        for fragment in delta.get("tool_calls") or ():
            yield self._add_to_call(fragment)
        for piece in delta.get("reasoning_details") or ():
            self._add_detail(piece)
        self._annotations += delta.get("annotations") or ()
        self._extra_content = delta.get("extra_content") or self._extra_content

    def _add_to_call(self, fragment: Json) -> ModelDelta:
        function, index = fragment.get("function") or {}, fragment.get("index")
        id, name = fragment.get("id") or "", function.get("name") or ""
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else msgspec.json.encode(arguments).decode()
        call = self._by_index.get(index)
        if call is None or call.is_followed_by(id, name, arguments):
            self._calls.append(call := _Call())
            self._by_index[index] = self._by_index[None] = call
        call.id, call.name = call.id or id, call.name or name
        call.arguments.append(arguments)
        call.extra_content = fragment.get("extra_content") or call.extra_content
        return ModelDelta("tool_call", arguments, call.name)

    def _add_detail(self, piece: Json) -> None:
        key: object = piece.get("type"), piece.get("index")
        if piece.get("id") and self._details.get(key, piece).get("id") not in (None, piece["id"]):
            key = key, piece["id"]  # This is another item that shares the index.
        detail = self._details.setdefault(key, {})
        for name, value in piece.items():
            if name in _GROWING_DETAILS and detail.get(name):
                detail[name] += value or ""
            elif value or name not in detail:
                detail[name] = value

    def reply(self) -> Json | None:
        if not (self.done or self._finish_reason):
            return None
        message = {
            **{name: "".join(parts) for name, parts in self._texts.items()},
            "tool_calls": [call.whole() for call in self._calls],
            "reasoning_details": list(self._details.values()),
            "extra_content": self._extra_content,
            "annotations": self._annotations,
        }
        choice = present({"message": message, "finish_reason": self._finish_reason})
        return {**self._reply, "choices": [choice]}
