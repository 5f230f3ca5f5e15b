"""One conversation lives for a month on a simulated clock, and its process is killed at random."""

import gc
import random
import time
from collections import Counter
from pathlib import Path

from tests.guarantees.crashes import FORK, KILLED, kill_self, running
from tests.soak import harness
from tests.soak.batch import peak_mb
from tests.support.kit import call, reply, tool
from turnwheel import AgentDefinition, Compaction, Sleep, ToolOutput, create_agent

RUN, FACT = "month", "My code word is heron."
START_MS, DAY_MS = 1_800_000_000_000, 86_400_000
AT_TOKENS, MOST_GROWTH_MB, LEASE_SECONDS = 1000, 30, 0.1
# The turns take these in rotation. Nobody answers the question that "forget" raises.
ERRANDS = ("chat", "nap", "refund", "chat", "forget")


def tokens_in(request):
    return (len(request.instructions or "") + sum(len(m.content) for m in request.messages)) // 4


class Month:
    """The world around the run. Its numbers are in shared memory, so they outlive a kill."""

    def __init__(self, url, folder, turns):
        self.url, self.turns, self.turn_ms = url, turns, 30 * DAY_MS // turns
        self.refunds = Path(folder) / "refunds"
        self.now, self.turn = FORK.RawValue("q", START_MS), FORK.RawValue("i")
        self.largest_request, self.forgetful_requests = FORK.RawValue("i"), FORK.RawValue("i")
        self.growth_mb = FORK.RawValue("i")
        self.fatal_turn, self.moments_left = turns, 0

    def clock(self):
        """The engine reads the time all through a drive, so this is also where the process dies."""
        if self.turn.value >= self.fatal_turn:
            self.moments_left -= 1
            if self.moments_left < 0:
                self.measure_memory()
                kill_self()
        return self.now.value

    def measure_memory(self):
        self.growth_mb.value = max(self.growth_mb.value, peak_mb() - self.first_mb)

    def generate(self, request):
        tokens, last = tokens_in(request), request.messages[-1]
        knows_fact = any(FACT in message.content for message in request.messages)
        self.largest_request.value = max(self.largest_request.value, tokens)
        self.forgetful_requests.value += not knows_fact
        if request.instructions == "Summarise.":
            return reply(FACT if knows_fact else "Nothing.", tokens=tokens)
        errand, _, turn = last.content.partition(" ")
        if last.role != "user" or errand not in ("nap", "refund", "forget"):
            return reply(
                "That is noted, and here is a reply of ordinary length. " * 3, tokens=tokens
            )
        return reply(call("nap" if errand == "nap" else "refund", f"c{turn}"), tokens=tokens)

    def refund(self, input, ctx):
        self.clock()
        with self.refunds.open("a") as file:
            print(ctx.tool_call.id, file=file)
        self.clock()
        return "Refunded."

    def refunded(self):
        return self.refunds.read_text().split() if self.refunds.exists() else []

    def agent(self):
        wait = self.turn_ms / 2000
        definition = AgentDefinition(
            "companion",
            "test/model",
            tools=[
                tool("nap", lambda input, ctx: Sleep(wait, "Rested."), read_only=True),
                tool("refund", self.refund, require_approval=True, expires_after=wait),
            ],
            compaction=Compaction(AT_TOKENS, keep=4, instructions="Summarise."),
        )
        return create_agent(
            definition, store=self.url, client=self, clock=self.clock, lease_seconds=LEASE_SECONDS
        )

    def live(self, fatal_turn, moments_left):
        """Be the worker, the user and the approver, from wherever the stored run stands."""
        gc.freeze()  # What the parent left is no part of this process's work.
        self.fatal_turn, self.moments_left, self.first_mb = fatal_turn, moments_left, peak_mb()
        agent = self.agent()
        result = agent.runs.get(RUN)
        while result.run.status != "completed" or result.run.context["turn"] < self.turns - 1:
            self.move_on(agent, result)
            result = agent.runs.get(RUN)
        self.measure_memory()

    def move_on(self, agent, result):
        run, turn = result.run, result.run.context["turn"]
        if run.status == "completed":
            self.turn.value = turn = turn + 1
            self.now.value = max(self.now.value, START_MS + turn * self.turn_ms)
            agent.follow_up(RUN, f"{errand_of(turn)} {turn}", context={"turn": turn})
        elif not run.pause:
            assert run.status != "failed", run.stop_reason
            if not agent.recover():
                time.sleep(LEASE_SECONDS / 4)  # The dead owner's lease has not yet run out.
        elif run.pause.kind == "interrupted" and f"c{turn}" in self.refunded():
            agent.runs.answer(result, tool_outputs=[ToolOutput(f"c{turn}", "Refunded.")])
        elif errand_of(turn) == "refund":
            agent.runs.answer(result, approvals=[f"c{turn}"])
        else:
            self.now.value = run.due_at_ms
            agent.recover()


def errand_of(turn):
    return ERRANDS[turn % len(ERRANDS)]


def soak(url, folder, turns, kills, seed=0):
    chance, month = random.Random(seed), Month(url, folder, turns)
    with month.agent() as agent:
        agent.run(FACT, run_id=RUN, context={"turn": 0})
    # The last quarter has no kill, so that a leak has one long life in which to show.
    fatal_turns = sorted(chance.sample(range(1, turns * 3 // 4, 3), kills))
    for fatal_turn in [*fatal_turns, turns]:
        with running(month.live, fatal_turn, chance.randrange(30)) as process:
            process.join()
            assert process.exitcode == (KILLED if fatal_turn < turns else 0)
        time.sleep(LEASE_SECONDS)
    with month.agent() as agent:
        result, replay = agent.runs.get(RUN), agent.replay(RUN)
        triggers = Counter(each.trigger for each in agent.runs.history(RUN))
    approved = Counter(f"c{turn}" for turn in range(turns) if errand_of(turn) == "refund")
    refunded = Counter(month.refunded())
    return {
        "days": round((month.now.value - START_MS) / DAY_MS),
        "turns": sum(message.role == "user" for message in result.messages),
        "turns asked for": turns,
        "kills": kills,
        "snapshots": triggers.total(),
        "sleeps": triggers["sleep_call"],
        "expiries": triggers["wake"] - triggers["sleep_call"],
        "compactions": triggers["compact"],
        "refunds": refunded.total(),
        "wrong refunds": (refunded - approved).total() + (approved - refunded).total(),
        "largest request in tokens": month.largest_request.value,
        "requests without the fact": month.forgetful_requests.value,
        "most growth in MB": month.growth_mb.value,
        "decisions replayed": replay.checked,
        "divergences": len(replay.divergences),
    }


def problems(figures):
    limits = {
        "turns": figures["turns"] == figures["turns asked for"],
        "wrong refunds": not figures["wrong refunds"],
        # The request for a summary holds a full conversation, and some words around it.
        "largest request in tokens": figures["largest request in tokens"] < AT_TOKENS * 1.25,
        "requests without the fact": not figures["requests without the fact"],
        "most growth in MB": figures["most growth in MB"] < MOST_GROWTH_MB,
        "divergences": not figures["divergences"],
    }
    return [name for name, holds in limits.items() if not holds]


if __name__ == "__main__":
    options = harness.parser(__doc__, turns=10_000, kills=100, seed=0).parse_args()

    def main(folder):
        with harness.new_store("sqlite", folder) as url:
            return soak(url, folder, options.turns, options.kills, options.seed)

    harness.report(main, problems)
