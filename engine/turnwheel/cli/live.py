"""Drives a run in front of a person: streams it, and asks what it waits for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import click

from turnwheel import (
    Agent,
    AgentError,
    AgentEvent,
    InvalidAnswer,
    RunResult,
    ToolDecision,
    ToolOutput,
)
from turnwheel.cli import views
from turnwheel.cli.options import EXIT_CODES, json_object
from turnwheel.cli.screen import Screen
from turnwheel.kernel.waits import Wait
from turnwheel.records.wording import brief, plain

Result = RunResult[Any]


class Narrator:
    """Prints a drive's events. `said` is the latest reply's text, which is on the screen."""

    def __init__(self, screen: Screen) -> None:
        self.screen = screen
        self.said = ""
        self._root: str | None = None

    def __call__(self, event: AgentEvent) -> None:
        screen, details = self.screen, event.details
        self._root = self._root or event.run_id
        who = "" if event.run_id == self._root else f"{event.agent_id}: "
        if event.event_type == "model.text.delta":
            screen.stream(details["text"], who)
        if event.event_type.endswith(".delta"):
            return
        streamed = screen.end_stream()
        match event.event_type:
            case "run.started" if not who:
                screen.line((f"{event.run_id} started", "dim"))
            case "model.request.started":
                screen.busy(f"{who}step {details['step_index']}: asking {details['model']}")
            case "model.response.completed":
                self.said = details["text"]
                if self.said and not streamed:
                    screen.block(who + self.said)
            case "model.deltas.discarded":
                screen.line(("! That reply broke off, and is discarded.", "yellow"))
            case "model.request.retrying":
                screen.line((f"! {who}{brief(details['error']['message'])}", "yellow"))
                screen.busy("waiting to try again")
            case "tool.started":
                name = who + details["name"]
                screen.line(("→ ", "cyan"), (name, "bold"), " ", brief(plain(details["input"])))
                screen.busy(f"running {name}")
            case "tool.completed" | "tool.refused":
                style = "red" if details["is_error"] else "dim"
                screen.line((f"← {who}{details['name']} {brief(details['output'])}", style))

    def saved(self, drive: Callable[[], Result]) -> Result:
        """The run that `drive` leaves, even if it failed."""
        try:
            return drive()
        except AgentError as error:
            if not isinstance(error.result, RunResult):
                raise
            return error.result
        finally:
            self.screen.busy(None)

    def stream(self, agent: Agent[Any], *input: Any, **options: Any) -> Result:
        def drive() -> Result:
            with closing(agent.stream(*input, **options)) as stream:
                for item in stream:
                    if isinstance(item, RunResult):
                        return item
                    self(item)
            raise AssertionError("a stream ends with its result")

        return self.saved(drive)


def drive(screen: Screen, agent: Agent[Any], *input: Any, **options: Any) -> int:
    """Start, continue or follow up a run, given as for `Agent.stream`. Returns the exit code."""
    if screen.is_live:
        narrator = Narrator(screen)
        return conclude(narrator, agent, narrator.stream(agent, *input, **options))
    run = [options.pop("run")] if "run" in options else []
    method: Any = agent.run if not run else agent.follow_up if input else agent.continue_run
    return narrate(screen, agent, partial(method, *run, *input, **options))


def narrate(screen: Screen, agent: Agent[Any], method: Callable[..., Result]) -> int:
    """`drive` with no streaming, for any of an agent's methods that takes `on_event`."""
    narrator = Narrator(screen)
    on_event = narrator if screen.is_live else None
    return conclude(narrator, agent, narrator.saved(partial(method, on_event=on_event)))


def conclude(narrator: Narrator, agent: Agent[Any], result: Result) -> int:
    """Ask about each pause if a person is there, then print the outcome."""
    screen = narrator.screen
    while result.run.pause and screen.can_ask and (answers := ask(screen, result)):
        try:
            result = narrator.stream(agent, run=result, **answers)
        except InvalidAnswer as error:
            screen.block(error.message, "red")
            result = agent.runs.get(result)
    # This gives the output as JSON, and not as a Python type.
    result = agent.runs.get(result, result.seq)
    if screen.as_json:
        screen.json(result)
    else:
        output = result.output
        if output is not None and not (screen.is_live and output == narrator.said):
            screen.block(plain(output, 2), indent=2 if screen.is_live else 0)
        views.standing(screen.notes, result, asked=screen.can_ask)
    return EXIT_CODES.get(result.run.status, 0)


def ask(screen: Screen, result: Result) -> dict[str, Any]:
    """A person's answers to a pause, as arguments of `continue_run`. None are given for later."""
    assert result.run.pause
    views.warnings(screen, result.run.pause)
    answers: dict[str, Any] = {}
    for wait in views.waits_in(result):
        views.wait(screen, wait)
        if not wait.call:
            choice = screen.choose("accept", "reply", "later")
            if choice == "reply":
                return {"human_input": screen.ask("  Your reply")}
            return {"accept": True} if choice == "accept" else {}
        if wait.kind.is_for_a_person and (answer := _ask_about(screen, wait, wait.call.id)):
            answers.setdefault(answer[0], []).append(answer[1])
    return answers


def _ask_about(screen: Screen, wait: Wait, id: str) -> tuple[str, Any] | None:
    can_edit = "approve" in wait.kind.answers and not (wait.reply or wait.kind.may_have_run)
    match screen.choose(*wait.kind.answers, *["edit"] * can_edit, "later"):
        case "approve":
            return "approvals", ToolDecision(id)
        case "edit":
            edited = click.prompt("  New arguments, as JSON", value_proc=_arguments)
            return "approvals", ToolDecision(id, input=edited)
        case "reject":
            return "rejections", ToolDecision(id, screen.ask("  Why (optional)", "") or None)
        case "output":
            return "tool_outputs", ToolOutput(id, screen.ask("  The output"))
    return None


def _arguments(text: str) -> Any:
    try:
        return json_object(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None  # Click then asks again.
