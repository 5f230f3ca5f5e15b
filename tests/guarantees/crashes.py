"""Real processes, and a store that ends its process at a chosen commit."""

import itertools
import multiprocessing
import os
import signal
import threading
import time
from contextlib import contextmanager, suppress

from turnwheel import AgentError

FORK = multiprocessing.get_context("fork")
KILLED = -signal.SIGKILL
PATIENCE = 45


def kill_self(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def start(work, *args):
    process = FORK.Process(target=work, args=args, daemon=True)
    process.start()
    return process


@contextmanager
def running(work, *args):
    process = start(work, *args)
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(process):
    process.join(PATIENCE)
    return process.exitcode


def in_process(work, *args):
    """Call `work` in a fresh process, and return its exit code."""
    with running(work, *args) as process:
        return exit_code(process)


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


class Mortal:
    """A store whose process dies at `moment`: 0 is before its first write, 1 after it, and so on.

    Nothing reaches the store from then on, clean-up included. The dead process's leases expire at
    once, which stands for the time that passes until a recovery.
    """

    def __init__(self, store, moment=None, die=kill_self):
        self.store, self.moment, self.die = store, moment, die
        self.dead = False
        self.lock = threading.RLock()
        self._moments = itertools.count()
        self._leases = set()

    def append(self, commit):
        with self.lock:
            self._leases.add((commit.run_id, commit.token))
            return self._write(self.store.append, commit)

    def signal(self, run_id, data):
        with self.lock:
            return self._write(self.store.signal, run_id, data)

    def __getattr__(self, name):
        if name not in ("read", "read_signals", "list", "list_due", "renew", "release", "delete"):
            raise AttributeError(name)

        def method(*args):
            with self.lock:
                self.check_alive()
                return getattr(self.store, name)(*args)

        return method

    def check_alive(self):
        if self.dead:
            self.die()

    def crash(self, *_):
        with self.lock:
            self.check_alive()
            self.dead = True
            for run_id, token in self._leases:
                with suppress(AgentError):
                    self.store.renew(run_id, token, 0)
            self.die()

    def _write(self, method, *args):
        self._tick()
        reply = method(*args)
        self._tick()
        return reply

    def _tick(self):
        self.check_alive()
        if next(self._moments) == self.moment:
            self.crash()


def at_every_moment(store, work, prepare=None):
    """Kill `work(mortal_store, run_id)` before and after each of its writes, and yield each id.

    Each moment has a run of its own. In the last, `work` is left to finish.
    """
    for moment in itertools.count():
        run_id = f"run-{moment}"
        if prepare:
            prepare(run_id)
        code = in_process(work, Mortal(store, moment), run_id)
        assert code == KILLED or (code == 0 and moment > 0), f"{run_id} exited with {code}"
        yield run_id
        if code == 0:
            return
