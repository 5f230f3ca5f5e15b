"""LangChain's `create_agent`, with no checkpointer and no middleware."""

from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool

from tests.bench.contenders import Contender
from tests.bench.work import DESCRIPTION, INSTRUCTIONS, NO_STEP_LIMIT, Transcript

CONFIG = {"recursion_limit": NO_STEP_LIMIT}
ROLES = {"ai": "assistant", "tool": "tool"}


class Scripted(BaseChatModel):
    contender: Any

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        work = self.contender.work
        text, numbers = work.reply(work.step_after(len(messages) - 1))
        calls = [{"id": f"call_{n}", "name": "lookup", "args": {"n": n}} for n in numbers]
        return ChatResult(generations=[ChatGeneration(message=AIMessage(text, tool_calls=calls))])

    async def _agenerate(self, messages, stop=None, run_manager=None, **options):
        await self.contender.wait_for_model()
        return self._generate(messages)


class Adapter(Contender):
    def open(self):
        def lookup(n: int) -> str:
            return self.work.lookup(n, self.context)

        async def alookup(n: int) -> str:
            return await self.alookup(n)

        tools = [StructuredTool.from_function(lookup, alookup, "lookup", DESCRIPTION)]
        self.agent = create_agent(self._model(), tools, system_prompt=INSTRUCTIONS)

    def _model(self):
        if not self.work.http:
            return Scripted(contender=self)
        from langchain_openai import ChatOpenAI

        return ChatOpenAI(
            model="bench", base_url=self.base_url, api_key="unused-key", use_responses_api=True
        )

    def _input(self):
        return {"messages": [("user", self.work.prompt)]}

    def run(self, run_id):
        return self.agent.invoke(self._input(), CONFIG)

    async def arun(self, run_id):
        return await self.agent.ainvoke(self._input(), CONFIG)

    def stream(self, run_id):
        modes = ["messages", "values"]
        for mode, item in self.agent.stream(self._input(), CONFIG, stream_mode=modes):
            if mode == "messages" and isinstance(item[0], AIMessageChunk) and item[0].text:
                self.heard.append(item[0].text)
        return item

    def read(self, outcome):
        return Transcript.of([(ROLES.get(each.type), each.text) for each in outcome["messages"]])
