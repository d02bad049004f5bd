"""The one rule for deleting and replacing: only what a manifest shows that we wrote, and that is unchanged since.

Anything else is the user's. It stays where it is or, if we need its place, moves to outputs/kept/.
"""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from tokengraft.pipeline.system.atomic import replacing
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import read_json, write_json
from tokengraft.tasks.hashing import FileHashes
from tokengraft.tasks.locks import Locks

log = logging.getLogger(__name__)

WRITTEN = ".written"
"""The manifest of the files that belong to no artifact: in a run's folder its own, and in outputs/ the rest."""
# 0.1.0 kept no such manifest, so its records are known by how they begin.
_OF_FIRST_RELEASE = re.compile(rb'\{\n  "format": 1,\n  "(workflow|cells)": ')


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
        if known := self._listed(manifest).get(name):
            return self._has(path, known)
        if not self._has(path, None):
            return False
        with path.open("rb") as file:
            return bool(_OF_FIRST_RELEASE.match(file.read(200)))

    def knows(self, sha256: str) -> bool:
        """Whether a file that we wrote outside the runs is still there with this content."""
        names = (name for name, known in self._listed(self.outputs / WRITTEN).items() if known == sha256)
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
            if not (listed := self._listed(manifest)):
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

    def _listed(self, manifest: Path) -> dict[str, str]:
        with suppress(InputError, OSError):
            if isinstance(listed := read_json(manifest), dict):
                return listed
        return {}
