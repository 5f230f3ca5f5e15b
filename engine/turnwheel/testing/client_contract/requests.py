"""What a client must send. Any wire format passes, since the checks look only for marked words."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import pytest
from attrs import evolve

from turnwheel.errors import ModelError
from turnwheel.records.model import (
    File,
    Image,
    Message,
    ModelSettings,
    ToolCall,
    ToolSpec,
    split_model,
)
from turnwheel.testing.client_contract.stand_in import ANSWER, CALLING, SCHEMA, Ask, StandIn

_CONTENTS = b"the-first-attachment", b"the-second-attachment"
_ATTACHED: dict[str, Any] = {
    "images": [Image.from_bytes(data, "image/png") for data in _CONTENTS],
    "files": [File.from_bytes(data, "application/pdf", "terms.pdf") for data in _CONTENTS],
}


def _turn(*, is_error: bool = False) -> tuple[Message, ...]:
    """Two calls and their results, with no word in common."""
    calls = ToolCall("idOne", "tool_one", {"x": "input-one"}), ToolCall("idTwo", "tool_two", {})
    return (
        Message.user("first-question"),
        Message.assistant("", calls),
        Message("tool", "result-one", tool_call_id="idOne", name="tool_one"),
        Message("tool", "result-two", tool_call_id="idTwo", name="tool_two", is_error=is_error),
    )


class RequestChecks(StandIn):
    @contextmanager
    def _unless_refused(self) -> Iterator[None]:
        """A client may refuse what its provider cannot do, if it says so before sending."""
        try:
            yield
        except ModelError as error:
            assert not error.retryable, "a refusal is permanent"
            assert "first-question" not in self.sent(), "a refused request is not sent"

    def test_sends_the_whole_conversation(self, ask: Ask) -> None:
        sent = self._sent_for(ask)
        assert "the-instructions" in sent
        order = ["first-question", "earlier-answer", "tool-result", "cut off"]
        order += ["second-question", "third-question"]
        assert [sent.count(text) for text in order] == [1] * len(order), "each is sent once"
        assert sorted(order, key=sent.index) == order

    def test_says_who_said_what(self, ask: Ask) -> None:
        one, two, three = map(Message.user, ("one", "two", "three"))
        monologue = self._words_for(ask, messages=(one, two, three))
        dialogue = self._words_for(ask, messages=(one, Message.assistant("two"), three))
        assert {word.lower() for word in dialogue - monologue} & set(self.assistant_roles)
        assert self._words_for(ask, instructions="one", messages=(two, three)) != (
            self._words_for(ask, instructions="", messages=(one, two, three))
        ), "instructions are not just one more user message"

    def test_sends_each_call_and_ties_its_result_to_it(self, ask: Ask) -> None:
        tools = [ToolSpec(name, "A tool.", SCHEMA) for name in ("tool_one", "tool_two")]
        sent = self._sent_for(ask, messages=_turn(), tools=tools)
        assert "input-one" in sent
        assert sent.count("tool_one") >= 2 and sent.count("tool_two") >= 2
        # A format without ids names the tool again, after its definition and its call.
        first, second, times = (
            ("idOne", "idTwo", 2) if "idOne" in sent else ("tool_one", "tool_two", 3)
        )
        assert sent.count(first) == sent.count(second) >= times
        ties = [[found.start() for found in re.finditer(tie, sent)] for tie in (first, second)]
        one, two = sent.index("result-one"), sent.index("result-two")
        nearest = [min(places, key=lambda at: abs(at - (one + two) / 2)) for places in ties]
        assert (nearest[0] < nearest[1]) == (one < two), "each result has its own call's id"

    def test_says_that_a_call_failed(self, ask: Ask) -> None:
        failed = self._words_for(ask, messages=_turn(is_error=True))
        assert failed != self._words_for(ask, messages=_turn())

    def test_sends_valid_json_in_place_of_broken_arguments(self, ask: Ask) -> None:
        sent = self._sent_for(ask).replace("\\", "")
        assert not re.search(r"""(arguments|args|input)\W{1,5}\{"order["'](?!\s*:)""", sent)

    def test_sends_the_schemas_of_tools_and_of_the_answer(self, ask: Ask) -> None:
        tool, answer = (
            {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
            for name in ("tool_field", "answer_field")
        )
        tools = [ToolSpec("look_up", "tool-description", tool)]
        sent = self._sent_for(ask, tools=tools, output_schema=answer)
        assert [
            w for w in ("tool-description", "tool_field", "answer_field") if w not in sent
        ] == []

    @pytest.mark.parametrize("field", _ATTACHED)
    @pytest.mark.parametrize("position", [0, 2], ids=["user", "tool"])
    def test_sends_or_refuses_images_and_files(self, ask: Ask, field: str, position: int) -> None:
        messages, attached = list(_turn()), dict[str, Any]({field: _ATTACHED[field]})
        messages[position] = evolve(messages[position], **attached)
        with self._unless_refused():
            sent = self._sent_for(ask, messages=messages)
            assert all(base64.b64encode(data).decode() in sent for data in _CONTENTS)
            assert messages[position].content in sent, "the text beside them is kept"

    @pytest.mark.parametrize(
        ("name", "value", "mark"),
        [
            ("temperature", 0.375, "0.375"),
            ("top_p", 0.625, "0.625"),
            ("max_tokens", 7654, "7654"),
            ("extra", {"user": "extra-value"}, "extra-value"),
            ("temperature", 0, ""),
            ("tool_choice", "none", ""),
            ("tool_choice", "required", ""),
            ("tool_choice", "look_up", ""),
            ("reasoning_effort", "high", ""),
        ],
    )
    def test_sends_or_refuses_each_setting(
        self, ask: Ask, name: str, value: Any, mark: str
    ) -> None:
        settings = ModelSettings(**{name: value})
        with self._unless_refused():
            if mark:
                is_sent = mark in self._sent_for(ask, settings=settings)
            else:
                is_sent = self._words_for(ask, settings=settings) != self._words_for(ask)
            assert is_sent, f"{name} was neither sent nor refused."

    def test_names_the_model_without_the_plugins_prefix(self, ask: Ask) -> None:
        sent = self._sent_for(ask)
        plugin, name = split_model(self.model)
        assert name in sent
        assert f"{plugin}:{name}" not in sent

    def test_sends_neither_context_nor_the_data_of_another_client(self, ask: Ask) -> None:
        sent = self._sent_for(ask, context={"tenant": "private-context"})
        assert "private-context" not in sent
        assert "not-yours" not in sent

    def test_sends_its_own_data_back_under_the_engines_call_ids(self, ask: Ask) -> None:
        reply = ask(self.make_client(CALLING), self.question()).message
        calls = [evolve(call, id=f"renamed{n}") for n, call in enumerate(reply.tool_calls)]
        results = [Message("tool", "Done", tool_call_id=call.id, name=call.name) for call in calls]

        def history(**changes: Any) -> tuple[Message, ...]:
            return Message.user("Go"), evolve(reply, tool_calls=calls, **changes), *results

        words = self._words_for(ask, messages=history())
        assert not any(call.id in words for call in reply.tool_calls)
        if reply.provider_data:
            assert words != self._words_for(ask, messages=history(provider_data=None))

    def test_follows_a_history_that_changes(self, ask: Ask) -> None:
        client, request = self.make_client(ANSWER), self.question()
        ask(client, request)
        messages = (Message.user("replaced-question"), *request.messages[1:])
        tools = (ToolSpec("look_up", "new-description", SCHEMA),)
        ask(
            client, evolve(request, instructions="new-instructions", messages=messages, tools=tools)
        )
        for text in ("first-question", "replaced-question", "new-instructions", "new-description"):
            assert self.sent().count(text) == 1, text

    def test_leaves_the_request_as_it_was(self, ask: Ask) -> None:
        settings = ModelSettings(extra={"metadata": {"team": "support"}})
        request = self.question(settings=settings, output_schema=deepcopy(SCHEMA), context={})
        before = deepcopy(request)
        ask(self.make_client(ANSWER), request)
        assert request == before
