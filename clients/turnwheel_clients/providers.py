"""The built-in providers, one row each, and the client that is set up from a row."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name
from typing import Any, Self

import httpx
from attrs import frozen

from turnwheel import ConfigError
from turnwheel_clients.formats.wire import Wire
from turnwheel_clients.prices import PriceList
from turnwheel_clients.transport.client import Transport
from turnwheel_clients.transport.connections import Connections

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"([!-~]([ -~]*[!-~])?)?")


@frozen
class Provider:
    """A service, and its plugin's entry point. It reads `{env}_API_KEY` and `{env}_BASE_URL`.

    `vendor` is its name in the table of prices, and before the slash in the Gateway's model names.
    """

    name: str
    env: str
    base_url: str
    format: str = "chat:Chat"  # This is a name, so that a process loads only the formats it uses.
    needs_key: bool = True
    vendor: str | None = None

    def __call__(self, model: str) -> HttpClient:
        return HttpClient(self.name, model)

    def wire_for(self, model: str, tenant: str = "") -> Wire:
        kind: type[Wire] = resolve_name(f"turnwheel_clients.formats.{self.format}")
        return kind(self.name, model.removeprefix(f"{self.name}:"), tenant)


phaseo = Provider("phaseo", "PHASEO", "https://api.phaseo.app/v1", "responses:Phaseo")
openai = Provider(
    "openai", "OPENAI", "https://api.openai.com/v1", "responses:Responses", vendor="openai"
)
anthropic = Provider(
    "anthropic", "ANTHROPIC", "https://api.anthropic.com", "messages:Messages", vendor="anthropic"
)
openai_chat = Provider("openai-chat", "OPENAI", "https://api.openai.com/v1", vendor="openai")
openrouter = Provider("openrouter", "OPENROUTER", "https://openrouter.ai/api/v1")
deepseek = Provider("deepseek", "DEEPSEEK", "https://api.deepseek.com", vendor="deepseek")
gemini = Provider(
    "gemini", "GEMINI", "https://generativelanguage.googleapis.com/v1beta/openai", vendor="google"
)
ollama = Provider("ollama", "OLLAMA", "http://localhost:11434/v1", needs_key=False)
vllm = Provider("vllm", "VLLM", "http://localhost:8000/v1", needs_key=False)
llamacpp = Provider("llamacpp", "LLAMACPP", "http://localhost:8080/v1", needs_key=False)

PROVIDERS = {row.name: row for row in list(globals().values()) if isinstance(row, Provider)}


class HttpClient(Transport):
    """A client for a built-in provider, named as its plugin is: `HttpClient("anthropic")`.

    `api_key` and `base_url` default to the provider's environment variables; `api_key=""` sends
    no key. `auth` takes the place of a key, for credentials that rotate. `timeout` is the longest
    silence, in seconds. `model` serves requests that name none.
    """

    def __init__(
        self,
        provider: str,
        model: str = "",
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | httpx.Timeout | None = None,
        http_client: httpx.Client | None = None,
        async_http_client: httpx.AsyncClient | None = None,
        auth: httpx.Auth | None = None,
    ) -> None:
        _check_options(provider, timeout, http_client, async_http_client, auth)
        row, limits = PROVIDERS[provider], None if timeout is None else httpx.Timeout(timeout)
        wire = row.wire_for("")
        key = _find_key(row, model, (api_key or "") if auth else api_key)
        url, sent = _find_url(row, base_url, wire.path), _headers(key, wire, headers or {})
        connections = Connections(url, sent, limits, auth, http_client, async_http_client)
        prices = PriceList(row.vendor, str(url)) if row.needs_key else PriceList()
        super().__init__(provider, model, row.wire_for, connections, prices)
        self._is_at_maker = bool(row.vendor) and str(url).startswith(row.base_url)

    def serves(self, model: str, /) -> bool:
        """False for a model of another plugin."""
        if plugin := plugin_of(model):
            return plugin == self.provider
        return not (self._is_at_maker and _maker_of(model))


class GatewayAgentClient(HttpClient):
    """A client for the Phaseo Gateway. It takes the options of `HttpClient`."""

    def __init__(self, model: str = "", **options: Any) -> None:
        super().__init__("phaseo", model, **options)

    @classmethod
    def from_env(cls, model: str = "") -> Self:
        """A client set up by `PHASEO_API_KEY` and `PHASEO_BASE_URL`."""
        return cls(model)


def create_gateway_agent_client(model: str = "", **options: Any) -> GatewayAgentClient:
    return GatewayAgentClient(model, **options)


def _check_options(
    provider: str, timeout: object, client: object, async_client: object, auth: object
) -> None:
    if provider not in PROVIDERS:
        raise ConfigError(f"No provider is named {provider!r}. Use one of: {', '.join(PROVIDERS)}.")
    is_duration = isinstance(timeout, int | float) and 0 < timeout < 1e9
    if not (is_duration or isinstance(timeout, httpx.Timeout | None)):
        raise ConfigError("timeout must be a positive number of seconds or an httpx.Timeout.")
    if not isinstance(client, httpx.Client | None):
        raise ConfigError("http_client must be an httpx.Client. See also async_http_client.")
    if not isinstance(async_client, httpx.AsyncClient | None):
        raise ConfigError("async_http_client must be an httpx.AsyncClient.")
    if not isinstance(auth, httpx.Auth | None):
        raise ConfigError("auth must be an httpx.Auth. Pass a fixed key as api_key.")


def plugin_of(model: str) -> str | None:
    """The installed plugin that a model string names. The `llama3` of `llama3:8b` is none."""
    name, colon, _ = model.partition(":")
    return name if colon and name in _plugin_names() else None


@cache
def _plugin_names() -> set[str]:
    from importlib.metadata import entry_points

    return entry_points(group="turnwheel.clients").names


def _headers(key: str, wire: Wire, given: Mapping[str, str]) -> dict[str, str]:
    merged = {
        "content-type": "application/json",
        "accept-encoding": "identity",  # A compressed reply could outgrow the limit unseen.
        "user-agent": "turnwheel",
        **({"authorization": f"Bearer {key}"} if key else {}),
        **wire.headers,
    }
    for name, value in given.items():
        if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(str(value))):
            raise ConfigError(f"The header {name!r} must be one trimmed line of printable ASCII.")
        merged[name.lower()] = str(value)
    return merged


def _maker_of(model: str) -> Provider | None:
    """The provider that makes a model with a gateway's name, such as `openai/gpt-5-nano`."""
    return next((p for p in PROVIDERS.values() if model.startswith(f"{p.vendor}/")), None)


