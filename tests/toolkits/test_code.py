"""Code mode, in the real sandbox."""

import asyncio
import json
import os
import re
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest

from tests.guarantees.crashes import in_process, wait_for
from tests.support import kit
from tests.support.kit import ANY_OBJECT, Clock, by_step, call, pending, recorder, results
from turnwheel import ConfigError, Steps, Tool, define_program, define_tool
from turnwheel.toolkits import code_tool

REFUND_THE_LATE = """
late = [n for n in range(100) if get_order(number=n)["is_late"]]
for n in late:
    refund(number=n)
late
"""


@pytest.fixture(params=["sync", "async"])
def via(request):
    return kit.through_async if request.param == "async" else lambda agent: agent


def coder(code, *tools, store="memory:", setup=None, **limits):
    script = by_step(call("run_code", code=code), "Done.")
    return kit.make(script, code_tool(tools, **limits), store=store, setup=setup)


def told(result):
    return json.loads(results(result)["c1"])


def sandboxes():
    """The pids of this process's live sandboxes. A killed one may not have been reaped yet."""
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # The process has ended meanwhile.
            stat = (path / "stat").read_text()
            if re.match(rf"\d+ \(monty[^)]*\) [^Z] {os.getpid()} ", stat):
                found.append(int(path.name))
    return found


def get_order(number: int) -> dict:
    """Look an order up."""
    return {"number": number, "is_late": number % 10 == 0, "notes": "x" * 1000}


def test_a_loop_waits_for_each_approval_and_its_clock_and_dice_repeat(sqlite_url, via):
    code = """
import datetime, random
for n in range(2):
    print(pay(n=n, at=str(datetime.datetime.now()), luck=random.random()))
"end"
"""
    log, clock = [], Clock()

    def fresh():
        pay = recorder("pay", log, require_approval=True)
        return via(coder(code, pay, store=sqlite_url, setup=clock.setup))

    result, shown = fresh().run("Pay."), []
    while pause := result.run.pause:
        (question,) = pause.pending_tool_calls
        assert question.made_by.input == {"code": code}
        assert sys.platform != "linux" or not sandboxes()
        shown.append(question.call.input)
        clock.advance(7 * 86_400)
        result = fresh().continue_run(result, approvals=[question.call.id])
    assert log == shown and [each["at"] for each in log] == ["2027-01-15 08:00:00"] * 2
    assert told(result) == {"result": "end", "printed": "ok\nok\n"}
    assert fresh().replay(result).divergence is None


def test_code_can_catch_a_rejection():
    code = "try:\n    pay()\nexcept RuntimeError as error:\n    print(error)"
    agent = coder(code, recorder("pay", [], require_approval=True))
    paused = agent.run("Pay.")
    assert pending(paused) == [("c1/call_1", "approval")]
    assert "rejected" in told(agent.continue_run(paused, rejections=["c1/call_1"]))["printed"]


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("refund(n=1)", "refund is not defined. The functions: pay, get_order."),
        ("pay(2)", "only keyword arguments"),
        ("get_order(number='x')", "Invalid arguments"),
        ("print('so far')\n1 / 0", "ZeroDivisionError: division by zero\nIt had printed:\nso far"),
        ("while True: pass", "time limit exceeded"),
        ("while True: print('x' * 1000)", "(The rest is left out.)"),
        ("while True: get_order(number=1)", "more than its 20 calls"),
        ("x = []\nwhile True: x.append('x' * 1_000_000 + str(len(x)))", "memory limit exceeded"),
        ("def f(): f()\nf()", "RecursionError"),
        ("x = [1]\nfor _ in range(60): x = [x, x]\nx", "past the limit"),
        ("pay(x=['x' * 1_000_000] * 100_000)", "past the limit"),
        (
            "from collections import deque\nx = [1]\nfor _ in range(60): x = deque([x, x])\nx",
            "past",
        ),
        ("open('notes.txt').read()", "PermissionError"),
        ("import os\nos.environ", "not supported"),
        ("import socket", "No module named"),
        ("import time\ntime.sleep(60)", "not supported"),
    ],
)
def test_bad_code_gives_an_error_that_names_what_was_done(code, error):
    log = []
    tools = recorder("pay", log), define_tool(get_order, read_only=True)
    limits = {"max_seconds": 0.5, "max_memory": 20_000_000, "max_calls": 20}
    result = coder(f"pay(n=1)\n{code}", *tools, **limits).run("Go.")
    assert error in told(result)["error"] and (result.output, log) == ("Done.", [{"n": 1}])
    assert told(result)["error"].endswith('do not repeat them:\npay {"n": 1}')


def test_code_that_does_not_parse_runs_nothing():
    log = []
    error = told(coder("pay()\ndef (", recorder("pay", log)).run("Go."))["error"]
    assert "line 2" in error and "SyntaxError" in error and "None of its calls" in error and not log


