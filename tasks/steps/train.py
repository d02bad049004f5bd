"""The `train` stage with its token files and teacher cache, and the training of probes, controls and hypernetworks."""

import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

from tokengraft.pipeline.config.hypernetwork import WORDS
from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.config.workflow import dotted
from tokengraft.pipeline.hub.model_config import LANGUAGE_MODELS, folder_kind
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.tasks.steps.corpus import TextSteps, contexts_of, model_of, start_text_of, texts_of
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import OPERATIONAL, Job, Parent, Step
from tokengraft.tasks.steps.tokenizer import TOKENIZER, tokenizer_parent
from tokengraft.tasks.steps.translation import examples_step
from tokengraft.tasks.steps.unseen import unseen_parent
from tokengraft.tasks.store.artifacts import REPORT

MODEL = ("*.safetensors*", "config.json", "generation_config.json", *TOKENIZER)
BUDGETED = ("tokens", "sentences", "replies", "reading", "train")
"""The kinds of step that depend on the budget."""
_VERSION = 12
_FEWEST_TOKENS = 1 << 24
_TOKENS_PER_MB = 1 << 18
_REPLIES = "replies.json"
_TOKENS_PER_REPLY = 512
_MOST_REPLIES = 4096
_PROMPT_SAMPLE_MB = 8
_HYPERNETWORK_SAMPLE_MB = 16
_SHAPE_WINDOWS = ("train.sequence_length", "train.repeated_spans", "train.random_splits", "corpus.retain_share", "seed")
_MODEL_NAMES = ("train.teacher", "train.from")
"""Not among the settings, since their content is among the inputs."""


def train_step(inputs: Inputs, text: TextSteps, target: Step, initialized: Step, tokens: Step) -> Step:
    parents = unseen_parent(inputs, text) | {"init": Parent(initialized, MODEL), "tokens": Parent(tokens)}
    parents |= text.parents("start")
    if text.start and inputs.workflow.train.reading_size and not inputs.workflow.tokenizer.read_only:
        parents["reading"] = Parent(_teacher_cache_step(inputs, text, target, tokens))
    step = _training_step("train", "train", _train, inputs, inputs.training, parents)
    # In the model's manifest, it leads a run that goes on from the model to the same vocabulary.
    scale = inputs.retries.loss_scale
    return step if scale == 1 else replace(step, settings=step.settings | {"loss_scale": scale})


def probe_step(name: str, inputs: Inputs, text: TextSteps, candidate: Step, tokens: Step) -> Step:
    """A short training at the default settings, so that the ranking outlives changes to `train`."""
    parents = {"init": Parent(candidate, MODEL), "tokens": Parent(tokens)} | text.parents("start")
    settings = TrainSettings(tokens=inputs.workflow.init.probe_tokens, body="frozen")
    return _training_step(name, "init", _probe, inputs, settings, parents)


def control_step(inputs: Inputs, text: TextSteps) -> Step:
    """The source model, with its own tokenizer, given the same training."""
    unsuited = {"origin": None, "teacher": None, "self_distillation": 0.0, "rows": "all"}
    settings = inputs.training.model_copy(update=unsuited)
    parents = {"tokens": Parent(tokens_step(inputs, text, None, "eval"))} | text.parents("start")
    return _training_step("train:control", "eval", _train_control, inputs, settings, parents)


def hypernetwork_step(inputs: Inputs, text: TextSteps) -> Step:
    settings = inputs.select("corpus.retain_share", "seed") | inputs.language_weights
    read, texts = inputs.fingerprint("model.tokenizer"), text.parents("corpus", "retain")
    sampled = Step("sampled", "tokenizer", _sample_tokenizers, settings, read, texts, version=2)
    tokens = tokens_step(inputs, text, None, "train", with_replies=False)
    parents = {"sampled": Parent(sampled), "tokens": Parent(tokens)} | text.parents("start")
    return _training_step("hypernetwork", "train", _train_hypernetwork, inputs, inputs.workflow.train, parents)


