"""The options that commands share."""

from pathlib import Path
from typing import Annotated

import typer

from tokengraft.pipeline.config.workflow import STAGES
from tokengraft.pipeline.system.errors import InputError
from tokengraft.tasks.store.artifacts import SWEEP, Store

OUTPUTS = Path("outputs")


def complete_name(ctx: typer.Context, incomplete: str) -> list[str]:
    try:
        store = Store(Path(ctx.params.get("outputs") or OUTPUTS))
    except InputError:
        return []
    return [name for name in store.names() + store.names(SWEEP) if name.startswith(incomplete)]


def complete_stage(incomplete: str) -> list[str]:
    return [stage for stage in STAGES if stage.startswith(incomplete)]


Outputs = Annotated[Path, typer.Option("--outputs", metavar="DIR", help="Where runs and artifacts are kept.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
RunName = Annotated[str, typer.Argument(metavar="NAME", help="A run's name.", autocompletion=complete_name)]
Names = Annotated[list[str], typer.Argument(metavar="NAME...", help="Runs or sweeps.", autocompletion=complete_name)]
Language = Annotated[str | None, typer.Option(metavar="L", help="A language code, or a label for a domain.")]
Corpus = Annotated[list[str] | None, typer.Option(metavar="PATH", help="A file, folder or glob; repeatable.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any dotted workflow key; repeatable.")
]
