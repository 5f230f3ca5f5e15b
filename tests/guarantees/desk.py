"""A support desk whose effects are counted outside the store, and the person who answers it."""

import json
import os
import time
from collections import Counter
from pathlib import Path
from uuid import uuid4

from tests.support import kit
from tests.support.kit import ANY_OBJECT, by_step, call, results
from turnwheel import AgentError, NotRun, Tool, ToolOutput

# One turn of parallel, gated, external and idempotent calls, then one of plain calls.
SCRIPT = by_step(
    [
        call("lookup", "lookup1"),
        call("email", "email1"),
        call("refund", "refund1"),
        call("email", "email2"),
        call("ship", "ship1"),
    ],
    [call("email", "email3"), call("lookup", "lookup2")],
    "Done.",
)


class Ledger:
    """What really happened: one file for each run, which any process may append to."""

    def __init__(self, folder):
        self.folder = Path(folder) / "ledger"
        self.folder.mkdir(exist_ok=True)

    def add(self, run_id, kind, call_id="", value=None):
        with open(self.folder / run_id, "ab", buffering=0) as file:  # one write, so never torn
            file.write(json.dumps([kind, call_id, value]).encode() + b"\n")

    def run_ids(self):
        return sorted(os.listdir(self.folder))

    def entries(self, run_id, kind):
        """The values of one kind, by call id."""
        found, path = {}, self.folder / run_id
        for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
            its_kind, call_id, value = json.loads(line)
            if its_kind == kind:
                found.setdefault(call_id, []).append(value)
        return found

    def effects(self, *run_ids):
        """How often each call took effect in these runs, or in all."""
        found = [self.entries(run_id, "effect") for run_id in run_ids or self.run_ids()]
        return sum((Counter({id: len(e) for id, e in each.items()}) for each in found), Counter())

    def tool(self, name, seconds=0, then=None, **options):
        """A tool that returns a new receipt each time it runs. `then` follows its effect."""

        def execute(input, ctx):
            time.sleep(seconds)
            receipt = uuid4().hex
            self.add(ctx.run_id, "effect", ctx.tool_call.id, receipt)
            self.add(ctx.run_id, "key", ctx.tool_call.id, ctx.idempotency_key)
            time.sleep(seconds)
            if then:
                then(ctx)
            return receipt

        return Tool(name, f"The {name} tool.", ANY_OBJECT, execute, **options)

    def find(self, input, ctx):
        """A `reconcile`. It is sure, because a killed process has nothing on its way here."""
        self.add(ctx.run_id, "reconciled", ctx.tool_call.id)
        if receipts := self.entries(ctx.run_id, "effect").get(ctx.tool_call.id):
            return receipts[-1]
        raise NotRun

    def witness(self, event):
        """An `on_event` that notes how often a call had run when its result was announced."""
        if event.event_type == "tool.completed":
            call_id = event.details["tool_call_id"]
            self.add(event.run_id, "announced", call_id, self.effects(event.run_id)[call_id])


def desk(store, ledger, script=SCRIPT, seconds=0, reconcile=False, **options):
    find = ledger.find if reconcile else None
    tools = [
        ledger.tool("lookup", seconds, idempotent=True, reconcile=find),
        ledger.tool("email", seconds, reconcile=find),
        ledger.tool("refund", seconds, require_approval=True, reconcile=find),
        Tool.external("ship", "The ship tool.", ANY_OBJECT),
    ]
    return kit.make(script, *tools, store=store, **{"max_parallel_tools": 3, **options})


def decide(ledger, paused):
    """A careful person's answers: an interrupted call is tried again only if it left no trace."""
    run, approvals, outputs = paused.run, [], []
    for pending in run.pause.pending_tool_calls:
        id = pending.call.id
        receipts = ledger.entries(run.id, "effect").get(id)
        if pending.kind == "external_output" or receipts:
            outputs.append(ToolOutput(id, receipts[-1] if receipts else "shipped"))
        else:
            approvals.append(id)
        if pending.kind == "interrupted":
            ledger.add(run.id, "found done" if receipts else "second try", id, run.pause.id)
    return {"approvals": approvals, "tool_outputs": outputs}


def see_through(agent, ledger, run_id):
    """Recover a run, and answer its pauses until it ends."""
    agent.recover(run_id, on_event=ledger.witness)
    result = agent.runs.get(run_id)
    while result.run.status == "paused":
        result = agent.continue_run(result, **decide(ledger, result), on_event=ledger.witness)
    return result


def audit(runs, ledger, run_ids):
    """Compare the store with the ledger. Every figure in `FAULTS` must be 0."""
    figures = Counter(dict.fromkeys(FAULTS, 0))
    for run_id in run_ids:
        try:
            result = runs.get(run_id)
        except AgentError:
            figures["unreadable runs"] += 1
            continue
        pause = result.run.pause
        figures[f"paused as {pause.kind}" if pause else str(result.run.status)] += 1
        not_run = results(result).keys() - _receipts(result).keys()
        figures["lost results"] += len(not_run & ledger.entries(run_id, "effect").keys())
        figures.update(_audit_calls(ledger, run_id, _receipts(result)))
    return figures


FAULTS = ("silent repeats", "lost results", "changed keys", "unreadable runs")


def faults(figures):
    return {name: figures[name] for name in FAULTS if figures[name]}


def _receipts(result):
    """The results, without those of the calls that a cancel closed as not run."""
    return {id: text for id, text in results(result).items() if "Not run" not in text}


def _audit_calls(ledger, run_id, stored):
    effects, keys, announced, second_tries, found_done = (
        ledger.entries(run_id, kind)
        for kind in ("effect", "key", "announced", "second try", "found done")
    )
    figures = Counter({"reconciled calls": len(ledger.entries(run_id, "reconciled"))})
    for id in {*effects, *announced, *stored} - {"ship1", "consult1"}:
        receipts, allowed = effects.get(id, []), 1 + len(set(second_tries.get(id, ())))
        figures["effects"] += len(receipts)
        figures["interrupted calls settled"] += id in second_tries or id in found_done
        figures["changed keys"] += len(set(keys.get(id, ()))) > 1
        if id.startswith("lookup"):
            figures["idempotent reruns"] += max(len(receipts) - 1, 0)
        else:
            figures["silent repeats"] += max(len(receipts) - allowed, 0)
        if id in stored or id in announced:
            # The result is one that the tool gave, and it did not run again once that was told.
            before = receipts[: min(announced.get(id, [len(receipts)]))]
            figures["lost results"] += stored.get(id) not in before
    return figures
