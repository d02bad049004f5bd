"""results.json, which holds every measured table. Run as a script, it writes them into the README and the docs,
and draws docs/budget.png.

A page places a table between two comments, and may pick its rows and columns:

    <!-- table: extend; rows: granite-de | granite-ja; columns: Tokens saved | Bits per byte -->
    <!-- end -->
"""

import json
import os
import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypedDict

import psutil
from filelock import FileLock

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results.json"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_PLACE = re.compile(r"^(<!-- table: ([^\n]*) -->\n).*?^(<!-- end -->)", re.MULTILINE | re.DOTALL)

Cells = Sequence[str | int | float]


class Row(TypedDict):
    cells: list[str]
    """The first names the row."""
    commit: str
    hardware: str


class Table(TypedDict):
    command: str
    header: list[str]
    rows: list[Row]


def _git(*words: str) -> str:
    return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True).stdout.strip()


_CODE = ("cli", "pipeline", "tasks", "benchmarks/*.py")
COMMIT = _git("log", "-1", "--format=%h", "--", *_CODE) + "-dirty" * bool(_git("status", "--short", "--", *_CODE))
"""The last to change the code. It is asked on import, since work may go on in the checkout while a benchmark runs."""


def hardware(precision: str, gpu: str | None = None) -> str:
    """`gpu` is the name of the one that did the work."""
    if gpu:
        return f"{gpu}, {precision}"
    cpu_info = Path("/proc/cpuinfo")
    named = cpu_info.exists() and re.search(r"model name\s*: (.*)", cpu_info.read_text())
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()
    cores = min(allowed, int(os.environ.get("OMP_NUM_THREADS", allowed)))
    return f"{named[1] if named else platform.machine()}, {cores} core{'s' * (cores > 1)}, {precision}"


def record(
    name: str, header: Sequence[str], rows: Iterable[Cells], *, command: str, hardware: str, among: Sequence[str] = ()
) -> None:
    """Store and print a table, in place of what was stored under its name.

    To measure rows one at a time, name all of the table's rows, in order, in `among`. Those that are not given stay.
    """
    measured = [Row(cells=list(map(_cell, cells)), commit=COMMIT, hardware=hardware) for cells in rows]
    if any(len(row["cells"]) != len(header) for row in measured):
        raise ValueError(f"Each row of {name} needs a cell for each of {header}, but they are {measured}.")
    with FileLock(RESULTS.with_suffix(".lock")):  # rows may be measured side by side
        tables = load()
        if among:
            stored = tables[name]["rows"] if name in tables and tables[name]["header"] == list(header) else []
            by_name = {row["cells"][0]: row for row in (*stored, *measured)}
            measured = [by_name[one] for one in among if one in by_name]
        tables[name] = Table(command=command, header=list(header), rows=measured)
        RESULTS.write_text(json.dumps(dict(sorted(tables.items())), indent=1, ensure_ascii=False) + "\n", "utf-8")
    print(f"\n{markdown(tables[name])}", flush=True)


def _cell(value: str | int | float) -> str:
    return f"{value:.3f}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else value


def load() -> dict[str, Table]:
    return json.loads(RESULTS.read_text("utf-8")) if RESULTS.exists() else {}


def grid(header: Sequence[str], rows: Iterable[Cells]) -> str:
    lines = (f"| {' | '.join(map(_cell, cells))} |\n" for cells in (header, ["---"] * len(header), *rows))
    return "".join(lines)


def markdown(table: Table, rows: Sequence[str] = (), columns: Sequence[str] = ()) -> str:
    """With a caption that says how, where and on what code it was measured."""
    by_name = {row["cells"][0]: row for row in table["rows"]}
    shown = [by_name[name] for name in rows] or table["rows"]
    places = [0, *map(table["header"].index, columns)] if columns else range(len(table["header"]))
    machines: dict[str, list[str]] = {}
    for row in shown:
        machines.setdefault(row["hardware"], []).append(row["cells"][0])
    where = "; ".join(f"{one} ({', '.join(names)})" if len(machines) > 1 else one for one, names in machines.items())
    commits = ", ".join(dict.fromkeys(row["commit"] for row in shown))
    header, *body = ([cells[i] for i in places] for cells in (table["header"], *(row["cells"] for row in shown)))
    return f"{grid(header, body)}\n<sub>`{table['command']}` at {commits}, on {where}.</sub>\n"


def with_tables(page: str) -> str:
    def filled(place: re.Match[str]) -> str:
        name, *options = place[2].split("; ")
        picked = {key: names.split(" | ") for key, names in (option.split(": ", 1) for option in options)}
        try:
            return f"{place[1]}\n{markdown(load()[name], **picked)}\n{place[3]}"
        except (KeyError, ValueError) as missing:
            raise SystemExit(f"{place[1].strip()} asks for what {RESULTS.name} lacks: {missing}") from None

    return _PLACE.sub(filled, page)


if __name__ == "__main__":
    if budget := load().get("budget"):
        from plot import draw_budget

        draw_budget([row["cells"] for row in budget["rows"]], ROOT / "docs/budget.png")
    for path in PAGES:
        path.write_text(with_tables(path.read_text("utf-8")), "utf-8")
