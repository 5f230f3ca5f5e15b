"""Runs, pauses, timelines and requests, laid out for a person."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import click
from click.core import ParameterSource

from turnwheel import (
    HumanPause,
    Interval,
    Message,
    ModelRequest,
    RunRecord,
    RunResult,
    RunStatus,
    RunSummary,
    Transition,
    scrub,
)
from turnwheel.cli.screen import Screen, Span
from turnwheel.history.story import ERRORS, Call, Digest, is_background
from turnwheel.kernel.codec import converter
from turnwheel.kernel.results import wait_of
from turnwheel.kernel.waits import REVIEW, Wait
from turnwheel.records.model import NO_USAGE
from turnwheel.records.runs import ACTIVE
from turnwheel.records.wording import brief, count, dollars, duration, joined, moment, plain

_COLOURS = {RunStatus.COMPLETED: "green", RunStatus.FAILED: "red", RunStatus.PAUSED: "yellow"}
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_INNER_CALLS = 20
RUN_COLUMNS = ("run", "agent", "status", ">steps", ">tokens", ">cost", "updated", "labels")


def status(value: RunStatus) -> Span:
    return value.value, f"bold {_COLOURS.get(value, 'cyan')}"


def labels(pairs: Mapping[str, str]) -> str:
    return " ".join(map("=".join, pairs.items()))


def tokens(number: int) -> str:
    return f"{number:,}" if number else ""


def headline(screen: Screen, result: RunResult[Any]) -> None:
    run = result.run
    why = f" ({run.stop_reason})" if run.stop_reason else ""
    used = count(result.usage.total_tokens, "token") if result.usage.total_tokens else ""
    totals = ", ".join(
        filter(None, [count(run.step_count, "step"), used, dollars(result.usage.cost)])
    )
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
        for each in waits_in(result):
            wait(screen, each)
    for run_id in result.background:
        screen.line("  A call goes on in the background: ", (run_id, "bold"))
    if is_current and (not run.parent_id or is_background(run)):
        for command in _next_commands(result):
            screen.line(("  $ ", "dim"), command)


def warnings(screen: Screen, pause: HumanPause) -> None:
    """What anyone should know before they answer."""
    if origin := pause.forked_from:
        text = f"This run is a fork of {origin.run_id}@{origin.seq}, but its tools run for real."
        screen.line(("! ", "yellow"), (text, "bold"))
    for message in pause.waiting_messages:
        screen.line(("! ", "yellow"), ("The user has since written:", "bold"))
        _body(screen, message)


def waits_in(result: RunResult[Any]) -> list[Wait]:
    if not (pause := result.run.pause):
        return []
    if pause.pending_tool_calls:
        return [*map(wait_of, pause.pending_tool_calls)]
    return [Wait(REVIEW, pause.reason, pause.payload, pause.due_at_ms, reply=result.last_message)]


def wait(screen: Screen, wait: Wait) -> None:
    """A call's arguments are never shortened: what is shown is what runs."""
    call = wait.call
    title = f"{call.name if call and not wait.reply else 'The response'} {wait.kind.phrase}"
    reason = f"{call.id}: {wait.reason}" if call else wait.reason
    screen.line(("? ", "yellow"), (title, "bold"), (f"  {reason}", "dim"))
    if wait.reply:
        _body(screen, wait.reply)
    elif call:
        screen.block(plain(call.input, 2))
    if wait.made_by:
        input = wait.made_by.input
        screen.line((f"  Asked by {wait.made_by.name}, with", "dim"))
        screen.block("\n".join(f"{name}: {plain(input[name])}" for name in input), "dim", 4)
    if wait.payload is not None:
        screen.block(plain(wait.payload, 2), "dim")
    if wait.due_at_ms is not None:
        is_a_deadline = wait.kind.is_for_a_person
        note = "With no answer by {}, it counts as refused." if is_a_deadline else "It wakes at {}."
        screen.block(note.format(moment(wait.due_at_ms)), "dim")


def _next_commands(result: RunResult[Any]) -> Iterator[str]:
    run = result.run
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

    if result.background:
        yield command("recover", target or "AGENT")
    elif run.status in ACTIVE:
        yield command("recover", target or "AGENT", run.id)
    if not run.pause:
        return
    options += ["--pause", run.pause.id, *(["--agent", target] if target else [])]
    for each in waits_in(result):
        if not each.call:
            yield from (command(f"answer {how}", run.id) for how in ("--accept", "--reply TEXT"))
            continue
        for answer in each.kind.answers:
            if answer == "output":
                yield command(f"answer --output {each.call.id} TEXT", run.id)
            else:
                yield command(answer, run.id, each.call.id)


