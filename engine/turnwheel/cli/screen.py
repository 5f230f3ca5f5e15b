"""The one way to the terminal. Whatever passes through here is text, never a control or markup."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

import click
import msgspec

from turnwheel.debug.formatting import PART_OF_PROSE, reveal

if TYPE_CHECKING:
    from rich.console import Console
    from rich.status import Status
    from rich.text import Text

T = TypeVar("T")
Span = str | tuple[str, str]  # text, or text and its style


def safe(text: str, *, lines: bool = False) -> str:
    """`text` with each unsafe character spelled out. With `lines`, newlines and tabs stay."""
    text = text.replace("\r\n", "\n") if lines else text
    return reveal(text, keep=PART_OF_PROSE + ("\n\t" if lines else ""), quote=ascii)


def _text(*spans: Span) -> Text:
    from rich.text import Text

    pairs = ((span, "") if isinstance(span, str) else span for span in spans)
    return Text.assemble(*((safe(text), style) for text, style in pairs))


class Screen:
    """Standard output, or standard error. rich is imported when something is first drawn."""

    def __init__(self, as_json: bool = False, *, stream: TextIO | None = None) -> None:
        self.as_json = as_json
        self._stream = stream or sys.stdout
        self._status: Status | None = None
        if reconfigure := getattr(self._stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")

    @cached_property
    def notes(self) -> Screen:
        """Standard error, for whatever is not the command's data."""
        return Screen(stream=sys.stderr)

    @property
    def is_live(self) -> bool:
        """Whether a person is watching."""
        return not self.as_json and self._stream.isatty()

    @property
    def can_ask(self) -> bool:
        return self.is_live and sys.stdin.isatty()

    @cached_property
    def _console(self) -> Console:
        from rich.console import Console

        width = None if self._stream.isatty() else 10_000  # a pipe gets whole lines
        return Console(file=self._stream, width=width, markup=False, emoji=False, highlight=False)

    def json(self, value: Any, indent: int | None = 2) -> None:
        """ASCII JSON, whose escapes are exact and harmless."""
        print(json.dumps(msgspec.to_builtins(value), indent=indent), file=self._stream, flush=True)

    def line(self, *spans: Span) -> None:
        self.busy(None)
        self._console.print(_text(*spans), soft_wrap=True)

    def block(self, text: str, style: str = "", indent: int = 2) -> None:
        """Text of any length. The indent keeps it from passing for the command's own lines."""
        self.fragment(" " * indent + text.rstrip("\n"), style, indent)
        self.fragment("\n", indent=0)

    def fragment(self, text: str, style: str = "", indent: int = 2) -> None:
        """Part of a block, with no line break after it."""
        self.busy(None)
        text = safe(text, lines=True).replace("\n", "\n" + " " * indent)
        if style:
            self._console.out(text, style=style, end="")
        else:
            print(text, end="", file=self._stream, flush=True)

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[Span]]) -> None:
        """Aligned columns, less the empty ones. A header that starts with `>` aligns right.

        On a terminal the last column wraps, and no other is ever cut.
        """
        from rich.text import Text

        cells = [[_text(cell) for cell in row] for row in rows]
        columns = [i for i in range(len(headers)) if any(row[i] for row in cells)]
        if any(headers) and cells:
            cells.insert(0, [_text((header.lstrip(">"), "dim")) for header in headers])
        widths = {i: max(row[i].cell_len for row in cells) for i in columns[:-1]}
        margin = sum(widths.values()) + 2 * len(widths)
        room = self._console.width - margin
        for row in cells:
            for i, width in widths.items():
                row[i].align("right" if headers[i].startswith(">") else "left", width)
            last = row[columns[-1]]
            if last.cell_len > room >= 20:
                last = Text("\n" + " " * margin).join(last.wrap(self._console, room))
            line = Text("  ").join([*(row[i] for i in widths), last])
            line.rstrip()
            self._console.print(line, soft_wrap=True)

    def busy(self, doing: str | None) -> None:
        """Show a spinner until the next output."""
        if self._status:
            self._status.stop()
            self._status = None
        if doing and self.is_live:
            self._status = self._console.status(_text((doing, "dim")))
            self._status.start()

    def progress(self, label: str, items: Sequence[T]) -> Iterator[T]:
        """`items`, with a bar on standard error if that is a terminal."""
        from rich.progress import track

        notes = self.notes
        yield from track(
            items, label, console=notes._console, disable=not (items and notes.is_live)
        )

    def ask(self, question: str, default: str | None = None) -> str:
        self.busy(None)
        return str(click.prompt(safe(question), default, show_default=False)).strip()

    def choose(self, *choices: str) -> str:
        """One of `choices`, by its first letter. There is no default, so Enter decides nothing."""
        menu = ", ".join(f"[{choice[0]}]{choice[1:]}" for choice in choices)
        while True:
            typed = self.ask(f"  {menu}").lower()
            for choice in choices:
                if typed in (choice, choice[0]):
                    return choice
