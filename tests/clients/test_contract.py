import json

import pytest

from tests.clients.replies import answer
from tests.clients.server import respond
from turnwheel import ModelError, ModelResponse
from turnwheel.testing import ClientContract
from turnwheel_clients import ScriptedClient
from turnwheel_clients.providers import PROVIDERS


class TestProviders(ClientContract):
    @pytest.fixture(autouse=True, params=PROVIDERS)
    def provider(self, request, server, connect):
        self.model, self.server = f"{request.param}:model", server
        self.connect = lambda: connect(request.param)

    def make_client(self, reply):
        if isinstance(reply, ModelError):
            self.server.will(respond({"error": {"message": reply.message}}, reply.status))
        else:
            self.server.will(answer(reply))
        return self.connect()

    def sent(self):
        return json.dumps(self.server.requests)


class TestScripted(ClientContract):
    def make_client(self, reply):
        self.client = ScriptedClient(lambda _: reply)
        return self.client

    def sent(self):
        """A script has no provider, so this is what it can read of the conversation."""
        return repr(
            [
                (r.instructions, r.tools, [m.content for m in r.messages])
                for r in self.client.requests
            ]
        )


class Careless:
    """Breaks the contract in every way that it can while still answering."""

    def __init__(self, reply):
        self.reply, self.seen = reply, ""

    def generate(self, request):
        self.seen += repr(request)
        request.tools[0].parameters["additionalProperties"] = False
        if isinstance(self.reply, ModelError):
            raise ModelError(self.reply.message)
        return ModelResponse(self.reply.message)


class CarelessContract(ClientContract):
    def make_client(self, reply):
        self.client = Careless(reply)
        return self.client

    def sent(self):
        return self.client.seen


@pytest.mark.parametrize(
    ("check", "arguments"),
    [
        ("test_returns_text_and_usage", ()),
        ("test_reports_a_cut_off_reply_as_length", ()),
        ("test_sends_neither_context_nor_the_data_of_another_client", ()),
        ("test_leaves_the_request_as_it_was", ()),
        ("test_raises_model_error_without_secrets", (401, False)),
    ],
)
def test_the_contract_catches_a_careless_client(check, arguments):
    with pytest.raises(AssertionError):
        getattr(CarelessContract(), check)(Careless.generate, *arguments)
