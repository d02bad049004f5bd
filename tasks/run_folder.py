"""What people browse in outputs/runs/NAME: the workflow, links into the store, earlier models and logs."""

import os
import shutil
from itertools import count
from pathlib import Path

import yaml

from tokengraft.pipeline.system.atomic import replacing
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.store import WORKFLOW


def write_workflow(folder: Path, workflow: Json) -> None:
    with replacing(folder / WORKFLOW) as draft:
        draft.write_text(yaml.safe_dump(workflow, sort_keys=False, allow_unicode=True), "utf-8")


def link_target(link: Path) -> Path | None:
    return Path(os.path.normpath(link.parent / link.readlink())) if link.is_symlink() else None


def set_link(link: Path, target: Path | None) -> None:
    if link.is_dir() and not link.is_symlink():  # a copy of outputs/ that followed its links
        shutil.rmtree(link)
    if target is None:
        link.unlink(missing_ok=True)
    elif link_target(link) != target:
        with replacing(link) as draft:
            draft.symlink_to(os.path.relpath(target, link.parent), target_is_directory=True)


def add_earlier_model(folder: Path, model: Path, workflow: Json) -> None:
    """As earlier/N, with its workflow and its scores. `gc` leaves what is linked there alone."""
    place = next(path for n in count(1) if not (path := folder / "earlier" / str(n)).exists())
    place.mkdir(parents=True)
    write_workflow(place, workflow)
    set_link(place / "model", model)
    set_link(place / "eval", link_target(folder / "eval"))


def join_logs(parts: list[Path], log: Path) -> None:
    text = b"".join(map(_read_if_there, parts))
    if text and text != _read_if_there(log):
        log.parent.mkdir(exist_ok=True)
        log.write_bytes(text)


def _read_if_there(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
