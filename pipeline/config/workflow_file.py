"""From a YAML file and dotted overrides to a checked workflow."""

import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError

from tokengraft.pipeline.config.credentials import redact
from tokengraft.pipeline.config.section import Section, section_in
from tokengraft.pipeline.config.typed import alternatives
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.config.yaml_text import LARGEST_BYTES, Key, parse_yaml
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json

_LONGEST_QUOTE = 80


def read_workflow_file(path: Path) -> Json:
    try:
        with path.open("rb") as file:
            content = parse_yaml(file.read(LARGEST_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"The workflow {path} cannot be read ({error.strerror}); check the path.") from error
    if not isinstance(content, dict | None):
        raise InputError(f"{path} is not a workflow; it should hold keys such as `model: NAME`, with the space.")
    return content or {}


def build_workflow(content: Json, overrides: Json) -> Workflow:
    """Both may have dotted keys, and `overrides` beats `content`. Neither is changed."""
    nested = _nested(content, Workflow)
    for dotted, value in overrides.items():
        _put(nested, Workflow, dotted, value, replace=True)
    try:
        return Workflow.model_validate(nested)
    except ValidationError as error:
        # Not chained: pydantic's message quotes the input.
        raise InputError(redact(_explain(error, nested))) from None


def _type_under(annotation: Any, key: str) -> Any:
    """None where the schema has no such key."""
    if section := section_in(annotation):
        return section.types_by_key().get(key)
    return next((get_args(kind)[1] for kind in alternatives(annotation) if get_origin(kind) is dict), None)


def _nested(value: Any, annotation: Any) -> Any:
    """A copy, with shorthands spelled out and dotted keys turned into sections."""
    if section := section_in(annotation):
        value = section.expand_shorthand(value)
    if not isinstance(value, dict):
        return value
    copy: Json = {}
    for key, item in value.items():
        _put(copy, annotation, key if isinstance(key, str) else str(key), item, replace=False)
    return copy


def _put(holder: Json, annotation: Any, key: str, value: Any, replace: bool) -> None:
    first, _, rest = key.partition(".")
    inner = _type_under(annotation, first)
    # In a mapping of the user's own, such as init.overrides, a dot is part of the key.
    if rest and (section_in(inner) or _type_under(inner, rest)):
        first, rest = (key.part(first), key.part(rest)) if isinstance(key, Key) else (first, rest)
        if not isinstance(holder.get(first), dict):
            holder[first] = {}
        _put(holder[first], inner, rest, value, replace)
        return
    value = _nested(value, _type_under(annotation, key))
    if replace or holder.get(key) is None:
        holder.pop(key, None)  # the old key holds the file's line, which errors must no longer name
        holder[key] = value
    elif isinstance(holder[key], dict) and isinstance(value, dict | None):
        for name, item in (value or {}).items():
            _put(holder[key], _type_under(annotation, key), name, item, replace)
    else:
        raise InputError(f"The key {key}{_where(key)} is given twice, once with dots; keep one.")


def _where(key: object) -> str:
    return f" ({key.place})" if isinstance(key, Key) else ""


def _explain(error: ValidationError, content: Json) -> str:
    problems = error.errors()
    problem = min(problems, key=lambda found: (found["type"] != "extra_forbidden", -len(found["loc"])))
    kind = problem["type"]
    path, annotation, where = _follow(problem["loc"], content)
    key = ".".join(path)
    if kind == "extra_forbidden":
        unknown = str(problem["loc"][-1])
        shown = ".".join([*path, unknown])[:_LONGEST_QUOTE]
        return f"Unknown workflow key {shown}{where}; {_nearest(path, unknown, annotation)}"
    if kind == "missing":
        return f"The workflow has no {key}{where}; set it{' with --model' if key == 'model' else ''}."
    if kind == "value_error":
        return f"In {key or 'the workflow'}{where}, {problem['msg'].removeprefix('Value error, ')}."
    given = redact(repr(problem["input"]))
    given = given if len(given) <= _LONGEST_QUOTE else given[:_LONGEST_QUOTE] + "…"
    if kind == "model_type" and (section := section_in(annotation)):
        example = next(iter(section.types_by_key()))
        return f"{key}{where} is {given}, but it is a section; give it keys such as {key}.{example}."
    # Each branch of a union complains on its own.
    rules = [found["msg"] for found in problems if _follow(found["loc"], content)[0] == path]
    rules = [rule.partition(", unable")[0].partition(" should ")[2] or f"be valid ({rule})" for rule in rules]
    return f"{key}{where} is {given}, but it should {', or '.join(dict.fromkeys(rules))}."


def _follow(location: Sequence[str | int], content: Any) -> tuple[list[str], Any, str]:
    """The schema's keys in an error's location, the type that they lead to, and where the last was typed."""
    path, annotation, where = [], Workflow, ""
    for part in location:  # pydantic puts list indices and the branches of unions among the keys
        if isinstance(part, int):
            content = content[part] if isinstance(content, list) and part < len(content) else content
            continue
        if isinstance(content, dict) and part in content:
            where, content = _where(next(key for key in content if key == part)), content[part]
        if inner := _type_under(annotation, part):
            path.append(part)
            annotation = inner
    return path, annotation, where


def _nearest(path: list[str], unknown: str, annotation: Any) -> str:
    """The right spelling in this section, or else the key in the section where it belongs."""
    section = section_in(annotation)
    siblings = list(section.types_by_key()) if section else []
    name = unknown[:_LONGEST_QUOTE].lower().replace("-", "_")
    last = name.rpartition(".")[2]
    everywhere = list(_dotted_keys(Workflow))
    here = [".".join([*path, key]) for key in siblings]

    def like(keys: list[str], word: str, cutoff: float) -> list[str]:
        close = difflib.get_close_matches(word, [key.rpartition(".")[2] for key in keys], 1, cutoff)
        return [key for key in keys if key.rpartition(".")[2] in close]

    found = (
        (difflib.get_close_matches(".".join([*path, name]), everywhere, 1, 0.8) if "." in name else [])
        or like(here, name, 0.8)
        or like(everywhere, last, 0.9)
        or [key for key, short in zip(here, siblings, strict=True) if name == "".join(w[:1] for w in short.split("_"))]
        or like(here, name, 0.6)
    )
    return f"did you mean {' or '.join(found[:3])}?" if found else f"use one of {', '.join(siblings)}."


def _dotted_keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for key, annotation in section.types_by_key().items():
        yield prefix + key
        if inner := section_in(annotation):
            yield from _dotted_keys(inner, f"{prefix}{key}.")
