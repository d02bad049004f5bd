"""`export`: a run's model as a folder of its own."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from tokengraft.cli.options import OUTPUTS, AsJson, Outputs, RunName
from tokengraft.cli.terminal import print_json, say, short, warn
from tokengraft.tasks.exporting import export_run
from tokengraft.tasks.records import Record
from tokengraft.tasks.store import Store


def export(
    name: RunName,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    format_name: Annotated[str, typer.Option("--format", metavar="hf|gguf", help="What to write.")] = "hf",
    sibling: Annotated[
        str | None, typer.Option(metavar="M", help="Export this fine-tune of the source, with the run's vocabulary.")
    ] = None,
    adapter: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Add this PEFT adapter of the source, made to fit the result.")
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(metavar="q8_0", help="With gguf: store the matrices in 8 bits.")
    ] = None,
    outputs: Outputs = OUTPUTS,
    as_json: AsJson = False,
) -> None:
    """Write a run's model to a self-contained folder, with a model card."""
    with redirect_stdout(sys.stderr):
        # Hashed afresh, since a failing disk changes bytes and not times.
        run = Record(Store(outputs, verify=True), name)
        result = export_run(run, folder, format_name, sibling, adapter, quantize)
    if result["training_is_unfinished"]:
        warn(f"Note: {name} has not been trained yet, so this is its initialized model.")
    if not result["has_source"]:
        warn("Note: the source has changed or gone, so the folder lacks its licence; add that before you share it.")
    for caution in result["cautions"]:
        warn(f"Note: {caution}")
    print_json(result) if as_json else say(f"Wrote {short(result['folder'])}.")
