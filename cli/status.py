"""`status`."""

from typing import Annotated

import typer

from tokengraft.cli.options import OUTPUTS, AsJson, Outputs, complete_name
from tokengraft.cli.summary import print_runs, print_summary
from tokengraft.cli.terminal import print_json, say
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks import api
from tokengraft.tasks.runs import run_names
from tokengraft.tasks.states import describe_refusal
from tokengraft.tasks.store import Store


def status(
    name: Annotated[str | None, typer.Argument(help="A run or sweep; else all.", autocompletion=complete_name)] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Read every file again and check its hash.")] = False,
    outputs: Outputs = OUTPUTS,
    as_json: AsJson = False,
) -> None:
    """Show each stage's state: done, stale, failed, running or pending, and why."""
    store = Store(outputs, verify)
    result = api.status(store, name) if name is not None else {"runs": {n: _status(store, n) for n in run_names(store)}}
    store.hashes.save()
    if as_json:
        print_json(result)
    elif name is not None:
        print_summary(result)
    elif result["runs"]:
        print_runs(list(result["runs"].values()))
    else:
        say(f"There are no runs in {store.outputs}.")


def _status(store: Store, name: str) -> Json:
    try:
        return api.status(store, name)
    except InputError as error:
        return describe_refusal(name, str(error))
