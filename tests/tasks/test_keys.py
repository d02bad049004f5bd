"""No stale cache: every setting is in some step's key, and no step can read what is not in its own."""

import json
import shutil
from contextlib import suppress
from functools import partial

import pytest
import task_models
import tiny
from running import write_jsonl
from workflow_keys import workflow_keys

from tokengraft import tasks
from tokengraft.pipeline import InputError
from tokengraft.pipeline.config.catalog import METHODS
from tokengraft.pipeline.config.section import HiddenKey
from tokengraft.tasks.plan.request import read_request
from tokengraft.tasks.runs.run import Run
from tokengraft.tasks.steps.step import OPERATIONAL, Job, Step
from tokengraft.tasks.store.artifacts import Store

BASE = {"model": "a", "language": "uk", "device": "cpu", "precision": "fp32", "tokenizer.mode": "replace"}
TEXT = {"corpus.train": "a.jsonl"}
# Each key works in one of these at least.
CONTEXTS = [
    TEXT | {"tokenizer.mode": "extend", "train.tokens": 1024},
    TEXT | {"init.method": "auto", "align.encoder": "a", "corpus.parallel.path": "a.jsonl"},
    TEXT | {"tokenizer.mode": "prune"},
    TEXT | {"tokenizer.mode": "adopt", "tokenizer.from": "a", "init.method": "auto", "align.encoder": "a"},
    {"corpus.languages.uk.train": "a.jsonl"},
    {"corpus.train.dataset": "./a"},
]
NAMED = {
    "model": ["b"],
    "language": ["de"],
    "corpus.encoding": ["cp1251"],
    "init.overrides": [{"a": "b"}],
    "translation.codes": [{"a": "b"}],
    "init.candidates": [["mean", "retok"]],
    "init.hypernetwork": ["network"],
    "device": ["auto"],
}
VALUES = [0.37, 377, "b.jsonl", "./b", True, False]


@pytest.fixture
def plan_of(tmp_path, monkeypatch, source_folder, source_tokenizer):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(source_folder, "a")
    tiny.save(tmp_path / "b", source_tokenizer, tiny.model(source_tokenizer))
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", [name])
    (tmp_path / "network").mkdir()
    for name in ("hypernetwork.json", "hypernetwork.safetensors", "word_counts.json"):
        fields = dict.fromkeys(("format", "source", "kind", "tokens", "tokens_sha256"), 1)
        (tmp_path / "network" / name).write_text(json.dumps(fields))
    store = Store(tmp_path / "outputs")
    return lambda settings: Run(store, "run", read_request(None, BASE | settings, "run").cells["run"]).plan


def keys_and_choices():
    """Of the keys that have none inside them. Those of a Hub dataset are tried under corpus.train alone."""
    lines = [line.replace("*", "uk") for line in workflow_keys()]
    lines = [
        line
        for line in lines
        if line.startswith("corpus.train") or not line.endswith((".dataset", ".config", ".split"))
    ]
    keys = {line for line in lines if ": " not in line}
    sections = {key.rpartition(".")[0] for key in keys} | {"corpus.languages"}
    return {
        key: sorted(line.partition(": ")[2] for line in lines if line.startswith(f"{key}: ")) for key in keys - sections
    }


def test_every_workflow_key_changes_some_steps_hash_or_is_operational(plan_of):
    before = [plan_of(context).identities for context in CONTEXTS]

    def changes_a_hash(key, values):
        """None if no value suits it."""
        found = None
        for context, identities in zip(CONTEXTS, before, strict=True):
            for value in values:
                with suppress(InputError):
                    if found := plan_of(context | {key: value}).identities != identities:
                        return True
        return found

    outcomes = {key: changes_a_hash(key, NAMED.get(key) or [*own, *VALUES]) for key, own in keys_and_choices().items()}
    assert len(outcomes) > 80
    unhashed = (*OPERATIONAL, "train.minutes")  # which becomes train.tokens
    assert {key: found for key, found in outcomes.items() if not found} == dict.fromkeys(unhashed, False)


def test_a_step_that_reads_text_has_its_encoding_in_its_own_key(plan_of):
    """A parent counts by its bytes, so the corpus step cannot answer for the others."""
    files = {"tokenizer.words_file", "eval.labelled", "corpus.train", "corpus.test", "corpus.retain", "corpus.parallel"}
    settings = dict.fromkeys(files, "a.jsonl") | {"tokenizer.mode": "extend"}
    western, cyrillic = (plan_of(settings | {"corpus.encoding": name}).steps for name in ("cp1252", "cp1251"))
    readers = [name for name, step in western.items() if files & set(step.inputs)]
    assert {"tokenizer", "score:source"} <= set(readers)
    assert not [name for name in readers if western[name].ingredients == cyrillic[name].ingredients]


