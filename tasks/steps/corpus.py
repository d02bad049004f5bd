"""The `corpus` stage, the other text that later stages read, and the token that it is read after."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

from tokengraft.pipeline.config.catalog import METHODS
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.corpus.paths import sources_of
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.tasks.steps import translation
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Job, Parent, Step
from tokengraft.tasks.store.artifacts import copy_artifact

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from tokengraft.pipeline.corpus.folder import CorpusSample
    from tokengraft.pipeline.vocab.vocabulary import Vocabulary

CONTEXTS = "contexts.json"
LEARNED_FROM = ("train*", "validation*")
SPLITS_READ = (*LEARNED_FROM, "parallel*")
_START = "start.json"
"""Only the choice, so that what the source generates is shared by every corpus that leads to the same one."""
_START_SAMPLE_MB = 1
# What the splits depend on besides their sources. The languages' weights apply later, and are not here.
_SETTINGS = ("corpus.column", "corpus.documents", "corpus.encoding", "corpus.skip_broken", "corpus.max_mb", "seed")


@dataclass(frozen=True)
class TextSteps:
    """The steps that make a run's text."""

    corpus: Step
    retain: Step | None
    parallel: Step | None
    start: Step | None
    """Finds the token that a causal model reads text after, so that the source and the result are both given that."""
    contexts: Step | None = None
    """Sentences around a glossary's terms. They go wherever the corpus goes."""
    translated: Step | None = None
    """What a translation model's source translates. Only such a run has it, and its `parallel` has its languages."""

    @property
    def of_translation(self) -> dict[str, Parent]:
        return self.parents("parallel", "translated") if self.translated else {}

    def parents(self, *names: str) -> dict[str, Parent]:
        """Of `corpus`, `retain`, `parallel` and `start`, those that the run has. Never a test split."""
        steps = {name: getattr(self, name) for name in (*names, *(["contexts"] if "corpus" in names else []))}
        files = {"start": (_START,), "contexts": (CONTEXTS,)}
        return {name: Parent(step, files.get(name, SPLITS_READ)) for name, step in steps.items() if step}


def corpus_steps(inputs: Inputs) -> TextSteps:
    corpus, labelled = inputs.workflow.corpus, ["eval.labelled"] if _holds_labelled(inputs.workflow) else []

    def splits(name: str, build: Callable[[Job], Json], *keys: str, **parents: Parent) -> Step:
        return Step(
            name, "corpus", build, inputs.select(*_SETTINGS), inputs.fingerprint(*keys, *labelled), parents, version=6
        )

    sources = [key for key in sources_of(corpus) if key != "corpus.retain"]
    own = splits("corpus", _split_corpus, *sources) if inputs.has_corpus else None
    # Retained text must keep clear of the test, wherever that is.
    beside = {"corpus": Parent(own, ("train*", "test*"))} if own else {}
    retain = splits("retain", _split_retained, "corpus.retain", *sources, **beside) if corpus.retain else None
    if inputs.translates:
        pairs = translation.pairs_step(inputs, None if corpus.parallel else own)
        given = {"parallel": Parent(pairs, ("parallel*",))}
        own = own or Step("corpus", "corpus", translation.pairs_as_corpus, parents=given)
        text = TextSteps(own, retain, pairs, None)
        read = text.parents("retain", "parallel", *([] if corpus.parallel else ["corpus"]))
        return replace(text, translated=translation.translated_step(inputs, read))
    tested = {"retain": Parent(retain, ("test*",))} if retain else {}
    start = _start_step(inputs, own or retain) if inputs.pin("model").is_causal else None
    if start and not retain:
        retain = _generated_step(inputs, start)
    if not own:
        own = splits("corpus", _stand_in, "corpus.test", **{"retain": Parent(retain)} if retain else {})
    return TextSteps(own, retain, _parallel_step(inputs, tested | {"corpus": Parent(own, ("test*",))}), start)


def texts_of(job: Job, max_mb: float | None) -> "CorpusSample":
    """A step that calls it has `Inputs.language_weights` among its settings."""
    from tokengraft.pipeline.corpus.folder import read_texts

    corpus, retain, parallel = (job.parents.get(name) for name in ("corpus", "retain", "parallel"))
    texts = read_texts(corpus, retain, parallel, job.workflow.corpus, max_mb)
    return replace(texts, train=[*texts.train, *contexts_of(job)])


def contexts_of(job: Job) -> list[str]:
    return read_json(job.parents["contexts"] / CONTEXTS)["contexts"] if "contexts" in job.parents else []


def start_text_of(job: Job) -> str | None:
    return read_json(job.parents["start"] / _START)["text"] if "start" in job.parents else None


def vocabulary_of(job: Job, folder: Path) -> "Vocabulary":
    from tokengraft.pipeline.vocab.files import load_vocabulary

    return load_vocabulary(folder).starting_with(start_text_of(job))


