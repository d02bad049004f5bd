"""The one rule for deleting and replacing, with the content hashes and the locks that it rests on.

Only what a manifest shows that we wrote, and that is unchanged since, is ours. Anything else is the user's. It stays
where it is or, if we need its place, moves to outputs/kept/.
"""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from tokengraft.pipeline.system.files import read_dispensable, replacing, write_json

log = logging.getLogger(__name__)

_REMEMBERED = 200_000
# A file written again within one tick of the file system's clock would keep its times.
_SETTLING_NANOSECONDS = 20_000_000
_POLL_SECONDS = 0.2
WRITTEN = ".written"
"""The manifest of the files that belong to no artifact: in a run's folder its own, and in outputs/ the rest."""
# 0.1.0 kept no such manifest, so its records are known by how they begin.
_OF_FIRST_RELEASE = re.compile(rb'\{\n  "format": 1,\n  "(workflow|cells)": ')


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class FileHashes:
    """Remembered, so that an unchanged file is read once."""

    def __init__(self, memo: Path, trusting: bool = True) -> None:
        """`memo` is the file that remembers them. Unless `trusting`, every file is read again."""
        self.memo, self.trusting = memo, trusting
        self.remembered = self._stored()
        self.learned: dict[str, str] = {}

    def of(self, path: Path) -> str:
        stat = path.stat()
        # No tool can set the change time back, as `cp -p` does the modification time.
        stamp = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        if known := self.learned.get(stamp) or (self.trusting and self.remembered.get(stamp)):
            return known
        settled = time.time_ns() - stat.st_ctime_ns > _SETTLING_NANOSECONDS
        with path.open("rb") as file:
            result = hashlib.file_digest(file, "sha256").hexdigest()
        if settled:
            self.learned[stamp] = result
        if self.remembered.get(stamp, result) != result:  # a failing disk, which a rerun would otherwise overlook
            self.save()
        return result

    def save(self) -> None:
        """A failure is ignored, since the memo only saves time."""
        if not self.learned.items() <= self.remembered.items():
            self.remembered = dict(list((self._stored() | self.learned).items())[-_REMEMBERED:])
            with suppress(OSError):
                write_json(self.memo, self.remembered)

    def _stored(self) -> dict[str, str]:
        return {stamp: known for stamp, known in read_dispensable(self.memo).items() if isinstance(known, str)}


def is_held(lock: Path) -> bool:
    """It writes nothing, and two who ask at once do not see each other."""
    with suppress(OSError), lock.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class Locks:
    """The system frees them when their process dies, and their files go when they are released.

    Deleting a lock's file while another process opens it would give the lock two holders. So locks are taken and
    deleted only under one guard, which is held for an instant and never deleted.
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


def files_in(folder: Path) -> list[str]:
    """At any depth. A link counts as a file, and is not followed."""
    paths = (Path(parent, name) for parent, folders, files in os.walk(folder) for name in (*folders, *files))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_symlink() or not path.is_dir())


def next_number(folder: Path) -> Path:
    return next(path for n in count(1) if not os.path.lexists(path := folder / str(n)))


class Ownership:
    def __init__(self, outputs: Path, hashes: FileHashes, locks: Locks) -> None:
        self.outputs, self.hashes, self.locks = outputs, hashes, locks

    def strangers(self, folder: Path, made: Mapping[str, str | None]) -> list[str]:
        """What was added to the folder or changed in it. `made` has each file's hash, or None for any content."""
        if folder.is_symlink() or not folder.is_dir():
            return [folder.name]
        return [name for name in files_in(folder) if name not in made or not self._has(folder / name, made[name])]

    def wrote(self, path: Path) -> bool:
        """Whether it is a file that `write` or `note` listed, as it was then."""
        manifest, name = self._entry(path)
        if known := read_dispensable(manifest).get(name):
            return self._has(path, known)
        if not self._has(path, None):
            return False
        with path.open("rb") as file:
            return bool(_OF_FIRST_RELEASE.match(file.read(200)))

    def knows(self, sha256: str) -> bool:
        """Whether a file that we wrote outside the runs is still there with this content."""
        names = (name for name, known in read_dispensable(self.outputs / WRITTEN).items() if known == sha256)
        return any(self._has(Path(os.path.normpath(self.outputs / name)), sha256) for name in names)

    def write(self, path: Path, content: bytes) -> None:
        """Of a file in outputs/."""
        with self.locks.guard:
            if not (self._has(path, hashlib.sha256(content).hexdigest()) or self.wrote(path)):
                self.make_room(path)
            with replacing(path) as draft:
                draft.write_bytes(content)
            self.note(path)

    def note(self, path: Path) -> None:
        """List a file as ours. If that fails, the worst outcome is that it will be kept."""
        manifest, name = self._entry(path)
        with suppress(OSError), self.locks.guard:
            if not (listed := read_dispensable(manifest)):
                self.make_room(manifest)
            write_json(manifest, listed | {name: self.hashes.of(path)})

    def remove(self, path: Path) -> None:
        """Unless it is the user's."""
        if self.wrote(path):
            path.unlink()

    def make_room(self, path: Path) -> None:
        """Move whatever has this place in outputs/ to kept/, and make the folders above it."""
        inside = [place for place in (path, *path.parents) if self.outputs in place.parents]
        for place in inside:
            if os.path.lexists(place) and (place == path or not place.is_dir()):
                kept = next_number(self.outputs / "kept") / place.relative_to(self.outputs)
                kept.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(place, kept)
                log.warning("Note: %s was in the way and may be your only copy, so it is now %s.", place, kept)
        path.parent.mkdir(parents=True, exist_ok=True)

    def _has(self, path: Path, sha256: str | None) -> bool:
        return path.is_file() and not path.is_symlink() and (sha256 is None or self.hashes.of(path) == sha256)

    def _entry(self, path: Path) -> tuple[Path, str]:
        folder = next((above for above in path.parents if above.parent == self.outputs / "runs"), self.outputs)
        return folder / WRITTEN, os.path.relpath(path, folder)
