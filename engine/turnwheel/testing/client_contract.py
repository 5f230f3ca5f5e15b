"""What the engine expects of a model client, as a pytest suite."""

from __future__ import annotations

import asyncio
import base64
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from threading import Event
from typing import Any, ClassVar, TypeAlias

import pytest
from attrs import evolve

from turnwheel.errors import ModelError
from turnwheel.records.model import (
    File,
    Image,
    Message,
    ModelClient,
    ModelDelta,
    ModelRequest,
    ModelResponse,
    ModelSettings,
    ProviderData,
    ToolCall,
    ToolSpec,
    UsageSummary,
    split_model,
)

Ask: TypeAlias = Callable[[ModelClient, ModelRequest], ModelResponse]

TEXT = 'Grüße, 世界 🌍\n\ndata: "quoted" \\ \u2028 end'
ANSWER = ModelResponse(Message.assistant(TEXT), UsageSummary(12, 5, 0, 17), finish_reason="stop")
CALLS = (
    ToolCall("call_1", "look_up", {"order": "A-1", "note": TEXT, "lines": [1, {"n": None}]}),
    ToolCall("call_2", "look_up", {}),
)
CALLING = evolve(ANSWER, message=Message.assistant("", CALLS), finish_reason="tool_calls")
SCHEMA = {"type": "object", "properties": {"order": {"type": "string", "minLength": 1}}}
METHODS = ["generate", "agenerate", "stream", "astream"]
_CONTENTS = b"the-first-attachment", b"the-second-attachment"
_ATTACHED: dict[str, Any] = {
    "images": [Image.from_bytes(data, "image/png") for data in _CONTENTS],
    "files": [File.from_bytes(data, "application/pdf", "terms.pdf") for data in _CONTENTS],
}


class StandIn:
    """The members that a subclass of the contract fills in."""

    model = "plugin:model"
    # What the provider's own format cannot say, and so is not checked: any of `refusal`,
    # `content_filter`, `pause_turn`, `cached_tokens` and `broken_arguments`.
    unsupported: ClassVar[Collection[str]] = ()
    # The provider's word for the model's side of a conversation, in any case.
    assistant_roles: ClassVar[Collection[str]] = ("assistant", "model", "chatbot", "bot", "ai")

    def make_client(self, reply: ModelResponse | ModelError) -> ModelClient:
        """A client whose stand-in provider gives `reply` to every request.

        For a `ModelError` with a `status`, the provider fails with that status, its `message` and
        its `retry_after`. Without one, its `kind` says what goes wrong: the `connection` drops,
        there is a `timeout`, a `bad_reply` is a web page, and a `cut` reply ends halfway.
        """
        raise NotImplementedError

    def sent(self) -> str:
        """Everything that the latest client's provider has received, as text."""
        raise NotImplementedError

    def make_stalling_client(self, hung_up: Event) -> ModelClient:
        """A client whose provider streams some text, waits, and sets `hung_up` when it leaves.

        Only a client that streams needs this.
        """
        raise NotImplementedError

    def conversation(self, **changes: Any) -> ModelRequest:
        """A request with every kind of history that the engine can produce."""
        opaque = ProviderData("another-client", [{"type": "thinking", "signature": "not-yours"}])
        calls = ToolCall("a", "look_up", {"order": "A-1"}), ToolCall("b", "look_up", '{"order')
        messages = (
            Message.user("first-question", [Image.from_bytes(b"\x89PNG", "image/png")]),
            evolve(Message.assistant("earlier-answer", calls), provider_data=opaque),
            Message("tool", "tool-result", tool_call_id="a", name="look_up"),
            Message("tool", '{"error":"cut off"}', tool_call_id="b", name="look_up", is_error=True),
            Message.user("second-question"),
            Message.user("third-question"),
        )
        tools = (ToolSpec("look_up", "tool-description", deepcopy(SCHEMA)),)
        request = ModelRequest("agent", self.model, "the-instructions", messages, tools)
        return evolve(request, **changes)

    def question(self, **changes: Any) -> ModelRequest:
        """That request without the image, which a provider of text alone may refuse."""
        _, *rest = self.conversation().messages
        return self.conversation(**{"messages": (Message.user("first-question"), *rest), **changes})

    @pytest.fixture(params=METHODS)
    def ask(self, request: pytest.FixtureRequest) -> Ask:
        return lambda client, model_request: ask_by(request.param, client, model_request)

    def _sent_for(self, ask: Ask, **changes: Any) -> str:
        ask(self.make_client(ANSWER), self.question(**changes))
        return self.sent()

    def _words_for(self, ask: Ask, **changes: Any) -> Counter[str]:
        """The words that a request becomes, without those that differ each time, such as ids."""
        first, second = (re.findall(r"\w+", self._sent_for(ask, **changes)) for _ in range(2))
        return Counter(first) & Counter(second)

    def _needs(self, ability: str) -> None:
        if ability in self.unsupported:
            pytest.skip(f"the provider has no {ability}")


