"""Measures of a user's turn in a conversation."""

from itertools import count
from statistics import mean

from tests.bench.measures import new_id, timed, warmed_up
from tests.bench.work import ANSWER, Work, require

TURNS_TIMED = 16  # enough to include a fair share of the turns that write a checkpoint


def conversation(job):
    """A whole conversation, with each turn on an agent that has not seen it."""
    contender = warmed_up(job)

    def sample():
        seconds, outcome = timed(contender.run, run_id := new_id())
        for _ in range(contender.work.turns - 1):
            contender.forget()
            more, outcome = timed(contender.follow_up, run_id)
            seconds += more
        contender.check(outcome)
        return {"turn": seconds / contender.work.turns}

    return sample


class Windowed(Work):
    """A window hides the conversation's length, so this script counts the model's replies."""

    def step_after(self, message_count):
        require(message_count <= self.window + 3, f"the model was shown {message_count} messages")
        return next(self.replies)


def late_turn(job):
    """A cold turn that follows `work.turns` others, with a window on the messages."""
    contender = warmed_up(job)
    work = Windowed(*contender.work)

    def check(outcome, turns):
        _, results, answer = contender.read(outcome)
        require((results[-1], answer) == (work.lookup(turns - 1), ANSWER), "a wrong last turn")

    def samples():
        while True:
            contender.work, work.replies = work, count()
            contender.run(run_id := new_id())
            for _ in range(work.turns - 1):
                contender.follow_up(run_id)
            yield None
            # A conversation is begun again once the samples have made it a tenth longer.
            for done in range(work.turns, work.turns + work.turns // 10, TURNS_TIMED):
                times = []
                for _ in range(TURNS_TIMED):
                    contender.forget()
                    seconds, outcome = timed(contender.follow_up, run_id)
                    times.append(seconds)
                check(outcome, done + TURNS_TIMED)
                yield {"turn": mean(times)}

    taken = samples()
    next(taken)  # The first conversation is made before any contender is timed.
    return filter(None, taken).__next__
