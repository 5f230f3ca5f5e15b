"""Checks the images and files of a message or a tool's result."""

from collections.abc import Iterable, Sequence
from typing import Any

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
    if isinstance(output, str):
        return output, (), ()
    if isinstance(output, Image | File):
        return "", *checked_attachments([output])
    if isinstance(output, dict) and any(map(_holds_attachment, output.values())):
        # Each key stays, so that the model can tell what the attachments stand for.
        found = [item for value in output.values() for item in _attachments_in(value)]
        named = {k: _named(v) if _holds_attachment(v) else v for k, v in output.items()}
        return named, *checked_attachments(found)
    if not _holds_attachment(output):
        return output, (), ()
    rest = [to_text(item, "The result") for item in output if not isinstance(item, Image | File)]
    return "\n".join(rest), *checked_attachments(_attachments_in(output))


def _attachments_in(value: Any) -> list[Image | File]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, Image | File)]


def _holds_attachment(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not {Image, File}.isdisjoint(map(type, value))
    return isinstance(value, Image | File)


def _named(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_named, value)]
    return (
        f"(attached {type(value).__name__.lower()})" if isinstance(value, Image | File) else value
    )
