"""What differs from model to model. Its habits follow it through every gateway."""

from __future__ import annotations

import re
from typing import Literal

from attrs import evolve, frozen


@frozen(kw_only=True)
class Traits:
    family: Literal["claude", "gpt", "gemini"] | None = None
    reasons: bool = True  # A model that does not refuses to be asked for its reasoning.
    thinks_unasked: bool = False
    takes_budget: bool = False  # It takes a number of tokens to think for, and no effort.
    # The `thinking.type` that turns Claude's thinking off, if any does.
    no_thinking: Literal["disabled", "between_tools"] | None = "disabled"
    max_tokens: int | None = None  # This is the most that a reply can have.
    has_breakpoints: bool = False  # It caches only up to a breakpoint, and charges to write.
    enforces_schema_with_tools: bool = True


_CLAUDE = Traits(family="claude", max_tokens=128_000)
_THINKING_CLAUDE = evolve(_CLAUDE, thinks_unasked=True)
# Each pattern is sought in `plugin:model`, with hyphens for dots. The first match counts.
_MODELS = {
    r"claude-(3|4-[a-z]|[a-z]+-4(-[015]\b|-\d{8}|@|$))": Traits(family="claude", takes_budget=True),
    r"claude-[a-z]+-4-": _CLAUDE,
    r"claude-(opus-5|sonnet-5|haiku-5-5)(?!-\d\b)": _THINKING_CLAUDE,
    r"claude-sonnet-5-5": evolve(_THINKING_CLAUDE, no_thinking="between_tools"),
    r"claude-(opus|sonnet|haiku|fable|mythos)": evolve(_THINKING_CLAUDE, no_thinking=None),
    r"claude|^anthropic:": Traits(family="claude"),
    r"gemini-[12]\b": Traits(family="gemini", enforces_schema_with_tools=False),
    r"gemini": Traits(family="gemini"),
    r"[/:](gpt-[34]|gpt-5-chat|chatgpt)": Traits(family="gpt", reasons=False),
    r"[/:]gpt-(5-)?([6-9]|\d\d)\b": Traits(family="gpt", has_breakpoints=True),
    r"[/:](gpt-(?!oss)|o\d|codex)": Traits(family="gpt"),
}


def traits_of(model: str) -> Traits:
    name = model.lower().replace(".", "-")
    return next((row for pattern, row in _MODELS.items() if re.search(pattern, name)), Traits())