def method_of(client: ModelClient, name: str) -> Any:
    if getattr(client, name, None) is None:
        pytest.skip(f"the client has no {name}")
    return getattr(client, name)


def ask_by(method: str, client: ModelClient, request: ModelRequest) -> ModelResponse:
    """The reply that this method gives, once it has passed the checks that hold for any reply."""
    result = method_of(client, method)(request)
    if method.startswith("a"):
        result = asyncio.run(result if method == "agenerate" else _collect(result))
    if method.endswith("stream"):
        *deltas, result = result
        assert all(isinstance(delta, ModelDelta) for delta in deltas), "only the last is whole"
        assert isinstance(result, ModelResponse), "a stream ends with the ModelResponse"
        text = "".join(delta.text for delta in deltas if delta.kind == "text")
        assert text == result.message.content, "the text deltas add up to the content"
    assert isinstance(result, ModelResponse)
    if opaque := result.message.provider_data:
        plain = json.loads(json.dumps(opaque.data, default=repr))
        assert plain == opaque.data, "provider data is plain JSON"
    return result


async def _collect(pieces: Any) -> list[Any]:
    return [piece async for piece in pieces]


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
    """What a client must send. Any wire format passes, since these look only for marked words."""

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
            arrived = [base64.b64encode(data).decode() in sent for data in _CONTENTS]
            # A tool has run by now, so its files may be named in place of a refusal.
            are_named = position and not any(arrived) and sent.count("terms.pdf") == len(arrived)
            assert all(arrived) or are_named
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


class ReplyChecks(StandIn):
    """What a client must make of its provider's replies, and its optional members."""

    def test_returns_text_and_usage(self, ask: Ask) -> None:
        response = ask(self.make_client(ANSWER), self.question())
        assert (response.message.role, response.message.content) == ("assistant", TEXT)
        assert not response.message.tool_calls
        assert response.finish_reason in ("stop", None)
        assert (response.usage.input_tokens, response.usage.output_tokens) == (12, 5)
        assert response.usage.total_tokens in (17, 0)  # The engine adds up a missing total.
        assert response.usage.cost != 0, "an unknown cost is None, or a budget would never trip"

    def test_counts_cached_tokens_as_input(self, ask: Ask) -> None:
        self._needs("cached_tokens")
        client = self.make_client(evolve(ANSWER, usage=UsageSummary(12, 5, 8, 17)))
        usage = ask(client, self.question()).usage
        assert (usage.input_tokens, usage.cached_tokens) == (12, 8)

    def test_returns_calls_in_order_with_parsed_input(self, ask: Ask) -> None:
        response = ask(self.make_client(CALLING), self.question())
        received = [(call.name, call.input) for call in response.message.tool_calls]
        assert received == [(call.name, call.input) for call in CALLS]
        assert response.finish_reason in ("tool_calls", "stop", None)

    def test_returns_broken_arguments_as_text(self, ask: Ask) -> None:
        self._needs("broken_arguments")
        message = Message.assistant("", [ToolCall("call_1", "look_up", "{order: A-1}")])
        response = ask(self.make_client(evolve(CALLING, message=message)), self.question())
        assert [call.input for call in response.message.tool_calls] == ["{order: A-1}"]

    @pytest.mark.parametrize("reply", [ANSWER, CALLING], ids=["text", "calls"])
    def test_reports_a_cut_off_reply_as_length(self, ask: Ask, reply: ModelResponse) -> None:
        client = self.make_client(evolve(reply, finish_reason="length"))
        assert ask(client, self.question()).finish_reason == "length"

    @pytest.mark.parametrize("reason", ["refusal", "content_filter", "pause_turn"])
    def test_reports_why_a_reply_is_no_answer(self, ask: Ask, reason: str) -> None:
        self._needs(reason)
        client = self.make_client(evolve(ANSWER, finish_reason=reason))
        assert ask(client, self.question()).finish_reason == reason

    def test_serves_many_threads_and_event_loops(self, ask: Ask) -> None:
        client, request = self.make_client(ANSWER), self.question()
        first = ask(client, request)
        with ThreadPoolExecutor(3) as pool:
            responses = list(pool.map(ask, [client] * 3, [request] * 3))
        assert {response.message.content for response in [first, *responses]} == {TEXT}

    def test_optional_methods_agree_with_generate(self, ask: Ask) -> None:
        reply = evolve(CALLING, message=Message.assistant(TEXT, CALLS))
        client, request = self.make_client(reply), self.question()
        essentials = _essentials(ask(client, request))
        assert essentials == _essentials(client.generate(request))
        assert essentials[0] == TEXT, "text that comes with calls is kept"

    def test_serves_its_own_models_and_no_other_plugins(self) -> None:
        serves = method_of(self.make_client(ANSWER), "serves")
        assert serves(self.model)
        assert not serves("scripted:module:script")

    def test_can_be_closed_twice(self) -> None:
        client: Any = self.make_client(ANSWER)
        assert client.generate(self.question()).message.content == TEXT
        for _ in range(2):
            if hasattr(client, "close"):
                client.close()
            if hasattr(client, "aclose"):
                asyncio.run(client.aclose())


