"""The `train` stage: token files, which every budget up to their size shares, and the training itself."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.system.json_files import Json, read_json, write_json
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.stages import start, unseen
from tokengraft.tasks.stages.corpus import Text, contexts_of, texts_of, weights_of
from tokengraft.tasks.stages.tokenizer import TOKENIZER, needs_tokenizer
from tokengraft.tasks.step import Job, Need, Step
from tokengraft.tasks.store import REPORT

if TYPE_CHECKING:
    from tokengraft.pipeline.train.spec import TrainingSpec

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


def step(inputs: Inputs, text: Text, target: Step, initialized: Step, tokens: Step) -> Step:
    parents = unseen.needs(inputs, text) | {"init": Need(initialized, MODEL), "tokens": Need(tokens)} | text.needs_start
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
    from tokengraft.pipeline.model.decoding import Decoder
    from tokengraft.pipeline.teacher.replies import write_replies

    texts = texts_of(job, _PROMPTED_FROM_MB)
    conversations = [texts.conversations[text] for text in texts.train if text in texts.conversations][:_MOST_REPLIES]
    if not (are_own := len(conversations) >= min(count, len(texts.train) / 2)):
        conversations += write_replies(Decoder(*start.source_of(job), job.workflow.seed), texts, count, short)
    write_json(job.out / _REPLIES, {"conversations": conversations})
    return {"conversations": len(conversations), "from_the_corpus": are_own}


def _cut(most: int, job: Job) -> Json:
    from tokengraft.pipeline.data.sentences import write_sentences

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
        start_text=start.text_of(job),
        out=job.out,
        checkpoints=job.checkpoints,
        tracker_folder=job.run_folder / "logs",
        keep_model=keep_model,
    )
