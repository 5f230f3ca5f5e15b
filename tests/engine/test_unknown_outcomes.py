"""The model is never told that a call failed when its effect may have happened."""

import asyncio
import io
import pdb
import socket
import socketserver
import struct
import threading
import urllib.request
from contextlib import closing, suppress
from http.client import BadStatusLine
from xmlrpc.client import ProtocolError

import httpx
import psycopg
import pytest
import redis
import requests
import sqlalchemy
from celery.exceptions import SoftTimeLimitExceeded
from urllib3.exceptions import MaxRetryError, ResponseError

from tests.support import kit
from tests.support.kit import call, insistent, pending, results, tool
from tests.support.servers import HOST, free_port
from turnwheel import NotRun, OutcomeUnknown, Sleep, Tool, ToolFailed, ToolOutput

BRIEF = 0.05


class Misbehaving(socketserver.BaseRequestHandler):
    """Reads a request, then does what its path says."""

    def handle(self):
        how = self.request.recv(65536).split()[1].decode().strip("/")
        if how == "silent":
            while self.request.recv(65536):
                pass
        elif how == "reset":
            self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.request.close()
        elif how != "hangs-up":
            status, length = (200, 100) if how == "cut" else (how, 0)
            self.request.sendall(
                f"HTTP/1.1 {status} X\r\nContent-Length: {length}\r\n\r\n".encode()
            )


@pytest.fixture(scope="module")
def bank():
    with socketserver.ThreadingTCPServer((HOST, 0), Misbehaving) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://{HOST}:{server.server_address[1]}"
        server.shutdown()


async def with_async_httpx(url, seconds):
    async with httpx.AsyncClient(verify=False, timeout=httpx.Timeout(30, read=seconds)) as client:
        (await client.post(url)).raise_for_status()


LIBRARIES = {
    "httpx": lambda url, s: httpx.post(
        url, verify=False, timeout=httpx.Timeout(30, read=s)
    ).raise_for_status(),
    "async httpx": with_async_httpx,
    "requests": lambda url, s: requests.post(url, timeout=(30, s)).raise_for_status(),
    "urllib": lambda url, s: urllib.request.urlopen(url, timeout=s).read(),
}


def is_left_to_a_person(execute, make=kit.make):
    result = make([call("pay"), "It failed."], tool("pay", execute)).run("Pay")
    if result.run.status == "completed":
        assert result.messages[2].is_error
        return False
    assert (pending(result), results(result)) == ([("c1", "interrupted")], {})
    assert "read_only" in result.run.pause.pending_tool_calls[0].reason
    return True


def raising(error):
    def execute(input, ctx):
        raise error

    return execute


@pytest.mark.parametrize("library", LIBRARIES)
def test_http_libraries(library, bank):
    def judged(url, seconds=30):
        return is_left_to_a_person(lambda input, ctx: LIBRARIES[library](url, seconds))

    assert judged(f"{bank}/silent", BRIEF)
    assert all(judged(f"{bank}/{how}") for how in ("reset", "hangs-up", "cut", "502", "504"))
    assert not any(judged(f"{bank}/{how}") for how in ("400", "402", "429"))
    with closing(socket.socket()) as deaf:
        deaf.bind((HOST, 0))
        assert not judged(f"http://{HOST}:{deaf.getsockname()[1]}/")


@pytest.mark.parametrize("library", ["httpx", "requests", "urllib"])
def test_a_refused_retry_or_a_wrapper_does_not_hide_a_timeout(library, bank):
    def retries(input, ctx):
        try:
            LIBRARIES[library](f"{bank}/silent", BRIEF)
        except Exception:
            LIBRARIES[library](f"http://{HOST}:{free_port()}/", 30)

    def wraps(input, ctx):
        try:
            LIBRARIES[library](f"{bank}/silent", BRIEF)
        except Exception:
            raise RuntimeError("The payment failed.") from None

    assert is_left_to_a_person(retries) and is_left_to_a_person(wraps)


