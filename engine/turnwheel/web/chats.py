"""Who is calling, what a request asks of one of their chats, and how that is saved."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import takewhile
from typing import Any

from attrs import evolve, field, frozen
from starlette.exceptions import HTTPException

from turnwheel.api.agent import Agent
from turnwheel.api.inputs import answers_of, user_turn
from turnwheel.errors import ConfigError, InvalidAnswer, RunConflict, RunNotFound
from turnwheel.features.budgets import budget_of, check_budget
from turnwheel.features.guards import check_answers_of_user
from turnwheel.kernel.plan import Facts
from turnwheel.kernel.state import RunState
from turnwheel.records.model import File, Image, Message
from turnwheel.records.runs import FINISHED, ToolDecision, ToolOutput
from turnwheel.records.store import Store
from turnwheel.records.values import check_labels, check_name
from turnwheel.runtime import commands
from turnwheel.runtime.aio import AsyncIO
from turnwheel.runtime.channels import APP_LABEL, announce_everywhere, run_topic
from turnwheel.runtime.journal import read_signals
from turnwheel.runtime.process import random_id
from turnwheel.runtime.reading import load
from turnwheel.web.transcript import (
    BUDGET_SPENT,
    BUDGET_STOPS,
    ID_PREFIX,
    Prompt,
    Rights,
    Transcript,
)

CHAT_LABELS = {APP_LABEL: "chat"}
MAX_QUEUED_MESSAGES = 100
MAX_ATTACHMENTS = 100
_DATA_URL = re.compile(r"data:[\w.+-]+/[\w.+-]+(?:;[\w-]+=[\w.-]+)*;base64,[A-Za-z0-9+/]+={0,2}")
_HALF_PAIR = re.compile(
    rb"\\ud(?:[89ab]\w\w(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w\\ud)[c-f]\w\w)", re.IGNORECASE
)
_CHAT_ID = "turnwheel.chat"
_FIRST_KEY = "turnwheel.first_message"  # A run keeps the keys of its later messages itself.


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
    calls this caller may approve or reject, and whose arguments they therefore see. `may_answer`
    names the external tools whose outputs this caller's page may supply.
    """

    id: str = field(converter=_caller_id)
    labels: Mapping[str, str] = field(default=None, converter=_labels, kw_only=True)
    context: Mapping[str, Any] | None = field(default=None, kw_only=True)
    may_approve: Container[str] = field(default=(), converter=tool_names, kw_only=True)
    may_answer: Container[str] = field(default=(), converter=tool_names, kw_only=True)


def chat_run_id(agent: Agent[Any], caller_id: str, chat_id: str) -> str:
    """The id of the run that holds one caller's chat. No two callers can arrive at the same."""
    names = [agent.definition.id, _caller_id(caller_id), check_name(chat_id, "A chat's id")]
    return "chat_" + sha256("\n".join(names).encode()).hexdigest()[:32]


@frozen
class Answer:
    """A yes or a no to an approval, or to a call that the page runs. There, a yes has `output`."""

    question_id: str
    is_yes: bool
    reason: str | None = None
    output: Any = None


@frozen
class Incoming:
    """A request to a chat. Its `message` may have been sent before.

    `replaces` is the id of a message that is edited. A client that edits by dropping messages
    gives the ids of those that it `keeps`. One that asks for another reply to `message` says
    `regenerates`, or `implies_regenerate` if it may only have missed the reply. If it
    `holds_no_more` than up to `message`, it cannot mean the reply to a later background outcome.
    """

    chat_id: str
    answers: Sequence[Answer] = ()
    message: Message | None = None
    replaces: str | None = None
    keeps: set[str] | None = None
    regenerates: bool = False
    implies_regenerate: bool = False
    holds_no_more: bool = False


def well_formed(body: bytes) -> bytes:
    """JavaScript cuts an emoji in two when it shortens text, and the parser refuses the half."""
    unmistakable = body.replace(rb"\\", rb"\u005c")  # Now each backslash begins an escape.
    return _HALF_PAIR.sub("\ufffd".encode(), unmistakable)


