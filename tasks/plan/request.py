"""From what a user gives, a file or a mapping and overrides, to whole workflows with absolute paths."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from tokengraft.pipeline.config.workflow import FILE_KEYS, MODEL_KEYS, Workflow, dotted
from tokengraft.pipeline.config.workflow_file import build_workflow, read_workflow_file
from tokengraft.pipeline.corpus.paths import anchored, kind_of
from tokengraft.pipeline.evaluate.harness import is_task_file
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json

Given = str | Path | Mapping[str, Any] | None

_MOST_CELLS = 1000


@dataclass(frozen=True)
class RunRequest:
    name: str
    cells: dict[str, Workflow]
    """By run name: one of that `name`, or one for each cell of the workflow's `matrix`."""


def read_request(given: Given, overrides: Json, name: str | None) -> RunRequest:
    """Paths in a file are relative to that file, and all others to the working folder."""
    path = _find_file(given) if isinstance(given, str | Path) else None
    content = read_workflow_file(path) if path else dict(given) if isinstance(given, Mapping) else {}
    overrides = dict(overrides)
    flags = {key: value for key, value in overrides.items() if key.partition(".")[0] == "matrix"}
    by_flag = set(_read_matrix(None, flags))
    matrix = _read_matrix(content.pop("matrix", None), overrides)
    folder = path.absolute().parent if path else Path.cwd()

    def resolve(cell: Json) -> Workflow:
        return resolved(build_workflow(content, cell | overrides), folder, set(overrides) | by_flag)

    cells = [dict(zip(matrix, values, strict=True)) for values in product(*matrix.values())]
    workflows = [resolve(cell) for cell in cells]
    if name is None:
        name = _slug(path.stem) if path else "sweep" if matrix else _default_name(workflows[0])
    named: dict[str, Workflow] = {}
    for cell, workflow in zip(cells, workflows, strict=True):
        label = "-".join([name, *map(_slug, cell.values())])
        named[f"{label}-{len(named)}" if label in named else label] = workflow
    return RunRequest(name, named)


def _find_file(given: str | Path) -> Path:
    path = Path(given).expanduser()
    if path.is_file():
        if path.suffix.lower() not in (".yaml", ".yml", ".json") and kind_of(path) != "unknown":
            raise InputError(
                f"{given} looks like a corpus, not a workflow; give --corpus for each file, or quote its glob."
            )
        return path
    shipped = [Path(str(file)) for file in resources.files("tokengraft.workflows").iterdir()]
    recipes = {file.stem: file for file in shipped if file.suffix == ".yaml"}
    if str(given) in recipes:
        return recipes[str(given)]
    raise InputError(
        f"There is no workflow file {given}; check the path, or name a recipe: {', '.join(sorted(recipes))}."
    )


def _read_matrix(given: Any, overrides: Json) -> dict[str, list[Any]]:
    """Values by dotted key. An override of a key leaves that key out of the matrix."""
    given = overrides.pop("matrix", given) or {}
    if not isinstance(given, dict):
        raise InputError("matrix should map workflow keys to lists, such as `init.method: [retok, fitted]`.")
    given = dotted(given) | {
        key.removeprefix("matrix."): overrides.pop(key) for key in list(overrides) if key.startswith("matrix.")
    }
    matrix = {key: values if isinstance(values, list) else [values] for key, values in given.items()}
    matrix = {key: values for key, values in matrix.items() if key not in overrides}
    if empty := [key for key, values in matrix.items() if not values]:
        raise InputError(f"matrix gives no values for {empty[0]}; list some, or remove the key.")
    if (cells := prod(map(len, matrix.values()))) > _MOST_CELLS:
        raise InputError(f"matrix has {cells} cells, and the most is {_MOST_CELLS}; split it into several sweeps.")
    return matrix


def resolved(workflow: Workflow, file_folder: Path, overridden: set[str]) -> Workflow:
    """With absolute paths, placeholders filled in, and Wikipedia if it needs a corpus and names none."""
    if workflow.language:
        workflow = Workflow.model_validate(_filled(workflow.model_dump(mode="json"), workflow.language))
    by_file, by_flag = (_anchored(workflow, folder) for folder in (file_folder, Path.cwd()))
    for key in overridden:
        *sections, last = key.split(".")
        kept, taken = by_file, by_flag
        for section in sections:
            kept, taken = (kept[section], taken[section]) if isinstance(taken.get(section), dict) else ({}, {})
        if last in taken:
            kept[last] = taken[last]
    if workflow.train.teacher == "{tokenizer.from}" and workflow.tokenizer.origin:
        by_file["train"]["teacher"] = by_file["tokenizer"]["from"]
    if workflow.translation.like:  # only an extension can add a language, and only pairs can teach it
        by_file["tokenizer"]["mode"] = workflow.tokenizer.mode.replace("auto", "extend")
        if not (workflow.corpus.parallel or workflow.train.budget or workflow.train.minutes):
            by_file["train"]["tokens"] = 0
    has_text = workflow.corpus.has_training_text or (workflow.corpus.parallel and workflow.translation.is_set)
    if workflow.tokenizer.needs_corpus and not has_text:
        from tokengraft.pipeline.corpus.read import WIKIPEDIA_MB, wikipedia

        by_file["corpus"]["train"] = [wikipedia(workflow.language).model_dump()]
        by_file["corpus"]["max_mb"] = workflow.corpus.max_mb or WIKIPEDIA_MB
    return Workflow.model_validate(by_file)


def _filled(value: Any, language: str) -> Any:
    """With `{language}` replaced, so that a sweep over languages can name each one's files."""
    if isinstance(value, dict):
        return {key: part if key in ("overrides", "words") else _filled(part, language) for key, part in value.items()}
    if isinstance(value, list):
        return [_filled(part, language) for part in value]
    return value.replace("{language}", language) if isinstance(value, str) else value


def _anchored(workflow: Workflow, folder: Path) -> Json:
    content = workflow.model_copy(update={"corpus": anchored(workflow.corpus, folder)}).model_dump(mode="json")
    for key, given in workflow.select(*FILE_KEYS, *MODEL_KEYS).items():
        section, _, name = key.rpartition(".")
        path = given and folder / Path(given).expanduser()
        if path and (key in FILE_KEYS or path.exists()):  # a model that is no folder is a Hub id
            (content[section] if section else content)[name] = str(path if key in FILE_KEYS else path.resolve())
    content["eval"]["tasks"] = [str(folder / task) if is_task_file(task) else task for task in workflow.eval.tasks]
    return content


def _default_name(workflow: Workflow) -> str:
    return "-".join(_slug(part) for part in (workflow.model, workflow.language) if part)


def _slug(value: Any) -> str:
    text = "+".join(map(_slug, value)) if isinstance(value, list) else Path(str(value)).name
    return re.sub(r"[^\w.+-]+", "-", text).strip(".-")[:60] or "run"
