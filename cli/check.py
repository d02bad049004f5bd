"""`check`: the gate for a user's CI."""

import math
from typing import Annotated

import typer
from rich.text import Text

from tokengraft.cli.errors import FAILED
from tokengraft.cli.options import OUTPUTS, AsJson, Outputs, RunName
from tokengraft.cli.terminal import print_json, print_table, say
from tokengraft.pipeline.system.errors import InputError
from tokengraft.tasks.records import Record
from tokengraft.tasks.report.checks import check_run, outcome
from tokengraft.tasks.store import Store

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
    if max_loss is not None and not (math.isfinite(max_loss) and max_loss <= 1):
        raise InputError(f"--max-loss is {max_loss:g}; give a share, such as 0.05 for 5%.")
    if min_saved is not None and not (math.isfinite(min_saved) and min_saved <= 1):
        raise InputError(f"--min-saved is {min_saved:g}; give a share, such as 0.2 for 20%.")
    run = Record(Store(outputs), name)
    for stage in ("train", "eval"):  # scores do not vouch for a model that has been damaged since
        run.finished(stage)
    checks = check_run(run.metrics, run.workflow, max_loss, min_saved)
    passed = not any(one.passed is False for one in checks)
    if as_json:
        fields = ("name", "title", "figure", "bound", "limit", "passed")
        listed = [{key: getattr(one, key) for key in fields} for one in checks]
        print_json({"name": name, "passed": passed, "verdict": outcome(checks), "checks": listed})
    else:
        rows = [[*one.cells[:-1], Text(one.cells[-1], _COLOURS[one.passed])] for one in checks]
        print_table(("check", "", "figure", "limit", ""), rows, right=(2, 3))
        say()
        say(outcome(checks))
    if not passed:
        raise typer.Exit(FAILED)
