"""A translation model's own steps: its languages and pairs, what the source translates, and its scores."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json, write_json
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Job, Parent, Step

if TYPE_CHECKING:
    from tokengraft.pipeline.model.adapters.translator import Translator
    from tokengraft.pipeline.vocab.languages import Languages, Table

_TRAIN, _VALIDATION, _TEST = "train.json", "validation.json", "test.json"
_SCORES = "scores.json"
_REPLAYED_IN_VALIDATION, _SENTENCES_PER_PASSAGE = 32, 8
_BYTES_PER_TOKEN, _SAMPLE_MB = 4, 8


def resolve_languages(workflow: Workflow, source: Path) -> "Languages":
    from tokengraft.pipeline.vocab.files import load_vocabulary
    from tokengraft.pipeline.vocab.languages import find_languages

    parallel, config = workflow.corpus.parallel, read_json(source / "config.json")
    pair = (parallel.source, parallel.target_column(workflow.language)) if parallel else None
    listed = sorted(workflow.corpus.languages)
    return find_languages(load_vocabulary(source), config, workflow.translation, workflow.language, pair, listed)


def check_translation(inputs: Inputs, source: Path) -> None:
    """Before any stage runs."""
    from tokengraft.pipeline.corpus.pairs import read_test_table

    workflow, tokenizer = inputs.workflow, inputs.workflow.tokenizer
    languages = resolve_languages(workflow, source)
    modes = ("extend",) if languages.adds else ("extend", "prune")
    if not inputs.is_auto and tokenizer.mode not in modes:
        doing = "adding a language" if languages.adds else "a translation model"
        raise InputError(f"Mode {tokenizer.mode} does not suit {doing}; set tokenizer.mode to {' or '.join(modes)}.")
    if key := next((key for key in ("words", "words_file", "keep_size", "parity") if getattr(tokenizer, key)), None):
        raise InputError(f"tokenizer.{key} does not work on a translation model; remove it.")
    if workflow.eval.labelled:
        raise InputError("A translation model's references go in translation.test; remove eval.labelled.")
    if not (workflow.corpus.parallel or inputs.has_corpus):
        raise InputError("A translation model needs text; give --corpus, or set corpus.parallel.")
    if languages.adds and workflow.train.tokens and not workflow.corpus.parallel:
        raise InputError("Only pairs can teach a new language; set corpus.parallel, or train.tokens to 0.")
    unread = [name for name in languages.unwritten if name not in workflow.corpus.languages]
    if unread and not workflow.corpus.retain:
        raise InputError(
            f"The model reads {unread[0]} and cannot write it, so there is no text to keep that language by; "
            f"set corpus.retain to text in {unread[0]}."
        )
    if workflow.translation.test:
        read_test_table(workflow.translation.test, languages, workflow.corpus)


def pairs_step(inputs: Inputs, corpus: Step | None) -> Step:
    """It settles the run's languages. Without corpus.parallel, sentences of the `corpus` are held out."""
    keys = ("corpus.encoding", "corpus.skip_broken", "corpus.parallel.source", "corpus.parallel.target", "language")
    settings = inputs.select(*keys, "translation", without=("translation.test",)) | inputs.language_weights
    read = inputs.fingerprint("model.tokenizer", "corpus.parallel", "translation.test")
    parents = {"corpus": Parent(corpus, ("validation*", "test*"))} if corpus else {}
    return Step("pairs", "corpus", _split_pairs, settings, read, parents)


def pairs_as_corpus(job: Job) -> Json:
    """Their side in the run's own language."""
    from tokengraft.pipeline.corpus.folder import PAIRS_FILE, read_groups
    from tokengraft.pipeline.corpus.readers.records import Tally
    from tokengraft.pipeline.corpus.split import Elsewhere, Part, write_splits

    path = job.parents["parallel"] / PAIRS_FILE
    texts = (text for table in read_groups(path) for text in table["target"].to_pylist())
    return write_splits({None: Part("corpus.parallel", texts)}, job.out, Tally(), Elsewhere())


def translated_step(inputs: Inputs, parents: dict[str, Parent]) -> Step:
    """The source's translations into the languages that no file gives, for the tokenizer to keep and for replay."""
    settings = inputs.select("precision") | inputs.language_weights
    settings["corpus.generated_tokens"] = inputs.workflow.corpus.generated_tokens or 16384
    return Step("translated", "tokenizer", _translate, settings, inputs.fingerprint("model"), parents)


def examples_step(stage: str, parents: dict[str, Parent], sample_mb: float) -> Step:
    return Step("sentences", stage, partial(_gather_examples, sample_mb=sample_mb), parents=parents)


def score_steps(inputs: Inputs, pairs: Step, models: dict[str, Parent]) -> dict[str, Step]:
    """Of the source and of each model. The source's step completes the test table, which the others read."""
    settings = inputs.select("eval.passages") | {"precision": inputs.scoring_precision}
    parents = {"parallel": Parent(pairs, ("parallel*.json", "test*"))}
    steps = {"source": Step("score:source", "eval", _score_source, settings, inputs.fingerprint("model"), parents)}
    for name, model in models.items():
        build = partial(_score_result, brief=name == "init" and len(models) > 1)
        needs = parents | {"source": Parent(steps["source"], ("test*",)), "model": model}
        steps[name] = Step(f"score:{name}", "eval", build, settings, parents=needs)
    return {step.name: step for step in steps.values()}


def languages_of(job: Job) -> "Languages | None":
    from tokengraft.pipeline.vocab.languages import Languages

    return Languages.load(job.parents["parallel"]) if "parallel" in job.parents else None


