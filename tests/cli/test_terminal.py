"""The command as a real process on a pseudo-terminal."""

import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from turnwheel import open_runs

ROOT = Path(__file__).parents[2]


class Terminal:
    def __init__(self, *arguments):
        self.fd, theirs = pty.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "turnwheel", *arguments],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # `&` would ignore it
            env={**os.environ, "PYTHONPATH": str(ROOT), "TERM": "xterm", "COLUMNS": "100"},
        )
        os.close(theirs)
        self.seen, self.position = b"", 0

    def expect(self, text, then=None):
        while (found := self.seen.find(text.encode(), self.position)) < 0:
            assert select.select([self.fd], [], [], 60)[0], self.seen
            try:
                self.seen += os.read(self.fd, 65536)
            except OSError:
                pytest.fail(f"The output ended before {text!r}: {self.seen!r}")
        self.position = found + len(text.encode())
        if then is not None:
            os.write(self.fd, f"{then}\n".encode())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)


def test_a_run_streams_and_asks_inline(paid):
    with Terminal("run", "tests.cli.agents:shop", "hi") as terminal:
        terminal.expect("step 0: asking")
        terminal.expect("Paying now.")
        terminal.expect("[l]ater: ", then="")  # Enter alone approves nothing
        terminal.expect("[l]ater: ", then="e")
        terminal.expect("as JSON: ", then='{"amount": "lots"}')
        terminal.expect("is invalid")
        assert paid() == []
        terminal.expect("[l]ater: ", then="e")
        terminal.expect("as JSON: ", then='{"amount": 20}')
        terminal.expect("completed")
        assert terminal.process.wait() == 0
    assert paid() == ["20"] and terminal.seen.count(b"Heard:") == 1


def test_hostile_text_is_inert_and_ctrl_c_leaves_the_run_paused():
    with Terminal("run", "tests.cli.agents:hostile", "hi", "--id", "a") as terminal:
        terminal.expect("[l]ater: ")
        terminal.process.send_signal(signal.SIGINT)
        os.write(terminal.fd, b"\n")  # input() misses a signal that comes just before it blocks
        terminal.expect("Interrupted.")
        assert terminal.process.wait() == 130
    shown = terminal.seen.decode()
    assert r"\x1b]0;owned\x07" in shown and "[bold red]x[/]" in shown
    assert not any(part in shown for part in ("\x1b]", "\x1b[2J", "\x9b", "\u202e", "Traceback"))
    with open_runs() as runs:
        assert runs.get("a").run.status == "paused"


def test_the_demo_asks_and_takes_a_no():
    with Terminal("demo") as terminal:
        terminal.expect("[l]ater: ", then="r")
        terminal.expect("Why (optional): ", then="No proof")
        terminal.expect("did not go through")
        terminal.expect("Refund A-1042")
        assert terminal.process.wait() == 0


def test_copying_shows_a_bar(cli):
    cli("run @parrot hi --store sqlite:///a.db")
    with Terminal("copy", "sqlite:///a.db", "memory:") as terminal:
        terminal.expect("100%")
        terminal.expect("Copied 1 run.")


def test_columns_with_no_room_go_on_a_line_of_their_own(cli):
    cli(f"run @parrot 'Where is my parcel?' --id {'r' * 36} --label customer={'c' * 30}")
    with Terminal("runs") as terminal:
        terminal.expect(f"\n  customer={'c' * 30}  Where is my parcel?")
