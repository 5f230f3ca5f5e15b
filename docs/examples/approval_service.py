"""An approval service. Run it with `uvicorn --factory approval_service:create_app`.

Put your own authentication in front of it, and take `by` from the session.
"""

from typing import Any

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from turnwheel import (
    AgentDefinition,
    AgentError,
    InvalidAnswer,
    InvalidValue,
    RunConflict,
    RunNotFound,
    RunResult,
    RuntimeContext,
    ToolDecision,
    create_agent,
    define_tool,
)

HTTP_STATUS = {RunNotFound: 404, RunConflict: 409, InvalidAnswer: 409, InvalidValue: 422}


@define_tool(require_approval=True)
def refund(order_id: str, amount: float, ctx: RuntimeContext) -> dict:
    """Refund an order."""
    return {"order": order_id, "refunded": amount, "approved_by": ctx.decision.by}


support = AgentDefinition(
    "support", "openai:gpt-5-nano", instructions="Help the customer.", tools=[refund]
)


class Question(BaseModel):
    request_id: str  # chosen by the caller, so that a resent request starts no second run
    text: str


class Decision(BaseModel):
    pause_id: str
    call_id: str
    approve: bool
    by: str
    reason: str | None = None


def shown(result: RunResult) -> dict[str, Any]:
    pause = result.run.pause
    return {
        "id": result.run.id,
        "status": result.run.status,
        "output": result.output,
        "pause_id": pause and pause.id,
        "pending": [
            {"call_id": p.call.id, "tool": p.call.name, "input": p.call.input, "kind": p.kind}
            for p in (pause.pending_tool_calls if pause else ())
        ],
    }


def create_app(**options: Any) -> FastAPI:
    agent, app = create_agent(support, **options), FastAPI()

    @app.exception_handler(AgentError)
    def refuse(request, error: AgentError):
        return JSONResponse({"error": error.message}, HTTP_STATUS.get(type(error), 502))

    @app.post("/runs")
    async def ask(question: Question):
        run = await agent.asubmit(question.text, run_id=question.request_id)
        return shown(await agent.acontinue_run(run))

    @app.get("/inbox")
    def inbox():
        waiting = agent.runs.list(status="paused", agent_id=support.id, limit=50)
        return [shown(agent.runs.get(run.id)) for run in waiting]

    @app.post("/runs/{run_id}/decisions")
    async def decide(run_id: str, body: Decision):
        decision = ToolDecision(body.call_id, body.reason, by=body.by)
        answer = {"approvals" if body.approve else "rejections": [decision]}
        return shown(await agent.acontinue_run(run_id, pause_id=body.pause_id, **answer))

    return app
