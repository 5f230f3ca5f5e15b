"""The OpenAI Agents SDK, with tracing off and async tools, which it runs without a thread."""

import json

from agents import (
    Agent,
    Model,
    ModelResponse,
    OpenAIResponsesModel,
    RunContextWrapper,
    Runner,
    ToolCallOutputItem,
    Usage,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
)

from tests.bench.contenders import Contender
from tests.bench.work import DESCRIPTION, INSTRUCTIONS, NO_STEP_LIMIT, Transcript


def call_item(n):
    return ResponseFunctionToolCall(
        type="function_call", call_id=f"call_{n}", name="lookup", arguments=json.dumps({"n": n})
    )


def text_item(text):
    content = [ResponseOutputText(type="output_text", text=text, annotations=[])]
    return ResponseOutputMessage(
        type="message", id="msg", role="assistant", status="completed", content=content
    )


class Scripted(Model):
    def __init__(self, contender):
        self.contender = contender

    async def get_response(self, system_instructions, input, *args, **kwargs):
        await self.contender.wait_for_model()
        work = self.contender.work
        text, numbers = work.reply(len(input) // (2 * work.calls))
        return ModelResponse([*map(call_item, numbers)] or [text_item(text)], Usage(), None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError("The streamed rows go over HTTP.")


class Adapter(Contender):
    def open(self):
        async def lookup(ctx: RunContextWrapper, n: int) -> str:
            return await self.alookup(n, ctx.context)

        set_tracing_disabled(True)
        model = Scripted(self)
        if self.work.http:
            client = AsyncOpenAI(base_url=self.base_url, api_key="unused-key")
            model = OpenAIResponsesModel("bench", client)
        tools = [function_tool(lookup, description_override=DESCRIPTION)]
        self.agent = Agent("bench", instructions=INSTRUCTIONS, model=model, tools=tools)
        self.options = {"context": self.context, "max_turns": NO_STEP_LIMIT}

    async def arun(self, run_id):
        return await Runner.run(self.agent, self.work.prompt, **self.options)

    def run(self, run_id):
        return self.loop.run_until_complete(self.arun(run_id))

    def stream(self, run_id):
        return self.loop.run_until_complete(self._stream())

    async def _stream(self):
        outcome = Runner.run_streamed(self.agent, self.work.prompt, **self.options)
        async for event in outcome.stream_events():
            raw = event.type == "raw_response_event"
            if raw and event.data.type == "response.output_text.delta":
                self.heard.append(event.data.delta)
        return outcome

    def read(self, outcome):
        items = [item for item in outcome.new_items if isinstance(item, ToolCallOutputItem)]
        results = [item.output for item in items]
        return Transcript(len(outcome.raw_responses), results, outcome.final_output)
