"""Random replies, answers, timeouts, waits, crashes, copies and cancels, checked after each."""

import itertools
import os
import re
import tomllib
from collections import Counter, deque
from contextlib import closing, contextmanager, suppress
from importlib.resources import files

from attrs import evolve
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.guarantees.crashes import Mortal
from tests.guarantees.generated import HOUR, REPLIES, TOOLS, TROUBLES, Features, World
from tests.guarantees.sizes import FULL
from tests.support.kit import through_async
from turnwheel import (
    Budget,
    InvalidAnswer,
    ModelError,
    RunConflict,
    RunResult,
    ToolDecision,
    ToolOutput,
    UsageSummary,
    open_store,
)
from turnwheel.history.story import story_of, stretch
from turnwheel.kernel.results import waits_of
from turnwheel.runtime.reading import load

SPEC = tomllib.loads((files("turnwheel_specs") / "machine.toml").read_text())
DECLARED = {
    (source, row["trigger"], row["dest"].replace("=", source))
    for row in SPEC["transitions"]
    for source in row["source"]
}

numbers = st.integers(0, 50)
calls = st.lists(
    st.sampled_from((*TOOLS, "helper", "helper", "pay", "charge", "read", "order", "program")),
    min_size=1,
    max_size=3,
)
verdicts = st.lists(st.sampled_from(["yes", "yes", "edit", "no", "output", "later"]), min_size=1)
# How one request goes: the replies, the tools' troubles, when it crashes, and whether it is async.
conditions = st.tuples(
    st.lists(st.one_of(calls, calls, st.sampled_from(list(REPLIES))), max_size=4),
    st.lists(st.sampled_from([None, *TROUBLES]), max_size=6),
    st.none() | st.integers(0, 12),
    st.booleans(),
)
features = st.builds(
    Features, parallel=st.sampled_from([None, 1, 3]), tokens=st.sampled_from([None, 15])
)


class Crash(BaseException):
    pass


def crash():
    raise Crash


def answers_to(pause, verdicts):
    if pause.kind == "human_review":
        return {"human_input": "Less."} if verdicts[0] == "no" else {"accept": True}
    answers = {"approvals": [], "rejections": [], "tool_outputs": []}
    for pending, verdict in zip(pause.pending_tool_calls, itertools.cycle(verdicts)):
        id = pending.call.id
        if verdict == "no" and pending.kind != "timer":
            answers["rejections"].append(id)
        elif verdict == "later":
            continue
        elif pending.kind in ("external_output", "timer") or (
            verdict == "output" and pending.kind == "interrupted"
        ):
            answers["tool_outputs"].append(ToolOutput(id, "supplied"))
        else:
            change = {"cents": 3} if pending.call.name == "pay" else {"input": "Edited."}
            edit = {**pending.call.input, **change} if verdict == "edit" else None
            answers["approvals"].append(ToolDecision(id, input=edit))
    return answers


def effects_in(messages):
    """The intents of the calls that the messages show to have had their effect, or maybe so."""
    done = {m.tool_call_id for m in messages if m.role == "tool" and m.outcome in ("ok", "unknown")}
    calls = (call for m in messages for call in m.tool_calls if call.id in done)
    return {
        call.input["intent"] for call in calls if call.name in ("write", "pay", "wire", "order")
    }


