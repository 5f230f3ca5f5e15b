"""Skills: folders of instructions, which a model loads only when its task calls for them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from turnwheel import ConfigError, RuntimeContext, Tool, ToolFailed

_MAIN = "SKILL.md"
_MAX_FILE_BYTES = 1_000_000
_MAX_LISTED_FILES = 100
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)


def skills(folder: str | os.PathLike[str]) -> Tool:
    """The read-only tool `load_skill(name, file=)`, for each `NAME/SKILL.md` in `folder`.

    It reads nothing outside a skill's own folder, and runs no script.
    """
    homes: dict[str, Path] = {}
    lines = ["Load a skill's instructions before you begin a task that it covers. The skills:"]
    for home in sorted(Path(folder).expanduser().glob("[!.]*")):
        if not os.path.lexists(home / _MAIN):
            continue
        try:
            name, description = _describe(home)
        except ToolFailed as failure:
            raise ConfigError(f"The skill {home / _MAIN} is broken. {failure.message}") from None
        if name in homes:
            raise ConfigError(f"{homes[name]} and {home} are both named {name!r}. Rename one.")
        homes[name] = home.resolve()
        lines.append(f"- {name}: {description}")
    if not homes:
        raise ConfigError(f"There is no skill in {folder}. Give each a folder with a {_MAIN}.")

    def load_skill(input: dict[str, Any], _: RuntimeContext) -> str:
        home = homes[input["name"]]
        if input.get("file"):
            return _read(home, input["file"])
        instructions = _FRONT_MATTER.sub("", _read(home, _MAIN), count=1).strip()
        files = ", ".join(islice(_other_files(home), _MAX_LISTED_FILES))
        return f"{instructions}\n\nFiles that you can load too: {files}" if files else instructions

    properties = {
        "name": {"type": "string", "enum": list(homes)},
        "file": {"type": ["string", "null"], "description": "A file that the skill refers to."},
    }
    schema = {"type": "object", "properties": properties, "required": ["name"]}
    return Tool("load_skill", "\n".join(lines), schema, load_skill, read_only=True)


def _describe(home: Path) -> tuple[str, str]:
    """A skill's name and description, each as one line."""
    try:
        import yaml
    except ImportError as error:
        raise ConfigError("Skills need PyYAML. Install turnwheel[skills].") from error

    if not (front := _FRONT_MATTER.match(text := _read(home.resolve(), _MAIN))):
        raise ToolFailed("It must begin with a name and a description between two lines of ---.")
    try:
        # This loader takes every value as text. The blank lines keep its line numbers right.
        fields = yaml.load("\n" * text.count("\n", 0, front.start(1)) + front[1], yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ToolFailed(f"Its YAML is invalid. Quote any value with ': ' in it. {error}") from None
    fields = fields if isinstance(fields, dict) else {}
    name, description = fields.get("name") or home.name, fields.get("description")
    if not (isinstance(name, str) and isinstance(description, str) and description.strip()):
        raise ToolFailed("It needs a description, and both that and its name must be text.")
    return " ".join(name.split()), " ".join(description.split())


def _read(home: Path, file: str) -> str:
    try:
        path = Path(os.path.realpath(home / file))
        if not path.is_relative_to(home):
            raise ToolFailed(f"{file!r} leads out of the skill's folder.")
        # A hidden file, such as .env, may hold the keys of the skill's scripts.
        if any(part.startswith(".") for part in path.relative_to(home).parts) or not path.is_file():
            raise ToolFailed(f"The skill has no file {file!r}.")
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ToolFailed(f"{file!r} is past the limit of {_MAX_FILE_BYTES:,} bytes.")
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ToolFailed(f"{file!r} is not UTF-8 text.") from None
    except (OSError, ValueError) as error:
        raise ToolFailed(f"{file!r} cannot be read ({type(error).__name__}).") from None


def _other_files(home: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(home):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(files):
            path = Path(parent, name).relative_to(home).as_posix()
            if path != _MAIN and not name.startswith("."):
                yield path
