"""Who is calling, what a request asks of one of their chats, and how that is saved."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any

from attrs import field, frozen
from starlette.exceptions import HTTPException

from turnwheel.api.agent import Agent
from turnwheel.api.inputs import user_turn
from turnwheel.errors import ConfigError, InvalidAnswer, RunConflict, RunNotFound
from turnwheel.kernel.state import RunState
from turnwheel.records.model import File, Image, Message
from turnwheel.records.runs import ToolDecision
from turnwheel.records.values import check_labels, check_name
from turnwheel.runtime import commands
from turnwheel.runtime.aio import AsyncIO
from turnwheel.runtime.reading import load
from turnwheel.web.transcript import Transcript, index_of


def tool_names(names: Container[str]) -> Container[str]:
    """A string is refused, because every part of it would count as a name."""
    if isinstance(names, str) or not isinstance(names, Container):
        raise ConfigError(f"Tools are named in a list, such as ['refund'], not {names!r:.60}.")
    return names


def _caller_id(id: str) -> str:
    return check_name(id, "A caller's id", ConfigError)


def _labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    return check_labels(labels or {})


@frozen
class Caller:
    """The person behind a request, as `identify` vouches for them.

    A new chat gets `labels`, and each new turn gets `context`. `may_approve` names the tools whose
    calls this caller may approve or reject, and whose arguments they therefore see.
    """

    id: str = field(converter=_caller_id)
    labels: Mapping[str, str] = field(default=None, converter=_labels, kw_only=True)
    context: Mapping[str, Any] | None = field(default=None, kw_only=True)
    may_approve: Container[str] = field(default=(), converter=tool_names, kw_only=True)


def chat_run_id(agent: Agent[Any], caller_id: str, chat_id: str) -> str:
    """The id of the run that holds one caller's chat. No two callers can arrive at the same."""
    names = [agent.definition.id, _caller_id(caller_id), check_name(chat_id, "A chat's id")]
    return "chat_" + sha256("\n".join(names).encode()).hexdigest()[:32]


MAX_ATTACHMENTS = 100
_DATA_URL = re.compile(r"data:[\w.+-]+/[\w.+-]+(?:;[\w-]+=[\w.-]+)*;base64,[A-Za-z0-9+/]+={0,2}")
_HALF_PAIR = re.compile(
    rb"\\ud(?:[89ab]\w\w(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w\\ud)[c-f]\w\w)", re.IGNORECASE
)


@frozen
class Decision:
    """A caller's answer to the question `approval_id`."""

    approval_id: str
    is_approved: bool
    reason: str | None = None


@frozen
class Incoming:
    """A request to a chat. `key` is the id of `message`, which may have been sent before.

    With `rewrites`, the client has dropped whatever it held after that message.
    """

    chat_id: str
    decisions: Sequence[Decision] = ()
    message: Message | None = None
    key: str = ""
    rewrites: bool = False


def well_formed(body: bytes) -> bytes:
    """JavaScript cuts an emoji in two when it shortens text, and the parser refuses the half."""
    unmistakable = body.replace(rb"\\", rb"\u005c")  # Now each backslash begins an escape.
    return _HALF_PAIR.sub("\ufffd".encode(), unmistakable)


def user_message(texts: Iterable[str], attached: Sequence[tuple[str, str | None]]) -> Message:
    """A message from its texts, and from the URL and the name of each attachment."""
    if len(attached) > MAX_ATTACHMENTS:
        raise HTTPException(413, f"A message may have at most {MAX_ATTACHMENTS} attachments.")
    # Some model servers fetch a link themselves, from inside your network.
    if not all(_DATA_URL.fullmatch(url) for url, _ in attached):
        raise HTTPException(400, "An attachment must be a base64 data: URL, not a link or empty.")
    text = "\n\n".join(texts)
    if not (text.strip() or attached):
        raise HTTPException(400, "The message has no text and no attachment.")
    images = [Image(url) for url, _ in attached if url.startswith("data:image/")]
    files = [File(url, name) for url, name in attached if not url.startswith("data:image/")]
    return Message.user(text, images, files)


MAX_QUEUED_MESSAGES = 100
CHAT_LABELS = {"turnwheel.app": "chat"}
_CHAT_ID = "turnwheel.chat"
_FIRST_KEY = "turnwheel.first_message"  # A run keeps the keys of its later messages itself.


