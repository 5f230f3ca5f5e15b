"""A Turnwheel store on a folder, with one JSON file for each run: `folder:PATH`."""

import fcntl
import operator
import os
import time
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from attrs import Factory, define, evolve
from cattrs.preconf.json import make_converter

from turnwheel import Page, RunConflict, RunNotFound, RunSummary, Signal, StoreError

converter = make_converter()
converter.register_unstructure_hook(bytes, bytes.hex)
converter.register_structure_hook(bytes, lambda text, _: bytes.fromhex(text))


def open_store(url, *, create=True):
    folder = Path(url.partition(":")[2]).absolute()
    if create:
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True)
    if not folder.is_dir():
        raise StoreError(f"There is no folder at {folder}. Check the path and its permissions.")
    return FolderStore(folder)


def rank(run, time_ms):
    """Text that sorts by time, and then by id."""
    return f"{max(time_ms, 0):020}{run.id}"


def page(ranked, query, newest_first):
    """The runs after `query.cursor`, which is the rank of the last run on the page before."""
    ranks = sorted(ranked, reverse=newest_first)
    if query.cursor:
        is_after = operator.lt if newest_first else operator.gt
        ranks = [each for each in ranks if is_after(each, query.cursor)]
    shown = ranks[: query.limit]
    return Page(map(ranked.get, shown), shown[-1] if len(ranks) > len(shown) else None)


@define
class Run:
    summary: RunSummary
    first_token: str
    token: str  # the latest writer's
    lease_until: float = 0  # 0 when free
    snapshots: list[bytes] = Factory(list)
    signals: list[Signal] = Factory(list)
    signals_sent: int = 0


@define
class FolderStore:
    folder: Path

    def append(self, commit):
        path = self._path(commit.run_id)
        with self._locked():
            if commit.seq or path.exists() or self._path(commit.token, "deleted").exists():
                run = self._load(commit.run_id)
            else:
                run = Run(commit.summary, commit.token, commit.token)
            ours, new = run.token == commit.token, list(commit.snapshots)
            takes = commit.take is not None and run.lease_until <= time.time()
            if commit.seq != len(run.snapshots) or not (takes or (ours and run.lease_until)):
                ends_here = commit.seq + len(new) == len(run.snapshots)
                same = ends_here and run.snapshots[commit.seq :] == new
                if ours and same and (new or commit.release):  # a repeat
                    return run.signals if run.lease_until else []
                raise RunConflict(f"Run {commit.run_id!r} has moved on, or has another owner.")
            run.snapshots += new
            run.summary, run.token = commit.summary, commit.token
            run.signals = [signal for signal in run.signals if signal.number > commit.ack]
            if commit.release and not run.signals:
                run.lease_until = 0
            elif commit.take is not None:
                run.lease_until = time.time() + commit.take
            if commit.release and run.signals:
                run.summary = evolve(run.summary, needs_worker=True)
            self._save(run)
            return run.signals

    def read(self, run_id, start=0, stop=None):
        with self._locked():
            return self._load(run_id).snapshots[start:stop]

    def list(self, query):
        runs = self._matching(query, must_be_free=query.due)
        return page({rank(run, run.created_at_ms): run for run in runs}, query, newest_first=True)

    def list_due(self, query, now_ms):
        due = {}
        for run in self._matching(query, must_be_free=True):
            if run.needs_worker:
                due[rank(run, run.created_at_ms)] = run
            elif run.wake_at_ms is not None and run.wake_at_ms <= now_ms:
                due[rank(run, run.wake_at_ms)] = run
        return page(due, query, newest_first=False)

    def renew(self, run_id, token, seconds):
        with self._changing(run_id) as run:
            if run.token != token or not run.lease_until:
                raise RunConflict(f"The lease on run {run_id!r} was released or taken over.")
            run.lease_until = time.time() + seconds
            return run.signals

    def release(self, run_id, token):
        with suppress(RunNotFound), self._changing(run_id) as run:
            if run.token == token:
                run.lease_until = 0

    def signal(self, run_id, data):
        with self._changing(run_id) as run:
            run.signals_sent += 1
            run.signals.append(Signal(run.signals_sent, data))

    def delete(self, run_id):
        with suppress(RunNotFound), self._locked():
            self._path(self._load(run_id).first_token, "deleted").touch()
            self._path(run_id).unlink()

    def close(self):
        """Nothing stays open between calls."""

    def _matching(self, query, must_be_free):
        with self._locked():
            runs = [converter.loads(path.read_text(), Run) for path in self.folder.glob("*.json")]
        return [
            run.summary
            for run in runs
            if query.matches(run.summary) and not (must_be_free and run.lease_until > time.time())
        ]

    def _path(self, name, suffix="json"):
        return self.folder / f"{sha256(name.encode()).hexdigest()}.{suffix}"  # ids are any text

    def _load(self, run_id):
        if not self._path(run_id).exists():
            raise RunNotFound(f"The store has no run {run_id!r}.")
        return converter.loads(self._path(run_id).read_text(), Run)

    def _save(self, run):
        with open(self.folder / "draft", "w") as draft:
            print(converter.dumps(run), file=draft, flush=True)
            os.fsync(draft.fileno())
        os.replace(draft.name, self._path(run.summary.id))  # all or nothing

    @contextmanager
    def _changing(self, run_id):
        with self._locked():
            run = self._load(run_id)
            yield run
            self._save(run)

    @contextmanager
    def _locked(self):
        """Keep out other threads and processes, then make renames and removals durable."""
        try:
            descriptor = os.open(self.folder, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                yield
                os.fsync(descriptor)
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
                os.close(descriptor)
        except (OSError, ValueError, ExceptionGroup) as error:  # the last two: a corrupt file
            raise StoreError(f"The store in {self.folder} failed: {error}") from error
