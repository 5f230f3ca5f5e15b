"""The one reader of a run's past: its calls, its model requests and its waits.

The timeline, search, statistics, dumps and pages all read a `Story`, so they cannot disagree. It
works on plain JSON, because folding a run through the kernel takes several times as long.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Self

from attrs import Factory, define, evolve, field, frozen

from turnwheel.errors import RunNotFound, StoreError
from turnwheel.kernel import results
from turnwheel.kernel.codec import STATUSES, change_of, converter, fold, parse
from turnwheel.kernel.state import Origin, RunState, Stop
from turnwheel.kernel.waits import (
    EXTERNAL_OUTPUT,
    INPUT,
    INTERRUPTED,
    REVIEW,
    TIMER,
    WAITS,
    WaitKind,
)
from turnwheel.records.model import ModelRequest, UsageSummary
from turnwheel.records.runs import RunRecord, RunStatus, ToolDecision
from turnwheel.records.spending import Spending
from turnwheel.records.store import RunSummary, Store
from turnwheel.runtime.reading import load, on_store, read

Snapshot = dict[str, Any]
RunKind = Literal["root", "sub_agent", "program", "background"]
RERUN_OF = "rerun_of"  # This label of a rerun holds the id of the run that it plays again.
ERRORS = frozenset({"error", "refused", "unknown"})  # A person's rejection is no failure.
_SNAPSHOTS_PER_READ = 100


@frozen
class Transition:
    """One snapshot: its trigger, the status that it led to, and what it added, as stored."""

    seq: int
    at_ms: int
    trigger: str
    status: RunStatus
    details: dict[str, Any]

    def line(self) -> str:
        """What it added, in a line for people."""
        header = {"seq": self.seq, "at": self.at_ms, "trigger": self.trigger, "status": self.status}
        return change_of(self.details | header).line()


def transitions(run_id: str, snapshots: Iterable[bytes], start: int = 0) -> list[Transition]:
    """`start` is the number of the first of `snapshots`."""
    found = []
    for seq, snapshot in enumerate(snapshots, start):
        data = parse(run_id, seq, snapshot)
        del data["v"], data["seq"]
        data.pop("copied_through", None)
        try:
            status = STATUSES[data.pop("status")]
            found.append(Transition(seq, data.pop("at"), data.pop("trigger"), status, data))
        except (KeyError, TypeError) as error:
            raise _damaged(run_id, seq, error) from None
    return found


def _damaged(run_id: str, seq: int, error: Exception) -> StoreError:
    return StoreError(f"Snapshot {seq} of run {run_id!r} is damaged: {error!r}.")


@define
class Interval:
    """Time spent on a model request, on a call or on a wait. It is open if `end_ms` is None.

    `seq` is the snapshot that began it. `end_seq` ended it, with the trigger `outcome`. A refused
    call takes no time. The `usage` of a sub-agent's call is what it spent in this interval alone.
    """

    kind: Literal["model", "tool", "waiting"]
    name: str
    step: int
    seq: int
    start_ms: int
    end_ms: int | None = None
    outcome: str | None = None
    is_error: bool = False
    usage: UsageSummary | None = None
    end_seq: int | None = None
    error: str | None = None
    retries: int = 0
    call_id: str | None = None
    is_summary: bool = False
    is_for_person: bool = False

    def fail(self, error: str) -> None:
        self.is_error, self.error = True, error


@define
class Call:
    """A tool call, asked for in snapshot `seq`. Its `outcome` is its result's, or `open`.

    `took_ms` is `None` unless the tool ran and came back. A call `is_delegated` if it has a run of
    its own, and `is_inherited` if it ended before this run was forked. One that
    `is_in_background` stays open until its outcome arrives, and counts in its own run.
    """

    id: str
    name: str
    input: Any
    step: int
    seq: int | None = None
    outcome: str = "open"
    result: str | None = None
    end_seq: int | None = None
    took_ms: int | None = None
    waited_ms: int = 0
    is_delegated: bool = False
    is_inherited: bool = False
    is_in_background: bool = False
    decision: ToolDecision | None = None
    traceback: str | None = None
    wakes_at_ms: int | None = None


@define
class Attempt:
    """An attempt at a model request. `usage` has the fields of a `UsageSummary` that are set."""

    model: str
    step: int
    took_ms: int
    usage: dict[str, Any]
    error: str | None = None
    is_compaction: bool = False


class Failure(NamedTuple):
    """The snapshot at which a run failed, with the traceback if a hook raised."""

    seq: int
    traceback: str | None


@frozen
class Hit:
    """Why a search found a run: the `words` that matched in snapshot `seq`, in their sentence.

    If a call matched, they are its tool's name, and `after` is the start of its result.
    """

    seq: int
    call_id: str | None
    before: str
    words: str
    after: str


@define
class Digest:
    """What a run was asked and what it did. `request` is its first message.

    `waited_ms` adds up its ended waits for people, and `tools_ms` the time in which any call ran.
    Digests can be added up, because a sub-agent's work is only in that run's digest, and what a
    fork inherited is only in its origin's.
    A search sets `hit` if it looked for text or a call, and a `cursor` from which it can go on.
    """

    run: RunSummary
    request: str = ""
    stop_reason: str | None = None
    version: str | None = None
    waited_ms: int = 0
    calls: list[Call] = Factory(list)
    requests: list[Attempt] = Factory(list)
    kind: RunKind = "root"
    hit: Hit | None = None
    cursor: str | None = field(default=None, eq=False, repr=False)
    tools_ms: int = 0

    @property
    def is_fork(self) -> bool:
        return self.run.forked_from is not None

    @property
    def own_calls(self) -> list[Call]:
        """The calls to count. One in the background is counted in its own run."""
        return [call for call in self.calls if not call.is_in_background]

    @property
    def tool_errors(self) -> list[str]:
        """The tool of each call that failed. A person's rejection is no failure."""
        return [call.name for call in self.calls if call.outcome in ERRORS]

    @property
    def rejections(self) -> list[str]:
        """The tool of each call that a person rejected."""
        return [call.name for call in self.calls if call.outcome == "rejected"]


