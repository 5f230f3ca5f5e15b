"""Turnwheel, through its public API and with its defaults."""

import os

from tests.bench.contenders import Contender
from tests.bench.work import DESCRIPTION, INSTRUCTIONS, NO_STEP_LIMIT, Transcript, Work
from turnwheel import (
    AgentDefinition,
    Message,
    ModelResponse,
    RuntimeContext,
    ToolCall,
    create_agent,
    define_tool,
    window,
)

TEXT_DELTA = "model.text.delta"


def respond(text, inputs):
    calls = [ToolCall(f"call_{n}", "lookup", input) for n, input in inputs]
    return ModelResponse(Message.assistant(text, calls))


class Model:
    def __init__(self, contender):
        self.contender = contender

    def generate(self, request):
        work = self.contender.work
        if work.program and len(request.messages) == 1:
            return respond("", [(0, {"code": work.code()} if work.program == "code" else {})])
        step = 1 if work.program else work.step_after(len(request.messages))
        text, numbers = work.reply(step)
        if work.delegated:
            return respond(text, [(n, {"input": str(n)}) for n in numbers])
        return respond(text, [(n, {"n": n}) for n in numbers])

    async def agenerate(self, request):
        await self.contender.wait_for_model()
        return self.generate(request)


class ChildModel:
    def generate(self, request):
        last = request.messages[-1].content
        if len(request.messages) == 1:
            return respond("", [(last, {"n": int(last)})])
        return respond(last, ())


class Adapter(Contender):
    def open(self):
        tools = [self._program() if self.work.program else self._tool()]
        if self.work.delegated:
            child = AgentDefinition("child", "bench", instructions=INSTRUCTIONS, tools=tools)
            tools = [create_agent(child, store="memory:", client=ChildModel()).as_tool("lookup")]
        definition = AgentDefinition(
            "bench",
            "openai:bench",
            instructions=INSTRUCTIONS,
            tools=tools,
            max_steps=NO_STEP_LIMIT,
            shape_messages=window(self.work.window) if self.work.window else None,
        )
        if self.work.http:
            os.environ.update(OPENAI_BASE_URL=self.base_url, OPENAI_API_KEY="unused-key")
        client = None if self.work.http else Model(self)
        self.agent = create_agent(definition, store=self._store_url(), client=client)
        self.owner, self.runs = self.agent, self.agent.runs

    def forget(self):
        """Change to a new agent on the same connections, which has driven only some other run."""
        self.agent = create_agent(self.agent.definition, store=self.runs.store, client=Model(self))
        work, self.work = self.work, Work(steps=2)
        self.run(None)
        self.work = work

    def _store_url(self):
        urls = {"memory": "memory:", "sqlite": f"sqlite:///{self.database}"}
        return urls.get(self.work.store, self.database)

    def _tool(self):
        def lookup(n: int) -> str:
            return self.work.lookup(n)

        def lookup_in_context(n: int, ctx: RuntimeContext) -> str:
            return self.work.lookup(n, ctx.context)

        async def alookup(n: int) -> str:
            return await self.alookup(n)

        def gate(input, ctx):
            return self.work.needs_approval(input["n"])

        function = lookup_in_context if self.context else lookup
        function = alookup if self.work.asynchronous else function
        return define_tool(
            function,
            id="lookup",
            description=DESCRIPTION,
            require_approval=self.work.gated and gate,
            read_only=self.work.lookup_latency > 0,
        )

    def _program(self):
        from turnwheel import Steps, define_program
        from turnwheel.toolkits import code_tool

        tool = self._tool()

        async def look_up_all(steps: Steps) -> int:
            """Fetch every record."""
            return sum([len(await steps.call(tool, n=n)) for n in range(self.work.calls)])

        if self.work.program == "code":
            return code_tool([tool], id="lookup")
        return define_program(look_up_all, tools=[tool], id="lookup", max_calls=self.work.calls)

    def run(self, run_id):
        return self.agent.run(self.work.prompt, run_id=run_id, context=self.context)

    async def arun(self, run_id):
        return await self.agent.arun(self.work.prompt, run_id=run_id)

    def stream(self, run_id):
        for item in self.agent.stream(self.work.prompt, run_id=run_id):
            if getattr(item, "event_type", None) == TEXT_DELTA:
                self.heard.append(item.details["text"])
        return item

    def follow_up(self, run_id):
        return self.agent.follow_up(run_id, self.work.prompt)

    def approve(self, run_id):
        return self.agent.continue_run(run_id, approvals=[f"call_{self.work.total_calls - 1}"])

    def saved(self, run_id):
        return self.runs.get(run_id)

    def search(self, text):
        return [run.id for run in self.runs.search(text=text)]

    def read(self, outcome):
        return Transcript.of([(message.role, message.content) for message in outcome.messages])

    def close(self):
        self.owner.close()
