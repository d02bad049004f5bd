"""The `train` stage, and the training of a hypernetwork."""

import logging
import os
import shutil
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from tokengraft.pipeline.config.hypernetwork import WORDS
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.tasks.steps.corpus import (
    SPLITS_READ,
    Text,
    contexts_of,
    source_of,
    start_text_of,
    texts_of,
    weights_of,
)
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Job, Need, Step
from tokengraft.tasks.steps.tokenizer import TOKENIZER, needs_tokenizer
from tokengraft.tasks.store.artifacts import RECORD, REPORT, Artifact, read_manifest
from tokengraft.tasks.store.ownership import digest

if TYPE_CHECKING:
    from tokengraft.pipeline.train.spec import TrainingSpec

log = logging.getLogger(__name__)

# The step that makes sure that the model of `train.from` was not trained on this run's test text.

_EARLIER = "earlier.json"
_TRAIN = "train.parquet"


def _unseen_needs(inputs: Inputs, text: Text) -> dict[str, Need]:
    if not inputs.workflow.train.origin:
        return {}
    parents = text.needs("retain") | {"corpus": Need(text.corpus, ("train*", "test*"))}
    read = inputs.fingerprint("train.from")
    return {"unseen": Need(Step("unseen", "train", _check, version=2, inputs=read, parents=parents))}


def _check(job: Job) -> Json:
    """Content alone keeps splits apart, but not a given test, nor text that is cut into documents otherwise."""
    from tokengraft.pipeline.corpus.folder import read_groups
    from tokengraft.pipeline.corpus.overlap import find_copies

    model, test = job.inputs.folder("train.from", "weights").resolve(), job.parents["corpus"] / "test.parquet"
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


def _training_hash(manifest: Json) -> str:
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
        Artifact(f"{manifest['ingredients']['kind']}-{digest(manifest['ingredients'])}", folder, manifest)
        for folder, manifest in found
        if "ingredients" in manifest
    ]


def _splits_behind(model: Json, artifacts: list[Artifact]) -> tuple[list[str], bool]:
    """The keys of the splits that a model was trained on, and whether those are all. An export has no manifest."""
    are_found = [bool(model)]

    def parents(child: Json, alias: str, kinds: tuple[str, ...], files: tuple[str, ...] = ("*",)) -> list[Artifact]:
        """A manifest knows a parent only by the content of the files that were read."""
        wanted = child.get("ingredients", {}).get("parents", {}).get(alias)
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


# The `train` stage: token files, which every budget up to their size shares, and the training itself.

MODEL = ("*.safetensors*", "config.json", "generation_config.json", *TOKENIZER)
_VERSION = 6
_FEWEST_TOKENS = 1 << 24
_REPLIES = "replies.json"
_TOKENS_PER_REPLY = 512
_MOST_REPLIES = 4096
_PROMPTED_FROM_MB = 8
_TOKENS_PER_MB = 1 << 18
# These change how training is carried out or watched, and not what it learns.
_OPERATIONAL = (
    "train.checkpoint_steps",
    "train.gradient_checkpointing",
    "train.tracker",
    "train.processes",
    "train.strategy",
)
_SHAPE_WINDOWS = ("train.sequence_length", "train.repeated_spans", "train.random_splits", "corpus.retain_share", "seed")
# Their content is among the inputs.
_NAMES = ("train.teacher", "train.from")


def tokens_step(inputs: Inputs, text: Text, target: Step | None, for_hypernetwork: bool = False) -> Step:
    """With no `target`, under the source's own tokenizer."""
    workflow = inputs.workflow
    most = max(_FEWEST_TOKENS, 1 << workflow.train.tokens.bit_length())
    stage = "eval" if not target else "init" if workflow.init.method == "auto" else "train"
    stage = "train" if for_hypernetwork else stage
    if inputs.pin("model").is_task_model:
        settings = {"most_tokens": most} | inputs.select("corpus.retain_share") | weights_of(inputs)
        return Step("sentences", stage, partial(_cut, most), settings=settings, parents=text.needs("corpus", "retain"))
    converses = (
        inputs.pin("model").is_chat and workflow.train.tokens and not (for_hypernetwork or workflow.tokenizer.read_only)
    )
    return Step(
        "tokens" if target else "tokens:control",
        stage,
        partial(_tokenize, most),
        settings={"most_tokens": most} | weights_of(inputs),
        inputs={} if target else inputs.fingerprint("model.tokenizer"),
        parents=text.needs("corpus", "retain")
        | (needs_tokenizer(target) if target else {})
        | ({"replies": Need(_replies_step(inputs, text, stage))} if converses else {}),
    )


