"""Wipes what deleted runs left in a SQLite file, while other connections go on writing.

`secure_delete` zeroes a row when it is deleted. But when SQLite rebuilds a page, old copies of its
rows can stay in the gap between the page's row pointers and its rows. No statement short of
VACUUM clears those, so this module zeroes the gaps in the file itself. That is safe because:

- SQLite gives the bytes of a gap no meaning (https://sqlite.org/fileformat2.html, B-tree Pages).
- Only a checkpoint writes to the file, and none can while a reader or the write lock is held on a
  log that has been copied in full.
"""

from __future__ import annotations

import os
import sqlite3
import struct
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from threading import Lock
from time import monotonic, sleep

_WAIT_SECONDS = 0.25  # Writers are kept waiting this long for a reader to finish.
_HEADER_SIZES = {2: 12, 5: 12, 10: 8, 13: 8}  # The key is the first byte of a b-tree page.
# Other pages start with a page number, which below this cannot be taken for such a byte.
_MOST_PAGES = 2 << 24
_PAGES_AT_ONCE = 256
_LOG_HEADER_SIZE, _FRAME_HEADER_SIZE = 32, 24

# Closing any descriptor drops all of the process's locks on that file, so these stay open for as
# long as their file exists. They are kept by device and inode.
_descriptors: dict[tuple[int, int], int] = {}


def purge(
    path: Path, connect: Callable[[], sqlite3.Connection], write_lock: Lock, timeout: float
) -> bool:
    """Return whether it is done. A reader that stays for `timeout` seconds prevents that.

    This process's writers take `write_lock`. Without it, they could starve the purge.
    """

    def empty_log() -> bool:
        with write_lock:
            return _checkpoint(reader, "TRUNCATE")

    with closing(connect()) as writer, closing(connect()) as reader:
        reader.execute(f"PRAGMA busy_timeout = {_WAIT_SECONDS * 1000:.0f}")
        if _needs_rewrite(writer):
            with write_lock:
                writer.execute("VACUUM")
                writer.execute("DELETE FROM chores WHERE name = 'vacuum'")
        elif not _retry(
            lambda: _wipe_file(path, writer, reader, write_lock), timeout, _WAIT_SECONDS
        ):
            return False
        return _retry(empty_log, timeout, _WAIT_SECONDS)


def _needs_rewrite(db: sqlite3.Connection) -> bool:
    """Whether the file may hold more than gaps to wipe, or pages that cannot be told apart."""
    unwiped, has_pointer_maps, pages = db.execute(
        """SELECT EXISTS (SELECT 1 FROM chores WHERE name = 'vacuum'), auto_vacuum, page_count
        FROM pragma_auto_vacuum, pragma_page_count"""
    ).fetchone()
    return bool(unwiped or has_pointer_maps or pages >= _MOST_PAGES or os.name != "posix")


def _wipe_file(
    path: Path, writer: sqlite3.Connection, reader: sqlite3.Connection, write_lock: Lock
) -> bool:
    """Wipe every page while writers use the log, then stop them to wipe what they changed."""

    def copy_log() -> bool:
        return _retry(lambda: _checkpoint(reader, "PASSIVE"), _WAIT_SECONDS, 0.002)

    descriptor = _descriptor(path)
    with write_lock, writer:
        writer.execute("BEGIN IMMEDIATE")
        if not copy_log():
            return False
        reader.execute("BEGIN")
        size, count, version = reader.execute(
            "SELECT * FROM pragma_page_size, pragma_page_count, pragma_user_version"
        ).fetchall()[0]
        # Reading a table holds the file still.
        reader.execute("SELECT count(*) FROM sqlite_master").fetchall()
    for first in range(1, count + 1, _PAGES_AT_ONCE):
        _wipe_pages(descriptor, size, first, _PAGES_AT_ONCE)
    os.fsync(descriptor)
    with write_lock, writer:
        writer.execute("BEGIN IMMEDIATE")
        reader.rollback()
        if not copy_log():
            return False
        for number in _logged_pages(path, size):
            _wipe_pages(descriptor, size, number, 1)
        os.fsync(descriptor)
        # Any commit makes the other connections drop the pages that they have cached.
        writer.execute(f"PRAGMA user_version = {version}")
    return True


def _wipe_pages(descriptor: int, size: int, first: int, count: int) -> None:
    offset, zeros = (first - 1) * size, bytes(size)
    pages = os.pread(descriptor, count * size, offset)
    for page in range(0, len(pages), size):
        # The first page starts with the file's header, so it is passed over. It holds no runs.
        if header_size := _HEADER_SIZES.get(pages[page]):
            rows, rows_start = struct.unpack_from(">HH", pages, page + 3)
            gap_start = page + header_size + 2 * rows
            gap = pages[gap_start : page + min(rows_start or size, size)]
            if not zeros.startswith(gap):
                os.pwrite(descriptor, zeros[: len(gap)], offset + gap_start)


def _logged_pages(path: Path, size: int) -> set[int]:
    """The numbers of the pages in the log. SQLite keeps no locks on that file."""
    with open(f"{path.resolve()}-wal", "rb") as log:
        log.seek(_LOG_HEADER_SIZE)
        frames = iter(lambda: log.read(_FRAME_HEADER_SIZE + size), b"")
        return {int.from_bytes(frame[:4]) for frame in frames} - {0}


def _checkpoint(db: sqlite3.Connection, mode: str) -> bool:
    """Whether the whole log is now in the file."""
    [(blocked, logged, copied)] = db.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()
    return not blocked and logged == copied


def _retry(succeeds: Callable[[], bool], seconds: float, pause: float) -> bool:
    deadline = monotonic() + seconds
    while not succeeds():
        if monotonic() >= deadline:
            return False
        sleep(pause)
    return True


def _descriptor(path: Path) -> int:
    for key, descriptor in list(_descriptors.items()):
        if os.fstat(descriptor).st_nlink == 0:
            os.close(_descriptors.pop(key))
    found = path.stat()
    if (key := (found.st_dev, found.st_ino)) not in _descriptors:
        _descriptors[key] = os.open(path, os.O_RDWR)
    return _descriptors[key]
