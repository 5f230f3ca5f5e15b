"""Puts a Messages stream back together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from turnwheel import ModelDelta, ToolCall
from turnwheel_clients.formats.reply_text import PARAGRAPH
from turnwheel_clients.formats.wire import Assembler, Json, dig, present

_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


def is_server_tool(block: Json) -> bool:
    """Whether this is the call or the result of a tool that Anthropic runs within a reply."""
    return bool(block["type"].endswith(("_tool_use", "_tool_result")))


class MessagesAssembler(Assembler):
    def __init__(self) -> None:
        self._reply: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._stopped = self._has_spoken = self._was_narration = False

    def feed(self, kind: str, event: Json) -> Iterator[ModelDelta]:
        if kind == "content_block_delta":
            yield from self._add(event["index"], event["delta"])
        elif kind == "content_block_start":
            block = self._blocks[event["index"]] = event["content_block"]
            self._was_narration |= self._has_spoken and is_server_tool(block)
            if block["type"] == "text":
                if self._was_narration:
                    yield ModelDelta("text", PARAGRAPH)
                self._has_spoken, self._was_narration = True, False
            if block.get("text"):
                yield ModelDelta("text", block["text"])
        elif kind in ("message_start", "message_delta"):
            self._reply |= present(event.get("message") or event.get("delta") or {})
            self._usage |= present(event.get("usage") or dig(event, "message", "usage") or {})
        elif kind == "message_stop":
            self._stopped = self.done = True

    def _add(self, index: int, delta: Json) -> Iterator[ModelDelta]:
        if delta["type"] == "citations_delta":
            block = self._blocks[index]
            block["citations"] = block.get("citations") or []
            block["citations"].append(delta["citation"])
        elif delta["type"] == "compaction_delta":
            self._blocks[index] |= present({**delta, "type": None})
        elif field := _DELTA_FIELDS.get(delta["type"]):
            block, text = self._blocks[index], delta[field]
            self._pieces[index, field].append(text)
            if block["type"] == "tool_use":
                yield ModelDelta("tool_call", text, block["name"])
            elif field in ("text", "thinking"):
                yield ModelDelta("text" if field == "text" else "reasoning", text)

    def reply(self) -> Json | None:
        if not self._stopped:
            return None
        for (index, field), pieces in self._pieces.items():
            block, text = self._blocks[index], "".join(pieces)
            if field != "partial_json":
                block[field] = (block.get(field) or "") + text
            elif text:
                block["input"] = ToolCall.parse("", "", text).input
        return {**self._reply, "usage": self._usage, "content": list(self._blocks.values())}
