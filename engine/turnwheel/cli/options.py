"""What several commands take, and how they open the store and the agent."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import reduce
from typing import Any, TypeVar

import click

from turnwheel import Agent, Budget, Runs, RunStatus, ToolOutput, open_runs
from turnwheel.cli.screen import Screen
from turnwheel.errors import ConfigError
from turnwheel.history.dates import age_seconds, bound_ms
from turnwheel.kernel.codec import STATUSES
from turnwheel.records.values import MAX_VALUE_BYTES
from turnwheel.runtime.process import now_ms

F = TypeVar("F", bound=Callable[..., Any])

EXIT_CODES = {RunStatus.PAUSED: 3, RunStatus.FAILED: 4}
DIFFERENT = 5


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    return lambda command: reduce(lambda inner, add: add(inner), reversed(options), command)


def parsed(parse: Callable[[Any], Any]) -> Callable[[object, object, Any], Any]:
    """A click callback that turns a `ValueError` into a usage error."""

    def callback(ctx: object, parameter: object, value: Any) -> Any:
        try:
            return None if value is None else parse(value)
        except (ValueError, RecursionError) as error:
            raise click.BadParameter(str(error)) from None

    return callback


def age(text: str) -> float:
    """Seconds."""
    if (seconds := age_seconds(text)) is None:
        raise ValueError(f"{text!r} is not an age. Use a number and s, m, h, d or w, as in 30d.")
    return seconds


def _date(text: str) -> str:
    """The library reads it again. It is tried here so that a mistake is a usage error."""
    bound_ms(text, now_ms())
    return text


def text_or_stdin(text: str) -> str:
    if text != "-":
        return text
    data = sys.stdin.buffer.read(MAX_VALUE_BYTES + 1)
    if len(data) > MAX_VALUE_BYTES:
        raise ValueError(f"standard input is past the limit of {MAX_VALUE_BYTES:,} bytes.")
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").removesuffix("\n")


def json_value(text: str) -> Any:
    try:
        return json.loads(text_or_stdin(text))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error}.") from None


def json_object(text: str) -> dict[str, Any]:
    """A call's arguments. `null` must not pass, because to the library it means no edit."""
    if not isinstance(value := json_value(text), dict):
        raise ValueError('it must be a JSON object, such as {"amount": 5}.')
    return value


def _labels(pairs: tuple[str, ...]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals or name in labels:
            raise ValueError(f"{pair!r} must be NAME=VALUE, with each name given once.")
        labels[name] = value
    return labels


def label(help: str) -> Callable[[F], F]:
    return click.option(
        "--label",
        "labels",
        multiple=True,
        metavar="NAME=VALUE",
        callback=parsed(_labels),
        help=help,
    )


def output(help: str) -> Callable[[F], F]:
    return click.option(
        "--output",
        "tool_outputs",
        nargs=2,
        multiple=True,
        metavar="CALL TEXT",
        callback=parsed(lambda pairs: [ToolOutput(id, text_or_stdin(text)) for id, text in pairs]),
        help=f"{help} A TEXT of - is read from standard input. Repeatable.",
    )


def live(help: str) -> Callable[[F], F]:
    return click.option("--live", "live_tools", multiple=True, metavar="TOOL", help=help)


def _screen(ctx: click.Context, parameter: object, as_json: bool) -> Screen:
    made = Screen(as_json)
    if as_json:  # What an agent's own code prints must not end up within the JSON.
        ctx.with_resource(redirect_stdout(sys.stderr))
    return made


agent = click.argument("target", metavar="AGENT")
run = click.argument("run")
store = click.option(
    "--store",
    envvar="TURNWHEEL_STORE",
    metavar="URL",
    help="The store. Default: $TURNWHEEL_STORE, else sqlite:///.turnwheel/runs.db.",
)
screen = click.option(
    "--json", "screen", is_flag=True, callback=_screen, help="Print JSON, and ask nothing."
)
common = together(store, screen)
run_id = click.option("--id", "run_id", help="The new run's id. Default: a random one.")
agent_id = click.option("--agent", "agent_id", metavar="ID", help="Only this agent's runs.")


def _only(flag: str, which: str, *name: str, **settings: Any) -> Callable[[F], F]:
    return click.option(flag, *name, help=f"Only runs {which}.", **settings)


_WHEN: dict[str, Any] = {"metavar": "WHEN", "callback": parsed(_date)}
_FLAG: dict[str, Any] = {"is_flag": True, "default": None}
labels = label("Only runs with this label. Repeatable.")
filters = together(
    _only("--text", "that hold this text, in any case"),
    _only("--tool", "that called this tool", metavar="TOOL"),
    _only("--errored", "in which a call failed", **_FLAG),
    _only("--rejected", "in which a person rejected a call", **_FLAG),
    _only("--stop-reason", "stopped so, as by max_steps", metavar="REASON"),
    _only("--version", "last driven by this version", metavar="VERSION"),
    _only("--status", "in this state. Repeatable", multiple=True, type=click.Choice([*STATUSES])),
    labels,
    _only("--since", "created since then, such as 12h, yesterday or '2026-03-14 9:30'", **_WHEN),
    _only("--until", "created up to then. A day counts to its end", **_WHEN),
    _only(
        "--older-than",
        "untouched for this long",
        "updated_before_ms",
        metavar="AGE",
        callback=parsed(lambda text: now_ms() - int(age(text) * 1000)),
    ),
)
pause = click.option(
    "--pause",
    "pause_id",
    metavar="ID",
    help="Answer only this pause. Needed to accept a review or to retry an interrupted call.",
)
review = together(
    click.option("--accept", is_flag=True, help="Let the response under review stand."),
    click.option("--reply", "human_input", help="Answer a review, and have the model try again."),
)
overrides = together(
    click.option("--model", help="Use this model for the rest of the run."),
    click.option("--max-steps", type=click.IntRange(1), help="Allow this many model turns."),
    click.option("--budget-tokens", type=int, help="Stop the run at this many tokens in all."),
    click.option("--budget-cost", type=float, help="Stop the run at this many dollars in all."),
    click.option("--budget-seconds", type=float, help="Stop the run at this much active time."),
)


def with_budget(options: dict[str, Any]) -> dict[str, Any]:
    """`options` with the `--budget-*` values as one `budget`."""
    limits = {name: options.pop(f"budget_{name}") for name in ("tokens", "cost", "seconds")}
    given = any(limit is not None for limit in limits.values())
    return {**options, "budget": Budget(**limits) if given else None}


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        advice = f"This needs the {extra!r} extra: pip install 'turnwheel[{extra}]'"
        raise ConfigError(f"{advice} ({error})") from error


def runs_in(store: str | None, *, create: bool = False) -> Runs:
    return click.get_current_context().with_resource(open_runs(store, create=create))


def agent_in(store: str | None, target: str, *, create: bool = False) -> Agent[Any]:
    from turnwheel.declared import load_agent

    with redirect_stdout(sys.stderr):  # Standard output is for the command's data.
        loaded = load_agent(target, store=store, create=create)
    return click.get_current_context().with_resource(loaded)
