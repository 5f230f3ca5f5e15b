"""A store in PostgreSQL, for many machines."""

from turnwheel import Store
from turnwheel_stores._extras import needs_extra

with needs_extra("postgres"):
    from turnwheel_stores.postgres.store import PostgresStore

__all__ = ["PostgresStore", "open_store"]


def open_store(url: str, *, create: bool = True) -> Store:
    """Open a `postgresql://` URL, with any of libpq's options."""
    return PostgresStore(url, create=create)
