"""Programs: tools made of other tools' calls."""

import asyncio
import json
import threading
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import date

import pytest

from tests.support import kit
from tests.support.kit import ANY_OBJECT, Clock, by_step, call, pending, recorder, reply, results
from turnwheel import (
    Budget,
    ConfigError,
    File,
    Image,
    InvalidAnswer,
    Message,
    RunConflict,
    RuntimeContext,
    Sleep,
    Steps,
    Tool,
    ToolDecision,
    ToolFailed,
    ToolOutput,
    define_program,
    define_tool,
)


@pytest.fixture(params=["sync", "async"])
def via(request):
    return kit.through_async if request.param == "async" else lambda agent: agent


@pytest.fixture
def store(sqlite_url):
    return sqlite_url


def bank(log, fee=0, **deposit_options):
    """`fee` stands for a deploy that changes the code."""
    withdraw = recorder("withdraw", log)
    deposit = recorder("deposit", log, **{"require_approval": True, **deposit_options})

    @define_program(tools=[withdraw, deposit])
    async def transfer(amount: int, steps: Steps) -> str:
        """Move money between accounts."""
        await steps.call(withdraw, out=amount)
        try:
            await steps.call(deposit, into=amount - fee)
        except ToolFailed as failure:
            return f"The deposit was {failure.outcome}."
        return "Moved."

    return transfer


def teller(program, **options):
    script = by_step(reply(call("transfer", amount=5), tokens=7), reply("Done.", tokens=7))
    return kit.make(script, program, **options)


def running(function, *tools, max_calls=10_000, **options):
    """An agent that calls `function` once, as a program."""
    program = define_program(function, tools=tools, id="job", max_calls=max_calls)
    return kit.make(by_step(call("job"), "Done."), program, **options)


def told(result):
    return json.loads(results(result)["c1"])


def test_an_inner_call_waits_for_its_approval_in_another_agent(store, via):
    log = []
    paused = via(teller(bank(log), store=store)).run("Move it.")
    (question,) = paused.run.pause.pending_tool_calls
    assert (question.call.id, question.call.input) == ("c1/call_2", {"into": 5})
    assert question.made_by == call("transfer", amount=5)
    agent = via(teller(bank(log), store=store))
    assert [each.made_by for each in agent.runs.questions()] == [question.made_by]
    done = agent.continue_run(paused, approvals=["c1/call_2"])
    assert (results(done), log) == ({"c1": "Moved."}, [{"out": 5}, {"into": 5}])
    assert agent.replay(done).divergence is None


def test_a_program_spends_no_tokens_and_needs_no_price():
    script = by_step(reply(call("transfer", amount=5), tokens=7, cost=0.1), reply("Done.", cost=0))
    program = bank([], require_approval=False)
    done = kit.make(script, program, budget=Budget(tokens=8, cost=1)).run("Move it.")
    assert (done.output, done.usage.total_tokens, done.usage.cost) == ("Done.", 7, 0.1)


def test_a_rejection_and_an_expiry_are_raised_in_the_program(via):
    log, clock = [], Clock()
    agent = via(teller(bank(log, expires_after=60), setup=clock.setup))
    rejected = agent.continue_run(agent.run("Move it."), rejections=["c1/call_2"])
    assert results(rejected) == {"c1": "The deposit was rejected."}
    paused = agent.run("Move it.")
    clock.advance(61)
    with pytest.raises(InvalidAnswer):
        agent.continue_run(paused, approvals=["c1/call_2"])
    agent.recover()
    assert results(agent.runs.get(paused.run.id)) == {"c1": "The deposit was expired."}
    assert log == [{"out": 5}] * 2


def test_the_model_is_told_of_an_edit():
    log = []
    agent = teller(bank(log))
    edit = ToolDecision("c1/call_2", input={"into": 4})
    done = agent.continue_run(agent.run("Move it."), approvals=[edit])
    assert log[-1] == {"into": 4} and told(done)["result"] == "Moved."
    assert told(done)["edited"] == [{"name": "deposit", "arguments": {"into": 4}}]


