"""Changes that begin and end a pause."""

from collections.abc import Sequence

from attrs import Factory, define, evolve

from turnwheel.core.changes.base import Change
from turnwheel.core.state.calls import Answers
from turnwheel.core.state.run import RunState
from turnwheel.records.model import Message
from turnwheel.records.runs import ToolDecision


@define
class Paused(Change):
    """Every open call waits for an answer or for a time."""

    trigger = "pause"

    def apply(self, state: RunState) -> None:
        state.name_pause()


@define
class Answered(Change):
    """A person or the application answered some or all of a pause.

    `results` close the calls that were rejected, given an output or overtaken by a review.
    `forwarded` holds, by the parent's call, the answers that are meant for a sub-agent, and
    `settled` their ids as the parent showed them.
    """

    trigger = "answer"

    approvals: Sequence[ToolDecision] = ()
    rejections: Sequence[ToolDecision] = ()
    results: Sequence[Message] = ()
    message: Message | None = None
    forwarded: dict[str, Answers] = Factory(dict)
    settled: Sequence[str] = ()
    key: str | None = None

    def apply(self, state: RunState) -> None:
        for decision in self.approvals:
            state.calls[decision.tool_call_id].approve(decision)
        for call_id, answers in self.forwarded.items():
            child = state.calls[call_id].child
            assert child
            child.answers += (answers,)
        if self.message:
            state.conversation.last_human_input = self.message.content
        if self.key:
            state.conversation.keys.add(self.key)
        _settle(state, self.settled, self.results, self.message)


@define
class Woken(Change):
    """Timers or deadlines came. `ended` has the ids of those calls, or that of a review's pause.

    `results` close the calls, and `message` tells the model of a review that nobody answered.
    """

    trigger = "wake"

    ended: Sequence[str]
    results: Sequence[Message] = ()
    message: Message | None = None

    def apply(self, state: RunState) -> None:
        for id in self.ended:
            state.conversation.keys.add(ended_key(id))
        _settle(state, [id for id in self.ended if "/" in id], self.results, self.message)


def ended_key(id: str) -> str:
    """Remembers a wait that time ended. A caller's key cannot hold a tab."""
    return f"ended\t{id}"


def _settle(
    state: RunState, in_sub_agents: Sequence[str], results: Sequence[Message], reply: Message | None
) -> None:
    state.end_review(is_accepted=reply is None)
    for call_id in {id.partition("/")[0] for id in in_sub_agents}:
        call = state.calls[call_id]
        call.questions = tuple(q for q in call.questions if q.call.id not in in_sub_agents)
        call.move("resume")
    for result in results:
        state.close_call(result)
    if reply:
        state.add_user_message(evolve(reply, hidden=True))
    state.deliver_waiting_messages()


@define
class Proceeded(Change):
    """The answered calls of a pause go ahead while the rest still wait."""

    trigger = "proceed"
