from tests.live.orders import MODEL
from turnwheel import AgentDefinition, Compaction, Message, ModelSettings, create_agent

SMALL_TALK = [
    ("Name a large ocean.", "The Pacific is the largest ocean, and lies between Asia and America."),
    ("Name a tall mountain.", "Everest is the tallest mountain, and stands in the Himalayas."),
    ("Name a long river.", "The Nile is a very long river, and flows north through Egypt."),
    ("Name a dry place.", "The Atacama is a very dry desert, and lies in the north of Chile."),
    ("Name a cold place.", "Antarctica is the coldest continent, and is covered by thick ice."),
    ("Name a deep lake.", "Baikal is the deepest lake, and lies in the south of Siberia."),
]


def test_an_early_fact_outlives_a_compaction():
    turns = [("My order number is A-7391. Remember it.", "I will remember it."), *SMALL_TALK]
    history = [m for asked, said in turns for m in (Message.user(asked), Message.assistant(said))]
    definition = AgentDefinition(
        "support",
        f"llamacpp:{MODEL}",
        settings=ModelSettings(temperature=0, max_tokens=200),
        compaction=Compaction(at_tokens=200, keep=3),
    )
    agent = create_agent(definition, store="memory:")
    result = agent.run("What is my order number?", history=history)
    summary, *kept = agent.runs.request(result).messages
    print(repr(summary.content), repr(result.output), result.usage)
    assert [each.trigger for each in agent.runs.history(result)].count("compact") == 1
    assert not any("7391" in message.content for message in kept)
    assert "7391" in summary.content and "7391" in result.output
    assert agent.replay(result).divergence is None
