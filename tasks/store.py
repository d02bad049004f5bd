"""outputs/store: finished artifacts, and outputs/work: those being made."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from tokengraft.pipeline.system.atomic import publish_folder
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.tasks.hashing import FileHashes, digest
from tokengraft.tasks.locks import Locks

FORMAT = 1
MANIFEST = "manifest.json"
REPORT = "report.json"
LOG = "build.log"


def check_format(record: Json, path: Path) -> None:
    if isinstance(found := record.get("format"), int) and found > FORMAT:
        raise InputError(f"{path} has format {found}, but this tokengraft reads up to {FORMAT}; upgrade tokengraft.")


def copy_artifact(folder: Path, out: Path) -> Json:
    """Copy its files, and return its report."""
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns(MANIFEST, REPORT, LOG), dirs_exist_ok=True)
    return read_json(folder / REPORT)


@dataclass(frozen=True)
class Artifact:
    folder: Path
    manifest: Json

    @property
    def report(self) -> Json:
        return read_json(self.folder / REPORT)

    def content(self, patterns: Sequence[str]) -> str:
        """A digest of the matching files. Reports and logs hold times, so they never count."""
        return digest(
            {
                name: file["sha256"]
                for name, file in self.manifest["files"].items()
                if name not in (REPORT, LOG) and any(fnmatch(name, pattern) for pattern in patterns)
            }
        )


@dataclass(frozen=True)
class Workshop:
    """Where one artifact is made. Its checkpoints and last failure stay until the artifact is published."""

    folder: Path

    @property
    def out(self) -> Path:
        return self.folder / "out"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def lock(self) -> Path:
        return self.folder / "lock"

    @property
    def log(self) -> Path:
        return self.folder / LOG

    @property
    def failure(self) -> Path:
        return self.folder / "failure.json"

    def clear(self) -> None:
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path != self.lock:
                path.unlink()


class Store:
    def __init__(self, outputs: Path, verify: bool = False) -> None:
        self.outputs = outputs.expanduser().absolute()
        if self.outputs.is_file():
            raise InputError(f"{outputs} is a file; give --outputs a folder.")
        self.artifacts, self.work, self.runs = (self.outputs / name for name in ("store", "work", "runs"))
        self.hashes = FileHashes(self.outputs / ".hashes.json", trusting=not verify)
        self.locks = Locks(self.outputs / ".guard")

    def workshop(self, name: str) -> Workshop:
        return Workshop(self.work / name)

    def manifest(self, name: str) -> Json:
        """Empty if it is missing or unreadable."""
        path = self.artifacts / name / MANIFEST
        try:
            manifest = read_json(path)
        except InputError:
            return {}
        if not isinstance(manifest, dict):
            return {}
        check_format(manifest, path)
        return manifest if manifest.get("checksum") == _checksum(manifest) else {}

    def find(self, name: str) -> Artifact | None:
        """Only if it is whole."""
        folder = self.artifacts / name
        return Artifact(folder, self.manifest(name)) if folder.is_dir() and not self.damage(name) else None

    def damage(self, name: str) -> str | None:
        """What is wrong with a published artifact."""
        if not (self.artifacts / name).is_dir():
            return None
        if not (manifest := self.manifest(name)):
            return f"{MANIFEST} is missing or was edited"
        for file, expected in manifest["files"].items():
            path = self.artifacts / name / file
            if not path.is_file():
                return f"{file} was deleted"
            if (size := path.stat().st_size) != expected["bytes"]:
                return f"{file} has {size} of its {expected['bytes']} bytes"
            if self.hashes.of(path) != expected["sha256"]:
                return f"{file} was edited"
        return None

    def publish(self, name: str, manifest: Json) -> None:
        """The caller holds the workshop's lock."""
        workshop, destination = self.workshop(name), self.artifacts / name
        files = {}
        for path in sorted(path for path in workshop.out.rglob("*") if path.is_file()):
            entry = {"bytes": path.stat().st_size, "sha256": self.hashes.of(path)}
            files[path.relative_to(workshop.out).as_posix()] = entry
        manifest = {"format": FORMAT} | manifest | {"files": files}
        write_json(workshop.out / MANIFEST, manifest | {"checksum": _checksum(manifest)})
        self.artifacts.mkdir(exist_ok=True)
        if os.path.lexists(destination):
            shutil.rmtree(workshop.folder / "damaged", ignore_errors=True)
            destination.rename(workshop.folder / "damaged")
        publish_folder(workshop.out, destination)
        workshop.clear()
        self.hashes.save()


def _checksum(manifest: Json) -> str:
    return digest({key: value for key, value in manifest.items() if key != "checksum"})
