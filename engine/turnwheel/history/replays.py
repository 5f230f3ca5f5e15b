"""Replays of many runs, grouped by what changed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import Factory, define

from turnwheel.errors import (
    AgentError,
    ConfigError,
    DefinitionMismatch,
    InvalidValue,
    RunNotFound,
    StoreError,
)
from turnwheel.features.forks import check_live_tools
from turnwheel.history.differences import check_kinds
from turnwheel.history.replay import Divergence, Replay, ReplayOptions, ReplayReport, check_all_ran
from turnwheel.history.search import find
from turnwheel.runtime.journal import Host
from turnwheel.runtime.parts import AgentParts

_EXAMPLES = 20


@define
class ChangeGroup:
    """A change that `count` runs share. `runs` names the first 20, and `example` is the first's."""

    kind: str
    summary: str
    example: Divergence
    count: int = 0
    runs: list[str] = Factory(list)


@define
class ReplaySummary:
    """`groups` has the largest first. `errors` gives the reason for each run that was not replayed.

    `partly_checked` counts the forks, imports and redacted runs.
    """

    replayed: int = 0
    diverged: int = 0
    partly_checked: int = 0
    groups: list[ChangeGroup] = Factory(list)
    errors: dict[str, str] = Factory(dict)


def options_for(
    agent: AgentParts, live_tools: Collection[str], ignore: Collection[str], deps: Any
) -> ReplayOptions:
    live = check_live_tools(agent.definition, live_tools)
    return ReplayOptions(live, check_kinds(ignore, "ignore"), deps)


def replay_stored(
    agent: AgentParts, host: Host, options: ReplayOptions, filters: Mapping[str, Any]
) -> ReplaySummary:
    def reports() -> Iterator[tuple[str, ReplayReport | AgentError]]:
        for run, read, _ in find(host, own_runs(agent, filters), with_readers=True):
            assert read
            try:
                yield run.id, Replay(agent, run.id, read, options).report()
            except (StoreError, ConfigError) as error:
                yield run.id, error
            except RunNotFound:  # It was deleted meanwhile.
                continue

    return _summarise(reports(), options)


def own_runs(agent: AgentParts, filters: Mapping[str, Any]) -> dict[str, Any]:
    return {**filters, "agent_id": filters.get("agent_id") or agent.definition.id}


def export_files(paths: Sequence[str | Path]) -> list[Path]:
    """The files among `paths`, and the `.json` files anywhere under its folders."""
    files: list[Path] = []
    for path in map(Path, paths):
        if not path.is_dir():
            files.append(path)
        elif inside := [p for p in path.rglob("*") if _is_export(p.relative_to(path))]:
            files += sorted(inside)
        else:
            raise ConfigError(f"The folder {path} has no .json file. Export some runs into it.")
    return files


def _is_export(path: Path) -> bool:
    return path.suffix.lower() == ".json" and not any(part[0] == "." for part in path.parts)


def replay_export(agent: AgentParts, data: bytes, options: ReplayOptions) -> Replay:
    from turnwheel.history.exports import read_export, reader_of

    histories = read_export(data)
    return Replay(agent, next(iter(histories)), reader_of(histories), options)


def replay_files(agent: AgentParts, files: Iterable[Path], options: ReplayOptions) -> ReplaySummary:
    from turnwheel.history.exports import read_file

    def reports() -> Iterator[tuple[str, ReplayReport | AgentError]]:
        for file in files:
            try:
                yield str(file), replay_export(agent, read_file(file), options).report()
            except (InvalidValue, DefinitionMismatch, ConfigError) as error:
                yield str(file), error

    return _summarise(reports(), options)


def _summarise(
    reports: Iterable[tuple[str, ReplayReport | AgentError]], options: ReplayOptions
) -> ReplaySummary:
    summary, groups = ReplaySummary(), dict[str, ChangeGroup]()
    for name, report in reports:
        if isinstance(report, AgentError):
            summary.errors[name] = report.message
            continue
        summary.replayed += 1
        summary.diverged += report.divergence is not None
        summary.partly_checked += len(report.unchecked) > 0
        for found in {each.summary: each for each in report.divergences[::-1]}.values():
            group = groups.setdefault(found.summary, ChangeGroup(found.kind, found.summary, found))
            group.count += 1
            if len(group.runs) < _EXAMPLES:
                group.runs.append(name)
    if summary.replayed:
        check_all_ran(options.live_tools, options.ran)
    elif not summary.errors:
        raise RunNotFound("No run of this agent matches, so nothing was replayed.")
    summary.groups = sorted(groups.values(), key=lambda group: (-group.count, group.summary))
    return summary
