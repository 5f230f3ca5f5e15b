"""A real web process under dropped streams, cancels, nested runs and database restarts."""

import json
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from itertools import count
from pathlib import Path

from tests.guarantees.crashes import wait_for
from tests.guarantees.desk import Ledger, audit, faults
from tests.soak import harness
from tests.support.servers import HOST, Postgres, free_port
from turnwheel import open_runs
from turnwheel.records.runs import ACTIVE

APP = "tests.soak.web_app"
SERVERS = {
    "uvicorn": f"uvicorn {APP}:asgi --host {HOST} --port {{}} --log-level warning",
    "gunicorn": f"gunicorn {APP}:wsgi -k gevent --preload --no-control-socket -b {HOST}:{{}}",
}
CLIENTS, PATIENCE = 6, 60
MOST_NEW_THREADS, MOST_NEW_MB = 15, 15


def get(port, action, run_id=0):
    """The reply's body. A stream is dropped after its first byte. A hang raises `TimeoutError`."""
    with (
        suppress(ConnectionError, HTTPException),
        closing(HTTPConnection(HOST, port, timeout=PATIENCE)) as connection,
    ):
        connection.request("GET", f"/{action}/{run_id}")
        with connection.getresponse() as response:
            return response.read(1 if action == "stream" else None)


@contextmanager
def serving(server, url, folder):
    port = free_port()
    with open(Path(folder) / "web.log", "ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", *SERVERS[server].format(port).split()],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "SOAK_STORE": url, "SOAK_FOLDER": str(folder)},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        wait_for(lambda: get(port, "measure"))
        yield port
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def soak(server, url, folder, requests, rounds, restart=lambda: None):
    """The first half of the rounds warms the process up, and growth is measured over the rest."""
    chance, ids, sizes = random.Random(0), count(), []
    with (
        serving(server, url, folder) as port,
        open_runs(url) as runs,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        for _ in range(rounds):
            actions = chance.choices(["run", "drop", "stream", "cancel"], k=requests // rounds)
            replies = [clients.submit(get, port, action, next(ids)) for action in actions]
            replies[len(replies) // 2].result()
            restart()
            for reply in replies:
                reply.result()
            wait_for(lambda: get(port, "sweep") and not runs.list(status=ACTIVE, agent_id="shop"))
            sizes.append(json.loads(get(port, "measure")))
        run_ids = [run.id for run in runs.scan(agent_id="shop")]
        figures = audit(runs, Ledger(folder), run_ids)
    warm, last = sizes[(rounds - 1) // 2], sizes[-1]
    growth = {f"new {name}": last[name] - warm[name] for name in last}
    return {"runs": len(run_ids), **last, **growth, **figures}


def problems(figures):
    has_grown = figures["new threads"] > MOST_NEW_THREADS or figures["new MB"] > MOST_NEW_MB
    return faults(figures) or (has_grown and "growth")


if __name__ == "__main__":
    parser = harness.parser(__doc__, requests=2000, rounds=8)
    parser.add_argument("--server", choices=SERVERS, default="uvicorn")
    options = parser.parse_args()

    def main(folder):
        with Postgres() as postgres:
            sizes = options.requests, options.rounds
            return soak(options.server, postgres.new_database(), folder, *sizes, postgres.restart)

    harness.report(main, problems)
