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
        self.memo = memo
        self.known = self._stored() if trusting else {}
        self.learned: dict[str, str] = {}

    def of(self, path: Path) -> str:
        stat = path.stat()
        # No tool can set the change time back, as `cp -p` does the modification time.
        stamp = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        if stamp in self.known:
            return self.known[stamp]
        settled = time.time_ns() - stat.st_ctime_ns > _SETTLING_NANOSECONDS
        with path.open("rb") as file:
            result = hashlib.file_digest(file, "sha256").hexdigest()
        if settled:
            self.known[stamp] = self.learned[stamp] = result
        return result

    def save(self) -> None:
        """A failure is ignored, since the memo only saves time."""
        if self.learned:
            with suppress(OSError):
                write_json(self.memo, dict(list((self._stored() | self.learned).items())[-_REMEMBERED:]))
            self.learned = {}

    def _stored(self) -> dict[str, str]:
        try:
            return read_json(self.memo)
        except (InputError, OSError):
            return {}
