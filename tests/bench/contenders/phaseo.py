"""phaseo-agent-sdk, with no state accessor and no argument validation."""

from phaseo import Phaseo
from phaseo_agent import (
    AgentDefinition,
    AgentMessage,
    AgentModelResponse,
    AgentTool,
    AgentToolCall,
    GatewayAgentClient,
    create_agent,
)

from tests.bench.contenders import Contender
from tests.bench.work import DESCRIPTION, INSTRUCTIONS, NO_STEP_LIMIT, PARAMETERS, Transcript


class Model:
    def __init__(self, contender):
        self.contender = contender

    def generate(self, request):
        work = self.contender.work
        text, numbers = work.reply(work.step_after(len(request.messages) - 1))
        calls = [AgentToolCall(f"call_{n}", "lookup", {"n": n}) for n in numbers]
        return AgentModelResponse(AgentMessage("assistant", text, calls))


class Adapter(Contender):
    def open(self):
        def lookup(input, ctx):
            return self.work.lookup(input["n"], ctx.context)

        tools = [AgentTool("lookup", lookup, DESCRIPTION, PARAMETERS)]
        self.agent = create_agent(
            AgentDefinition("bench", "bench", None, INSTRUCTIONS, tools, NO_STEP_LIMIT)
        )
        self.client = Model(self)
        if self.work.http:
            gateway = Phaseo("unused-key", self.base_url, enable_deprecation_warnings=False)
            self.client = GatewayAgentClient(client=gateway)

    def run(self, run_id):
        return self.agent.run(input=self.work.prompt, client=self.client, context=self.context)

    def stream(self, run_id):
        stream = self.agent.stream(input=self.work.prompt, client=self.client)
        self.heard.extend(stream.text_stream())
        return stream.result()

    def read(self, outcome):
        return Transcript.of([(message.role, message.content) for message in outcome.messages])
