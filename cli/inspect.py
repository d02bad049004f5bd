"""`inspect`: what a run's artifacts hold."""

import json
from collections.abc import Iterator
from typing import Annotated

import typer

from tokengraft.cli.options import OUTPUTS, AsJson, Outputs, RunName, complete_stage
from tokengraft.cli.summary import print_metrics
from tokengraft.cli.terminal import print_json, print_table, say, short
from tokengraft.pipeline.config.workflow import STAGES, dotted
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.tasks.runs.records import Record
from tokengraft.tasks.runs.states import format_bytes, format_value
from tokengraft.tasks.steps.init import WEIGHTS
from tokengraft.tasks.store.artifacts import Store

_TERMS_SHOWN = 10


def inspect(
    name: RunName,
    stage: Annotated[str | None, typer.Argument(help="One stage, in full.", autocompletion=complete_stage)] = None,
    token: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Show a token's pieces, alignment and weights.")
    ] = None,
    outputs: Outputs = OUTPUTS,
    as_json: AsJson = False,
) -> None:
    """Show what a run's stages made, or where one token's embeddings came from."""
    record = Record(Store(outputs), name)
    if token is not None:
        explained = _describe_token(record, token)
        print_json(explained) if as_json else _print_tokens(explained)
        return
    names = [stage] if stage else list(filter(record.has, STAGES))
    stages = {one: _describe_stage(record, one) for one in names}
    if as_json:
        print_json({"name": name, "stage": stage} | stages[stage] if stage else {"name": name, "stages": stages})
        return
    for one, contents in stages.items():
        _print_stage(one, contents, in_full=bool(stage))
    if not stages:
        say(f"No stage of {name} is done yet.")


def _describe_stage(record: Record, stage: str) -> Json:
    artifact, steps = record.finished(stage), record.steps_of(stage)
    report = record.read(stage, "metrics.json") or artifact.report
    if "contexts" in steps:
        made = steps["contexts"].report["made_up"]
        report = report | {"terms": [one | {"made_up_contexts": made.get(one["term"], 0)} for one in report["terms"]]}
    return {
        "folder": str(artifact.folder),
        "report": report,
        "manifest": artifact.manifest,
        "steps": {name: str(found.folder) for name, found in steps.items() if found.key != artifact.key},
    }


def _describe_token(record: Record, text: str) -> Json:
    """The target token that `text` spells, or each of the tokens that it splits into."""
    from tokengraft.pipeline.align.explain import explain_tokens
    from tokengraft.pipeline.vocab.alignment import load_alignments
    from tokengraft.pipeline.vocab.files import load_vocabulary

    if not text:
        raise InputError("--token is empty; give a token's text, with its leading space if it has one.")
    target = load_vocabulary(record.finished("tokenizer").folder)
    signals = load_alignments(record.finished("align").folder)
    initialized, folder = record.artifact("init"), record.source_folder()
    weights = load_alignments(initialized.folder / WEIGHTS) if initialized else {}
    source = load_vocabulary(folder) if folder else None
    return {"text": text, "has_source": bool(folder), "tokens": explain_tokens(text, source, target, signals, weights)}


def _print_stage(stage: str, contents: Json, in_full: bool) -> None:
    report, manifest = contents["report"], contents["manifest"]
    say(f"{stage}  {short(contents['folder'])}", "bold")
    if stage == "eval":
        print_metrics(report)
        for model in ("source", "init", "trained") if in_full else ():
            for sample in report[model].get("samples", []):
                say(f"{model}: {_quoted(sample['prompt'])} → {_quoted(sample['continuation'])}")
    else:
        print_table(("", ""), _flattened({key: value for key, value in report.items() if key != "terms"}))
        if terms := report.get("terms"):
            shown = terms if in_full else terms[:_TERMS_SHOWN]
            header = [key.replace("_", " ") for key in terms[0]]
            print_table(header, [["" if cell is None else str(cell) for cell in one.values()] for one in shown])
            if len(shown) < len(terms):
                say(f"Name the stage to see all {len(terms)} terms.")
    for note in manifest["notes"]:
        say(f"Note: {note}")
    if in_full:
        ingredients = manifest["ingredients"]
        say("made from", "bold")
        print_table(("", ""), _flattened(ingredients["settings"] | ingredients["inputs"] | contents["steps"]))
        say("files", "bold")
        files = [(f"  {file}", format_bytes(entry["bytes"])) for file, entry in manifest["files"].items()]
        print_table(("", ""), files, right=(1,))
    say()


def _flattened(section: Json) -> Iterator[tuple[str, str]]:
    for key, value in dotted(section, "  ").items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            for i, entry in enumerate(value, 1):
                yield f"{key} {i}", ", ".join(f"{name} {_shown(part)}" for name, part in entry.items())
        else:
            yield key, _shown(value)


def _shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else format_value(value)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _print_tokens(explained: Json) -> None:
    from tokengraft.tasks.report.tokens import WEIGHT_TITLES

    if not explained["has_source"]:
        say("The source's tokenizer has changed or gone, so its tokens appear as ids.")
    if (count := len(explained["tokens"])) != 1:
        say(f"{_quoted(explained['text'])} is {count} tokens. A word's token may begin with a space.")
    for token in explained["tokens"]:
        kind = "shared with the source" if token["shared"] else "new"
        say(f"{_quoted(token['token'])}  id {token['id']}, {kind}", "bold")
        aligned = {name: part for name, part in token.items() if name != "pieces" and isinstance(part, list)}
        aligned |= {WEIGHT_TITLES[side]: part for side, part in token["weights"].items()}
        rows = [("  pieces", " ".join(map(_quoted, token["pieces"])))]
        rows += [
            (f"  {name}", ", ".join(f"{_quoted(one['token'])} {one['value']:.2f}" for one in part))
            for name, part in aligned.items()
            if part
        ]
        print_table(("", ""), rows)
