"""Where requests go and what they carry, checked once when a client is built."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

import httpx
from attrs import field, frozen

from turnwheel import ConfigError
from turnwheel_clients.providers import PROVIDERS, Provider

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"([!-~]([ -~]*[!-~])?)?")
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie")


@frozen
class Endpoint:
    url: httpx.URL = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)

    @property
    def secrets(self) -> tuple[str, ...]:
        return secrets_in(self.headers)


def secrets_in(headers: Mapping[str, str]) -> tuple[str, ...]:
    values = (value for name, value in headers.items() if _SECRET_HEADER.search(name))
    return tuple(value.split()[-1] for value in values if value.strip())


def find_endpoint(
    provider: Provider,
    model: str,
    api_key: str | None,
    base_url: str | None,
    headers: Mapping[str, str],
) -> Endpoint:
    """Arguments win over the environment, and that over the provider's defaults."""
    wire = provider.wire(provider.name, "")
    key = _find_key(provider, model, api_key)
    merged = {
        "content-type": "application/json",
        "accept-encoding": "identity",  # A compressed reply could outgrow the limit unseen.
        "user-agent": "turnwheel",
        **({"authorization": f"Bearer {key}"} if key else {}),
        **wire.headers,
    }
    for name, value in headers.items():
        if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(str(value))):
            raise ConfigError(f"The header {name!r} must be one trimmed line of printable ASCII.")
        merged[name.lower()] = str(value)
    return Endpoint(_find_url(provider, base_url, wire.path), merged)


def maker_of(model: str) -> Provider | None:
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
        if provider.vendor is None and (maker := maker_of(model)):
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