def _essentials(response: ModelResponse) -> tuple[object, ...]:
    """What two replies to one request share. Ids may differ."""
    calls = [(call.name, call.input) for call in response.message.tool_calls]
    return response.message.content, calls, response.usage, response.finish_reason


class FailureChecks(StandIn):
    """What a client must do when its provider fails, or its caller leaves."""

    hang_up_seconds: ClassVar[float] = 5

    @pytest.mark.parametrize(
        ("status", "kind", "retryable"),
        [
            (503, "server", True),
            (429, "rate_limit", True),
            (401, "auth", False),
            (400, "bad_request", False),
        ],
    )
    def test_raises_model_error_without_secrets(
        self, ask: Ask, status: int, kind: str, retryable: bool
    ) -> None:
        secrets = list(getattr(self.make_client(ANSWER), "secrets", ()))
        message, wait = " ".join(["provider-message", *secrets]), 7 if status == 429 else None
        failure = ModelError(
            message, kind=kind, status=status, retryable=retryable, retry_after=wait
        )
        client = self.make_client(failure)
        with pytest.raises(ModelError, match="provider-message") as caught:
            ask(client, self.question())
        error = caught.value
        assert (error.status, error.kind, error.retryable) == (status, kind, retryable)
        assert error.retry_after == wait
        assert not any(secret in f"{error} {client!r}" for secret in secrets)
        assert self.sent().count("first-question") == 1, "the engine does the retrying"

    @pytest.mark.parametrize("fault", ["connection", "timeout", "bad_reply", "cut"])
    def test_raises_model_error_when_no_reply_comes(self, ask: Ask, fault: str) -> None:
        client = self.make_client(ModelError("no reply", kind=fault))
        with pytest.raises(ModelError) as caught:
            ask(client, self.question())
        assert caught.value.retryable
        kinds = ("connection", "bad_reply") if fault in ("bad_reply", "cut") else (fault,)
        assert caught.value.kind in kinds
        assert self.sent().count("first-question") <= 1, "the engine does the retrying"

    def test_hangs_up_when_its_stream_is_closed(self) -> None:
        method_of(self.make_client(ANSWER), "stream")
        client = self.make_stalling_client(hung_up := Event())
        pieces = method_of(client, "stream")(self.question())
        next(pieces)
        pieces.close()
        assert hung_up.wait(self.hang_up_seconds)

    @pytest.mark.parametrize("how", ["closed", "cancelled"])
    def test_hangs_up_when_its_async_stream_is_left(self, how: str) -> None:
        method_of(self.make_client(ANSWER), "astream")
        client = self.make_stalling_client(hung_up := Event())

        async def leave() -> bool:
            pieces = method_of(client, "astream")(self.question())
            await anext(pieces)
            if how == "closed":
                await pieces.aclose()
            else:
                with pytest.raises(TimeoutError):
                    async with asyncio.timeout(0.02):
                        async for _ in pieces:
                            pass
            return await asyncio.to_thread(hung_up.wait, self.hang_up_seconds)

        assert asyncio.run(leave())


class ClientContract(RequestChecks, ReplyChecks, FailureChecks):
    """Subclass this as `TestSomething`, set `model`, and write `make_client` and `sent`.

    Each check runs through `generate`, and through each optional method that the client has.
    """
