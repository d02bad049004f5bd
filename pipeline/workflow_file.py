"""From a YAML file and dotted overrides to a checked workflow."""

import copy
import difflib
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.errors import InputError
from tokengraft.pipeline.json_files import Json


class _Loader(yaml.SafeLoader):
    """YAML in which `no` is Norwegian and `2024-01-01` a folder, and a key may not be repeated."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_constructor(
    "tag:yaml.org,2002:bool", lambda loader, node: {"true": True, "false": False}.get(node.value.lower(), node.value)
)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin} is not valid YAML ({error.problem}{line}); correct it.") from error
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not UTF-8 text; save it as UTF-8.") from error


def read_workflow_file(path: Path) -> Json:
    content = parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a workflow; it should hold keys such as `model:` and `corpus:`.")
    return content


def build_workflow(content: Json, overrides: Json) -> Workflow:
    """`overrides` has dotted keys, and beats `content`."""
    # A section left empty in YAML is null.
    content = {key: copy.deepcopy(value) for key, value in content.items() if value is not None or not _keys_at([key])}
    for dotted, value in overrides.items():
        *sections, key = dotted.split(".", 2)
        holder = content
        for section in sections:
            if not isinstance(holder.get(section), dict):
                holder[section] = {"path": holder[section]} if section == "parallel" and holder.get(section) else {}
            holder = holder[section]
        holder[key] = value
    try:
        return Workflow.model_validate(content)
    except ValidationError as error:
        raise InputError(_explain(error)) from error


def _explain(error: ValidationError) -> str:
    problem = min(error.errors(), key=lambda found: (found["type"] != "extra_forbidden", -len(found["loc"])))
    # Pydantic puts list indices and the branches of unions among the keys.
    path = [part for part in problem["loc"] if isinstance(part, str) and "[" not in part and "constrained-" not in part]
    key = ".".join(part for part in path if part != "HubDataset")
    if problem["type"] == "extra_forbidden":
        known = _keys_at(path[:-1])
        close = difflib.get_close_matches(path[-1], known, 1)
        mend = f"did you mean {key.removesuffix(path[-1])}{close[0]}?" if close else f"use one of {', '.join(known)}."
        return f"Unknown workflow key {key}; {mend}"
    if problem["type"] == "missing":
        return f"The workflow has no {key}; set it{' with --model' if key == 'model' else ''}."
    if problem["type"] == "value_error":
        return f"In {key}, {problem['msg'].removeprefix('Value error, ')}."
    if problem["type"] == "model_type":
        return f"{key} is {problem['input']!r}, but it is a section; give it keys such as {key}.{_keys_at(path)[0]}."
    return f"{key} is {problem['input']!r}, but {problem['msg'].replace('Input', 'it').replace('String', 'it')}."


def _keys_at(path: list[str]) -> list[str]:
    section: type[BaseModel] | None = Workflow
    for part in path:
        if section and part != section.__name__:
            field = section.model_fields.get(part)
            section = _section_in(field.annotation) if field else None
    return [field.alias or name for name, field in section.model_fields.items()] if section else []


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)
