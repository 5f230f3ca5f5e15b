"""Runs, pauses, timelines and requests, laid out for a person."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click
from click.core import ParameterSource

from turnwheel import (
    HumanPause,
    Interval,
    Message,
    ModelRequest,
    PendingToolCall,
    RunRecord,
    RunResult,
    RunStatus,
    RunSummary,
    Transition,
    scrub,
)
from turnwheel.cli.screen import Screen, Span
from turnwheel.cli.words import labels, plain, spent, told
from turnwheel.kernel.codec import converter
from turnwheel.records.runs import ACTIVE
from turnwheel.records.wording import brief, dollars, duration, moment

_COLOURS = {RunStatus.COMPLETED: "green", RunStatus.FAILED: "red", RunStatus.PAUSED: "yellow"}
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_NEEDS = {
    "approval": "needs approval",
    "external_output": "needs an output",
    "interrupted": "was interrupted",
    "timer": "sleeps",
}


def status(value: RunStatus) -> Span:
    return value.value, f"bold {_COLOURS.get(value, 'cyan')}"


def headline(screen: Screen, result: RunResult[Any]) -> None:
    run = result.run
    why = f" ({run.stop_reason})" if run.stop_reason else ""
    totals = spent(run.step_count, result.usage)
    screen.line((run.id, "bold"), " ", status(run.status), why, (f"  {totals}", "dim"))


def standing(
    screen: Screen, result: RunResult[Any], asked: bool = False, is_current: bool = True
) -> None:
    """Where a run stands, and what it waits for unless that was just `asked`.

    The commands that move it on are printed only if this `is_current` state of a stored run.
    """
    headline(screen, result)
    run = result.run
    if run.error:
        screen.block(run.error.message, "red")
    if run.due_at_ms and not run.pause:
        screen.line(f"  It starts at {moment(run.due_at_ms)}.")
    if run.pause and not asked:
        warnings(screen, run.pause)
        if not run.pause.pending_tool_calls:
            review(screen, result)
        for each in run.pause.pending_tool_calls:
            pending(screen, each)
    if is_current and not run.parent_id:
        for command in _next_commands(run):
            screen.line(("  $ ", "dim"), command)


def warnings(screen: Screen, pause: HumanPause) -> None:
    """What anyone should know before they answer."""
    if origin := pause.forked_from:
        text = f"This run is a fork of {origin.run_id}@{origin.seq}, but its tools run for real."
        screen.line(("! ", "yellow"), (text, "bold"))
    for message in pause.waiting_messages:
        screen.line(("! ", "yellow"), ("The user has since written:", "bold"))
        _body(screen, message)


def _deadline(screen: Screen, due_at_ms: int | None) -> None:
    if due_at_ms is not None:
        screen.line((f"  With no answer by {moment(due_at_ms)}, it counts as refused.", "dim"))


def review(screen: Screen, result: RunResult[Any]) -> None:
    assert result.run.pause
    screen.line(("? ", "yellow"), ("The response needs review: ", "bold"), result.run.pause.reason)
    _body(screen, next(each for each in reversed(result.messages) if each.role == "assistant"))
    if result.run.pause.payload is not None:
        screen.block(plain(result.run.pause.payload, 2), "dim")
    _deadline(screen, result.run.pause.due_at_ms)


def pending(screen: Screen, waiting: PendingToolCall) -> None:
    """A waiting call. Its arguments are never shortened: what is shown is what runs."""
    call = waiting.call
    title = f"{call.name} {_NEEDS[waiting.kind]}"
    screen.line(("? ", "yellow"), (title, "bold"), (f"  {call.id}: {waiting.reason}", "dim"))
    screen.block(plain(call.input, 2))
    if waiting.payload is not None:
        screen.block(plain(waiting.payload, 2), "dim")
    if waiting.kind != "timer":
        _deadline(screen, waiting.due_at_ms)
    elif waiting.due_at_ms is not None:
        screen.line((f"  It wakes at {moment(waiting.due_at_ms)}.", "dim"))


def _next_commands(run: RunRecord) -> Iterator[str]:
    ctx = click.get_current_context()
    store, target = ctx.params.get("store"), ctx.params.get("target")
    options = []
    if store and ctx.get_parameter_source("store") is ParameterSource.COMMANDLINE:
        options += ["--store", store if scrub(store) == store else "URL"]

    def command(name: str, *arguments: str) -> str:
        if any(argument.startswith("-") for argument in arguments):
            return shlex.join(["turnwheel", *name.split(), *options, "--", *arguments])
        verb, *flags = name.split()
        return shlex.join(["turnwheel", verb, *arguments, *flags, *options])

    if run.status in ACTIVE:
        yield command("recover", target or "AGENT", run.id)
    if not run.pause:
        return
    options += ["--pause", run.pause.id, *(["--agent", target] if target else [])]
    if not run.pause.pending_tool_calls:
        yield from (command(f"answer {how}", run.id) for how in ("--accept", "--reply TEXT"))
    for each in run.pause.pending_tool_calls:
        if each.kind in ("approval", "interrupted"):
            yield command("approve", run.id, each.call.id)
        if each.kind != "approval":
            yield command(f"answer --output {each.call.id} TEXT", run.id)
        if each.kind != "timer":
            yield command("reject", run.id, each.call.id)


def summaries(screen: Screen, runs: Iterable[RunSummary]) -> None:
    screen.table(
        ("run", "agent", "status", ">steps", ">tokens", ">cost", "updated", "labels"),
        (
            (
                run.id,
                run.agent_id,
                status(run.status),
                str(run.step_count),
                f"{run.total_tokens:,}" if run.total_tokens else "",
                dollars(run.cost),
                moment(run.updated_at_ms),
                labels(run.labels),
            )
            for run in runs
        ),
    )


def facts(screen: Screen, run: RunRecord, children: Sequence[RunSummary]) -> None:
    origin = run.forked_from
    rows = [
        ("agent", f"{run.agent_id} {run.version or ''}".strip()),
        ("model", run.model),
        ("created", moment(run.created_at_ms)),
        ("labels", labels(run.labels)),
        ("parent", run.parent_id),
        ("fork of", origin and f"{origin.run_id}@{origin.seq}"),
        *(("sub-agent", f"{child.id} {child.status}") for child in children),
    ]
    screen.table(("", ""), [((name, "dim"), value) for name, value in rows if value])


def timeline(
    screen: Screen, history: Sequence[Transition], intervals: Sequence[Interval], full: bool = False
) -> None:
    """A row for each snapshot. Time, tokens and cost stand where a request, call or wait began."""
    begun = {interval.seq: interval for interval in intervals}
    rows = (_row(each, begun.get(each.seq), full) for each in history)
    screen.table((">seq", ">step", "event", ">took", ">tokens", ">cost", "detail"), rows)
    for each in history if full else ():
        if traceback := each.details.get("traceback"):
            screen.line()
            screen.line((f"Traceback of snapshot {each.seq}", "bold"))
            screen.block(traceback, "red")


def _row(transition: Transition, began: Interval | None, full: bool) -> Sequence[Span]:
    detail, step, took, tokens, cost = told(transition), "", "", "", ""
    if began:
        detail = f"{began.name} {detail}".strip()
        step = str(began.step) if began.kind == "model" else ""
        took = "open" if began.end_ms is None else duration(began.end_ms - began.start_ms)
        if began.usage and began.usage.total_tokens:
            tokens = f"{began.usage.total_tokens:,}"
        cost = dollars(began.usage.cost if began.usage else None)
    shown = detail if full else brief(detail)
    event = (transition.trigger, _COLOURS.get(transition.status, "cyan"))
    return (str(transition.seq), "dim"), step, event, took, tokens, cost, shown


def moved(screen: Screen, transition: Transition) -> None:
    """One transition, as it happens."""
    when = moment(transition.at_ms).partition(" ")[2]
    event = (f"{transition.trigger:<12}", _COLOURS.get(transition.status, "cyan"))
    screen.line((f"{transition.seq:>4}  {when}  ", "dim"), event, " ", brief(told(transition)))


def messages(screen: Screen, conversation: Iterable[Message]) -> None:
    for message in conversation:
        about = (message.name, message.tool_call_id, "error" if message.is_error else None)
        screen.line((message.role, "bold cyan"), *((f" {each}", "dim") for each in about if each))
        _body(screen, message)


def _body(screen: Screen, message: Message) -> None:
    if message.narration:
        screen.block(message.narration, "dim")
    if message.content:
        screen.block(message.content)
    for image in message.images:
        screen.line((f"  image {brief(image.url, 80)}", "dim"))
    for file in message.files:
        screen.line((f"  file {file.name or brief(file.url, 80)}", "dim"))
    for source in message.citations:
        screen.line((f"  cites {source.title or ''} {source.url or ''}".rstrip(), "dim"))
    for call in message.tool_calls:
        screen.line(("  → ", "cyan"), f"{call.name} {plain(call.input)}", (f"  {call.id}", "dim"))


def request(screen: Screen, asked: ModelRequest) -> None:
    settings = converter.unstructure(asked.settings)  # This leaves out the defaults.
    sections = [
        ("model", asked.model),
        ("settings", settings),
        ("instructions", asked.instructions),
        *((f"offers {t.id}", f"{t.description}\n{plain(t.parameters)}") for t in asked.tools),
        ("output schema", asked.output_schema),
    ]
    for title, value in sections:
        if value:
            screen.line((title, "bold"))
            screen.block(plain(value))
    messages(screen, asked.messages)


def diff(screen: Screen, text: str, indent: str = "") -> None:
    for line in text.split("\n"):
        screen.line(indent, (line, _DIFF_COLOURS.get(line[:1], "")))
