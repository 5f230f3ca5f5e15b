"""A store in Redis. It refuses a server whose settings let it forget commits."""

from turnwheel import Store
from turnwheel_stores._extras import needs_extra

with needs_extra("redis"):
    from turnwheel_stores.redis.store import RedisStore

__all__ = ["RedisStore", "open_store"]


def open_store(url: str, *, create: bool = True) -> Store:
    """Open a `redis://` or `rediss://` URL, with `accept_loss` or any of redis-py's options."""
    return RedisStore(url, create=create)
