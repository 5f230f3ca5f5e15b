"""Chats through two web processes and two workers on PostgreSQL, which are stopped and killed.

Each client asks for a story, approves a refund and has an order shipped. It hangs up at random,
and goes on at either web process, as the AI SDK's page does. Another caller tries its chat id.
With `--kills 0` every signal is a SIGTERM, and then no call may be interrupted.
"""

import asyncio
import json
import random
import signal
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path

import httpx

from tests.soak.harness import new_store, parser, report
from tests.web.processes import Web, Worker
from turnwheel import ToolOutput, open_runs

LEASE_SECONDS = 3


class Client:
    """Builds its replies from the streams alone."""

    def __init__(self, name, http, webs, figures, seed):
        self.name, self.http, self.webs, self.figures = name, http, webs, figures
        self.random = random.Random(f"{seed}{name}")
        self.reply = self.status = None

    async def talk(self):
        await asyncio.sleep(self.random.uniform(0, 45))
        shown = []
        for text in ("story", f"refund {self.name}", f"ship {self.name}"):
            message = {"id": text, "role": "user", "parts": [{"type": "text", "text": text}]}
            await self.send(message)
            while self.status != "completed":
                asking = [p for p in self.reply["parts"] if p.get("state") == "approval-requested"]
                if self.status == "waiting" and asking:
                    await self.intrude(asking[0])
                    asking[0]["state"] = "approval-responded"
                    asking[0]["approval"]["approved"] = True
                    await self.send(self.reply)
                else:
                    await asyncio.sleep(0.3)
                    await self.stream("GET", "/chat/c/stream")
            shown += [text, "".join(part.get("text", "") for part in self.reply["parts"])]
        return shown

    async def send(self, message):
        """Until a stream has begun, the client cannot know that its request arrived."""
        self.status = None
        while self.status is None:
            await self.stream("POST", "/chat", message)
            if self.status is None:
                self.figures["requests sent again"] += 1
                await asyncio.sleep(0.3)

    async def stream(self, method, path, message=None):
        url, headers = self.random.choice(self.webs).url + path, {"x-user": self.name}
        body = {"id": "c", "message": message} if message else None
        patience = self.random.uniform(0, 1) if self.random.random() < 0.3 else None
        try:
            async with (
                asyncio.timeout(patience),
                self.http.stream(method, url, json=body, headers=headers) as response,
            ):
                self.figures["unexpected statuses"] += response.status_code not in (200, 503)
                async for line in response.aiter_lines():
                    if line.startswith("data: {"):
                        self.apply(json.loads(line[6:]), message)
        except TimeoutError:
            self.figures["hang-ups"] += 1
        except httpx.TransportError:
            self.figures["lost connections"] += 1

    def apply(self, event, sent):
        self.status = event.get("messageMetadata", {}).get("status", self.status)
        kind = event["type"]
        if kind == "start" and not (sent and sent["role"] == "assistant"):
            self.reply = {"id": event["messageId"], "role": "assistant", "parts": []}
        parts = self.reply["parts"] if self.reply else []
        if kind == "start-step":
            parts.append({"type": "step-start"})
        elif kind == "reset-step":
            self.figures["replies taken back"] += 1
            while parts[-1]["type"] != "step-start":
                parts.pop()
        elif kind == "text-start":
            parts.append({"type": "text", "text": ""})
        elif kind == "text-delta":
            parts[-1]["text"] += event["delta"]
        elif kind == "tool-approval-request":
            part = {"type": "tool-refund", "toolCallId": event["toolCallId"]}
            parts.append(
                part | {"state": "approval-requested", "approval": {"id": event["approvalId"]}}
            )

    async def intrude(self, part):
        """Someone else holds this chat's id and its approval's id, and tries to refuse the call."""
        refusal = {
            "state": "approval-responded",
            "approval": part["approval"] | {"approved": False},
        }
        body = {"id": "c", "message": self.reply | {"parts": [part | refusal]}}
        url, headers = self.random.choice(self.webs).url, {"x-user": f"not-{self.name}"}
        tries = [("GET", "/c"), ("GET", "/c/stream"), ("POST", "/c/cancel"), ("POST", "")]
        for method, path in tries:
            with suppress(httpx.TransportError):
                answer = await self.http.request(
                    method, f"{url}/chat{path}", json=body, headers=headers
                )
                is_refused = answer.status_code in (404, 503) or (answer.status_code, path) == (
                    204,
                    "/c/stream",
                )
                self.figures["intrusions refused" if is_refused else "intrusions let in"] += 1


