"""What people browse in outputs/runs/NAME: the workflow, links into the store, earlier models and logs."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import yaml

from tokengraft.pipeline.config.workflow import STAGES, Workflow
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import replacing
from tokengraft.tasks.store.artifacts import KEY, PAGE, RECORD, SWEEP, WORKFLOW, Artifact, Store, key_for, read_manifest
from tokengraft.tasks.store.ownership import WRITTEN, next_number

_LINKS = (*STAGES, "model")


def linked_key(link: Path) -> str | None:
    """None unless it is a link into a store."""
    if link.is_symlink() and (target := link.readlink()).parent.name == "store" and KEY.fullmatch(target.name):
        return target.name
    return None


def keys_of_earlier(place: Path) -> list[str]:
    """Those that an earlier model's workflow names."""
    return KEY.findall(_read_if_there(place / WORKFLOW).decode("utf-8", "replace"))


class RunFolder:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.folder, self.ownership = store, store.run_folder(name), store.ownership

    def check_is_ours(self) -> None:
        """--outputs may name a project with a runs/ of its own."""
        records = (self.folder / RECORD, self.folder / SWEEP)
        if (self.folder / WRITTEN).exists() or self.links() or any(map(self.ownership.wrote, records)):
            return
        for name in (*_LINKS, RECORD, SWEEP, PAGE, *(f"logs/{stage}.log" for stage in STAGES)):
            if os.path.lexists(path := self.folder / name):
                raise InputError(f"tokengraft did not make {path}, and needs its place; set --name or --outputs.")

    def write_workflow(self, workflow: Workflow) -> None:
        self.ownership.write(self.folder / WORKFLOW, _as_yaml(workflow).encode())

    def join_logs(self, parts: list[Path], stage: str) -> None:
        text, log = b"".join(map(_read_if_there, parts)), self.folder / "logs" / f"{stage}.log"
        if text and text != (old := _read_if_there(log)):
            if old and text.startswith(old):  # 0.1.0 did not list its logs
                self.ownership.note(log)
            self.ownership.write(log, text)

    def links(self) -> dict[str, str]:
        """By name, the key of each but those of earlier models."""
        return {path.relative_to(self.folder).as_posix(): key for path in self._places() if (key := linked_key(path))}

    def holds(self, name: str, key: str) -> bool:
        return read_manifest(self.folder / name) == self.store.manifest(key)

    def set_links(self, links: dict[str, str]) -> None:
        for name in self.links().keys() - links.keys():
            (self.folder / name).unlink()
        for name, key in links.items():
            self._link(self.folder / name, key)

    def earlier_models(self) -> dict[str, Path]:
        return {key: link.parent for link in self.folder.glob("earlier/*/model") if (key := linked_key(link))}

    def add_earlier_model(self, model: str, scores: str | None, workflow: Workflow) -> None:
        """Its workflow names the keys too, for a copy that has lost or followed its links."""
        place, links = next_number(self.folder / "earlier"), {"model": model} | ({"eval": scores} if scores else {})
        names = "".join(f"# Its {name} is store/{key}.\n" for name, key in links.items())
        self.ownership.write(place / WORKFLOW, (names + _as_yaml(workflow)).encode())
        for name, key in links.items():
            self._link(place / name, key)

    def remove_earlier_model(self, place: Path) -> None:
        self.ownership.remove(place / WORKFLOW)
        for link in filter(linked_key, (place / "model", place / "eval")):
            link.unlink()
        with suppress(OSError):
            place.rmdir()

    def copies(self, named: list[str]) -> dict[Path, str]:
        """The artifacts that scp, zip or `cp -L` left in place of links, with their keys. The run `named` these."""
        copies = {}
        for path in (*self._places(), *self.folder.glob("earlier/*/model"), *self.folder.glob("earlier/*/eval")):
            manifest = {} if path.is_symlink() else read_manifest(path)
            if ingredients := manifest.get("ingredients"):
                key = key_for(ingredients)
                marked = keys_of_earlier(path.parent) if _is_earlier(path) else named
                copies[path] = next((one for one in marked if one.startswith(key)), key)
            elif manifest and KEY.fullmatch(path.name):
                copies[path] = path.name
        return copies

    def show_copies(self, named: list[str]) -> bool:
        """Have the store read them where they are, unless it has the same. Returns whether there are any."""
        for path, key in (copies := self.copies(named)).items():
            stored, own = self.store.manifest(key), Artifact(key, path, read_manifest(path))
            is_same = stored and Artifact(key, path, stored).content() == own.content()
            if not stored or not (is_same or _is_earlier(path)):
                self.store.elsewhere.setdefault(key, path)
        return bool(copies)

    def take_in_copies(self, named: list[str]) -> None:
        """Make each a link again. One that is not the store's to have or to delete stays, until its place is needed."""
        copies = self.copies(named) | {path: key for key, path in self.store.elsewhere.items()}
        self.store.elsewhere.clear()
        for path, key in copies.items():
            stored = self.store.find(key)
            if stored and self.store.is_duplicate(path, stored.folder):
                shutil.rmtree(path)
            elif not (stored or self.store.damage(path)):
                self.store.install(path, key)
            else:
                continue
            self._link(path, key)

    def _places(self) -> list[Path]:
        return [*(self.folder / name for name in _LINKS), *sorted(self.folder.glob("steps/*"))]

    def _link(self, link: Path, key: str) -> None:
        target = Path(os.path.relpath(self.store.artifacts / key, link.parent))
        if not linked_key(link):
            self.ownership.make_room(link)
        elif link.readlink() == target:
            return
        with replacing(link) as draft:
            draft.symlink_to(target, target_is_directory=True)


def _is_earlier(path: Path) -> bool:
    return path.match("runs/*/earlier/*/*")


def _as_yaml(workflow: Workflow) -> str:
    return yaml.safe_dump(workflow.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _read_if_there(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""
