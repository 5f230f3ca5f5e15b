"""Lookups of one reply run side by side, and any other call runs alone in its place."""

import asyncio
import threading

import pytest

from tests.guarantees.crashes import wait_for
from tests.support import kit
from tests.support.kit import call, results, through_async, tool


class Stage:
    """Notes which calls were under way together."""

    def __init__(self):
        self.on, self.groups, self.threads = set(), [], set()

    def tool(self, name, is_async=True, company=1, **options):
        def enter(ctx):
            self.groups += [] if self.on else [[]]
            self.on.add(ctx.tool_call.id)
            self.groups[-1].append(ctx.tool_call.id)

        async def awaited(input, ctx):
            enter(ctx)
            while len(self.groups[-1]) < company:
                await asyncio.sleep(0.001)
            await asyncio.sleep(0.02)
            self.on.remove(ctx.tool_call.id)

        def plain(input, ctx):
            enter(ctx)
            self.threads.add(threading.get_ident())
            wait_for(lambda: len(self.groups[-1]) >= company)
            self.on.remove(ctx.tool_call.id)

        return tool(name, awaited if is_async else plain, **options)

    def play(self, make, names, *tools, **options):
        agent = make(
            [[call(n, f"{n}{at}") for at, n in enumerate(names)], "Done."], *tools, **options
        )
        result = agent.run("Go.")
        assert [*results(result)] == [f"{name}{at}" for at, name in enumerate(names)]
        assert not any(message.is_error for message in result.messages)
        assert agent.replay(result).divergence is None
        return [sorted(group) for group in self.groups]


def test_neighbouring_lookups_share_and_a_write_keeps_its_place(make):
    stage = Stage()
    tools = stage.tool("r", company=2, read_only=True), stage.tool("w")
    assert stage.play(make, "rrwwrr", *tools) == [["r0", "r1"], ["w2"], ["w3"], ["r4", "r5"]]


def test_at_most_eight_run_at_once(make):
    under_way, most = set(), []

    async def look(input, ctx):
        under_way.add(ctx.tool_call.id)
        most.append(len(under_way))
        while max(most) < 8:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.02)
        under_way.remove(ctx.tool_call.id)

    calls = [call("look", f"c{n}") for n in range(20)]
    make([calls, "Done."], tool("look", look, read_only=True)).run("Go.")
    assert (len(most), max(most)) == (20, 8)


def test_a_plain_function_stays_in_a_sync_callers_thread():
    stage = Stage()
    assert stage.play(kit.make, "rr", stage.tool("r", False, read_only=True)) == [["r0"], ["r1"]]
    assert stage.threads == {threading.get_ident()}


def test_plain_lookups_share_under_the_async_driver():
    stage = Stage()

    def make(*args):
        return through_async(kit.make(*args))

    assert stage.play(make, "rr", stage.tool("r", False, 2, read_only=True)) == [["r0", "r1"]]


def test_a_tool_can_say_that_it_shares(make):
    stage = Stage()
    assert stage.play(make, "ww", stage.tool("w", False, 2, parallel=True)) == [["w0", "w1"]]


@pytest.mark.parametrize("most", [None, 4])
def test_a_tool_can_say_that_it_runs_alone(make, most):
    stage = Stage()
    tools = stage.tool("r", read_only=True), stage.tool("a", read_only=True, parallel=False)
    groups = stage.play(make, "raar", *tools, max_parallel_tools=most)
    assert groups == [["r0"], ["a1"], ["a2"], ["r3"]]


def test_one_slot_runs_even_lookups_in_turn(make):
    stage = Stage()
    tools = stage.tool("r", read_only=True), stage.tool("p", parallel=True)
    assert stage.play(make, "rrp", *tools, max_parallel_tools=1) == [["r0"], ["r1"], ["p2"]]


@pytest.mark.parametrize("count", [1, 3])
def test_a_cancel_does_not_wait_for_async_lookups(make, count):
    begun, ended = [], []

    async def look(input, ctx):
        begun.append(ctx.run_id)
        try:
            if len(begun) == count:
                threading.Thread(target=agent.runs.cancel, args=[ctx.run_id]).start()
            await asyncio.sleep(3600)
        finally:
            ended.append(ctx.run_id)

    calls = [call("look", f"c{n}") for n in range(count)]
    agent = make([calls], tool("look", look, read_only=True))
    result = agent.run("Go.")
    assert result.run.stop_reason == "cancelled"
    assert [message.outcome for message in result.messages[2:]] == ["cancelled"] * count
    wait_for(lambda: len(ended) == count)
    assert agent.replay(result).divergence is None
