"""The contract catches clients that each break one rule of the guide."""

import asyncio
import inspect
import json
from functools import partial
from itertools import product

import httpx
import pytest
from attrs import evolve

from tests.clients.server import KEY
from tests.clients.test_contract import ProviderContract, transport_for
from turnwheel import (
    Message,
    ModelDelta,
    ModelError,
    ModelResponse,
    ModelSettings,
    ProviderData,
    UsageSummary,
)
from turnwheel.testing.client_contract import ask_by
from turnwheel_clients import HttpClient


class Mutant:
    """A sound client, with the stages that a mutation replaces."""

    secrets = (KEY,)

    def __init__(self, inner, **stages):
        self.inner, self.kept = inner, []
        vars(self).update({name: partial(stage, self) for name, stage in stages.items()})

    def request(self, request):
        return request

    def response(self, response):
        return response

    def failure(self, error, request):
        raise error

    def serves(self, model):
        return self.inner.serves(model)

    def generate(self, request):
        try:
            return self.response(self.inner.generate(self.request(request)))
        except ModelError as error:
            return self.failure(error, request)


def request(change):
    return {"request": lambda _, r: evolve(r, **change(r))}


def each_message(change):
    return request(lambda r: {"messages": [evolve(m, **change(m)) for m in r.messages]})


def each_call(**changes):
    return each_message(lambda m: {"tool_calls": [evolve(c, **changes) for c in m.tool_calls]})


def each_tool(**changes):
    return request(lambda r: {"tools": [evolve(tool, **changes) for tool in r.tools]})


def without(setting):
    return request(lambda r: {"settings": evolve(r.settings, **{setting: None})})


def body(change):
    """Changes the JSON on its way out."""
    return {"body": change}


def response(change):
    return {"response": lambda _, r: evolve(r, **change(r))}


def reply(change):
    return response(lambda r: {"message": evolve(r.message, **change(r.message))})


def usage(change):
    return response(lambda r: {"usage": evolve(r.usage, **change(r.usage))})


def finish(reason, instead):
    return response(lambda r: {"finish_reason": instead} if r.finish_reason == reason else {})


def error(**changes):
    def failure(_, error, request):
        vars(error).update(changes)
        raise error

    return {"failure": failure}


def raises(make, kind):
    def failure(_, error, request):
        raise make() if error.kind == kind else error

    return {"failure": failure}


def first_seen(field):
    def stage(self, request):
        self.kept.append(getattr(request, field))
        return evolve(request, **{field: self.kept[0]})

    return {"request": stage}


def edits_the_schema(_, request):
    if request.output_schema:
        request.output_schema["additionalProperties"] = False
    return request


def swaps_result_ids(body):
    results = [message for message in body["messages"] if message["role"] == "tool"]
    for result, id in zip(results, [r["tool_call_id"] for r in reversed(results)], strict=True):
        result["tool_call_id"] = id


def roles(names):
    def change(body):
        for message in body["messages"]:
            message["role"] = names.get(message["role"], message["role"])

    return body(change)


def sends_broken_arguments(body):
    for call in (call for message in body["messages"] for call in message.get("tool_calls", ())):
        if call["id"] == "b":
            call["function"]["arguments"] = '{"order'


def remembers_ids(self, request):
    messages = [
        evolve(m, tool_calls=[evolve(c, id=f"call_{n + 1}") for n, c in enumerate(m.tool_calls)])
        if m.tool_calls and m.tool_calls[0].id.startswith("renamed")
        else m
        for m in request.messages
    ]
    return evolve(request, messages=messages)


def accepts_a_cut_stream(self, request):
    text = ""
    try:
        for piece in self.inner.stream(request):
            text += getattr(piece, "text", "")
            yield piece
    except ModelError as error:
        if not text:
            raise error
        yield ModelResponse(Message.assistant(text))


def keeps_its_stream_open(self, request):
    self.kept.append(pieces := self.inner.stream(request))
    yield from iter(partial(next, pieces, None), None)


async def keeps_its_async_stream_open(self, request):
    self.kept.append(pieces := self.inner.astream(request))
    async for piece in pieces:
        yield piece


async def is_bound_to_one_loop(self, request):
    self.kept.append(asyncio.get_running_loop())
    if self.kept[-1] is not self.kept[0]:
        raise RuntimeError("Event loop is closed")
    return self.generate(request)


def closes_once(self):
    if self.kept:
        raise RuntimeError("already closed")
    self.kept.append("closed")


