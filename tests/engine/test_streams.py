import asyncio

import pytest

from tests.support import kit
from tests.support.kit import by_step, call, recorder
from turnwheel import AgentDefinition, ModelDelta, ModelError, RunResult, create_agent


@pytest.fixture(params=["stream", "astream"])
def collect(request):
    async def gather(stream):
        return [item async for item in stream]

    if request.param == "stream":
        return lambda agent, *args, **options: list(agent.stream(*args, **options))
    return lambda agent, *args, **options: asyncio.run(gather(agent.astream(*args, **options)))


def text_of(items):
    return "".join(e.details["text"] for e in items[:-1] if e.event_type == "model.text.delta")


def test_new_continued_and_followed_up_runs_stream(collect):
    agent = kit.make(
        [call("pay"), "It is paid.", "You are welcome."], recorder("pay", [], require_approval=True)
    )
    *events, paused = collect(agent, "go", labels={"a": "b"})
    assert events[-1].event_type == "run.paused"
    items = collect(agent, run=paused, approvals=["c1"])
    assert [e.event_type for e in items[:3]] == ["run.resumed", "tool.started", "tool.completed"]
    assert text_of(items) == items[-1].output == "It is paid."
    assert text_of(collect(agent, "Thanks", run=items[-1])) == "You are welcome."


class Cut:
    """Its first stream breaks off. It has no async methods."""

    def __init__(self):
        self.streams = 0

    def generate(self, request):
        raise AssertionError

    def stream(self, request):
        self.streams += 1
        yield ModelDelta("text", "Hel")
        if self.streams > 1:
            yield ModelDelta("text", "lo")
            yield kit.reply("Hello")


def test_a_cut_stream_is_a_failed_attempt_whose_deltas_are_discarded(collect):
    agent = create_agent(AgentDefinition("a", "m", retry_backoff=0), store="memory:", client=Cut())
    *events, done = collect(agent, "go")
    assert [e.event_type for e in events[2:6]] == [
        "model.text.delta",
        "model.deltas.discarded",
        "model.request.retrying",
        "model.text.delta",
    ]
    assert ([m.content for m in done.messages], done.steps[0].model_attempts) == (
        ["go", "Hello"],
        2,
    )


def test_a_failure_is_raised_from_the_stream(collect):
    with pytest.raises(ModelError, match="no"):
        collect(kit.make([ModelError("no", retryable=False)]), "go")


@pytest.mark.parametrize("parallel", [1, 2])
@pytest.mark.parametrize("driver", ["sync", "async"])
def test_leaving_at_any_event_leaves_a_run_that_continues_at_once(tmp_path, driver, parallel):
    log = []
    script = by_step([call("pay"), call("pay", "c2")], "All is paid.")
    agent = kit.make(
        script,
        recorder("pay", log),
        store=f"sqlite:///{tmp_path}/r.db",
        max_parallel_tools=parallel,
    )

    def leave(nth):
        for index, _ in enumerate(agent.stream("go", run_id=f"r{nth}")):
            if index == nth:
                break
        return agent.continue_run(f"r{nth}")

    async def aleave(nth):
        index = 0
        async for _ in agent.astream("go", run_id=f"r{nth}"):
            if index == nth:
                break
            index += 1
        return await agent.acontinue_run(f"r{nth}")

    for nth in range(len(list(agent.stream("go")))):
        log.clear()
        done = leave(nth) if driver == "sync" else asyncio.run(aleave(nth))
        assert isinstance(done, RunResult)
        assert (done.output, len(log), len(done.messages)) == ("All is paid.", 2, 5)
        assert agent.replay(done).divergence is None
