"""`schema`: the JSON Schema of a workflow file, for editors.

It is the models' own schema, widened to what people may type: `16k`, `yes`, one value for a list, dotted keys.
Rules that span keys are left to `run`.
"""

import re
from typing import Any

from tokengraft.cli.options import OUTPUTS, AsJson, Outputs
from tokengraft.cli.terminal import print_json
from tokengraft.pipeline.catalog import METHODS
from tokengraft.pipeline.config.section import Section
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.json_files import Json

MEANINGS = {
    "model": "a Hub id or a folder",
    "language": "a language code, or a label for a domain",
    "corpus.train": "files, folders, globs or {dataset: OWNER/NAME}; if blank, the language's Wikipedia",
    "corpus.test": "if blank, it is split off from train",
    "corpus.retain": "what the model must not forget; if blank, the model writes some",
    "corpus.retain_share": "the retained text's share of what is learned from",
    "tokenizer.mode": "replace | extend | prune | adopt",
    "tokenizer.vocab_size": "the final size; auto reads it off the compression curve",
    "tokenizer.from": "for adopt: a Hub id or a folder",
    "tokenizer.supertokens": "let tokens span words",
    "init.method": "how the new rows start; auto tries several and keeps the best",
    "train.tokens": "the budget in new tokens, such as 100k; 0 skips training",
    "train.body": "frozen | lora | full: what is trained besides the embeddings and head",
    "eval.passages": "how many test passages are scored, or all",
    "eval.control": "also train the source with its own tokenizer",
    "export": "formats that the result must suit, such as [gguf]",
    "seed": "for every random choice",
}
"""Of the keys that `new` writes, in its order."""
_CHOICES = {"init.method": [*METHODS, "auto"], "init.candidates": list(METHODS)}
_QUANTITY = r"^\s*\+?[0-9.][0-9.,_' \u00a0\u202f]*([eE][+-]?[0-9]+)? ?([kKmMgGtTbB][iIbB]?|%)?\s*$"
_TRUTHS = ["true", "false", "yes", "no", "on", "off"]


def schema(outputs: Outputs = OUTPUTS, as_json: AsJson = False) -> None:
    """Print the JSON Schema of workflow files, which gives editors completion and checks."""
    print_json(workflow_schema())


def workflow_schema() -> Json:
    strict = Workflow.model_json_schema()
    widener = _Widener(strict["$defs"])
    whole = widener.section(strict, "")
    del whole["required"]  # --model may give it
    whole["properties"]["matrix"] = {
        "description": "a run for each combination of these keys' values"
    } | widener.matrix("")
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "tokengraft workflow"}
    return head | whole | {"definitions": widener.definitions}


def _reference(key: str) -> Json:
    return {"$ref": f"#/definitions/{key}"}


def _words(words: list[str], several: bool = False) -> Json:
    """In any case; `several` may be joined by commas."""
    word = "|".join("".join(f"[{c}{c.upper()}]" if c.isalpha() else re.escape(c) for c in word) for word in words)
    word = rf"\s*({word})\s*"
    return {"type": "string", "pattern": f"^{word}(,{word})*$" if several else f"^{word}$"}


class _Widener:
    def __init__(self, models: Json) -> None:
        self.models = models
        self.shorthands = {kind.__name__: kind.shorthand for kind in Section.__subclasses__()}
        self.definitions: Json = {}
        """By dotted key. `_` stands for a name of the user's own, and `-` for an item of a list."""

    def section(self, model: Json, prefix: str) -> Json:
        for name, field in model["properties"].items():
            key = prefix + name
            about = {"description": MEANINGS.get(key), "default": None if "$ref" in field else field.get("default")}
            forms = [*self.forms(field, key), {"type": "null"}]
            self.definitions[key] = {word: value for word, value in about.items() if value is not None} | {
                "anyOf": forms
            }
        return {
            "type": "object",
            "properties": {name: _reference(prefix + name) for name in model["properties"]},
            # As patterns, dotted keys are accepted without crowding the suggestions.
            "patternProperties": {
                _pattern(rest): _reference(prefix + rest) for rest in self.under(prefix) if "." in rest
            },
            "additionalProperties": False,
            "required": model.get("required", []),
        }

    def under(self, prefix: str) -> list[str]:
        inside = [key.removeprefix(prefix) for key in self.definitions if key.startswith(prefix)]
        return [rest for rest in inside if "-" not in rest.split(".")]

    def forms(self, node: Json, key: str) -> list[Json]:
        """Each way in which a value of this strict schema may be typed."""
        if branches := node.get("anyOf") or node.get("oneOf"):
            return [form for branch in branches for form in self.forms(branch, key)]
        if "$ref" in node:
            name = node["$ref"].rpartition("/")[2]
            section, short = self.section(self.models[name], f"{key}."), self.shorthands[name]
            return [section, *([_reference(f"{key}.{short}")] if short else [])]
        kind = node.get("type")
        if kind == "array":
            item = self.forms(node["items"], f"{key}.-")
            joined = [_words(node["items"]["enum"], several=True)] if "enum" in node["items"] else []
            return [{"type": "array", "items": {"anyOf": [*item, {"type": "null"}]}}, *item, *joined]
        if kind == "object":
            self.definitions[f"{key}._"] = {"anyOf": self.forms(node["additionalProperties"], f"{key}._")}
            return [{"type": "object", "additionalProperties": _reference(f"{key}._")}]
        return _scalar_forms(node, key)

    def matrix(self, prefix: str) -> Json:
        def values(rest: str) -> Json:
            one = _reference(prefix + rest)
            nested = [self.matrix(f"{prefix}{rest}.")] if self.under(f"{prefix}{rest}.") else []
            return {"anyOf": [{"type": "array", "items": one, "minItems": 1}, *nested, one]}

        keys = self.under(prefix)
        return {
            "type": ["object", "null"],
            "properties": {rest: values(rest) for rest in keys if "_" not in rest.split(".")},
            "patternProperties": {_pattern(rest): values(rest) for rest in keys if "_" in rest.split(".")},
            "additionalProperties": False,
        }


def _pattern(dotted: str) -> str:
    parts = dotted.split(".")
    own_name = ".+" if "overrides" in parts else "[^.]+"  # a token may hold dots
    return "^" + r"\.".join(own_name if part == "_" else part for part in parts) + "$"


def _scalar_forms(node: Json, key: str) -> list[Json]:
    kind = node.get("type")
    choices: list[Any] = [node["const"]] if "const" in node else node.get("enum", [])
    if choices:
        words = [choice for choice in choices if isinstance(choice, str)]
        return [{"enum": choices}, _words(words + (_TRUTHS if len(words) < len(choices) else []))]
    if known := _CHOICES.get(key.removesuffix(".-")):
        return [{"enum": known}]
    strict = {word: value for word, value in node.items() if word not in ("title", "default", "description")}
    if kind in ("integer", "number"):
        return [strict, {"type": "string", "pattern": _QUANTITY}]
    if kind == "string":
        return [strict] if "pattern" in node else [strict, {"type": "number"}]
    return [strict, _words(_TRUTHS)] if kind == "boolean" else [_words(["none"])]