def job_of(plan, name):
    return Job(plan.steps[name], plan.inputs, {}, None, None, None)


def test_a_step_reads_its_own_settings_and_the_operational_ones_and_no_other(plan_of):
    plan = plan_of(TEXT | {"train.batch_size": 7, "train.sequence_length": 64, "train.processes": 3})
    train = job_of(plan, "reading").workflow.train
    assert (train.sequence_length, train.processes) == (64, 3)
    with pytest.raises(HiddenKey, match="batch_size"):
        getattr(train, "batch_size", "a default does not hide it")
    with pytest.raises(HiddenKey, match="untie"):
        assert job_of(plan, "train").workflow.unties


def test_a_step_reads_the_values_that_are_hashed_and_not_the_workflows(plan_of):
    settings = {"init.method": "auto", "init.candidates": "retok", "init.probe_tokens": 77, "train.clip": 5}
    plan = plan_of(TEXT | settings | {"precision": "auto"})
    probe = job_of(plan, "probe:retok").workflow
    assert (probe.train.tokens, probe.train.clip, probe.precision) == (77, 1, "fp32")
    assert job_of(plan, "init:retok").workflow.init.method == "retok"


def test_a_step_is_given_only_the_inputs_that_it_hashes(plan_of):
    languages = {"uk": {"train": "a.jsonl", "weight": 3}}
    plan = plan_of({"corpus": {"languages": languages, "retain": "b.jsonl"}, "train.teacher": "b"})
    corpus, tokenizer = (job_of(plan, name) for name in ("corpus", "tokenizer"))
    assert corpus.workflow.corpus.languages["uk"].train and not corpus.workflow.corpus.retain
    assert tokenizer.workflow.corpus.languages["uk"].weight == 3 and not tokenizer.workflow.train.teacher
    assert tokenizer.folder("model", "tokenizer").name == "a"
    for read in (lambda: corpus.workflow.corpus.languages["uk"].weight, lambda: tokenizer.folder("model", "weights")):
        with pytest.raises(HiddenKey):
            read()


def test_what_a_build_is_bound_to_is_hashed_or_refused():
    def build(job, size):
        return {"size": size}

    assert Step("a", "corpus", partial(build, size=3), {"seed": 1}).ingredients["settings"] == {"seed": 1, "size": 3}
    for knowing in (partial(build, 3), lambda job: build(job, 3)):
        with pytest.raises(AssertionError, match="more than its key"):
            Step("a", "corpus", knowing)


@pytest.mark.parametrize(
    ("key", "value", "rebuilt"),
    [
        ("train.learning_rate", 0.002, ["train", "eval"]),
        ("init.method", "retok", ["init", "train", "eval"]),
        ("eval.passages", 3, ["eval"]),
        ("tokenizer.vocab_size", 320, ["tokenizer", "align", "init", "train", "eval"]),
        ("train.checkpoint_steps", 3, []),
    ],
)
def test_a_setting_makes_stale_only_what_depends_on_it(workflow, finished_outputs, key, value, rebuilt):
    run = Run(Store(finished_outputs), "new", read_request(workflow, {key: value}, "new").cells["new"])
    assert list(dict.fromkeys(step.stage for step in run.plan.unbuilt(None))) == rebuilt


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"hypernetwork"}))
def test_each_method_declares_the_settings_that_it_reads(workflow, tmp_path, target_tokenizer, english, method):
    pairs = zip(*(tiny.documents(grammar, 40, 1, seed=3) for grammar in (tiny.ENGLISH, tiny.UKRAINIAN)), strict=True)
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps({"en": en, "uk": uk}) + "\n" for en, uk in pairs))
    settings = {
        "tokenizer": {"from": tiny.save(tmp_path / "donor", target_tokenizer, tiny.model(target_tokenizer))},
        "init": {"method": method, "overrides": {"a": "b"}},
        "align": {"encoder": task_models.save(tmp_path / "encoder", "embedding", english), "cooccurrence.epochs": 1},
        "corpus.parallel": tmp_path / "pairs.jsonl",
    }
    result = tasks.run(workflow, settings=settings, outputs=tmp_path / "outputs", until="init")
    assert result["stages"]["init"]["state"] == "done"
