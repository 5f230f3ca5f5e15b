"""The built-in providers, one row each. A row is also its plugin's entry point."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING

from attrs import frozen

from turnwheel import File, Image
from turnwheel_clients.formats.chat import Chat, Dialect
from turnwheel_clients.formats.messages import Messages
from turnwheel_clients.formats.phaseo import Phaseo
from turnwheel_clients.formats.responses import Responses
from turnwheel_clients.formats.wire import Wire

if TYPE_CHECKING:
    from turnwheel_clients.transport.client import HttpClient


@frozen
class Provider:
    """A service. It reads `{env}_API_KEY` and `{env}_BASE_URL`.

    `vendor` is its name in the table of prices, and before the slash in the Gateway's model names.
    """

    name: str
    env: str
    base_url: str
    wire: Callable[[str, str], Wire]
    needs_key: bool = True
    vendor: str | None = None

    def __call__(self, model: str) -> HttpClient:
        from turnwheel_clients.transport.client import HttpClient

        return HttpClient(self.name, model)


def plugin_of(model: str) -> str | None:
    """The installed plugin that a model string names. The `llama3` of `llama3:8b` is none."""
    name, colon, _ = model.partition(":")
    return name if colon and name in _plugin_names() else None


@cache
def _plugin_names() -> set[str]:
    from importlib.metadata import entry_points

    return entry_points(group="turnwheel.clients").names


def _chat(dialect: Dialect) -> Callable[[str, str], Wire]:
    return partial(Chat, dialect=dialect)


phaseo = Provider("phaseo", "PHASEO", "https://api.phaseo.app/v1", Phaseo)
openai = Provider("openai", "OPENAI", "https://api.openai.com/v1", Responses, vendor="openai")
anthropic = Provider(
    "anthropic", "ANTHROPIC", "https://api.anthropic.com", Messages, vendor="anthropic"
)
openai_chat = Provider(
    "openai-chat",
    "OPENAI",
    "https://api.openai.com/v1",
    _chat(Dialect(has_openai_fields=True, pdf_part="file")),
    vendor="openai",
)
openrouter = Provider(
    "openrouter",
    "OPENROUTER",
    "https://openrouter.ai/api/v1",
    _chat(
        Dialect(
            nests_effort=True, pdf_part="file", fetches=(Image, File), passes_cache_control=True
        )
    ),
)
deepseek = Provider(
    "deepseek",
    "DEEPSEEK",
    "https://api.deepseek.com",
    _chat(
        Dialect(
            output="json_object",
            replays_reasoning=True,
            no_thinking={"thinking": {"type": "disabled"}},
        )
    ),
    vendor="deepseek",
)
gemini = Provider(
    "gemini",
    "GEMINI",
    "https://generativelanguage.googleapis.com/v1beta/openai",
    # Google's stand-in signature, for calls that another model made.
    _chat(
        Dialect(
            unsigned={"google": {"thought_signature": "skip_thought_signature_validator"}},
            pdf_part="image_url",
        )
    ),
    vendor="google",
)
ollama = Provider(
    "ollama",
    "OLLAMA",
    "http://localhost:11434/v1",
    _chat(Dialect(output="grammar", fetches=())),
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
