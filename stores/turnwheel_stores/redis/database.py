"""One Redis database: its checks at open, and script calls that outlast a lost connection."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from turnwheel import ConfigError
from turnwheel_stores import _remote
from turnwheel_stores._listener import Listener, Receive
from turnwheel_stores.redis import notifications

FORMAT = 2  # It only adds keys to format 1, so a migration just raises the number.

_FORMAT_KEY = "turnwheel:format"
_RAISE_FORMAT = """
    local found = tonumber(redis.call('GET', KEYS[1]) or 0)
    if found < tonumber(ARGV[1]) then redis.call('SET', KEYS[1], ARGV[1]) end"""
# With these values, Redis keeps every write. The volatile policies evict only keys that
# expire, and the store has none.
_SAFE_SETTINGS = {
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
    "maxmemory-policy": "noeviction",
}
_HARMLESS_PREFIX = "volatile-"


class Database:
    """Calls store.lua, on connections that belong to this process."""

    def __init__(self, url: str, *, create: bool, retry_seconds: float) -> None:
        bad_values = redis.ResponseError, redis.DataError
        self._server = _remote.Server(url, redis.RedisError, _transient, bad_values, retry_seconds)
        url, accepts_loss = _split_url(url)
        connect = partial(_client, url)
        self._shared, self._reserved = _remote.PerProcess(connect), _remote.PerProcess(connect)
        self._send = partial(notifications.send, self._shared)
        link = partial(notifications.Link, connect)
        self._listener = _remote.PerProcess(partial(Listener, link, self._send))
        try:
            with connect() as client:
                self._number = int(client.connection_pool.connection_kwargs.get("db", 0))
                if not accepts_loss:
                    self._server.call(lambda: self._check_settings(client), retry=False)
                found = self._server.call(lambda: _set_up(client, create), retry=False)
                source = files(__package__).joinpath("store.lua").read_bytes()
                self._script = client.register_script(source)
        except ConfigError:
            raise
        except (TypeError, ValueError):
            raise _remote.bad_url() from None
        self._server.check_format(found, FORMAT)

    def call(self, *arguments: str | bytes | float, urgent: bool = False) -> Any:
        """Run one operation. Urgent ones have their own pool, so that a busy one causes no wait."""
        client = (self._reserved if urgent else self._shared).get()

        def run() -> Any:
            try:
                return self._script(args=arguments, client=client)
            except redis.ResponseError as error:
                if _is_demoted(error):  # A new connection finds the new primary at the same name.
                    client.connection_pool.disconnect(inuse_connections=False)
                raise

        return self._server.call(run)

    def publish(self, topic: str, data: bytes) -> None:
        self._send(notifications.channel_of(self._number, topic), data)

    def subscribe(self, topic: str, receive: Receive) -> Callable[[], None]:
        channel = notifications.channel_of(self._number, topic)
        return self._listener.get().subscribe(channel, receive)

    def close(self) -> None:
        self._listener.close()
        self._shared.close()
        self._reserved.close()

    def _check_settings(self, client: redis.Redis) -> None:
        """Refuse a server that can forget a commit."""
        wanted = ", ".join(f"`{name} {value}`" for name, value in _SAFE_SETTINGS.items())
        try:
            found: dict[Any, Any] = {}
            for name in _SAFE_SETTINGS:
                found.update(client.config_get(name))
        except redis.ResponseError:  # Managed servers often forbid CONFIG.
            found = {}
        unsafe = [
            f"`{name} {value}`"
            for name, value in found.items()
            if value != _SAFE_SETTINGS[name] and not value.startswith(_HARMLESS_PREFIX)
        ]
        if unsafe:
            problem = f"has {' and '.join(unsafe)}, so it can forget commits"
        elif len(found) < len(_SAFE_SETTINGS):
            problem = "does not show its settings to CONFIG GET, so it may forget commits"
        else:
            return
        raise ConfigError(
            f"{self._server.name} {problem}, and a tool call could then run twice. It needs"
            f" {wanted}. To use it as it is, add `?accept_loss=true` to the URL."
        )


def _split_url(url: str) -> tuple[str, bool]:
    """The URL without the store's own option, and whether that option accepts loss."""
    parts = urlsplit(url)
    if not re.fullmatch(r"/?[0-9]*", parts.path):  # Otherwise redis-py would use database 0.
        raise _remote.bad_url()
    options = dict(parse_qsl(parts.query))
    for name in ("decode_responses", "encoding"):  # An app's URL may set these for its own use.
        options.pop(name, None)
    accepts_loss = options.pop("accept_loss", "").lower() in ("true", "yes", "1")
    return f"{url.partition('?')[0]}?{urlencode(options)}", accepts_loss


def _client(url: str) -> redis.Redis:
    return redis.Redis.from_url(
        url,
        socket_connect_timeout=10,
        socket_timeout=25,
        socket_keepalive=True,
        retry=Retry(NoBackoff(), 0),
    )


def _set_up(client: redis.Redis, create: bool) -> int:
    """Bring the store up to date, and return its format."""
    found = int(client.get(_FORMAT_KEY) or 0)
    if found < FORMAT and (found or create):
        client.eval(_RAISE_FORMAT, 1, _FORMAT_KEY, FORMAT)
        return _set_up(client, create=False)
    return found


def _is_demoted(error: Exception) -> bool:
    """Whether the server has become a replica. Redis 6 wraps that error when a script meets it."""
    replica_errors = redis.ReadOnlyError, redis.exceptions.MasterDownError
    return isinstance(error, replica_errors) or "-READONLY" in str(error)


def _transient(error: Exception) -> bool:
    lost = isinstance(error, redis.ConnectionError | redis.TimeoutError)
    return (lost and not isinstance(error, redis.AuthenticationError)) or _is_demoted(error)
