"""Turns messages into Anthropic's content blocks, and blocks into a message.

A reply's opaque data is its layout: its list of blocks, with each text replaced by a slot and
each call by a placeholder.
"""

from __future__ import annotations

from turnwheel import Citation, File, Image, Message, ToolCall
from turnwheel_clients.formats import attachments
from turnwheel_clients.formats.messages_stream import is_server_tool
from turnwheel_clients.formats.reply_text import ReplyText, texts_for
from turnwheel_clients.formats.wire import Json, dig, input_of, present

THINKING = ("thinking", "redacted_thinking")


def user_blocks(message: Message) -> list[Json]:
    return [*_text_blocks(message.content), *_attached(message)] or _text_blocks("(empty)")


def result_block(message: Message) -> Json:
    text = (message.content.strip() or "Error") if message.is_error else message.content
    attached = _attached(message)
    content = [*_text_blocks(text), *attached] if attached else text or None
    fields = {"content": content, "is_error": message.is_error or None}
    return present({"type": "tool_result", "tool_use_id": message.tool_call_id, **fields})


def assistant_blocks(message: Message, layout: list[Json]) -> list[Json]:
    slots = [slot for slot in layout if slot["type"] == "text"]
    texts, calls = texts_for(message, slots), iter(message.tool_calls)
    blocks = []
    for slot in layout:
        if slot["type"] == "text":
            blocks += _text_blocks(next(texts))
        elif slot["type"] == "tool_use":
            if call := next(calls, None):
                blocks.append(slot | _call_block(call))
        elif slot["type"] != "container":
            blocks.append(slot)
    if not slots:
        blocks += _text_blocks(message.content)
    blocks += map(_call_block, calls)
    while blocks and blocks[-1]["type"] in THINKING:
        blocks.pop()  # A message may not end in thinking.
    return blocks


def read_blocks(reply: Json) -> tuple[Message, list[Json] | None]:
    """A reply's text, and its layout unless its text and calls say it all."""
    blocks, text = reply["content"], ReplyText()
    spoken = [at for at, block in enumerate(blocks) if block["type"] == "text"]
    # The answer is the last stretch of text. What came before a server's tool is narration.
    tools = [
        at for at, block in enumerate(blocks[: max(spoken, default=0)]) if is_server_tool(block)
    ]
    layout: list[Json] = []
    for at, block in enumerate(blocks):
        if block["type"] == "text":
            cited = [_citation(source, block["text"]) for source in block.get("citations") or ()]
            if tools and at < tools[-1]:
                continues = at > 0 and blocks[at - 1]["type"] == "text"
                slot = text.narrate(block["text"], continues=continues, citations=cited)
            else:
                slot = text.answer(block["text"], cited)
            layout.append({"type": "text", **slot})
        elif block["type"] == "tool_use":
            is_direct = dig(block, "caller", "type") in (None, "direct")
            layout.append({"type": "tool_use"} | ({} if is_direct else {"caller": block["caller"]}))
        elif block["type"] != "thinking" or block.get("signature"):
            # Thinking with no signature was cut off.
            layout.append(block)
    if container := dig(reply, "container", "id"):
        layout.append({"type": "container", "id": container})
    is_opaque = any(slot["type"] not in ("text", "tool_use") for slot in layout)
    return text.message(), layout if is_opaque else None


def _citation(source: Json, text: str) -> Citation:
    url, title = source.get("url") or source.get("source"), source.get("title")
    title = title or source.get("document_title")
    return Citation(url, title, source.get("cited_text"), 0, len(text))


def _text_blocks(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text.strip() else []  # A blank block is refused.


def _call_block(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": input_of(call)}


def _attached(message: Message) -> list[Json]:
    images, files = attachments.split(message)
    return [*map(_image_block, images), *map(_document_block, files)]


def _image_block(image: Image) -> Json:
    attachments.check_image(image)
    return {"type": "image", "source": _source(image)}


def _document_block(file: File) -> Json:
    if (text := attachments.text_of(file)) is not None:
        source = {"type": "text", "media_type": "text/plain", "data": text or "(empty)"}
    elif attachments.media_type(file) in (attachments.PDF, None):
        source = _source(file)
    else:
        raise attachments.refusal(file, "It reads PDF and text files.")
    return present({"type": "document", "source": source, "title": file.name})


def _source(item: Image | File) -> Json:
    if not attachments.is_inline(item):
        return {"type": "url", "url": item.url}
    kind, data = attachments.media_type(item), attachments.base64_of(item)
    return {"type": "base64", "media_type": kind, "data": data}
