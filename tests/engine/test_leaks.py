"""Secrets stay out of errors, and erased or private text stays out of sight."""

import json
import shelve
from collections import deque
from configparser import ConfigParser
from dataclasses import dataclass
from pathlib import PurePath
from traceback import format_exception
from types import MappingProxyType, SimpleNamespace
from urllib.parse import quote

import pytest
from pydantic import SecretStr

from tests.support import kit
from tests.support.kit import by_step, call, recorder, results, tool
from turnwheel import AgentError, Blocked, RunNotFound, RunResult, open_runs, open_store

TOKEN = "sk_live/4eC39+HqLyjWD"


def told(make, deps, message):
    """What the model is told of an error, and all that is stored."""

    def fail(input, ctx):
        raise ValueError(message)

    agent = make([call("fail"), "Sorry."], tool("fail", fail))
    done = agent.run("Go", deps=deps)
    return json.loads(results(done)["c1"])["error"], agent.runs.export(done)


@dataclass(slots=True)
class Slotted:
    value: object


def config(text):
    parser = ConfigParser()
    parser.read_string(f"[db]\npassword = {text}\nbroken = 100%")
    return parser


@pytest.mark.parametrize(
    "deps",
    [
        {"token": f"{TOKEN}\n"},
        SimpleNamespace(api=Slotted(TOKEN.encode())),
        [{"Authorization": f"Bearer {TOKEN}"}],
        f"postgresql://shop:{quote(TOKEN, safe='')}@db/shop",
        Slotted(SecretStr(TOKEN)),
        config(TOKEN),
        MappingProxyType({"tokens": deque([TOKEN])}),
    ],
    ids=["newline", "bytes", "header", "url", "SecretStr", "ConfigParser", "read-only"],
)
def test_a_secret_in_deps_is_scrubbed_in_every_form(make, deps):
    message = f"Refused {TOKEN}, {(TOKEN + chr(10)).encode()!r} and {quote(TOKEN, safe='')}"
    error, stored = told(make, deps, message)
    assert error.count("[redacted]") == 3 and "HqLyjWD" not in stored


def test_the_scrubber_runs_no_code_and_keeps_ordinary_words(make):
    class Touchy(dict):
        def __getattribute__(self, name):
            pytest.fail("Code of deps ran.")

        __getitem__ = __iter__ = __len__ = __getattribute__

    deps = {"shelf": shelve.Shelf(Touchy()), "status": "cancelled", "lazy": Touchy()}

    class Lazy(type):
        __getattribute__ = Touchy.__getattribute__

    deps |= {"itself": deps, "frozen": MappingProxyType(Touchy())}
    deps["odd"] = Lazy("Odd", (), {"borrowed": Slotted.value})()
    assert told(make, deps, "Order is cancelled")[0] == "Order is cancelled"
    deps["shelf"].dict = {}


def test_a_long_error_with_no_spaces_keeps_both_ends(make):
    error, _ = told(make, None, "A" + "x" * 100_000 + "Z")
    assert (error[0], error[-1]) == ("A", "Z") and 19_000 < len(error) < 21_000


def test_a_tools_hook_that_fails_during_an_approval_is_scrubbed(make):
    offers, password = [[recorder("pay", [], require_approval=True)]], "hunter2hunter2"

    def tools(run):
        if not offers:
            raise OSError(f"Cannot reach postgresql://shop:{password}@db/shop")
        return offers.pop()

    agent = make([call("pay")], tools=tools)
    paused = agent.run("Pay")
    with pytest.raises(AgentError, match="Cannot reach") as caught:
        agent.continue_run(paused, approvals=["c1"])
    assert password not in "".join(format_exception(caught.value))
    assert agent.runs.get(paused) == paused


def test_an_erasure_just_before_a_sub_agent_starts_leaves_nothing(make):
    store, child = open_store("memory:"), kit.make(["Done."], id="clerk")

    def erase(event):
        if event.event_type == "tool.started":
            open_runs(store).erase({"user": "ada"})

    root = make([call("clerk", input="Ada's address")], child.as_tool(), store=store)
    with pytest.raises(RunNotFound):
        root.run("Go", labels={"user": "ada"}, on_event=erase)
    assert root.runs.list() == child.client.requests == []


def test_a_follow_up_sends_what_was_loaded_and_not_what_was_deleted(make):
    agent = make(lambda _: "Noted.")
    done = agent.follow_up(agent.run("My card is 4242-4242"), "Thanks")
    redacted = agent.runs.export(done).replace("4242-4242", "XXXX-XXXX")
    agent.runs.delete(done)
    agent.follow_up(agent.runs.load(redacted), "Bye")
    assert agent.client.requests[-1].messages[0].content == "My card is XXXX-XXXX"


@pytest.mark.parametrize("wanted", [False, True])
def test_a_sub_agents_deltas_are_opt_in(wanted):
    child = kit.make(["Internal. "], id="clerk")
    root = kit.make(by_step(call("clerk", input="Go"), "Public."), child.as_tool())
    events = [e for e in root.stream("Go", sub_agent_deltas=wanted) if not isinstance(e, RunResult)]
    shown = "".join(e.details["text"] for e in events if e.event_type == "model.text.delta")
    assert shown == "Internal. " * wanted + "Public."


def test_a_secret_in_deps_stays_out_of_a_refused_result_and_a_blocked_task():
    key = "sk-9f8e7d6c5b4a"

    class Unstorable:
        def model_dump(self, **options):
            raise ValueError(f"No session for {key}")

    def block(message, view):
        raise Blocked(f"The moderator refused {view.deps}")

    clerk = kit.make([], id="clerk", check_input=block)
    tools = kit.recorder("look", [], Unstorable()), clerk.as_tool()
    script = [[kit.call("look"), kit.call("clerk", "c2", input="Go")], "Done."]
    agent = kit.make(script, *tools, setup={"deps": key})
    done = agent.run("Go")
    assert all("[redacted]" in result for result in kit.results(done).values())
    assert key not in agent.runs.export(done)


@pytest.mark.parametrize(
    "name",
    [
        "/srv/jobs/job_4711",
        "/tmp/tmpa8x3k9zq1w/3f2a9c1e7b5d4a60.log",
        r"C:\Users\kim\report 2027.xlsx",
        "feature/PROJ-1234",
        "OrderService.java",
        "eu-west-1",
        "kim.lee@example.com",
        "https://api.example.com:8443/v2/orders",
    ],
)
def test_paths_and_names_in_deps_are_not_secrets(make, name):
    for deps in ({"where": name, "author": name}, Slotted(PurePath(name))):
        assert told(make, deps, f"No {name} here")[0] == f"No {name} here"
    assert ("[redacted]" in told(make, name, name)[0]) == ("/" not in name)
    assert told(make, {"password": name}, name)[0] == "[redacted]"


@pytest.mark.parametrize(
    "token",
    [
        "sk-live-abcdefgh",
        "xoxb-1234-5678-abcdef",
        "my-secret-value",
        "hunter2hunter2",
        "Summer2024!",
        "AKIAIOSFODNN7EXAMPLE",
        "/JalrXUtnFEMI/K7MDENG/bPxRfiCY",
        "3f2a9c1e-7b5d-4a60-9c1e-7b5d4a603f2a",
        "4111 1111 1111 1111",
        "shop:sesame",
        "https://hooks.example.com/T0A1B2C3/x9YzQ8wE7rT6",
    ],
)
def test_a_token_is_a_secret_under_any_name(make, token):
    assert told(make, {"x": token}, f"Bad {token}")[0] == "Bad [redacted]"
