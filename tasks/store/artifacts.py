"""The outputs folder: finished artifacts in store/, those being made in work/, and runs in runs/."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import TypedDict, cast

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, check_format, publish_folder, read_dispensable, read_json, write_json
from tokengraft.tasks.store.ownership import FileHashes, Locks, Ownership, digest, files_in, is_held

FORMAT = 1
MANIFEST = "manifest.json"
REPORT = "report.json"
LOG = "build.log"
# In a run's folder:
WORKFLOW = "workflow.yaml"
RECORD = "run.json"
PAGE = "report.html"
SWEEP = "sweep.json"

KEY = re.compile(r"[a-z_]+-[0-9a-f]{16}(?:\.[0-9a-f]{8})?")
"""A kind of step, a hash, and the mark of a forced one."""
_RUN_NAME = re.compile(r"[^\x00-\x1f\x7f/\\.][^\x00-\x1f\x7f/\\]*")
_LONGEST_NAME_BYTES = 200


class Ingredients(TypedDict):
    """What a key hashes."""

    kind: str
    version: int
    settings: Json
    inputs: dict[str, str]
    parents: dict[str, str]
    """By alias, a digest of the files that were read."""


class StoredFile(TypedDict):
    bytes: int
    sha256: str


class Manifest(TypedDict, total=False):
    format: int
    files: dict[str, StoredFile]
    checksum: str
    # Of a step's artifact:
    stage: str
    ingredients: Ingredients
    built_by: dict[str, str]
    """The `run` and the `invocation` that asked for it."""
    notes: list[str]
    seconds: float
    cpu_seconds: float
    peak_memory_bytes: int
    created: str
    libraries: dict[str, str]
    # Of a source's copy:
    fingerprint: str


class Failure(TypedDict, total=False):
    error: str
    bad_input: bool
    interrupted: bool
    time: float
    left: dict[str, str]
    """The hash of each file that the step left in its work folder."""


def key_for(ingredients: Ingredients) -> str:
    """Without the mark of a forced step, which no manifest holds."""
    return f"{ingredients['kind']}-{digest(ingredients)}"


def read_manifest(folder: Path) -> Manifest:
    """Empty if it is missing, unreadable or edited."""
    manifest = cast(Manifest, read_dispensable(folder / MANIFEST))
    check_format(manifest, FORMAT, folder / MANIFEST)
    return manifest if manifest.get("checksum") == _checksum(manifest) else {}


def copy_artifact(folder: Path, out: Path) -> Json:
    """Copy its files, and return its report."""
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns(MANIFEST, REPORT, LOG), dirs_exist_ok=True)
    return read_json(folder / REPORT)


@dataclass(frozen=True)
class Artifact:
    key: str
    folder: Path
    manifest: Manifest

    @property
    def report(self) -> Json:
        return read_json(self.folder / REPORT)

    def content(self, patterns: Sequence[str] = ("*",)) -> str:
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

    def last_failure(self) -> Failure:
        return cast(Failure, read_dispensable(self.failure))

    def strangers(self, ownership: Ownership) -> list[str]:
        """A step that stops lists what it leaves. A killed one could not, so its two folders count as its own."""
        left = listed if isinstance(listed := self.last_failure().get("left"), dict) else None
        own = dict.fromkeys((self.lock.name, self.log.name, self.failure.name)) | (left or {})
        scratch = (f"{self.out.name}/", f"{self.checkpoints.name}/") if left is None and self.log.exists() else ()
        changed = ownership.strangers(self.folder.resolve(), own) if self.folder.is_dir() else []
        return [name for name in changed if not name.startswith(scratch)]

    def left(self, hashes: FileHashes) -> dict[str, str]:
        names = (f"{part.name}/{name}" for part in (self.out, self.checkpoints) for name in files_in(part))
        return {name: hashes.of(self.folder / name) for name in names if (self.folder / name).is_file()}


class Store:
    def __init__(self, outputs: Path, verify: bool = False) -> None:
        self.outputs = outputs.expanduser().absolute()
        if self.outputs.is_file():
            raise InputError(f"{outputs} is a file; give --outputs a folder.")
        self.artifacts, self.work, self.runs = (self.outputs / name for name in ("store", "work", "runs"))
        self.hashes = FileHashes(self.outputs / ".hashes.json", trusting=not verify)
        self.locks = Locks(self.outputs / ".guard")
        self.ownership = Ownership(self.outputs, self.hashes, self.locks)
        self.elsewhere: dict[str, Path] = {}
        """By key: artifacts that are read in a run's folder, which was copied with its links followed."""

    def run_folder(self, name: str) -> Path:
        if not _RUN_NAME.fullmatch(name) or len(os.fsencode(name)) > _LONGEST_NAME_BYTES:
            raise InputError(f"{name!r} cannot name a run; use a short name with no slash and no dot in front.")
        return self.runs / name

    def names(self, file: str = RECORD) -> list[str]:
        """Of the runs, or with `SWEEP`, of the sweeps."""
        return sorted(path.parent.name for path in self.runs.glob(f"*/{file}"))

    def processes_running(self, name: str) -> int:
        return sum(map(is_held, self.run_folder(name).glob(".active/*")))

    def command(self, verb: str, subject: str, *flags: str) -> str:
        """A command on these outputs, for advice: in backticks, as it can be typed in the working folder."""
        outputs = () if self.outputs == Path("outputs").absolute() else ("--outputs", str(self.outputs))
        words = (*flags, *outputs, "--", subject) if subject.startswith("-") else (subject, *flags, *outputs)
        return f"`tokengraft {verb} {shlex.join(words)}`"

    def work_folder(self, name: str) -> WorkFolder:
        return WorkFolder(self.work / name)

    def free_work(self, work: WorkFolder) -> None:
        """Of the user's files, so that a step may do there as it likes."""
        for name in work.strangers(self.ownership):
            self.ownership.make_room(work.folder / name)

    def clear_work(self, work: WorkFolder) -> None:
        """Of all but its lock."""
        self.free_work(work)
        for path in set(work.folder.iterdir()) - {work.lock}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def folder(self, key: str) -> Path:
        return self.elsewhere.get(key, self.artifacts / key)

    def manifest(self, key: str) -> Manifest:
        return read_manifest(self.folder(key))

    def find(self, key: str) -> Artifact | None:
        """None if the artifact is missing or damaged."""
        folder = self.folder(key)
        return Artifact(key, folder, read_manifest(folder)) if folder.is_dir() and not self.damage(folder) else None

    def damage(self, folder: Path) -> str | None:
        """What is wrong with a published artifact."""
        if not folder.is_dir():
            return None
        if not (manifest := read_manifest(folder)):
            return f"{MANIFEST} is missing or was edited"
        for file, expected in manifest["files"].items():
            path = folder / file
            if not path.is_file():
                return f"{file} was deleted"
            if (size := path.stat().st_size) != expected["bytes"]:
                return f"{file} has {size} of its {expected['bytes']} bytes"
            if self.hashes.of(path) != expected["sha256"]:
                return f"{file} was edited"
        return None

    def strangers(self, folder: Path) -> list[str]:
        """What the user has added to an artifact, or changed in it."""
        manifest = read_manifest(folder)
        return self.ownership.strangers(folder, _hashes(manifest) | {MANIFEST: None} if manifest else {})

    def is_duplicate(self, folder: Path, whole: Path) -> bool:
        """Whether deleting the first artifact loses nothing, while the second stays."""
        return not self.strangers(folder) and all(
            file["sha256"] == _hashes(read_manifest(whole)).get(name)
            for name, file in read_manifest(folder).get("files", {}).items()
            if name not in (REPORT, LOG) and (folder / name).exists()
        )

    def publish(self, key: str, manifest: Manifest) -> None:
        """The caller holds the work folder's lock."""
        work = self.work_folder(key)
        paths = {path.relative_to(work.out).as_posix(): path for path in sorted(work.out.rglob("*")) if path.is_file()}
        files = {
            name: StoredFile(bytes=path.stat().st_size, sha256=self.hashes.of(path)) for name, path in paths.items()
        }
        manifest = Manifest(format=FORMAT) | manifest | Manifest(files=files)
        write_json(work.out / MANIFEST, manifest | {"checksum": _checksum(manifest)})
        self.install(work.out, key)
        self.clear_work(work)
        self.hashes.save()

    def install(self, whole: Path, key: str) -> None:
        """Move an artifact into the store, in place of a damaged one."""
        destination = self.artifacts / key
        if self.is_duplicate(destination, whole):
            shutil.rmtree(destination)
        self.ownership.make_room(destination)
        publish_folder(whole, destination)
        self.elsewhere.pop(key, None)


def _hashes(manifest: Manifest) -> dict[str, str | None]:
    return {name: file["sha256"] for name, file in manifest["files"].items()}


def _checksum(manifest: Manifest) -> str:
    return digest({key: value for key, value in manifest.items() if key != "checksum"})
