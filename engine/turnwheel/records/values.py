"""The one value rule: whatever a run holds is JSON, and is the same live and reloaded."""

import base64
import dataclasses
import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableSequence, Sequence
from os import PathLike, fspath
from typing import Any, Final, Literal

import attrs
import msgspec

from turnwheel.errors import AgentError, InvalidValue
from turnwheel.records.model import File, Image

MAX_VALUE_BYTES: Final = 16 * 2**20
MAX_DEPTH: Final = 100
MAX_CALLS_PER_TURN: Final = 256
MAX_NAME_CHARS: Final = 200
MAX_LABELS: Final = 64

_NON_FINITE = {math.inf: "Infinity", -math.inf: "-Infinity"}
_FIRST_BYTES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}
# Windows calls every CSV file a workbook, and an unknown ending gives one of the others.
_VAGUE_TYPES = ("application/vnd.ms-excel", "application/octet-stream", "application/csv", "")
_TEXT_BYTES = rb"(?s)(\xff\xfe|\xfe\xff).*|[^\x00-\x08\x0e-\x1a]*"
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_MARKS = bytes(byte for byte in range(256) if byte not in b'[]{}"')
_TOO_DEEP = f"it refers to itself or nests deeper than the limit of {MAX_DEPTH} levels"


def _convert(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, PathLike):
        return fspath(value)
    if hasattr(value, "_asdict"):  # This covers the rows of SQLAlchemy.
        return dict(value._asdict())
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, MutableSequence):
        return list(value)
    if any(base.__module__ == "numpy" for base in type(value).__mro__) and hasattr(value, "tolist"):
        return _from_numpy(value)
    for base, exact in ((str, str.__str__), (int, int), (float, float)):
        if isinstance(value, base):
            return exact(value)
    raise TypeError(f"{type(value).__name__} has no JSON form; use text, numbers, lists or dicts")


def _from_numpy(value: Any) -> Any:
    """A NumPy scalar or array as Python values, without importing NumPy."""
    if value.size > MAX_VALUE_BYTES:
        raise ValueError(
            f"its {value.size:,} items are past the limit of {MAX_VALUE_BYTES:,} bytes"
        )
    kind, names = value.dtype.kind, value.dtype.names
    if names:
        return list(value) if value.ndim else {name: value[name] for name in names}
    if kind == "f" and value.dtype.itemsize != 8:  # Going through text keeps 0.1 as 0.1.
        return value.astype(str).astype(float).tolist()
    # `tolist` alone would turn times that count nanoseconds into bare integers.
    if kind in "Mm":
        return value.astype(str if kind == "M" else "timedelta64[us]").tolist()
    return value.tolist()


def clean_text(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot carry, with U+FFFD."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def _key(key: Any) -> str:
    if type(key) is str:
        return clean_text(key)
    if isinstance(key, tuple):
        raise TypeError("a dict's key must be text or a number, not a tuple")
    return msgspec.json.encode(key).decode()


def _repair(value: Any, depth: int = 1) -> Any:
    kind = type(value)
    if kind is str:
        return clean_text(value)
    if kind is float and not math.isfinite(value):
        return _NON_FINITE.get(value, "NaN")
    if kind not in (dict, list, tuple):
        return value
    if depth > MAX_DEPTH:
        raise RecursionError
    if kind is dict:
        repaired = {_key(key): _repair(item, depth + 1) for key, item in value.items()}
        if len(repaired) < len(value):
            raise ValueError("two keys of one dict have the same text")
        return repaired
    return [_repair(item, depth + 1) for item in value]


def _is_shallow(data: bytes) -> bool:
    """Whether JSON nests within the limit. Its brackets tell, many times faster than a walk."""
    if len(data) <= MAX_DEPTH:
        return True
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data
    marks = unescaped.translate(_AS_SQUARE, _NOT_MARKS).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])  # Those within text do not count.
    for _ in range(MAX_DEPTH):
        if not brackets:
            break
        brackets = brackets.replace(b"[]", b"")
    return not brackets


def to_json(value: Any, what: str, *, for_model: bool = False) -> Any:
    """A private copy of `value` made of JSON types. `what` names it in the error.

    What is `for_model` is never read back as its type, so a named tuple keeps its names.
    """
    try:
        plain = msgspec.to_builtins(value, enc_hook=_convert)
        try:
            data = msgspec.json.encode(plain)
            needs_repair = len(data) <= MAX_VALUE_BYTES and not (
                msgspec.json.decode(data) == plain and _is_shallow(data)
            )
        except (TypeError, ValueError):
            needs_repair = True
        if needs_repair:  # This is rare, and several times slower.
            if for_model:
                plain = msgspec.to_builtins(_with_field_names(value), enc_hook=_convert)
            plain = _repair(plain)
            data = msgspec.json.encode(plain)
            msgspec.json.decode(data)  # Decoding refuses an integer that is too long to read back.
    except RecursionError:
        raise InvalidValue(f"{what} cannot be stored: {_TOO_DEEP}.") from None
    except Exception as error:
        raise InvalidValue(f"{what} cannot be stored: {error}.") from error
    _check_size(len(data), what)
    return plain


