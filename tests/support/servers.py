"""Real PostgreSQL, PgBouncer and Redis servers, on loopback and in temporary folders.

with Postgres() as postgres, PgBouncer(postgres) as bouncer, Redis() as redis:
    url = postgres.new_database()
    pooled_url = bouncer.url_for(url)
    postgres.restart()
"""

import glob
import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg
import redis

HOST = "127.0.0.1"
START_SECONDS = 60


class MissingProgram(Exception):
    """A server's program is not installed."""


def find_program(name):
    debian = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
    folders = [os.environ.get("PATH", ""), *debian, "/usr/sbin"]
    if path := shutil.which(name, path=os.pathsep.join(folders)):
        return path
    raise MissingProgram(f"{name} is not installed (Debian: postgresql pgbouncer redis-server)")


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """A context manager for one server process. Subclasses give `command` and `ping`."""

    program = ""
    crash_signal = signal.SIGKILL

    def __enter__(self):
        self.path = find_program(self.program)
        self.port = free_port()
        self.password = secrets.token_hex(8)
        self.folder = Path(tempfile.mkdtemp(prefix=f"turnwheel-{self.program}-"))
        self.process = None
        self._user = "nobody" if os.geteuid() == 0 else None  # two of them refuse to run as root
        try:
            if self._user:
                shutil.chown(self.folder, self._user)
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def prepare(self):
        """Write what the server needs before its first start."""

    def start(self):
        """Start on the same port and data, and wait until the server answers."""
        self.process = self._spawn(self.path, *self.command())
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.ping()
                return
            except (psycopg.OperationalError, redis.ConnectionError):
                time.sleep(0.02)
        raise self._failure()

    def stop(self):
        """End the server as a crash would, with no chance to save anything."""
        if self.process:
            self.process.send_signal(self.crash_signal)
            self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def _spawn(self, *command):
        with open(self.folder / "log", "ab") as log:
            return subprocess.Popen(
                command,
                cwd=self.folder,
                user=self._user,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _failure(self):
        return RuntimeError(f"{self.program} did not start:\n{(self.folder / 'log').read_text()}")


class Postgres(Server):
    """PostgreSQL with its default, durable settings. `settings` override them."""

    program = "postgres"
    crash_signal = signal.SIGQUIT  # an immediate shutdown, which also ends every backend

    def __init__(self, **settings):
        self.settings = {"listen_addresses": HOST, "unix_socket_directories": "", **settings}
        self._numbers = itertools.count(1)

    def url(self, database="postgres"):
        return f"postgresql://postgres:{self.password}@{HOST}:{self.port}/{database}"

    def new_database(self):
        """The URL of a fresh, empty database."""
        name = f"test_{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        self.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def execute(self, statement):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement)

    def prepare(self):
        (self.folder / "password").write_text(self.password)
        (self.folder / "password").chmod(0o644)
        options = "-D data -U postgres -A scram-sha-256 --pwfile password -E UTF8 --locale C -N"
        initdb = Path(self.path).resolve().with_name("initdb")
        if self._spawn(initdb, *options.split()).wait():
            raise self._failure()

    def command(self):
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        return ["-D", "data", "-p", str(self.port), *settings]

    def ping(self):
        self.execute("SELECT 1")


class PgBouncer(Server):
    """PgBouncer in transaction mode, with fewer server connections than a store opens."""

    program = "pgbouncer"

    def __init__(self, postgres):
        self.postgres = postgres

    def url_for(self, url):
        """The URL that reaches the same database through this pooler."""
        return url.replace(f"{HOST}:{self.postgres.port}/", f"{HOST}:{self.port}/")

    def prepare(self):
        files = {
            "users": f'"postgres" "{self.postgres.password}"\n',
            "pgbouncer.ini": f"[databases]\n* = host={HOST} port={self.postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n",
        }
        for name, text in files.items():
            (self.folder / name).write_text(text)
            (self.folder / name).chmod(0o644)

    def command(self):
        return ["pgbouncer.ini"]

    def ping(self):
        psycopg.connect(self.url_for(self.postgres.url())).close()


class Redis(Server):
    """Redis that syncs every write to its append-only file. `settings` override that."""

    program = "redis-server"
    DATABASES = 64

    def __init__(self, **settings):
        self.settings = {"appendonly": "yes", "appendfsync": "always", "save": "", **settings}
        self._numbers = itertools.cycle(range(1, self.DATABASES))

    def url(self, database=0):
        return f"redis://:{self.password}@{HOST}:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database. The oldest is emptied and reused once all are taken."""
        url = self.url(next(self._numbers))
        with redis.Redis.from_url(url) as client:
            client.flushdb()
        return url

    def command(self):
        fixed = {"bind": HOST, "port": self.port, "requirepass": self.password}
        settings = {**fixed, "databases": self.DATABASES, **self.settings}
        return [part for name, value in settings.items() for part in (f"--{name}", str(value))]

    def ping(self):
        with redis.Redis.from_url(self.url()) as client:
            client.ping()
