"""Finds what two orderings share, for context edits and for diffs."""

from bisect import bisect
from collections.abc import Mapping


def in_the_same_order(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """As many of the keys of both as can keep their order: a longest increasing subsequence."""
    kept = [key for key in old if key in new]
    if kept == [key for key in new if key in old]:
        return kept
    places = {key: place for place, key in enumerate(new)}
    ends: list[str] = []  # The best last key for a sequence of each length.
    before: dict[str, str | None] = {}
    for key in kept:
        length = bisect(ends, places[key], key=places.__getitem__)
        before[key] = ends[length - 1] if length else None
        ends[length : length + 1] = [key]
    found = [ends[-1]]
    while (earlier := before[found[-1]]) is not None:
        found.append(earlier)
    return found[::-1]
