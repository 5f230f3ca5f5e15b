"""Whether a run's content matches a search. Stores keep opaque bytes, so this is done here."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import cached_property
from unicodedata import normalize

from attrs import frozen

from turnwheel.history.digests import ERRORS, Digest
from turnwheel.history.texts import texts_of
from turnwheel.kernel.codec import parse

_ESCAPES = re.compile(r"(?:\\{1,8}u[0-9a-fA-F]{4})+")
# Keyboards and editors swap these for one another.
_ALIKE = {"‘": "'", "’": "'", "“": '"', "”": '"', "ı": "i", "i\u0307": "i"}


def folded(text: str) -> str:
    """One spelling for all that differ only in case, in Unicode form or by JSON escapes."""
    if "\\u" in text:
        text = _ESCAPES.sub(lambda m: json.loads('"' + re.sub(r"\\+", r"\\", m[0]) + '"'), text)
    if text.isascii():
        return text.lower()
    text = normalize("NFKC", normalize("NFKC", text).casefold())
    for variant, usual in _ALIKE.items():
        text = text.replace(variant, usual)
    return text


@frozen(slots=False)
class Phrase:
    """Text to look for in what users, models, tools and approvers wrote."""

    text: str

    @cached_property
    def _words(self) -> str:
        return " ".join(folded(self.text).split())

    @cached_property
    def _clues(self) -> list[str]:
        """The parts that JSON spells as they are, the longest first."""
        return sorted(re.findall(r"\w+", self._words), key=len, reverse=True)

    def is_in(self, run_id: str, snapshots: Sequence[bytes]) -> bool:
        # Most runs are ruled out by their bytes, without being parsed.
        if not self._may_be_in(b"\n".join(snapshots)):
            return False
        for seq, snapshot in enumerate(snapshots):
            if self._may_be_in(snapshot):
                data = parse(run_id, seq, snapshot)
                # A prompt or a tool's description would match every run of its agent.
                texts = () if data.get("trigger") in _PROMPTS else texts_of(data)
                if any(self._words in " ".join(folded(text).split()) for text in texts):
                    return True
        return False

    def _may_be_in(self, data: bytes) -> bool:
        text = folded(data.decode(errors="replace"))
        return all(clue in text for clue in self._clues)


_PROMPTS = ("request", "request_summary")


@frozen
class Criteria:
    """The filters that need a run's digest. With `tool`, `errored` and `rejected` are about it."""

    tool: str | None = None
    errored: bool | None = None
    rejected: bool | None = None
    stop_reason: str | None = None
    version: str | None = None

    def admit(self, digest: Digest) -> bool:
        outcomes = {call.outcome for call in digest.calls if self.tool in (None, call.name)}
        reason = digest.stop_reason or ""
        return (
            (self.tool is None or len(outcomes) > 0)
            and self.errored in (None, not outcomes.isdisjoint(ERRORS))
            and self.rejected in (None, "rejected" in outcomes)
            and self.stop_reason in (None, reason, reason.partition(":")[0])
            and self.version in (None, digest.version)
        )