def test_psycopg(postgres_server):
    def judged(statement, url=postgres_server.url()):  # noqa: B008
        def execute(input, ctx):
            with psycopg.connect(url, autocommit=True) as connection:
                connection.execute(statement)

        return is_left_to_a_person(execute)

    assert judged("SELECT pg_terminate_backend(pg_backend_pid())")
    assert not judged("SELECT 1 / 0")
    assert not judged("SELECT 1", f"postgresql://{HOST}:{free_port()}/shop")


def test_redis(redis_url):
    def judged(*command, url=redis_url, **options):
        with redis.Redis.from_url(url, retry=None, **options) as client:
            return is_left_to_a_person(lambda input, ctx: client.execute_command(*command))

    assert judged("BLPOP", "nothing", 5, socket_timeout=0.2)
    assert not judged("INCRBY", "count", "many")
    assert not judged("PING", url=f"redis://{HOST}:{free_port()}")


@pytest.mark.parametrize(
    "error",
    [
        TimeoutError(),
        SoftTimeLimitExceeded(),
        EOFError(),
        OutcomeUnknown("No reply."),
        ExceptionGroup("Two", [ConnectionRefusedError(), TimeoutError()]),
    ],
    ids=repr,
)
def test_errors_that_leave_the_outcome_open(make, error):
    assert is_left_to_a_person(raising(error), make)
    agent = make([call("look"), "No luck."], tool("look", raising(error), read_only=True))
    assert agent.run("Look").messages[2].is_error


def test_an_error_that_the_caller_is_handling_says_nothing_about_the_call(make):
    try:
        raise TimeoutError
    except TimeoutError:
        assert not is_left_to_a_person(raising(ValueError("No such order.")), make)


class Bank:
    """Dedupes on the key. Each try takes the next of `troubles`, and works once they run out."""

    def __init__(self, *troubles):
        self.troubles, self.keys, self.charges = list(troubles), [], set()

    def pay(self, input, ctx):
        self.keys.append(ctx.idempotency_key)
        trouble = self.troubles.pop(0) if self.troubles else None
        if trouble not in ("lost request", "refused"):
            self.charges.add(ctx.idempotency_key)
        if trouble:
            raise ConnectionRefusedError if trouble == "refused" else TimeoutError
        return "paid"

    def find(self, input, ctx):
        if ctx.idempotency_key not in self.charges:
            raise NotRun
        return "found"


def test_an_idempotent_tool_is_tried_again_under_its_key_and_then_asks(make):
    bank = Bank("lost reply", "refused", "lost reply", "refused", "refused")
    agent = make(insistent("pay"), tool("pay", bank.pay, idempotent=True))
    paused = agent.run("Pay")
    assert (pending(paused), len(bank.keys)) == ([("c1", "interrupted")], 4)
    paused = agent.continue_run(paused, approvals=["c1"])
    assert pending(paused) == [("c1", "interrupted")]
    assert agent.continue_run(paused, approvals=["c1"]).output == "Done."
    assert (len(bank.keys), len(bank.charges)) == (6, 1)
    assert agent.replay(paused).divergence is None


def test_the_timeout_of_an_idempotent_tool_keeps_its_key(make):
    keys = []

    async def pay(input, ctx):
        keys.append(ctx.idempotency_key)
        await asyncio.sleep(30 if len(keys) == 1 else 0)

    agent = make(insistent("pay"), tool("pay", pay, idempotent=True, timeout=0.2))
    assert agent.run("Pay").output == "Done."
    assert len(keys) > 1 and len(set(keys)) == 1


@pytest.mark.parametrize(
    ("troubles", "tries", "result"),
    [(["lost reply"], 1, "found"), (["lost request"], 2, "paid"), (["lost request"] * 9, 4, None)],
)
def test_reconcile_settles_a_call_under_one_approval(make, troubles, tries, result):
    bank = Bank(*troubles)
    pay = tool("pay", bank.pay, reconcile=bank.find, require_approval=True)
    agent = make(insistent("pay"), pay)
    end = agent.continue_run(agent.run("Pay"), approvals=["c1"])
    assert (len(bank.keys), results(end).get("c1")) == (tries, result)
    assert result or pending(end) == [("c1", "interrupted")]
    assert agent.replay(end).divergence is None and len(bank.keys) == tries


