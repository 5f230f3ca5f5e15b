"""Runs as one JSON file, and the results of the Rust crate `phaseo-agent` 0.1."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from pkgutil import get_data
from typing import Any, Literal

import msgspec
from attrs import evolve, frozen

from turnwheel.errors import ConfigError, IllegalTransition, InvalidValue, RunNotFound, StoreError
from turnwheel.features.old_formats import stop_from_reason, upgrade
from turnwheel.features.retries import Retried
from turnwheel.kernel.changes import (
    CallFinished,
    CallHeld,
    Change,
    Created,
    Paused,
    Received,
    Replied,
    Requested,
    Stopped,
)
from turnwheel.kernel.codec import FORMAT, converter, encode, fold, parse
from turnwheel.kernel.model_turn import unpaired
from turnwheel.kernel.state import Overrides, RunState, Stop
from turnwheel.records.model import Message, ModelResponse, UsageSummary
from turnwheel.records.runs import HumanReviewRequest, PendingToolCall, RunError, RunStatus, RunStep
from turnwheel.records.values import MAX_DEPTH, check_labels, check_name
from turnwheel.schema.json_schema import Shape

MAX_EXPORT_BYTES = 2**30
Histories = Mapping[str, Sequence[bytes]]  # These are snapshots by run id, with the root first.


def portable(run_id: str, snapshots: Sequence[bytes]) -> list[dict[str, Any]]:
    """The snapshots as JSON, without what only concerns the store that they came from."""
    parsed = [parse(run_id, seq, snapshot) for seq, snapshot in enumerate(snapshots)]
    parsed[0].pop("copied_through", None)
    return parsed


def write_export(histories: Histories) -> str:
    """One snapshot a line, so that the file diffs well under version control."""
    runs = [
        b'{"id":%s,"seq":%d,"snapshots":[\n%s\n]}'
        % (
            msgspec.json.encode(run_id),
            len(snapshots) - 1,
            b",\n".join(map(msgspec.json.encode, portable(run_id, snapshots))),
        )
        for run_id, snapshots in histories.items()
    ]
    return (b'{"turnwheel":%d,"runs":[\n%s\n]}\n' % (FORMAT, b",\n".join(runs))).decode()


def read_export(text: str | bytes) -> Histories:
    """The runs of an export, or of the crate's `RunResult`, once they prove consistent."""
    document = _parse(text)
    if isinstance(document, dict) and "turnwheel" not in document and "run" in document:
        histories = from_crate(document)
    else:
        histories = _histories(document)
    try:
        _check(histories)
    except StoreError as error:
        raise InvalidValue(f"The file is inconsistent. {error.message}") from None
    return histories


def read_file(path: str | Path) -> bytes:
    if Path(path).stat().st_size > MAX_EXPORT_BYTES:
        raise InvalidValue(f"{path} is past the limit of {MAX_EXPORT_BYTES:,} bytes.")
    with open(path, "rb") as stream:
        return stream.read(MAX_EXPORT_BYTES + 1)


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


def reader_of(histories: Histories) -> Callable[[str], Sequence[bytes]]:
    """Reads runs from `histories`, as from a store."""

    def read(run_id: str) -> Sequence[bytes]:
        if run_id not in histories:
            raise RunNotFound(f"The file has no run {run_id!r}.")
        return histories[run_id]

    return read


def _parse(text: str | bytes) -> Any:
    if not isinstance(text, str | bytes):
        raise InvalidValue(f"load takes a file's text or bytes, not {type(text).__name__}.")
    if len(text) > MAX_EXPORT_BYTES:
        raise InvalidValue(f"The file is past the limit of {MAX_EXPORT_BYTES:,} bytes.")
    try:
        data = text.encode() if isinstance(text, str) else text
        document = json.loads(data, parse_constant=_refuse_constant)
        # The json module lets lone surrogates by, and msgspec does not.
        return msgspec.json.decode(msgspec.json.encode(document))
    except RecursionError:
        raise InvalidValue(f"The file nests far past the limit of {MAX_DEPTH} levels.") from None
    except ValueError as error:
        raise InvalidValue(f"The file is not valid JSON: {error}. Export the run again.") from None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it holds {name}, which JSON does not have")


@cache
def _schema() -> Shape:
    return Shape(json.loads(get_data("turnwheel_specs", "snapshot.schema.json") or b""), "It")


def _histories(document: Any) -> Histories:
    if not isinstance(document, dict) or "turnwheel" not in document:
        raise InvalidValue(
            "The file is neither a Turnwheel export nor a RunResult of phaseo-agent. "
            "Make one with runs.export() or `turnwheel export`."
        )
    if isinstance(found := document["turnwheel"], int) and found > FORMAT:
        raise InvalidValue(f"The file has format {found}, not {FORMAT}. Upgrade Turnwheel.")
    if found in range(1, FORMAT):
        _upgrade(document)
    if problem := _schema().problem(document):
        raise InvalidValue(f"The file does not match the export schema: {problem}")
    histories = {}
    for run in document["runs"]:
        if run["id"] in histories or run["seq"] != len(run["snapshots"]) - 1:
            raise InvalidValue(
                f"The file is inconsistent. It must hold run {run['id']!r} once, with snapshots "
                f"0 to {run['seq']}, and has {len(run['snapshots'])} of them."
            )
        histories[run["id"]] = [msgspec.json.encode(snapshot) for snapshot in run["snapshots"]]
    return histories


