import httpx
from turnwheel_ollama_native import OllamaNativeClient

from turnwheel import ModelError
from turnwheel.testing import ClientContract


class TestOllamaNative(ClientContract):
    model = "ollama-native:llama3:8b"
    unsupported = ("refusal", "content_filter", "pause_turn", "cached_tokens", "broken_arguments")

    def make_client(self, reply):
        self.bodies = []

        def handle(request):
            self.bodies.append(request.content.decode())
            if isinstance(reply, ModelError):
                return fail(reply)
            return httpx.Response(200, json=as_ollama_reply(reply))

        http = httpx.Client(base_url="http://localhost", transport=httpx.MockTransport(handle))
        return OllamaNativeClient(http)

    def sent(self):
        return "".join(self.bodies)


def fail(error):
    if error.status:
        headers = {"retry-after": str(error.retry_after)} if error.retry_after else {}
        return httpx.Response(error.status, json={"error": error.message}, headers=headers)
    if error.kind in ("bad_reply", "cut"):
        return httpx.Response(200, text='{"message": {' if error.kind == "cut" else "<html>")
    raise (httpx.ReadTimeout if error.kind == "timeout" else httpx.ReadError)(error.message)


def as_ollama_reply(reply):
    calls = [{"function": {"name": c.name, "arguments": c.input}} for c in reply.message.tool_calls]
    return {
        "message": {"role": "assistant", "content": reply.message.content, "tool_calls": calls},
        "done_reason": "length" if reply.finish_reason == "length" else "stop",
        "prompt_eval_count": reply.usage.input_tokens,
        "eval_count": reply.usage.output_tokens,
    }