class Story:
    """A run as far as it has been read.

    `request` is its first message, and `request_seq` the snapshot of its latest model request.
    `summaries` are keyed by the number of messages that they stand for, and the last is in force.
    `went_back` has, by the number of messages kept, the snapshot and whether it was an edit.
    `attempts` and `waited_ms` leave out what a fork inherited. A program asks no model, so its
    story has no requests.
    """

    def __init__(self, run_id: str) -> None:
        self.run_id, self.seq, self.request = run_id, -1, ""
        self.kind: RunKind = "root"
        self.calls: dict[str, Call] = {}
        self.intervals: list[Interval] = []
        self.attempts: list[Attempt] = []
        self.summaries: dict[int, str] = {}
        self.went_back: dict[int, tuple[int, bool]] = {}
        self.request_seq: int | None = None
        self.version: str | None = None
        self.stop_reason: str | None = None
        self.failure: Failure | None = None
        self.waited_ms = 0
        self._status = self._trigger = self._model = ""
        self._now = self._step = self._asked_at = 0
        self._under_way: dict[str | None, Interval] = {}  # Only a call's interval has a key.
        self._tries: dict[str, Interval] = {}  # This is the latest interval of each call.
        self._ran: list[tuple[int, int]] = []  # Each try that came back has its start and its end.
        self._spent: dict[str, Spending] = {}  # Each sub-agent had spent this at its last report.
        self._questions: dict[str, tuple[WaitKind, int]] = {}  # Each has the time of its asking.
        self._needs_output: set[str] = set()
        self._approved: dict[str, WaitKind] = {}  # No try has spent these approvals yet.
        self._waiting_since: int | None = None

    @classmethod
    def after(cls, state: RunState) -> Self:
        """A story that begins with the snapshot after `state`, and knows the calls open there."""
        story, now = cls(state.id), state.updated_at_ms
        story.seq, story._status, story._now = state.seq, state.status, now
        story._model, story._step = state.request.options.model, state.conversation.step_count
        story.kind = _kind_of(state.origin)
        for question in state.questions:
            story._ask(converter.unstructure(question))
        if state.review:
            story._questions[_REVIEW] = REVIEW, now
        story._under_way[None] = Interval("model", state.request.model, story._step, state.seq, now)
        for id, begun in state.background.items():
            story.calls[id] = Call(id, begun.name, begun.input, story._step - 1)
        for call in state.calls.values():
            known = story.calls[call.id] = Call(call.id, call.name, call.asked, story._step - 1)
            known.decision = call.decision
            if call.approval:
                story._approved[call.id] = WAITS[call.approval.question.kind]
            if call.child:
                known.is_delegated, story._spent[call.id] = True, call.child.spending
        for id in state.background:
            known = story.calls[id]
            known.is_delegated = known.is_in_background = True
        return story

    def read(self, snapshots: Iterable[bytes]) -> Self:
        """Take in the next snapshots."""
        for snapshot in snapshots:
            self.seq += 1
            data = parse(self.run_id, self.seq, snapshot)
            try:
                self._take(data)
            except (KeyError, TypeError, AttributeError) as error:
                raise _damaged(self.run_id, self.seq, error) from None
        return self

    def digest(self, run: RunSummary) -> Digest:
        own = [call for call in self.calls.values() if not call.is_inherited]
        figures = self.waited_ms, own, self.attempts
        digest = Digest(run, self.request, self.stop_reason, self.version, *figures, self.kind)
        counted_to = 0
        for start, end in sorted(self._ran):
            digest.tools_ms += max(end - max(start, counted_to), 0)
            counted_to = max(end, counted_to)
        return digest

    def _take(self, data: Snapshot) -> None:
        self._now, self._trigger, status = data["at"], data["trigger"], data["status"]
        for result in data.get("results", ()):
            self._close(result)
        if read := _READERS.get(self._trigger):
            read(self, data)
        if status != self._status:
            self._enter(status, data)
        if status == "paused" or self._waiting_since is not None:
            self._count_waiting()

    def _enter(self, status: str, data: Snapshot) -> None:
        self._status = status
        for key in [*self._under_way]:
            self._end(key)
        if status == "failed":
            self.failure = Failure(self.seq, data.get("traceback"))
        else:
            self.stop_reason = self.failure = None
        if status == "awaiting_model" and self.kind != "program":
            self.request_seq, self._asked_at = self.seq, self._now
            asking = self._begin("model", data.get("model", self._model), self._step)
            asking.is_summary = "through" in data
        elif status == "paused":
            kinds = [kind for kind, _ in self._questions.values()]
            waiting = self._begin("waiting", results.pause_kind(kinds), self._step - 1)
            waiting.is_for_person = any(kind.is_for_a_person for kind in kinds)

    def _begin(self, kind: Any, name: str, step: int, call_id: str | None = None) -> Interval:
        interval = Interval(kind, name, step, self.seq, self._now, call_id=call_id)
        self._under_way[call_id] = interval
        self.intervals.append(interval)
        return interval

    def _end(self, call_id: str | None) -> Interval | None:
        if interval := self._under_way.pop(call_id, None):
            interval.end_ms, interval.end_seq = self._now, self.seq
            interval.outcome = self._trigger
            if call_id and self._trigger != "withdraw_call":
                self._approved.pop(call_id, None)
        return interval

    # The run.

    def _create(self, data: Snapshot) -> None:
        self.request = data["message"].get("content", "")
        if "parent_id" in data:
            self.kind = "program" if data.get("is_program") else "sub_agent"

    def _drive(self, data: Snapshot) -> None:
        self.version = data.get("version")
        self._let_go(data)

    def _let_go(self, data: Snapshot) -> None:
        """The owner is gone, so nobody waits for the calls in flight."""
        for call_id in [*filter(None, self._under_way)]:
            self._end(call_id)

    def _stop(self, data: Snapshot) -> None:
        stop = converter.structure(data["stop"], Stop)
        self.stop_reason = None if data.get("next_turn") else stop.reason
        (self._abandon_turn if stop.kind == "cancelled" else self._let_go)(data)

    def _abandon_turn(self, data: Snapshot) -> None:
        self._let_go(data)
        self._approved.clear()
        for id in [*self._questions]:
            self._settle(id)

    def _load(self, data: Snapshot) -> None:
        """A run that comes from a file asks again for its unspent approvals."""
        self._let_go(data)
        for id, kind in self._approved.items():
            self._questions.setdefault(id, (kind, self._now))

    def _follow_up(self, data: Snapshot) -> None:
        self._abandon_turn(data)
        self._receive(data)

    def _go_back(self, data: Snapshot) -> None:
        self._abandon_turn(data)
        if max(self.summaries, default=0) > data["keep"]:
            self.summaries = {}
        self.went_back = {at: each for at, each in self.went_back.items() if at < data["keep"]}
        self.went_back[data["keep"]] = self.seq, "message" in data

    def _fork(self, data: Snapshot) -> None:
        self.kind = "root" if self.kind == "sub_agent" else self.kind
        for call in self.calls.values():
            call.is_inherited, call.waited_ms = call.end_seq is not None, 0
        self.attempts, self.waited_ms, self._waiting_since, self._spent = [], 0, None, {}
        self._ran.clear()
        self._approved.clear()
        self._questions = {
            id: (kind, self._now)
            for id, (kind, _) in self._questions.items()
            if id == _REVIEW or (id in self.calls and kind.survives_a_fork)
        }
        self._enter(data["status"], data)

    # Model requests.

    def _request(self, data: Snapshot) -> None:
        self._model = data.get("model", self._model)

    def _attempt(self, data: Snapshot) -> None:
        asking, error = self._under_way[None], data.get("error")
        usage = data.get("response", data).get("usage", {})
        took_ms, kind = max(self._now - self._asked_at, 0), error and error["kind"]
        self.attempts.append(
            Attempt(asking.name, self._step, took_ms, usage, kind, asking.is_summary)
        )
        if "delay" in data:
            asking.retries += 1
            self._asked_at = self._now + round(data["delay"] * 1000)
        elif error:
            asking.fail(error["message"])
            self.stop_reason = kind
        if usage or not error:
            asking.usage = UsageSummary(**usage)

    def _compact(self, data: Snapshot) -> None:
        self._attempt(data)
        if "error" not in data:
            self.summaries[data["through"]] = data["text"]

    def _reply(self, data: Snapshot) -> None:
        if self.kind != "program":
            self._attempt(data)
        elif "error" in data:
            self.stop_reason = data["error"]["kind"]
        for asked in () if "error" in data else data["response"]["message"].get("tool_calls", ()):
            id = asked["id"]
            self.calls[id] = Call(id, asked["name"], asked["input"], self._step, self.seq)
        if "review" in data:
            self._questions[_REVIEW] = REVIEW, self._now
        self._step += 1

    # Calls.

    def _start_call(self, data: Snapshot) -> None:
        call = self.calls[data["call_id"]]
        call.is_delegated = data.get("child", False)
        self._tries[call.id] = self._begin("tool", call.name, call.step, call.id)

    def _end_try(self, data: Snapshot) -> None:
        self._end(data["call_id"])

    def _lose_call(self, data: Snapshot) -> None:
        self._doubt(data["call_id"], data["reason"])
        self.calls[data["call_id"]].traceback = data.get("traceback")

    def _doubt(self, call_id: str, reason: str) -> None:
        self.calls[call_id].outcome = "unknown"
        if tried := self._end(call_id):
            tried.fail(reason)

    def _come_back(self, call: Call) -> Interval | None:
        if tried := self._end(call.id):
            call.took_ms = (call.took_ms or 0) + self._now - tried.start_ms
            self._ran.append((tried.start_ms, self._now))
        return tried

    def _report_child(self, data: Snapshot) -> None:
        """A report holds all that the sub-agent has spent, of which only the new part counts."""
        call, spent = self.calls[data["call_id"]], converter.structure(data["spending"], Spending)
        if tried := self._come_back(call):
            tried.usage = (spent - self._spent.get(call.id, Spending())).usage
            if "outage" in data:
                tried.fail(data["outage"]["message"])
        self._spent[call.id] = spent
        asked = {question["call"]["id"]: question for question in data.get("pending", ())}
        for id in [id for id in self._questions if id.partition("/")[0] == call.id]:
            if id not in asked:
                self._settle(id)
        for question in asked.values():
            self._ask(question)
        if tried and call.id in asked and call.outcome == "unknown":
            tried.fail(asked[call.id]["reason"])

    def _sleep_call(self, data: Snapshot) -> None:
        call = self.calls[data["result"]["tool_call_id"]]
        self._come_back(call)
        call.wakes_at_ms, self._questions[call.id] = data["until_ms"], (TIMER, self._now)

    def _ask_in_call(self, data: Snapshot) -> None:
        call = self.calls[data["result"]["tool_call_id"]]
        self._come_back(call)
        self._questions[call.id] = INPUT, self._now

    def _finish_call(self, data: Snapshot) -> None:
        call = self.calls[data["result"]["tool_call_id"]]
        self._come_back(call)
        self._close(data["result"])
        call.traceback = data.get("traceback", call.traceback)
        if call.outcome in ERRORS and (tried := self._tries.get(call.id)):
            tried.fail(call.result or "")
            tried.end_seq = self.seq  # A sub-agent's result comes after its report.

    def _refuse_call(self, data: Snapshot) -> None:
        call = self.calls[data["result"]["tool_call_id"]]
        self._tries[call.id] = self._begin("tool", call.name, call.step, call.id)
        self._finish_call(data)
        call.took_ms = None

    def _close(self, result: Snapshot) -> None:
        # A fork may replace the result of a call from before the stretch that is being read.
        if call := self.calls.get(result["tool_call_id"]):
            if not result.get("background"):  # That result only says that the call has begun.
                call.outcome, call.result = result["outcome"], result.get("content", "")
            call.end_seq = self.seq
            self._approved.pop(call.id, None)
            self._settle(call.id)

    # Background calls.

    def _start_background(self, data: Snapshot) -> None:
        self._start_call(data)
        self.calls[data["call_id"]].is_in_background = True

    def _assign(self, data: Snapshot) -> None:
        asked, self.kind, self._step = data["call"], "background", 1
        self.calls[asked["id"]] = Call(asked["id"], asked["name"], asked["input"], 0, self.seq)

    def _receive(self, data: Snapshot) -> None:
        """A message that comes with spending is the outcome of a background call."""
        if "spending" not in data:
            return
        message = data["message"]
        call = self.calls[message["tool_call_id"]]
        call.outcome, call.result, call.end_seq = message["outcome"], message["content"], self.seq
        usage = converter.structure(data["spending"], Spending).usage
        ending = Interval("tool", call.name, self._step - 1, self.seq, self._now, self._now)
        ending.outcome, ending.end_seq = self._trigger, self.seq
        ending.usage, ending.call_id = usage, call.id
        if call.outcome in ERRORS:
            ending.fail(message["content"])
        self.intervals.append(ending)

    # Waits.

    def _hold_call(self, data: Snapshot) -> None:
        self._ask(data["pending"])

    def _ask(self, question: Snapshot) -> None:
        id, kind = question["call"]["id"], WAITS[question["kind"]]
        if kind is INTERRUPTED and id in self.calls:
            self._doubt(id, question["reason"])
        if question.get("needs_output"):
            self._needs_output.add(id)
        self._questions.setdefault(id, (kind, self._now))

    def _answer(self, data: Snapshot) -> None:
        for id in (_REVIEW, *data.get("settled", ()), *data.get("ended", ())):
            self._settle(id)
        for given in data.get("inputs", ()):
            self._settle(given["tool_call_id"])
            self._approved[given["tool_call_id"]] = INPUT
        for decision in (*data.get("approvals", ()), *data.get("rejections", ())):
            call = self.calls[decision["tool_call_id"]]
            call.decision = ToolDecision(**decision)
            if question := self._questions.get(call.id):  # A rejection has closed it already.
                self._approved[call.id] = question[0]
                self._settle(call.id)
            if question and call.id in self._needs_output:
                self._questions[call.id] = EXTERNAL_OUTPUT, self._now

    def _settle(self, id: str) -> None:
        """A wait within a sub-agent counts for that run's call, and not for its parent's."""
        if (question := self._questions.pop(id, None)) and id in self.calls:
            kind, since = question
            self.calls[id].waited_ms += self._now - since if _is_a_decision(kind) else 0

    def _count_waiting(self) -> None:
        kinds = (kind for kind, _ in self._questions.values())
        is_waiting = self._status == "paused" and any(map(_is_a_decision, kinds))
        if is_waiting and self._waiting_since is None:
            self._waiting_since = self._now
        elif not is_waiting and self._waiting_since is not None:
            self.waited_ms += self._now - self._waiting_since
            self._waiting_since = None


