"""An agent: a definition bound to a store and to model clients."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Collection, Generator, Iterable, Mapping
from functools import partial
from typing import Any, Generic, Self, Unpack

from attrs import evolve

from turnwheel.api.options import StreamOptions, overrides_of, user_turn
from turnwheel.api.recovery import Sweep
from turnwheel.api.runs import RunRef, Runs, announce, id_of, load_root
from turnwheel.api.twins import async_stream, awaitable, blocking, sync_stream
from turnwheel.core.answers import Decisions, gather, gather_outputs
from turnwheel.core.changes import FollowedUp
from turnwheel.core.decide import HOOK_ERROR
from turnwheel.core.results import close_unstarted
from turnwheel.core.state import CANCELLED, NO_OVERRIDES, Answers, Overrides, RunState
from turnwheel.debug.replay import Replay, ReplayReport
from turnwheel.definition.agent import AgentDefinition
from turnwheel.definition.delegates import Delegate
from turnwheel.definition.tools import Gate, Tool
from turnwheel.errors import AgentError, ConfigError, ModelError, RunConflict
from turnwheel.records.budget import Budget
from turnwheel.records.model import ModelClient
from turnwheel.records.runs import FINISHED, AgentEvent, Output, RunResult, ToolOutput
from turnwheel.records.storage import RunSummary, Store
from turnwheel.records.values import check_labels, check_name, to_json
from turnwheel.runtime.children import check_forwarded
from turnwheel.runtime.conversations import Conversations
from turnwheel.runtime.driver import Driver
from turnwheel.runtime.forks import fork_journal
from turnwheel.runtime.io import IO, Operation
from turnwheel.runtime.journal import Clock, Journal, load, now_ms, random_id, read
from turnwheel.runtime.observers import Audience, OnEvent, Tracer
from turnwheel.runtime.plugins import open_store
from turnwheel.runtime.setting import Setting, check_live_tools

_NO_INPUT: Any = object()
_TASK = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The task, with all it needs."}},
    "required": ["input"],
    "additionalProperties": False,
}


class Agent(Generic[Output]):
    """Runs one definition. It is safe to share among threads and tasks.

    Each method that drives a run has an async twin, named with a leading `a`. `model`,
    `max_steps` and `budget` override the definition for the rest of the run.
    """

    def __init__(self, setting: Setting, owns_store: bool) -> None:
        self.definition: AgentDefinition[Output] = setting.definition
        self.runs = Runs(setting.store, setting.clock)
        self._setting, self._owns_store = setting, owns_store
        self._conversations = Conversations()

    async def _run(
        self,
        io: IO,
        /,
        input: Any,
        *,
        context: Any = None,
        model: str | None = None,
        max_steps: int | None = None,
        budget: Budget | None = None,
        run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        deps: Any = None,
        on_event: OnEvent | None = None,
    ) -> RunResult[Output]:
        """Start a run, and drive it until it pauses or ends. An id that exists is a conflict."""
        overrides = overrides_of(model, max_steps, budget)
        journal = self._create(input, context, overrides, run_id, labels)
        return await self._drive(io, journal, None, deps, on_event)

    async def _submit(
        self,
        io: IO,
        /,
        input: Any,
        *,
        context: Any = None,
        model: str | None = None,
        max_steps: int | None = None,
        budget: Budget | None = None,
        run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> RunResult[Output]:
        """Save a run for `recover` to start. The same id and input again returns that run."""
        overrides = overrides_of(model, max_steps, budget)
        journal = self._create(input, context, overrides, run_id, labels)
        state = new = journal.state
        try:
            await journal.settle(io)
        except RunConflict:
            state = await io.offload(load, self._setting.store, new.id)
            held, asked = ((run.agent_id, run.labels, run.messages[0]) for run in (state, new))
            if held != asked:
                raise RunConflict(
                    f"Run {new.id!r} exists with another agent, input or labels. Use another id."
                ) from None
        if self.runs.on_due:
            await io.offload(announce, self.runs, state)
        return self._result(state)

    async def _continue_run(
        self,
        io: IO,
        /,
        run: RunRef,
        *,
        human_input: str | None = None,
        accept: bool = False,
        approvals: Decisions = (),
        rejections: Decisions = (),
        tool_outputs: Iterable[ToolOutput] = (),
        pause_id: str | None = None,
        model: str | None = None,
        max_steps: int | None = None,
        budget: Budget | None = None,
        deps: Any = None,
        on_event: OnEvent | None = None,
    ) -> RunResult[Output]:
        """Answer a pause, retry a failed run or take over an abandoned one.

        With no answers, a paused run only takes the overrides, and a completed one is returned.
        """
        answers = gather(run, human_input, accept, approvals, rejections, tool_outputs, pause_id)
        overrides = overrides_of(model, max_steps, budget)
        journal = await self._open(io, run)
        state = journal.state
        if state.stop_reason == CANCELLED and not answers:
            raise RunConflict(f"Run {state.id!r} was cancelled. Follow it up, or fork it.")
        if answers:
            await io.offload(check_forwarded, self._setting.store, state, answers)
        elif not (state.has_work or state.has_stopped or (overrides and state.pause())):
            return self._result(state)
        return await self._drive(io, journal, overrides, deps, on_event, answers)

    async def _follow_up(
        self,
        io: IO,
        /,
        run: RunRef,
        input: Any,
        *,
        key: str | None = None,
        model: str | None = None,
        max_steps: int | None = None,
        budget: Budget | None = None,
        deps: Any = None,
        on_event: OnEvent | None = None,
    ) -> RunResult[Output]:
        """Give a finished run its next user turn, with a fresh step allowance.

        A repeated `key` returns the run, after finishing that turn if a crash cut it short.
        """
        message, overrides = user_turn(input)[0], overrides_of(model, max_steps, budget)
        journal = await self._open(io, run)
        state = journal.state
        if key is not None and check_name(key, "A key") in state.keys:
            if not state.has_work:
                return self._result(state)
        elif isinstance(run, RunResult) and run.seq != state.seq:
            raise RunConflict(f"Run {state.id!r} has moved on since this RunResult. Read it again.")
        elif state.status not in FINISHED:
            raise RunConflict(
                f"Run {state.id!r} is {state.status}, not finished. Continue it, or use runs.send."
            )
        else:
            journal.record(FollowedUp(message, key, close_unstarted(state, "a new turn began")))
        return await self._drive(io, journal, overrides, deps, on_event)

    async def _recover(
        self,
        io: IO,
        /,
        run_id: RunRef | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        concurrency: int = 1,
        limit: int | None = None,
        retry_failed: bool = False,
        on_event: OnEvent | None = None,
    ) -> list[RunSummary]:
        """Drive this agent's runs that have work and no live owner, and return their summaries.

        `retry_failed` adds the runs that a model or a hook failed. In a sweep, a run that cannot
        be driven is logged and passed over.
        """
        if concurrency < 1:
            raise ConfigError(f"concurrency must be 1 or more, not {concurrency}.")
        sweep = Sweep(io, self._setting, retry_failed, on_event)
        if run_id is None:
            most = float("inf") if limit is None else limit
            await sweep.all(check_labels(labels or {}), concurrency, most)
        else:
            await io.after_streams(id_of(run_id))
            await sweep.one(id_of(run_id))
        return sweep.driven

    async def _fork(
        self,
        io: IO,
        /,
        run: RunRef,
        seq: int | None = None,
        *,
        tool_outputs: Iterable[ToolOutput] = (),
        message: Any = None,
        live_tools: Collection[str] = (),
        model: str | None = None,
        max_steps: int | None = None,
        budget: Budget | None = None,
        run_id: str | None = None,
        deps: Any = None,
        on_event: OnEvent | None = None,
    ) -> RunResult[Output]:
        """Start and drive a new run from a snapshot, with results replaced or a message added.

        It asks before every tool that is not idempotent, unless `live_tools` names it.
        """
        overrides = overrides_of(model, max_steps, budget)
        outputs = gather_outputs(tool_outputs)
        added = None if message is None else user_turn(message)[0]
        live = check_live_tools(self.definition, live_tools)
        journal = await io.offload(
            fork_journal, self._setting, id_of(run), seq, self._id(run_id), outputs, added, live
        )
        if journal.state.status not in FINISHED:
            return await self._drive(io, journal, overrides, deps, on_event)
        if outputs or overrides:
            raise ConfigError(
                "The run is complete at that snapshot, so the model would not see the change. "
                "Fork from an earlier snapshot, or add a message."
            )
        await journal.settle(io)
        return self._result(journal.state)

    run, arun = blocking(_run), awaitable(_run)
    submit, asubmit = blocking(_submit), awaitable(_submit)
    continue_run, acontinue_run = blocking(_continue_run), awaitable(_continue_run)
    follow_up, afollow_up = blocking(_follow_up), awaitable(_follow_up)
    recover, arecover = blocking(_recover), awaitable(_recover)
    fork, afork = blocking(_fork), awaitable(_fork)

    def stream(
        self, input: Any = _NO_INPUT, *, run: RunRef | None = None, **options: Unpack[StreamOptions]
    ) -> Generator[AgentEvent | RunResult[Output], None, None]:
        """Yield a drive's events and deltas, and last its result.

        `input` alone starts a run, `run` alone continues one, and both follow it up. Leaving the
        loop early leaves a continuable run.
        """
        return sync_stream(*self._streamed(input, run, options))

    def astream(
        self, input: Any = _NO_INPUT, *, run: RunRef | None = None, **options: Unpack[StreamOptions]
    ) -> AsyncGenerator[AgentEvent | RunResult[Output], None]:
        """The async twin of `stream`."""
        return async_stream(*self._streamed(input, run, options))

    def replay(
        self, run: RunRef, *, live_tools: Collection[str] = (), deps: Any = None
    ) -> ReplayReport:
        """Rerun a stored run offline, and report where today's definition first differs.

        Nothing is written, and only the tools in `live_tools` run.
        """
        return self.replay_steps(run, live_tools=live_tools, deps=deps).finish()

    def replay_steps(
        self, run: RunRef, *, live_tools: Collection[str] = (), deps: Any = None
    ) -> Replay:
        """`replay` as an iterator of transitions."""
        reader = partial(read, self._setting.store)
        if deps is None:
            deps = self._setting.offline_deps(id_of(run), reader, None)
        live = check_live_tools(self.definition, live_tools)
        return Replay(self.definition, id_of(run), reader, live, deps)

    def as_tool(
        self,
        id: str | None = None,
        description: str | None = None,
        *,
        require_approval: Gate = False,
    ) -> Tool:
        """This agent as another's tool. Each call is a child run, kept in the parent's store."""
        name = self.definition.id
        description = description or f"Give a task to the agent {name!r}, and get its answer."
        execute = Delegate(self._setting)
        return Tool(id or name, description, _TASK, execute, require_approval=require_approval)

    def close(self) -> None:
        """Close the clients and the store that this agent opened itself."""
        while self._setting.opened:
            if close := getattr(self._setting.opened.popitem()[1], "close", None):
                close()
        if self._owns_store:
            self.runs.close()

    async def aclose(self) -> None:
        """`close`, with the clients' async connections too."""
        import asyncio

        for client in list(self._setting.opened.values()):
            if aclose := getattr(client, "aclose", None):
                await aclose()
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def _id(self, run_id: str | None) -> str:
        return f"run_{self._setting.new_id()}" if run_id is None else check_name(run_id, "A run id")

    def _create(
        self,
        input: Any,
        context: Any,
        overrides: Overrides | None,
        run_id: str | None,
        labels: Mapping[str, str] | None,
    ) -> Journal:
        message, value = user_turn(input)
        return self._setting.create(
            self._id(run_id),
            message,
            overrides or NO_OVERRIDES,
            input=value,
            context=to_json(context, "The context"),
            labels=check_labels(labels) if labels else {},
        )

    async def _open(self, io: IO, run: RunRef) -> Journal:
        await io.after_streams(id_of(run))
        return self._setting.journal(await io.offload(self._load, id_of(run)))

    def _load(self, run_id: str) -> RunState:
        store = self._setting.store
        return self._conversations.take(store, run_id) or load_root(store, run_id)

    def _streamed(
        self, input: Any, run: RunRef | None, options: StreamOptions
    ) -> tuple[Callable[[IO], Operation[RunResult[Output]]], Audience]:
        args = [
            value for value in (_NO_INPUT if run is None else run, input) if value is not _NO_INPUT
        ]
        if not args:
            raise ConfigError("A stream needs an input, a run to continue, or both.")
        operation: Any = self._run if run is None else self._continue_run
        operation = self._follow_up if len(args) == 2 else operation
        audience = Audience(streaming=True)
        return lambda io: operation(io, *args, on_event=audience, **options), audience

    async def _drive(
        self,
        io: IO,
        journal: Journal,
        overrides: Overrides | None,
        deps: Any,
        on_event: OnEvent | Audience | None,
        answers: Answers | None = None,
    ) -> RunResult[Output]:
        audience = on_event if isinstance(on_event, Audience) else Audience(on_event)
        driver = Driver(io, self._setting, journal, audience)
        await driver.drive(overrides, [answers] if answers else (), deps)
        result = self._result(journal.state)
        if journal.state.turn:
            self._conversations.keep(journal.state, journal.latest)
        if not (error := result.run.error):
            return result
        failure = AgentError(error.message)
        if error.kind != HOOK_ERROR:
            failure = ModelError(**to_json(error, "The error"))
        failure.result = result
        raise failure from driver.asker.safe_cause()

    def _result(self, state: RunState) -> RunResult[Output]:
        result, shape = state.result(), self.definition.output_shape
        if (
            result.output is not None
            and shape
            and shape.convert
            and not shape.problem(result.output)
        ):
            return evolve(result, output=shape.convert(result.output))
        return result


