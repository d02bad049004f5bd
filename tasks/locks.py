"""Locks that the system frees when their process dies, and whose files go when they are released."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_POLL_SECONDS = 0.2


def is_held(lock: Path) -> bool:
    """It writes nothing, and two who ask at once do not see each other."""
    with suppress(OSError), lock.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class Locks:
    """Deleting a lock's file while another process opens it would give the lock two holders.

    So locks are taken and deleted only under one guard, which is held for an instant and never deleted.
    """

    def __init__(self, guard: Path) -> None:
        self.guard = FileLock(guard)

    @contextmanager
    def hold(self, path: Path, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """On release the lock's folder goes too, if nothing else is in it."""
        lock = FileLock(path)
        while not self._take(lock, path):
            waiting()
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            with self.guard, suppress(OSError):
                lock.release()
                path.unlink(missing_ok=True)
                path.parent.rmdir()

    def remove_if_dead(self, path: Path) -> None:
        """An empty file that nobody holds was left by a dead process. Its folder goes too, if that leaves it empty."""
        with self.guard, suppress(OSError):
            if not (is_held(path) or (path.exists() and path.stat().st_size)):
                path.unlink(missing_ok=True)
                path.parent.rmdir()

    def _take(self, lock: FileLock, path: Path) -> bool:
        with self.guard, suppress(Timeout):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        return lock.is_locked
