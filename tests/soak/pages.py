"""Random histories of the example's page in Chromium, on two web processes that get killed.

Each history sends, edits, regenerates, stops, approves, reloads, opens tabs, cuts the network and
loses responses. Afterwards every open tab must equal a new one, the effects must equal the
approvals that were given, each background call must have told its outcome once, and the run must
replay. `--postgres 0` uses SQLite.
"""

import random
import socket
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import quote

from playwright.sync_api import TimeoutError as NotOnThePage

from tests.soak.harness import new_store, parser, report
from tests.support.servers import HOST
from tests.web import shop
from tests.web.browser import built, new_page, say
from tests.web.processes import Web
from turnwheel import RunNotFound, ToolOutput, create_agent
from turnwheel.web import chat_run_id

LEASE_SECONDS = 2
WORDS = ["hello", "story", "flaky", "think", "time", "dice", "forbidden"]
WORDS += ["refund", "credit"] * 3


class Network:
    """A load balancer in front of the web processes, which can fail in two ways."""

    def __init__(self, webs, seed):
        self.webs, self.random = webs, random.Random(seed)
        self.is_cut = self.loses_responses = False
        self.sockets = set()
        self.listener = socket.create_server((HOST, 0))
        self.url = f"http://{HOST}:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                client = self.listener.accept()[0]
                if server := None if self.is_cut else self.connect():
                    self.sockets |= {client, server}
                    posts = threading.Event()
                    for ends in ((client, server, posts, True), (server, client, posts, False)):
                        threading.Thread(target=self.carry, args=ends, daemon=True).start()
                else:
                    client.close()

    def connect(self):
        for web in self.random.sample(self.webs, len(self.webs)):
            with suppress(OSError):
                return socket.create_connection((HOST, web.port))
        return None

    def carry(self, source, target, posts, is_request):
        with source, suppress(OSError):
            while data := source.recv(65536):
                if is_request and data.startswith(b"POST") and self.loses_responses:
                    posts.set()
                elif not is_request and posts.is_set():
                    break
                target.sendall(data)
        self.hang_up(target)
        self.sockets.discard(source)

    def hang_up(self, *sockets):
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def cut(self):
        self.is_cut = True
        self.hang_up(*self.sockets)

    def close(self):
        self.cut()
        self.hang_up(self.listener)
        self.listener.close()


