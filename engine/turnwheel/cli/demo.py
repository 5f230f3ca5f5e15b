"""The demo: a run that pauses for a refund, is put away, and finishes from its snapshots."""

from __future__ import annotations

from io import StringIO
from typing import Any

import click

from turnwheel import (
    AgentDefinition,
    ConfigError,
    InvalidAnswer,
    RunResult,
    ToolDecision,
    create_agent,
)
from turnwheel.cli import live, options, views
from turnwheel.cli.screen import Screen
from turnwheel.records.wording import count


@click.command()
@click.option("--model", help="Use a real model, such as openai:gpt-5-nano. Default: a script.")
@click.option("--store", metavar="URL", help="Keep the run here. Default: a temporary file.")
@click.option("--ui", is_flag=True, help="Open the inspector on two weeks of scripted runs.")
@options.screen
def demo(screen: Screen, model: str | None, store: str | None, ui: bool) -> int:
    """Watch a support agent pause for a refund, then finish.

    It needs no key and leaves no file. Without a terminal, it approves the refund itself.
    """
    from tempfile import TemporaryDirectory

    from attrs import evolve

    from turnwheel.cli import shop

    ctx = click.get_current_context()
    url = store or f"sqlite:///{ctx.with_resource(TemporaryDirectory())}/runs.db"
    if ui:
        if model or screen.as_json:
            raise click.UsageError("--ui shows scripted runs, so it takes no --model or --json.")
        return _inspect(screen, url)
    story = Screen(stream=StringIO()) if screen.as_json else screen
    definition = evolve(shop.support, model=model or shop.support.model)
    scripted = "The model is scripted. --model picks a real one."
    story.line(("Turnwheel demo. ", "bold"), f"The model is {model}." if model else scripted)

    _chapter(story, "A customer writes")
    story.line(("> ", "cyan"), shop.REQUEST)
    with create_agent(definition, store=url) as agent:
        result = live.Narrator(story).stream(agent, shop.REQUEST)
    if not result.run.pause:
        story.line(("The model asked for no refund, so there is no pause to show.", "dim"))
    while result.run.pause and (answers := _decide(story, result)):
        result = _resume(story, definition, url, result, answers)
    _look_back(story, definition, url, result)

    if screen.as_json:
        screen.json(result)
    elif not store:
        story.line()
        story.line(("That store was temporary. To keep a run and explore it:", "dim"))
        story.line(("  $ ", "dim"), f"turnwheel run {shop.__name__}:support 'Refund A-1042'")
    return options.EXIT_CODES.get(result.run.status, 0)


def _inspect(screen: Screen, url: str) -> int:
    from turnwheel.cli import shop, showcase

    with options.needing("ui"):
        from turnwheel.ui import serve
    with create_agent(shop.support, store=url) as agent:
        if agent.runs.list(limit=1):
            raise ConfigError("--ui fills its store with made-up runs, so it needs an empty one.")
        agent.runs.on_due.append(showcase.fill(agent.runs.store))
        screen.line("These runs are scripted, and their times and costs are made up.")
        screen.line("Three of them wait for you in the inbox. Press Ctrl-C to stop.")
        target = f"{shop.__name__}:support"
        serve(agent.runs, agent, target=target, open_browser=screen.can_ask)
    return 0


def _chapter(story: Screen, title: str) -> None:
    story.line()
    story.line((title, "bold magenta"))


def _decide(story: Screen, result: RunResult[Any]) -> dict[str, Any]:
    assert result.run.pause
    _chapter(story, "The run pauses for a person")
    story.line((f"It is saved as snapshot {result.seq}, and could wait for days.", "dim"))
    if story.can_ask:
        return live.ask(story, result)
    waiting = result.run.pause.pending_tool_calls
    for each in views.waits_in(result):
        views.wait(story, each)
    story.line(("There is no terminal to ask, so the demo approves.", "dim"))
    return {"approvals": [ToolDecision(each.call.id, by="demo") for each in waiting]}


def _resume(
    story: Screen,
    definition: AgentDefinition[Any],
    url: str,
    paused: RunResult[Any],
    answers: dict[str, Any],
) -> RunResult[Any]:
    _chapter(story, "A new agent reads the run from the store, and goes on")
    with create_agent(definition, store=url) as agent:
        try:
            return live.Narrator(story).stream(agent, run=paused, **answers)
        except InvalidAnswer as error:
            story.block(error.message, "red")
            return agent.runs.get(paused)


def _look_back(
    story: Screen, definition: AgentDefinition[Any], url: str, result: RunResult[Any]
) -> None:
    _chapter(story, "Every transition was saved")
    with create_agent(definition, store=url) as agent:
        views.timeline(story, agent.runs.history(result), agent.runs.timeline(result))
        report = agent.replay(result)
    story.line()
    views.headline(story, result)
    if result.run.error:
        story.block(result.run.error.message, "red")
    agreed = f"All {count(result.seq + 1, 'snapshot')} replay offline with no divergence."
    story.block(str(report.divergence or agreed), indent=0)