def tokens_step(inputs: Inputs, text: TextSteps, target: Step | None, stage: str, with_replies: bool = True) -> Step:
    """Token files, which every budget up to their size shares. With no `target`, under the source's own tokenizer."""
    workflow, source, parents = inputs.workflow, inputs.pin("model"), text.parents("corpus", "retain")
    most = max(_FEWEST_TOKENS, 1 << workflow.train.tokens.bit_length())
    if text.translated:
        return examples_step(stage, text.of_translation, most / _TOKENS_PER_MB)
    if source.is_task_model:
        settings = inputs.select("corpus.retain_share") | inputs.language_weights
        return Step("sentences", stage, partial(_cut_sentences, most_tokens=most), settings, parents=parents)
    parents |= tokenizer_parent(target) if target else {}
    if with_replies and source.is_chat and workflow.train.tokens and not workflow.tokenizer.read_only:
        parents["replies"] = Parent(_replies_step(inputs, text, stage))
    name, read = ("tokens", {}) if target else ("tokens:control", inputs.fingerprint("model.tokenizer"))
    return Step(name, stage, partial(_tokenize, most_tokens=most), inputs.language_weights, read, parents)


def _tokenize(job: Job, most_tokens: int) -> Json:
    from tokengraft.pipeline.data.token_files import write_token_files

    tokenizer = job.parents.get("tokenizer") or job.folder("model", "tokenizer")
    corpus, retain, settings = job.parents["corpus"], job.parents.get("retain"), job.workflow.corpus
    replies = read_json(job.parents["replies"] / _REPLIES)["conversations"] if "replies" in job.parents else []
    return write_token_files(tokenizer, corpus, retain, settings, most_tokens, job.out, replies, contexts_of(job))


def _cut_sentences(job: Job, most_tokens: int) -> Json:
    from tokengraft.pipeline.data.token_files import write_sentences

    texts = texts_of(job, most_tokens / _TOKENS_PER_MB)
    return write_sentences(texts, job.workflow.corpus.retain_share, job.out, contexts_of(job))


