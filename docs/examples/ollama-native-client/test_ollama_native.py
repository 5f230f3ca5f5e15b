import httpx
from turnwheel_ollama_native import OllamaNativeClient

from turnwheel import ModelError
from turnwheel.testing import ClientContract


class TestOllamaNative(ClientContract):
    model = "ollama-native:llama3:8b"

    def make_client(self, reply):
        self.bodies = []

        def handle(request):
            self.bodies.append(request.content.decode())
            if isinstance(reply, ModelError):
                return httpx.Response(reply.status, json={"error": reply.message})
            return httpx.Response(200, json=as_ollama_reply(reply))

        http = httpx.Client(base_url="http://localhost", transport=httpx.MockTransport(handle))
        return OllamaNativeClient(http)

    def sent(self):
        return "".join(self.bodies)


def as_ollama_reply(reply):
    calls = [{"function": {"name": c.name, "arguments": c.input}} for c in reply.message.tool_calls]
    return {
        "message": {"role": "assistant", "content": reply.message.content, "tool_calls": calls},
        "done_reason": "length" if reply.finish_reason == "length" else "stop",
        "prompt_eval_count": reply.usage.input_tokens,
        "eval_count": reply.usage.output_tokens,
    }
