"""The commands that plan: `run`, `rerun`, `status`, `gc` and `hypernetwork`."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tokengraft.cli.summary import print_summary
from tokengraft.cli.terminal import (
    OUTPUTS,
    AsJson,
    Corpus,
    Language,
    Outputs,
    RunName,
    Settings,
    complete_name,
    complete_stage,
    print_json,
    print_table,
    say,
    short,
    show_step,
    warn,
)
from tokengraft.pipeline.config.workflow_file import parse_yaml
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.train.spec import plain_score
from tokengraft.tasks import api
from tokengraft.tasks.hypernetwork import NAME, train_hypernetwork
from tokengraft.tasks.plan.request import read_request
from tokengraft.tasks.runs.building import BAD_INPUT, FAILED
from tokengraft.tasks.runs.garbage import remove, survey
from tokengraft.tasks.runs.states import Invocation, RunState, failures_in, format_bytes
from tokengraft.tasks.store.artifacts import Store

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
    overrides = _overrides(settings, {"model": model, "language": language, "corpus.train": corpus or None})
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
            _show_survey(sizes, spared, found.kept_bytes)
        agreed = typer.confirm("Remove them?") if asks else bool(sizes) and not dry_run
    removed = remove(store, list(found.removable)) if agreed else []
    freed = sum(found.removable[folder] for folder in removed)
    if as_json:
        outcome = {"removed": list(map(named, removed)), "freed_bytes": freed}
        print_json({"unneeded": sizes, "spared": spared, "kept_bytes": found.kept_bytes} | outcome)
    elif removed:
        say(f"Freed {format_bytes(freed)}.")


def hypernetwork(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a folder.")],
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="Where to write it.")],
    more: Annotated[list[str] | None, typer.Argument(metavar="", hidden=True)] = None,
    corpus: Corpus = None,
    language: Language = None,
    settings: Settings = None,
    outputs: Outputs = OUTPUTS,
    as_json: AsJson = False,
) -> None:
    """Train a network that gives a model the embeddings of any tokenizer. It is cached, and resumes."""
    if more and not corpus:
        raise typer.BadParameter(f"Got {more[0]} after MODEL; give text as --corpus.")
    given = _overrides(settings, {"language": language, "corpus.train": [*(corpus or ()), *(more or ())] or None})
    with redirect_stdout(sys.stderr):
        result = train_hypernetwork(
            Store(outputs), model, given, out, Invocation(show_step=partial(show_step, NAME, 1))
        )
    if as_json:
        print_json(result)
        return
    for note in result["notes"]:
        warn(f"Note: {note}")
    points = result["validation"]
    measure = "divergence" if "divergence" in points[0] else "bits per byte"
    say(f"Validation: {plain_score(points[0]):.3f} → {min(map(plain_score, points)):.3f} {measure}.")
    say(f"Wrote {result['folder']}{' from the cache' if result['cached'] else ''}. Use it as init.hypernetwork.")


def _overrides(settings: list[str] | None, flags: Json) -> Json:
    """By dotted key: each `--set`, and the flags that were given, which beat them."""
    parsed = {}
    for setting in settings or ():
        key, equals, value = setting.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {setting} is not KEY=VALUE; write it like --set train.tokens=100000.")
        parsed[key.strip()] = parse_yaml(value, f"The value of --set {key}")
    return parsed | {key: value for key, value in flags.items() if value is not None}


def _run_and_print(
    work: Callable[[Invocation], RunState], store: Store, name: str, options: Invocation, as_json: bool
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


def _show_survey(sizes: dict[str, int], spared: dict[str, str], kept_bytes: int) -> None:
    if sizes:
        print_table(("unneeded", "size"), [(name, format_bytes(size)) for name, size in sizes.items()], right=(1,))
    for name, reason in spared.items():
        say(f"No run needs {name}, but {reason}, so it is yours to delete.")
    say(f"{format_bytes(sum(sizes.values()))} can go, and {format_bytes(kept_bytes)} stay.")