def _replies_step(inputs: Inputs, text: Text, stage: str) -> Step:
    # In powers of two, so that budgets near each other share them.
    count = min(_MOST_REPLIES, max(3, (1 << (inputs.workflow.train.tokens - 1).bit_length()) // _TOKENS_PER_REPLY))
    short = inputs.workflow.tokenizer.mode in ("replace", "adopt")
    count *= 4 if short else 1  # twice as many windows are chats, and half of the replies do not end in time
    return Step(
        "replies",
        stage,
        partial(_reply, count, short),
        version=2,
        settings={"count": count, "short": short} | inputs.select("precision", "seed") | weights_of(inputs),
        inputs=inputs.fingerprint("model"),
        parents=text.needs("corpus", "retain"),
    )


def train_step(inputs: Inputs, text: Text, target: Step, initialized: Step, tokens: Step) -> Step:
    parents = (
        _unseen_needs(inputs, text) | {"init": Need(initialized, MODEL), "tokens": Need(tokens)} | text.needs_start
    )
    if text.start and inputs.workflow.train.reading_size and not inputs.workflow.tokenizer.read_only:
        parents["reading"] = Need(_reading_step(inputs, text, target, tokens))
    return training_step("train", "train", inputs, inputs.workflow, parents)


def _reading_step(inputs: Inputs, text: Text, target: Step, tokens: Step) -> Step:
    """It does not depend on the initializer, so every method shares it."""
    return Step(
        "reading",
        "train",
        _read,
        version=7,
        settings=inputs.select(*_SHAPE_WINDOWS, "train.tokens", "train.read_tokens", "tokenizer.mode", "precision"),
        inputs=inputs.fingerprint("model", "train.from"),
        parents={"tokens": Need(tokens)} | needs_tokenizer(target) | text.needs_start,
    )


def probe_step(name: str, inputs: Inputs, text: Text, candidate: Step, tokens: Step) -> Step:
    """A short training at the default settings, so that the ranking outlives changes to `train`."""
    workflow = inputs.workflow
    settings = type(workflow.train)(
        tokens=workflow.init.probe_tokens, gradient_checkpointing=workflow.train.gradient_checkpointing
    )
    parents = {"init": Need(candidate, MODEL), "tokens": Need(tokens)} | text.needs_start
    return training_step(name, "init", inputs, workflow.model_copy(update={"train": settings}), parents)


def control_step(inputs: Inputs, text: Text) -> Step:
    """The source model, with its own tokenizer, given the same training."""
    workflow = inputs.workflow
    unsuited = {"origin": None, "teacher": None, "self_distillation": 0.0, "rows": "all", "tracker": None}
    control = workflow.model_copy(update={"train": workflow.train.model_copy(update=unsuited)})
    parents = {"tokens": Need(tokens_step(inputs, text, None))} | text.needs_start
    return training_step("train:control", "eval", inputs, control, parents)


def training_step(name: str, stage: str, inputs: Inputs, workflow: Workflow, parents: dict[str, Need]) -> Step:
    settings = workflow.select("train", "corpus.retain_share", "tokenizer.mode", "seed")
    if "init" not in parents:
        del settings["tokenizer.mode"]
    if workflow.tokenizer.read_only:  # it reads for itself
        settings |= {"tokenizer.read_only": True, "reading_size": workflow.train.reading_size}
    named = [key for key in _NAMES if settings[key]]
    return Step(
        name,
        stage,
        partial(train, workflow, not name.startswith("probe")),
        _VERSION,
        {key: value for key, value in settings.items() if key not in (*_OPERATIONAL, *_NAMES, "train.read_tokens")}
        | inputs.select("precision"),
        inputs.fingerprint("model", *named),
        parents,
    )


def _tokenize(most: int, job: Job) -> Json:
    from tokengraft.pipeline.data.token_files import write_token_files

    tokenizer = job.parents.get("tokenizer") or job.inputs.folder("model", "tokenizer")
    corpus, retain = job.parents["corpus"], job.parents.get("retain")
    replies = read_json(job.parents["replies"] / _REPLIES)["conversations"] if "replies" in job.parents else []
    return write_token_files(tokenizer, corpus, retain, job.workflow.corpus, most, job.out, replies, contexts_of(job))


def _reply(count: int, short: bool, job: Job) -> Json:
    from tokengraft.pipeline.model.generation import TextGenerator
    from tokengraft.pipeline.teacher.generate import write_replies

    texts = texts_of(job, _PROMPTED_FROM_MB)
    conversations = [texts.conversations[text] for text in texts.train if text in texts.conversations][:_MOST_REPLIES]
    if not (are_own := len(conversations) >= min(count, len(texts.train) / 2)):
        conversations += write_replies(TextGenerator(*source_of(job), job.workflow.seed), texts, count, short)
    write_json(job.out / _REPLIES, {"conversations": conversations})
    return {"conversations": len(conversations), "from_the_corpus": are_own}


def _cut(most: int, job: Job) -> Json:
    from tokengraft.pipeline.data.token_files import write_sentences

    texts = texts_of(job, most / _TOKENS_PER_MB)
    return write_sentences(texts, job.workflow.corpus.retain_share, job.out, contexts_of(job))


def _read(job: Job) -> Json:
    from tokengraft.pipeline.train.source_reading import read_as_teacher

    return read_as_teacher(_spec(job.workflow, False, job))


def train(workflow: Workflow, keep_model: bool, job: Job) -> Json:
    from tokengraft.pipeline.train.launch import launch_training

    return launch_training(_spec(workflow, keep_model, job))


def _spec(workflow: Workflow, keep_model: bool, job: Job) -> "TrainingSpec":
    from tokengraft.pipeline.train.spec import TrainingSpec

    def folder(key: str, named: str | None) -> Path | None:
        return job.inputs.folder(key, "weights") if named else None

    source, reading = job.inputs.folder("model", "weights"), job.parents.get("reading")
    return TrainingSpec(
        settings=workflow.train,
        mode=workflow.tokenizer.mode,
        retain_share=workflow.corpus.retain_share,
        device=workflow.device,
        precision=job.inputs.precision,
        seed=workflow.seed,
        start=job.parents.get("init") or job.parents.get("tokenizer") or source,
        source=source,
        tokens=job.parents["tokens"],
        earlier=folder("train.from", workflow.train.origin),
        earlier_seed=int(job.inputs.fingerprints.get("train.from", "0")[:8], 16),
        teacher=folder("train.teacher", workflow.train.teacher),
        reading=reading if reading and read_json(reading / REPORT)["windows"] else None,
        read_only=workflow.tokenizer.read_only,
        sampled=job.parents.get("sampled"),
        start_text=start_text_of(job),
        out=job.out,
        checkpoints=job.checkpoints,
        tracker_folder=job.run_folder / "logs",
        keep_model=keep_model,
    )


# The steps of `tokengraft hypernetwork`: sampled tokenizers, and the training.

_SAMPLE_MB = 16


def hypernetwork_step(inputs: Inputs, text: Text) -> Step:
    sampled = Step(
        "sampled",
        "tokenizer",
        _sample,
        version=2,
        settings=inputs.select("corpus.retain_share", "seed") | weights_of(inputs),
        inputs=inputs.fingerprint("model.tokenizer"),
        parents=text.needs("corpus", "retain"),
    )
    tokens = tokens_step(inputs, text, None, for_hypernetwork=True)
    parents = {"sampled": Need(sampled), "tokens": Need(tokens)} | text.needs_start
    return replace(training_step("hypernetwork", "train", inputs, inputs.workflow, parents), build=_train)


def _sample(job: Job) -> Json:
    """An encoder's tokenizers are made from each batch, so it needs none of this."""
    from tokengraft.pipeline.experimental.tokenizations import WordCounts, sample_tokenizers
    from tokengraft.pipeline.tokenizer.build import request_for
    from tokengraft.pipeline.vocab.files import save_vocabulary

    if job.inputs.pin("model").is_task_model:
        write_json(job.out / WORDS, asdict(WordCounts([], [])))
        return {}
    workflow, texts, sizes = job.workflow, texts_of(job, _SAMPLE_MB), list[int]()
    write_json(job.out / WORDS, asdict(WordCounts.of([*texts.train, *texts.retain])))
    folder, share = job.inputs.folder("model", "tokenizer"), workflow.corpus.retain_share
    for vocabulary in sample_tokenizers(
        request_for(folder, texts, workflow.tokenizer, share, False, workflow.seed, None, ())
    ):
        (out := job.out / f"{len(sizes):02}").mkdir()
        save_vocabulary(vocabulary, out)
        sizes.append(len(vocabulary))
    return {"sizes": sizes}


def _train(job: Job) -> Json:
    shutil.copyfile(job.parents["sampled"] / WORDS, job.out / WORDS)
    return train(job.workflow, True, job)