def _upgrade(document: dict[str, Any]) -> None:
    """Whatever cannot be upgraded is left for the schema, which names the fault."""
    document["turnwheel"] = FORMAT
    with suppress(KeyError, TypeError):
        for snapshot in (each for run in document["runs"] for each in run["snapshots"]):
            with suppress(KeyError, TypeError, AttributeError):
                if snapshot["v"] < FORMAT:
                    upgrade(snapshot)


def _check(histories: Histories) -> None:
    for index, (run_id, snapshots) in enumerate(histories.items()):
        state = fold(check_name(run_id, "A run id"), snapshots)
        check_name(state.origin.agent_id, "An agent's id")
        check_labels(state.origin.labels)
        waited_on = (id for id, call in state.calls.items() if call.child and call.child.pause_id)
        open_results = (Message("tool", tool_call_id=id) for id in state.calls)
        problem = unpaired([*state.conversation.messages, *open_results])
        if index and state.origin.parent_id not in histories:
            problem = "it is no sub-agent of the first run"
        if any(state.child_id(call_id) not in histories for call_id in waited_on):
            problem = "the run of one of its sub-agents is missing"
        if state.seq < state.origin.copied_through:
            problem = "the copying never finished"
        if problem:
            raise StoreError(f"In run {run_id!r}, {problem}.")


_STATUSES = {"waiting_for_human": "paused", "stopped": "failed", "completed": "completed"}
_LOST_ATTEMPT = RunError("model_error", "phaseo-agent did not record this error.", retryable=True)
_MAX_ATTEMPTS = 1000


@frozen
class _Pause:
    reason: str
    kind: str
    payload: Any = None
    pending_tool_calls: tuple[PendingToolCall, ...] = ()


@frozen
class _Run:
    id: str
    agent_id: str
    model: str
    max_steps: int
    status: Literal["waiting_for_human", "stopped", "completed"]
    input: Any
    step_count: int
    created_at_ms: int
    updated_at_ms: int
    context: Any = None
    pause: _Pause | None = None
    stop_reason: str | None = None


@frozen
class _Result:
    run: _Run
    steps: list[RunStep]
    messages: list[Message]
    usage: UsageSummary


def from_crate(document: dict[str, Any]) -> Mapping[str, Sequence[bytes]]:
    try:
        result = msgspec.convert(document, _Result)
    except msgspec.ValidationError as error:
        raise InvalidValue(f"The file is not a RunResult of phaseo-agent: {error}.") from None
    run, state = result.run, RunState(result.run.id)
    snapshots: list[bytes] = []
    replies = sum(message.role == "assistant" for message in result.messages)
    if not (result.messages and replies == len(result.steps) == run.step_count):
        raise _inconsistent(
            f"{replies} replies, {len(result.steps)} steps, step_count {run.step_count}"
        )
    try:
        for change in _changes(result):
            change.at = run.updated_at_ms if snapshots else run.created_at_ms
            change.advance(state)
            change.seq, change.status = state.seq, state.status
            snapshots.append(encode(change))
    except (IllegalTransition, KeyError):
        raise _inconsistent("its calls, results and pending calls do not pair up") from None
    if state.status != _STATUSES[run.status] or (
        state.status is RunStatus.PAUSED and state.has_work
    ):
        raise _inconsistent(f"its messages and pause do not lead to the status {run.status}")
    if evolve(state.spending.usage, cost=None) != evolve(result.usage, cost=None):
        raise _inconsistent("its usage is not the sum of its steps")
    return {run.id: snapshots}


def _inconsistent(cause: str) -> InvalidValue:
    return InvalidValue(f"The phaseo-agent RunResult is inconsistent: {cause}.")


def _changes(result: _Result) -> Iterator[Change]:
    run, steps = result.run, iter(result.steps)
    first, *rest = result.messages
    yield Created(
        run.agent_id,
        sha256(f"{run.id}/{run.created_at_ms}".encode()).hexdigest()[:24],
        run.model,
        run.max_steps,
        first,
        () if run.input == first.content else (run.input,),
        run.context,
        overrides=Overrides(run.model, run.max_steps),
    )
    for message in rest:
        if message.role == "assistant":
            yield from _step(run, next(steps), message, is_last=message is rest[-1])
        else:
            yield (CallFinished if message.role == "tool" else Received)(message)
    if run.pause and run.pause.pending_tool_calls:
        asked = [call for message in rest for call in message.tool_calls]
        for pending in run.pause.pending_tool_calls:
            if pending.call not in asked or "/" in pending.call.id:
                raise _inconsistent(f"pending call {pending.call.id!r} is not one of the model's")
            yield CallHeld(pending)
        yield Paused()
    if run.status == "stopped":
        yield Stopped(converter.structure(stop_from_reason(run.stop_reason or "stopped"), Stop))


def _step(run: _Run, step: RunStep, message: Message, is_last: bool) -> Iterator[Change]:
    if step.model_attempts > _MAX_ATTEMPTS:
        raise _inconsistent(f"step {step.index} has over {_MAX_ATTEMPTS} attempts")
    yield Requested(run.model)
    for _ in range(step.model_attempts - 1):
        yield Retried(_LOST_ATTEMPT, 0)
    response = ModelResponse(
        message, step.usage, step.request_id, step.provider, step.model, step.finish_reason
    )
    review = None
    if is_last and run.pause and run.pause.kind == "human_review":
        review = HumanReviewRequest(run.pause.reason, run.pause.payload)
    yield Replied(response, final=is_last and not message.tool_calls, review=review)
