"""`report` and `compare`: finished runs as pages, tables and CSV."""

import csv
import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tokengraft.cli.options import OUTPUTS, AsJson, Names, Outputs
from tokengraft.cli.terminal import print_json, print_table, say, short, visible, warn
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.destination import write_file
from tokengraft.tasks.records import find_records
from tokengraft.tasks.report.files import write_comparison
from tokengraft.tasks.store import Store

_FORMULA_STARTS = tuple("=+-@＝＋－＠")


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
    from tokengraft.tasks.report.comparison import compare_runs, table_of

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
        print_json(comparison | written)
        return
    if csv_file == "-":
        sys.stdout.write(_as_csv(comparison))
    else:
        print_table(*table_of(comparison))
    for line in [*(f"Note: {note}" for note in comparison["notes"]), *(f"Wrote {short(p)}." for p in written.values())]:
        warn(line) if csv_file == "-" else say(line)


def _as_csv(comparison: Json) -> str:
    from tokengraft.tasks.report.comparison import as_typed

    def cell(value: Any) -> Any:
        if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
            return value
        # Some spreadsheets cut at semicolons, whatever the quotes say.
        parts = visible(as_typed(value)).split(";")
        return ";".join("'" + part if part.lstrip().lstrip('"').startswith(_FORMULA_STARTS) else part for part in parts)

    rows = []
    for run in comparison["runs"]:
        scores = dict(run["scores"])
        low, high = scores.pop("behind_best_interval", None) or (None, None)
        row = {key: run[key] for key in ("name", "state", "group", "rank")} | run["settings"] | scores
        rows.append(row | {"behind_best_low": low, "behind_best_high": high, "text_sha256": run["text_sha256"]})
    header, text = list(dict.fromkeys(key for row in (max(rows, key=len), *rows) for key in row)), io.StringIO()
    csv.writer(text).writerows([map(cell, header), *([cell(row.get(key)) for key in header] for row in rows)])
    return text.getvalue()
