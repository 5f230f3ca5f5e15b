"""Programs: tools made of other tools' calls.

A program is a sub-agent whose model is a function. Each `await` is one reply with calls, so gates,
deadlines, recovery and replay need nothing new. The function stays alive within a drive, and a
later drive runs it from the top against the recorded results.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import copy_context
from datetime import UTC, datetime
from functools import partial
from inspect import iscoroutinefunction
from random import Random
from threading import Lock
from typing import Any, Generic, Required, TypedDict, Unpack, overload

import msgspec
from attrs import evolve

from turnwheel.definition.agent import AgentDefinition, Tools
from turnwheel.definition.contexts import Deps
from turnwheel.definition.tools import Delegate, Gate, Tool, refuse_unknown_options
from turnwheel.errors import AgentError, ConfigError, ToolFailed
from turnwheel.features.attachments import attached_to, latest_that_fit
from turnwheel.features.context_edits import changed_keys, is_same
from turnwheel.features.sub_agents import PROGRAM_CHANGED, ChildReported, SubAgent
from turnwheel.kernel.calls import result
from turnwheel.kernel.changes import CallFinished, Replied, Stopped
from turnwheel.kernel.open_calls import OpenCall
from turnwheel.kernel.plan import Facts
from turnwheel.kernel.state import Origin, RunState, Stop
from turnwheel.records.model import File, Image, Message, ModelResponse, ToolCall
from turnwheel.records.runs import COMPLETED, Duration, RunError, Sleep
from turnwheel.records.store import Store
from turnwheel.records.values import MAX_CALLS_PER_TURN, copy_json, json_text, to_json, to_text
from turnwheel.records.wording import brief, plain
from turnwheel.runtime.driver import Driver, Outcome
from turnwheel.runtime.journal import Journal
from turnwheel.runtime.parts import AgentParts, log
from turnwheel.runtime.process import in_thread_or_here
from turnwheel.schema.signatures import is_method, tool_from_function

_MAX_CALLS = 10_000
_MOST_LISTED = 300
_ONLY_STEPS = (
    "A program may await only steps.call and steps.gather. Move other work into a tool, and to "
    "wait, call a tool that returns Sleep."
)
_HAD_EFFECTS = "These calls had their effect, so do not repeat them:"
_ENDED = "The run has paused or stopped, so this program can make no more calls here."
_EDITED = "A person edited the arguments of these calls, which ran as shown here."


class ProgramOptions(TypedDict, total=False):
    """What `define_program` takes besides the function."""

    tools: Required[Tools]
    max_calls: int
    id: str
    description: str
    require_approval: Gate
    expires_after: Duration | None
    parallel: bool | None
    background: bool


@overload
def define_program(function: Callable[..., Any], /, **options: Unpack[ProgramOptions]) -> Tool: ...
@overload
def define_program(**options: Unpack[ProgramOptions]) -> Callable[[Callable[..., Any]], Tool]: ...
def define_program(function: Any = None, /, **options: Unpack[ProgramOptions]) -> Any:
    """Make a `Tool` from a typed async function that calls `tools` through a `Steps` parameter.

    Each inner call is validated, gated and saved. The function runs again from the top after a
    pause or a restart, so it must have no effects of its own, and ask for the same calls.
    """
    refuse_unknown_options("define_program", options, ProgramOptions)
    if function is None:
        return partial(define_program, **options)
    if not iscoroutinefunction(function) or is_method(function):
        raise ConfigError(f"A program is an async function or a bound method, unlike {function!r}.")
    rest: Any = dict(options)
    tools, max_calls = rest.pop("tools", None), rest.pop("max_calls", _MAX_CALLS)
    if not isinstance(tools, Iterable):
        raise ConfigError("A program needs tools=, a list of the tools that it calls.")
    if type(max_calls) is not int or max_calls < 1:
        raise ConfigError(f"max_calls must be 1 or more, not {max_calls!r}.")
    tool = tool_from_function(function, rest, Steps)
    program = Program(tool, tools, max_calls)
    only_reads = all(each.read_only for each in program.tools.values())
    # A tool that must run alone must not be started beside others through a program.
    is_solitary = any(each.parallel is False for each in program.tools.values())
    parallel = options.get("parallel", False if is_solitary else None)
    return evolve(tool, execute=program, read_only=only_reads, parallel=parallel)


class Step:
    """One call of a program. It is made when it is awaited, alone or through `gather`."""

    def __init__(self, steps: Steps[Any], name: str, input: Any) -> None:
        self._steps, self.name, self.input = steps, name, input

    def __await__(self) -> Generator[Any, Any, Any]:
        return (yield from self._steps.gather(self).__await__())[0]


class Steps(Generic[Deps]):
    """How a program calls its tools. `Steps[MyDeps]` types `deps`.

    `context` is the run's context as the program began, at the moment `started_at`. Both are the
    same after a restart, and so are the numbers that `random` gives.
    """

    def __init__(self, origin: Origin, deps: Deps) -> None:
        self.deps, self.labels = deps, dict(origin.labels)
        self.started_at = datetime.fromtimestamp(origin.created_at_ms / 1000, UTC)
        self.context, self.random = copy_json(origin.first_context), Random(origin.nonce)
        self._not_awaited: dict[Step, None] = {}
        self._is_called_outside_cleanup = False

    def call(self, tool: Tool | Callable[..., Any] | str, /, **arguments: Any) -> Step:
        """Await it for the JSON value that the tool returned. Other outcomes raise `ToolFailed`."""
        name = tool.id if isinstance(tool, Tool) else getattr(tool, "__name__", tool)
        step = Step(self, to_text(name, "A tool's id"), to_json(arguments, "An argument"))
        self._not_awaited[step] = None
        self._is_called_outside_cleanup = not isinstance(sys.exception(), _DriveEnded)
        return step

    async def gather(self, *calls: Step, return_exceptions: bool = False) -> list[Any]:
        """Make several calls as one reply does, and give their results in order.

        All are made even if one fails. The first failure is then raised, or with
        `return_exceptions`, each stands in the place of its result.
        """
        for step in calls:
            if not (isinstance(step, Step) and step in self._not_awaited):
                raise ConfigError("Await or gather only what steps.call returns, and only once.")
            del self._not_awaited[step]
        values: list[Any] = []
        for start in range(0, len(calls), MAX_CALLS_PER_TURN):
            values += map(_value_of, await _Batch(calls[start : start + MAX_CALLS_PER_TURN]))
        for value in values:
            if isinstance(value, ToolFailed) and not return_exceptions:
                raise value
        return values


class _DriveEnded(BaseException):
    """Unwinds a function that waits. Unlike `GeneratorExit`, it lets a `finally` await."""


class _Batch(tuple[Step, ...]):
    """The calls of one reply. Anything else that the function yields is a foreign `await`."""

    def __await__(self) -> Generator[_Batch, Sequence[Message], Sequence[Message]]:
        return (yield self)


def _body(message: Message) -> Any:
    return msgspec.json.decode(message.content)


def _value_of(message: Message) -> Any:
    body = _body(message)
    if message.outcome == "ok":
        return body["result"]
    problem = f"{message.name}: {body['error']}"
    return ToolFailed(problem, message.outcome or "error", message.partial)


class Execution:
    """A program's function, as far as it has come. It takes the results from the run's messages."""

    def __init__(self, program: Program, state: RunState, facts: Facts) -> None:
        self._program, self._state, self._facts = program, state, facts
        self._steps = Steps(state.origin, facts.deps)
        self._function: Coroutine[Any, Any, Any] | None = None
        self._variables = copy_context()  # Each step may run in another thread.
        self._running, self._is_closed = Lock(), False
        self._call_count = 0
        self._results = slice(1, 1)  # Here stand the results of its latest calls.

    def next_reply(self) -> Replied:
        """Run the function until it asks for calls, returns or raises."""
        try:
            with self._running:
                return self._variables.run(self._resume)
        except (Exception, SystemExit) as error:
            problem = self._facts.describe(error)
            if isinstance(error, RuntimeError) and "event loop" in problem:
                problem = _ONLY_STEPS
            elif not isinstance(error, AgentError | KeyError):
                problem = f"{type(error).__name__}: {problem}"
            return Replied(
                ModelResponse(Message.assistant()),
                error=RunError("program_failed", problem),
                traceback=self._facts.traceback(error),
            )

    def _resume(self) -> Replied:
        if self._is_closed:  # The drive ended before this thread got its turn.
            raise AgentError(_ENDED)
        results = self._state.conversation.messages[self._results]
        self._function = self._function or self._program.begin(self._state, self._steps)
        try:
            batch = self._function.send(results or None)
        except StopIteration as end:
            return self._last_reply(end.value)
        if not isinstance(batch, _Batch):
            raise ConfigError(_ONLY_STEPS)
        if self._call_count + len(batch) > self._program.max_calls:
            raise AgentError(f"It would make more than its {self._program.max_calls:,} calls.")
        numbered = enumerate(batch, self._call_count + 1)
        calls = [ToolCall(f"call_{number}", step.name, step.input) for number, step in numbered]
        self._call_count += len(calls)
        self._results = slice(self._results.stop + 1, self._results.stop + 1 + len(calls))
        return Replied(ModelResponse(Message.assistant("", calls)))

    def _last_reply(self, value: Any) -> Replied:
        for step in self._steps._not_awaited:
            raise ConfigError(f"Its call of {step.name!r} was never awaited, so it was not made.")
        if isinstance(value, Sleep):
            raise ConfigError("A program cannot return Sleep. Call a tool that returns it.")
        output = to_json(value, "Its result", for_model=True)
        message = Message.assistant(to_text(output, "Its result"))
        return Replied(ModelResponse(message), True, () if type(output) is str else (output,))

    def catch_up(self) -> str | None:
        """Go through the calls on record. If today's code asks for others, say how they differ."""
        messages = self._state.conversation.messages
        while self._results.stop < len(messages):
            recorded, today = messages[self._results.stop].tool_calls, self.next_reply()
            if today.message.tool_calls != recorded:
                return (
                    f"Where it had asked for {_listed(recorded)}, it now {what_it_does(today)}. "
                    "Nothing more has run. If its code has changed, put the earlier code back and "
                    "approve this. Otherwise supply its result."
                )
        return None

    def close(self) -> None:
        """End the function where it waits, or if another thread runs it, where it next does."""
        self._is_closed = True
        if self._running.locked():
            in_thread_or_here(self._unwind)
        else:
            self._unwind()

    def _unwind(self) -> None:
        """A call in a `finally` is not made."""
        with self._running, suppress(Exception, _DriveEnded):
            self._steps._is_called_outside_cleanup = False
            if not self._function:
                return
            for _ in range(self._program.max_calls):
                self._variables.run(self._function.throw, _DriveEnded(_ENDED))
        if self._steps._is_called_outside_cleanup:
            log.error(
                "Program %r went on calling after its run had paused or stopped. Those calls were "
                "not made. Catch ToolFailed or Exception in it, and never BaseException.",
                self._state.origin.agent_id,
            )


