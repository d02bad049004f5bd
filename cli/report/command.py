"""`report`, and the pages that `run` leaves behind."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tokengraft.cli.options import OUTPUTS, AsJson, Outputs, complete_name
from tokengraft.cli.report.subjects import Subject, find_subjects
from tokengraft.cli.summary import short
from tokengraft.cli.terminal import print_json, say, warn
from tokengraft.pipeline.system.errors import first_line
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.hashing import digest
from tokengraft.tasks.runs import PAGE, run_folder
from tokengraft.tasks.store import Store
from tokengraft.tasks.sweeps import is_sweep

Names = Annotated[list[str], typer.Argument(metavar="NAME...", help="Runs or sweeps.", autocompletion=complete_name)]
_LONGEST_STEM_BYTES = 100


def report(names: Names, outputs: Outputs = OUTPUTS, as_json: AsJson = False) -> None:
    """Write each run's report as one HTML file, and for several runs one more that compares them."""
    store = Store(outputs)
    subjects = find_subjects(store, names)
    pages = {subject.name: str(_write_run(subject)) for subject in subjects if subject.record}
    alone = pages.get(names[0]) if len(subjects) == 1 else None
    main = alone or str(write_comparison(store, names, subjects))
    if as_json:
        print_json({"report": main, "runs": pages})
        return
    for page in dict.fromkeys([*pages.values(), main]):
        say(f"Wrote {short(page)}.")


def write_comparison(store: Store, names: Sequence[str], subjects: list[Subject]) -> Path:
    from tokengraft.cli.report.pages import write_comparison_page

    names = list(dict.fromkeys(names))
    if len(names) == 1 and is_sweep(store, names[0]):
        return write_comparison_page(subjects, names[0], run_folder(store, names[0]) / PAGE)
    stem = "+".join(names)
    if len(os.fsencode(stem)) > _LONGEST_STEM_BYTES:
        stem = f"{len(subjects)}-runs-{digest(names)}"
    return write_comparison_page(subjects, f"{len(subjects)} runs", store.outputs / "reports" / f"{stem}.html")


def _write_run(subject: Subject) -> Path:
    from tokengraft.cli.report.pages import write_run_page

    return write_run_page(subject)


def attach_reports(store: Store, result: Json) -> None:
    """Set `report` in each finished run's description, and in a sweep's. A page that is in place stays."""
    runs = list(result.get("runs", {"": result}).values())
    finished = [run for run in runs if run["state"] == "done"]
    for described in [*finished, result] if finished and "runs" in result else finished:
        name = described["name"]
        page = run_folder(store, name) / PAGE
        try:
            if "runs" not in described:
                if not page.exists():
                    _write_run(find_subjects(store, [name])[0])
            elif not page.exists() or _last_change(store, [name, *result["runs"]]) > page.stat().st_mtime_ns:
                write_comparison(store, [name], find_subjects(store, [name]))
        except Exception as error:  # the model is made, and a page is not worth its exit status
            warn(
                f"Warning: the report of {name} was not written ({first_line(error)}); try `tokengraft report {name}`."
            )
        else:
            described["report"] = str(page)


def _last_change(store: Store, names: list[str]) -> int:
    """Of the records of these runs and sweeps."""
    return max(path.stat().st_mtime_ns for name in names for path in run_folder(store, name).glob("*.json"))
