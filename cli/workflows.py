"""Help with writing a workflow: `new`, and `schema` for editors."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from tokengraft.cli.terminal import OUTPUTS, AsJson, Corpus, Language, Outputs, print_json, say, short, visible, warn
from tokengraft.pipeline.config.section import TRUTHS, Section, section_in
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.config.workflow_file import build_workflow, parse_yaml
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, json_bytes

MEANINGS = {
    "model": "a Hub id or a folder",
    "language": "a language code, or a label for a domain",
    "corpus.train": "files, folders, globs or {dataset: OWNER/NAME}; if blank, the language's Wikipedia",
    "corpus.test": "if blank, it is split off from train",
    "corpus.retain": "what the model must not forget; if blank, the model generates some",
    "corpus.retain_share": "the retained text's share of what is learned from",
    "tokenizer.mode": "auto | replace | extend | prune | adopt",
    "tokenizer.vocab_size": "the final size; auto reads it off the compression curve",
    "tokenizer.from": "for adopt: a Hub id or a folder",
    "tokenizer.supertokens": "let tokens span words",
    "init.method": "how the new embeddings start; auto tries several and keeps the best",
    "train.tokens": "the budget in new tokens, such as 100k; 0 skips training; if blank, the run chooses",
    "train.body": "auto | frozen | lora | full: what is trained besides the embeddings and LM head",
    "eval.passages": "how many test passages are scored, or all",
    "eval.control": "also train the source with its own tokenizer",
    "export": "formats that the result must suit, such as [gguf]",
    "seed": "for every random choice",
}
"""Of the keys that `new` writes, in its order."""
_QUANTITY = r"^\s*\+?[0-9.][0-9.,_' \u00a0\u202f]*([eE][+-]?[0-9]+)? ?([kKmMgGtTbB][iIbB]?|%)?\s*$"
_NULL = {"type": "null"}
SCHEMA_FILE = "workflow.schema.json"
_MODEL = "HuggingFaceTB/SmolLM2-135M"
_COMMENT_COLUMN = 34
_HEAD = f"""\
# yaml-language-server: $schema=./{SCHEMA_FILE}
# A tokengraft workflow. Paths are relative to this file, and a key that is left blank keeps its default.
"""
_TAIL = """\
# A sweep makes a run for each combination, and `tokengraft compare` puts them side by side:
# matrix:
#   init.method: [fitted, retok]
#   tokenizer.vocab_size: [4096, 8192]
"""


def new(
    file: Annotated[Path, typer.Argument(help="The file to write; it must not exist.")] = Path("workflow.yaml"),
    model: Annotated[str, typer.Option(metavar="M", help="A Hub id or a folder.")] = _MODEL,
    language: Language = None,
    corpus: Corpus = None,
    outputs: Outputs = OUTPUTS,
    as_json: AsJson = False,
) -> None:
    """Write a commented workflow, and beside it the schema that gives editors completion."""
    file = file.expanduser().absolute()
    file = file if file.suffix or file.is_dir() else file.with_suffix(".yaml")
    if os.path.lexists(file) or file.name == SCHEMA_FILE:
        raise InputError(f"{short(file)} is taken; name a file that does not exist yet.")
    values = build_workflow({"model": model, "language": language, "corpus.train": corpus}, {}).select(*MEANINGS)
    values["model"] = _seen_from(file, model) if Path(model).is_dir() else model
    values["corpus.train"] = [_seen_from(file, path) for path in corpus or []]
    file.parent.mkdir(parents=True, exist_ok=True)
    schema, content = file.with_name(SCHEMA_FILE), json_bytes(workflow_schema())
    if not os.path.lexists(schema):
        schema.write_bytes(content)
    elif not (schema.is_file() and schema.read_bytes() == content):
        warn(f"Note: {short(schema)} is not this release's, and stays as it is; `tokengraft schema` prints today's.")
    with file.open("x", encoding="utf-8") as opened:
        opened.write(_commented(values))
    if as_json:
        print_json({"workflow": str(file), "schema": str(schema)})
        return
    say(f"Wrote {short(file)}. {SCHEMA_FILE}, beside it, is for your editor.")
    first = "Run it with" if language or corpus else "Fill in language or corpus.train, then run"
    say(f"{first} `tokengraft run {shlex.quote(short(file))}`.")


def schema(outputs: Outputs = OUTPUTS, as_json: AsJson = False) -> None:
    """Print the JSON Schema of workflow files, which gives editors completion and checks."""
    print_json(workflow_schema())


def workflow_schema() -> Json:
    """pydantic's, widened to what people may type: `16k`, `yes`, one value for a list, dotted keys.

    Rules that span keys are left to `run`.
    """
    definitions = models_json_schema([(Workflow, "validation")], schema_generator=_AsTyped)[1]["$defs"]
    objects = {section: definitions[section.__name__]["anyOf"][0] for section in Section.__subclasses__()}
    for section, model in objects.items():
        # As patterns, dotted keys are accepted without crowding the suggestions.
        model["patternProperties"] = {_pattern(key): value for key, value in _keys(section) if "." in key}
    for key, meaning in MEANINGS.items():
        outer, _, name = key.rpartition(".")
        objects[Workflow.types_by_key().get(outer, Workflow)]["properties"][name]["description"] = meaning
    del objects[Workflow]["required"]  # --model may give it
    about = {"description": "a run for each combination of these keys' values"}
    objects[Workflow]["properties"]["matrix"] = about | _matrix(dict(_keys(Workflow)))
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "tokengraft workflow"}
    return head | {"allOf": [{"$ref": "#/$defs/Workflow"}], "$defs": definitions}


class _AsTyped(GenerateJsonSchema):
    """Each value as a `Section` takes it. The strict form comes first, where `_keys` points."""

    def int_schema(self, schema: Any) -> Json:
        return _any_of(super().int_schema(schema), {"type": "string", "pattern": _QUANTITY})

    def float_schema(self, schema: Any) -> Json:
        return _any_of(super().float_schema(schema), {"type": "string", "pattern": _QUANTITY})

    def bool_schema(self, schema: Any) -> Json:
        return _any_of(super().bool_schema(schema), _words(list(TRUTHS)))

    def str_schema(self, schema: Any) -> Json:
        return super().str_schema(schema) | ({} if "pattern" in schema else {"type": ["string", "number"]})

    def literal_schema(self, schema: Any) -> Json:
        words = [choice for choice in schema["expected"] if isinstance(choice, str)]
        return _any_of({"enum": schema["expected"]}, _words([*words, *TRUTHS] if True in schema["expected"] else words))

    def nullable_schema(self, schema: Any) -> Json:
        return _any_of(self.generate_inner(schema["schema"]), _words(["none"]))

    def list_schema(self, schema: Any) -> Json:
        item, choices = self.generate_inner(schema["items_schema"]), schema["items_schema"].get("expected")
        joined = [_words(choices, several=True)] if choices else []
        return _any_of({"type": "array", "items": _any_of(item, _NULL)}, item, *joined)

    def model_field_schema(self, schema: Any) -> Json:
        field = super().model_field_schema(schema)
        default = None if "$ref" in field else field.pop("default", None)
        return _any_of(field, _NULL) | ({} if default is None else {"default": default})

    def model_schema(self, schema: Any) -> Json:
        model, short = super().model_schema(schema), schema["cls"].shorthand
        return _any_of(model, model["properties"][short]) if short else _any_of(model)


def _any_of(*forms: Json) -> Json:
    return {"anyOf": list(forms)}


def _words(words: list[str], several: bool = False) -> Json:
    """In any case; `several` may be joined by commas."""
    word = "|".join("".join(f"[{c}{c.upper()}]" if c.isalpha() else re.escape(c) for c in word) for word in words)
    word = rf"\s*({word})\s*"
    return {"type": "string", "pattern": f"^{word}(,{word})*$" if several else f"^{word}$"}


def _keys(section: type[Section]) -> Iterator[tuple[str, Json]]:
    """Each dotted key, with a reference to its values. `_` stands for a name of the user's own."""
    for key, annotation in section.types_by_key().items():
        pointer = f"#/$defs/{section.__name__}/anyOf/0/properties/{key}"
        yield key, {"$ref": pointer}
        if get_origin(annotation) is dict:
            key, annotation = f"{key}._", get_args(annotation)[1]
            yield key, {"$ref": f"{pointer}/anyOf/0/additionalProperties"}
        if get_origin(annotation) is not list and (inner := section_in(annotation)):
            yield from ((f"{key}.{rest}", reference) for rest, reference in _keys(inner))


