import sys

import attrs
import pytest

from tests.cli import agents
from turnwheel import AgentDefinition, Budget, ConfigError, ModelSettings, Price
from turnwheel.declared import load_agent, load_definition
from turnwheel.declared.files import AGENT, TOOL
from turnwheel.definition.tools import ToolOptions

HEAD = 'id = "shop"\nmodel = "scripted:tests.cli.agents:shop_script"\n'
PAY = '[[tools]]\nuse = "tests.cli.agents:pay"\n'
WHOLE = f"""{HEAD}instructions = '''
Be kind.
Café rules.'''
max_steps = 5
fallback_models = ["other/model"]

[budget]
cost = 1
prices."a/b" = {{ input = 1.5, output = 6 }}

[settings]
temperature = 0.2
extra = {{ seed = 7 }}

[[tools]]
use = "tests.cli.agents:lookup"
idempotent = true
timeout = 3

{PAY}require_approval = true
"""


@pytest.fixture
def write(folder):
    def write(text, encoding="utf-8", newline="\n"):
        (folder / "agent.toml").write_text(text, encoding, newline=newline)
        return "agent.toml"

    return write


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_reads_the_same_however_it_was_saved(write, encoding, newline):
    definition = load_definition(write(WHOLE, encoding, newline))
    assert (definition.instructions, definition.max_steps) == ("Be kind.\nCafé rules.", 5)
    assert definition.budget == Budget(cost=1, prices={"a/b": Price(1.5, 6)})
    assert definition.settings == ModelSettings(temperature=0.2, extra={"seed": 7})
    assert [(t.id, t.require_approval, t.idempotent, t.timeout) for t in definition.tools] == [
        ("lookup", False, True, 3),
        ("pay", True, False, None),
    ]


def test_every_option_of_a_definition_has_a_key():
    assert {field.name for field in attrs.fields(AgentDefinition) if field.init} == AGENT.keys() - {
        "mcp"
    }


def test_a_file_goes_wherever_a_module_does(cli, write, paid):
    write(WHOLE.replace("cost = 1", "tokens = 9000"))
    cli("run agent.toml hi --id a", code=3)
    cli("approve a c2 --agent agent.toml")
    cli("replay agent.toml a")
    assert paid() == ["49"]


def test_hooks_gates_and_sub_agents_are_imported(write):
    text = f"""{HEAD}human_review = "tests.cli.agents:review_all"
output_type = "tests.cli.agents:Total"
tools = [
    {{ use = "tests.cli.agents:pay", require_approval = "tests.cli.agents:over_100" }},
    "tests.cli.agents:parrot",
]"""
    definition = load_definition(write(text))
    assert (definition.human_review, definition.output_type) == (agents.review_all, agents.Total)
    assert definition.toolbox["pay"].require_approval is agents.over_100
    assert list(definition.toolbox) == ["pay", "parrot"]


def test_modules_are_found_beside_the_file_and_in_the_current_folder(folder):
    (folder / "sub").mkdir()
    (folder / "sub/beside.py").write_text("def ping() -> str:\n    return 'pong'\n")
    (folder / "here.py").write_text("script = ['hello']\ndef pong(): ...\n")
    text = 'id = "a"\nmodel = "scripted:here:script"\ntools = ["beside:ping", "here:pong"]'
    (folder / "sub/a.toml").write_text(text)
    with load_agent("sub/a.toml", store="memory:") as agent:
        assert (agent.run("hi").output, list(agent.definition.toolbox)) == (
            "hello",
            ["ping", "pong"],
        )


VERSIONED = """
from turnwheel import ToolCall
import shop.prices

def version() -> str:
    import helpers, importlib.util
    from importlib import import_module
    assert importlib.util and import_module("helpers") is helpers
    assert importlib.import_module(".prices", "shop") is shop.prices
    return f"{{helpers.NAME}} {{shop.prices.NAME}}"

script = [ToolCall("c1", "version", {{}}), "{0}"]
"""


def test_each_file_gets_the_modules_beside_it(folder):
    for name in ("v1", "v2", "v3"):
        (folder / name / "shop").mkdir(parents=True)
        (folder / name / "shop/prices.py").write_text(f"NAME = {name!r}")
        (folder / name / "helpers.py").write_text(f"NAME = {name!r}")
        (folder / name / "tools.py").write_text(VERSIONED.format(name))
        text = 'id = "a"\nmodel = "scripted:tools:script"\ntools = ["tools:version"]'
        (folder / name / "agent.toml").write_text(text)
    names = ["v1", "v2", "v3", "v1"]
    loaded = [load_agent(f"{name}/agent.toml", store="memory:") for name in names]
    for name, agent in zip(names, loaded, strict=True):
        with agent:
            done = agent.run("hi")
        assert (done.output, done.messages[2].content) == (name, f"{name} {name}")
    (folder / "v4").mkdir()
    (folder / "v4/agent.toml").write_text(text)
    with pytest.raises(ConfigError, match="'tools' is beside another agent file"):
        load_definition("v4/agent.toml")
    del sys.modules["shop"], sys.modules["shop.prices"]


def test_a_tool_takes_every_option(write):
    assert TOOL.keys() - {"use"} == ToolOptions.__optional_keys__
    text = HEAD + PAY + 'read_only = true\nreconcile = "tests.cli.agents:over_100"'
    (tool,) = load_definition(write(text)).tools
    assert (tool.read_only, tool.reconcile) == (True, agents.over_100)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (HEAD + "max_step = 3", "Unknown key 'max_step'. Did you mean 'max_steps'?"),
        (HEAD + "[budget]\ntoken = 3", "budget: Unknown key 'token'. Did you mean 'tokens'?"),
        (HEAD + "[budget.prices.m]\ninputs = 3", "prices.m: Unknown key 'inputs'. Did you mean"),
        (HEAD + "[settings]\ntemprature = 1", "Did you mean 'temperature'?"),
        (HEAD + "[settings]\nmax_steps = 1", "Move it above the first [table]"),
        (HEAD + PAY + "requires_approval = true", "Did you mean 'require_approval'?"),
        (HEAD + PAY + 'require_approval = "false"', "true, false or MODULE:NAME"),
        (HEAD + PAY + 'require_approval = "os:sep"', "not a function"),
        (HEAD + PAY + PAY, "Two tools have the id 'pay'"),
        (HEAD + 'tools = ["tests.cli.agents:payy"]', "Did you mean 'pay'?"),
        (HEAD + '[mcp.git]\ncomand = "x"', "mcp.git: Unknown key 'comand'. Did you mean"),
        (HEAD + '[mcp.git]\ncommand = "x"\nurl = "y"', "either command"),
        (HEAD + 'max_steps = "3"', "max_steps: Expected `int`, got `str`"),
        (HEAD + "max_steps = true", "max_steps: Expected `int`, got `bool`"),
        (HEAD + "max_steps = ", "not valid TOML"),
        ('id = "a"', "'model' is missing"),
        pytest.param("#" * 2**21, "past the limit", id="huge"),
    ],
)
def test_a_mistake_is_named(write, text, says):
    with pytest.raises(ConfigError, match=r"^agent\.toml: ") as caught:
        load_definition(write(text))
    assert says in caught.value.message
