"""The step that makes sure that the model of `train.from` was not trained on this run's test text."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.stages.corpus import SPLITS_READ, Text
from tokengraft.tasks.step import Job, Need, Step
from tokengraft.tasks.store import MANIFEST, Artifact

_EARLIER = "earlier.json"


def needs(inputs: Inputs, text: Text) -> dict[str, Need]:
    if not inputs.workflow.train.origin:
        return {}
    parents = text.needs("retain") | {"corpus": Need(text.corpus, ("train*", "test*"))}
    return {"unseen": Need(Step("unseen", "train", _check, inputs=inputs.fingerprint("train.from"), parents=parents))}


def _check(job: Job) -> Json:
    """Content alone keeps splits apart, but not a given test, nor text that is cut into documents otherwise."""
    from tokengraft.pipeline.corpus.overlap import find_copies
    from tokengraft.pipeline.corpus.split_files import read_groups

    model, test = job.inputs.folder("train.from", "weights").resolve(), job.parents["corpus"] / "test.parquet"
    named = map(model.with_name, dict.fromkeys(_splits_behind(model)))
    earlier = [folder for folder in named if (folder / MANIFEST).exists()]
    # This run's own training text was cleared of the test when it was split.
    own = list(map(_training_hash, job.parents.values()))
    trained = (read_groups(folder / "train.parquet") for folder in earlier if _training_hash(folder) not in own)
    if seen := len(find_copies(read_groups(test), chain.from_iterable(trained))[0]):
        raise InputError(
            f"train.from was trained on {seen} of this run's test documents; set corpus.test to text that it has not "
            "seen, such as corpus/test.parquet in the folder of its run."
        )
    write_json(job.out / _EARLIER, {"splits": [folder.name for folder in earlier]})
    return {"earlier_splits": len(earlier)}


def _training_hash(splits: Path) -> str:
    return read_json(splits / MANIFEST)["files"]["train.parquet"]["sha256"]


def _splits_behind(model: Path) -> Iterator[str]:
    """The keys of the splits that a model in a store was trained on. Other models have none."""
    for tokens in _parents(model, "tokens", ("tokens", "sentences"), ("*",)):
        for alias in ("corpus", "retain"):
            yield from (folder.name for folder in _parents(tokens, alias, (alias,), SPLITS_READ))
    for checked in _parents(model, "unseen", ("unseen",), ("*",)):
        yield from read_json(checked / _EARLIER)["splits"]


def _parents(child: Path, alias: str, kinds: tuple[str, ...], files: tuple[str, ...]) -> Iterator[Path]:
    """A manifest knows a parent only by the content of the files that were read."""
    if wanted := read_json(child / MANIFEST).get("ingredients", {}).get("parents", {}).get(alias):
        for path in sorted(chain.from_iterable(child.parent.glob(f"{kind}-*/{MANIFEST}") for kind in kinds)):
            if Artifact(path.parent.name, path.parent, read_json(path)).content(files) == wanted:
                yield path.parent