def _replies_step(inputs: Inputs, text: TextSteps, stage: str) -> Step:
    # In powers of two, so that budgets near each other share them.
    count = min(_MOST_REPLIES, max(3, (1 << (inputs.workflow.train.tokens - 1).bit_length()) // _TOKENS_PER_REPLY))
    short = inputs.workflow.tokenizer.mode in ("replace", "adopt")
    count *= 4 if short else 1  # twice as many windows are chats, and half of the replies do not end in time
    build = partial(_reply, count=count, short=short)
    settings = inputs.select("precision", "seed") | inputs.language_weights
    return Step(
        "replies", stage, build, settings, inputs.fingerprint("model"), text.parents("corpus", "retain"), version=2
    )


def _reply(job: Job, count: int, short: bool) -> Json:
    from tokengraft.pipeline.model.generation import TextGenerator
    from tokengraft.pipeline.teacher.generate import write_replies

    texts = texts_of(job, _PROMPT_SAMPLE_MB)
    conversations = [texts.conversations[text] for text in texts.train if text in texts.conversations][:_MOST_REPLIES]
    if not (are_own := len(conversations) >= min(count, len(texts.train) / 2)):
        conversations += write_replies(TextGenerator(*model_of(job), job.workflow.seed), texts, count, short)
    write_json(job.out / _REPLIES, {"conversations": conversations})
    return {"conversations": len(conversations), "from_the_corpus": are_own}


def _teacher_cache_step(inputs: Inputs, text: TextSteps, target: Step, tokens: Step) -> Step:
    """It does not depend on the initializer, so every method shares it."""
    settings = inputs.select(*_SHAPE_WINDOWS, "train.tokens", "train.read_tokens", "tokenizer.mode", "precision")
    parents = {"tokens": Parent(tokens)} | tokenizer_parent(target) | text.parents("start")
    return Step(
        "reading", "train", _cache_teacher, settings, inputs.fingerprint("model", "train.from"), parents, version=11
    )


def _cache_teacher(job: Job) -> Json:
    from tokengraft.pipeline.train.batches import cache_teacher

    return cache_teacher(_spec(job, keep_model=False))


def _training_step(
    name: str,
    stage: str,
    build: Callable[[Job], Json],
    inputs: Inputs,
    train: TrainSettings,
    parents: dict[str, Parent],
) -> Step:
    own = dotted(train.model_dump(mode="json"), "train.")
    settings = {key: value for key, value in own.items() if key not in (*OPERATIONAL, *_MODEL_NAMES, "train.minutes")}
    settings |= inputs.select("corpus.retain_share", "tokenizer.mode", "tokenizer.read_only", "precision", "seed")
    read = inputs.fingerprint("model", *(key for key in _MODEL_NAMES if own[key]))
    return Step(name, stage, build, settings, read, parents, version=_VERSION)


def _train(job: Job, keep_model: bool = True, **operational: object) -> Json:
    from tokengraft.pipeline.train.launch import launch_training

    return launch_training(_spec(job, keep_model, **operational))


def _probe(job: Job) -> Json:
    return _train(job, keep_model=False, processes=1, strategy="ddp", checkpoint_steps=None, tracker=None)


def _train_control(job: Job) -> Json:
    return _train(job, tracker=None)


def _train_hypernetwork(job: Job) -> Json:
    shutil.copyfile(job.parents["sampled"] / WORDS, job.out / WORDS)
    return _train(job)


def _spec(job: Job, keep_model: bool, **operational: object) -> TrainingSpec:
    workflow, source, cache = job.workflow, job.folder("model", "weights"), job.parents.get("reading")
    earlier = job.step.inputs.get("train.from", "0").rpartition("@")[2]  # a hash of its files, or its Hub revision
    return TrainingSpec(
        settings=workflow.train.model_copy(update=operational),
        mode=workflow.tokenizer.mode,
        retain_share=workflow.corpus.retain_share,
        device=workflow.device,
        precision=workflow.precision,
        seed=workflow.seed,
        start=job.parents.get("init") or job.parents.get("tokenizer") or source,
        source=source,
        tokens=job.parents["tokens"],
        earlier=job.folder("train.from", "weights") if workflow.train.origin else None,
        earlier_seed=int(earlier[:8], 16),
        teacher=job.folder("train.teacher", "weights") if workflow.train.teacher else None,
        teacher_cache=cache if cache and read_json(cache / REPORT)["windows"] else None,
        read_only=workflow.tokenizer.read_only,
        sampled=job.parents.get("sampled"),
        start_text=start_text_of(job),
        out=job.out,
        checkpoints=job.checkpoints,
        tracker_folder=job.run_folder / "logs",
        keep_model=keep_model,
    )


def _sample_tokenizers(job: Job) -> Json:
    """An encoder's tokenizers are made from each batch, so it needs none of this."""
    from tokengraft.pipeline.experimental.tokenizations import WordCounts, sample_tokenizers
    from tokengraft.pipeline.tokenizer.request import Request
    from tokengraft.pipeline.vocab.files import save_vocabulary

    if folder_kind(folder := job.folder("model", "tokenizer")) not in LANGUAGE_MODELS:
        write_json(job.out / WORDS, asdict(WordCounts([], [])))
        return {}
    workflow, texts, sizes = job.workflow, texts_of(job, _HYPERNETWORK_SAMPLE_MB), list[int]()
    write_json(job.out / WORDS, asdict(WordCounts.of([*texts.train, *texts.retain])))
    settings, share = TokenizerSettings(mode="replace"), workflow.corpus.retain_share
    for vocabulary in sample_tokenizers(Request.of(folder, texts, settings, workflow.seed, retain_share=share)):
        (out := job.out / f"{len(sizes):02}").mkdir()
        save_vocabulary(vocabulary, out)
        sizes.append(len(vocabulary))
    return {"sizes": sizes}
