"""Content hashes, remembered so that unchanged files are read once."""

import hashlib
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import read_json, write_json

_REMEMBERED = 200_000
# A file written again within one tick of the file system's clock would keep its times.
_SETTLING_NANOSECONDS = 20_000_000


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class FileHashes:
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
        with suppress(InputError, OSError):
            if isinstance(stored := read_json(self.memo), dict):
                return {stamp: known for stamp, known in stored.items() if isinstance(known, str)}
        return {}