def pieces(change):
    return {"stream": lambda self, r: (new for old in self.inner.stream(r) for new in change(old))}


# Each mutant, under the words in the name of the check that must catch it.
MUTANTS = {
    "whole_conversation": {
        "reverses the conversation": request(lambda r: {"messages": r.messages[::-1]}),
        "drops the instructions": request(lambda r: {"instructions": ""}),
        "sends only the last message": request(lambda r: {"messages": r.messages[-1:]}),
        "repeats a message": request(lambda r: {"messages": [*r.messages, r.messages[0]]}),
    },
    "who_said_what": {
        "sends every role as user": roles({"assistant": "user", "tool": "user", "system": "user"}),
        "swaps the roles": roles({"assistant": "user", "user": "assistant"}),
        "sends instructions as the user": roles({"system": "user"}),
    },
    "ties_its_result": {
        "drops calls": each_message(lambda m: {"tool_calls": ()}),
        "drops arguments": each_call(input={}),
        "drops the names of calls": each_call(name="f"),
        "invents call ids": each_call(id="x"),
        "gives results one id": each_message(lambda m: {"tool_call_id": "idOne"}),
        "swaps result ids": body(swaps_result_ids),
    },
    "call_failed": {"drops the error flag": each_message(lambda m: {"is_error": False})},
    "valid_json": {"sends broken arguments": body(sends_broken_arguments)},
    "schemas": {
        "drops tools": request(lambda r: {"tools": ()}),
        "drops parameters": each_tool(parameters={}),
        "drops descriptions": each_tool(description=""),
        "drops the output schema": request(lambda r: {"output_schema": None}),
    },
    "images_and_files": {
        "drops images": each_message(lambda m: {"images": ()}),
        "drops files": each_message(lambda m: {"files": ()}),
        "drops a result's images": each_message(lambda m: {"images": ()} if m.name else {}),
        "sends only one image": each_message(lambda m: {"images": m.images[:1]}),
        "sends only one file": each_message(lambda m: {"files": m.files[-1:]}),
        "drops the text beside them": each_message(lambda m: {"content": ""} if m.images else {}),
    },
    "each_setting": {
        "drops a required call": request(
            lambda r: {"settings": ModelSettings()} if r.settings.tool_choice == "required" else {}
        ),
        **{
            f"drops {name}": without(name)
            for name in (
                "temperature",
                "top_p",
                "max_tokens",
                "tool_choice",
                "extra",
                "reasoning_effort",
            )
        },
        "takes zero for unset": request(
            lambda r: {"settings": evolve(r.settings, temperature=r.settings.temperature or None)}
        ),
    },
    "prefix": {
        "keeps its prefix": body(lambda b: b.update(model=f"openrouter:{b['model']}")),
        "ignores the model": body(lambda b: b.update(model="default")),
    },
    "neither_context": {
        "sends the context": request(lambda r: {"instructions": f"{r.instructions} {r.context}"}),
        "sends another's data": each_message(
            lambda m: {"content": f"{m.content} {m.provider_data}"}
        ),
    },
    "own_data_back": {
        "sends the provider's old ids": {"request": remembers_ids},
        "never sends its data back": reply(lambda m: {"provider_data": ProviderData("me", "x")}),
    },
    "history_that_changes": {
        f"keeps the first {field}": first_seen(field)
        for field in ("instructions", "tools", "messages")
    },
    "as_it_was": {"edits the request": {"request": edits_the_schema}},
    "text_and_usage": {
        "mangles text": reply(lambda m: {"content": m.content.encode("ascii", "ignore").decode()}),
        "reports no usage": response(lambda r: {"usage": UsageSummary()}),
        "calls an unknown cost zero": usage(lambda u: {"cost": 0.0}),
        "keeps data that is not JSON": reply(lambda m: {"provider_data": ProviderData("me", b"x")}),
        "streams no response": pieces(lambda p: [p] if isinstance(p, ModelDelta) else []),
        "streams text twice": pieces(lambda p: [p, p] if isinstance(p, ModelDelta) else [p]),
    },
    "cached_tokens": {
        "leaves cached tokens out": usage(
            lambda u: {"input_tokens": u.input_tokens - u.cached_tokens}
        )
    },
    "calls_in_order": {
        "reverses calls": reply(lambda m: {"tool_calls": m.tool_calls[::-1]}),
        "keeps one call": reply(lambda m: {"tool_calls": m.tool_calls[:1]}),
    },
    "arguments_as_text": {
        "empties broken arguments": reply(
            lambda m: {"tool_calls": [evolve(call, input={}) for call in m.tool_calls]}
        )
    },
    "as_length": {
        "hides a cut-off": finish("length", "stop"),
        "hides cut-off calls": response(
            lambda r: {"finish_reason": "tool_calls"} if r.message.tool_calls else {}
        ),
    },
    "no_answer": {f"hides {why}": finish(why, "stop") for why in ("refusal", "content_filter")},
    "agree": {"drops text beside calls": reply(lambda m: {"content": ""} if m.tool_calls else {})},
    "event_loops": {"serves one loop": {"agenerate": is_bound_to_one_loop}},
    "no_other_plugins": {"claims every model": {"serves": lambda *_: True}},
    "closed_twice": {"closes once": {"close": closes_once}},
    "without_secrets": {
        "retries by itself": {"failure": lambda self, _, r: self.inner.generate(r)},
        "calls every error transient": error(retryable=True),
        "names no kind": error(kind="model_error"),
        "drops the status": error(status=None),
        "drops retry_after": error(retry_after=None),
        "quotes its key": raises(
            lambda: ModelError(f"provider-message {KEY}", kind="server", status=503), "server"
        ),
    },
    "no_reply_comes": {
        "leaks connection errors": raises(lambda: httpx.ReadError("reset"), "connection"),
        "leaks timeouts": raises(lambda: httpx.ReadTimeout("slow"), "timeout"),
        "leaks parse errors": raises(lambda: KeyError("choices"), "bad_reply"),
        "accepts a cut stream": {"stream": accepts_a_cut_stream},
    },
    "stream_is_closed": {"keeps a stream open": {"stream": keeps_its_stream_open}},
    "stream_is_left": {"keeps an async stream open": {"astream": keeps_its_async_stream_open}},
}


