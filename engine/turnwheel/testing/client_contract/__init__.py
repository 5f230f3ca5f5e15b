"""What the engine expects of a model client, as a pytest suite."""

from turnwheel.testing.client_contract.failures import FailureChecks
from turnwheel.testing.client_contract.replies import ReplyChecks
from turnwheel.testing.client_contract.requests import RequestChecks


class ClientContract(RequestChecks, ReplyChecks, FailureChecks):
    """Subclass this as `TestSomething`, set `model`, and write `make_client` and `sent`.

    Each check runs through `generate`, and through each optional method that the client has.
    """