def run_row(run: RunSummary) -> Sequence[Span]:
    spent = str(run.step_count), tokens(run.total_tokens), dollars(run.cost)
    updated = moment(run.updated_at_ms)
    return run.id, run.agent_id, status(run.status), *spent, updated, labels(run.labels)


def facts(screen: Screen, run: RunRecord, children: Iterable[Digest]) -> None:
    origin = run.forked_from
    rows = [
        ("agent", f"{run.agent_id} {run.version or ''}".strip()),
        ("model", run.model),
        ("created", moment(run.created_at_ms)),
        ("labels", labels(run.labels)),
        ("parent", run.parent_id),
        ("fork of", origin and f"{origin.run_id}@{origin.seq}"),
        *((each.kind.replace("_", "-"), f"{each.run.id} {each.run.status}") for each in children),
    ]
    screen.table(("", ""), [((name, "dim"), value) for name, value in rows if value])


def timeline(
    screen: Screen,
    history: Sequence[Transition],
    intervals: Sequence[Interval],
    programs: Mapping[str, Sequence[Call]] | None = None,
    full: bool = False,
) -> None:
    """A row for each snapshot. Time, tokens and cost stand where a request, call or wait began.

    A program's calls stand under its latest start.
    """
    begun = {interval.seq: interval for interval in intervals}
    latest = {interval.call_id: interval for interval in intervals}
    rows: list[Sequence[Span]] = []
    for each in history:
        rows.append(_row(each, began := begun.get(each.seq), full))
        if programs and began and began.call_id and latest[began.call_id] is began:
            rows += _inner_rows(programs, began.call_id, full)
    screen.table((">seq", ">step", "event", ">took", ">tokens", ">cost", "detail"), rows)
    for each in history if full else ():
        if traceback := each.details.get("traceback"):
            screen.line()
            screen.line((f"Traceback of snapshot {each.seq}", "bold"))
            screen.block(traceback, "red")


def _inner_rows(
    programs: Mapping[str, Sequence[Call]], id: str, full: bool
) -> Iterator[Sequence[Span]]:
    calls, mark = programs.get(id, ()), ("  " * id.count("/") + "  ↳", "dim")
    skipped = 0 if full else max(len(calls) - _INNER_CALLS, 0)
    if skipped:
        note = f"{count(skipped, 'earlier call')}; --full lists them"
        yield "", "", mark, "", "", "", (note, "dim")
    for call in calls[skipped:]:
        detail = joined(f"{call.name} {plain(call.input)}", call.outcome, call.result)
        took = "" if call.took_ms is None else duration(call.took_ms)
        style = "red" if call.outcome in ERRORS else ""
        yield "", "", mark, took, "", "", (detail if full else brief(detail), style)
        yield from _inner_rows(programs, f"{id}/{call.id}", full)


def _row(transition: Transition, began: Interval | None, full: bool) -> Sequence[Span]:
    detail, step, took, usage = transition.line(), "", "", NO_USAGE
    if began:
        # The line of a refusal, or of a background call's outcome, names its tool already.
        name = "" if began.end_seq == began.seq else began.name
        detail = joined(f"{name} {detail}".strip(), name and began.is_error and "failed")
        step, usage = str(began.step) if began.kind == "model" else "", began.usage or usage
        took = "open" if began.end_ms is None else duration(began.end_ms - began.start_ms)
    shown = detail if full else brief(detail)
    spent = tokens(usage.total_tokens), dollars(usage.cost)
    event = (transition.trigger, _COLOURS.get(transition.status, "cyan"))
    return (str(transition.seq), "dim"), step, event, took, *spent, shown


def moved(screen: Screen, transition: Transition) -> None:
    """One transition, as it happens."""
    when = moment(transition.at_ms).partition(" ")[2]
    event = (f"{transition.trigger:<12}", _COLOURS.get(transition.status, "cyan"))
    screen.line((f"{transition.seq:>4}  {when}  ", "dim"), event, " ", brief(transition.line()))


def messages(screen: Screen, conversation: Iterable[Message]) -> None:
    for index, message in enumerate(conversation):
        about = (message.name, message.tool_call_id, message.is_error and message.outcome)
        notes = ((f" {each}", "dim") for each in about if each)
        screen.line((f"{index} ", "dim"), (message.role, "bold cyan"), *notes)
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
