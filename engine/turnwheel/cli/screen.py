"""The one way to the terminal. Whatever passes through here is text, never a control or markup."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

import click
import msgspec

from turnwheel.records.wording import PART_OF_PROSE, reveal

if TYPE_CHECKING:
    from rich.console import Console
    from rich.status import Status
    from rich.text import Text

T = TypeVar("T")
_COUNT_SECONDS = 0.2
Span = str | tuple[str, str]  # A span is text, or text and its style.


def safe(text: str, *, lines: bool = False) -> str:
    """`text` with each unsafe character spelled out. With `lines`, newlines and tabs stay."""
    text = text.replace("\r\n", "\n") if lines else text
    return reveal(text, keep=PART_OF_PROSE + ("\n\t" if lines else ""), quote=ascii)


def _text(*spans: Span) -> Text:
    from rich.text import Text

    pairs = ((span, "") if isinstance(span, str) else span for span in spans)
    return Text.assemble(*((safe(text), style) for text, style in pairs))


class _Spinners:
    """A spinner redraws its line, so all stop for good once a debugger wants the terminal."""

    def __init__(self) -> None:
        self.screens: set[Screen] = set()
        self.have_made_way = False
        sys.addaudithook(self._notice)

    def _notice(self, event: str, arguments: object) -> None:
        if event in ("pdb.Pdb", "builtins.breakpoint"):
            self.have_made_way = True
            for screen in self.screens:
                screen.busy(None)


_spinners = cache(_Spinners)


class Screen:
    """Standard output, or standard error. rich is imported when something is first drawn."""

    def __init__(self, as_json: bool = False, *, stream: TextIO | None = None) -> None:
        self.as_json = as_json
        self._stream = stream or sys.stdout
        self._status: Status | None = None
        self._is_in_text = False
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

        width = None if self._stream.isatty() else 10_000  # A pipe gets whole lines.
        return Console(file=self._stream, width=width, markup=False, emoji=False, highlight=False)

    def json(self, value: Any, indent: int | None = 2, lead: str = "") -> None:
        """ASCII JSON, whose escapes are exact and harmless."""
        text = json.dumps(msgspec.to_builtins(value, enc_hook=list), indent=indent)
        print(lead + text, file=self._stream, flush=True)

    def json_list(self, items: Iterable[Any]) -> int:
        """A JSON list with an item on each line, printed as they come. Returns their number."""
        number = 0
        for number, item in enumerate(items, 1):
            self.notes.busy(None)
            self.json(item, None, "[ " if number == 1 else ", ")
        print("]" if number else "[]", file=self._stream, flush=True)
        return number

    def show(self, value: T, draw: Callable[[Screen, T], object]) -> None:
        """A command's result: as JSON if that was asked for, and otherwise as `draw` has it."""
        self.json(value) if self.as_json else draw(self, value)

    def line(self, *spans: Span) -> None:
        self.busy(None)
        self._console.print(_text(*spans), soft_wrap=True)

    def block(self, text: str, style: str = "", indent: int = 2) -> None:
        """Text of any length. The indent keeps it from passing for the command's own lines."""
        self.busy(None)
        self._write(" " * indent + text.rstrip("\n"), style, indent)
        self._write("\n", indent=0)

    def stream(self, text: str, lead: str = "") -> None:
        """The next piece of a block that begins with `lead`. Any other output ends the block."""
        if not self._is_in_text:
            self.busy(None)
            text, self._is_in_text = f"  {lead}{text}", True
        self._write(text)

    def end_stream(self) -> bool:
        """End the block that is being streamed, and say whether there was one."""
        was_in_text, self._is_in_text = self._is_in_text, False
        if was_in_text:
            self._write("\n", indent=0)
        return was_in_text

    def _write(self, text: str, style: str = "", indent: int = 2) -> None:
        text = safe(text, lines=True).replace("\n", "\n" + " " * indent)
        if style:
            self._console.out(text, style=style, end="")
        else:
            print(text, end="", file=self._stream, flush=True)

    def table(
        self,
        headers: Sequence[str],
        rows: Iterable[Sequence[Span]],
        layout: dict[int, int] | None = None,
    ) -> None:
        """Aligned columns, less the empty ones. A header that starts with `>` aligns right.

        On a terminal the last column wraps, and those with no room go on an indented line. The
        parts of a table that is printed as it grows share a `layout`, and repeat the headers only
        when that changes.
        """
        from rich.text import Text

        cells = [[_text(cell) for cell in row] for row in rows]
        if not cells:
            return
        layout = {} if layout is None else layout
        before, titles = dict(layout), [_text((header.lstrip(">"), "dim")) for header in headers]
        for i, title in enumerate(titles):
            if widest := max(row[i].cell_len for row in cells):
                layout[i] = max(widest, title.cell_len, layout.get(i, 0))
        columns = sorted(layout)
        widths = {i: layout[i] for i in columns[:-1]}
        if any(headers) and (layout.keys() != before.keys() or widths.items() - before.items()):
            cells.insert(0, titles)
        width = self._console.width
        margin = sum(widths.values()) + 2 * len(widths)
        first = columns
        if width - margin < min(20, layout[columns[-1]]):
            ends = accumulate(layout[i] + 2 for i in columns)
            first = columns[: max(1, sum(end - 2 <= width for end in ends))]
        for row in cells:
            for i in columns:
                if headers[i].startswith(">"):
                    row[i].align("right", layout[i])
                elif i in first[:-1]:
                    row[i].align("left", layout[i])
            if first is columns and row[first[-1]].cell_len > width - margin:
                lines = row[first[-1]].wrap(self._console, width - margin)
                row[first[-1]] = Text("\n" + " " * margin).join(lines)
            line = Text("  ").join(row[i] for i in first)
            line.rstrip()
            if rest := Text("  ").join(row[i] for i in columns[len(first) :] if row[i]):
                line = Text("\n  ").join([line, *rest.wrap(self._console, width - 2)])
            self._console.print(line, soft_wrap=True)

    def busy(self, doing: str | None) -> None:
        """Show a spinner until the next output."""
        self.end_stream()
        if self._status:
            self._status.stop()
            self._status = None
        if doing and self.is_live and not _spinners().have_made_way:
            self._status = self._console.status(_text((doing, "dim")))
            self._status.start()
            _spinners().screens.add(self)

    def counting(self, done: str, runs: Iterable[T], total: int | None = None) -> Iterator[T]:
        """`runs`, with a count of them on standard error if that is a terminal."""
        notes, shown_at = self.notes, time.monotonic()
        out_of = "" if total is None else f" of {total:,}"
        try:
            notes.busy(f"{done} 0{out_of} runs")
            for number, run in enumerate(runs, 1):
                yield run
                if time.monotonic() - shown_at > _COUNT_SECONDS:
                    notes.busy(f"{done} {number:,}{out_of} runs")
                    shown_at = time.monotonic()
        finally:
            notes.busy(None)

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
