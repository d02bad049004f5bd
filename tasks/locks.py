"""Locks that the system frees when their process dies, and whose files go when they are released."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_POLL_SECONDS = 0.2


class Locks:
    """Deleting a lock's file while another process opens it would give the lock two holders.

    So locks are taken, probed and deleted only under one guard, which is held for an instant and never deleted.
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

    def is_held(self, path: Path) -> bool:
        """A lock file that nobody holds was left by a dead process, and is removed."""
        if not path.exists():
            return False
        try:
            with self.guard:
                if path.exists():
                    FileLock(path, timeout=0).acquire().lock.release()
                    path.unlink(missing_ok=True)
        except Timeout:
            return True
        except OSError:  # read-only, so nobody is working here
            pass
        return False

    def _take(self, lock: FileLock, path: Path) -> bool:
        with self.guard, suppress(Timeout):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        return lock.is_locked
