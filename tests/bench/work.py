"""The work that every contender does: a model's script, a tool, and the right outcome.

Start-up is timed with this module loaded, so it imports little.
"""

from functools import cache
from random import Random
from typing import NamedTuple

INSTRUCTIONS = "Look up each record, then say that you are done."
DESCRIPTION = "Fetch one record by its number."
PARAMETERS = {
    "type": "object",
    "properties": {"n": {"type": "integer"}},
    "required": ["n"],
    "additionalProperties": False,
}
PREAMBLE = "Let me look that record up for you."
ANSWER = "I have looked up all of the records."
NO_STEP_LIMIT = 100_000

ALPHABETS = {
    "latin": "etaoinshrdlucmfwypvbgkqjxz" * 2 + "ETAO.,\n" + " " * 11,
    "mixed": "абвгдежзαβγδεζمرحبانमसते日本語文字情報한국어🙂 \n",
}
_OFFSETS = 65_521


class WrongResult(Exception):
    """A contender did not do the work, or not at the stated durability."""


def require(holds, problem):
    if not holds:
        raise WrongResult(problem)


class Transcript(NamedTuple):
    """What a run did, in no library's terms."""

    steps: int
    results: list[str]
    answer: str

    @classmethod
    def of(cls, messages):
        """From (role, content) pairs."""
        replies = [content for role, content in messages if role == "assistant"]
        results = [content for role, content in messages if role == "tool"]
        return cls(len(replies), results, replies[-1])


class Work(NamedTuple):
    """One shape of run. Every step but a turn's last calls the tool; the last one answers."""

    store: str = "memory"  # or sqlite, postgres or redis; on memory, peers save nothing
    steps: int = 8  # model replies in each user turn
    turns: int = 1
    calls: int = 1  # in each reply
    tools: int = 1  # on offer
    result_bytes: int = 1024
    alphabet: str = "latin"
    context_records: int = 0  # of about 100 bytes each
    latency: float = 0  # seconds that the async model takes
    runs: int = 1  # at once, or in the store
    http: bool = False
    streamed: bool = False
    asynchronous: bool = False
    encrypted: bool = False
    delegated: bool = False  # a sub-agent makes each call, in two steps of its own
    gated: bool = False  # the last call waits for approval
    window: int = 0  # the model is shown only this many of the latest messages

    @property
    def prompt(self):
        return f"Finish in {self.steps} steps."

    @property
    def total_steps(self):
        return self.steps * self.turns

    @property
    def total_calls(self):
        return (self.steps - 1) * self.calls * self.turns

    @property
    def tool_names(self):
        return ["lookup", *(f"unused_{number}" for number in range(1, self.tools))]

    def warm_up(self):
        """The same code paths, in a short run."""
        return self._replace(steps=min(self.steps, 8), turns=min(self.turns, 2))

    def context(self):
        records = [
            {"id": n, "name": f"customer {n}", "tags": ["new", "paid"], "note": "x" * 32}
            for n in range(self.context_records)
        ]
        return {"records": records} if records else None

    def step_after(self, message_count):
        """Which step follows that many messages, not counting instructions."""
        turn, place = divmod(message_count - 1, (self.steps - 1) * (self.calls + 1) + 2)
        return turn * self.steps + place // (self.calls + 1)

    def reply(self, step):
        """The model's text, and the record numbers that it asks for."""
        turn, place = divmod(step, self.steps)
        if place == self.steps - 1:
            return ANSWER, ()
        first = (step - turn) * self.calls
        return PREAMBLE if self.streamed else "", range(first, first + self.calls)

    def needs_approval(self, n):
        return self.gated and n == self.total_calls - 1

    def lookup(self, n, context=None):
        """The tool: a new string for each call. Given a context, it reads one record of it."""
        if context:
            n = context["records"][n]["id"]
        text, length = _text(self.alphabet, self.result_bytes)
        start = n * 257 % _OFFSETS
        return text[start : start + length]

    def check(self, transcript):
        steps, results, answer = transcript
        require(steps == self.total_steps, f"{steps} steps, not {self.total_steps}")
        require(len(results) == self.total_calls, f"{len(results)} tool results")
        require(all(text == self.lookup(n) for n, text in enumerate(results)), "a wrong result")
        require(answer == ANSWER, f"the answer {answer!r}")

    def check_stream(self, deltas):
        expected = [word for step in range(self.steps) for word in words(self.reply(step)[0])]
        require(deltas == expected, f"{len(deltas)} text deltas, not {len(expected)}")


@cache
def words(text):
    """`text` as a stream's deltas."""
    first, *rest = text.split(" ")
    return (first, *(f" {word}" for word in rest))


@cache
def _text(alphabet, size):
    """Random text to cut results from, and how many of its characters take `size` bytes."""
    letters = (ALPHABETS[alphabet] * 256)[:256]
    length = size * 256 // len(letters.encode())
    return Random(0).randbytes(_OFFSETS + length).decode("latin-1").translate(letters), length
