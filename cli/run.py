"""`run` and `rerun`."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from tokengraft.cli.errors import BAD_INPUT, FAILED
from tokengraft.cli.options import (
    OUTPUTS,
    AsJson,
    Corpus,
    Language,
    Outputs,
    RunName,
    Settings,
    complete_stage,
    parse_settings,
)
from tokengraft.cli.progress import show_step
from tokengraft.cli.summary import print_summary
from tokengraft.cli.terminal import print_json, say, short, warn
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks import api
from tokengraft.tasks.invocation import Invocation
from tokengraft.tasks.request import read_request
from tokengraft.tasks.states import failures_in
from tokengraft.tasks.store import Store

Until = Annotated[
    str | None, typer.Option(metavar="STAGE", help="Stop after this stage.", autocompletion=complete_stage)
]
Force = Annotated[
    list[str] | None,
    typer.Option(metavar="STAGE", help="Build this stage again even if it is cached.", autocompletion=complete_stage),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would run and why, and change nothing.")]
Workers = Annotated[int, typer.Option(metavar="N", help="Steps to run at once; they share the cores and GPUs.")]
Scheduler = Annotated[str | None, typer.Option(metavar="URL", help="A central luigid, to share work among machines.")]


def run(
    workflow: Annotated[str | None, typer.Argument(help="A workflow file, or the name of a shipped recipe.")] = None,
    model: Annotated[str | None, typer.Option(metavar="M", help="A Hub id or a folder.")] = None,
    language: Language = None,
    corpus: Corpus = None,
    settings: Settings = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="The run's name.")] = None,
    until: Until = None,
    force: Force = None,
    dry_run: DryRun = False,
    workers: Workers = 1,
    scheduler: Scheduler = None,
    outputs: Outputs = OUTPUTS,
    as_json: AsJson = False,
) -> None:
    """Run a workflow. Stages that are cached are not run again."""
    flags = {"model": model, "language": language, "corpus.train": corpus or None}
    overrides = parse_settings(settings) | {key: v for key, v in flags.items() if v is not None}
    request, store = read_request(workflow, overrides, name), Store(outputs)
    invocation = Invocation(until, force or (), dry_run, workers, scheduler)
    _run_and_print(partial(api.start, store, request), store, request.name, invocation, as_json)


def rerun(
    name: RunName,
    until: Until = None,
    force: Force = None,
    dry_run: DryRun = False,
    workers: Workers = 1,
    scheduler: Scheduler = None,
    outputs: Outputs = OUTPUTS,
    as_json: AsJson = False,
) -> None:
    """Redo what failed, is missing or is stale in a stored run."""
    store, invocation = Store(outputs), Invocation(until, force or (), dry_run, workers, scheduler)
    _run_and_print(partial(api.rerun, store, name), store, name, invocation, as_json)


def _run_and_print(
    work: Callable[[Invocation], Json], store: Store, name: str, options: Invocation, as_json: bool
) -> None:
    shown = replace(options, show_step=partial(show_step, name, options.workers), log=lambda _, text: warn(text))
    with redirect_stdout(sys.stderr):  # whatever a library prints must not end up in the JSON
        result = work(shown)
    if as_json:
        print_json(result)
    else:
        print_summary(result)
        if "runs" in result and "report" in result:
            say(f"Report: {short(result['report'])}")
    if not (failures := failures_in(result, options)):
        return
    for run_name, stage, failure in failures:
        if failure["bad_input"]:
            warn(f"Error{f' in {run_name}' if 'runs' in result else ''}: {failure['error']}")
        else:
            log = store.runs / run_name / "logs" / f"{stage}.log"
            warn(f"Error: stage {stage} of {run_name} failed. {failure['error']}")
            warn(f"Its log is {log}. {store.command('rerun', name)} goes on from there.")
    raise typer.Exit(BAD_INPUT if "runs" not in result and failures[0][2]["bad_input"] else FAILED)
