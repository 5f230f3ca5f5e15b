"""An instant model on loopback, in OpenAI's Responses format. It prints its URL.

It parses no JSON, so that it adds as little as it can: the prompt gives the run's length, and
the number of tool results in the request gives the step.
"""

import asyncio
import json
import re
from functools import cache

from tests.bench.work import Work, words

LENGTH = re.compile(rb"(?i)content-length: *(\d+)")
STEPS = re.compile(rb"Finish in (\d+) steps")
RESULT = b'"function_call_output"'
NOT_FOUND = b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n"
USAGE = {
    "input_tokens": 100,
    "input_tokens_details": {"cached_tokens": 0},
    "output_tokens": 10,
    "output_tokens_details": {"reasoning_tokens": 0},
    "total_tokens": 110,
}


def response_of(work, step):
    text, numbers = work.reply(step)
    part = {"type": "output_text", "text": text, "annotations": []}
    message = {"type": "message", "id": f"msg_{step}", "role": "assistant", "content": [part]}
    call = {"type": "function_call", "name": "lookup"}
    calls = [
        call | {"id": f"fc_{n}", "call_id": f"call_{n}", "arguments": json.dumps({"n": n})}
        for n in numbers
    ]
    return {
        "id": f"resp_{step}",
        "object": "response",
        "created_at": 1_700_000_000,
        "model": "bench",
        "status": "completed",
        "output": [item | {"status": "completed"} for item in [message] * bool(text) + calls],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": USAGE,
    }


def events_of(response):
    opening = response | {"status": "in_progress", "output": [], "usage": None}
    yield "created", {"response": opening}
    for index, item in enumerate(response["output"]):
        blank = {"content": []} if item["type"] == "message" else {"arguments": ""}
        added = item | blank | {"status": "in_progress"}
        yield "output_item.added", {"output_index": index, "item": added}
        yield from item_events(item, {"output_index": index, "item_id": item["id"]})
        yield "output_item.done", {"output_index": index, "item": item}
    yield "completed", {"response": response}


def item_events(item, place):
    if item["type"] == "function_call":
        for word in words(item["arguments"]):
            yield "function_call_arguments.delta", place | {"delta": word}
        yield "function_call_arguments.done", place | {"arguments": item["arguments"]}
        return
    part, place = item["content"][0], place | {"content_index": 0}
    yield "content_part.added", place | {"part": part | {"text": ""}}
    for word in words(part["text"]):
        yield "output_text.delta", place | {"delta": word, "logprobs": []}
    yield "output_text.done", place | {"text": part["text"], "logprobs": []}
    yield "content_part.done", place | {"part": part}


@cache
def answer(steps, step, streamed):
    response = response_of(Work(steps=steps, streamed=streamed), step)
    kind, body = "application/json", json.dumps(response)
    if streamed:
        events = [
            {"type": f"response.{name}", "sequence_number": number, **fields}
            for number, (name, fields) in enumerate(events_of(response))
        ]
        kind = "text/event-stream"
        body = "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)
    head = f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head + body).encode()


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.request = transport, bytearray()

    def data_received(self, data):
        request = self.request
        request += data
        if request.startswith(b"GET "):  # phaseo-agent-sdk looks up its model once
            self.transport.write(NOT_FOUND)
            self.transport.close()
            return
        head = request.find(b"\r\n\r\n")
        if head < 0 or len(request) < head + 4 + int(LENGTH.search(request, 0, head)[1]):
            return
        steps, streamed = int(STEPS.search(request)[1]), request.startswith(b"POST /streamed/")
        self.transport.write(answer(steps, request.count(RESULT), streamed))
        self.request = bytearray()


async def serve():
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0)
    print(json.dumps(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"), flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve())