def model_of(job: Job, folder: Path | None = None) -> tuple["PreTrainedModel", "Vocabulary"]:
    """The source, or the model in `folder`."""
    from tokengraft.pipeline.model.loading import shared_model

    folder = folder or job.folder("model", "weights")
    return shared_model(folder, job.runtime), vocabulary_of(job, folder)


def _holds_labelled(workflow: Workflow) -> bool:
    """Whether a folder or a glob of the corpus takes in eval.labelled."""
    file = Path(workflow.eval.labelled or "")
    file = file / "queries.jsonl" if workflow.eval.labelled and file.is_dir() else file
    named = (one for sources in sources_of(workflow.corpus).values() for one in sources if isinstance(one, str))
    return any(Path(one) in file.parents or ("*" in one and fnmatch(str(file), one)) for one in named)


def _split_corpus(job: Job, key: str = "corpus.train") -> Json:
    from tokengraft.pipeline.corpus.build import build_corpus
    from tokengraft.pipeline.evaluate.judgments import beir_file

    workflow = job.workflow
    labelled = [Path(workflow.eval.labelled)] if workflow.eval.labelled else []
    labelled = [beir_file(one, "queries") if one.is_dir() else one for one in labelled]  # passages may be learned from
    return build_corpus(workflow.corpus, job.pins, workflow.seed, job.out, key, job.parents.get("corpus"), labelled)


def _split_retained(job: Job) -> Json:
    return _split_corpus(job, "corpus.retain")


def _stand_in(job: Job) -> Json:
    """Neither an adopted tokenizer nor listed words need a corpus: the text to retain serves as one."""
    from tokengraft.pipeline.corpus.build import build_corpus, write_generated

    corpus = job.workflow.corpus
    if "retain" not in job.parents:
        if corpus.test:
            raise InputError("corpus.test needs a corpus beside it for this kind of model; give --corpus too.")
        from tokengraft.pipeline.corpus.read import carrier_documents

        return write_generated(carrier_documents(), job.out)
    if not corpus.test:
        return copy_artifact(job.parents["retain"], job.out)
    files = [str(path) for split in LEARNED_FROM for path in job.parents["retain"].glob(split)]
    return build_corpus(corpus.model_copy(update={"train": files}), job.pins, job.workflow.seed, job.out)


def _parallel_step(inputs: Inputs, tested: dict[str, Parent]) -> Step | None:
    if not (parallel := inputs.workflow.corpus.parallel):
        return None
    settings = inputs.select("corpus.encoding", "corpus.skip_broken", "corpus.parallel.source", "seed")
    settings["corpus.parallel.target"] = parallel.target or inputs.workflow.language
    return Step(
        "parallel", "corpus", _read_parallel, settings, inputs.fingerprint("corpus.parallel"), tested, version=5
    )


def _read_parallel(job: Job) -> Json:
    from tokengraft.pipeline.corpus.build import build_parallel

    language = job.step.settings["corpus.parallel.target"]
    return build_parallel(job.workflow.corpus, language, job.out, list(job.parents.values()))


def _start_step(inputs: Inputs, corpus: Step | None) -> Step:
    parents = {"corpus": Parent(corpus, ("validation*",))} if corpus else {}
    stage = _first_stage_with_model(inputs)
    return Step("start", stage, _choose_start, inputs.select("precision"), inputs.fingerprint("model"), parents)


def _first_stage_with_model(inputs: Inputs) -> str:
    """What the source does is counted with the first stage that needs it, so that no earlier one loads a model."""
    workflow = inputs.workflow
    if not workflow.corpus.retain:
        return "tokenizer" if inputs.has_corpus else "corpus"
    if workflow.tokenizer.weighs_merge_costs or inputs.is_auto:
        return "tokenizer"
    if workflow.init.method == "auto" or METHODS[workflow.init.method].reads("start") or workflow.tokenizer.read_only:
        return "init"
    return "train" if workflow.train.tokens else "eval"


def _choose_start(job: Job) -> Json:
    from tokengraft.pipeline.teacher.surprisal import choose_start

    report = choose_start(*model_of(job), texts_of(job, _START_SAMPLE_MB).validation)
    write_json(job.out / _START, {"text": report["text"]})
    return report


def _generated_step(inputs: Inputs, start: Step) -> Step:
    settings = inputs.select("precision", "seed") | {"corpus.generated_tokens": inputs.workflow.generated_tokens}
    parents = {"start": Parent(start, (_START,))}
    return Step("generated", start.stage, _generate, settings, inputs.fingerprint("model"), parents, version=4)


def _generate(job: Job) -> Json:
    from tokengraft.pipeline.corpus.build import write_generated
    from tokengraft.pipeline.teacher.generate import generate_documents

    documents = generate_documents(*model_of(job), job.workflow.generated_tokens, job.workflow.seed)
    return write_generated(documents, job.out)
