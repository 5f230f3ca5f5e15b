"""Small builders that the engine's tests share."""

import asyncio
from types import SimpleNamespace

from turnwheel import (
    AgentDefinition,
    Message,
    ModelResponse,
    Tool,
    ToolCall,
    UsageSummary,
    create_agent,
)
from turnwheel_clients import ScriptedClient

ANY_OBJECT = {"type": "object"}
DRIVING = ("run", "continue_run", "follow_up", "regenerate", "submit", "recover", "fork")


def call(name, id="c1", **input):
    return ToolCall(id, name, input)


def reply(*parts, tokens=0, cost=None, finish_reason=None):
    text = "".join(part for part in parts if isinstance(part, str))
    calls = [part for part in parts if isinstance(part, ToolCall)]
    usage = UsageSummary(tokens, 0, 0, tokens, cost)
    return ModelResponse(Message.assistant(text, calls), usage, finish_reason=finish_reason)


def by_step(*replies):
    """A script that any process can pick up: the nth reply follows n assistant messages."""
    return lambda request: replies[sum(m.role == "assistant" for m in request.messages)]


def recorder(name, log, output="ok", **options):
    """A tool that appends each input to `log`."""

    def execute(input, ctx):
        log.append(input)
        return output

    return Tool(name, f"The {name} tool.", ANY_OBJECT, execute, **options)


def make(replies, *tools, store="memory:", id="support", setup=None, **options):
    """An agent on a scripted model, which is kept as `.client`."""
    options = {"model": "test/model", "retry_backoff": 0, "tools": tools, **options}
    client = ScriptedClient(replies)
    agent = create_agent(AgentDefinition(id, **options), store=store, client=client, **setup or {})
    agent.client = client
    return agent


def through_async(agent):
    """The same agent, whose driving methods go through their async twins."""

    def twin(name):
        return lambda *args, **kwargs: asyncio.run(getattr(agent, f"a{name}")(*args, **kwargs))

    shared = {name: getattr(agent, name) for name in dir(agent) if not name.startswith("_")}
    return SimpleNamespace(**{**shared, **{name: twin(name) for name in DRIVING}})


def pending(result):
    return [(each.call.id, each.kind) for each in result.run.pause.pending_tool_calls]


def results(result):
    return {m.tool_call_id: m.content for m in result.messages if m.role == "tool"}


class Clock:
    """A clock that moves only when told to. Give `setup` to `make`."""

    def __init__(self):
        self.ms = 1_800_000_000_000
        self.setup = {"clock": lambda: self.ms}

    def advance(self, seconds):
        self.ms += round(seconds * 1000)


def insistent(name, **input):
    """A model that asks for one call, and asks again whenever it is told that the call failed."""

    def model(request):
        last = request.messages[-1]
        is_done = last.role == "tool" and not last.is_error
        return "Done." if is_done else call(name, f"c{len(request.messages) // 2 + 1}", **input)

    return model


def tool(name, execute, **options):
    return Tool(name, f"The {name} tool.", ANY_OBJECT, execute, **options)