@pytest.mark.skipif(sys.platform != "linux", reason="It finds the sandbox through /proc.")
def test_the_process_outlives_its_sandbox(via):
    def pay() -> None:
        (own_sandbox,) = sandboxes()
        os.kill(own_sandbox, signal.SIGKILL)

    error = told(via(coder("pay()\npay()", pay)).run("Go."))["error"]
    assert "The sandbox died" in error and error.endswith("do not repeat them:\npay {}")


@pytest.mark.skipif(sys.platform != "linux", reason="It finds the sandbox through /proc.")
def test_busy_code_blocks_no_event_loop_and_a_cancelled_task_leaves_no_sandbox():
    async def main():
        task = asyncio.create_task(coder("while True: pass", max_seconds=1).arun("Go."))
        while not sandboxes():
            await asyncio.sleep(0.01)
        assert task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    wait_for(lambda: not sandboxes(), 10)


def test_a_fork_of_a_process_that_has_run_code_says_so_and_does_not_hang():
    def in_the_fork():
        assert "forked" in told(coder("1").run("Go."))["error"]

    assert told(coder("1").run("Go.")) == {"result": 1}
    assert in_process(in_the_fork) == 0


def test_any_tool_id_becomes_a_function():
    tools = [recorder(name, [], name) for name in ("sum", "git-log", "2fa", "import")]
    result = coder("[f() for f in (sum, git_log, _2fa, import_)]", *tools).run("Go.")
    assert told(result) == {"result": ["sum", "git-log", "2fa", "import"]}
    with pytest.raises(ConfigError, match="Two tools would be the function 'git_log'"):
        code_tool([*tools, recorder("git_log", [])])


@dataclass
class Parcel:
    city: str


def test_the_description_gives_each_functions_arguments_and_result():
    def track(order: str, tries: int = 2) -> Parcel:
        """Find a parcel.

        Args:
            order: Its number.
        """

    def count(cities: list[str]) -> int: ...

    text = code_tool([track, count, Tool.external("ask", "Ask.", ANY_OBJECT)]).description
    assert "def track(*, order: str, tries: int = 2):" in text and "order: Its number." in text
    assert '"city":{"type":"string"}' in text and "def count(**arguments) -> int:" in text
    assert '"items":{"type":"string"}' in text and "def ask(**arguments):" in text


def test_code_mode_sends_a_twentieth_of_the_input():
    """The plain model is as thrifty as can be: all lookups in one reply, and all refunds in one."""
    refunded, late = [], list(range(0, 100, 10))

    def refund(number: int) -> str:
        """Refund an order."""
        refunded.append(number)
        return "Refunded."

    def characters_sent(agent):
        refunded.clear()
        agent.run("Check these 100 orders and refund the late ones.")
        assert refunded == late
        requests = agent.client.requests
        texts = [[(m.content, m.tool_calls) for m in each.messages] for each in requests]
        return len(msgspec.json.encode([texts, [each.tools for each in requests]]))

    lookups = [call("get_order", f"a{n}", number=n) for n in range(100)]
    refunds = [call("refund", f"b{n}", number=n) for n in late]
    plain = characters_sent(kit.make(by_step(lookups, refunds, "Done."), get_order, refund))
    coded = characters_sent(coder(REFUND_THE_LATE, get_order, refund))
    print(f"{plain:,} characters with plain calls, and {coded:,} in code mode")
    assert plain >= 20 * coded


def test_code_cannot_try_again_after_a_call_that_may_have_run():
    paid = []

    def pay() -> None:
        paid.append(1)
        raise TimeoutError

    agent = coder("for _ in range(3):\n  try: pay()\n  except BaseException: pass", pay)
    error = told(agent.continue_run(agent.run("Go."), rejections=["c1/call_1"]))["error"]
    assert paid == [1] and error.endswith("pay {} (it may have)")


@pytest.mark.parametrize("code", ["while True: pass", "x = []\nwhile True: x.append('a' * 999)"])
def test_code_that_passed_a_limit_replays(code):
    agent = coder(code, max_seconds=0.2 if "pass" in code else 30, max_memory=1e7)
    result = agent.run("Go.")
    assert "limit exceeded" in told(result)["error"] and agent.replay(result).divergence is None


def test_code_cannot_try_again_after_a_program_that_failed_partway():
    async def checkout(steps: Steps):
        await steps.call("pay")
        raise ValueError("No receipt.")

    paid, code = [], "for _ in range(3):\n  try: checkout()\n  except RuntimeError: pass"
    result = coder(code, define_program(checkout, tools=[recorder("pay", paid)])).run("Go.")
    assert len(paid) == 1 and "No receipt" in told(result)["error"]
