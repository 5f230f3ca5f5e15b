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

_LETTERS = "etaoinshrdlucmfwypvbgkqjxz" * 2 + "ETAO.,\n" + " " * 11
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
    result_bytes: int = 1024
    context_records: int = 0  # of about 100 bytes each
    latency: float = 0  # seconds that the async model takes
    lookup_latency: float = 0  # seconds that the async tool takes
    runs: int = 1  # at once, or in the store
    http: bool = False
    streamed: bool = False
    asynchronous: bool = False
    delegated: bool = False  # a sub-agent makes each call, in two steps of its own
    program: str | None = None  # the model's "code", or a "function", makes a reply's calls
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

    def warm_up(self):
        """The same code paths, in a short run."""
        return self._replace(
            steps=min(self.steps, 8), turns=min(self.turns, 2), calls=min(self.calls, 8)
        )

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

    def code(self, awaits=""):
        """What the model writes in code mode. It gives the length of all the records."""
        loop = f"for n in range({self.calls}):\n    total += len({awaits}lookup(n=n))"
        return f"total = 0\n{loop}\ntotal"

    def needs_approval(self, n):
        return self.gated and n == self.total_calls - 1

    def lookup(self, n, context=None):
        """The tool: a new string for each call. Given a context, it reads one record of it."""
        if context:
            n = context["records"][n]["id"]
        start = n * 257 % _OFFSETS
        return _text(self.result_bytes)[start : start + self.result_bytes]

    def check(self, transcript):
        steps, results, answer = transcript
        require(steps == self.total_steps, f"{steps} steps, not {self.total_steps}")
        if self.program:
            require(str(self.calls * self.result_bytes) in str(results), f"the result {results}")
        else:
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
def _text(size):
    """Random text to cut results of `size` bytes from."""
    return Random(0).randbytes(_OFFSETS + size).decode("latin-1").translate((_LETTERS * 256)[:256])
