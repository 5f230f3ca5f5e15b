import asyncio
import json
import subprocess
import sys

import pytest

from tests.live import orders
from turnwheel import AgentDefinition, create_agent


async def start_or_continue(agent, how, **arguments):
    """The events, if streamed, then the result."""
    if how == "stream":
        return list(agent.stream(**arguments))
    if how == "astream":
        return [item async for item in agent.astream(**arguments)]
    if how == "arun":
        return [await (agent.acontinue_run if "run" in arguments else agent.arun)(**arguments)]
    return [(agent.continue_run if "run" in arguments else agent.run)(**arguments)]


@pytest.mark.parametrize("how", ["run", "arun", "stream", "astream"])
@pytest.mark.parametrize("plugin", ["phaseo", "llamacpp", "anthropic"])
def test_a_tool_loop_with_a_pause(plugin, how):
    orders.looked_up.clear()
    agent = create_agent(orders.support(f"{plugin}:{orders.MODEL}"), store="memory:")
    with asyncio.Runner() as runner:

        def drive(**arguments):
            return runner.run(start_or_continue(agent, how, **arguments))

        *first_events, paused = drive(input=orders.QUESTION)
        assert (paused.run.status, orders.looked_up) == ("paused", [])
        (pending,) = paused.run.pause.pending_tool_calls
        *events, result = drive(run=paused, approvals=[pending.call.id])
    print(plugin, how, repr(result.output), result.usage)
    assert (result.run.status, orders.looked_up) == ("completed", ["A-1042"])
    assert "Reykjavik" in result.output
    assert result.usage.output_tokens > 0
    if how.endswith("stream"):
        assert "model.tool_call.delta" in {event.event_type for event in first_events}
        texts = [e.details["text"] for e in events if e.event_type == "model.text.delta"]
        assert "".join(texts) == result.output


def test_a_second_process_approves_by_id(tmp_path):
    def process(*arguments):
        command = [sys.executable, orders.__file__, f"sqlite:///{tmp_path}/runs.db", *arguments]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        print(output, end="")
        return json.loads(output)

    first = process()
    assert (first["status"], first["looked_up"]) == ("paused", [])
    second = process(first["run"], first["pending"][0][0])
    assert (second["status"], second["looked_up"]) == ("completed", ["A-1042"])
    assert "Reykjavik" in second["output"]


def test_a_list_is_enforced_and_streams_without_its_wrapper():
    definition = AgentDefinition("counter", f"llamacpp:{orders.MODEL}", output_type=list[int])
    *events, result = create_agent(definition, store="memory:").stream("List 1, 2 and 3.")
    texts = [e.details["text"] for e in events if e.event_type == "model.text.delta"]
    assert result.output == json.loads("".join(texts)) == [1, 2, 3]
