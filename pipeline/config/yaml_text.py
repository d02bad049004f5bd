"""YAML as people type it, within limits that no workflow comes near."""

import json
import re
from typing import Any

import yaml

from tokengraft.pipeline.config.credentials import redact
from tokengraft.pipeline.system.errors import InputError

LARGEST_BYTES = 1_000_000
DEEPEST = 32
MOST_VALUES = 100_000
"""With aliases expanded."""

_WORDS = {"": None, "~": None, "null": None, "Null": None, "NULL": None, "true": True, "false": False}
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_PASTED_BLANKS = re.compile(r"^[- \t\u00a0\u3000]*([\w.]+\u00a0*:\u00a0*)?", re.MULTILINE)
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_SINGLE_BACKSLASHES = re.compile(r'"((?:[^"\\\n]*\\(?![\\"]))+[^"\\\n]*)"')
_WINDOWS_PATH = re.compile(r"([A-Za-z]:|\.\.?)\\.*|[^\\].*\\.*\.[A-Za-z]\w{0,7}")
_UNICODE_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}")


class Key(str):
    """A mapping's key that knows where it was typed, however the mapping is later copied or edited."""

    place = ""

    def part(self, name: str) -> "Key":
        key = Key(name)
        key.place = self.place
        return key


class _Composer(yaml.BaseLoader):
    """Stops at the limits while parsing, before a huge or deep file has used up the time or the stack."""

    depth = values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > DEEPEST:
            raise _problem(f"it is nested more than {DEEPEST} deep", self.get_mark())
        self.values += 1
        if self.values > MOST_VALUES:
            raise _problem(f"it holds more than {MOST_VALUES:,} values", self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """A plain value becomes a number only if nothing of its spelling is lost, so `007`, `1.10` and `no` stay text.

    What they stand for is settled later, by the type of the key that they are given to.
    """
    if len(text) > LARGEST_BYTES:
        raise InputError(f"{origin} is over {LARGEST_BYTES // 10**6} MB, too large for a workflow; check the path.")
    try:
        text = text.decode(json.detect_encoding(text)) if isinstance(text, bytes) else text
        documents = [_Builder(origin).build(node) for node in _compose(_tidied(text))]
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
            return list(yaml.compose_all(text.expandtabs(width) if width else text, _Composer))
        except yaml.MarkedYAMLError as error:
            if error.note:  # a limit of ours
                raise
            errors.append(error)
    raise errors[:2][-1]


def _problem(cause: str, mark: Any, fix: str = "simplify it") -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=mark, note=fix)


class _Builder:
    """Values from PyYAML's nodes. Its own constructors keep no lines, and take the last of a repeated key."""

    def __init__(self, origin: str) -> None:
        self.origin, self.values = origin, 0

    def build(self, node: yaml.Node, depth: int = 1) -> Any:
        # A long text counts as several values, or aliases of it could fill the memory when it is stored.
        self.values += 1 + (len(node.value) // 100 if isinstance(node, yaml.ScalarNode) else 0)
        if self.values > MOST_VALUES:
            raise _problem(f"it expands to more than {MOST_VALUES:,} values", node.start_mark)
        if depth > DEEPEST:
            raise _problem(f"it is nested more than {DEEPEST} deep, or an alias holds itself", node.start_mark)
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
            key = Key(name.value)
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