def user_message(
    id: str, texts: Iterable[str], attached: Sequence[tuple[str, str | None]]
) -> Message:
    """A message from its texts, and from the URL and the name of each attachment."""
    if len(attached) > MAX_ATTACHMENTS:
        raise HTTPException(413, f"A message may have at most {MAX_ATTACHMENTS} attachments.")
    # Some model servers fetch a link themselves, from inside your network.
    if not all(_DATA_URL.fullmatch(url) for url, _ in attached):
        raise HTTPException(400, "Please attach a file with something in it, not a link.")
    text = "\n\n".join(texts)
    if not (text.strip() or attached):
        raise HTTPException(400, "Your message has no text and no attachment.")
    images = [Image(url, name) for url, name in attached if url.startswith("data:image/")]
    files = [File(url, name) for url, name in attached if not url.startswith("data:image/")]
    named = evolve(Message.user(text, images, files), id=check_name(id, "A message's id"))
    return user_turn(named)[0]


class Chat:
    """One caller's chat, which may not exist yet."""

    def __init__(self, agent: Agent[Any], caller: Caller, chat_id: str, shown: Rights) -> None:
        if "/" in chat_id or chat_id in (".", ".."):
            raise HTTPException(400, "A chat's id must fit in a URL: no slash, and not just dots.")
        self._agent, self._caller, self._id = agent, caller, chat_id
        self._rights = evolve(shown, may_approve=caller.may_approve, may_answer=caller.may_answer)
        self._run_id, self._io = chat_run_id(agent, caller.id, chat_id), AsyncIO()
        self.host = agent.runs.host
        self.birth_topic = f"new:{self._run_id}"  # A run's own channel exists only once it does.

    async def read(self) -> Transcript:
        def read(store: Store) -> Transcript:
            signals = read_signals(store, self._run_id)
            return Transcript(load(store, self._run_id), self._rights, signals)

        return await self._io.offload(read, self.host.store)

    async def read_if_begun(self) -> Transcript | None:
        with suppress(RunNotFound):
            return await self.read()
        return None

    async def cancel(self) -> None:
        await commands.cancel(self._io, self.host, self._run_id)

    async def take(self, incoming: Incoming) -> tuple[Transcript, str | None]:
        """Save a request. Returns the chat, and the key of the request whose reply to follow."""
        message = incoming.message
        found = await self.read_if_begun()
        if message and not found and (begun := await self._begin(message)):
            return begun, None
        transcript = await self._answer(found or await self.read(), incoming.answers)
        key = await self._take_message(transcript, incoming, message) if message else None
        if key is None and transcript.ending.status == "failed":
            if message or incoming.regenerates:
                with suppress(RunConflict):
                    await commands.retry(self._io, self.host, transcript.state)
                return await self.read(), None
        elif key is None and _wants_another_reply(transcript, incoming):
            self._check_has_room(transcript)
            await commands.regenerate(self._io, self.host, self._run_id, key := random_id())
        return transcript, key

    async def _begin(self, message: Message) -> Transcript | None:
        """The new chat, or `None` if another request began it just now."""
        caller, store = self._caller, self.host.store
        labels = {**caller.labels, **CHAT_LABELS, _CHAT_ID: self._id, _FIRST_KEY: message.id or ""}
        try:
            begun = await self._agent.asubmit(
                message, run_id=self._run_id, labels=labels, context=caller.context
            )
        except RunConflict:
            return None
        await announce_everywhere(self._io, store, self.birth_topic)
        state = await self._io.offload(load, store, self._run_id, begun.seq)
        return Transcript(state, self._rights)

    async def _take_message(
        self, transcript: Transcript, incoming: Incoming, message: Message
    ) -> str | None:
        """Save a new message or an edit, and return its key. One that is saved already has none."""
        id, state = message.id or "", transcript.state
        if id == incoming.replaces:
            return await self._send(transcript, message, random_id(), _find(transcript, id))
        if any(prompt.id == id for prompt in transcript.queued()):
            return None if incoming.implies_regenerate else id
        if not _is_known(state, id):
            return await self._send(transcript, message, id, _replaced(transcript, incoming))
        saved = next((prompt for prompt in _said(transcript) if prompt.id == id), None)
        if saved and await self._is_reworded(state, saved, message):
            return await self._send(transcript, message, random_id(), saved)
        latest = next(transcript.prompts() if incoming.holds_no_more else _said(transcript))
        if incoming.regenerates and saved != latest:
            raise HTTPException(409, "Only the latest reply can be asked for again.")
        return None

    async def _send(
        self, transcript: Transcript, message: Message, key: str, replaced: Prompt | None
    ) -> str:
        self._check_has_room(transcript)
        agent, context = self._agent._parts, self._caller.context
        index = replaced.index if replaced else None
        state = await commands.send(
            self._io, self.host, agent, self._run_id, message, key, context, replacing=index
        )
        if key not in state.conversation.keys:  # It waits as a signal, which open pages show.
            await announce_everywhere(self._io, self.host.store, run_topic(state))
        return key

    def _check_has_room(self, transcript: Transcript) -> None:
        state = transcript.state
        budget = budget_of(state, Facts(self._agent.definition, state))
        spent = budget and check_budget(budget, state.spending, state.driving.active_ms / 1000)
        if spent and spent.kind in BUDGET_STOPS:
            raise HTTPException(402, BUDGET_SPENT)
        unanswered = takewhile(lambda m: m.role == "user", reversed(state.conversation.messages))
        count = len(transcript.signals) + len(state.conversation.waiting)
        count += sum(1 for _ in unanswered) if state.has_work else 0
        if count >= MAX_QUEUED_MESSAGES:
            raise HTTPException(429, "You have sent many messages. Please wait for a reply.")

    async def _is_reworded(self, state: RunState, saved: Prompt, message: Message) -> bool:
        """What was saved is what `check_input` made of the words."""
        if saved.text == message.content:
            return False
        checked = self._agent._parts.checked_input(self._io, self._as_seen(state), message, None)
        return saved.text != (await checked).content

    def _as_seen(self, state: RunState) -> RunState:
        """`check_input` judges by the context of this request, not by that of the one before."""
        return state.with_context(commands.context_keys(state, self._caller.context))

    async def _answer(self, transcript: Transcript, given: Sequence[Answer]) -> Transcript:
        """Answers to questions that are not open are passed over, since clients send them again."""
        questions = transcript.questions() if given else {}
        current = {each.question_id: each for each in given if each.question_id in questions}
        if not current:
            return transcript
        options: Any = {"approvals": [], "rejections": [], "tool_outputs": []}
        for id, answer in current.items():
            if not self._rights.allows(question := questions[id]):
                raise HTTPException(403, "You may not answer this question.")
            if answer.is_yes and not question.is_approval:
                options["tool_outputs"].append(ToolOutput(question.call.id, answer.output))
            else:
                decision = ToolDecision(question.call.id, answer.reason, by=self._caller.id)
                options["approvals" if answer.is_yes else "rejections"].append(decision)
        asked = (questions[id].asked for id in current)
        options["pause_id"] = max(asked, key=lambda each: each.seq).pause_id
        answers, state = answers_of(self._run_id, options), self._as_seen(transcript.state)
        answers = await check_answers_of_user(self._io, self._agent._parts, state, answers)
        try:
            answered = await commands.answer(self._io, self.host, self._run_id, answers)
        except (InvalidAnswer, RunConflict) as error:
            transcript = await self.read()
            if isinstance(error, RunConflict) and current.keys() & transcript.questions().keys():
                raise HTTPException(409, "Your answer was not saved. Please try again.") from None
            return transcript  # It came too late, as the chat will show.
        return evolve(transcript, state=answered)


