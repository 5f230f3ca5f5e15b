"""A shop's support chat, in which staff approve refunds while the customer goes on talking.

`python shop.py` builds the page with npm and serves it. It needs `turnwheel[web]` and `fastapi`.
A script plays the model, unless `MODEL` names one, such as `openai:gpt-5-nano`.
"""

import asyncio
import os
import re
import secrets
import socket
import sqlite3
import subprocess
from contextlib import asynccontextmanager, closing
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import APIRouter, Body, Cookie, Depends, FastAPI, Header, HTTPException
from fastapi.responses import FileResponse

from turnwheel import AgentDefinition, Tool, ToolCall, ToolDecision, create_agent, define_tool
from turnwheel.web import Caller, create_chat_app
from turnwheel_clients import ScriptedClient

HERE = Path(__file__).parent
STAFF_KEY = secrets.token_urlsafe()


@define_tool(require_approval=True, background=True, expires_after=24 * 3600)
def refund(order: str) -> str:
    """Refund an order. Staff must agree, which can take hours."""
    return f"Order {order} is refunded."


local_time = Tool("local_time", "The time where the customer is.", {"type": "object"}, None)


def script(request):
    # Hidden messages may follow an edit, so the customer's own words come first.
    news = [*takewhile(lambda each: each.role != "assistant", reversed(request.messages))]
    last = next((each for each in news if not each.hidden), news[0])
    if last.role == "tool" and last.outcome == "refused":
        return "My colleagues are looking at that already."
    if last.role == "tool":
        return "I have asked my colleagues. Anything else?" if last.background else last.content
    if last.background:
        return "Your refund is on its way." if last.outcome == "ok" else "I cannot refund that."
    if order := re.search(r"A-\d+", last.content):
        return ToolCall("call", "refund", {"order": order[0]})
    if "time" in last.content:
        return ToolCall("call", "local_time", {})
    return "We are open from nine to five. For a refund, name your order, such as A-1042."


agent = create_agent(
    AgentDefinition(
        "shop",
        os.environ.get("MODEL", "openai:scripted"),
        instructions="You are a shop's support. The shop is open from nine to five.",
        tools=[refund, local_time],
    ),
    store=os.environ.get("TURNWHEEL_STORE", f"sqlite:///{HERE}/runs.db"),
    client=None if "MODEL" in os.environ else ScriptedClient(script),
)


async def identify(request):
    """A real shop looks the customer up in its sessions here."""
    visitor = request.cookies.get("visitor")
    return Caller(visitor, may_answer=["local_time"]) if visitor else None


def is_staff(authorization: Annotated[str, Header()] = ""):
    if not secrets.compare_digest(authorization.encode(), f"Bearer {STAFF_KEY}".encode()):
        raise HTTPException(401)


staff = APIRouter(prefix="/staff", dependencies=[Depends(is_staff)])


def approvals():
    return (each for each in agent.runs.questions(agent_id="shop") if each.kind == "approval")


@staff.get("/questions")
def questions():
    return [
        {
            "id": each.id,
            "tool": each.call.name,
            "input": each.call.input,
            "written_since": [message.content for message in each.waiting_messages],
        }
        for each in approvals()
    ]


@staff.post("/answers")
def answer(id: Annotated[str, Body()], approved: Annotated[bool, Body()]):
    question = next((each for each in approvals() if each.id == id), None)
    if question is None:
        raise HTTPException(409, "This has been settled already.")
    decision = [ToolDecision(question.call.id, by="staff")]
    given = {"approvals": decision} if approved else {"rejections": decision}
    agent.runs.answer(question.run_id, pause_id=question.pause_id, **given)


def send_notices():
    """A notice is noted after it is sent, so a crash can repeat one, and never lose one."""
    with closing(sqlite3.connect(HERE / "notices.db", isolation_level=None)) as sent:
        sent.execute("CREATE TABLE IF NOT EXISTS sent (id TEXT PRIMARY KEY)")
        for each in approvals():
            if not sent.execute("SELECT 1 FROM sent WHERE id = ?", [each.id]).fetchone():
                print(f"Notice: {each.call.name} {each.call.input} waits for staff.", flush=True)
                sent.execute("INSERT INTO sent VALUES (?)", [each.id])


async def keep_sending_notices():
    while True:
        await asyncio.to_thread(send_notices)
        await asyncio.sleep(1)


chat = create_chat_app(agent, identify=identify, show_tools=["refund"])


@asynccontextmanager
async def lifespan(app):
    """The chat app's own lifespan runs the worker."""
    async with chat.router.lifespan_context(chat), asyncio.TaskGroup() as tasks:
        notices = tasks.create_task(keep_sending_notices())
        yield
        notices.cancel()


app = FastAPI(lifespan=lifespan)
app.mount("/api", chat)
app.include_router(staff)


@app.get("/")
def page(visitor: Annotated[str | None, Cookie()] = None):
    response = FileResponse(HERE / "index.html")
    response.set_cookie("visitor", visitor or secrets.token_urlsafe(), httponly=True)
    return response


@app.get("/page.js")
def bundle():
    return FileResponse(HERE / "dist/page.js")


if __name__ == "__main__":
    if not (HERE / "node_modules").exists():
        subprocess.run(["npm", "install"], cwd=HERE, check=True)
    subprocess.run(["npm", "run", "--silent", "build"], cwd=HERE, check=True)
    with socket.create_server(("127.0.0.1", int(os.environ.get("PORT", 8000)))) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        print(f"Chat: {url}\nStaff: {url}?staff={STAFF_KEY}", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
