"""Pydantic AI, with async functions, which it runs without a thread."""

from pydantic_ai import Agent, RunContext, Tool, UsageLimits
from pydantic_ai.messages import (
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.usage import RequestUsage

from tests.bench.contenders import Contender
from tests.bench.work import DESCRIPTION, INSTRUCTIONS, Transcript

NO_LIMITS = UsageLimits(request_limit=None)


class Adapter(Contender):
    def open(self):
        async def lookup(ctx: RunContext, n: int) -> str:
            return await self.alookup(n, ctx.deps)

        options = {"tools": [Tool(lookup, description=DESCRIPTION)]}
        if self.work.program:
            from pydantic_ai_harness import CodeMode

            options["capabilities"] = [CodeMode()]
        self.agent = Agent(self._model(), name="bench", instructions=INSTRUCTIONS, **options)

    def _model(self):
        if not self.work.http:
            from pydantic_ai.models.function import FunctionModel

            return FunctionModel(self._reply)
        from pydantic_ai.models.openai import OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        provider = OpenAIProvider(base_url=self.base_url, api_key="unused-key")
        return OpenAIResponsesModel("bench", provider=provider)

    async def _reply(self, messages, info):
        await self.wait_for_model()
        text, numbers = self.work.reply(len(messages) // 2)
        if numbers and self.work.program:
            calls = [ToolCallPart("run_code", {"code": self.work.code("await ")})]
        else:
            calls = [ToolCallPart("lookup", {"n": n}, f"call_{n}") for n in numbers]
        # With no usage, FunctionModel would estimate it from the whole history.
        usage = RequestUsage(input_tokens=1, output_tokens=1)
        return ModelResponse(calls or [TextPart(text)], usage=usage)

    async def arun(self, run_id, **options):
        prompt = self.work.prompt
        return await self.agent.run(prompt, deps=self.context, usage_limits=NO_LIMITS, **options)

    def run(self, run_id):
        return self.loop.run_until_complete(self.arun(run_id))

    def stream(self, run_id):
        return self.loop.run_until_complete(self.arun(run_id, event_stream_handler=self._listen))

    async def _listen(self, ctx, events):
        async for event in events:
            match event:
                case (
                    PartStartEvent(part=TextPart(content=text))
                    | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
                ) if text:
                    self.heard.append(text)

    def read(self, outcome):
        messages = outcome.all_messages()
        parts = [part for message in messages for part in message.parts]
        results = [part.content for part in parts if isinstance(part, ToolReturnPart)]
        steps = sum(isinstance(message, ModelResponse) for message in messages)
        return Transcript(steps, results, outcome.output)