@pytest.mark.parametrize("find", [lambda input, ctx: None, raising(KeyError("down"))])
def test_a_reconcile_that_cannot_tell_asks_a_person(make, find):
    bank = Bank("lost reply")
    agent = make(insistent("pay"), tool("pay", bank.pay, reconcile=find))
    paused = agent.run("Pay")
    assert "reconcile" in paused.run.pause.pending_tool_calls[0].reason
    assert agent.continue_run(paused, tool_outputs=[ToolOutput("c1", "paid")]).output == "Done."
    assert len(bank.keys) == 1


def test_not_run_is_disregarded_while_the_try_still_runs(make):
    go_on = threading.Event()
    pay = tool("pay", lambda input, ctx: go_on.wait(30), timeout=0.2, reconcile=Bank().find)
    paused = make(insistent("pay"), pay).run("Pay")
    go_on.set()
    assert pending(paused) == [("c1", "interrupted")]
    assert "has not ended" in paused.run.pause.pending_tool_calls[0].reason


def test_a_fork_runs_only_read_only_tools_unasked_and_says_what_it_is(make):
    bank, looks = Bank(), []
    tools = [
        kit.recorder("look", looks, read_only=True),
        tool("pay", bank.pay, idempotent=True, reconcile=bank.find),
        kit.recorder("refund", [], require_approval=True),
    ]
    script = kit.by_step([call("look", "l"), call("pay", "p"), call("refund", "r")], "Done.")
    agent = make(script, *tools)
    original = agent.run("Pay")
    for seq in range(original.seq + 1):
        pause = agent.fork(original, seq).run.pause
        assert (pause.forked_from.run_id, pause.forked_from.seq) == (original.run.id, seq)
        assert all("fork" in each.reason for each in pause.pending_tool_calls), seq
    assert len(bank.keys) == 1 and len(looks) > 1


@pytest.mark.parametrize("options", [{}, {"timeout": 30}])
@pytest.mark.parametrize("is_async", [False, True])
def test_quitting_the_debugger_is_like_ctrl_c(make, is_async, options):
    def pay(input, ctx):
        debugger = pdb.Pdb(stdin=io.StringIO("q\n"), stdout=io.StringIO(), nosigint=True)
        debugger.set_trace()
        return "paid"

    async def apay(input, ctx):
        return pay(input, ctx)

    agent = make(insistent("pay"), tool("pay", apay if is_async else pay, **options))
    with suppress(KeyboardInterrupt):
        agent.run("Pay", run_id="r")
        pytest.fail("The run went on.")
    assert pending(agent.continue_run("r")) == [("c1", "interrupted")]


def test_reconcile_may_find_that_the_call_sleeps(make):
    pay = tool("pay", Bank("lost reply").pay, reconcile=lambda input, ctx: Sleep(60, "paid"))
    assert pending(make(insistent("pay"), pay).run("Pay")) == [("c1", "timer")]


@pytest.mark.parametrize("reconciles", [False, True])
def test_a_stream_left_before_a_second_try_keeps_the_doubt(reconciles):
    bank = Bank("lost reply")
    options = {"reconcile": bank.find} if reconciles else {"idempotent": True}
    agent = kit.make(insistent("pay"), tool("pay", bank.pay, **options))
    with closing(agent.stream("Pay", run_id="r")) as stream:
        next(event for event in stream if event.event_type == "tool.outcome_unknown")
    assert results(agent.runs.cancel("r")) == {} and len(bank.keys) == 1


def test_a_doubt_outlives_a_deploy_and_a_cancel_after_an_approval(make, sqlite_url):
    bank = Bank(*["lost reply"] * 9)
    before = make(insistent("pay"), tool("pay", bank.pay), store=sqlite_url)
    for later in ([], [Tool.external("pay", "", kit.ANY_OBJECT)]):
        paused, after = before.run("Pay"), make(insistent("pay"), *later, store=sqlite_url)
        after.runs.answer(paused, approvals=["c1"])
        assert pending(after.continue_run(paused.run.id))
        after.runs.cancel(paused)
        again = before.follow_up(paused.run.id, "Go on")
        before.runs.answer(again, approvals=["c1"])
        before.runs.cancel(again)
        assert pending(before.follow_up(paused.run.id, "Go on")) == [("c1", "interrupted")]
    assert len(bank.keys) == 2