def _matrix(keys: Json) -> Json:
    def values(key: str) -> Json:
        inside = {other.removeprefix(f"{key}."): keys[other] for other in keys if other.startswith(f"{key}.")}
        nested = [_matrix(inside)] if inside else []
        return _any_of({"type": "array", "items": keys[key], "minItems": 1}, *nested, keys[key])

    return {
        "type": ["object", "null"],
        "properties": {key: values(key) for key in keys if "_" not in key.split(".")},
        "patternProperties": {_pattern(key): values(key) for key in keys if "_" in key.split(".")},
        "additionalProperties": False,
    }


def _pattern(dotted: str) -> str:
    parts = dotted.split(".")
    own_name = ".+" if "overrides" in parts else "[^.]+"  # a token may hold dots
    return "^" + r"\.".join(own_name if part == "_" else part for part in parts) + "$"


def _seen_from(file: Path, path: str) -> str:
    if os.path.isabs(path) or path.startswith("~"):  # noqa: PTH117
        return path
    return os.path.relpath(path, file.parent.resolve())


def _commented(values: Json) -> str:
    lines, open_section = [], ""
    for key, meaning in MEANINGS.items():
        section, _, name = key.rpartition(".")
        if section != open_section:
            lines += ["", f"{section}:"] if section else [""]
            open_section = section
        setting = f"{'  ' if section else ''}{name}: {_typed(values[key])}"
        lines.append(f"{setting.ljust(_COMMENT_COLUMN)}  # {meaning}")
    return "\n".join([_HEAD, *lines, "", _TAIL])


def _typed(value: Any) -> str:
    if value is None or value == []:
        return ""
    if isinstance(value, list):
        return f"[{', '.join(map(_typed, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[\w./][\w./-]*", value) and parse_yaml(value, "A value") == value:
        return value
    return "'" + value.replace("'", "''") + "'" if visible(value) == value else json.dumps(value)
