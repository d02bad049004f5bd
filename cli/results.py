"""The commands that read a finished run: `check`, `eval`, `export`, `report` and `compare`."""

import csv
import io
import math
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from tokengraft.cli.options import OUTPUTS, AsJson, Names, Outputs, RunName
from tokengraft.cli.summary import print_metrics
from tokengraft.cli.terminal import print_json, print_table, say, short, show_step, visible, warn
from tokengraft.pipeline.config.catalog import EXPORTERS
from tokengraft.pipeline.evaluate.checks import Check, check_run, describe_checks, failures, outcome
from tokengraft.pipeline.system.errors import InputError
from tokengraft.tasks.report.comparison import Comparison, as_typed, compare_runs, table_of
from tokengraft.tasks.report.files import write_comparison
from tokengraft.tasks.results import export_run, score_folder
from tokengraft.tasks.runs.building import FAILED
from tokengraft.tasks.runs.records import Record, find_records
from tokengraft.tasks.runs.states import Invocation
from tokengraft.tasks.store.artifacts import Store
from tokengraft.tasks.store.destination import write_file

_QUANTIZATIONS = ", ".join(f"{kind} with {name}" for name, one in EXPORTERS.items() for kind in one.quantizations)
_FORMULA_STARTS = tuple("=+-@＝＋－＠")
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
