"""Checks the images and files of a message or a tool's result."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import attrs
import msgspec

from turnwheel.errors import InvalidValue
from turnwheel.records.model import File, Image
from turnwheel.records.values import to_text


def _url(attachment: Image | File) -> str:
    url = attachment.url
    if not isinstance(url, str) or not url.startswith(("https://", "http://", "data:")):
        raise InvalidValue(
            f"An attachment's URL starts with https: or data:, unlike {url!r:.60}. "
            "For a local file, use Image.from_file or File.from_file."
        )
    return to_text(url, "An attachment")


def checked_attachments(items: Iterable[object]) -> tuple[tuple[Image, ...], tuple[File, ...]]:
    """The images and the files among `items`, within the limits of a stored value."""
    images, files = [], []
    for item in items:
        if isinstance(item, Image):
            images.append(Image(_url(item)))
        elif isinstance(item, File):
            files.append(File(_url(item), item.name and to_text(item.name, "A file's name")))
        else:
            raise InvalidValue(f"An attachment is an Image or a File, not {type(item).__name__}.")
    return tuple(images), tuple(files)


def set_attachments_apart(output: Any) -> tuple[Any, Sequence[Image], Sequence[File]]:
    """A tool's output without its images and files, and then those."""
    if isinstance(output, str) or not _may_hold_attachments(output):
        return output, (), ()
    found: list[Image | File] = []
    parts = [output] if isinstance(output, Image | File) else output
    try:
        named = _with_names(parts, found)
    except Exception:  # The value rule judges whatever cannot be walked, and says why.
        return output, (), ()
    if isinstance(parts, list | tuple) and any(isinstance(part, Image | File) for part in parts):
        pairs = zip(parts, named, strict=True)
        rest = [text for part, text in pairs if not isinstance(part, Image | File)]
        named = "\n".join(to_text(text, "The result") for text in rest)
    return named, *checked_attachments(found)


def _may_hold_attachments(output: Any) -> bool:
    """Encoding rules out most outputs several times faster than a walk through them would."""
    with suppress(Exception):
        return b'"url":' in msgspec.json.encode(output)
    return True


def _with_names(value: Any, found: list[Image | File]) -> Any:
    """`value` with a few words in the place of each attachment, which is added to `found`."""
    if isinstance(value, Image | File):
        found.append(value)
        return f"(attached {type(value).__name__.lower()})"
    count = len(found)
    named: Any
    if isinstance(value, list | tuple | set | frozenset):
        named = [_with_names(item, found) for item in value]
    elif hasattr(type(value), "model_fields"):
        named = _pydantic_with_names(value, found)
    else:
        named = {name: _with_names(item, found) for name, item in _fields_of(value).items()}
    return named if len(found) > count else value


def _pydantic_with_names(model: Any, found: list[Image | File]) -> dict[str, Any] | None:
    """pydantic writes the other fields, so that those which it hides or masks stay so."""
    excluded = {name for name, field in type(model).model_fields.items() if field.exclude}
    holders = {
        name: named
        for name, item in model
        if name not in excluded and (named := _with_names(item, found)) is not item
    }
    if not holders:
        return None
    return {**model.model_dump(mode="json", by_alias=True, exclude=set(holders)), **holders}


def _fields_of(value: Any) -> Mapping[Any, Any]:
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    return value if isinstance(value, Mapping) else {}