def test_the_model_is_told_of_an_edit_in_an_inner_program():
    async def job(steps: Steps):
        return [await steps.call("transfer", amount=5)]

    agent, edit = running(job, bank([])), ToolDecision("c1/call_1/call_2", input={"into": 4})
    done = agent.continue_run(agent.run("Go."), approvals=[edit])
    assert told(done)["result"] == ["Moved."]
    assert told(done)["edited"] == [{"name": "deposit", "arguments": {"into": 4}}]


def test_a_long_program_resumes_from_its_checkpoints_and_lists_both_ends_of_its_effects(store):
    async def job(steps: Steps):
        for n in range(400):
            await steps.call("gated" if n in (300, 350) else "pay", n=n)
        raise ToolFailed(f"Not for {steps.context}.")

    log = []
    tools = recorder("pay", log), recorder("gated", log, require_approval=True)
    agent = running(job, *tools, store=store)
    result = agent.run("Go.", context=["Kim"])
    for number in (301, 351):
        result = agent.continue_run(result, approvals=[f"c1/call_{number}"])
    lines = told(result)["error"].splitlines()
    assert log == [{"n": n} for n in range(400)] and "Not for ['Kim']" in lines[0]
    assert lines[2::150] == ['pay {"n": 0}', "(100 more calls)", 'pay {"n": 399}']


def test_changed_code_runs_nothing_until_it_is_put_back(store, via):
    log = []
    old, new = (via(teller(bank(log, fee), store=store)) for fee in (0, 1))
    asked = new.continue_run(old.run("Move it."), approvals=["c1/call_2"])
    assert pending(asked) == [("c1", "interrupted")] and log == [{"out": 5}]
    reason = asked.run.pause.pending_tool_calls[0].reason
    assert 'deposit {"into": 5}, it now asks for deposit {"into": 4}' in reason
    assert reason.endswith('do not repeat them:\nwithdraw {"out": 5}')
    asked = new.continue_run(asked, approvals=["c1"])
    assert pending(asked) == [("c1", "interrupted")] and log == [{"out": 5}]
    done = old.continue_run(asked, approvals=["c1"])
    assert (results(done), log) == ({"c1": "Moved."}, [{"out": 5}, {"into": 5}])
    assert old.replay(done).divergence is None
    assert [each.kind for each in new.replay(done).divergences] == ["program"]


def test_a_deploy_may_change_what_is_still_to_come(store):
    log = []
    gated = recorder("gated", log, require_approval=True)

    async def old(steps: Steps):
        await steps.call(gated)

    async def new(steps: Steps, times: int = 2):
        await steps.call(gated)
        return times

    paused = running(old, gated, store=store).run("Go.")
    done = running(new, gated, store=store).continue_run(paused, approvals=["c1/call_1"])
    assert (told(done), log) == (2, [{}])


def test_a_fork_asks_before_each_effect_and_a_rerun_has_none():
    log = []
    agent = teller(bank(log))
    paused = agent.run("Move it.")
    fork = agent.fork(paused)
    assert pending(fork) == [("c1", "approval")]
    fork = agent.continue_run(fork, approvals=["c1"])
    assert pending(fork) == [("c1/call_1", "approval")] and log == [{"out": 5}]
    done = agent.continue_run(paused, approvals=["c1/call_2"])
    assert agent.rerun(done).outcome == "same" and len(log) == 2
    assert pending(agent.fork(done, 0, live_tools=["transfer", "withdraw"])) == [
        ("c1/call_2", "approval")
    ]


@pytest.mark.parametrize("value", ["1", 1, "null", None, "", {"result": [1.5]}, {"error": "no"}])
def test_a_result_is_the_value_that_the_tool_returned(value):
    async def job(steps: Steps):
        return [await steps.call("give")]

    assert told(running(job, recorder("give", [], value)).run("Go.")) == [value]