class Runs(RuleBasedStateMachine):
    """Rules act on the current run, which a fork replaces."""

    @initialize(features=features, how=conditions)
    def begin(self, features, how):
        self.world, self.id = World(features), "run"
        self.use(open_store("memory:"))
        self.roots, self.checked, self.earlier_answers = [self.id], {}, []
        self.second_tries, self.approved, self.cancelled = Counter(), set(), {}
        self.agent.submit("Help.", run_id=self.id)
        self.recover(how)

    def use(self, store):
        self.store, self.agent = store, self.world.agent(Mortal(store))
        self.runs = self.agent.runs

    def process(self, how):
        replies, troubles, moment, is_async = how
        self.world.replies, self.world.troubles = deque(replies), deque(troubles)
        agent = self.world.agent(Mortal(self.store, moment, crash))
        return through_async(agent) if is_async else agent

    def attempt(self, how, request):
        """Make a request in a process of its own. False if it was refused."""
        before = self.runs.list()
        try:
            live = request(self.process(how))
        except ModelError as error:
            live = error.result
        except (InvalidAnswer, RunConflict):
            assert self.runs.list() == before, "a refused request changed something"
            return False
        except Crash:
            return True
        if isinstance(live, RunResult):
            stored = self.runs.get(live.run.id)
            for field in ("run", "steps", "messages", "usage", "seq"):
                assert getattr(live, field) == getattr(stored, field), "reloaded is not live"
        return True

    @rule(how=conditions, retry_failed=st.booleans())
    def recover(self, how, retry_failed=False):
        self.attempt(how, lambda agent: agent.recover(self.id, retry_failed=retry_failed))

    @rule(how=conditions, tokens=st.sampled_from([None, 30, 1000]))
    def continue_run(self, how, tokens):
        budget = tokens and Budget(tokens=tokens)
        self.attempt(how, lambda agent: agent.continue_run(self.id, budget=budget))

    @rule(how=conditions, verdicts=verdicts, drive=st.booleans())
    def move_on(self, how, verdicts, drive):
        """Do whatever the run waits for, so that runs get deep."""
        result = self.runs.get(self.id)
        if not result.run.pause:
            finished = result.run.status in ("completed", "failed")
            return self.follow_up(how, None) if finished else self.recover(how)
        answers = answers_to(result.run.pause, verdicts)
        self.note_approvals(result.run.pause, answers)

        def request(agent):
            return (agent.continue_run if drive else agent.runs.answer)(result, **answers)

        if self.attempt(how, request) and self.runs.get(self.id).seq > result.seq:
            self.earlier_answers.append((result, answers))
        return None

    def note_approvals(self, pause, answers):
        approved = {decision.tool_call_id for decision in answers.get("approvals", ())}
        for pending in pause.pending_tool_calls:
            if pending.call.id in approved:
                intent = pending.call.input.get("intent")
                self.approved.add((intent, pending.call.input.get("cents")))
                if pending.kind == "interrupted" and pending.call.name != "charge":
                    self.second_tries[intent] += 1

    @rule(how=conditions, verdicts=verdicts, events=st.integers(2, 4))
    def answer_while_a_call_runs(self, how, verdicts, events):
        result = self.runs.get(self.id)
        if not (pause := result.run.pause) or len(pause.pending_tool_calls) < 2:
            return
        first, *rest = pause.pending_tool_calls
        now = answers_to(evolve(pause, pending_tool_calls=[first]), ["yes"])
        later = answers_to(evolve(pause, pending_tool_calls=rest), verdicts)
        for answers in (now, later):
            self.note_approvals(pause, answers)
        with suppress(InvalidAnswer, RunConflict, ModelError, Crash):
            stream = self.process((*how[:3], False)).stream(run=result, **now)
            with closing(stream):
                list(itertools.islice(stream, events))
                self.runs.answer(result, **later)
                list(stream)

    @rule(how=conditions, verdicts=verdicts)
    def move_on_twice(self, how, verdicts):
        self.move_on(how, verdicts, True)
        self.move_on(how, verdicts, True)

    @rule(how=conditions, which=numbers)
    def resend_an_answer(self, how, which):
        if self.earlier_answers:
            result, answers = self.earlier_answers[which % len(self.earlier_answers)]
            if any(answers.values()):
                assert not self.attempt(how, lambda agent: agent.continue_run(result, **answers))

    @rule(how=conditions, key=st.sampled_from([None, "a", "b"]))
    def follow_up(self, how, key):
        self.cancelled.pop(self.id, None)
        self.attempt(how, lambda agent: agent.follow_up(self.id, f"Turn {key}.", key=key))

    @rule(how=conditions, key=st.sampled_from([None, "c", "d"]))
    def send(self, how, key):
        self.cancelled.pop(self.id, None)  # A message after a cancel begins a new turn.
        self.attempt(how, lambda agent: agent.runs.send(self.id, f"Note {key}.", key=key))

    @rule(how=conditions, verdicts=verdicts, which=numbers, is_cancelled=st.booleans())
    def serve_a_background_call(self, how, verdicts, which, is_cancelled):
        if open_runs := self.runs.get(self.id).background:
            self.cancelled.pop(self.id, None)  # The call outlives a cancel, and begins a turn.
            with self.turned_to(open_runs[which % len(open_runs)]):
                self.recover(how)
                if is_cancelled:
                    self.attempt(how, lambda agent: agent.runs.cancel(self.id))
                elif self.runs.get(self.id).run.pause:
                    self.move_on(how, verdicts, True)

    @contextmanager
    def turned_to(self, run_id):
        conversation, self.id = self.id, run_id
        answered = len(self.earlier_answers)
        yield
        self.id = conversation
        del self.earlier_answers[answered:]

    @rule(how=conditions, which=numbers, drive=st.booleans())
    def edit(self, how, which, drive):
        messages = self.runs.get(self.id).messages
        own = [at for at, each in enumerate(messages) if each.role == "user" and not each.hidden]
        index = own[which % len(own)]

        def request(agent):
            return (agent.follow_up if drive else agent.runs.send)(self.id, "No.", replacing=index)

        self.go_back(how, request)

    @rule(how=conditions)
    def regenerate(self, how):
        kept = effects_in(self.runs.get(self.id).messages)
        self.go_back(how, lambda agent: agent.regenerate(self.id))
        # An edit that a crash left waiting goes back further.
        if not any(each.details.get("message") for each in self.gone_back):
            assert kept <= effects_in(self.runs.get(self.id).messages), "an effect was dropped"

    def go_back(self, how, request):
        before = self.runs.get(self.id)
        self.cancelled.pop(self.id, None)
        self.attempt(how, request)
        self.gone_back = [
            t for t in self.runs.history(self.id, before.seq + 1) if t.trigger == "go_back"
        ]
        after = self.runs.get(self.id).messages
        notes = "".join(each.content for each in after if each.background)
        # A background call that is known to have come to nothing is no effect.
        void = {m.tool_call_id for m in before.messages if m.outcome not in (None, "ok", "unknown")}
        counted = [message for message in before.messages if message.tool_call_id not in void]
        for intent in effects_in(counted) - effects_in(after):
            assert re.search(rf'"intent": {intent}\b', notes), "the model is not told of an effect"

    @rule()
    def land_late_tries(self):
        self.cancelled.clear()  # Nothing can call back a request that is on its way.
        self.world.land_late_tries()

    @rule(how=conditions)
    def cancel(self, how):
        def request(agent):
            if agent.runs.cancel(self.id).run.status != "completed":
                self.cancelled[self.id] = self.world.effects.total()

        self.attempt(how, request)

    @rule(how=conditions)
    def let_an_hour_pass(self, how):
        self.world.clock.advance(HOUR)
        self.recover(how)

    @rule(
        how=conditions, events=st.integers(1, 9), then=st.sampled_from(["leave", "cancel", "send"])
    )
    def act_during_a_stream(self, how, events, then):
        def request(agent):
            with closing(agent.stream(run=self.id)) as stream:
                list(itertools.islice(stream, events))
                if then == "leave":
                    return
                if then == "cancel":
                    self.runs.cancel(self.id)
                else:
                    self.cancelled.pop(self.id, None)
                    self.runs.send(self.id, "And.")
                list(stream)

        if self.runs.get(self.id).run.status == "completed":
            self.runs.send(self.id, "One more thing.")
        with suppress(RunConflict, ModelError, Crash):
            request(self.process(how))

    @rule()
    def copy_the_store(self):
        source, before = self.runs, self.runs.get(self.id)
        self.use(open_store("memory:"))
        assert not source.copy_to(self.store).skipped
        # A waiting cancel may close calls, whose results then go among those that were there.
        # A waiting edit drops some.
        after = iter(self.runs.get(self.id).messages)
        has_edit = any(t.trigger == "go_back" for t in self.runs.history(self.id, before.seq + 1))
        assert has_edit or all(message in after for message in before.messages)
        self.earlier_answers.clear()

    @rule(how=conditions, back=numbers, message=st.sampled_from([None, "What if?"]))
    def fork(self, how, back, message):
        last, new = self.runs.get(self.id).seq, f"fork-{len(self.roots)}"
        options = {"message": message, "run_id": new, "live_tools": ["helper", "program", "note"]}
        self.attempt(how, lambda agent: agent.fork(self.id, last - back % (last + 1), **options))
        if self.runs.list(id_prefix=new):
            self.id = new
            self.roots.append(new)

    @rule()
    def move_to_another_store(self):
        before, text = self.runs.get(self.id), self.runs.export(self.id)
        self.use(open_store("memory:"))
        # An outcome that was on its way is sent again, and may follow them.
        assert self.runs.load(text).messages[: len(before.messages)] == before.messages
        self.earlier_answers.clear()  # an approval that the load dropped may be given again

    @invariant()
    def every_request_has_one_result_for_each_call(self):
        while self.world.requests:
            unanswered = []
            for message in self.world.requests.pop():
                if message.role == "tool":
                    assert unanswered and unanswered.pop(0) == message.tool_call_id
                else:
                    assert not unanswered
                    unanswered = [call.id for call in message.tool_calls]
            assert not unanswered

    @invariant()
    def no_effect_repeats_without_a_decision(self):
        for (_, intent), count in self.world.effects.items():
            assert count <= 1 + self.second_tries[intent], "a silent repeat"
        assert self.approved.issuperset(self.world.payments), "a payment that nobody was shown"
        if self.id in self.cancelled:
            assert self.cancelled[self.id] == self.world.effects.total(), "an effect after a cancel"
        keys = [key for each in self.world.keys.values() for key in each]
        assert len(set(keys)) == len(keys) == len(self.world.keys)

    @invariant()
    def every_run_keeps_the_rules(self):
        for run in self.runs.list():
            if self.checked.get(run.id) != run.seq:
                self.checked[run.id] = run.seq
                self.check(run, self.runs.get(run.id))

    def check(self, summary, result):
        history = self.runs.history(summary.id)
        sources = [SPEC["initial"], *(each.status for each in history)]
        assert {
            (a, b.trigger, b.status) for a, b in zip(sources, history, strict=False)
        } <= DECLARED
        assert (summary.status, summary.seq) == (result.run.status, result.seq)
        outcomes = [
            each.details
            for each in history
            if "message" in each.details and "spending" in each.details
        ]
        used = [step.usage for step in result.steps]
        used += [UsageSummary(**each["spending"].get("reported", {})) for each in outcomes]
        assert result.usage.total_tokens == sum(usage.total_tokens for usage in used)
        assert (result.usage.cost or 0) == sum(usage.cost or 0 for usage in used)
        assert len({each["key"] for each in outcomes}) == len(outcomes), "an outcome came twice"
        for run_id in result.background:
            if self.runs.get(run_id).run.status == "completed":  # The conversation's owner died.
                signals = b"".join(each.data for each in self.store.read_signals(summary.id))
                assert run_id.encode() in signals and summary.needs_worker, "an outcome was lost"
        self.check_deadlines(summary, history)
        said = Counter(m.content for m in result.messages if m.role == "user")
        assert all(said[once] <= 1 for once in ("Turn a.", "Turn b.", "Note c.", "Note d."))
        if result.run.status == "paused":
            assert result.run.pause.kind == "human_review" or result.run.pause.pending_tool_calls
        if not summary.id.startswith("sub_"):
            assert self.agent.replay(summary.id).divergence is None
        self.check_story(summary, result)

    def check_deadlines(self, summary, history):
        """Whatever expires was open to an answer, in a pause of the root, for its whole time."""
        if summary.id.startswith("sub_"):
            return
        for woken in (each for each in history if each.trigger == "wake"):
            for wait in waits_of(load(self.store, summary.id, woken.seq - 1)):
                if (
                    wait.kind.is_for_a_person
                    and wait.call
                    and wait.call.id in woken.details["ended"]
                ):
                    assert woken.at_ms >= wait.asked.at_ms + HOUR * 1000

    def check_story(self, summary, result):
        """The story is read from plain JSON, and must tell what the kernel makes of the run."""
        story = story_of(summary.id, self.runs.store.read(summary.id))
        # The story also keeps the calls that an edit or a regenerate dropped.
        ended = (
            m for m in result.messages if m.tool_call_id and (m.role == "tool") != m.background
        )
        outcomes = {m.tool_call_id: m.outcome for m in ended}
        told = {c.id: c.outcome for c in story.calls.values() if c.end_seq}
        assert outcomes.items() <= told.items()
        dropped = {id for id in told if not story.calls[id].is_in_background} - outcomes.keys()
        assert story.went_back or not dropped
        assert story.stop_reason == result.run.stop_reason
        spent = sum(each.usage.total_tokens for each in story.intervals if each.usage)
        assert spent == result.usage.total_tokens
        waits = [each for each in story.intervals if each.kind == "waiting"]
        assert (result.run.status == "paused") == any(each.end_ms is None for each in waits)
        if waits and waits[-1].seq == result.seq:
            assert waits[-1].name == result.run.pause.kind
        half = result.seq // 2 + 1
        later = stretch(self.runs.store, summary.id, half, result.seq + 1)
        assert later.intervals == [each for each in story.intervals if each.seq >= half]

    def teardown(self):
        """From wherever the run stands, a willing person can bring it to completion."""
        if not hasattr(self, "runs"):
            return
        self.world.replies.clear()
        self.world.troubles.clear()
        self.world.land_late_tries()
        for _ in range(20):
            if not (open_runs := self.bring_to_the_end(self.id).background):
                self.world.land_late_tries()
                return
            for run_id in open_runs:
                self.bring_to_the_end(run_id)
        raise AssertionError("A background call never ended.")

    def bring_to_the_end(self, run_id):
        roomy = {"budget": Budget(tokens=10_000), "max_steps": 100}
        for _ in range(40):
            self.agent.recover(run_id)  # A question whose deadline has passed takes no answer.
            result = self.runs.get(run_id)
            if result.run.status == "completed":
                return result
            with suppress(ModelError):
                if result.run.stop_reason == "cancelled":
                    self.agent.follow_up(result, "Go on.", **roomy)
                else:
                    answers = answers_to(result.run.pause, ["output"]) if result.run.pause else {}
                    self.agent.continue_run(result, **answers, **roomy)
        raise AssertionError(f"The run is stuck: {result.run}")


Runs.TestCase.settings = settings(
    max_examples=int(os.environ.get("TURNWHEEL_EXAMPLES", 2000 if FULL else 30)),
    stateful_step_count=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
TestRuns = Runs.TestCase
