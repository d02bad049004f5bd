"""The `corpus` stage, the other text that later stages read, and the token that it is read after."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

from tokengraft.pipeline.config.catalog import METHODS
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.corpus.paths import sources_of
from tokengraft.pipeline.corpus.read import carrier_documents
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Job, Need, Step
from tokengraft.tasks.store.artifacts import copy_artifact

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from tokengraft.pipeline.corpus.folder import CorpusSample
    from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# The step that finds what text is read after, so that the source and the result are both given that.

_START = "start.json"
"""Only the choice, so that what the source generates is shared by every corpus that leads to the same one."""
_SAMPLE_MB = 1


def _start_step(inputs: Inputs, corpus: Step | None) -> Step:
    return Step(
        "start",
        _first_stage(inputs),
        _choose,
        settings=inputs.select("precision"),
        inputs=inputs.fingerprint("model"),
        parents={"corpus": Need(corpus, ("validation*",))} if corpus else {},
    )


def _first_stage(inputs: Inputs) -> str:
    """The first that runs the model, so that no earlier one loads it."""
    workflow = inputs.workflow
    if not workflow.corpus.retain:
        return "tokenizer" if inputs.has_corpus else "corpus"
    if workflow.tokenizer.is_priced or inputs.is_auto:
        return "tokenizer"
    if workflow.init.method == "auto" or METHODS[workflow.init.method].reads("start") or workflow.tokenizer.read_only:
        return "init"
    return "train" if workflow.train.tokens else "eval"


def _start_needs(start: Step | None) -> dict[str, Need]:
    return {"start": Need(start, (_START,))} if start else {}


def start_text_of(job: Job) -> str | None:
    return read_json(job.parents["start"] / _START)["text"] if "start" in job.parents else None


def vocabulary_of(job: Job, folder: Path) -> "Vocabulary":
    from tokengraft.pipeline.vocab.files import load_vocabulary

    return load_vocabulary(folder).starting_with(start_text_of(job))


def source_of(job: Job) -> tuple["PreTrainedModel", "Vocabulary"]:
    from tokengraft.pipeline.model.loading import shared_model
    from tokengraft.pipeline.system.runtime import Runtime

    folder = job.inputs.folder("model", "weights")
    return shared_model(folder, Runtime.choose(job.workflow.device, job.workflow.precision)), vocabulary_of(job, folder)


def _choose(job: Job) -> Json:
    from tokengraft.pipeline.config.stages import CorpusSettings
    from tokengraft.pipeline.corpus.folder import read_texts
    from tokengraft.pipeline.teacher.surprisal import choose_start

    texts = read_texts(job.parents.get("corpus"), None, None, CorpusSettings(), _SAMPLE_MB).validation
    report = choose_start(*source_of(job), texts)
    write_json(job.out / _START, {"text": report["text"]})
    return report


# The `corpus` stage, and the other text that later stages read.

CONTEXTS = "contexts.json"
LEARNED_FROM = ("train*", "validation*")
SPLITS_READ = (*LEARNED_FROM, "parallel*")
# What the splits depend on besides their sources. The languages' weights apply later, and are not here.
_SETTINGS = ("corpus.column", "corpus.documents", "corpus.encoding", "corpus.skip_broken", "corpus.max_mb", "seed")


@dataclass(frozen=True)
class Text:
    """The steps that make a run's text."""

    corpus: Step
    retain: Step | None
    parallel: Step | None
    start: Step | None
    """Finds the token that a causal model reads text after."""
    contexts: Step | None = None
    """Sentences around a glossary's terms. They go wherever the corpus goes."""

    def needs(self, *names: str) -> dict[str, Need]:
        """Of `corpus`, `retain` and `parallel`, those that the run has. Never a test split."""
        steps = {name: getattr(self, name) for name in names}
        needs = {name: Need(step, SPLITS_READ) for name, step in steps.items() if step}
        return needs | ({"contexts": Need(self.contexts, (CONTEXTS,))} if self.contexts and "corpus" in names else {})

    @property
    def needs_start(self) -> dict[str, Need]:
        return _start_needs(self.start)


def texts_of(job: Job, max_mb: float | None) -> "CorpusSample":
    from tokengraft.pipeline.corpus.folder import read_texts

    corpus, retain, parallel = (job.parents.get(name) for name in ("corpus", "retain", "parallel"))
    texts = read_texts(corpus, retain, parallel, job.workflow.corpus, max_mb)
    return replace(texts, train=[*texts.train, *contexts_of(job)])


def contexts_of(job: Job) -> list[str]:
    return read_json(job.parents["contexts"] / CONTEXTS)["contexts"] if "contexts" in job.parents else []