def _kind_of(origin: Origin) -> RunKind:
    if origin.background or origin.is_program:
        return "background" if origin.background else "program"
    return "sub_agent" if origin.parent_id else "root"


def is_background(run: RunSummary | RunRecord) -> bool:
    """Whether a run holds a background call, as far as its index fields tell."""
    return run.parent_id is not None and run.id.startswith("bg_")


def _is_a_decision(kind: WaitKind) -> bool:
    """Time counts as spent on people only if one must decide. An output may come from code."""
    return "approve" in kind.answers or kind is INPUT


_REVIEW = ""  # A review is kept among the questions, under an id that no call has.
# A change that only moves the status, or only closes calls with `results`, needs no reader.
_READERS: dict[str, Callable[[Story, Snapshot], None]] = {
    "create": Story._create,
    "drive": Story._drive,
    "suspend": Story._let_go,
    "load": Story._load,
    "stop": Story._stop,
    "follow_up": Story._follow_up,
    "receive": Story._receive,
    "go_back": Story._go_back,
    "fork": Story._fork,
    "request": Story._request,
    **dict.fromkeys(("retry", "fall_back", "give_up", "overflow"), Story._attempt),
    "compact": Story._compact,
    "reply": Story._reply,
    "start_call": Story._start_call,
    "start_background": Story._start_background,
    "assign": Story._assign,
    "reconcile_call": Story._start_call,
    "withdraw_call": Story._end_try,
    "rule_out_call": Story._end_try,
    "lose_call": Story._lose_call,
    "report_child": Story._report_child,
    "sleep_call": Story._sleep_call,
    "ask_in_call": Story._ask_in_call,
    "finish_call": Story._finish_call,
    "refuse_call": Story._refuse_call,
    "hold_call": Story._hold_call,
    "answer": Story._answer,
    "wake": Story._answer,
}