def create_agent(
    definition: AgentDefinition[Output],
    *,
    store: str | Store | None = None,
    client: ModelClient | None = None,
    deps: Any = None,
    lease_seconds: float = 30,
    tracer: Tracer | None = None,
    clock: Clock = now_ms,
    new_id: Callable[[], str] = random_id,
) -> Agent[Output]:
    """Bind a definition to a store, given as a URL or an object.

    The default store is `$TURNWHEEL_STORE`, else SQLite in `.turnwheel/runs.db`. `client` takes
    the place of the plugin that the model names. `deps` is never stored, and may be a function
    of the `RunRecord`. `clock` gives Unix milliseconds, and `new_id` unique short strings.
    """
    if not isinstance(definition, AgentDefinition):
        raise ConfigError(
            f"create_agent takes an AgentDefinition, not {type(definition).__name__}."
        )
    if client is not None and not hasattr(client, "generate"):
        raise ConfigError("A client needs a method generate(request) that returns a ModelResponse.")
    if not lease_seconds > 0:
        raise ConfigError(f"lease_seconds must be above 0, not {lease_seconds}.")
    opened = open_store(store)
    setting = Setting(
        definition=definition,
        store=opened,
        client=client,
        deps=deps,
        lease_seconds=lease_seconds,
        clock=clock,
        new_id=new_id,
        tracer=tracer,
    )
    return Agent(setting, owns_store=opened is not store)
