"""Sorts a reply's pieces of text into narration and the answer, and finds them again later."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from attrs import Factory, define, evolve

from turnwheel import Citation, Message
from turnwheel_clients.formats.schemas import Json

PARAGRAPH = "\n\n"


@define
class ReplyText:
    """Each piece that is added gives a slot: the little that must be stored to send it back."""

    _narration: list[str] = Factory(list)
    _narrated: int = 0
    _content: list[str] = Factory(list)
    _answered: int = 0
    citations: list[Citation] = Factory(list)

    def narrate(self, text: str, *, continues: bool, citations: Sequence[Citation]) -> Json:
        gap = PARAGRAPH if self._narrated and not continues else ""
        self._narration += [gap, text]
        start = self._narrated + len(gap)
        self._narrated = start + len(text)
        self.citations += [evolve(cited, start=None, end=None) for cited in citations]
        return {"narration": [start, self._narrated]}

    def answer(self, text: str, citations: Sequence[Citation]) -> Json:
        """The positions of `citations` count from the start of `text`."""
        self.citations += [shifted(cited, self._answered) for cited in citations]
        self._content.append(text)
        self._answered += len(text)
        return {"length": len(text)}

    def message(self) -> Message:
        content, narration = "".join(self._content), "".join(self._narration)
        return Message("assistant", content, citations=self.citations, narration=narration)


def shifted(cited: Citation, by: int) -> Citation:
    if cited.start is None or cited.end is None:
        return cited
    return evolve(cited, start=cited.start + by, end=cited.end + by)


def texts_for(message: Message, slots: Sequence[Json]) -> Iterator[str]:
    """The text of each slot. An answer that was edited since goes whole into the last one."""
    is_edited = sum(slot.get("length", 0) for slot in slots) != len(message.content)
    start = 0
    for slot in slots:
        if "narration" in slot:
            yield message.narration[slice(*slot["narration"])]
        elif is_edited:
            yield message.content if slot is slots[-1] else ""
        else:
            yield message.content[start : start + slot["length"]]
            start += slot["length"]


def read_annotation(annotation: Json) -> Citation | None:
    """A citation in either of OpenAI's formats. Other annotations give `None`."""
    kind = str(annotation.get("type"))
    if not kind.endswith("citation"):
        return None
    fields = annotation.get(kind) or annotation
    start, end = (fields.get(name, fields.get("index")) for name in ("start_index", "end_index"))
    if not end:  # OpenRouter gives zeros for a source of the whole answer
        start = end = None
    title = fields.get("title") or fields.get("filename")
    return Citation(fields.get("url"), title, fields.get("content"), start, end)
