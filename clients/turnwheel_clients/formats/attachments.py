"""What a message's images and files hold, and the error for one that cannot be sent."""

from __future__ import annotations

import base64
import codecs
import mimetypes
import re
from urllib.parse import unquote_to_bytes, urlsplit

from turnwheel import File, Image, Message, ModelError

PDF = "application/pdf"
_TEXT_TYPE = re.compile(r"text/.*|application/(.*\+)?(json|xml|yaml|x-yaml|toml|javascript|sql)")


def is_inline(item: Image | File) -> bool:
    return item.url.startswith("data:")


def media_type(item: Image | File) -> str | None:
    """The type that inline data declares, or else the one that its name suggests."""
    if is_inline(item):
        return re.split("[;,]", item.url[len("data:") : 300])[0].lower() or "text/plain"
    guess = mimetypes.guess_type(urlsplit(item.url).path)[0]
    # An address such as /download.php says nothing about what it serves.
    return guess if guess and guess.startswith(("image/", "audio/", "video/", PDF)) else None


def base64_of(item: Image | File) -> str:
    header, _, data = item.url.partition(",")
    is_encoded = header.endswith(";base64")
    return data if is_encoded else base64.b64encode(unquote_to_bytes(data)).decode()


def name_of(file: File) -> str:
    return file.name or f"document{mimetypes.guess_extension(media_type(file) or PDF) or ''}"


def text_of(file: File) -> str | None:
    """The content of an inline text file, which every model can read."""
    if not (is_inline(file) and _TEXT_TYPE.fullmatch(media_type(file) or "")):
        return None
    data = base64.b64decode(base64_of(file))
    declared = re.search(r";\s*charset=([\w-]+)", file.url.partition(",")[0])
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode(declared[1] if declared else "utf-16" if is_wide else "utf-8")
    except (UnicodeError, LookupError):
        remedy = "Save it as UTF-8, or give its encoding, as in text/csv;charset=cp1252."
        raise refusal(file, remedy) from None
    return text.removeprefix("\ufeff")


def as_prose(file: File) -> str | None:
    """A text file under its name, for a format that has no part for one."""
    text = text_of(file)
    return None if text is None else f"The file {name_of(file)}:\n\n{text}"


def split(message: Message) -> tuple[list[Image], list[File]]:
    """A message's images and documents. A picture is an image and a PDF a file, however given."""
    images = [image for image in message.images if media_type(image) != PDF]
    files = [File(image.url) for image in message.images if media_type(image) == PDF]
    for file in message.files:
        kind = media_type(file) or ""
        if kind.startswith("image/"):
            images.append(Image(file.url))
        else:
            files.append(file)
    return images, files


def check_image(image: Image) -> None:
    """Refuse a kind of image that neither OpenAI nor Anthropic reads."""
    kinds = ("image/png", "image/jpeg", "image/gif", "image/webp")
    if is_inline(image) and media_type(image) not in kinds:
        raise refusal(image, "It reads PNG, JPEG, GIF and WebP images.")


def note_on(item: Image | File) -> str:
    name = name_of(item) if isinstance(item, File) else "An image"
    return f"[{name} ({media_type(item) if is_inline(item) else item.url}), which cannot be shown]"


def refusal(item: Image | File, remedy: str) -> ModelError:
    what = f"the file {name_of(item)}" if isinstance(item, File) else "an image"
    form = media_type(item) if is_inline(item) else "given by URL"
    message = f"nothing was sent, because this provider cannot take {what} ({form}). {remedy}"
    return ModelError(message, kind="bad_request", retryable=False)