def tables_of(job: Job) -> "dict[str, list[Table]]":
    """By split: all but the pairs that are trained on."""
    made = job.parents["translated"]
    tables = {
        split: read_json(made / file)["tables"] for split, file in (("train", _TRAIN), ("validation", _VALIDATION))
    }
    given = read_json(job.parents["parallel"] / _VALIDATION)
    return tables | {"validation": [given, *tables["validation"]]}


def _languages(job: Job) -> "Languages":
    languages = languages_of(job)
    assert languages
    return languages


def _split_pairs(job: Job) -> Json:
    from tokengraft.pipeline.corpus.folder import read_test, read_test_by_language
    from tokengraft.pipeline.corpus.pairs import MOST_HELD_OUT, read_test_table, split_pairs
    from tokengraft.pipeline.data.token_files import spread_sentences

    workflow, report = job.workflow, Json()
    languages = resolve_languages(workflow, job.folder("model", "tokenizer"))
    test = read_test_table(path, languages, workflow.corpus) if (path := workflow.translation.test) else None
    if workflow.corpus.parallel:
        held, report = split_pairs(workflow.corpus, languages, test, job.out)
    else:
        corpus, pivot, held = job.parents["corpus"], languages.pivot, {}
        for split, count in MOST_HELD_OUT.items():
            documents = read_test_by_language(corpus, split).get(pivot) or read_test(corpus, split)
            held[split] = {pivot: spread_sentences(documents, count)}
    languages.save(job.out)
    write_json(job.out / _VALIDATION, held["validation"])
    write_json(job.out / _TEST, test or held["test"])
    return report | {"directions": [one.name for one in languages.directions], "new_code": languages.code or None}


def _translator(job: Job, folder: Path) -> "Translator":
    from tokengraft.pipeline.model.adapters.translator import Translator
    from tokengraft.pipeline.model.loading import shared_model
    from tokengraft.pipeline.vocab.files import load_vocabulary

    return Translator(shared_model(folder, job.runtime), load_vocabulary(folder))


def _translate(job: Job) -> Json:
    from tokengraft.pipeline.corpus.folder import read_texts
    from tokengraft.pipeline.corpus.pairs import rows_of
    from tokengraft.pipeline.data.token_files import sentences_in
    from tokengraft.pipeline.evaluate.translation import with_generated
    from tokengraft.pipeline.tokenizer.statistics import within_budget

    languages, settings = _languages(job).for_source(), job.workflow.corpus
    corpus, retain, parallel = (job.parents.get(name) for name in ("corpus", "retain", "parallel"))
    texts, pivot = read_texts(corpus, retain, parallel, settings, _SAMPLE_MB), languages.pivot
    own = [pair[0] for pair in texts.parallel] or list(sentences_in(texts.languages.get(pivot, texts).train))
    # Each language that is translated from, with its sentences and the languages that they go into.
    starts = [(pivot, own, read_json(job.parents["parallel"] / _VALIDATION)[pivot], languages.generated)]
    for name in languages.unwritten[:1] if texts.retain else ():
        starts.append((name, list(sentences_in(texts.retain)), list(sentences_in(texts.retain_validation)), [pivot]))
    tables: dict[str, list[Table]] = {_TRAIN: [], _VALIDATION: []}
    for start, train, validation, ends in (one for one in starts if one[-1]):
        ways = replace(languages, directions=[one for one in languages.directions if one.target in ends])
        sample = list(within_budget(train, _BYTES_PER_TOKEN * (settings.generated_tokens or 0)))
        translator = _translator(job, job.folder("model", "weights"))
        held = rows_of({start: validation}, _REPLAYED_IN_VALIDATION)
        for file, table in ((_TRAIN, {start: sample}), (_VALIDATION, held)):
            tables[file].append(with_generated(translator, ways, table, start))
    for file, made in tables.items():
        write_json(job.out / file, {"tables": made})
    return {"sentences": {name: len(column) for table in tables[_TRAIN] for name, column in table.items()}}


def _gather_examples(job: Job, sample_mb: float) -> Json:
    from tokengraft.pipeline.corpus.folder import read_pairs
    from tokengraft.pipeline.corpus.pairs import as_table
    from tokengraft.pipeline.data.token_files import SENTENCES

    languages, tables = _languages(job), tables_of(job)
    pairs = read_pairs(job.parents["parallel"], sample_mb * 1e6)
    given = [as_table(pairs, languages)] if pairs else []
    write_json(job.out / SENTENCES, {"given": given, "replayed": tables["train"], "validation": tables["validation"]})
    languages.save(job.out)
    return {"pairs": len(pairs)}


def _score_source(job: Job) -> Json:
    from tokengraft.pipeline.corpus.pairs import rows_of
    from tokengraft.pipeline.evaluate.translation import with_generated

    folder, languages = job.folder("model", "weights"), _languages(job).for_source()
    given, passages = read_json(job.parents["parallel"] / _TEST), job.workflow.eval.passages
    given = rows_of(given, _SENTENCES_PER_PASSAGE * passages) if isinstance(passages, int) else given
    table = with_generated(_translator(job, folder), languages, given, languages.pivot)
    write_json(job.out / _TEST, {"table": table, "generated": [name for name in table if name not in given]})
    return _score(job, folder, languages, job.out, brief=False)


def _score_result(job: Job, brief: bool) -> Json:
    return _score(job, job.parents["model"], _languages(job), job.parents["source"], brief)


def _score(job: Job, folder: Path, languages: "Languages", tested: Path, brief: bool) -> Json:
    from tokengraft.pipeline.evaluate.translation import score_translator

    test = read_json(tested / _TEST)
    scores = score_translator(_translator(job, folder), folder, languages, test["table"], test["generated"], brief)
    write_json(job.out / _SCORES, scores)
    return {"chrf": scores.get("chrf")}