class Chat:
    """One caller's chat, which may not exist yet."""

    def __init__(
        self, agent: Agent[Any], caller: Caller, chat_id: str, show_tools: Container[str]
    ) -> None:
        if "/" in chat_id:
            raise HTTPException(400, "A chat's id is a part of its URL, so it cannot hold a slash.")
        self._agent, self._caller, self._id, self._show_tools = agent, caller, chat_id, show_tools
        self._run_id, self._io = chat_run_id(agent, caller.id, chat_id), AsyncIO()

    async def read(self, seq: int | None = None) -> Transcript:
        state = await self._io.offload(load, self._agent.runs.store, self._run_id, seq)
        return Transcript(state, self._show_tools, self._caller.may_approve)

    async def cancel(self) -> None:
        await self._io.offload(self._agent.runs.cancel, self._run_id)

    async def take(self, incoming: Incoming) -> tuple[Transcript, str | None]:
        """Save a request. Returns the chat, and the key of the message whose reply to follow."""
        message, key = incoming.message, incoming.key
        if message:
            check_name(key, "A message's id")
        try:
            transcript = await self.read()
        except RunNotFound:
            if message is None:
                raise
            transcript = await self._begin(message, key)
        transcript = await self._answer(transcript, incoming.decisions)
        if message is None:
            return transcript, None
        if not _has_message(transcript.state, key):
            await self._send(transcript.state, message, key)
            return transcript, key
        if incoming.rewrites and self._differs_from_latest(transcript, message):
            raise HTTPException(409, "A saved message cannot be changed. Send a new one.")
        if transcript.status == "failed":
            return await self._retry(transcript.state), None
        return transcript, key if key in transcript.state.conversation.keys else None

    async def _begin(self, message: Message, key: str) -> Transcript:
        caller, seq = self._caller, None
        labels = {**caller.labels, **CHAT_LABELS, _CHAT_ID: self._id, _FIRST_KEY: key}
        with suppress(RunConflict):  # Another message began the chat just now.
            begun = await self._agent.asubmit(
                message, run_id=self._run_id, labels=labels, context=caller.context
            )
            seq = begun.seq
        return await self.read(seq)

    async def _send(self, state: RunState, message: Message, key: str) -> None:
        if len(state.conversation.waiting) >= MAX_QUEUED_MESSAGES:
            raise HTTPException(429, f"{MAX_QUEUED_MESSAGES} messages are waiting in this chat.")
        agent, sent, context = self._agent, user_turn(message)[0], self._caller.context
        await commands.send(self._io, agent.runs.host, agent._parts, state.id, sent, key, context)

    async def _answer(self, transcript: Transcript, decisions: Sequence[Decision]) -> Transcript:
        """Answers to questions that are not open are passed over, since clients send them again."""
        questions = transcript.questions()
        current = {each.approval_id: each for each in decisions if each.approval_id in questions}
        if not current:
            return transcript
        answers: dict[str, Any] = {"approvals": [], "rejections": []}
        for id, decision in current.items():
            call = questions[id].call
            if call.name not in self._caller.may_approve:
                raise HTTPException(403, "You may not answer this question.")
            given = ToolDecision(call.id, decision.reason, by=self._caller.id)
            answers["approvals" if decision.is_approved else "rejections"].append(given)
        runs, pause_id, seq = self._agent.runs, transcript.state.pause_id, None
        with suppress(InvalidAnswer, RunConflict):  # It came too late, as the stream will show.
            answered = await self._io.offload(
                lambda: runs.answer(self._run_id, pause_id=pause_id, **answers)
            )
            seq = answered.seq
        return await self.read(seq)

    def _differs_from_latest(self, transcript: Transcript, message: Message) -> bool:
        """`check_input` may have replaced the text, and then there is no telling."""
        latest = transcript.queued() or [*transcript.entries(transcript.latest_said)][:1]
        return not self._agent.definition.check_input and latest[-1].text != message.content

    async def _retry(self, state: RunState) -> Transcript:
        with suppress(RunConflict):
            await commands.retry(self._io, self._agent.runs.host, state)
        return await self.read()


def _has_message(state: RunState, key: str) -> bool:
    if key in state.conversation.keys or key == state.origin.labels.get(_FIRST_KEY):
        return True
    return index_of(key) is not None
