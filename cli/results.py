"""The commands that read a finished run: `check`, `eval`, `export`, `report`, `compare` and `inspect`."""

import csv
import io
import json
import math
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from tokengraft.cli.summary import print_metrics
from tokengraft.cli.terminal import (
    OUTPUTS,
    AsJson,
    Names,
    Outputs,
    RunName,
    complete_stage,
    print_json,
    print_table,
    say,
    short,
    show_step,
    visible,
    warn,
)
from tokengraft.pipeline.config.catalog import EXPORTERS
from tokengraft.pipeline.config.workflow import STAGES, dotted
from tokengraft.pipeline.evaluate.checks import Check, check_run, describe_checks, failures, outcome
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.tasks.report.comparison import Comparison, as_typed, compare_runs, table_of
from tokengraft.tasks.report.files import write_comparison
from tokengraft.tasks.results import export_run, score_folder
from tokengraft.tasks.runs.building import FAILED
from tokengraft.tasks.runs.records import Record, find_records
from tokengraft.tasks.runs.states import Invocation, format_bytes, format_value
from tokengraft.tasks.steps.init import WEIGHTS
from tokengraft.tasks.store.artifacts import Store
from tokengraft.tasks.store.destination import write_file

_QUANTIZATIONS = ", ".join(f"{kind} with {name}" for name, one in EXPORTERS.items() for kind in one.quantizations)
_FORMULA_STARTS = tuple("=+-@＝＋－＠")
_TERMS_SHOWN = 10
_COLOURS = {True: "green", False: "red", None: "dim"}


def check(
    name: RunName,
    max_loss: Annotated[float | None, typer.Option(metavar="SHARE", help="The most loss that passes, as 0.05.")] = None,
    min_saved: Annotated[
        float | None, typer.Option(metavar="SHARE", help="The least share of tokens saved that passes, as 0.2.")
    ] = None,
    outputs: Outputs = OUTPUTS,
    as_json: AsJson = False,
) -> None:
    """Hold a finished run's figures against their limits. Exits 0 if it passes every check, and 1 if not."""
    for flag, share in (("--max-loss", max_loss), ("--min-saved", min_saved)):
        if share is not None and not (math.isfinite(share) and share <= 1):
            raise InputError(f"{flag} is {share:g}; give a share, such as 0.05 for 5%.")
    run = Record(Store(outputs), name)
    for stage in ("train", "eval"):  # scores do not vouch for a model that has been damaged since
        run.finished(stage)
    checks = check_run(run.metrics, run.workflow, max_loss, min_saved)
    print_json({"name": name} | describe_checks(checks)) if as_json else _print_checks(checks)
    if failures(checks):
        raise typer.Exit(FAILED)


def evaluate(
    name: RunName,
    folder: Annotated[str, typer.Argument(help="A model with the run's tokenizer, such as its fine-tune.")],
    outputs: Outputs = OUTPUTS,
    as_json: AsJson = False,
) -> None:
    """Score another folder as the run's result was scored: on the same text, against the same source and checks."""
    run = Record(Store(outputs), name)
    with redirect_stdout(sys.stderr):
        metrics = score_folder(run, folder, Invocation(show_step=partial(show_step, name, 1)))
    checks = check_run(metrics, run.workflow)
    if as_json:
        scores = {"metrics": metrics["trained"], "source": metrics["source"]}
        print_json({"name": name, "folder": folder} | scores | describe_checks(checks))
        return
    print_metrics(metrics, "this folder")
    say()
    _print_checks(checks)


def export(
    name: RunName,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    format_name: Annotated[str, typer.Option("--format", metavar="|".join(EXPORTERS), help="What to write.")] = "hf",
    sibling: Annotated[
        str | None, typer.Option(metavar="M", help="Export this fine-tune of the source, with the run's vocabulary.")
    ] = None,
    adapter: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Add this PEFT adapter of the source, made to fit the result.")
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(metavar="TYPE", help=f"Store the matrices in fewer bits: {_QUANTIZATIONS}.")
    ] = None,
    outputs: Outputs = OUTPUTS,
    as_json: AsJson = False,
) -> None:
    """Write a run's model to a self-contained folder, with a model card."""
    with redirect_stdout(sys.stderr):
        # Hashed afresh, since a failing disk changes bytes and not times.
        run = Record(Store(outputs, verify=True), name)
        result = export_run(run, folder, format_name, sibling, adapter, quantize)
    if result["training_is_unfinished"]:
        warn(f"Note: {name} has not been trained yet, so this is its initialized model.")
    if not result["has_source"]:
        warn("Note: the source has changed or gone, so the folder lacks its licence; add that before you share it.")
    for caution in result["cautions"]:
        warn(f"Note: {caution}")
    if (tried := result.get("onnx")) and not as_json:
        say(f"In ONNX Runtime, the least cosine to PyTorch is {tried['cosine']:.5f}, where {tried['limit']} passes.")
    print_json(result) if as_json else say(f"Wrote {short(result['folder'])}.")


