"""No stale cache: whatever can change a result is in some step's key."""

import json
import shutil
from contextlib import suppress

import pytest
import tiny
from running import write_jsonl
from workflow_keys import workflow_keys

from tokengraft.pipeline import InputError
from tokengraft.tasks.plan.request import read_request
from tokengraft.tasks.runs.run import Run
from tokengraft.tasks.store.artifacts import Store

# They say where or how the work is done, or watched, and not what comes of it.
OPERATIONAL = {
    "device",
    "train.checkpoint_steps",
    "train.gradient_checkpointing",
    "train.processes",
    "train.strategy",
    "train.tracker",
}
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
    assert {key: found for key, found in outcomes.items() if not found} == dict.fromkeys(OPERATIONAL, False)


def test_a_step_that_reads_text_has_its_encoding_in_its_own_key(plan_of):
    """A parent counts by its bytes, so the corpus step cannot answer for the others."""
    files = {"tokenizer.words_file", "eval.labelled", "corpus.train", "corpus.test", "corpus.retain", "corpus.parallel"}
    settings = dict.fromkeys(files, "a.jsonl") | {"tokenizer.mode": "extend"}
    western, cyrillic = (plan_of(settings | {"corpus.encoding": name}).steps for name in ("cp1252", "cp1251"))
    readers = [name for name, step in western.items() if files & set(step.inputs)]
    assert {"tokenizer", "score:source"} <= set(readers)
    assert not [name for name in readers if western[name].ingredients == cyrillic[name].ingredients]