def what_it_does(reply: Replied) -> str:
    if reply.error:
        return f"fails: {brief(reply.error.message, 400)}"
    if reply.final:
        return f"returns {brief(reply.message.content, 400)}"
    return f"asks for {_listed(reply.message.tool_calls)}"


def _listed(calls: Sequence[ToolCall]) -> str:
    return brief(", ".join(f"{call.name} {plain(call.input)}" for call in calls), 400)


class _ProgramDriver(Driver):
    """Drives a program's run, and takes each reply from the function."""

    def __init__(self, program: Program, journal: Journal, parent: Driver) -> None:
        super().__init__(program.parts, journal, parent.audience, parent)
        self.program = program
        self.facts.is_in_background = parent.facts.is_in_background

    async def _open_client(self, state: RunState, model: str) -> Any:
        """A program has none."""

    async def _loop(self) -> None:
        self._execution = Execution(self.program, self.state, self.facts)
        try:
            if self.state.conversation.step_count and not self.state.is_cancelling:
                await self._check_the_code()
            await super()._loop()
        finally:
            self._execution.close()

    async def _check_the_code(self) -> None:
        """Not even an approved call runs, unless today's function still asks for it."""
        await self._commit(release=False)  # If the function kills the process, that is counted.
        if difference := await self.io.offload(self._execution.catch_up):
            self.journal.record(Stopped(Stop.failure(RunError(PROGRAM_CHANGED, difference))))

    async def _ask_model(self) -> None:
        self.journal.record(await self.io.offload(self._execution.next_reply))


