"""The outputs folder: finished artifacts in store/, those being made in work/, and runs in runs/."""

import os
import re
import shlex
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
# In a run's folder:
WORKFLOW = "workflow.yaml"
RECORD = "run.json"
PAGE = "report.html"
SWEEP = "sweep.json"

_RUN_NAME = re.compile(r"[^\x00-\x1f\x7f/\\.][^\x00-\x1f\x7f/\\]*")
_LONGEST_NAME_BYTES = 200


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


class WorkFolder:
    """Where one artifact is made. Its checkpoints and last failure stay until the artifact is published."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.out = folder / "out"
        self.checkpoints = folder / "checkpoints"
        self.lock = folder / "lock"
        self.log = folder / LOG
        self.failure = folder / "failure.json"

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

    def run_folder(self, name: str) -> Path:
        if not _RUN_NAME.fullmatch(name) or len(os.fsencode(name)) > _LONGEST_NAME_BYTES:
            raise InputError(f"{name!r} cannot name a run; use a short name with no slash and no dot in front.")
        return self.runs / name

    def names(self, file: str = RECORD) -> list[str]:
        """Of the runs, or with `SWEEP`, of the sweeps."""
        return sorted(path.parent.name for path in self.runs.glob(f"*/{file}"))

    def processes_running(self, name: str) -> int:
        return sum(map(self.locks.is_held, self.run_folder(name).glob(".active/*")))

    def command(self, verb: str, subject: str, *flags: str) -> str:
        """A command on these outputs, for advice: in backticks, as it can be typed in the working folder."""
        outputs = () if self.outputs == Path("outputs").absolute() else ("--outputs", str(self.outputs))
        words = (*flags, *outputs, "--", subject) if subject.startswith("-") else (subject, *flags, *outputs)
        return f"`tokengraft {verb} {shlex.join(words)}`"

    def work_folder(self, name: str) -> WorkFolder:
        return WorkFolder(self.work / name)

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
        """None if the artifact is missing or damaged."""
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
        """The caller holds the work folder's lock."""
        work, destination = self.work_folder(name), self.artifacts / name
        files = {}
        for path in sorted(path for path in work.out.rglob("*") if path.is_file()):
            entry = {"bytes": path.stat().st_size, "sha256": self.hashes.of(path)}
            files[path.relative_to(work.out).as_posix()] = entry
        manifest = {"format": FORMAT} | manifest | {"files": files}
        write_json(work.out / MANIFEST, manifest | {"checksum": _checksum(manifest)})
        self.artifacts.mkdir(exist_ok=True)
        if os.path.lexists(destination):
            shutil.rmtree(work.folder / "damaged", ignore_errors=True)
            destination.rename(work.folder / "damaged")
        publish_folder(work.out, destination)
        work.clear()
        self.hashes.save()


def _checksum(manifest: Json) -> str:
    return digest({key: value for key, value in manifest.items() if key != "checksum"})
