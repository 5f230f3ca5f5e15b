"""Every request, sent twice, has the effect of one: also when a crash cuts the first short."""

from contextlib import suppress

from tests.guarantees.crashes import at_every_moment
from tests.guarantees.sizes import spread
from tests.support import kit
from tests.support.kit import call
from turnwheel import (
    HumanReviewRequest,
    InvalidAnswer,
    OutcomeUnknown,
    RunConflict,
    ToolOutput,
    open_store,
)


def obey(request):
    """Call the tool that the user's last message names, or else finish."""
    last, step = request.messages[-1], len(request.messages)
    return call(last.content, f"c{step}") if last.role == "user" else "Done."


def make(store, ledger, review=False):
    def time_out(ctx):
        raise OutcomeUnknown("No reply came.")

    tools = [
        ledger.tool("email"),
        ledger.tool("refund", require_approval=True),
        ledger.tool("wire", then=time_out),
        kit.Tool.external("ship", "The ship tool.", kit.ANY_OBJECT),
    ]
    ask = (lambda context: HumanReviewRequest("Check.")) if review else None
    return kit.make(obey, *tools, store=store, human_review=ask)


def answering(**answers):
    return lambda agent, id, pause: agent.continue_run(id, **answers)


def naming_the_pause(**answers):
    return lambda agent, id, pause: agent.continue_run(id, pause_id=pause, **answers)


# By name: the method and input that lead up to the request, and the request.
REQUESTS = {
    "run": (None, None, lambda agent, id, _: agent.run("email", run_id=id)),
    "submit": (None, None, lambda agent, id, _: agent.submit("email", run_id=id)),
    "recover": ("submit", "email", lambda agent, id, _: agent.recover(id)),
    "take over": ("submit", "email", answering()),
    "approve": ("run", "refund", answering(approvals=["c1"])),
    "reject": ("run", "refund", answering(rejections=["c1"])),
    "output": ("run", "ship", answering(tool_outputs=[ToolOutput("c1", "Shipped.")])),
    "answer": ("run", "refund", lambda agent, id, _: agent.runs.answer(id, approvals=["c1"])),
    "second try": ("run", "wire", naming_the_pause(approvals=["c1"])),
    "review accept": ("run", "email", naming_the_pause(accept=True)),
    "review input": ("run", "email", answering(human_input="refund")),
    "follow up": ("run", "email", lambda agent, id, _: agent.follow_up(id, "email", key="k")),
    "send": ("submit", "ship", lambda agent, id, _: agent.runs.send(id, "email", key="k")),
    "cancel": ("run", "refund", lambda agent, id, _: agent.runs.cancel(id)),
}


class Case:
    def __init__(self, name, via, ledger):
        self.method, self.input, self.request = REQUESTS[name]
        self.make = lambda store: via(make(store, ledger, review=name.startswith("review")))
        self.ledger, self.pauses = ledger, {}

    def prepare(self, store, run_id):
        if self.method:
            pause = getattr(self.make(store), self.method)(self.input, run_id=run_id).run.pause
            self.pauses[run_id] = pause and pause.id

    def send(self, store, run_id):
        self.request(self.make(store), run_id, self.pauses.get(run_id))

    def resend(self, store, run_id):
        """Before a worker has recovered the run, and after."""
        for _ in range(2):
            with suppress(RunConflict, InvalidAnswer):
                self.send(store, run_id)
            self.make(store).recover(run_id)

    def outcome(self, store, run_id):
        result = self.make(store).runs.get(run_id)
        said = [(m.role, m.tool_call_id or m.content) for m in result.messages]
        ending = result.run.pause.kind if result.run.pause else result.run.status
        return ending, said, self.ledger.effects(run_id)


@spread(name=REQUESTS)
def test_twice_is_once(store, ledger, name, via):
    case, memory = Case(name, via, ledger), open_store("memory:")
    case.prepare(memory, "once")
    case.send(memory, "once")
    case.make(memory).recover("once")
    once = _, said_once, effects_once = case.outcome(memory, "once")

    for run_id in at_every_moment(store, case.send, lambda id: case.prepare(store, id)):
        case.resend(store, run_id)
        outcome = ending, said, effects = case.outcome(store, run_id)
        if ending == "interrupted":  # the crash met a started call, so a person must go on
            assert said == said_once[: len(said)]
            assert effects <= effects_once
        else:
            assert outcome == once
    assert outcome == once  # the last had no crash
