"""`new`: a commented workflow to start from."""

import json
import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from tokengraft.cli.options import OUTPUTS, AsJson, Corpus, Language, Outputs
from tokengraft.cli.schema import MEANINGS, workflow_schema
from tokengraft.cli.terminal import print_json, say, short, visible, warn
from tokengraft.pipeline.config.workflow_file import build_workflow, parse_yaml
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json, json_bytes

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
