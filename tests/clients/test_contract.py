"""Every built-in client passes the contract."""

import json

import httpx
import pytest

from tests.clients.server import KEY, stream
from tests.clients.stand_in import first_words, respond_with
from turnwheel.testing import ClientContract
from turnwheel.testing.client_contract import ReplyChecks
from turnwheel_clients import HttpClient, ScriptedClient


def transport_for(reply, bodies):
    def handle(request):
        bodies.append(request.content.decode())
        return respond_with(reply, request)

    return httpx.MockTransport(handle)


class ProviderContract(ClientContract):
    def make_client(self, reply):
        self.bodies = []
        transport = transport_for(reply, self.bodies)
        return HttpClient(
            self.model.partition(":")[0],
            api_key=KEY,
            base_url="http://127.0.0.1/v1",
            http_client=httpx.Client(transport=transport, trust_env=False),
            async_http_client=httpx.AsyncClient(transport=transport, trust_env=False),
        )

    def sent(self):
        return "".join(self.bodies)

    def make_stalling_client(self, hung_up):
        def stall(sock, received):
            request = httpx.Request("POST", received.path, content=json.dumps(received.body))
            try:
                stream(first_words(request)[0], then=lambda *_: sock.recv(1))(sock, received)
            finally:
                hung_up.set()

        self.server.will(stall)
        return HttpClient(self.model.partition(":")[0], api_key=KEY, base_url=self.server.url)

    @pytest.fixture(autouse=True)
    def server_for_streams(self, request):
        if "hangs_up" in request.node.name:
            self.server = request.getfixturevalue("server")


class TestProviders(ProviderContract):
    """The plugins that are left out differ from these only in rows with tests of their own."""

    @pytest.fixture(
        autouse=True, params=["phaseo", "openai", "anthropic", "openrouter", "llamacpp"]
    )
    def provider(self, request):
        self.model = f"{request.param}:some-model"
        self.unsupported = ["content_filter" if request.param == "anthropic" else "pause_turn"]


class TestScripted(ReplyChecks):
    """A script has no provider, so only the checks of replies apply."""

    def make_client(self, reply):
        return ScriptedClient(lambda _: reply)
