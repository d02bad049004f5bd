"""Where the pages go, and when a run writes them."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from tokengraft.pipeline.system.errors import first_line
from tokengraft.tasks.runs.records import Record, find_records
from tokengraft.tasks.runs.states import Invocation, RunState, runs_in
from tokengraft.tasks.store.artifacts import PAGE, SWEEP, Store
from tokengraft.tasks.store.ownership import digest

_LONGEST_STEM_BYTES = 100


def write_comparison(store: Store, names: Sequence[str], records: list[Record]) -> Path:
    from tokengraft.tasks.report.pages import write_comparison_page

    names = list(dict.fromkeys(names))
    if len(names) == 1 and names[0] in store.names(SWEEP):
        return write_comparison_page(records, names[0], store.run_folder(names[0]) / PAGE)
    stem = "+".join(names)
    if len(os.fsencode(stem)) > _LONGEST_STEM_BYTES:
        stem = f"{len(records)}-runs-{digest(names)}"
    return write_comparison_page(records, f"{len(records)} runs", store.outputs / "reports" / f"{stem}.html")


def attach_reports(store: Store, result: RunState, invocation: Invocation) -> None:
    """Set `report` in each finished run's description, and in a sweep's. A page that is in place stays."""
    finished = [run for run in runs_in(result) if run["state"] == "done"]
    for described in [*finished, result] if finished and "runs" in result else finished:
        name = described["name"]
        page = store.run_folder(name) / PAGE
        try:
            if "runs" in described:
                if not page.exists() or _last_change(store, [name, *result["runs"]]) > page.stat().st_mtime_ns:
                    write_comparison(store, [name], find_records(store, [name]))
            elif not page.exists():
                from tokengraft.tasks.report.pages import write_run_page

                write_run_page(Record(store, name))
            described["report"] = str(page)
        except Exception as error:  # the model is made, and must not be lost for want of a page
            problem = f"the report of {name} was not written ({first_line(error)})"
            invocation.log(logging.WARNING, f"Warning: {problem}; try {store.command('report', name)}.")


def _last_change(store: Store, names: list[str]) -> int:
    """Of the records of these runs and sweeps."""
    return max(path.stat().st_mtime_ns for name in names for path in store.run_folder(name).glob("*.json"))
