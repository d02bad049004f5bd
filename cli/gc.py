"""`gc`: freeing the disk that no run needs."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from tokengraft.cli.options import OUTPUTS, AsJson, Outputs
from tokengraft.cli.terminal import print_json, print_table, say
from tokengraft.tasks.formatting import format_bytes
from tokengraft.tasks.garbage import remove, survey
from tokengraft.tasks.store import Store


def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the sizes.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask; it asks only on a terminal.")] = False,
    outputs: Outputs = OUTPUTS,
    as_json: AsJson = False,
) -> None:
    """Remove the artifacts that no run needs. To let a run's artifacts go, first delete its folder."""
    store = Store(outputs)
    found = survey(store)

    def named(folder: Path) -> str:
        return str(folder.relative_to(store.outputs))

    sizes = {named(folder): size for folder, size in found.removable.items()}
    spared = {named(folder): reason for folder, reason in found.spared.items()}
    asks = bool(sizes) and sys.stdin.isatty() and not (yes or dry_run)
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        if asks or not as_json:
            _show(sizes, spared, found.kept_bytes)
        agreed = typer.confirm("Remove them?") if asks else bool(sizes) and not dry_run
    removed = remove(store, list(found.removable)) if agreed else []
    freed = sum(found.removable[folder] for folder in removed)
    if as_json:
        outcome = {"removed": list(map(named, removed)), "freed_bytes": freed}
        print_json({"unneeded": sizes, "spared": spared, "kept_bytes": found.kept_bytes} | outcome)
    elif removed:
        say(f"Freed {format_bytes(freed)}.")


def _show(sizes: dict[str, int], spared: dict[str, str], kept_bytes: int) -> None:
    if sizes:
        print_table(("unneeded", "size"), [(name, format_bytes(size)) for name, size in sizes.items()], right=(1,))
    for name, reason in spared.items():
        say(f"No run needs {name}, but {reason}, so it is yours to delete.")
    say(f"{format_bytes(sum(sizes.values()))} can go, and {format_bytes(kept_bytes)} stay.")
