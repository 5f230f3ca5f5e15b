"""A client for Ollama's own `/api/chat`, which takes options such as `num_ctx` per request."""

import os
from typing import Any

import httpx

from turnwheel import Message, ModelError, ModelRequest, ModelResponse, ToolCall, UsageSummary

KINDS = {401: "auth", 403: "auth", 429: "rate_limit"}


class OllamaNativeClient:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def generate(self, request: ModelRequest, /) -> ModelResponse:
        try:
            response = self._http.post("/api/chat", json=to_body(request))
        except httpx.TimeoutException as error:
            raise ModelError("Ollama did not answer in time.", kind="timeout") from error
        except httpx.TransportError as error:
            raise ModelError(f"Cannot reach Ollama: {error}", kind="connection") from error
        if not response.is_success:
            raise to_error(response)
        try:
            return to_response(response.json())
        except (ValueError, LookupError, TypeError) as error:
            raise ModelError(f"Cannot read Ollama's reply: {error}", kind="bad_reply") from error

    def close(self) -> None:
        self._http.close()


def open_client(name: str) -> OllamaNativeClient:
    """The entry point. Each request names its model, so `name` is not needed here."""
    url = os.environ.get("OLLAMA_NATIVE_URL", "http://localhost:11434")
    return OllamaNativeClient(httpx.Client(base_url=url, timeout=600))


def to_body(request: ModelRequest) -> dict[str, Any]:
    settings = request.settings
    if settings.tool_choice not in (None, "auto"):
        raise refusal("Ollama has no tool_choice.")
    effort = settings.reasoning_effort
    options = {
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "num_predict": settings.max_tokens,
        **(settings.extra or {}),
    }
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    functions = [
        {"name": tool.id, "description": tool.description, "parameters": tool.parameters}
        for tool in request.tools
    ]
    return {
        "model": request.model.removeprefix("ollama-native:"),
        "messages": system + [to_message(message) for message in request.messages],
        "tools": [{"type": "function", "function": function} for function in functions],
        "options": {name: value for name, value in options.items() if value is not None},
        "stream": False,
        **({"think": False if effort == "none" else effort} if effort else {}),
        **({"format": request.output_schema} if request.output_schema else {}),
    }


def to_message(message: Message) -> dict[str, Any]:
    if message.files or not all(image.url.startswith("data:") for image in message.images):
        raise refusal("Ollama takes no files, and images only as data.")
    functions = [
        # The input of a broken call is text, which the server would refuse.
        {"name": call.name, "arguments": call.input if isinstance(call.input, dict) else {}}
        for call in message.tool_calls
    ]
    return {
        "role": message.role,
        "content": f"Error: {message.content}" if message.is_error else message.content,
        "images": [image.url.partition(",")[2] for image in message.images],
        "tool_calls": [{"function": function} for function in functions],
        "tool_name": message.name or "",
    }


def refusal(why: str) -> ModelError:
    return ModelError(why, kind="bad_request", retryable=False)


def to_error(response: httpx.Response) -> ModelError:
    status, wait = response.status_code, response.headers.get("retry-after", "")
    kind = KINDS.get(status, "server" if status >= 500 else "bad_request")
    return ModelError(
        f"Ollama answered {status}: {response.text[:500]}",
        kind=kind,
        status=status,
        retryable=kind in ("rate_limit", "server"),
        retry_after=int(wait) if wait.isdecimal() else None,
    )


def to_response(reply: dict[str, Any]) -> ModelResponse:
    functions = [call["function"] for call in reply["message"].get("tool_calls") or ()]
    # The engine gives an id to each call that has none.
    calls = [ToolCall("", function["name"], function["arguments"]) for function in functions]
    input, output = reply.get("prompt_eval_count", 0), reply.get("eval_count", 0)
    return ModelResponse(
        Message.assistant(reply["message"]["content"], calls),
        UsageSummary(input, output, total_tokens=input + output),
        provider="ollama",
        model=reply.get("model"),
        finish_reason=reply.get("done_reason"),
    )
