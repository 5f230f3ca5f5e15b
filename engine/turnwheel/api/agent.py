"""An agent: a definition bound to a store and to model clients."""

from collections.abc import (
    AsyncGenerator,
    Callable,
    Collection,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, Any, Generic, Self, Unpack

from turnwheel.api.inputs import (
    ContinueOptions,
    DriveOptions,
    FollowUpOptions,
    ForkOptions,
    NewRunOptions,
    RegenerateOptions,
    RerunOptions,
    RunOptions,
    StreamOptions,
    SubmitOptions,
    WorkOptions,
    answers_of,
    check_keywords,
    checked_history,
    outputs_of,
    overrides_of,
    user_turn,
)
from turnwheel.api.runs import RunRef, Runs, id_of
from turnwheel.api.twins import async_stream, awaitable, blocking, keywords_of, sync_stream
from turnwheel.definition.agent import AgentDefinition
from turnwheel.definition.tools import Gate, Tool
from turnwheel.errors import AgentError, ConfigError, ModelError, RunConflict
from turnwheel.kernel.open_calls import Answers
from turnwheel.kernel.results import result_of
from turnwheel.kernel.state import HOOK_ERROR, NO_OVERRIDES, RunState
from turnwheel.records.model import Message, ModelClient
from turnwheel.records.runs import (
    COMPLETED,
    FINISHED,
    PAUSED,
    AgentEvent,
    Output,
    RunResult,
    check_moment,
    unix_ms,
)
from turnwheel.records.store import RunSummary, Store
from turnwheel.records.values import check_labels, check_name, copy_json, to_json
from turnwheel.runtime import commands
from turnwheel.runtime.driver import Driver
from turnwheel.runtime.io import IO, Consumer, Operation
from turnwheel.runtime.journal import DEFAULT_LEASE_SECONDS, Host, Journal
from turnwheel.runtime.parts import (
    AgentParts,
    Audience,
    ClientFactory,
    Inputs,
    OnEvent,
    Tracer,
    check_client,
)
from turnwheel.runtime.plugins import default_store, open_store
from turnwheel.runtime.process import Clock, now_ms, random_id
from turnwheel.runtime.reading import load, read
from turnwheel.services.listing import SearchFilters

if TYPE_CHECKING:
    from turnwheel.history.replay import Replay, ReplayReport, ReplaySummary
    from turnwheel.history.rerun import Rerun

_NO_INPUT: Any = object()


class Agent(Generic[Output]):
    """Runs one definition. It is safe to share among threads and tasks.

    Each method that drives a run has an async twin, named with a leading `a`. `model`,
    `max_steps` and `budget` override the definition for the rest of the run.
    """

    def __init__(
        self, parts: AgentParts, runs: Runs | Callable[[], Runs], owns_store: bool
    ) -> None:
        self.definition: AgentDefinition[Output] = parts.definition
        self._parts, self._runs, self._owns_store = parts, runs, owns_store
        self._opening = Lock()
        self._loaded_with = ExitStack()  # This holds the MCP servers of an agent file.

    @property
    def runs(self) -> Runs:
        """The agent's stored runs. The default store opens on first use: a sub-agent needs none."""
        if not isinstance(self._runs, Runs):
            with self._opening:
                self._runs = self._runs if isinstance(self._runs, Runs) else self._runs()
        return self._runs

    async def _run(self, io: IO, /, input: Any, **options: Unpack[RunOptions]) -> RunResult[Output]:
        """Start a run, and drive it until it pauses or ends. An id that exists is a conflict."""
        journal = await self._create(io, input, options, options.get("deps"))
        return await self._drive(io, journal, Inputs(deps=options.get("deps")), options)

    async def _submit(
        self, io: IO, /, input: Any, **options: Unpack[SubmitOptions]
    ) -> RunResult[Output]:
        """Save a run for a worker to start. The same id and request again returns that run."""
        host, start_at = self.runs.host, options.get("start_at")
        start_ms = None
        if start_at is not None:
            host.check_keeps_time("Nothing was saved.")
            start_ms = unix_ms(check_moment(start_at), host.clock())
        journal = await self._create(io, input, options, None, start_at_ms=start_ms)
        # A start that counts from now, or that has passed, is another moment at each resend.
        is_fixed = isinstance(start_at, datetime) and (start_ms or 0) > host.clock()
        return await self._result(io, await commands.submit(io, journal, is_fixed))

    async def _continue_run(
        self, io: IO, /, run: RunRef, **options: Unpack[ContinueOptions]
    ) -> RunResult[Output]:
        """Answer a pause, retry a failed run or take over an abandoned one.

        With no answers, a waiting run only takes the overrides and the context, and a completed
        one is returned.
        """
        answers, journal = answers_of(run, options), await self._open(io, run)
        state, now_ms = journal.state, journal.clock()
        if options.get("from_user"):
            from turnwheel.features.guards import check_answers_of_user

            upcoming = state.with_context(commands.context_keys(state, options.get("context")))
            deps = options.get("deps")
            answers = await check_answers_of_user(io, self._parts, upcoming, answers, deps)
        inputs = _inputs(state, options, options.get("context"), answers)
        has_news = state.status is PAUSED and (inputs.overrides or inputs.context)
        if answers:
            is_bare = not (inputs.overrides or inputs.context)
            if is_bare and (saved := await commands.answer_ahead(io, journal, answers)):
                with suppress(RunConflict):  # Its owner lives, and will act on the answers.
                    return await self._drive(
                        io, await self._open(io, run), inputs._replace(answers=()), options
                    )
                return await self._result(io, saved)
            await commands.check_answers(io, journal, answers)  # This spares `deps` a bad request.
        elif state.is_cancelled:
            raise RunConflict(f"Run {state.id!r} was cancelled. Follow it up, or fork it.")
        elif not (state.is_due(now_ms) or state.has_stopped or has_news):
            _check_nothing_is_dropped(state, inputs)
            return await self._result(io, state)
        return await self._drive(io, journal, inputs, options)

    async def _follow_up(
        self, io: IO, /, run: RunRef, input: Any, **options: Unpack[FollowUpOptions]
    ) -> RunResult[Output]:
        """Give a finished run its next user turn, with a fresh step allowance.

        A repeated `key` returns the run, after finishing that turn if a crash cut it short. With
        `replacing`, the input takes the place of the user's message at that index in any run, and
        what followed that leaves the conversation.
        """
        return await self._next_turn(
            io, run, user_turn(input)[0], options, options.get("replacing")
        )

    async def _regenerate(
        self, io: IO, /, run: RunRef, **options: Unpack[RegenerateOptions]
    ) -> RunResult[Output]:
        """Ask again for the latest turn's answer. Calls that may have had an effect are kept."""
        return await self._next_turn(io, run, None, options)

    async def _next_turn(
        self,
        io: IO,
        run: RunRef,
        message: Message | None,
        options: RegenerateOptions,
        replacing: int | None = None,
    ) -> RunResult[Output]:
        key, journal = options.get("key"), await self._open(io, run)
        state = journal.state
        inputs = _inputs(state, options, options.get("context"))
        if key is not None and check_name(key, "A key") in state.conversation.keys:
            if not state.has_work:
                return await self._result(io, state)
            inputs = inputs._replace(context=None)  # The first request set it.
        elif isinstance(run, RunResult) and run.seq != state.seq:
            raise RunConflict(f"Run {state.id!r} has moved on since this RunResult. Read it again.")
        else:
            await commands.follow_up(io, journal, self._parts, message, key, inputs, replacing)
        return await self._drive(io, journal, inputs, options)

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
        """Drive this agent's due runs, oldest first, and return their summaries.

        `retry_failed` adds the runs that a hook or a retryable model error failed. A run whose
        deps or client cannot be made is saved as failed, logged and passed over.
        """
        from turnwheel.services.workers import Worker

        options = WorkOptions(
            concurrency=concurrency, labels=labels, retry_failed=retry_failed, on_event=on_event
        )
        worker = Worker(io, self.runs.host, self._parts, options)
        return await (
            worker.recover(limit) if run_id is None else worker.recover_one(id_of(run_id))
        )

    async def _work(self, io: IO, /, **options: Unpack[WorkOptions]) -> None:
        """The async twin of `work`. Cancelling its task stops it as SIGTERM does."""
        from turnwheel.services.workers import Worker

        await Worker(io, self.runs.host, self._parts, options).work()

    async def _fork(
        self, io: IO, /, run: RunRef, seq: int | None = None, **options: Unpack[ForkOptions]
    ) -> RunResult[Output]:
        """Start and drive a new run from a snapshot, with results replaced or a message added.

        It asks before every tool that is not read-only, unless `live_tools` names it.
        """
        from turnwheel.features.forks import check_live_tools, fork_journal

        outputs, message = outputs_of(options.get("tool_outputs", ())), options.get("message")
        added = None if message is None else user_turn(message)[0]
        if added and self.definition.check_input:
            origin = await io.offload(load, self.runs.store, id_of(run), seq)
            added = await self._parts.checked_input(io, origin, added, options.get("deps"))
        journal = await io.offload(
            fork_journal,
            self.runs.host,
            id_of(run),
            seq,
            self._id(options.get("run_id")),
            outputs,
            added,
            check_live_tools(self.definition, options.get("live_tools", ())),
        )
        self._parts.check_owns(journal.state, id_of(run))
        inputs = _inputs(journal.state, options)
        if journal.state.status not in FINISHED:
            return await self._drive(io, journal, inputs, options)
        if outputs or inputs.overrides:
            raise ConfigError(
                "The run is complete at that snapshot, so the model would not see the change. "
                "Fork from an earlier snapshot, or add a message."
            )
        await journal.release(io)
        return await self._result(io, journal.state)

    run, arun = blocking(_run), awaitable(_run)
    submit, asubmit = blocking(_submit), awaitable(_submit)
    continue_run, acontinue_run = blocking(_continue_run), awaitable(_continue_run)
    follow_up, afollow_up = blocking(_follow_up), awaitable(_follow_up)
    regenerate, aregenerate = blocking(_regenerate), awaitable(_regenerate)
    recover, arecover = blocking(_recover), awaitable(_recover)
    fork, afork = blocking(_fork), awaitable(_fork)
    awork = awaitable(_work)

    def work(self, **options: Unpack[WorkOptions]) -> None:
        """Drive due runs, oldest first and `concurrency` (10) at once, until stopped.

        SIGTERM, Ctrl-C or setting the event `stop` ends it. It then starts nothing more, and gives
        what is in flight `grace_seconds` (25) to finish. `labels` limits it to some runs.
        """
        from turnwheel.services.workers import until_signalled

        until_signalled(self.awork(**options))

    def stream(
        self,
        input: Any = _NO_INPUT,
        *,
        run: RunRef | None = None,
        sub_agent_deltas: bool = False,
        **options: Unpack[StreamOptions],
    ) -> Generator[AgentEvent | RunResult[Output], None, None]:
        """Yield a drive's events and deltas, and last its result.

        `input` alone starts a run, `run` alone continues one, and both follow it up. Leaving the
        loop early leaves a continuable run.
        """
        return sync_stream(self._streamed(input, run, options), Consumer(sub_agent_deltas))

    def astream(
        self,
        input: Any = _NO_INPUT,
        *,
        run: RunRef | None = None,
        sub_agent_deltas: bool = False,
        **options: Unpack[StreamOptions],
    ) -> AsyncGenerator[AgentEvent | RunResult[Output], None]:
        """The async twin of `stream`."""
        return async_stream(self._streamed(input, run, options), Consumer(sub_agent_deltas))

    def as_tool(
        self,
        id: str | None = None,
        description: str | None = None,
        *,
        input_type: Any = str,
        attachments: bool = False,
        require_approval: Gate = False,
        parallel: bool | None = None,
        background: bool = False,
    ) -> Tool:
        """This agent as another's tool. Each call is a child run, kept in the parent's store.

        The task is the argument `input`, of `input_type`. With `attachments`, the child also gets
        the images and files that the user has given its parent.
        """
        from turnwheel.features.sub_agents import SubAgent, task_shape

        name = self.definition.id
        description = description or f"Give a task to the agent {name!r}, and get its answer."
        shape = task_shape(input_type, id or name)
        return Tool(
            id or name,
            description,
            shape.schema,
            SubAgent(self._parts, attachments),
            typed=shape,
            require_approval=require_approval,
            parallel=parallel,
            background=background,
        )

    def replay(
        self,
        run: RunRef,
        *,
        live_tools: Collection[str] = (),
        ignore: Collection[str] = (),
        deps: Any = None,
    ) -> "ReplayReport":
        """Go through a stored run offline, and report each place where today's definition differs.

        Only the tools in `live_tools` run. `ignore` names kinds of difference to let pass.
        """
        return self.replay_steps(run, live_tools=live_tools, ignore=ignore, deps=deps).finish()

    def replay_steps(
        self,
        run: RunRef,
        *,
        live_tools: Collection[str] = (),
        ignore: Collection[str] = (),
        deps: Any = None,
    ) -> "Replay":
        """`replay` as an iterator of transitions."""
        from turnwheel.history.replay import Replayer

        replayer = Replayer(self._parts, live_tools, ignore, deps)
        return replayer.run(id_of(run), partial(read, self.runs.store))

    def replay_all(
        self,
        *,
        live_tools: Collection[str] = (),
        ignore: Collection[str] = (),
        deps: Any = None,
        **filters: Unpack[SearchFilters],
    ) -> "ReplaySummary":
        """Replay each of this agent's runs that matches, and group them by what changed."""
        from turnwheel.history.replay import Replayer

        return Replayer(self._parts, live_tools, ignore, deps).stored(self.runs.host, filters)

    def rerun(self, run: RunRef, **options: Unpack[RerunOptions]) -> "Rerun":
        """Play a run's user turns to a live model, with tool results from the record.

        The new run goes to the store `into`. No tool runs unless it is read-only and live.
        """
        (report,) = self.rerun_all([run], **options)
        return report

    def rerun_all(
        self, runs: Iterable[RunRef], *, concurrency: int = 1, **options: Unpack[RerunOptions]
    ) -> "Iterator[Rerun]":
        """`rerun` for each of `runs`, with `max_cost` dollars for them all.

        What `into` already holds of the same reruns is not asked again.
        """
        from turnwheel.history.rerun import rerun_all

        check_keywords("rerun", options, RerunOptions.__annotations__)
        return rerun_all(self._parts, self.runs.host, map(id_of, runs), concurrency, options)

    def close(self) -> None:
        """Close the clients and the store that this agent opened itself."""
        with self._loaded_with:
            while self._parts.opened:
                if close := getattr(self._parts.opened.popitem()[1], "close", None):
                    close()
            if self._owns_store and isinstance(self._runs, Runs):
                self._runs.close()

    async def aclose(self) -> None:
        """`close`, with the clients' async connections too."""
        import asyncio

        for client in list(self._parts.opened.values()):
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
        if run_id is None:
            return f"run_{self.runs.host.new_id()}"
        return check_name(run_id, "A run id")

    async def _create(
        self, io: IO, input: Any, options: NewRunOptions, deps: Any, **fields: Any
    ) -> Journal:
        (message, value), labels = user_turn(input), options.get("labels")
        return await commands.create(
            io,
            self.runs.host,
            self._parts,
            self._id(options.get("run_id")),
            message,
            overrides_of(options) or NO_OVERRIDES,
            deps,
            input=value,
            context=to_json(options.get("context"), "The context"),
            labels=check_labels(labels) if labels else {},
            history=checked_history(options.get("history")),
            **fields,
        )

    async def _open(self, io: IO, run: RunRef) -> Journal:
        await io.after_streams(id_of(run))
        journal = await commands.open_root(io, self.runs.host, id_of(run))
        self._parts.check_owns(journal.state)
        return journal

    def _streamed(
        self, input: Any, run: RunRef | None, options: Mapping[str, Any]
    ) -> Callable[[IO], Operation[RunResult[Output]]]:
        operation: Callable[..., Operation[RunResult[Output]]]
        if run is None and input is _NO_INPUT:
            raise ConfigError("A stream needs an input, a run to continue, or both.")
        if run is None:
            operation, args = Agent._run, [input]
        elif input is _NO_INPUT:
            operation, args = Agent._continue_run, [run]
        else:
            operation, args = Agent._follow_up, [run, input]
        check_keywords("stream", options, keywords_of(operation))
        return lambda io: operation(self, io, *args, **options)

    async def _drive(
        self, io: IO, journal: Journal, inputs: Inputs, options: DriveOptions
    ) -> RunResult[Output]:
        driver = Driver(self._parts, journal, Audience(io, options.get("on_event")))
        await driver.run(inputs)
        result = await self._result(io, journal.state)
        if not (error := result.run.error):
            return result
        failure = AgentError(error.message)
        if error.kind != HOOK_ERROR:
            failure = ModelError(**to_json(error, "The error"))
        failure.result = result
        raise failure from driver.safe_cause()

    async def _result(self, io: IO, state: RunState) -> RunResult[Output]:
        # Showing a background run reads its conversation, and its output has no type.
        if state.origin.background:
            return await io.offload(self.runs._shown, state)
        return result_of(state, self._typed)

    def _typed(self, output: Any) -> Any:
        """An output that no longer fits today's type stays JSON."""
        shape, output = self.definition.output_shape, copy_json(output)
        if shape and shape.convert and not shape.problem(output):
            return shape.convert(output)
        return output


def _inputs(
    state: RunState, options: DriveOptions, context: Any = None, answers: Answers | None = None
) -> Inputs:
    return Inputs(
        overrides=overrides_of(options),
        answers=[answers] if answers else (),
        context=commands.context_keys(state, context),
        deps=options.get("deps"),
    )


def _check_nothing_is_dropped(state: RunState, inputs: Inputs) -> None:
    """A run that is not driven cannot take the settings that came for it."""
    changes_context = state.edits_for(inputs.context)
    if state.status is COMPLETED and changes_context:
        raise RunConflict(f"Run {state.id!r} has completed. Give the context to follow_up.")
    if state.status is not COMPLETED and (changes_context or inputs.overrides):
        raise RunConflict(
            f"Run {state.id!r} has not started, so nothing was set. Use runs.send for its "
            "context, or cancel it and submit another."
        )


def create_agent(
    definition: AgentDefinition[Output],
    *,
    store: str | Store | None = None,
    client: ModelClient | ClientFactory | None = None,
    deps: Any = None,
    lease_seconds: float = DEFAULT_LEASE_SECONDS,
    tracer: Tracer | None = None,
    clock: Clock = now_ms,
    new_id: Callable[[], str] = random_id,
) -> Agent[Output]:
    """Bind a definition to a store, given as a URL or an object.

    The default store is `$TURNWHEEL_STORE`, else SQLite in `.turnwheel/runs.db`. `client` takes
    the place of the plugin that the model names, and may be a function `(run_record, model)` that
    returns one. `deps` is never stored, and may be a function of the `RunRecord`. `clock` gives
    Unix milliseconds, and `new_id` unique short strings.
    """
    if not isinstance(definition, AgentDefinition):
        raise ConfigError(
            f"create_agent takes an AgentDefinition, not {type(definition).__name__}."
        )
    if not lease_seconds > 0:
        raise ConfigError(f"lease_seconds must be above 0, not {lease_seconds}.")
    parts = AgentParts(definition=definition, deps=deps, tracer=tracer)
    if callable(client) and not hasattr(client, "generate"):
        parts.make_client = client
    elif client is not None:
        parts.client = check_client(client)

    def runs_in(opened: Store) -> Runs:
        return Runs(Host(opened, clock, lease_seconds, new_id), parts)

    if store is None:
        open_default = default_store()
        return Agent(parts, lambda: runs_in(open_default()), owns_store=True)
    runs = runs_in(open_store(store))
    return Agent(parts, runs, owns_store=runs.store is not store)