class MutantContract(ProviderContract):
    model = "openrouter:some-model"
    unsupported = ("pause_turn",)

    def __init__(self, server, stages):
        self.server, self.stages = server, dict(stages)
        self.change_body = self.stages.pop("body", lambda body: None)

    def make_client(self, reply):
        self.bodies = []
        transport = transport_for(reply, self.bodies)

        def handle(request):
            self.change_body(body := json.loads(request.content))
            return transport.handle_request(httpx.Request("POST", request.url, json=body))

        http = httpx.Client(transport=httpx.MockTransport(handle), trust_env=False)
        inner = HttpClient("openrouter", api_key=KEY, base_url=self.server.url, http_client=http)
        return Mutant(inner, **self.stages)

    def make_stalling_client(self, hung_up):
        return Mutant(super().make_stalling_client(hung_up), **self.stages)


def failures(contract, words):
    """Runs the one check with these words in its name, in every case that pytest would."""
    (check,) = [getattr(contract, n) for n in dir(contract) if n.startswith("test") and words in n]
    axes = []
    for mark in getattr(check, "pytestmark", ()):
        names, rows = mark.args
        axes.append(
            [
                {names: r} if isinstance(names, str) else dict(zip(names, r, strict=True))
                for r in rows
            ]
        )
    if "ask" in inspect.signature(check).parameters:
        axes.append([{"ask": partial(ask_by, how)} for how in ("generate", "agenerate", "stream")])
    for parts in product(*axes):
        try:
            check(**{name: value for part in parts for name, value in part.items()})
        except pytest.skip.Exception:
            pass
        except (Exception, pytest.fail.Exception) as failure:
            yield failure


@pytest.mark.parametrize(
    ("words", "stages"),
    [
        pytest.param(w, stages, id=name)
        for w, kind in MUTANTS.items()
        for name, stages in kind.items()
    ],
)
def test_a_broken_client_is_caught(words, stages, server):
    contract = MutantContract(server, stages)
    contract.hang_up_seconds = 0.05
    assert next(failures(contract, words), None)


@pytest.mark.parametrize("words", MUTANTS)
def test_the_same_client_passes_unbroken(words, server):
    streams = {
        name: lambda self, r, name=name: getattr(self.inner, name)(r)
        for name in ("stream", "astream")
    }
    assert not list(failures(MutantContract(server, streams), words))


def test_every_check_has_a_mutant():
    checks = [name for name in dir(ProviderContract) if name.startswith("test")]
    assert [name for name in checks if not any(words in name for words in MUTANTS)] == []
