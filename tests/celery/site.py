"""A Celery app with the support desk on it, and real workers for it."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from celery import Celery

from tests.guarantees.desk import Ledger, desk
from turnwheel.integrations.celery import register_agents

ROOT = Path(__file__).parents[2]


class Site:
    """The same arguments make the same site in any process."""

    def __init__(
        self,
        store_url,
        broker_url,
        folder,
        sweep_seconds=1,
        lease_seconds=30,
        seconds=0,
        parallel=3,
    ):
        timing = sweep_seconds, lease_seconds, seconds
        self.arguments = store_url, broker_url, folder, *timing, parallel
        self.folder, self.ledger = Path(folder), Ledger(folder)
        setup = {"lease_seconds": float(lease_seconds)}
        options = {"seconds": float(seconds), "max_parallel_tools": int(parallel)}
        self.agent = desk(store_url, self.ledger, reconcile=True, setup=setup, **options)
        self.runs = self.agent.runs
        self.app = Celery(broker=broker_url, set_as_current=False)
        register_agents(self.app, self.agent, sweep_seconds=float(sweep_seconds))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.app.close()
        self.agent.close()

    @contextmanager
    def worker(self, processes, beat=False, options=()):
        """A prefork worker. Yields a function that lists the ids of its pool's processes."""
        command = [sys.executable, "-m", __name__, *map(str, self.arguments), "worker"]
        command += ["--pool=prefork", f"--concurrency={processes}", "--loglevel=WARNING"]
        command += ["--without-mingle", "--without-gossip", "--without-heartbeat", *options]
        command += ["--beat", f"--schedule={self.folder / 'beat'}"] if beat else []
        with open(self.folder / "worker.log", "ab") as log:
            worker = subprocess.Popen(
                command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True
            )
        try:
            yield self._pool
        finally:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()

    def _pool(self):
        return [int(path.suffix[1:]) for path in sorted(self.folder.glob("pid.*"))]

    def kill(self, pid):
        (self.folder / f"pid.{pid}").unlink()
        os.kill(pid, signal.SIGKILL)

    def log(self):
        return (self.folder / "worker.log").read_text()


if __name__ == "__main__":
    from celery.signals import worker_process_init

    site = Site(*sys.argv[1:8])
    site.runs.list(limit=1)  # so that the pool inherits a store with an open connection
    worker_process_init.connect(
        lambda **_: (site.folder / f"pid.{os.getpid()}").touch(), weak=False
    )
    site.app.worker_main(sys.argv[8:])
