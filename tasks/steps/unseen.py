"""The step that makes sure that the model of `train.from` was not trained on this run's test text."""

import logging
import os
from itertools import chain
from pathlib import Path

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.tasks.steps.corpus import SPLITS_READ, TextSteps
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Job, Parent, Step
from tokengraft.tasks.store.artifacts import RECORD, Artifact, Manifest, key_for, read_manifest

log = logging.getLogger(__name__)

_EARLIER = "earlier.json"
_TRAIN = "train.parquet"


def unseen_parent(inputs: Inputs, text: TextSteps) -> dict[str, Parent]:
    if not inputs.workflow.train.origin:
        return {}
    parents = text.parents("retain") | {"corpus": Parent(text.corpus, ("train*", "test*"))}
    read = inputs.fingerprint("train.from")
    return {"unseen": Parent(Step("unseen", "train", _check, inputs=read, parents=parents, version=2))}


def _check(job: Job) -> Json:
    """Content alone keeps splits apart, but not a given test, nor text that is cut into documents otherwise."""
    from tokengraft.pipeline.corpus.folder import read_groups
    from tokengraft.pipeline.corpus.overlap import find_copies

    model, test = job.folder("train.from", "weights").resolve(), job.parents["corpus"] / "test.parquet"
    artifacts = _artifacts_near(model, job.run_folder.parents[1])
    keys, is_whole = _splits_behind(read_manifest(model), artifacts)
    earlier = {one.key: one for one in artifacts if one.key in keys and (one.folder / _TRAIN).is_file()}
    # This run's own training text was cleared of the test when it was split.
    own = [_training_hash(read_manifest(folder)) for folder in job.parents.values()]
    files = [one.folder / _TRAIN for one in earlier.values() if _training_hash(one.manifest) not in own]
    if seen := len(find_copies(read_groups(test), lambda: chain.from_iterable(map(read_groups, files)))[0]):
        raise InputError(
            f"train.from was trained on {seen} of this run's test documents; set corpus.test to text that it has not "
            "seen, such as corpus/test.parquet in the folder of its run."
        )
    if not is_whole or len(earlier) < len(keys):
        log.warning(
            "Not all of the text that train.from was trained on is left, so this run's test may hold some of it and "
            "score too well. To be sure, set corpus.test to the test of its run, or to newer text."
        )
    write_json(job.out / _EARLIER, {"splits": keys} | ({} if is_whole else {"has_gaps": True}))
    return {"earlier_splits": len(earlier)}


def _training_hash(manifest: Manifest) -> str:
    return manifest["files"][_TRAIN]["sha256"]


def _artifacts_near(model: Path, outputs: Path) -> list[Artifact]:
    """In our store and the model's, and in runs that were copied with their links followed."""
    # The deepest that a model lies is outputs/runs/NAME/earlier/1/model.
    roots = [outputs, *model.parents[:5]]
    records = [path for root in roots for place in (RECORD, f"runs/*/{RECORD}") for path in root.glob(place)]
    folders = [path for root in roots for path in root.glob("store/*")]
    folders += [path for record in records for place in ("*", "steps/*") for path in record.parent.glob(place)]
    found = (
        (folder, read_manifest(folder))
        for folder in sorted({folder.resolve() for folder in folders if os.access(folder, os.R_OK | os.X_OK)})
    )
    return [
        Artifact(key_for(manifest["ingredients"]), folder, manifest)
        for folder, manifest in found
        if "ingredients" in manifest
    ]


def _splits_behind(model: Manifest, artifacts: list[Artifact]) -> tuple[list[str], bool]:
    """The keys of the splits that a model was trained on, and whether those are all. An export has no manifest."""
    are_found = [bool(model)]

    def parents(child: Manifest, alias: str, kinds: tuple[str, ...], files: tuple[str, ...] = ("*",)) -> list[Artifact]:
        """A manifest knows a parent only by the content of the files that were read."""
        wanted = child["ingredients"]["parents"].get(alias) if "ingredients" in child else None
        found = [one for one in artifacts if one.key.partition("-")[0] in kinds and one.content(files) == wanted]
        are_found.append(bool(found) or not wanted)
        return found

    keys = [
        splits.key
        for tokens in parents(model, "tokens", ("tokens", "sentences"))
        for alias, kinds in (("corpus", ("corpus",)), ("retain", ("retain", "generated")))
        for splits in parents(tokens.manifest, alias, kinds, SPLITS_READ)
    ]
    for checked in parents(model, "unseen", ("unseen",)):
        record = read_json(checked.folder / _EARLIER)
        keys += record.get("splits", [])
        are_found.append("splits" in record and not record.get("has_gaps"))
    return list(dict.fromkeys(keys)), all(are_found)
