"""From YAML as people type it, and dotted overrides, to a checked workflow; or to a mistake and its line."""

import difflib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import ValidationError

from tokengraft.pipeline.config.section import Section, alternatives, section_in
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.system.errors import InputError, redact
from tokengraft.pipeline.system.files import Json

# Limits that no workflow comes near.
_LARGEST_BYTES = 1_000_000
_DEEPEST = 32
_MOST_VALUES = 100_000
"""With aliases expanded."""

_WORDS = {"": None, "~": None, "null": None, "Null": None, "NULL": None, "true": True, "false": False}
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_PASTED_BLANKS = re.compile(r"^[- \t\u00a0\u3000]*([\w.]+\u00a0*:\u00a0*)?", re.MULTILINE)
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_SINGLE_BACKSLASHES = re.compile(r'"((?:[^"\\\n]*\\(?![\\"]))+[^"\\\n]*)"')
_WINDOWS_PATH = re.compile(r"([A-Za-z]:|\.\.?)\\.*|[^\\].*\\.*\.[A-Za-z]\w{0,7}")
_UNICODE_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}")
_LONGEST_QUOTE = 80


def read_workflow_file(path: Path) -> Json:
    try:
        with path.open("rb") as file:
            content = parse_yaml(file.read(_LARGEST_BYTES + 1), str(path))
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


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """A plain value becomes a number only if nothing of its spelling is lost, so `007`, `1.10` and `no` stay text.

    What they stand for is settled later, by the type of the key that they are given to.
    """
    if len(text) > _LARGEST_BYTES:
        raise InputError(f"{origin} is over {_LARGEST_BYTES // 10**6} MB, too large for a workflow; check the path.")
    try:
        text = text.decode(json.detect_encoding(text)) if isinstance(text, bytes) else text
        documents = [_ValueBuilder(origin).build(node) for node in _compose(_tidied(text))]
    except UnicodeError as error:
        raise InputError(f"{origin} is not UTF-8 text; save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        # An unclosed quotation is only noticed at the end of the file.
        mark = (error.context_mark if "while scanning" in (error.context or "") else None) or error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        cause = redact(str(error.problem))[:200]
        fix = "correct its indentation, or put the value in single quotes" if error.note is None else error.note
        # Not chained: the library's message quotes the line, which may hold a password.
        raise InputError(f"{origin}{line} is not valid YAML ({cause}); {fix}.") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise InputError(f"{origin} holds a character that YAML forbids; remove it.") from None
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise InputError(f"{origin} holds several YAML documents; remove the `---` between them.")
    return documents[0] if documents else None


class _Key(str):
    """A mapping's key that knows where it was typed, however the mapping is later copied or edited."""

    place = ""

    def part(self, name: str) -> "_Key":
        key = _Key(name)
        key.place = self.place
        return key


class _LimitedLoader(yaml.BaseLoader):
    """Stops at the limits while parsing, before a huge or deep file has used up the time or the stack."""

    depth = values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > _DEEPEST:
            raise _problem(f"it is nested more than {_DEEPEST} deep", self.get_mark())
        self.values += 1
        if self.values > _MOST_VALUES:
            raise _problem(f"it holds more than {_MOST_VALUES:,} values", self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _tidied(text: str) -> str:
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    text = _PASTED_BLANKS.sub(lambda blanks: re.sub("[\u00a0\u3000]", " ", blanks[0]), _CODE_FENCE.sub("", text))
    return _SINGLE_BACKSLASHES.sub(_literal_if_path, text) if "\\" in text else text


def _literal_if_path(quoted: re.Match[str]) -> str:
    """In "data\\new.txt", nobody means a line break."""
    inside = quoted[1]
    is_path = len(inside) < 1000 and _WINDOWS_PATH.fullmatch(inside) and not _UNICODE_ESCAPE.search(inside)
    return quoted[0].replace("\\", "\\\\") if is_path else quoted[0]


def _compose(text: str) -> list[yaml.Node]:
    """YAML forbids most tabs. If they are to blame, each stands for one level of indentation, or else 4 or 8 spaces."""
    levels = [len(spaces) for spaces in re.findall(r"^ +(?=\S)", text, re.MULTILINE)]
    widths = dict.fromkeys([min([*levels, 8]), 4, 8]) if "\t" in text else {}
    errors = []
    for width in [None, *widths]:
        try:
            return list(yaml.compose_all(text.expandtabs(width) if width else text, _LimitedLoader))
        except yaml.MarkedYAMLError as error:
            if error.note:  # a limit of ours
                raise
            errors.append(error)
    raise errors[:2][-1]


def _problem(cause: str, mark: Any, fix: str = "simplify it") -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=mark, note=fix)


class _ValueBuilder:
    """Values from PyYAML's nodes. Its own constructors keep no lines, and take the last of a repeated key."""

    def __init__(self, origin: str) -> None:
        self.origin, self.values = origin, 0

    def build(self, node: yaml.Node, depth: int = 1) -> Any:
        # A long text counts as several values, or aliases of it could fill the memory when it is stored.
        self.values += 1 + (len(node.value) // 100 if isinstance(node, yaml.ScalarNode) else 0)
        if self.values > _MOST_VALUES:
            raise _problem(f"it expands to more than {_MOST_VALUES:,} values", node.start_mark)
        if depth > _DEEPEST:
            raise _problem(f"it is nested more than {_DEEPEST} deep, or an alias holds itself", node.start_mark)
        if node.tag not in _TAGS:
            raise _problem(f"the tag {node.tag} is not read", node.start_mark, "remove it, or quote the value")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _plain(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        return self._mapping(node, depth)

    def _mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for name, item in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise _problem("a key is a list or a mapping", name.start_mark, "put it in quotes")
            value = self.build(item, depth + 1)
            if name.value == "<<" and not name.style:
                for defaults in value if isinstance(value, list) else [value]:
                    if not isinstance(defaults, dict):
                        raise _problem("`<<` merges only mappings", name.start_mark, "correct it")
                    merged = defaults | merged
                continue
            if name.value in own:
                raise _problem(f"{name.value} is given twice", name.start_mark, "keep one")
            key = _Key(name.value)
            key.place = f"{self.origin}, line {name.start_mark.line + 1}"
            own[key] = value
        return {key: value for key, value in merged.items() if key not in own} | own


def _plain(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if re.fullmatch(r"0|-?[1-9][0-9]{0,30}", text):
        return int(text)
    if re.fullmatch(r"-?[0-9]+\.[0-9]+", text) and repr(float(text)) == text:
        return float(text)
    # A word processor's quotes.
    return text[1:-1] if len(text) > 2 and text[0] + text[-1] in ("“”", "‘’") else text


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
        first, rest = (key.part(first), key.part(rest)) if isinstance(key, _Key) else (first, rest)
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
    return f" ({key.place})" if isinstance(key, _Key) else ""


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
