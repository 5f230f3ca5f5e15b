"""The store protocol as pytest tests."""

import pytest

# Before the imports, so that a failed assertion there shows its values.
_PARTS = "failures", "lists", "members", "processes", "races", "writes"
pytest.register_assert_rewrite(*(f"{__name__}.{part}" for part in _PARTS))

from turnwheel.testing.store_contract import (  # noqa: E402
    failures,
    lists,
    members,
    processes,
    races,
    writes,
)


class StoreContract(
    failures.Failures,
    processes.Processes,
    members.OptionalMembers,
    races.Races,
    lists.Lists,
    writes.Writes,
):
    """Subclass this as `TestSomething`, with a `store` fixture that gives an empty store.

    - A `reopen` fixture gives a function that opens the same store in a forked process. Without
      it, those processes use the `store` that they inherit. Make it skip for a store in memory.
    - A `break_storage` fixture gives a function that puts the store's data out of reach.
    - Set `one_machine = True` if the store cannot be shared by machines, whose clocks differ.
    - If its `list` lags, override `settle(store)` to wait until it has caught up.
    """
