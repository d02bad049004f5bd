"""outputs/runs/NAME/sweep.json: the cells of a matrix, each of which is a run of its own."""

from pathlib import Path

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import read_json, write_json
from tokengraft.tasks.request import Request
from tokengraft.tasks.runs import RECORD, read_record, run_folder
from tokengraft.tasks.store import FORMAT, Store, check_format

_FILE = "sweep.json"


def _path(store: Store, name: str) -> Path:
    return run_folder(store, name) / _FILE


def is_sweep(store: Store, name: str) -> bool:
    return _path(store, name).exists()


def sweep_names(store: Store) -> list[str]:
    return sorted(path.parent.name for path in store.runs.glob(f"*/{_FILE}"))


def check_name_is_free(store: Store, request: Request) -> None:
    """Of the other kind: a run may replace a run, and a sweep a sweep."""
    taken = [name for name in request.cells if is_sweep(store, name)]
    if request.name not in request.cells and (run_folder(store, request.name) / RECORD).exists():
        taken.append(request.name)
    if taken:
        raise InputError(f"A run and a sweep cannot share the name {taken[0]}; set --name to another.")


def save_sweep(store: Store, request: Request) -> None:
    path = _path(store, request.name)
    content = {"format": FORMAT, "cells": {name: cell.model_dump(mode="json") for name, cell in request.cells.items()}}
    if content != read_json(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, content)


def stored_cells(store: Store, name: str) -> dict[str, Workflow | None]:
    """The runs that `name` stands for. A cell comes with its workflow unless it is stored with that one."""
    content = read_json(_path(store, name))
    check_format(content, _path(store, name))
    if not content:
        return {name: None}

    def unless_stored(cell: str, workflow: Workflow) -> Workflow | None:
        recorded = read_record(store, cell).get("workflow")
        return None if recorded and build_workflow(recorded, {}) == workflow else workflow

    return {cell: unless_stored(cell, build_workflow(given, {})) for cell, given in content["cells"].items()}
