"""Turns an MCP tool's result into text, images and files."""

from __future__ import annotations

import base64
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from turnwheel.records.model import File, Image

if TYPE_CHECKING:
    from mcp.types import CallToolResult

Part = str | Image | File

# What every provider takes. Anything else would fail the next request, so it is only named.
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_DOCUMENTS = ("application/pdf",)


def parts_of(result: CallToolResult) -> list[Part]:
    parts = [_part(block) for block in result.content]
    structured = result.structured_content
    if structured is not None and not _repeats(structured, result):
        parts.append(msgspec.json.encode(structured).decode())
    return parts


def text_of(parts: list[Part]) -> str:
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
    is_wrapped = isinstance(structured, dict) and structured.keys() in ({"result"}, {"content"})
    return structured in shown or (is_wrapped and next(iter(structured.values())) in shown)


def _parsed(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text
