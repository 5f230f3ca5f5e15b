import json
import sys
from itertools import product

import pytest
from attrs import asdict

from tests.support.kit import by_step, call, make, recorder
from turnwheel import ConfigError, Tool, stand_ins
from turnwheel.integrations.mcp import MCPServer
from turnwheel.toolkits import search, tool_search

VERBS = [
    "create",
    "read",
    "update",
    "delete",
    "list",
    "archive",
    "export",
    "import",
    "approve",
    "merge",
]
NOUNS = [
    "invoice",
    "order",
    "customer",
    "ticket",
    "shipment",
    "refund",
    "coupon",
    "product",
    "warehouse",
    "supplier",
    "contract",
    "employee",
    "payslip",
    "expense",
    "budget",
    "campaign",
    "lead",
    "meeting",
    "calendar",
    "document",
    "folder",
    "webhook",
    "report",
    "dashboard",
    "alert",
    "incident",
    "deployment",
    "subscription",
    "payment",
    "review",
]


def many_tools(**options):
    def tool(verb, noun):
        fields = {"id": {"type": "string", "description": f"The id of the {noun}."}}
        schema, text = {"type": "object", "properties": fields}, f"{verb.title()} one {noun}."
        return Tool(f"{verb}_{noun}", text, schema, lambda input, ctx: "ok", **options)

    return [tool(verb, noun) for verb, noun in product(VERBS, NOUNS)]


def find(query, id="f1"):
    return call("find_tools", id, query=query)


def offered(request):
    return [tool.id for tool in request.tools]


def found_by(query, tools):
    agent = make([find(query), "Done"], tools=tool_search(tools))
    agent.run("Go")
    return offered(agent.client.requests[1])[1:]


def test_with_300_tools_a_run_sends_a_tenth_of_the_input():
    def size(agent):
        assert agent.run("Archive invoice 7").messages[-2].content == "ok"
        sent = [[*map(asdict, [*r.tools, *r.messages])] for r in agent.client.requests]
        return len(json.dumps(sent))

    work, tools = [call("archive_invoice"), "Done"], many_tools()
    searching = make([find("archive an invoice"), *work], tools=tool_search(tools))
    assert len(tools) == 300
    assert size(make(work, *tools)) >= 10 * size(searching)


def test_the_model_sees_always_and_what_it_found_and_can_call_nothing_else():
    tools = tool_search(many_tools(), always=[recorder("note", []), "read_order"])
    script = [call("delete_order"), find("remove order"), find("payslip", "f2"), "Done"]
    agent = make(script, tools=tools)
    assert agent.run("Go").messages[2].outcome == "refused"
    first, _, third, last = map(offered, agent.client.requests)
    assert first == ["note", "read_order", "find_tools"]
    assert third[:4] == [*first, "delete_order"] and len(third) == 8
    assert last[:8] == third and "create_payslip" in last


def test_a_redacted_run_still_finds_its_tools():
    script = by_step(find("merge the lead of Zaphod"), call("merge_lead"), "Done")
    agent, elsewhere = (make(script, tools=tool_search(many_tools())) for _ in range(2))
    export = agent.runs.export(agent.run("Go"), redact=stand_ins())
    assert "Zaphod" not in export
    assert elsewhere.replay(elsewhere.runs.load(export)).divergences == []


def test_found_tools_keep_their_gates_across_a_restart_a_fork_and_a_replay(tmp_path):
    def agent():
        script = by_step(find("merge lead"), call("merge_lead"), "Done", "Again")
        tools = tool_search(many_tools(require_approval=True))
        return make(script, tools=tools, store=f"sqlite:///{tmp_path}/runs.db")

    run_id = agent().run("Go", context=["not a dict"]).run.id
    assert agent().continue_run(run_id, approvals=["c1"]).messages[-2].content == "ok"
    later = agent()
    later.follow_up(run_id, "More")
    assert "merge_lead" in offered(later.client.requests[-1])
    assert agent().replay(run_id).divergence is None
    later.client.requests.clear()
    later.continue_run(later.fork(run_id, 0))
    assert offered(later.client.requests[0]) == ["find_tools"]


def test_a_step_reads_only_the_new_messages(monkeypatch):
    reads, named_in = [], search._Offer._named_in
    monkeypatch.setattr(search._Offer, "_named_in", lambda *a: reads.append(1) or named_in(*a))
    script = [find("order", f"f{n}") for n in range(20)]
    make([*script, "Done"], tools=tool_search(many_tools()), max_steps=30).run("Go")
    assert len(reads) == 20


@pytest.mark.parametrize(
    "query", ['"refund', "NOT refund*", "name: (refund) ^\0", "refunds " * 9999]
)
def test_a_query_is_only_words(query):
    assert all(id.endswith("_refund") for id in found_by(query, many_tools()) or ["none"])


@pytest.mark.parametrize("query", ["", "?!", "the", "zebra"])
def test_a_search_that_finds_nothing_says_so(query):
    agent = make([find(query), "Done"], tools=tool_search(many_tools()))
    assert "Try other words" in agent.run("Go").messages[2].content


def test_names_in_any_style_and_parameters_are_searched():
    schema = {"type": "object", "properties": {"zipCode": {"type": "string"}, "any": True}}
    tools = [Tool.external("getUserProfile", "", {}), Tool.external("weather", "", schema)]
    assert found_by("user profiles", tools) == ["getUserProfile"]
    assert found_by("zip", tools) == ["weather"]


def test_a_published_servers_tools_are_found():
    queries = {"stage files": "git_add", "switch branch": "git_checkout", "unstage": "git_reset"}
    with MCPServer.stdio(sys.executable, ["-m", "mcp_server_git"]) as server:
        tools = [*server.tools(), *many_tools()]
    assert all(id in found_by(query, tools) for query, id in queries.items())


@pytest.mark.parametrize(
    ("names", "always", "problem"),
    [
        (["a", "a"], [], "Two tools have the id 'a'"),
        (["find_tools"], [], "Two tools have the id 'find_tools'"),
        (["a"], ["b"], "always names 'b'"),
        (["a"], "a", "must be a list"),
    ],
)
def test_mistakes_are_refused_when_it_is_built(names, always, problem):
    with pytest.raises(ConfigError, match=problem):
        tool_search([recorder(name, []) for name in names], always)


def test_a_plain_function_may_be_in_both_lists():
    def ping() -> str:
        """Ping."""

    agent = make(["Done"], tools=tool_search([ping], always=[ping]))
    agent.run("Go")
    assert offered(agent.client.requests[0]) == ["ping", "find_tools"]


def test_it_is_refused_as_one_of_a_list_of_tools():
    with pytest.raises(ConfigError, match="is tools= itself"):
        make([], tool_search(many_tools()))
