"""Stored runs, with no agent code."""

from __future__ import annotations

import builtins
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from contextlib import closing, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, Unpack

from attrs import evolve

from turnwheel.api.inputs import AnswerOptions, answers_of, check_keywords, user_turn
from turnwheel.errors import ConfigError, InvalidAnswer, InvalidValue, RunNotFound
from turnwheel.kernel.codec import fold
from turnwheel.kernel.results import result_of, summary_of
from turnwheel.kernel.state import RunState
from turnwheel.records.model import Message, ModelRequest
from turnwheel.records.runs import FINISHED, AgentEvent, RunResult
from turnwheel.records.store import Page, RunSummary, Store
from turnwheel.records.values import check_name
from turnwheel.runtime import commands
from turnwheel.runtime.io import BLOCKING, finish
from turnwheel.runtime.journal import Host
from turnwheel.runtime.parts import AgentParts
from turnwheel.runtime.plugins import open_store
from turnwheel.runtime.reading import load, on_store, read
from turnwheel.services.listing import (
    Filters,
    Progress,
    SearchFilters,
    Statuses,
    descendants,
    list_page,
    query_of,
    scan,
)

if TYPE_CHECKING:
    from turnwheel.history.search import Stats
    from turnwheel.history.story import Digest, Interval, Transition
    from turnwheel.history.text import Redact
    from turnwheel.services.questions import Question
    from turnwheel.services.upkeep import Copied

RunRef = str | RunResult[Any] | RunSummary


def id_of(run: RunRef) -> str:
    if isinstance(run, RunSummary):
        return run.id
    return run.run.id if isinstance(run, RunResult) else run


