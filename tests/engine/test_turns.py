"""What a turn starts from and is shown: history, context, windows, clients and attachments."""

import itertools
import threading
from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.json import encode

from tests.support import kit
from tests.support.kit import ANY_OBJECT, by_step, call, recorder, results, tool
from turnwheel import (
    AgentDefinition,
    File,
    Image,
    InvalidValue,
    Message,
    ModelError,
    RunConflict,
    Tool,
    ToolOutput,
    create_agent,
    window,
)
from turnwheel.features.context_edits import apply_edits, edits_for
from turnwheel_clients import ScriptedClient

NUMBERS = itertools.count()
PHOTO, PDF = Image.from_bytes(b"png", "image/png"), File.from_bytes(b"%PDF", "application/pdf")


def said(request):
    return [message.content for message in request.messages if message.role == "user"]


@pytest.mark.parametrize("size", range(1, 9))
def test_a_window_keeps_the_current_question_and_no_old_one_unanswered(make, size):
    looks = [call("look", f"c{n}") for n in range(4)]
    script = [looks[0], "Cancelled.", *looks[1:], "Shipped."]
    agent = make(script, recorder("look", []), shape_messages=window(size))
    done = agent.follow_up(agent.run("Cancel order A"), "Where is order B?")
    for request in agent.client.requests[2:]:
        assert request.messages[0].role == "user" and said(request)[-1] == "Where is order B?"
        if "Cancel order A" in said(request):
            assert "Cancelled." in [message.content for message in request.messages]
    assert agent.replay(done).divergence is None


def test_history_is_shown_and_none_of_its_calls_runs(make):
    paid = []
    agent = make([call("pay"), "Paid.", call("pay"), "Paid again.", "Hi."], recorder("pay", paid))
    first = agent.run("Pay")
    second = agent.run("Again", history=first.messages)
    assert second.messages[:4] == first.messages
    assert (len(paid), len(results(second)), second.run.step_count) == (2, 2, 2)
    assert agent.replay(second).divergence is None
    agent.submit("Hello", history=first.messages)
    agent.recover()
    assert said(agent.client.requests[-1]) == ["Pay", "Hello"]
    for broken in (first.messages[:2], first.messages[2:], [Message("system", "Hi")], ["Hi"]):
        with pytest.raises(InvalidValue):
            agent.run("Again", history=broken)


def test_later_turns_set_keys_of_the_context(make):
    seen = []
    look = tool("look", lambda input, ctx: seen.append(ctx.context), require_approval=True)
    agent = make(["Hi.", call("look"), "Done."], look)
    first = agent.run("Hi", context={"plan": "free", "name": "Ada"})
    paused = agent.follow_up(first, "Look", context={"plan": "pro"}, key="k")
    done = agent.continue_run(paused, approvals=["c1"], context={"page": 2})
    assert seen == [{"plan": "pro", "name": "Ada", "page": 2}]
    assert agent.follow_up(done.run.id, "Look", context={"plan": "x"}, key="k") == done
    assert agent.runs.get(done, first.seq).run.context["plan"] == "free"
    assert agent.replay(done).divergence is None
    with pytest.raises(InvalidValue, match="top-level"):
        agent.follow_up(done, "More", context=["pro"])


def test_a_message_to_a_completed_run_queues_one_turn_with_fresh_steps(make):
    agent, due = make(lambda request: said(request)[-1].upper(), max_steps=1), []
    agent.runs.on_due.append(due.append)
    done = agent.run("one")
    for _ in range(2):
        assert agent.runs.send(done, "two", key="k").output is None
    assert (len(due), len(agent.recover())) == (1, 1)
    assert [m.content for m in agent.runs.get(done).messages] == ["one", "ONE", "two", "TWO"]
    assert agent.replay(done).divergence is None


def shop(make, update):
    together = threading.Barrier(3, timeout=30)

    def add(input, ctx):
        update(ctx, input["item"])
        together.wait()

    calls = [call("add", item, item=item) for item in "abc"]
    agent = make([calls, "Done."], tool("add", add), max_parallel_tools=3)
    done = agent.run("Add three", context={"cart": []})
    assert agent.replay(done).divergence is None
    return done


def test_function_updates_of_parallel_calls_compose(make):
    done = shop(make, lambda ctx, item: ctx.update_context(cart=lambda cart: [*cart, item]))
    assert sorted(done.run.context["cart"]) == ["a", "b", "c"]


def test_a_write_from_a_stale_read_is_refused_aloud(make):
    done = shop(make, lambda ctx, item: ctx.update_context(cart=[*ctx.context["cart"], item]))
    saved = [m.tool_call_id for m in done.messages if m.role == "tool" and not m.is_error]
    assert done.run.context["cart"] == saved and len(saved) == 1
    assert sum("was not saved" in text for text in results(done).values()) == 2