def weights_of(inputs: Inputs) -> Json:
    """The languages' weights, which shape the text that `texts_of` gives."""
    languages = inputs.workflow.corpus.languages
    return {f"corpus.languages.{name}.weight": language.weight for name, language in languages.items()}


def corpus_steps(inputs: Inputs) -> Text:
    corpus, settings = inputs.workflow.corpus, inputs.select(*_SETTINGS)

    def splits(name: str, build: Callable[[Job], Json], *keys: str, **parents: Need) -> Step:
        read = inputs.fingerprint(*keys, *(["eval.labelled"] if _labelled_inside(inputs.workflow) else []))
        return Step(name, "corpus", build, version=5, settings=settings, inputs=read, parents=parents)

    sources = [key for key in sources_of(corpus) if key != "corpus.retain"]
    own = splits("corpus", _corpus, *sources) if inputs.has_corpus else None
    # Retained text must keep clear of the test, wherever that is.
    keys, beside = ([], {"corpus": Need(own, ("train*", "test*"))}) if own else (["corpus.test"], {})
    retain = splits("retain", _retain, "corpus.retain", *keys, **beside) if corpus.retain else None
    tested = {"retain": Need(retain, ("test*",))} if retain else {}
    started = _start_step(inputs, own or retain) if inputs.pin("model").is_causal else None
    if started and not retain:
        # Counted with the first stage that reads it, so that `corpus` alone never loads a model.
        retain = Step(
            "generated",
            started.stage,
            _generate,
            version=4,
            settings=inputs.select("precision", "seed") | {"corpus.generated_tokens": inputs.workflow.generated_tokens},
            inputs=inputs.fingerprint("model"),
            parents=_start_needs(started),
        )
    if not own:
        own = splits("corpus", _stand_in, "corpus.test", **{"retain": Need(retain)} if retain else {})
    return Text(own, retain, _parallel_step(inputs, tested | {"corpus": Need(own, ("test*",))}), started)


def _labelled_inside(workflow: Workflow) -> list[Path]:
    """eval.labelled, if a folder or a glob of the corpus takes it in."""
    file = Path(workflow.eval.labelled or "")
    named = (one for sources in sources_of(workflow.corpus).values() for one in sources if isinstance(one, str))
    is_inside = any(Path(one) in file.parents or ("*" in one and fnmatch(str(file), one)) for one in named)
    return [file] if workflow.eval.labelled and is_inside else []


def _parallel_step(inputs: Inputs, tested: dict[str, Need]) -> Step | None:
    if not (parallel := inputs.workflow.corpus.parallel):
        return None
    settings = inputs.select("corpus.encoding", "corpus.skip_broken", "seed")
    settings["corpus.parallel.source"] = parallel.source
    settings["corpus.parallel.target"] = parallel.target or inputs.workflow.language
    read = inputs.fingerprint("corpus.parallel")
    return Step("parallel", "corpus", _parallel, version=4, settings=settings, inputs=read, parents=tested)


def _corpus(job: Job) -> Json:
    from tokengraft.pipeline.corpus.build import build_corpus

    workflow = job.workflow
    return build_corpus(workflow.corpus, job.inputs.pins, workflow.seed, job.out, labelled=_labelled_inside(workflow))


def _retain(job: Job) -> Json:
    from tokengraft.pipeline.corpus.build import build_corpus

    workflow, beside, labelled = job.workflow, job.parents.get("corpus"), _labelled_inside(job.workflow)
    return build_corpus(workflow.corpus, job.inputs.pins, workflow.seed, job.out, "corpus.retain", beside, labelled)


def _stand_in(job: Job) -> Json:
    """Neither an adopted tokenizer nor listed words need a corpus: the text to retain serves as one."""
    from tokengraft.pipeline.corpus.build import build_corpus, write_generated

    corpus = job.workflow.corpus
    if "retain" not in job.parents:
        if corpus.test:
            raise InputError("corpus.test needs a corpus beside it for this kind of model; give --corpus too.")
        return write_generated(carrier_documents(), job.out)
    if not corpus.test:
        return copy_artifact(job.parents["retain"], job.out)
    files = [str(path) for split in LEARNED_FROM for path in job.parents["retain"].glob(split)]
    return build_corpus(corpus.model_copy(update={"train": files}), job.inputs.pins, job.workflow.seed, job.out)


def _parallel(job: Job) -> Json:
    from tokengraft.pipeline.corpus.build import build_parallel

    return build_parallel(job.workflow.corpus, job.workflow.language, job.out, list(job.parents.values()))


def _generate(job: Job) -> Json:
    from tokengraft.pipeline.corpus.build import write_generated
    from tokengraft.pipeline.teacher.generate import generate_documents

    documents = generate_documents(*source_of(job), job.workflow.generated_tokens, job.workflow.seed)
    return write_generated(documents, job.out)