def story_of(run_id: str, snapshots: Iterable[bytes]) -> Story:
    return Story(run_id).read(snapshots)


def stretch(store: Store, run_id: str, start: int, stop: int, last: int | None = None) -> Story:
    """The story of the snapshots from `start` up to `stop`, at a cost that ignores the rest.

    It is read on as far as snapshot `last` while an interval that began there is open.
    """
    story = Story.after(load(store, run_id, start - 1)) if start else Story(run_id)
    begun = [*story.read(on_store(store.read, run_id, start, stop)).intervals]
    for more in range(stop, (last or 0) + 1, _SNAPSHOTS_PER_READ):
        # A sub-agent's failure shows only in the snapshot after its report.
        if all(each.end_seq is not None and each.end_seq < story.seq for each in begun):
            break
        until = min(more + _SNAPSHOTS_PER_READ, (last or 0) + 1)
        story.read(on_store(store.read, run_id, more, until))
    story.intervals = begun
    return story


def calls_of_programs(store: Store, run_id: str) -> dict[str, list[Call]]:
    """The calls that each of a run's programs made, by the id of the program's own call.

    Those of a program within a program stand under both ids, as in `c1/call_2`.
    """
    state, found = load(store, run_id), {}
    for call in story_of(run_id, read(store, run_id)).calls.values():
        child_id = state.child_id(call.id)
        with suppress(RunNotFound):  # It has not been made yet, or belongs to a fork's origin.
            if call.is_delegated and load(store, child_id, 0).origin.is_program:
                found[call.id] = [*story_of(child_id, read(store, child_id)).calls.values()]
                within = calls_of_programs(store, child_id).items()
                found |= {f"{call.id}/{id}": calls for id, calls in within}
    return found


def request_at(run_id: str, snapshots: Sequence[bytes], step: int | None) -> ModelRequest:
    """The last request made for `step`, or with `None` the last of all."""
    intervals = story_of(run_id, snapshots).intervals
    made = [each.seq for each in intervals if each.kind == "model" and step in (None, each.step)]
    if not made:
        which = "yet" if step is None else f"for step {step}. Steps are numbered from 0"
        raise RunNotFound(f"Run {run_id!r} made no model request {which}.")
    found = results.request_of(fold(run_id, snapshots[: made[-1] + 1]))
    return evolve(found, messages=list(found.messages))