class Program(SubAgent):
    """The `execute` of the tool that `define_program` makes."""

    def __init__(self, signature: Tool, tools: Tools, max_calls: int) -> None:
        definition: AgentDefinition[Any] = AgentDefinition(
            signature.id, "(program)", tools=tools, max_steps=max_calls + 1
        )
        super().__init__(AgentParts(definition=definition))
        self.tools: dict[str, Tool] = definition.toolbox or {}
        self.max_calls, self._signature = max_calls, signature

    def begin(self, state: RunState, steps: Any) -> Any:
        """The function's coroutine. A parameter that a deploy has added gets its default."""
        assert self._signature.execute
        input = self._signature.shape.normalize(state.origin.input)
        return self._signature.execute(copy_json(input), steps)

    async def first_turn(self, parent: Driver, call: OpenCall) -> dict[str, Any]:
        input = call.arguments.shown
        message = Message.user(to_text(input, "The input"))
        return {"message": message, "input": (input,), "is_program": True}

    def driver(self, journal: Journal, parent: Driver) -> Driver:
        return _ProgramDriver(self, journal, parent)

    async def conclude(self, parent: Driver, call: OpenCall, child: RunState) -> Outcome:
        """What the inner calls set in the context is saved with the program's result."""
        if child.status is COMPLETED:
            spent = ChildReported(call.id, child.spending)
            message = _with_attachments(call, _result(call, child), child)
            outcome = Outcome(call.id, [spent, CallFinished(message)])
        else:
            outcome = await super().conclude(parent, call, child)
        before, after = child.parent_context, child.context
        if before is after or is_same(before, after):
            return outcome
        as_it_began = evolve(parent.state, context=child.origin.first_context)
        context = parent.facts.context(as_it_began, call, None)
        _ = context.context  # Once it counts as read, a change by another since then is a conflict.
        context.writes += changed_keys(before, after).items()
        return outcome._replace(context=context)

    def explain(self, store: Store, child: RunState) -> str:
        assert child.stop
        cause = child.stop.error.message if child.stop.error else child.stop.reason
        effects, half = [*self._effects(child)], _MOST_LISTED // 2
        if len(effects) > _MOST_LISTED:
            effects[half:-half] = [f"({len(effects) - _MOST_LISTED:,} more calls)"]
        heading = _HAD_EFFECTS if effects else "None of its calls had an effect."
        return "\n".join([f"The program failed: {cause}", heading, *effects])

    def _effects(self, child: RunState) -> Iterator[str]:
        """A line for each call that changed something, or may have."""
        results = {message.tool_call_id: message for message in child.conversation.messages}
        for call in (call for each in child.conversation.messages for call in each.tool_calls):
            tool, message = self.tools.get(call.name), results.get(call.id)
            if tool and tool.read_only:
                continue
            if message:
                input, outcome = message.input_of(call), message.outcome
                edited = _body(message).get("edited")
            else:
                open_call = child.calls[call.id]
                has_begun = open_call.may_have_run or open_call.held_result
                input, edited = open_call.call.input, None
                outcome = "unknown" if has_begun else None
            line = f"{call.name} {brief(plain(input), 200)}"
            if edited:
                line += f" ({_EDITED} {brief(plain(edited), 400)})"
            if outcome in ("ok", "unknown"):
                yield line if outcome == "ok" else f"{line} (it may have)"
            elif message and outcome == "error" and tool and isinstance(tool.execute, Delegate):
                yield f"{line} (in part: {_value_of(message)})"


