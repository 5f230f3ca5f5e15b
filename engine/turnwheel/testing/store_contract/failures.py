"""Trouble reaches the engine as a `StoreError`, and never as a driver's own exception."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import pytest

from turnwheel.errors import AgentError, StoreError
from turnwheel.records.store import Query, Store
from turnwheel.testing.store_contract.kit import LONG, Writer, start


def _every_call(store: Store, writer: Writer) -> list[Callable[[], object]]:
    run_id, token = writer.run_id, writer.token
    optional = {
        "append_many": ([writer.commit(b"1")],),
        "renew_many": ([(run_id, token, LONG)],),
        "read_many": ([run_id],),
        "list_due": (Query(), 0),
        "read_checkpointed": (run_id,),
    }
    return [
        lambda: writer.append(b"1"),
        writer.stored,
        writer.renew,
        lambda: store.list(Query()),
        lambda: store.signal(run_id, b"stop"),
        *(
            partial(getattr(store, name), *arguments)
            for name, arguments in optional.items()
            if hasattr(store, name)
        ),
        lambda: store.release(run_id, token),
        lambda: store.delete(run_id),
    ]


class Failures:
    @pytest.fixture
    def break_storage(self) -> Callable[[], None]:
        """A function that puts the store's data out of reach, as by dropping its tables."""
        pytest.skip("Supply a break_storage fixture to test the errors of a broken store.")

    def test_broken_storage_raises_store_errors(
        self, store: Store, break_storage: Callable[[], None]
    ) -> None:
        writer = start(store)
        break_storage()
        with pytest.raises(StoreError):
            writer.append(b"1")
        for call in _every_call(store, writer):
            with suppress(AgentError):
                call()

    def test_a_closed_store_works_or_raises_store_errors(self, store: Store) -> None:
        writer = start(store)
        store.close()
        for call in _every_call(store, writer):
            with suppress(AgentError):
                call()

    def test_a_number_too_large_is_stored_or_a_store_error(self, store: Store) -> None:
        writer = start(store)
        writer.fields["total_tokens"] = 2**64 - 1
        with suppress(StoreError):
            writer.append(b"1")
        assert len(writer.stored()) == writer.length
