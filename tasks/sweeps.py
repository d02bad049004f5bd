"""outputs/runs/NAME/sweep.json: the cells of a matrix, each of which is a run of its own."""

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import json_bytes, read_json
from tokengraft.tasks.request import Request
from tokengraft.tasks.run_folder import RunFolder
from tokengraft.tasks.run_json import read_record
from tokengraft.tasks.store import FORMAT, RECORD, SWEEP, Store, check_format


def check_name_is_free(store: Store, request: Request) -> None:
    """A run may replace a run, and a sweep a sweep, but neither may replace the other, nor a user's folder."""
    for name in {request.name, *request.cells}:
        RunFolder(store, name).check_is_ours()
    taken = [name for name in request.cells if (store.run_folder(name) / SWEEP).exists()]
    if request.name not in request.cells and (store.run_folder(request.name) / RECORD).exists():
        taken.append(request.name)
    if taken:
        raise InputError(f"A run and a sweep cannot share the name {taken[0]}; set --name to another.")


def save_sweep(store: Store, request: Request) -> None:
    path = store.run_folder(request.name) / SWEEP
    content = {"format": FORMAT, "cells": {name: cell.model_dump(mode="json") for name, cell in request.cells.items()}}
    if content != read_json(path):
        store.ownership.write(path, json_bytes(content))


def stored_cells(store: Store, name: str) -> dict[str, Workflow | None]:
    """The runs that `name` stands for. None stands for a run's stored workflow, where that is the one to use."""
    path = store.run_folder(name) / SWEEP
    if not isinstance(content := read_json(path), dict) or "format" not in content:
        return {name: None}
    check_format(content, path)
    cells = {cell: build_workflow(given, {}) for cell, given in content["cells"].items()}
    return {
        cell: None if read_record(store, cell).get("workflow") == workflow.model_dump(mode="json") else workflow
        for cell, workflow in cells.items()
    }