def _result(call: OpenCall, child: RunState) -> Message:
    """The function does not learn of a person's edits, so the model is told, at any depth."""
    edited = []
    for message in child.conversation.messages:
        body = _body(message) if message.role == "tool" else {}
        if "arguments" in body:
            edited.append({"name": message.name, "arguments": body["arguments"]})
        edited += body.get("edited", ())
    if edited and not call.is_in_program:
        return result(call, {"note": _EDITED, "edited": edited, "result": child.output})
    message = result(call, child.output)
    if not edited:
        return message
    return evolve(message, content=json_text({**_body(message), "edited": edited}))


def _with_attachments(call: OpenCall, message: Message, child: RunState) -> Message:
    """The function gets only JSON, so the inner calls' images and files go on to the model."""
    inner = [message, *(each for each in child.conversation.messages if each.role == "tool")]
    found = [*dict.fromkeys(item for each in inner for item in attached_to(each))]
    kept = found if call.is_in_program else latest_that_fit(found)
    if left_out := len(found) - len(kept):
        note = f"(The first {left_out:,} of its {len(found):,} attachments are left out, for size.)"
        message = evolve(message, content=f"{message.content}\n{note}")
    images = [item for item in kept if isinstance(item, Image)]
    return evolve(message, images=images, files=[item for item in kept if isinstance(item, File)])
