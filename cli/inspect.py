"""`inspect`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from tokengraft.cli.options import OUTPUTS, AsJson, Outputs, RunName, complete_stage
from tokengraft.cli.summary import print_metrics, short
from tokengraft.cli.terminal import format_bytes, print_json, print_table, say
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.inspection import inspect_stage, inspect_token
from tokengraft.tasks.records import Record
from tokengraft.tasks.step import STAGES
from tokengraft.tasks.store import Store


def inspect(
    name: RunName,
    stage: Annotated[str | None, typer.Argument(help="One stage, in full.", autocompletion=complete_stage)] = None,
    token: Annotated[str | None, typer.Option(metavar="TEXT", help="Show a token's pieces, links and weights.")] = None,
    outputs: Outputs = OUTPUTS,
    as_json: AsJson = False,
) -> None:
    """Show what a run's stages made, or where one token's rows came from."""
    record = Record(Store(outputs), name)
    if token is not None:
        explained = inspect_token(record, token)
        print_json(explained) if as_json else _print_tokens(explained)
        return
    names = [stage] if stage else list(filter(record.has, STAGES))
    stages = {one: inspect_stage(record, one) for one in names}
    if as_json:
        print_json({"name": name, "stage": stage} | stages[stage] if stage else {"name": name, "stages": stages})
        return
    for one, contents in stages.items():
        _print_stage(one, contents, in_full=bool(stage))
    if not stages:
        say(f"No stage of {name} is done yet.")


def _print_stage(stage: str, contents: Json, in_full: bool) -> None:
    report, manifest = contents["report"], contents["manifest"]
    say(f"{stage}  {short(contents['folder'])}", "bold")
    if stage == "eval":
        print_metrics(report)
        for model in ("source", "init", "trained") if in_full else ():
            for sample in report[model].get("samples", []):
                say(f"{model}: {_quoted(sample['prompt'])} → {_quoted(sample['continuation'])}")
    else:
        print_table(("", ""), _flattened(report, "  "))
    for note in manifest["notes"]:
        say(f"Note: {note}")
    if in_full:
        ingredients = manifest["ingredients"]
        say("made from", "bold")
        print_table(("", ""), _flattened(ingredients["settings"] | ingredients["inputs"] | contents["steps"], "  "))
        say("files", "bold")
        files = [(f"  {file}", format_bytes(entry["bytes"])) for file, entry in manifest["files"].items()]
        print_table(("", ""), files, right=(1,))
    say()


def _flattened(section: Json, prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            for i, entry in enumerate(value, 1):
                yield f"{prefix}{key} {i}", ", ".join(f"{name} {_shown(part)}" for name, part in entry.items())
        elif isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _shown(value)


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _print_tokens(explained: Json) -> None:
    if not explained["has_source"]:
        say("The source's tokenizer has changed or gone, so its tokens appear as ids.")
    if len(explained["tokens"]) != 1:
        say(
            f"{_quoted(explained['text'])} is {len(explained['tokens'])} tokens. A word's token may begin with a space."
        )
    for token in explained["tokens"]:
        say(
            f"{_quoted(token['token'])}  id {token['id']}, {'shared with the source' if token['shared'] else 'new'}",
            "bold",
        )
        links = {name: part for name, part in token.items() if name != "pieces" and isinstance(part, list)}
        links |= {f"{side} weights": part for side, part in token["weights"].items()}
        rows = [("  pieces", " ".join(map(_quoted, token["pieces"])))]
        rows += [
            (f"  {name}", ", ".join(f"{_quoted(link['token'])} {link['value']:.2f}" for link in part))
            for name, part in links.items()
            if part
        ]
        print_table(("", ""), rows)
