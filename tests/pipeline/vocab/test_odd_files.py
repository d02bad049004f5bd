"""Vocabulary files that repeat entries, and tokenizers that are only code."""

import json

import pytest
from families import ENGLISH, FAMILIES, Stage, pieces_of
from transformers import AutoTokenizer, BertJapaneseTokenizer

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.files import load_vocabulary


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return Stage(tmp_path_factory)


@pytest.fixture(scope="module", params=["wordpiece", "byte_level", "sentencepiece", "unigram"])
def repeating(request, stage):
    folder = stage.write(*FAMILIES[request.param]())
    definition = json.loads((path := folder / "tokenizer.json").read_text())
    model = definition["model"]
    if request.param == "wordpiece":
        names = sorted(model["vocab"], key=model["vocab"].get)
        (folder / "vocab.txt").write_text("\n".join(names + names[50:53]) + "\n")
        (folder / "config.json").write_text('{"model_type": "bert"}')
        path.unlink()
        return folder
    if request.param == "unigram":
        model["vocab"] += model["vocab"][50:53]
    else:
        model["vocab"] |= {token["content"]: token["id"] for token in definition["added_tokens"]}
        model["vocab"]["he"] = len(model["vocab"])
        model["merges"] += model["merges"][:3]
    path.write_text(json.dumps(definition))
    return folder


@pytest.mark.parametrize("mode", ["prune", "extend", "keep_size", "replace", "adopt"])
def test_repeated_entries_leave_no_gap_and_no_empty_token(stage, repeating, mode):
    source = stage.source(repeating)
    assert source.holes and not source.lengths[source.holes].any()
    if mode == "adopt":
        target = stage("byte_level", adopt=repeating)
    else:
        size = {"prune": len(source) - 10, "replace": 400, "extend": len(source) + 90}.get(mode, len(source) + 20)
        keeps = mode == "keep_size"
        target = stage(repeating, mode="extend" if keeps else mode, vocab_size=size, keep_size=keeps)
        assert len(target) == (len(source) if keeps else size)
    if mode in ("extend", "adopt"):
        assert target.names[: len(source)] == source.names
        assert pieces_of(target, ENGLISH[0]) == pieces_of(source, ENGLISH[0])
    elif mode != "keep_size":
        assert not target.holes
    loaded = AutoTokenizer.from_pretrained(stage.out)
    assert sorted(loaded.get_vocab().values()) == list(range(len(target))) and "" not in loaded.get_vocab()
    loaded.add_tokens(["zyzzyva"])
    assert loaded.convert_tokens_to_ids("zyzzyva") == len(target)


def test_a_tokenizer_that_is_only_code_is_refused_as_such(saved, tmp_path):
    names = saved("vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nあ\n")
    BertJapaneseTokenizer(str(names), subword_tokenizer_type="character").save_pretrained(tmp_path / "saved")
    with pytest.raises(InputError, match=r"^BertJapaneseTokenizer exists only as Python code"):
        load_vocabulary(tmp_path / "saved")