def report(names: Names, outputs: Outputs = OUTPUTS, as_json: AsJson = False) -> None:
    """Write each run's report as one HTML file, and for several runs one more that compares them."""
    from tokengraft.tasks.report.pages import write_run_page

    store = Store(outputs)
    records = find_records(store, names)
    pages = {record.name: str(write_run_page(record)) for record in records if not record.unbegun}
    alone = pages.get(names[0]) if len(records) == 1 else None
    main = alone or str(write_comparison(store, names, records))
    if as_json:
        print_json({"report": main, "runs": pages})
        return
    for page in dict.fromkeys([*pages.values(), main]):
        say(f"Wrote {short(page)}.")


def compare(
    names: Names,
    csv_file: Annotated[
        str | None, typer.Option("--csv", metavar="FILE", help="Write the table as CSV; - is standard output.")
    ] = None,
    as_page: Annotated[bool, typer.Option("--report", help="Write the comparison as an HTML file.")] = False,
    outputs: Outputs = OUTPUTS,
    as_json: AsJson = False,
) -> None:
    """Put runs side by side, with only the settings that differ. Only scores taken on the same text are ranked."""
    if csv_file == "-" and as_json:
        raise InputError("--csv - and --json both want standard output; give --csv a file.")
    store = Store(outputs)
    records = find_records(store, names)
    comparison = compare_runs(records)
    written = {"report": str(write_comparison(store, names, records))} if as_page else {}
    if csv_file not in (None, "-"):
        # Without the mark, Excel reads UTF-8 as the local code page.
        written["csv"] = str(write_file(store, Path(str(csv_file)), _as_csv(comparison).encode("utf-8-sig")))
    if as_json:
        print_json({**comparison, **written})
        return
    if csv_file == "-":
        sys.stdout.write(_as_csv(comparison))
    else:
        print_table(*table_of(comparison))
    for line in [*(f"Note: {note}" for note in comparison["notes"]), *(f"Wrote {short(p)}." for p in written.values())]:
        warn(line) if csv_file == "-" else say(line)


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


def _print_checks(checks: list[Check]) -> None:
    rows = [[*one.cells[:-1], Text(one.cells[-1], _COLOURS[one.passed])] for one in checks]
    print_table(("check", "", "figure", "limit", ""), rows, right=(2, 3))
    say()
    for cause in filter(None, (one.cause for one in checks)):
        say(cause)
    say(outcome(checks))


def _as_csv(comparison: Comparison) -> str:
    def cell(value: object) -> object:
        if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
            return value
        # Some spreadsheets cut at semicolons, whatever the quotes say.
        parts = visible(as_typed(value)).split(";")
        return ";".join("'" + part if part.lstrip().lstrip('"').startswith(_FORMULA_STARTS) else part for part in parts)

    rows = []
    for run in comparison["runs"]:
        scores = dict(run["scores"])
        low, high = scores.pop("behind_best_interval", None) or (None, None)
        row = {key: run.get(key) for key in ("name", "state", "group", "rank")} | run["settings"] | scores
        rows.append(row | {"behind_best_low": low, "behind_best_high": high, "text_sha256": run["text_sha256"]})
    header, text = list(dict.fromkeys(key for row in (max(rows, key=len), *rows) for key in row)), io.StringIO()
    csv.writer(text).writerows([map(cell, header), *([cell(row.get(key)) for key in header] for row in rows)])
    return text.getvalue()


def _describe_stage(record: Record, stage: str) -> Json:
    artifact, steps = record.finished(stage), record.steps_of(stage)
    report = record.read(stage, "metrics.json") or artifact.report
    if "contexts" in steps:
        made = steps["contexts"].report["made_up"]
        report = report | {"terms": [one | {"made_up_contexts": made.get(one["term"], 0)} for one in report["terms"]]}
    if "validation" in steps:
        retries = [{"because": line} for line in record.outcome.inputs.retries.reasons]
        report = report | {"against_the_source": steps["validation"].report["says"], "retries": retries}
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
