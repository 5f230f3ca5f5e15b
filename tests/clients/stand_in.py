"""The contract's stand-in for the built-in formats."""

import json

import httpx

from tests.clients.replies import as_chat, as_messages, as_responses
from tests.clients.server import SSE
from turnwheel import Message, ModelError, ModelResponse

RENDERERS = {"responses": as_responses, "completions": as_chat, "messages": as_messages}
WORDS = ModelResponse(Message.assistant("A few words"))


def rendered(request, reply):
    """The bytes of `reply` in the format and the manner that was asked for, and their type."""
    body, events = RENDERERS[request.url.path.rpartition("/")[2]](reply)
    if json.loads(request.content).get("stream"):
        return events, {"content-type": SSE}
    return json.dumps(body).encode(), {"content-type": "application/json"}


def first_words(request):
    """A reply up to the end of its first fragment of text."""
    data, headers = rendered(request, WORDS)
    end = data.index(b"A few")
    return data[: data.index(b"\n\n", end) + 2 if headers["content-type"] == SSE else end], headers


def respond_with(reply, request):
    if not isinstance(reply, ModelError):
        data, headers = rendered(request, reply)
    elif reply.status:
        headers = {"retry-after": str(reply.retry_after)} if reply.retry_after else {}
        return httpx.Response(
            reply.status, json={"error": {"message": reply.message}}, headers=headers
        )
    elif reply.kind == "cut":
        data, headers = first_words(request)
    elif reply.kind == "bad_reply":
        data, headers = b"<html>Sign in</html>", {"content-type": "text/html"}
    else:
        raise (httpx.ReadTimeout if reply.kind == "timeout" else httpx.ReadError)(reply.message)
    return httpx.Response(200, content=data, headers=headers)
