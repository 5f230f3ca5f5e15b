"""The store protocol as pytest tests."""

import pytest

# Before the imports, so that a failed assertion there shows its values.
_PARTS = "lists", "members", "races", "writes"
pytest.register_assert_rewrite(*(f"{__name__}.{part}" for part in _PARTS))

from turnwheel.testing.store_contract import lists, members, races, writes  # noqa: E402


class StoreContract(members.OptionalMembers, races.Races, lists.Lists, writes.Writes):
    """Subclass this as `TestSomething`, with a `store` fixture that gives an empty store.

    If its `list` lags, override `settle(store)` to wait until it has caught up.
    """
