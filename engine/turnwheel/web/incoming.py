"""The little that is taken from a request, whichever protocol it speaks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from attrs import frozen
from starlette.exceptions import HTTPException

from turnwheel.records.model import File, Image, Message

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


def media_type(attachment: Image | File) -> str:
    if found := re.match(r"data:([^;,]+)", attachment.url):
        return found[1]
    return "image/*" if isinstance(attachment, Image) else "application/octet-stream"
