"""Replies as each provider would send them, and ways to ask for one."""

import asyncio
import json
from pathlib import Path

import httpx

from tests.clients.server import KEY, SSE, respond, stream
from turnwheel import Message, ModelRequest, ModelResponse, ToolCall, UsageSummary
from turnwheel_clients import HttpClient

RECORDED = Path(__file__).with_name("recorded")
FORMATS = {"responses": "phaseo", "chat": "llamacpp", "messages": "anthropic"}
HELLO = (Message.user("Hello"),)
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "OPAQUE"}
PART = {"type": "output_text", "text": "Checking", "annotations": [], "logprobs": []}
ARGUMENTS = '{"order":"A-1"}'
OPENAI_ITEMS = [
    REASONING,
    {
        "type": "message",
        "role": "assistant",
        "id": "msg_1",
        "status": "completed",
        "phase": "commentary",
        "content": [PART],
    },
    {
        "type": "function_call",
        "id": "fc_1",
        "call_id": "c1",
        "name": "refund",
        "arguments": ARGUMENTS,
    },
]


def sse(*events):
    """Events are dicts, `(name, dict)` pairs or raw text."""
    frames = []
    for event in events:
        name, data = event if isinstance(event, tuple) else (None, event)
        text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
        frames.append((f"event: {name}\n" if name else "") + f"data: {text}\n\n")
    return "".join(frames).encode()


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def arguments(call):
    return call.input if isinstance(call.input, str) else json.dumps(call.input)


def as_responses(reply):
    message, output, events = reply.message, [], []
    if message.content:
        part = {"type": "output_text", "text": message.content}
        if reply.finish_reason == "refusal":
            part = {"type": "refusal", "refusal": message.content}
        output.append({"type": "message", "content": [part]})
        events += [
            {"type": "response.output_text.delta", "delta": t} for t in halves(message.content)
        ]
    for call in message.tool_calls:
        fields = {"call_id": call.id, "name": call.name, "arguments": arguments(call)}
        output.append({"type": "function_call", **fields})
    usage = {"input_tokens": reply.usage.input_tokens, "output_tokens": reply.usage.output_tokens}
    usage["input_tokens_details"] = {"cached_tokens": reply.usage.cached_tokens}
    status = "incomplete" if reply.finish_reason in ("length", "content_filter") else "completed"
    body = {"status": status, "output": output, "usage": usage}
    if reply.finish_reason == "content_filter":
        body["incomplete_details"] = {"reason": "content_filter"}
    return body, sse(*events, {"type": f"response.{status}", "response": body})


def as_chat(reply):
    calls = [
        {"index": i, "id": c.id, "function": {"name": c.name, "arguments": arguments(c)}}
        for i, c in enumerate(reply.message.tool_calls)
    ]
    usage = {
        "prompt_tokens": reply.usage.input_tokens,
        "completion_tokens": reply.usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.usage.cached_tokens},
    }
    field = "refusal" if reply.finish_reason == "refusal" else "content"
    message = {field: reply.message.content or None, "tool_calls": calls}
    body = {"choices": [{"message": message, "finish_reason": reply.finish_reason}], "usage": usage}
    events = [delta(**{field: text}) for text in halves(reply.message.content)]
    events += [delta(tool_calls=calls), delta(reply.finish_reason or "stop")]
    return body, sse(*events, {"choices": [], "usage": usage}, "[DONE]")


def as_messages(reply):
    message = reply.message
    blocks = [{"type": "text", "text": message.content}] if message.content else []
    blocks += [
        {"type": "tool_use", "id": c.id, "name": c.name, "input": c.input}
        for c in message.tool_calls
    ]
    usage = {
        "input_tokens": reply.usage.input_tokens - reply.usage.cached_tokens,
        "cache_read_input_tokens": reply.usage.cached_tokens,
        "output_tokens": reply.usage.output_tokens,
    }
    reasons = {"length": "max_tokens", "refusal": "refusal", "pause_turn": "pause_turn"}
    reason = reasons.get(reply.finish_reason, "end_turn")
    body = {"content": blocks, "stop_reason": reason, "usage": usage}
    return body, messages_stream(body)


def messages_stream(body):
    events = [{"type": "message_start", "message": {"usage": body.get("usage")}}, {"type": "ping"}]
    for index, block in enumerate(body["content"]):
        start, deltas = dict(block), []
        for field in {"text", "thinking", "signature"} & block.keys():
            start[field] = ""
            deltas += [{"type": f"{field}_delta", field: text} for text in halves(block[field])]
        if "input" in block:
            start["input"], pieces = (
                {},
                halves(arguments(ToolCall("", "", block["input"] or ""))),
            )
            deltas += [{"type": "input_json_delta", "partial_json": text} for text in pieces]
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
    events.append({"type": "message_delta", "delta": {"stop_reason": body.get("stop_reason")}})
    return sse(*[(event["type"], event) for event in [*events, {"type": "message_stop"}]])


def answer(reply):
    """A server action that gives `reply` in the format, and the manner, that was asked for."""
    if isinstance(reply, str):
        reply = ModelResponse(Message.assistant(reply), UsageSummary(3, 2))

    def act(sock, request):
        renderers = {"responses": as_responses, "completions": as_chat, "messages": as_messages}
        body, events = renderers[request.path.partition("?")[0].rpartition("/")[2]](reply)
        (stream(events) if request.body.get("stream") else respond(body))(sock, request)

    return act


def ask(client, method="generate", request=None):
    """Every piece that the client gives; the response is the last."""
    request = request or ModelRequest("agent", "m", messages=HELLO)

    async def collect():
        if method == "agenerate":
            return [await client.agenerate(request)]
        return [piece async for piece in client.astream(request)]

    if method.startswith("a"):
        return asyncio.run(collect())
    return list(client.stream(request)) if method == "stream" else [client.generate(request)]


def mocked(provider, handle):
    http = httpx.Client(transport=httpx.MockTransport(handle), trust_env=False)
    return HttpClient(provider, api_key=KEY, base_url="http://127.0.0.1/v1", http_client=http)


def read(provider, reply, status=200, headers=None, **request):
    """The response made of a JSON reply, or of the bytes of a stream."""
    if isinstance(reply, bytes):
        sent = httpx.Response(status, content=reply, headers={"content-type": SSE})
    else:
        sent = httpx.Response(status, json=reply, headers=headers)
    request = ModelRequest("agent", **{"model": "m", "messages": HELLO, **request})
    method = "stream" if isinstance(reply, bytes) else "generate"
    return ask(mocked(provider, lambda _: sent), method, request)[-1]


def body_for(provider, method="generate", **request):
    """The JSON that a request becomes."""
    bodies = []

    def handle(sent):
        bodies.append(json.loads(sent.content))
        reply = {"output": [], "content": [], "choices": [{"message": {}}]}
        return httpx.Response(200, json=reply)

    request = ModelRequest("agent", **{"model": "m", "messages": HELLO, **request})
    ask(mocked(provider, handle), method, request)
    return bodies[0]