def _trimmed(text: str) -> str:
    """Without what an editor or a `.env` file leaves around a value."""
    return text.strip(" \t\r\n\ufeff")


def _find_key(provider: Provider, model: str, api_key: str | None) -> str:
    variable = f"{provider.env}_API_KEY"
    key = _trimmed(os.environ.get(variable, "") if api_key is None else api_key)
    if not key and api_key is None and provider.needs_key:
        advice = f"The {provider.name} client needs a key. Set {variable}."
        if provider.vendor is None and (maker := _maker_of(model)):
            name = model.partition("/")[2]
            name = name.replace(".", "-") if maker.name == "anthropic" else name
            advice += f" To use {maker.env}_API_KEY instead, name the model {maker.name}:{name}."
        raise ConfigError(advice)
    if not _HEADER_VALUE.fullmatch(key):
        source = variable if api_key is None else "api_key"
        raise ConfigError(f"{source} holds a line break or a character that no key has.")
    return key


def _find_url(provider: Provider, base_url: str | None, path: str) -> httpx.URL:
    source = "base_url" if base_url else f"{provider.env}_BASE_URL"
    text = _trimmed(base_url or os.environ.get(source, "")) or provider.base_url
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, ValueError):
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 2**16:
        raise ConfigError(f"{source} must be an http or https URL, such as {provider.base_url}.")
    if url.userinfo:
        raise ConfigError(f"{source} holds credentials. Pass them as the key or as a header.")
    base = url.path.rstrip("/")
    if path.startswith("/v1/"):
        base = base.removesuffix("/v1")  # The other formats' base URLs end in it.
    return url.copy_with(path=base + path)
