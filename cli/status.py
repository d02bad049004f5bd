"""`status`: which stages are done, and why the others are not."""

from typing import Annotated

import typer

from tokengraft.cli.options import OUTPUTS, AsJson, Outputs, complete_name
from tokengraft.cli.summary import print_summary
from tokengraft.cli.terminal import print_json, say
from tokengraft.tasks import api
from tokengraft.tasks.store import Store


def status(
    name: Annotated[str | None, typer.Argument(help="A run or sweep; else all.", autocompletion=complete_name)] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Read every file again and check its hash.")] = False,
    outputs: Outputs = OUTPUTS,
    as_json: AsJson = False,
) -> None:
    """Show each stage's state: done, stale, failed, running or pending, and why."""
    store = Store(outputs, verify)
    result = api.status(store, name)
    if as_json:
        print_json(result)
    elif name is not None or result["runs"]:
        print_summary(result)
    else:
        say(f"There are no runs in {store.outputs}.")