class History:
    """One chat. Each method named in `MOVES` does something to it, and says whether it could."""

    MOVES = ["send"] * 7 + ["edit", "regenerate", "approve", "decide"] * 2
    MOVES += ["stop", "reload", "open_tab", "offline", "lose_response", "kill"]

    def __init__(self, name, browser, network, agent, effects, figures):
        self.name, self.browser, self.network, self.agent = name, browser, network, agent
        self.effects, self.figures, self.random = effects, figures, random.Random(name)
        self.run_id, self.runs = chat_run_id(agent, "ada", name), agent.runs
        self.tabs, self.approved, self.said = [], [], 0
        self.open_tab()

    def play(self, moves):
        for _ in range(moves):
            self.tab, move = self.random.choice(self.tabs), self.random.choice(self.MOVES)
            self.figures[move] += getattr(self, move)() is not False
            self.tabs[0].wait_for_timeout(self.random.choice([0, 0, 50, 300]))
        self.check()
        for tab in self.tabs:
            tab.close()

    def until(self, what, holds):
        deadline = time.monotonic() + 40
        while not holds():
            if time.monotonic() > deadline:
                shown = [tab.inner_text("main") for tab in self.tabs]
                raise AssertionError(f"History {self.name} never saw {what}. Its tabs: {shown}")
            self.tabs[0].wait_for_timeout(30)

    def visit(self, tab):
        def is_loaded():
            with suppress(NotOnThePage):
                tab.goto(f"{self.network.url}/?chat={quote(self.name)}")
                return tab.wait_for_selector("main[data-connected=true]")

        self.until("a page load", is_loaded)

    def press(self, name, which=-1):
        """Click a button if it is there, with no waiting, since it may go at any moment."""
        click = "(all, at) => { const one = all.at(at % all.length); one?.click(); return !!one }"
        return self.tab.get_by_role("button", name=name).evaluate_all(click, which)

    def send(self, word=None):
        self.said += 1
        order = f"{self.name}-{self.said}"
        say(self.tab, f"{word or self.random.choice(WORDS)} {order}")

    def edit(self):
        return self.press("Edit", self.random.randrange(9)) and self.send()

    def regenerate(self):
        return self.press("Regenerate")

    def stop(self):
        return self.press("Stop")

    def reload(self):
        self.visit(self.tab)

    def open_tab(self):
        if len(self.tabs) == 3:
            self.tabs.pop().close()
        self.tabs.append(self.browser.new_page())
        self.visit(self.tabs[-1])

    def questions(self, tool):
        """What waits once the chat is at rest. A call that a kill cut short is settled first."""
        self.until("the chat at rest", self.is_at_rest)
        return [each for each in self.asked() if each.call.name == tool]

    def asked(self):
        return [q for q in self.runs.questions() if q.labels["turnwheel.chat"] == self.name]

    def is_at_rest(self):
        if any(tab.get_attribute("main", "data-status") == "submitted" for tab in self.tabs):
            return False
        for each in self.asked():
            if each.kind == "interrupted":
                outputs = [ToolOutput(each.call.id, "Checked.")]
                self.runs.answer(each.run_id, tool_outputs=outputs, pause_id=each.pause_id)
            if each.kind != "approval":
                return False
        family = self.runs.list(labels={"turnwheel.chat": self.name})
        return not any(run.needs_worker or self.runs.store.read_signals(run.id) for run in family)

    def expect_effect(self, line):
        self.approved.append(line)
        self.until(line, lambda: line in self.effects.read_text().splitlines())

    def refund_on_show(self):
        """The order whose refund this tab offers to approve. It asks for one if need be."""
        if not self.questions("refund"):
            self.send("refund")
        for question in self.questions("refund"):
            order = question.call.input["order"]
            asking = self.tab.locator("aside", has_text=f'"{order}"').get_by_text("Approve")
            self.until("a question", asking.count)
            return order
        return None

    def approve(self, then=lambda: None):
        if not (order := self.refund_on_show()):
            return False
        then()
        if self.random.random() < 0.25:
            return self.press("Reject")
        self.press("Approve")
        return self.expect_effect(f"refunded {order}")

    def decide(self):
        """Staff answer a background call, or a refund in the customer's place."""
        tool, done = self.random.choice([("credit", "credited")] * 3 + [("refund", "refunded")])
        for each in self.questions(tool)[:1]:
            is_yes = self.random.random() < 0.75
            answer = {"approvals" if is_yes else "rejections": [each.call.id]}
            self.runs.answer(each.run_id, pause_id=each.pause_id, **answer)
            return self.expect_effect(f"{done} {each.call.input['order']}") if is_yes else None
        return False

    def offline(self):
        """Nothing that is pressed meanwhile may count, even with the next message."""
        if self.random.random() < 0.5:
            self.refund_on_show()
        self.network.cut()
        self.figures["approvals while offline"] += self.press("Approve")
        self.send()
        self.until("an error", self.tab.get_by_text("could not reach").count)
        self.tab.wait_for_timeout(300)
        self.network.is_cut = False
        self.send("hello")

    def lose_response(self):
        def lose():
            self.network.loses_responses = True

        if self.random.random() < 0.5 or self.approve(then=lose) is False:
            lose()
            self.send()
            self.tab.wait_for_timeout(200)
        self.network.loses_responses = False

    def kill(self):
        self.send("story")
        self.tab.wait_for_timeout(self.random.randrange(400))
        for web in self.network.webs:
            web.ready()
        victim = self.random.choice(self.network.webs)
        victim.process.kill()
        victim.process.wait()
        victim.start().ready()

    def check(self):
        fresh = self.browser.new_page()

        def equals_a_reload():
            if not self.is_at_rest():
                return False
            self.visit(fresh)
            return {tab.inner_html("section") for tab in self.tabs} == {fresh.inner_html("section")}

        self.until("the same on every tab", equals_a_reload)
        fresh.close()
        made = [line for line in self.effects.read_text().splitlines() if f" {self.name}-" in line]
        assert sorted(made) == sorted(self.approved), (self.name, made, self.approved)
        self.figures.update(histories=1, effects=len(made), tabs_compared=len(self.tabs))
        with suppress(RunNotFound):
            result = self.runs.get(self.run_id)
            messages = result.messages
            told = Counter(m.tool_call_id for m in messages if m.role == "user" and m.tool_call_id)
            undecided = {each.run_id for each in self.asked() if each.call.name == "credit"}
            assert set(result.background) == undecided, self.name
            assert set(told.values()) <= {1}, (self.name, told)
            assert not any("forbidden" in message.content for message in messages)
            assert self.agent.replay(self.run_id).divergence is None, self.name
            self.figures["background outcomes"] += len(told)


def soak(folder, options):
    effects, figures, page = Path(folder, "effects"), Counter(), built(Path(folder, "page"))
    effects.touch()
    with ExitStack() as held:
        store = held.enter_context(new_store("postgres" if options.postgres else "sqlite", folder))
        agent = held.enter_context(create_agent(shop.definition, store=store, client=shop.Model()))
        webs = [held.enter_context(Web(store, effects, LEASE_SECONDS, page)) for _ in range(2)]
        network = Network([web.ready() for web in webs], options.seed)
        held.callback(network.close)
        browser = held.enter_context(new_page()).context
        deadline = time.monotonic() + options.seconds
        for number in range(options.histories):
            if time.monotonic() < deadline:
                name = f"#{options.seed}.{number}"
                History(name, browser, network, agent, effects, figures).play(options.moves)
    return figures


if __name__ == "__main__":
    given = parser(__doc__, histories=1000, moves=25, seconds=240, seed=0, postgres=1).parse_args()
    report(lambda folder: soak(folder, given), lambda figures: not figures["histories"])
