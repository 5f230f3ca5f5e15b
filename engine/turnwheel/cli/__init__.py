"""The `turnwheel` command. Commands only parse, call the library and print."""

from __future__ import annotations

import logging
from typing import Any

import click

from turnwheel.cli import demo, driving, reading, replaying, upkeep
from turnwheel.cli.screen import Screen, safe
from turnwheel.errors import AgentError
from turnwheel.records.secrets import describe

# The library's remedies name its arguments. These are the same things on the command line.
_WORDING = {
    "Pass the paused RunResult, or pause_id=": "Pass --pause with the id that `show` prints",
    "accept=True must": "--accept must",
    "either human_input or accept=True": "either --reply or --accept to `turnwheel answer`",
    "Pass approvals, rejections or tool_outputs": "Use approve, reject or `answer --output`",
    "Use follow_up for": "Use `turnwheel follow-up` for",
    "use runs.send": "use `turnwheel send`",
    "call recover()": "use `turnwheel recover`",
    "live_tools names": "--live names",
}


class _Log(logging.Handler):
    """Prints a log record as one message, and remembers whether the engine reported an error."""

    failed = False

    def emit(self, record: logging.LogRecord) -> None:
        self.failed |= record.name == "turnwheel" and record.levelno >= logging.ERROR
        Screen().notes.block(describe(Exception(record.getMessage())), "yellow", indent=0)


class _Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(c.name or "", c.get_short_help_str(70)) for c in commands])

    def invoke(self, ctx: click.Context) -> Any:
        log = _Log(logging.WARNING)
        logging.root.addHandler(log)
        try:
            code = super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except (KeyboardInterrupt, click.Abort):
            click.echo("\nInterrupted.", err=True)
            ctx.exit(130)
        except Exception as error:
            if ctx.params["traceback"]:
                raise
            raise click.ClickException(_message(error)) from error
        finally:
            logging.root.removeHandler(log)
        ctx.exit(code or int(log.failed))


def _message(error: Exception) -> str:
    if isinstance(error, AgentError):
        text = error.message
        for ours, theirs in _WORDING.items():
            text = text.replace(ours, theirs)
    elif isinstance(error, OSError):
        text = describe(error)
    else:
        text = f"{type(error).__name__}: {describe(error)} (`turnwheel --traceback` shows where)"
    return safe(text, lines=True).replace("\n", "\n  ")


_SECTIONS = {
    "Run an agent": [demo.demo, *driving.DRIVING],
    "Serve and watch": driving.SERVING,
    "Answer a run": driving.ANSWERING,
    "Find and inspect": reading.COMMANDS,
    "Try today's code": replaying.COMMANDS,
    "Manage a store": upkeep.COMMANDS,
}


@click.group(
    "turnwheel",
    cls=_Commands,
    commands=[command for commands in _SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="turnwheel")
@click.option("--traceback", is_flag=True, help="Show an error's traceback.")
def main(traceback: bool) -> None:
    """Run, answer and debug durable agents.

    AGENT is MODULE:NAME or an agent file in TOML. RUN is a run's id, or a unique prefix of it.

    Exit codes: 0 completed or done, 1 error, 2 bad usage, 3 paused, 4 failed, 5 diverged or
    different, 130 interrupted.
    """
