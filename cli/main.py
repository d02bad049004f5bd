"""The `tokengraft` command."""

import os
import signal
import sys
from importlib import metadata
from typing import Annotated

import typer

from tokengraft.cli import audit, results, runs, workflows
from tokengraft.cli.terminal import with_exit_statuses
from tokengraft.pipeline.system.hardware import configure_libraries

app = typer.Typer(
    help="Give a pretrained language model a new tokenizer, and keep what it knows.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in (
    runs.run,
    runs.status,
    runs.rerun,
    results.inspect,
    results.check,
    results.report,
    results.compare,
    audit.audit,
    results.export,
    runs.hypernetwork,
    workflows.new,
    workflows.schema,
    runs.gc,
):
    app.command()(with_exit_statuses(command))
app.command("eval")(with_exit_statuses(results.evaluate))


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(metadata.version("tokengraft"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    configure_libraries()


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    for number in (signal.SIGINT, signal.SIGTERM):  # a shell starts background jobs with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="tokengraft")
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
