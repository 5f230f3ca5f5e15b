"""The messages and steps of a run, and its user turns."""

from __future__ import annotations

from bisect import bisect
from collections.abc import MutableSequence, Sequence

import msgspec
from attrs import Factory, define, frozen

from turnwheel.core.state.logs import Names
from turnwheel.records.model import Message
from turnwheel.records.runs import RunStep

CHARACTERS_PER_TOKEN = 4


def characters_of(message: Message) -> int:
    """About how long a message is, with the arguments of its calls."""
    calls = message.tool_calls
    return len(message.content) + (len(msgspec.json.encode(calls)) if calls else 0)


@define
class Turn:
    """One user turn. `requests` are the indexes of its messages, and `tools` the tools called.

    `number` counts the calls of `follow_up`, so that a cancel left over from before one cannot end
    its turn. Sent messages are not counted, because they wait in one queue with the cancels.
    """

    number: int = 0
    first_step: int = 0
    requests: list[int] = Factory(list)
    tools: set[str] = Factory(set)


@frozen
class Summary:
    """`text` stands for the first `through` messages. Those at `requests` are still shown."""

    text: str
    through: int
    requests: Sequence[int] = ()


@define
class Conversation:
    """`waiting` messages join `messages` once every open call and review is settled.

    `keys` are those of the requests that must land only once. `refused` has the indexes of the
    messages whose attachments a provider would not take.
    """

    messages: MutableSequence[Message] = Factory(list)
    waiting: list[Message] = Factory(list)
    steps: MutableSequence[RunStep] = Factory(list)
    call_ids: Names = Factory(Names)
    keys: Names = Factory(Names)
    step_count: int = 0
    text_characters: int = 0
    turn: Turn = Factory(Turn)
    closed_positions: list[int] = Factory(list)
    last_human_input: str | None = None
    summary: Summary | None = None
    refused: set[int] = Factory(set)

    @property
    def waiting_from_user(self) -> list[Message]:
        """The waiting messages, without any note that sends a draft back."""
        return [message for message in self.waiting if not message.hidden]

    @property
    def open_reply_index(self) -> int:
        """Where the reply with open calls or a review stands. Only its results come after it."""
        return len(self.messages) - len(self.closed_positions) - 1

    def begin_turn(self) -> None:
        self.turn = Turn(self.turn.number, self.step_count)

    def add(self, message: Message) -> None:
        if message.role == "user":
            self.turn.requests.append(len(self.messages))
        self.messages.append(message)
        self.text_characters += characters_of(message)
        self.closed_positions.clear()

    def add_result(self, result: Message, position: int) -> None:
        """Results arrive in any order, and stand in the order of their calls."""
        closed = self.closed_positions
        rank = bisect(closed, position)
        self.messages.insert(len(self.messages) - len(closed) + rank, result)
        self.text_characters += len(result.content)
        closed.insert(rank, position)

    def put_step(self, step: RunStep) -> None:
        """Add a step, in place of an earlier record of the same one."""
        if step.index < len(self.steps):
            self.steps[step.index] = step
        else:
            self.steps.append(step)