@pytest.mark.parametrize(
    "error",
    [
        Exception("An error occurred (504) when calling the SendMessage operation: "),  # boto3
        requests.exceptions.RetryError(
            MaxRetryError(None, "/", ResponseError("too many 504 error responses"))
        ),
        ProtocolError("bank/RPC2", 504, "Gateway Timeout", {}),
        BadStatusLine("HTT"),
    ],
)
def test_a_lost_reply_that_shows_in_no_status_attribute_is_an_unknown_outcome(error):
    def pay(input, ctx):
        raise error

    assert pending(kit.make([call("pay")], tool("pay", pay)).run("Pay")) == [("c1", "interrupted")]


def judged_with_title(execute):
    agent = kit.make([call("file", title="Login timed out"), "No."], tool("file", execute))
    return agent.run("File it").run.status


def test_a_database_error_that_quotes_the_data_is_a_known_failure():
    def file(input, ctx):
        with sqlalchemy.create_engine("sqlite://").begin() as db:
            db.execute(sqlalchemy.text("CREATE TABLE tickets (title TEXT UNIQUE)"))
            for _ in range(2):
                db.execute(sqlalchemy.text("INSERT INTO tickets VALUES (:title)"), input)

    assert judged_with_title(file) == "completed"


class Conflict(Exception):
    status_code = 409


class RpcError(Exception):
    pass


@pytest.mark.parametrize(
    "error",
    [
        ValueError("A ticket named Login timed out exists"),
        ValueError("Ticket 7, 'Checkout: connection reset', is closed"),
        RuntimeError("Tests failed:\nFAILED test_api.py - requests: read timed out"),
        AssertionError("expected 200, got Bad Gateway"),
        Conflict("There is a ticket about a request that timed out"),
        Exception("Key (title)=(Search timed out) already exists."),
        ToolFailed("The payment timed out, and the bank has voided it"),
    ],
    ids=str,
)
def test_quoted_data_does_not_decide(error):
    assert judged_with_title(raising(error)) == "completed"


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Request timed out"),
        RuntimeError("Filing 'Login timed out' timed out"),
        RuntimeError("Couldn't file it: the request timed out, so it's unsure"),
        RuntimeError('500: {"error": {"message": "The upstream request timed out"}}'),
        Exception(2013, "Lost connection to MySQL server during query"),
        RpcError("<RPC that terminated with:\n\tstatus = StatusCode.DEADLINE_EXCEEDED>"),
    ],
    ids=str,
)
def test_a_timeout_in_an_errors_own_words_still_counts(error):
    assert judged_with_title(raising(error)) == "paused"


def test_tool_failed_settles_whatever_it_wraps():
    def file(input, ctx):
        raise ToolFailed("It was voided.") from TimeoutError()

    assert judged_with_title(file) == "completed"


@pytest.mark.parametrize("ending", ["timeout", "cancelled task"])
def test_a_later_drive_does_not_trust_not_run_while_a_try_runs_on(ending):
    bank, begun, lands = [], threading.Event(), threading.Event()

    def pay(input, ctx):
        begun.set()
        assert lands.wait(30)
        bank.append(ctx.idempotency_key)

    def find(input, ctx):
        if ctx.idempotency_key not in bank:
            raise NotRun

    def process():
        timeout = BRIEF if ending == "timeout" else None
        paying = tool("pay", pay, reconcile=find, timeout=timeout)
        return kit.make(insistent("pay"), paying, store=store)

    async def cancel_midway():
        task = asyncio.create_task(process().arun("Pay", run_id="r"))
        await asyncio.to_thread(begun.wait)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    store = kit.make([]).runs.store
    if ending == "timeout":
        with closing(process().stream("Pay", run_id="r")) as events:
            next(each for each in events if each.event_type == "tool.outcome_unknown")
    else:
        asyncio.run(cancel_midway())
    result = process().continue_run("r")
    lands.set()
    assert pending(result) == [("c1", "interrupted")]
    assert "the try has not ended" in result.run.pause.pending_tool_calls[0].reason
