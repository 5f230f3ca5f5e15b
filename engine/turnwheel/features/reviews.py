"""Replies that wait for a person's review, and the answers to them."""

from attrs import evolve

from turnwheel.definition.contexts import History, HumanReviewContext, copy_message
from turnwheel.errors import InvalidAnswer
from turnwheel.kernel.answers import NAME_THE_PAUSE
from turnwheel.kernel.calls import close_unstarted
from turnwheel.kernel.changes import Answered, Replied
from turnwheel.kernel.open_calls import Answers
from turnwheel.kernel.plan import Deciding, Facts
from turnwheel.kernel.state import RunState
from turnwheel.records.model import Message
from turnwheel.records.runs import HumanReviewRequest


def ask_for_review(state: RunState, facts: Facts, reply: Replied) -> Deciding[None]:
    hook, conversation = facts.definition.human_review, state.conversation
    assert hook
    context = HumanReviewContext(
        state.id,
        state.origin.agent_id,
        conversation.step_count,
        state.context,
        History(conversation.messages, len(conversation.messages), reply.message),
        evolve(reply.response, message=copy_message(reply.message)),
        facts.deps,
    )
    verdict = yield from facts.verdict("The review callback", hook, context)
    reply.review = HumanReviewRequest("Review requested") if verdict is True else verdict or None


def answer_review(state: RunState, answers: Answers) -> Answered:
    text = answers.human_input
    if answers.call_ids or answers.accept == (text is not None):
        raise InvalidAnswer(
            f"Run {state.id!r} waits on a review. Pass either human_input or accept=True."
        )
    if text is None:
        if answers.pause_id is None:
            raise InvalidAnswer(
                f"accept=True must name the pause that it accepts. {NAME_THE_PAUSE}."
            )
        return Answered(key=answers.key)
    if answers.pause_id is None and text == state.conversation.last_human_input:
        raise InvalidAnswer(
            f"This input already answered an earlier review. To give it again: {NAME_THE_PAUSE}."
        )
    return sent_back(state, Message.user(text), answers.key)


def sent_back(state: RunState, reply: Message, key: str | None = None) -> Answered:
    why = "a person reviewed this response and replied instead"
    return Answered(results=close_unstarted(state, why, "rejected"), message=reply, key=key)