class Runs:
    """The runs of one store. `run` arguments take an id, a `RunResult` or a summary.

    Each function in `on_due` is given the summary of a run that this object left ready for a
    worker, which is the moment to put its id on a queue.
    """

    def __init__(self, store: Store | Host, agent: AgentParts | None = None) -> None:
        self._agent = agent
        self.host = store if isinstance(store, Host) else Host(store)
        self.store = self.host.store

    @property
    def on_due(self) -> builtins.list[Callable[[RunSummary], object]]:
        return self.host.on_due

    @on_due.setter
    def on_due(self, functions: builtins.list[Callable[[RunSummary], object]]) -> None:
        self.host.on_due = functions

    def list(
        self, *, limit: int | None = None, cursor: str | None = None, **filters: Unpack[Filters]
    ) -> Page:
        """Summaries, newest first, or oldest first if `due`.

        With `limit`, pass the page's `.cursor` to get the next.
        """
        query = evolve(query_of(filters), cursor=cursor)
        if limit is None:
            return Page(scan(self.host, query))
        if limit < 1:
            raise ConfigError(f"limit must be 1 or more, not {limit}.")
        return list_page(self.host, evolve(query, limit=limit))

    def scan(self, **filters: Unpack[Filters]) -> Iterator[RunSummary]:
        """Every matching summary, fetched a page at a time."""
        return scan(self.host, query_of(filters))

    def questions(
        self, *, agent_id: str | None = None, labels: Mapping[str, str] | None = None
    ) -> Iterator[Question]:
        """Everything that waits for a person, oldest first. A sub-agent asks through its root."""
        from turnwheel.services.questions import questions

        return questions(self.host, query_of({"agent_id": agent_id, "labels": labels}))

    def search(self, **filters: Unpack[SearchFilters]) -> Iterator[RunSummary]:
        """`scan`, with filters on what a run holds. Summaries come as they are found."""
        from turnwheel.history.search import find

        return (found.run for found in find(self.host, filters))

    def digests(self, **filters: Unpack[SearchFilters]) -> Iterator[Digest]:
        """`search`, with each run's request, stop reason, calls and model requests."""
        from turnwheel.history.search import find

        return (each.digest for each in find(self.host, filters, with_digests=True) if each.digest)

    def digest(self, run: RunRef) -> Digest:
        """The digest of one run."""
        from turnwheel.history.story import story_of

        snapshots = read(self.store, id_of(run))
        summary = run if isinstance(run, RunSummary) else summary_of(fold(id_of(run), snapshots))
        return story_of(summary.id, snapshots).digest(summary)

    def stats(self, by: str = "agent", **filters: Unpack[SearchFilters]) -> builtins.list[Stats]:
        """Statistics by `tool`, `model`, `agent`, `day`, `version` or `label:NAME`."""
        from turnwheel.history.search import stats_of

        return stats_of(self.digests(**filters), by)

    def resolve(self, prefix: str) -> str:
        """The id of the one run that `prefix` is, or begins."""
        found = self.list(id_prefix=check_name(prefix, "A run id", RunNotFound), limit=6)
        if len(found) == 1:
            return found[0].id
        try:
            return load(self.store, prefix, 0).id
        except RunNotFound:
            if not found:
                raise
        some = ", ".join(run.id for run in found)
        raise RunNotFound(f"{prefix!r} begins several runs, such as {some}. Give more of the id.")

    def get(self, run: RunRef, seq: int | None = None) -> RunResult[Any]:
        """The whole run as of snapshot `seq`, by default the latest."""
        state = load(self.store, id_of(run), seq)
        return result_of(state) if seq is not None else self._shown(state)

    def _shown(self, state: RunState) -> RunResult[Any]:
        """A background run's pause also shows what the user has written since its call."""
        result = result_of(state)
        if not (state.origin.background and result.run.pause):
            return result
        from turnwheel.features.background import written_since

        pause = evolve(result.run.pause, waiting_messages=written_since(self.store, state))
        return evolve(result, run=evolve(result.run, pause=pause))

    def history(self, run: RunRef, start: int = 0) -> builtins.list[Transition]:
        """The transitions from snapshot `start` on."""
        from turnwheel.history.story import transitions

        run_id, start = check_name(id_of(run), "A run id", RunNotFound), max(start, 0)
        snapshots = on_store(self.store.read, run_id, start, None)
        return transitions(run_id, snapshots, start)

    def timeline(self, run: RunRef, seq: int | None = None) -> builtins.list[Interval]:
        """Where the time went: model requests, calls and waits, in order of their start."""
        from turnwheel.history.story import story_of

        return story_of(id_of(run), read(self.store, id_of(run), seq)).intervals

    def request(
        self, run: RunRef, step: int | None = None, *, seq: int | None = None
    ) -> ModelRequest:
        """The exact model request of `step`; by default, the latest as of snapshot `seq`."""
        from turnwheel.history.story import request_at

        return request_at(id_of(run), read(self.store, id_of(run), seq), step)

    def diff(self, before: RunRef, after: RunRef, *, ids: bool = False) -> str:
        """A unified diff of two runs, or of two snapshots from `get`. `ids` adds ids and times."""
        from turnwheel.history.text import diff, without_ids

        a, b = (run if isinstance(run, RunResult) else self.get(run) for run in (before, after))
        names = f"{a.run.id}@{a.seq}", f"{b.run.id}@{b.seq}"
        return diff(a, b, names) if ids else diff(without_ids(a), without_ids(b), names)

    def answer(self, run: RunRef, **options: Unpack[AnswerOptions]) -> RunResult[Any]:
        """Save the answers that `continue_run` takes, and leave the run for a worker."""
        check_keywords("answer", options, AnswerOptions.__annotations__)
        if not (answers := answers_of(run, options)):
            raise InvalidAnswer("No answer was given.")
        if options.get("from_user"):
            from turnwheel.features.guards import check_answers_of_user

            state = finish(commands.open_root(BLOCKING, self.host, id_of(run))).state
            answers = finish(check_answers_of_user(BLOCKING, self._agent, state, answers))
        return self._shown(finish(commands.answer(BLOCKING, self.host, id_of(run), answers)))

    def send(
        self,
        run: RunRef,
        text: str | Message,
        *,
        key: str | None = None,
        context: Mapping[str, Any] | None = None,
        replacing: int | None = None,
    ) -> RunResult[Any]:
        """Add a user message before the run's next model request, once for each `key`.

        On a run that has finished, it begins the next turn, which a worker then drives. `context`
        sets top-level keys of the run's context as the message arrives. With `replacing`, it is an
        edit, as in `follow_up`.
        """
        message = user_turn(text)[0] if isinstance(text, str | Message) else Message.user("")
        if not (message.content.strip() or message.images or message.files):
            raise InvalidValue("The message must be text that is not blank, or a Message.user.")
        sending = commands.send(
            BLOCKING, self.host, self._agent, id_of(run), message, key, context, replacing
        )
        return result_of(finish(sending))

    def watch(self, run: RunRef, after: int | None = None) -> Generator[AgentEvent, None, None]:
        """Yield a run's events, from any process, until it pauses or ends.

        Pass an event's `position` as `after` to resume with no gap or repeat.
        """
        from turnwheel.services import live

        return live.watch(self.host, id_of(run), after)

    def awatch(self, run: RunRef, after: int | None = None) -> AsyncGenerator[AgentEvent, None]:
        """The async twin of `watch`."""
        from turnwheel.services import live

        return live.awatch(self.host, id_of(run), after)

    def cancel(self, run: RunRef) -> RunResult[Any]:
        """Cancel a run that has not completed, and its sub-agents."""
        return result_of(finish(commands.cancel(BLOCKING, self.host, id_of(run))))

    def export(self, run: RunRef, *, redact: Redact | None = None) -> str:
        """The run and its sub-agents' runs, with every snapshot, as JSON text.

        `redact` maps each piece of text to its replacement. Attachments are then dropped.
        """
        from turnwheel.history.exports import write_export
        from turnwheel.history.text import redacted

        ids = [load(self.store, id_of(run)).id]
        ids += [child.id for child in descendants(self.host, ids[0])]
        histories = {run_id: read(self.store, run_id) for run_id in ids}
        return write_export(redacted(histories, redact) if redact else histories)

    def load(self, text: str | bytes) -> RunResult[Any]:
        """Bring in an export, or the crate's `RunResult`. Unspent approvals are dropped."""
        from turnwheel.history.exports import read_export
        from turnwheel.services import upkeep

        histories = read_export(text)
        upkeep.bring_in(self.host, histories)
        root = load(self.store, next(iter(histories)))
        for call in root.background.values():
            if call.run_id in histories:
                finish(commands.announce(BLOCKING, self.host, load(self.store, call.run_id)))
        return result_of(finish(commands.announce(BLOCKING, self.host, root)))

    def copy_to(self, target: str | Store | Runs, *, progress: Progress = iter) -> Copied:
        """Load every run into another store, and return their ids. It is safe to repeat.

        The list's `skipped` names each run that could not be copied safely, with the reason.
        """
        from turnwheel.services import upkeep

        if target is None:  # That would mean the default store, which may not be encrypted.
            raise ConfigError("copy_to needs a target: a store or its URL.")
        store = open_store(target.store if isinstance(target, Runs) else target)
        with closing(store) if isinstance(target, str) else nullcontext():
            return upkeep.copy_all(self.host, Host(store, self.host.clock), progress)

    def delete(self, run: RunRef) -> builtins.list[str]:
        """Delete a run, open or not, with its sub-agents' runs, and return their ids."""
        from turnwheel.services import upkeep

        return upkeep.delete(self.host, check_name(id_of(run), "A run id", RunNotFound))

    def erase(self, labels: Mapping[str, str], *, progress: Progress = iter) -> builtins.list[str]:
        """Delete and wipe every run under `labels`, open ones, children and forks too."""
        from turnwheel.services import upkeep

        if not labels:
            raise ConfigError("erase needs at least one label.")
        return upkeep.erase(self.host, query_of({"labels": labels}), progress)

    def prune(
        self,
        older_than: timedelta | float,
        *,
        status: Statuses = None,
        agent_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        dry_run: bool = False,
        progress: Progress = iter,
    ) -> builtins.list[str]:
        """Delete finished runs untouched for `older_than` (or seconds), and return their ids."""
        from turnwheel.services import upkeep

        seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        query = query_of({"status": status or FINISHED, "agent_id": agent_id, "labels": labels})
        if (
            not isinstance(seconds, int | float)
            or not 0 <= seconds < float("inf")
            or not FINISHED.issuperset(query.status)
        ):
            raise ConfigError(
                "prune takes a timedelta or seconds, and only completed or failed runs."
            )
        query = evolve(query, updated_before_ms=self.host.clock() - int(seconds * 1000) + 1)
        return upkeep.prune(self.host, query, dry_run, progress)

    def close(self) -> None:
        """Close the store."""
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def open_runs(store: str | Store | None = None, *, create: bool = True) -> Runs:
    """The runs of a store, given as for `create_agent`. With `create=False` it must exist."""
    return Runs(open_store(store, create=create))
