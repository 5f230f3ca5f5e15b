from click.testing import CliRunner

from turnwheel import AgentDefinition, create_agent
from turnwheel.cli import main

guarded = AgentDefinition(
    "guarded", "openai:none", check_input=lambda message, view: message.content.upper()
)


def test_send_goes_through_the_agents_check(sqlite_url):
    send = ["send", "a", "more", "--store", sqlite_url]
    with create_agent(guarded, store=sqlite_url) as agent:
        agent.submit("hi", run_id="a")
        assert "--agent" in CliRunner().invoke(main, send).stderr
        assert CliRunner().invoke(main, [*send, "--agent", f"{__name__}:guarded"]).exit_code == 0
        assert [message.content for message in agent.runs.get("a").messages] == ["HI", "MORE"]