def _is_known(state: RunState, id: str) -> bool:
    is_first = id == state.origin.labels.get(_FIRST_KEY)
    return is_first or id in state.conversation.keys or id.startswith(ID_PREFIX)


def _said(transcript: Transcript) -> Iterator[Prompt]:
    """The user's messages, from the latest back."""
    return (prompt for prompt in transcript.prompts() if prompt.is_from_user)


def _find(transcript: Transcript, id: str) -> Prompt:
    if found := next((prompt for prompt in _said(transcript) if prompt.id == id), None):
        return found
    raise HTTPException(409, "That message cannot be changed now. Please send a new one.")


def _replaced(transcript: Transcript, incoming: Incoming) -> Prompt | None:
    """The message whose place a new one takes. A page may just be behind, so it must say so."""
    if incoming.replaces:
        return _find(transcript, incoming.replaces)
    if (kept := incoming.keeps) is None:
        return None
    dropped = [*takewhile(lambda p: kept.isdisjoint([p.id, p.reply_id]), _said(transcript))]
    return dropped[-1] if dropped else None


def _wants_another_reply(transcript: Transcript, incoming: Incoming) -> bool:
    if not (incoming.implies_regenerate and incoming.message):
        return incoming.regenerates
    latest, *reply = transcript.entries(next(transcript.prompts()).index)
    is_latest = isinstance(latest, Prompt) and latest.id == incoming.message.id
    return is_latest and bool(reply) and transcript.state.status in FINISHED
