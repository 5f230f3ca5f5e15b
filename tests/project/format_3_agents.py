"""The agent that made the runs in `format-3/`. They replay only while it stays as it is."""

from attrs import evolve

from tests.project import format_2_agents
from tests.project.format_2_agents import START_MS, model
from tests.support.kit import tool
from turnwheel import Steps, create_agent, define_program
from turnwheel.kernel.waits import InputRequest
from turnwheel_clients import ScriptedClient


def build(store, effect=lambda input, ctx: "ok", client=None, clock=lambda: START_MS, **setup):
    earlier = format_2_agents.build("memory:", effect).definition

    @define_program(tools=[earlier.toolbox["look"], earlier.toolbox["pay"]])
    async def settle(input: str, steps: Steps) -> str:
        """Look, then pay."""
        await steps.call(earlier.toolbox["look"])
        return await steps.call(earlier.toolbox["pay"], input=input)

    def form(input, ctx):
        return "Filled in." if ctx.inquiry else InputRequest("Which size?", {}, "memo")

    order = tool("order", effect, require_approval=True, background=True)
    tools = [*earlier.tools, settle, order, tool("form", form)]
    definition = evolve(earlier, tools=tools, version="3")
    client = client or ScriptedClient(model)
    return create_agent(definition, store=store, client=client, clock=clock, **setup)
