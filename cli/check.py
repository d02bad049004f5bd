"""`check`, the gate for a user's CI, and `eval`, which holds another folder to the same checks."""

import math
import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Annotated

import typer
from rich.text import Text

from tokengraft.cli.errors import FAILED
from tokengraft.cli.options import OUTPUTS, AsJson, Outputs, RunName
from tokengraft.cli.progress import show_step
from tokengraft.cli.summary import print_metrics
from tokengraft.cli.terminal import print_json, print_table, say
from tokengraft.pipeline.evaluate.checks import Check, check_run, describe_checks, failures, outcome
from tokengraft.pipeline.system.errors import InputError
from tokengraft.tasks.invocation import Invocation
from tokengraft.tasks.records import Record
from tokengraft.tasks.rescoring import score_folder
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
    print_metrics(metrics, {"trained": "this folder"})
    say()
    _print_checks(checks)


def _print_checks(checks: list[Check]) -> None:
    rows = [[*one.cells[:-1], Text(one.cells[-1], _COLOURS[one.passed])] for one in checks]
    print_table(("check", "", "figure", "limit", ""), rows, right=(2, 3))
    say()
    for cause in filter(None, (one.cause for one in checks)):
        say(cause)
    say(outcome(checks))
