"""`tokengraft hypernetwork`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tokengraft.cli.options import OUTPUTS, AsJson, Corpus, Language, Outputs, Settings, parse_settings
from tokengraft.cli.progress import show_step
from tokengraft.cli.terminal import print_json, say, warn
from tokengraft.pipeline.train.spec import plain_score
from tokengraft.tasks.hypernetwork import NAME, train_hypernetwork
from tokengraft.tasks.invocation import Invocation
from tokengraft.tasks.store import Store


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
    """Train a network that gives a model the rows of any tokenizer. It is cached, and resumes."""
    if more and not corpus:
        raise typer.BadParameter(f"Got {more[0]} after MODEL; give text as --corpus.")
    flags = {"language": language, "corpus.train": [*(corpus or ()), *(more or ())] or None}
    given = parse_settings(settings) | {key: value for key, value in flags.items() if value is not None}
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
