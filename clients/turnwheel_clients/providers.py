"""The built-in providers, one row each. A row is also its plugin's entry point."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from attrs import frozen

from turnwheel_clients.formats.chat import Chat, Dialect
from turnwheel_clients.formats.messages import Messages
from turnwheel_clients.formats.phaseo import Phaseo
from turnwheel_clients.formats.responses import Responses
from turnwheel_clients.formats.wire import Wire

if TYPE_CHECKING:
    from turnwheel_clients.transport.client import HttpClient


@frozen
class Provider:
    """A service. It reads `{env}_API_KEY` and `{env}_BASE_URL`."""

    name: str
    env: str
    base_url: str
    wire: Callable[[str, str], Wire]
    needs_key: bool = True

    def __call__(self, model: str) -> HttpClient:
        from turnwheel_clients.transport.client import HttpClient

        return HttpClient(self.name, model)


def _chat(dialect: Dialect) -> Callable[[str, str], Wire]:
    return partial(Chat, dialect=dialect)


phaseo = Provider("phaseo", "PHASEO", "https://api.phaseo.app/v1", Phaseo)
openai = Provider("openai", "OPENAI", "https://api.openai.com/v1", Responses)
anthropic = Provider("anthropic", "ANTHROPIC", "https://api.anthropic.com", Messages)
openai_chat = Provider(
    "openai-chat",
    "OPENAI",
    "https://api.openai.com/v1",
    _chat(Dialect(token_limit="max_completion_tokens", always={"store": False})),
)
openrouter = Provider("openrouter", "OPENROUTER", "https://openrouter.ai/api/v1", _chat(Dialect()))
deepseek = Provider(
    "deepseek",
    "DEEPSEEK",
    "https://api.deepseek.com",
    _chat(
        Dialect(
            output="json_object",
            replays_reasoning=True,
            when_forced={"thinking": {"type": "disabled"}},
        )
    ),
)
gemini = Provider(
    "gemini",
    "GEMINI",
    "https://generativelanguage.googleapis.com/v1beta/openai",
    # Google's stand-in signature, for calls that another model made.
    _chat(Dialect(unsigned={"google": {"thought_signature": "skip_thought_signature_validator"}})),
)
ollama = Provider(
    "ollama",
    "OLLAMA",
    "http://localhost:11434/v1",
    _chat(Dialect(output="grammar")),
    needs_key=False,
)
vllm = Provider(
    "vllm",
    "VLLM",
    "http://localhost:8000/v1",
    _chat(Dialect(output="grammar")),
    needs_key=False,
)
llamacpp = Provider(
    "llamacpp",
    "LLAMACPP",
    "http://localhost:8080/v1",
    _chat(Dialect(output="grammar", names_tool=False)),
    needs_key=False,
)

PROVIDERS = {row.name: row for row in list(globals().values()) if isinstance(row, Provider)}