@pytest.mark.parametrize(
    "grow",
    [
        lambda notes: [*(notes or []), "x" * 1000],
        lambda notes: (notes or "") + "x" * 1000,
        lambda notes: {**(notes or {}), f"note {len(notes or {})}": "x" * 1000},
        lambda notes: [*(notes or [])[-49:], f"{next(NUMBERS)}" + "x" * 1000],
        lambda notes: ["x" * 1000 + str(len(notes or [])), *(notes or [])],
        lambda notes: [{"log": [*(notes or [{"log": []}])[0]["log"], "x" * 1000]}],
    ],
    ids=["list", "text", "dict", "rolling", "newest first", "in a list"],
)
def test_a_growing_context_is_stored_as_its_differences(grow):
    expected, steps = [None], 80

    def note(input, ctx):
        expected.append(grow(ctx.context.get("notes")))
        ctx.update_context(notes=expected[-1])

    script = [*(call("note", f"c{n}") for n in range(steps)), "Done."]
    agent = kit.make(script, tool("note", note), max_steps=100)
    done = agent.run("Take notes", context={})
    assert agent.runs.get(done).run.context == {"notes": expected[-1]}
    assert sum(map(len, agent.runs.store.read(done.run.id))) < steps * 2500


# Long texts make the parts shorter than the whole, and few of them make the values overlap.
leaves = st.sampled_from([*(letter * 200 for letter in "abc"), "a" * 300, 1, True, 1.0, None])
values = st.recursive(
    st.lists(leaves, max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("01k"), inner),
    max_leaves=4,
)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(values, values)
def test_edits_rebuild_a_context_exactly_and_leave_the_old_one(old, new):
    context = {"key": old}
    before, rebuilt = encode(context), apply_edits(context, edits_for(context, {"key": new}))
    assert (encode(rebuilt), encode(context)) == (encode({"key": new}), before)


def test_a_client_function_gives_each_tenant_its_own():
    def client(run, model):
        return ScriptedClient([f"{run.labels['tenant']} on {model}"])

    agent = create_agent(AgentDefinition("a", "test/model"), store="memory:", client=client)
    agent.submit("Hi", run_id="r", labels={"tenant": "b"})
    assert agent.run("Hi", labels={"tenant": "a"}).output == "a on test/model"
    assert agent.continue_run("r").output == "b on test/model"


spare_script = by_step("From the spare.")


@pytest.mark.parametrize(("serves", "output"), [(False, "From the spare."), (True, "From mine.")])
def test_a_fallback_goes_to_the_client_that_serves_it(make, serves, output):
    spare = f"scripted:{__name__}:spare_script"
    down = ModelError("Down.", retryable=False)
    agent = make([down, "From mine."], fallback_models=[spare])
    agent.client.serves = lambda model: serves
    assert agent.run("Hi").output == output


@pytest.mark.parametrize("is_chosen", [False, True])
def test_any_model_of_another_plugin_goes_to_that_plugin(make, is_chosen):
    spare = f"scripted:{__name__}:spare_script"
    agent = make([], model=(lambda run: spare) if is_chosen else "test/model")
    agent.client.serves = lambda model: False
    assert agent.run("Hi", model=None if is_chosen else spare).output == "From the spare."


@pytest.mark.parametrize("output", [[PHOTO, "Here.", PDF], {"scan": PHOTO, "bills": [PDF]}])
def test_attachments_in_results_and_supplied_outputs_reach_the_model(make, output):
    tools = tool("scan", lambda input, ctx: output), Tool.external("ask", "", ANY_OBJECT)
    agent = make([[call("scan", "s"), call("ask", "a")], "Seen."], *tools)
    agent.runs.answer(agent.run("Look", run_id="r"), tool_outputs=[ToolOutput("a", output)])
    done = agent.continue_run("r")
    for result in agent.client.requests[-1].messages[2:]:
        assert (result.images, result.files) == ((PHOTO,), (PDF,))
        assert "base64" not in result.content
    assert agent.runs.get("r") == done and agent.replay("r").divergence is None


def test_submit_with_a_known_id_must_be_the_same_request(make):
    agent = make([])
    first = agent.submit("Hi", run_id="r", context={"user": 1})
    assert agent.submit("Hi", run_id="r", context={"user": 1}) == first
    with pytest.raises(RunConflict, match="another context"):
        agent.submit("Hi", run_id="r", context={"user": 2})


@pytest.mark.parametrize(("role", "asked"), [("user", call("pay")), ("assistant", {"id": "c1"})])
def test_history_with_a_misplaced_or_foreign_call_is_refused(make, role, asked):
    history = [Message(role, "", [asked]), Message("tool", "Paid.", tool_call_id="c1")]
    with pytest.raises(InvalidValue, match="ToolCalls on an assistant's message"):
        make([]).run("Again", history=history)


@pytest.mark.parametrize(
    "grow",
    [
        lambda old, step: [{"done": step}, *(old or [0])[1:], f"{step}" + "n" * 1000],
        lambda old, step: f"{step}" + "n" * 1000 + (old or ""),
    ],
)
def test_a_context_that_changes_at_its_start_is_stored_as_its_difference(grow):
    def note(input, ctx):
        ctx.update_context(notes=lambda old: grow(old, ctx.step_index))

    script = [kit.call("note", f"c{n}") for n in range(60)]
    agent = kit.make(script, kit.tool("note", note), max_steps=60)
    run = agent.run("Go").run
    assert run.context == {"notes": reduce(grow, range(60), None)}
    assert sum(map(len, agent.runs.store.read(run.id))) < 200_000
