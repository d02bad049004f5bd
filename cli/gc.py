"""`gc`: freeing the disk that no run needs."""

import sys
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
    unneeded, kept_bytes = survey(store)
    sizes = {str(folder.relative_to(store.outputs)): size for folder, size in unneeded.items()}
    if not as_json:
        if sizes:
            print_table(("unneeded", "size"), [(name, format_bytes(size)) for name, size in sizes.items()], right=(1,))
        say(f"{format_bytes(sum(sizes.values()))} can go; runs need {format_bytes(kept_bytes)}.")
    asks = sys.stdin.isatty() and not (yes or as_json)
    agreed = bool(sizes) and not dry_run and (not asks or typer.confirm("Remove them?"))
    removed = remove(store, list(unneeded)) if agreed else []
    freed = sum(unneeded[folder] for folder in removed)
    if as_json:
        names = [str(folder.relative_to(store.outputs)) for folder in removed]
        print_json({"unneeded": sizes, "kept_bytes": kept_bytes, "removed": names, "freed_bytes": freed})
    elif removed:
        say(f"Freed {format_bytes(freed)}.")
