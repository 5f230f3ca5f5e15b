"""Turns messages into the items of the Responses format, and items into a message.

A reply's opaque data is its layout: its list of items, with each text replaced by a slot and
each call by a placeholder.
"""

from __future__ import annotations

from turnwheel import Citation, File, Message, ToolCall
from turnwheel_clients.formats import attachments
from turnwheel_clients.formats.reply_text import ReplyText, read_annotation, shifted, texts_for
from turnwheel_clients.formats.wire import Json, arguments_of, present

_UNREADABLE = ("audio/", "video/", "application/octet-stream", "application/zip")


def content_of(message: Message, text: str) -> list[Json] | str:
    """The content of a user message or of a tool's result."""
    images, files = attachments.split(message)
    if not (images or files):
        return text
    parts = [{"type": "input_text", "text": text}] if text else []
    for image in images:
        attachments.check_image(image)
        parts.append({"type": "input_image", "image_url": image.url, "detail": "auto"})
    return parts + [_file_part(file) for file in files]


def _file_part(file: File) -> Json:
    if prose := attachments.as_prose(file):
        return {"type": "input_text", "text": prose}
    if (attachments.media_type(file) or "").startswith(_UNREADABLE):
        raise attachments.refusal(file, "It reads PDF, office and text files.")
    if attachments.is_inline(file):
        return {"type": "input_file", "filename": attachments.name_of(file), "file_data": file.url}
    return {"type": "input_file", "file_url": file.url}


def read_items(items: list[Json], keep_ids: bool) -> tuple[Message, list[Json] | None]:
    """A reply's text, and its layout unless its text and calls say it all."""
    # Nothing is stored with the provider, so reasoning without its content is a dangling id.
    kept = [item for item in items if item.get("type") != "reasoning" or _has_reasoning(item)]
    # An item's id ties it to the reasoning before it, so the ids go if any of that does.
    keep_ids = keep_ids and len(kept) == len(items)
    last_text = next((item for item in reversed(kept) if item.get("type") == "message"), None)
    text, layout, is_opaque = ReplyText(), [], False
    for item in kept:
        slot = {"type": item.get("type"), "id": item.get("id") if keep_ids else None}
        if slot["type"] == "message":
            said, cited = _read_text(item)
            # Commentary with no text after it is all that the model said, so it is the content.
            if item.get("phase") == "commentary" and item is not last_text:
                slot |= text.narrate(said, continues=False, citations=cited)
            else:
                slot |= text.answer(said, cited)
            item = present({**slot, "phase": item.get("phase")})
            is_opaque |= "phase" in item
        elif slot["type"] == "function_call":
            item = present({**slot, "namespace": item.get("namespace")})
            is_opaque |= "namespace" in item
        else:
            is_opaque = True
        layout.append(item)
    return text.message(), layout if is_opaque else None


def _has_reasoning(item: Json) -> bool:
    is_plain = any(part.get("type") == "reasoning_text" for part in item.get("content") or ())
    return is_plain or bool(item.get("encrypted_content"))


def _read_text(item: Json) -> tuple[str, list[Citation]]:
    text, citations = "", []
    for part in item.get("content") or ():
        found = map(read_annotation, part.get("annotations") or ())
        citations += [shifted(cited, len(text)) for cited in found if cited]
        text += part.get("text") or part.get("refusal") or ""
    return text, citations


def assistant_items(message: Message, layout: list[Json]) -> list[Json]:
    slots = [slot for slot in layout if slot.get("type") == "message"]
    texts, calls = texts_for(message, slots), iter(message.tool_calls)
    items = []
    for slot in layout:
        if slot.get("type") == "message":
            items.append(_text_item(next(texts), slot))
        elif slot.get("type") != "function_call":
            items.append(slot)
        elif call := next(calls, None):
            items.append(_call_item(call, slot))
    if message.content and not slots:
        items.append(_text_item(message.content, {}))
    items += [_call_item(call, {}) for call in calls]
    while items and items[-1].get("type") == "reasoning":
        items.pop()  # Reasoning that led to nothing is refused.
    return items


def _text_item(text: str, slot: Json) -> Json:
    item = present({"type": "message", "role": "assistant", "phase": slot.get("phase")})
    if "id" not in slot:
        return {**item, "content": text}
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {**item, "id": slot["id"], "status": "completed", "content": [part]}


def _call_item(call: ToolCall, slot: Json) -> Json:
    fields = {"call_id": call.id, "name": call.name, "arguments": arguments_of(call)}
    return {"type": "function_call", **slot, **fields}