async def disturb(processes, signals, figures, chance):
    """Stop one of a pair and start it again, over and over."""
    while True:
        await asyncio.sleep(chance.uniform(0.5, 2))
        victim, number = chance.choice(processes), chance.choice(signals)
        victim.process.send_signal(number)
        await asyncio.to_thread(victim.process.wait)
        figures[number.name] += 1
        victim.start()
        if isinstance(victim, Web):
            await asyncio.to_thread(victim.ready)
        else:
            await asyncio.sleep(1)


async def settle_interrupted(runs, figures):
    """A person looks at each call that a kill cut short, and does not run it again."""
    while True:
        await asyncio.sleep(1)
        for summary in await asyncio.to_thread(runs.list, status="paused"):
            paused = await asyncio.to_thread(runs.get, summary)
            pause = paused.run.pause
            if pause and pause.kind == "interrupted":
                outputs = [
                    ToolOutput(each.call.id, "Checked.") for each in pause.pending_tool_calls
                ]
                await asyncio.to_thread(runs.answer, paused, tool_outputs=outputs)
                figures["interrupted calls"] += 1


async def chat_amid_trouble(webs, workers, runs, options, figures):
    signals = [signal.SIGTERM, *[signal.SIGKILL] * options.kills]
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(timeout=None, limits=limits) as http, asyncio.TaskGroup() as group:
        chance = random.Random(options.seed)
        chores = [
            *(disturb(pair, signals, figures, chance) for pair in (webs, workers)),
            settle_interrupted(runs, figures),
        ]
        tasks = [group.create_task(chore) for chore in chores]
        clients = [
            Client(f"user{n}", http, webs, figures, options.seed) for n in range(options.chats)
        ]
        async with asyncio.timeout(options.seconds):
            shown = await asyncio.gather(*(client.talk() for client in clients))
        for task in tasks:
            task.cancel()
    return shown


def stored_texts(result):
    turns = groupby((m for m in result.messages if m.role != "tool"), lambda m: m.role)
    return ["".join(message.content for message in messages) for _, messages in turns]


def soak(folder, options):
    effects, figures = Path(folder, "effects"), Counter()
    with new_store("postgres", folder) as store, open_runs(store) as runs, ExitStack() as running:
        webs, workers = (
            [running.enter_context(kind(store, effects, LEASE_SECONDS)) for _ in range(2)]
            for kind in (Web, Worker)
        )
        for web in webs:
            web.ready()
        shown = asyncio.run(chat_amid_trouble(webs, workers, runs, options, figures))
        stored = [stored_texts(runs.get(run)) for run in runs.scan()]
    done = Counter(effects.read_text().splitlines())
    figures["chats"], figures["effects"] = len(stored), len(done)
    figures["clients with other text"] = sum(texts not in stored for texts in shown)
    figures["repeated effects"] = done.total() - len(done)
    figures["effects not made"] = 3 * options.chats - len(done)
    figures["intrusions let in"] += 0
    return figures


def problems(figures):
    never = [
        "clients with other text",
        "repeated effects",
        "intrusions let in",
        "unexpected statuses",
    ]
    found = [name for name in never if figures[name]]
    # A call that a kill cut short may lack both of its effects. Without a kill, none is cut short.
    if figures["effects not made"] > 2 * figures["interrupted calls"]:
        found.append("effects not made")
    if figures["interrupted calls"] and not figures["SIGKILL"]:
        found.append("interrupted calls")
    return found


if __name__ == "__main__":
    given = parser(__doc__, chats=200, seed=0, kills=1, seconds=300).parse_args()
    report(lambda folder: soak(folder, given), problems)