def _check_size(size: int, what: str) -> None:
    if size > MAX_VALUE_BYTES:
        raise InvalidValue(
            f"{what} cannot be stored: its {size:,} bytes are past the limit of "
            f"{MAX_VALUE_BYTES:,}. Keep the data elsewhere and pass a reference to it."
        )


def to_text(value: Any, what: str, order: Literal["sorted"] | None = "sorted") -> str:
    """What the model reads: text as it is, anything else as JSON with its keys in `order`."""
    if type(value) is not str:
        plain = to_json(value, what, for_model=True)
        return plain if type(plain) is str else msgspec.json.encode(plain, order=order).decode()
    _check_size(len(value) if value.isascii() else len(value.encode(errors="replace")), what)
    return clean_text(value)


def json_text(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def copy_json(value: Any) -> Any:
    """A deep copy of a value that already follows the rule."""
    return msgspec.to_builtins(value)


def hashable(value: Any) -> Hashable:
    """A key for looking up a JSON value. Equal values have equal keys."""
    if isinstance(value, dict):
        return frozenset((key, hashable(item)) for key, item in value.items())
    return tuple(map(hashable, value)) if isinstance(value, list) else value


def check_name(name: object, what: str, error: type[AgentError] = InvalidValue) -> str:
    """An id or a label: short, printable text that every store can index."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARS or not name.isprintable():
        raise error(
            f"{what} must be printable text of 1 to {MAX_NAME_CHARS} characters, not {name!r:.80}."
        )
    return str.__str__(name)


def check_labels(labels: object) -> dict[str, str]:
    if not isinstance(labels, Mapping) or len(labels) > MAX_LABELS:
        raise InvalidValue(f"labels must be a dict of at most {MAX_LABELS} strings.")
    return {
        check_name(k, "A label's name"): check_name(v, f"Label {k!r}") for k, v in labels.items()
    }


def _url(attachment: Image | File) -> str:
    url = attachment.url
    if not isinstance(url, str) or not url.startswith(("https://", "http://", "data:")):
        raise InvalidValue(
            f"An attachment's URL starts with https: or data:, unlike {url!r:.60}. "
            "For a local file, use Image.from_file or File.from_file."
        )
    return _with_true_type(to_text(url, "An attachment"), getattr(attachment, "name", None) or "")


def _with_true_type(url: str, name: str) -> str:
    """Browsers and file names often give the wrong media type, and providers go by it."""
    if not (
        inline := re.match(r"data:([^;,]*)((?:;[^;,]*)*;base64,)([A-Za-z0-9+/]{4}){0,256}", url)
    ):
        return url
    start, given = base64.b64decode(url[inline.end(2) : inline.end()]), inline[1].lower()
    found = next((kind for kind, mark in _FIRST_BYTES.items() if re.match(mark, start)), None)
    if not found and given in _VAGUE_TYPES and re.fullmatch(_TEXT_BYTES, start):
        is_table = name.lower().endswith(".csv") or given == "application/vnd.ms-excel"
        found = "text/csv" if is_table else "text/plain"
    return url if found in (None, given) else f"data:{found}{url[inline.end(1) :]}"


def checked_attachments(items: Iterable[object]) -> tuple[tuple[Image, ...], tuple[File, ...]]:
    """The images and the files among `items`, within the limits of a stored value."""
    images, files = [], []
    for item in items:
        if isinstance(item, Image):
            images.append(Image(_url(item), item.name and to_text(item.name, "An image's name")))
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
    if type(parts) in (list, tuple) and any(isinstance(part, Image | File) for part in parts):
        pairs = zip(parts, named, strict=True)
        rest = [text for part, text in pairs if not isinstance(part, Image | File)]
        named = "\n".join(to_text(text, "The result") for text in rest)
    return named, *checked_attachments(found)


def _may_hold_attachments(output: Any) -> bool:
    """Encoding rules out most outputs several times faster than a walk through them would."""
    try:
        return msgspec.json.encode(output).find(b'"url":') >= 0
    except Exception:
        return True


def _with_names(value: Any, found: list[Image | File]) -> Any:
    """`value` with a few words in the place of each attachment, which is added to `found`."""
    if isinstance(value, Image | File):
        found.append(value)
        return f"(attached {type(value).__name__.lower()})"
    if hasattr(type(value), "model_fields"):
        return _pydantic_with_names(value, found) or value
    return _with_members(value, lambda item: _with_names(item, found))


def _with_field_names(value: Any) -> Any:
    return _with_members(value._asdict() if _is_named(value) else value, _with_field_names)


def _is_named(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_asdict")


def _with_members(value: Any, change: Callable[[Any], Any]) -> Any:
    """A list or dict of the changed members of `value`, or `value` itself if none changes."""
    is_list = isinstance(value, list | tuple | set | frozenset) and not _is_named(value)
    members = dict(enumerate(value)) if is_list else _fields_of(value)
    changed = {name: change(item) for name, item in members.items()}
    if all(changed[name] is item for name, item in members.items()):
        return value
    return list(changed.values()) if is_list else changed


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
    if _is_named(value):
        return dict(value._asdict())
    return value if isinstance(value, Mapping) else {}