def test_it_calls_external_tools_sub_agents_programs_and_sleepers(store, via):
    log, clock = [], Clock()
    ask = Tool.external("ask", "Ask.", ANY_OBJECT)
    nap = recorder("nap", [], Sleep(3600, 7))
    helper = kit.make(by_step("42"), id="helper").as_tool()
    inner = bank(log)

    async def job(steps: Steps):
        first = await steps.gather(steps.call(ask), steps.call(nap), steps.call(helper, input="?"))
        return [*first, await steps.call(inner, amount=2)]

    agent = via(running(job, ask, nap, helper, inner, store=store, setup=clock.setup))
    paused = agent.run("Go.")
    assert pending(paused) == [("c1/call_1", "external_output"), ("c1/call_2", "timer")]
    agent.continue_run(paused, tool_outputs=[ToolOutput("c1/call_1", {"a": 1})])
    clock.advance(3600)
    paused = agent.continue_run(paused.run.id)
    assert paused.run.pause.pending_tool_calls[0].made_by.name == "job"
    done = agent.continue_run(paused, approvals=["c1/call_4/call_2"])
    assert told(done) == [{"a": 1}, 7, "42", "Moved."] and len(log) == 2
    assert agent.replay(done).divergence is None


def test_gather_keeps_the_order_past_the_size_of_a_reply_and_makes_every_call(via):
    seen = []

    def half(n: int) -> int:
        seen.append(n)
        return n // 2 if n else 1 // n

    async def job(steps: Steps):
        values = await steps.gather(*(steps.call(half, n=n) for n in range(1, 300)))
        mixed = steps.call(half, n=0), steps.call(half, n="x"), steps.call("nothing")
        failures = await steps.gather(*mixed, return_exceptions=True)
        with pytest.raises(ToolFailed, match=r"half: .*by zero"):
            await steps.gather(steps.call(half, n=0), steps.call(half, n=1000))
        return [values, [each.outcome for each in failures], await steps.gather()]

    halves = [n // 2 for n in range(1, 300)]
    assert told(via(running(job, half)).run("Go.")) == [halves, ["error", "refused", "refused"], []]
    assert seen[-1] == 1000


def test_the_function_starts_once_in_a_drive_and_its_facts_repeat():
    starts, clock = [], Clock()

    async def job(steps: Steps):
        starts.append((steps.started_at, steps.random.random(), steps.context, steps.deps))
        for _ in range(20):
            await steps.call("count")
        await steps.call("gated")

    count = kit.tool("count", lambda input, ctx: ctx.update_context(n=lambda n: n + 1))
    gated = recorder("gated", [], require_approval=True)
    agent = running(job, count, gated, setup={**clock.setup, "deps": "db"})
    paused = agent.run("Go.", context={"n": 0})
    clock.advance(60)
    done = agent.continue_run(paused, approvals=["c1/call_21"], context={"other": 1})
    assert len(starts) == 2 and starts[0] == starts[1] and starts[0][2:] == ({"n": 0}, "db")
    assert done.run.context == {"n": 20, "other": 1}
    paused = agent.run("Go.", context={"n": 0})
    done = agent.continue_run(paused, approvals=["c1/call_21"], context={"n": 5})
    assert done.run.context == {"n": 5} and "was not saved" in told(done)["error"]
    assert starts[2][1] != starts[0][1]


def test_arguments_are_typed_in_both_directions():
    @dataclass
    class Trip:
        day: date

    def book(trip: Trip) -> str:
        return trip.day.strftime("%A")

    async def plan(trip: Trip, steps: Steps[str]) -> str:
        """Plan a trip."""
        return await steps.call(book, trip=trip)

    program = define_program(plan, tools=[book])
    assert (program.description, [*program.parameters["properties"]]) == ("Plan a trip.", ["trip"])
    agent = kit.make(by_step(call("plan", trip={"day": "2027-01-04"}), "Done."), program)
    assert results(agent.run("Go.")) == {"c1": "Monday"}


async def sleeps(steps):
    await asyncio.sleep(1)


async def yields(steps):
    await asyncio.sleep(0)


async def forgets(steps):
    steps.call("pay", n=2)


async def repeats(steps):
    step = steps.call("look")
    await step
    await step


async def never_ends(steps):
    while True:
        await steps.call("look")


async def raises(steps):
    return 1 / 0


async def exits(steps):
    raise SystemExit(3)


async def gives_junk(steps):
    return object()


@pytest.mark.parametrize(
    ("then", "error"),
    [
        (sleeps, "may await only steps.call"),
        (yields, "may await only steps.call"),
        (forgets, "'pay' was never awaited"),
        (repeats, "only once"),
        (never_ends, "more than its 9 calls"),
        (raises, "ZeroDivisionError"),
        (exits, "SystemExit"),
        (gives_junk, "cannot be stored"),
    ],
)
def test_a_failure_names_its_cause_and_the_calls_that_had_an_effect(via, then, error):
    async def job(steps: Steps):
        await steps.gather(steps.call("look"), steps.call("pay", n=1))
        return await then(steps)

    log = []
    agent = via(
        running(job, recorder("look", [], read_only=True), recorder("pay", log), max_calls=9)
    )
    done = agent.run("Go.")
    assert error in told(done)["error"] and log == [{"n": 1}]
    assert told(done)["error"].endswith('do not repeat them:\npay {"n": 1}')
    assert agent.replay(done).divergence is None


def test_a_call_in_finally_waits_for_the_real_end(via, caplog):
    log = []

    async def job(steps: Steps):
        try:
            await steps.call("gated")
        finally:
            await steps.call("unlock", last=True)

    agent = via(
        running(job, recorder("gated", log, require_approval=True), recorder("unlock", log))
    )
    paused = agent.run("Go.")
    assert log == [] and not caplog.records
    agent.continue_run(paused, approvals=["c1/call_1"])
    assert log == [{}, {"last": True}]


def test_a_function_that_is_busy_when_its_task_is_cancelled_is_ended_at_its_next_call():
    is_busy, may_go_on, has_ended = (threading.Event() for _ in range(3))
    log, kept = [], []

    async def job(steps: Steps):
        try:
            is_busy.set()
            may_go_on.wait(30)
            await steps.call("pay")
        finally:
            has_ended.set()

    async def main():
        try:
            await running(job, recorder("pay", log)).arun("Go.")
        except asyncio.CancelledError as error:
            kept.append(error)  # Its traceback keeps the garbage collector from the function.

    async def cancel_when_busy():
        task = asyncio.create_task(main())
        await asyncio.to_thread(is_busy.wait, 30)
        task.cancel()
        await task

    asyncio.run(cancel_when_busy())
    may_go_on.set()
    assert has_ended.wait(10) and kept and not log


def test_a_program_that_catches_a_cancel_can_call_no_more(via, caplog):
    paid = []

    def pay(n: int) -> None:
        paid.append(n)
        agent.runs.cancel("run")

    async def job(steps: Steps):
        for n in range(50):
            try:
                await steps.call(pay, n=n)
            except BaseException:
                continue

    agent = via(running(job, pay))
    assert agent.run("Go.", run_id="run").run.stop_reason == "cancelled" and paid == [0]
    assert "went on calling" in caplog.text
    assert told(agent.follow_up("run", "And?"))["error"].endswith('pay {"n": 0}')


def test_a_bad_definition_is_refused():
    async def no_steps(n: int): ...
    async def with_context(steps: Steps, ctx: RuntimeContext): ...
    def not_async(steps: Steps): ...
    async def fine(steps: Steps): ...

    for function, options, error in [
        (no_steps, {}, "takes a Steps parameter"),
        (with_context, {}, "no RuntimeContext"),
        (not_async, {}, "an async function"),
        (fine, {"timeout": 1}, "no option 'timeout'"),
        (fine, {"max_calls": 0}, "max_calls"),
        (fine, {"tools": lambda run: []}, "a list"),
    ]:
        with pytest.raises(ConfigError, match=error):
            define_program(function, **{"tools": [], **options})


def test_a_sub_agent_takes_a_typed_task():
    @dataclass
    class Task:
        order: int
        urgent: bool = False

    clerk = kit.make(by_step("Filed."), id="clerk")
    script = by_step(
        call("clerk", input={"order": "x"}), call("clerk", "c2", input={"order": 7}), "Done."
    )
    agent = kit.make(script, clerk.as_tool(input_type=Task))
    done = agent.run("Go.")
    assert "Invalid arguments" in results(done)["c1"] and results(done)["c2"] == "Filed."
    (child,) = agent.runs.list(parent_id=done.run.id)
    assert agent.runs.get(child.id).run.input == {"order": 7, "urgent": False}


@pytest.mark.parametrize("attachments", [True, False])
def test_a_sub_agent_gets_the_users_attachments_only_if_asked(attachments):
    photo, invoice = Image("https://example.com/a.png"), File("https://example.com/a.pdf", "a.pdf")
    reader = kit.make(by_step("A cat."), id="reader")
    tool = reader.as_tool(attachments=attachments)

    async def job(steps: Steps):
        await steps.call(tool, input="Read it.")

    script = by_step("Noted.", [call("reader", input="Look."), call("job", "c2")], "Done.")
    agent = kit.make(script, tool, define_program(job, tools=[tool]))
    agent.follow_up(agent.run(Message.user("Here.", [photo], [invoice])), "What is it?")
    got = [(each.messages[0].images, each.messages[0].files) for each in reader.client.requests]
    assert got == [((photo,), (invoice,)) if attachments else ((), ())] * 2


def test_a_sub_agent_in_the_background_gets_the_attachments_too():
    photo, reader = Image("https://example.com/a.png"), kit.make(by_step("A cat."), id="reader")
    script = by_step(call("reader", input="Look."), "Wait.", "A cat.")
    agent = kit.make(script, reader.as_tool(attachments=True, background=True))
    agent.run(Message.user("Here.", [photo]))
    agent.recover()
    assert reader.client.requests[0].messages[0].images == (photo,)


def test_a_program_in_the_background_is_answered_on_its_own_run():
    log = []
    script = by_step(call("transfer", amount=5), "Wait.", "Done.")
    agent = kit.make(script, define_tool(bank(log), background=True))
    agent.run("Move it.", run_id="run")
    agent.recover()
    (question,) = agent.runs.questions()
    agent.continue_run(question.run_id, approvals=[question.call.id])
    agent.recover()
    assert "Moved." in agent.runs.get("run").messages[-2].content and len(log) == 2


def test_a_childs_start_renews_nothing_unless_its_parent_was_touched(sqlite_url):
    clerk = kit.make(by_step("Filed."), id="clerk")
    agent = kit.make(
        by_step(call("clerk", input="File."), "Done."), clerk.as_tool(), store=sqlite_url
    )
    renewals = []
    agent.runs.store.renew = lambda *args: renewals.append(args) or ()
    assert agent.run("Go.").output == "Done." and not renewals


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_cancel_that_comes_before_the_child_exists_reaches_it(sqlite_url, has_ended):
    def cancel(message, run):
        if has_ended:  # The parent's lease runs out, so the cancel is acted on at once.
            agent.runs.store.release("run", tokens[-1])
        agent.runs.cancel("run")
        return message

    clerk = kit.make(by_step("Filed."), id="clerk", check_input=cancel)
    agent = kit.make(by_step(call("clerk", input="File.")), clerk.as_tool(), store=sqlite_url)
    tokens, append = [], agent.runs.store.append
    agent.runs.store.append = lambda commit: tokens.append(commit.token) or append(commit)
    with pytest.raises(RunConflict) if has_ended else nullcontext():
        agent.run("Go.", run_id="run")
    assert agent.runs.get("run").run.stop_reason == "cancelled" and not clerk.client.requests


def test_the_attachments_of_inner_results_reach_the_model_once():
    photo = Image("https://example.com/door.png")
    camera = recorder("camera", [], ["A door.", photo], read_only=True)

    async def look_twice(steps: Steps) -> str:
        return await steps.call(camera) + await steps.call(camera)

    agent = running(look_twice, camera)
    result = agent.run("Look.")
    assert (result.messages[2].content, result.messages[2].images) == ("A door.A door.", (photo,))
    assert agent.replay(result).divergence is None


@pytest.mark.parametrize("depth", [1, 2])
def test_an_edit_tells_the_model_exactly_what_a_waiting_program_had_done(depth):
    def notes_after_edit(*names):
        async def job(steps: Steps):
            for name in names:
                await steps.call(name, n=1)

        async def outer(steps: Steps):
            await steps.call("job")

        tools = recorder("withdraw", []), recorder("look", [], read_only=True)
        program = define_program(job, tools=[*tools, recorder("pay", [], require_approval=True)])
        program = program if depth == 1 else define_program(outer, tools=[program], id="job")
        agent = kit.make([call("job"), "Done."], program)
        edited = agent.follow_up(agent.run("Go."), "Never mind.", replacing=0)
        assert agent.replay(edited).divergence is None
        notes = (each.content for each in agent.client.requests[-1].messages if each.hidden)
        return [json.loads(line) for note in notes for line in note.splitlines()[1:]]

    assert notes_after_edit("look", "pay") == []
    (effect,) = notes_after_edit("withdraw", "look", "pay")
    assert (effect["tool"], effect["arguments"], effect["outcome"]) == ("withdraw", {"n": 1}, "ok")


def test_rejecting_an_interrupted_program_still_tells_the_model_its_effects(store):
    old, new = (teller(bank([], fee), store=store) for fee in (0, 1))
    asked = new.continue_run(old.run("Move it."), approvals=["c1/call_2"])
    assert told(new.continue_run(asked, rejections=["c1"]))["error"].endswith('withdraw {"out": 5}')


def test_a_program_that_fails_tells_of_an_edit_in_an_inner_program():
    async def job(steps: Steps):
        await steps.call("transfer", amount=50)
        raise ValueError("No receipt.")

    agent = running(job, bank([]))
    edit = ToolDecision("c1/call_1/call_2", input={"into": 5})
    assert '{"into": 5}' in told(agent.continue_run(agent.run("Go."), approvals=[edit]))["error"]


def test_dicts_keep_their_order_into_a_program_and_out_of_it():
    async def job(steps: Steps):
        return {name: at for at, name in enumerate(await steps.call("rank"))}

    done = running(job, recorder("rank", [], {"zoe": 9, "amy": 1})).run("Go.")
    assert results(done) == {"c1": '{"zoe":0,"amy":1}'}


def test_a_program_cannot_return_sleep():
    async def job(steps: Steps):
        return Sleep(60, "Time has passed.")

    assert "cannot return Sleep" in told(running(job).run("Go."))["error"]


def add_seat(ctx: RuntimeContext) -> None:
    ctx.update_context(seats=lambda seats: seats + 1)


def test_a_program_in_the_background_cannot_count_on_from_an_old_value():
    async def job(steps: Steps):
        await steps.call(add_seat)

    program = define_program(job, tools=[add_seat], background=True)
    script = by_step([call("job"), call("add_seat", "c2")], "Wait.", "Done.")
    agent = kit.make(script, program, add_seat)
    agent.run("Go.", run_id="run", context={"seats": 10})
    agent.recover()
    assert "cannot see what 'seats' holds" in agent.runs.get("run").messages[-2].content


@pytest.mark.parametrize("kind", ["program", "sub_agent"])
def test_an_inner_gate_sees_what_the_context_has_become_during_a_wait(store, kind):
    async def job(input: str, steps: Steps):
        for name in ("add_seat", "ask", "pay"):
            await steps.call(name)
        return steps.context

    log = []
    pay = recorder("pay", log, require_approval=lambda input, ctx: ctx.context["is_frozen"])
    tools = add_seat, recorder("ask", [], require_approval=True), pay
    calls = (call(name, f"call_{n}") for n, name in enumerate(("add_seat", "ask", "pay"), 1))
    if kind == "program":
        inner = define_program(job, tools=tools)
    else:
        inner = kit.make(by_step(*calls, "Paid."), *tools, id="job").as_tool()
    agent = kit.make(by_step(call("job", input="Pay."), "Done."), inner, store=store)
    paused = agent.run("Go.", context={"is_frozen": False, "seats": 0})
    paused = agent.continue_run(paused, approvals=["c1/call_2"], context={"is_frozen": True})
    assert (pending(paused), log) == ([("c1/call_3", "approval")], [])
    done = agent.continue_run(paused, approvals=["c1/call_3"], context={"is_frozen": False})
    assert done.run.context == {"is_frozen": False, "seats": int(kind == "program")}
    assert done.messages[2].outcome == "ok" and agent.replay(done).divergence is None


def test_a_program_that_waited_overwrites_nothing_that_changed_meanwhile():
    def set_credit(amount: int, ctx: RuntimeContext) -> None:
        ctx.update_context(credit=amount)

    async def job(steps: Steps):
        await steps.call("set_credit", amount=steps.context["credit"] - 10)

    agent = running(job, define_tool(set_credit, require_approval=True))
    paused = agent.run("Go.", context={"credit": 100})
    done = agent.continue_run(paused, approvals=["c1/call_1"], context={"credit": 600})
    assert (done.run.context, done.messages[2].outcome) == ({"credit": 600}, "unknown")


def test_an_edits_note_leaves_out_no_effect_of_a_program_that_failed():
    async def job(steps: Steps):
        for n in range(60):
            await steps.call("pay", invoice=7000 + n)
        raise ValueError

    agent = running(job, recorder("pay", []))
    note = agent.runs.send(agent.run("Go."), "No.", replacing=0).messages[1].content
    assert all(str(7000 + n) in note for n in range(60))


def test_a_program_passes_on_only_as_many_attachments_as_a_request_can_hold():
    def shoot(n: int) -> Image:
        return Image(f"https://example.com/{n}.png")

    async def job(steps: Steps):
        await steps.gather(*(steps.call(shoot, n=n) for n in range(150)))

    result = running(job, shoot).run("Go.").messages[2]
    assert result.images == tuple(map(shoot, range(130, 150))) and "first 130" in result.content


def test_a_timeout_that_could_not_be_kept_is_refused():
    with pytest.raises(ConfigError, match="takes no timeout"):
        define_tool(bank([]), timeout=1)


def test_a_failure_after_an_inner_program_that_only_read_is_not_partial():
    async def survey(steps: Steps):
        await steps.call("look")

    async def job(steps: Steps):
        await steps.call("survey")
        raise ValueError

    inner = define_program(survey, tools=[recorder("look", [], read_only=True)])
    failed = running(job, inner).run("Go.").messages[2]
    assert (failed.outcome, failed.partial) == ("error", False)


def test_keys_given_to_a_background_program_stay_through_its_pauses():
    async def job(steps: Steps):
        await steps.call("ask")
        await steps.call("ask")

    seen = []
    ask = kit.tool("ask", lambda input, ctx: seen.append(ctx.context), require_approval=True)
    program = define_program(job, tools=[ask], background=True)
    agent = kit.make(by_step(call("job"), "Wait.", "Done."), program)
    (run_id,) = agent.run("Go.", run_id="run", context={"n": 0}).background
    agent.recover()
    agent.continue_run(run_id, approvals=["c1/call_1"], context={"n": 10})
    agent.continue_run(run_id, approvals=["c1/call_2"])
    assert seen == [{"n": 10}, {"n": 10}] and agent.runs.get("run").run.context == {"n": 10}
