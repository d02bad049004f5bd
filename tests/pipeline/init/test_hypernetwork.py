"""A hypernetwork, from the command that trains it to the rows and the dynamic tokens that it gives."""

import copy
import shutil
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import task_models
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from running import built, invoke, invoke_json, write_jsonl
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline import DynamicTokenizer, InputError, transplant
from tokengraft.pipeline.evaluate.scorer import Scorer
from tokengraft.pipeline.experimental.tokenizations import merge_pairs
from tokengraft.pipeline.train.engine import Engine
from tokengraft.pipeline.train.spec import plain_score
from tokengraft.pipeline.vocab.files import as_vocabulary

SMALL = {"train.tokens": 8192, "train.sequence_length": 32, "corpus.generated_tokens": 1024, "device": "cpu"}
UNSEEN = tiny.documents(tiny.UKRAINIAN, 3, seed=9)


def command(model, folder, out="network", **settings):
    flags = [f"--set={key}={value}" for key, value in (SMALL | settings).items()]
    return (
        "hypernetwork",
        model,
        "--corpus",
        folder / "uk.jsonl",
        "--out",
        folder / out,
        "--outputs",
        folder / "o",
        *flags,
    )


@pytest.fixture(scope="module")
def network(tmp_path_factory, source_folder, ukrainian):
    write_jsonl((folder := tmp_path_factory.mktemp("hypernetwork")) / "uk.jsonl", ukrainian)
    invoke_json(*command(source_folder, folder))
    return folder / "network"


def cost(model, tokenizer):
    reader = Scorer(model, as_vocabulary(tokenizer))
    return reader.cross_entropy(reader.encode(*UNSEEN))


def test_it_beats_the_mean_of_pieces_with_no_corpus(network, source_model, source_tokenizer, target_tokenizer):
    tokenizers = source_tokenizer, target_tokenizer
    composed = transplant(source_model, *tokenizers, "hypernetwork", settings={"init.hypernetwork": str(network)})
    assert cost(composed, target_tokenizer) < 0.8 * cost(
        transplant(source_model, *tokenizers, "retok"), target_tokenizer
    )
    assert "hypernetwork" in (network / "README.md").read_text()


def test_its_folder_holds_no_path_so_elsewhere_it_needs_the_model(network, source_folder, tmp_path, monkeypatch):
    assert not [path for path in network.iterdir() if f"{source_folder.parent.name}/".encode() in path.read_bytes()]
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=f"{source_folder.name}, .* as `model`"):
        DynamicTokenizer.load(network)
    assert DynamicTokenizer.load(network, source_folder)("кіт")["inputs_embeds"].isfinite().all()


def test_it_is_cached_and_resumes_to_the_same_weights(network, source_folder, monkeypatch):
    assert invoke_json(*command(source_folder, network.parent))["cached"]
    step, short = Engine.step, {"train.tokens": 1024, "train.checkpoint_steps": 3}
    shutil.copytree(network.parent, other := network.parent.with_name("hypernetwork-copy"), symlinks=True)
    invoke_json(*command(source_folder, other, "whole", **short))
    with monkeypatch.context() as broken:
        broken.setattr(Engine, "step", lambda *given: step(*given) if given[-1] < 4 else 1 / 0)
        assert invoke(*command(source_folder, network.parent, "resumed", **short)).exit_code == 1
    invoke_json("gc", "--yes", "--outputs", network.parent / "o")
    assert invoke_json(*command(source_folder, network.parent, "resumed", **short))["resumed_from_step"] == 3
    whole, resumed = (
        load_file(one / "hypernetwork.safetensors") for one in (other / "whole", network.parent / "resumed")
    )
    assert all(whole[name].equal(resumed[name]) for name in whole)


def test_its_folder_is_never_written_over_and_gc_waits_for_a_copy(network, source_folder, tmp_path, monkeypatch):
    write_jsonl(tmp_path / "uk.jsonl", tiny.documents(tiny.UKRAINIAN))
    short, gc = {"train.tokens": 256}, ("gc", "--outputs", tmp_path / "o")
    shutil.copytree(network, tmp_path / "other")
    assert "already holds" in invoke_json(*command(source_folder, tmp_path, "other", **short), status=2)["error"]
    with monkeypatch.context() as broken:
        broken.setattr("tokengraft.pipeline.experimental.stored_hypernetwork.write_hypernetwork_card", lambda *_: 1 / 0)
        invoke_json(*command(source_folder, tmp_path, **short), status=1)
    assert "only copy" in str(invoke_json(*gc)["spared"])
    invoke_json(*command(source_folder, tmp_path, **short))
    (tmp_path / "network/README.md").write_text("mine")
    assert invoke_json(*command(source_folder, tmp_path, **short))["cached"]
    assert (tmp_path / "network/README.md").read_text() == "mine"
    (tmp_path / "network").rename(tmp_path / "away")
    assert "only copy" in str(invoke_json(*gc)["spared"])
    (tmp_path / "away").rename(tmp_path / "network")
    assert any("hypernetwork" in name for name in invoke_json(*gc)["removed"])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "strategy"), [("causal", "ddp"), ("causal", "fsdp"), ("embedding", "ddp")])
def test_two_processes_train_it_as_one_does(source_folder, tmp_path, ukrainian, kind, strategy):
    letters = ["the quick fox", " ".join(sorted(set(ukrainian[0])))]
    model = source_folder if kind == "causal" else task_models.save(tmp_path / "encoder", kind, letters)

    def validation(processes):
        (folder := tmp_path / str(processes)).mkdir()
        write_jsonl(folder / "uk.jsonl", ukrainian)
        settings = {"train.tokens": 2048, "train.processes": processes, "train.strategy": strategy}
        made = invoke_json(*command(model, folder, **settings))
        assert made["processes"] == processes
        return plain_score(made["validation"][-1])

    assert validation(2) == pytest.approx(validation(1), rel=5e-3)


def test_an_extension_can_keep_every_old_row(network, workflow, source_model, tmp_path):
    size = len(old := source_model.lm_head.weight)
    settings = {"init.hypernetwork": str(network), "tokenizer.mode": "extend", "tokenizer.vocab_size": size + 30}

    def head(rows):
        result = tasks.run(workflow, settings=settings | {"train.rows": rows}, outputs=tmp_path / "o", until="init")
        return load_file(f"{result['model']}/model.safetensors")["lm_head.weight"][:size]

    assert not head("auto").equal(old) and head("new").equal(old)


def test_it_warns_of_a_language_that_it_never_saw(network, source_model, source_tokenizer, target_tokenizer, caplog):
    greek = tiny.byte_level(["η γάτα βλέπει την πόλη, και ο σκύλος αγαπά το σπίτι."] * 20, eos_token=tiny.END)
    for tokenizer, warns in ((target_tokenizer, False), (greek, True)):
        transplant(
            source_model, source_tokenizer, tokenizer, "hypernetwork", settings={"init.hypernetwork": str(network)}
        )
        assert ("corpus lacks" in caplog.text) == warns


def test_a_run_starts_from_it_and_sees_it_change(network, workflow, outputs, tmp_path):
    own = shutil.copytree(network, tmp_path / "network")
    result = tasks.run(workflow, settings={"init.hypernetwork": str(own)}, name="h", outputs=outputs)
    assert invoke_json("inspect", "h", "init", "--outputs", outputs)["report"]["method"] == "hypernetwork"
    assert result["metrics"]["trained"]["bits_per_byte"] < result["metrics"]["init"]["bits_per_byte"]
    (own / "word_counts.json").write_text('{"words": [], "counts": []}')
    assert built(invoke_json("rerun", "h", "--until", "init", "--outputs", outputs)) == ["init"]


def test_it_serves_a_fine_tune_and_refuses_a_stranger(network, source_model, source_tokenizer, target_tokenizer):
    def graft(model, tokenizer=source_tokenizer, **settings):
        settings["init.hypernetwork"] = str(network)
        return transplant(model, tokenizer, target_tokenizer, "hypernetwork", settings=settings)

    tuned = copy.deepcopy(source_model)
    tuned.get_input_embeddings().weight.data.mul_(1.02)
    ours, theirs = graft(tuned), graft(source_model)
    assert cost(ours, target_tokenizer) == pytest.approx(cost(theirs, target_tokenizer), rel=0.1)
    assert not ours.lm_head.weight.equal(theirs.lm_head.weight)
    with pytest.raises(InputError, match="unrelated embeddings"):
        graft(tiny.model(source_tokenizer, seed=3))
    with pytest.raises(InputError, match="another tokenizer"):
        graft(tiny.model(target_tokenizer), target_tokenizer)
    with pytest.raises(InputError, match="stay tied"):
        graft(source_model, **{"init.untie": False})


def test_bad_input_is_refused_and_nothing_is_lost(network, source_folder, workflow, tmp_path):
    (network.parent / "mine").mkdir()
    (network.parent / "mine/notes.txt").write_text("mine")
    assert "already holds" in invoke_json(*command(source_folder, network.parent, "mine"), status=2)["error"]
    assert "cannot be made" in invoke_json(*command(source_folder, network.parent, "uk.jsonl/x"), status=2)["error"]
    assert "does nothing" in invoke_json(*command(source_folder, tmp_path, **{"train.body": "lora"}), status=2)["error"]
    damaged = shutil.copytree(network, tmp_path / "damaged")
    (damaged / "hypernetwork.safetensors").write_bytes(b"half")
    for settings, words in (
        ({"init.method": "hypernetwork"}, "set init.hypernetwork"),
        ({"init.hypernetwork": str(tmp_path / "none")}, "holds no hypernetwork"),
        ({"init.hypernetwork": str(damaged)}, "is damaged"),
    ):
        with pytest.raises(InputError, match=words):
            tasks.run(workflow, settings=settings, outputs=tmp_path / "o")
    assert not (tmp_path / "o/store").exists()


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=40))
def test_the_first_merge_is_of_a_most_frequent_pair_everywhere(symbols):
    ids, joins = np.array([one for one, _ in symbols]), np.array([False] + [joins for _, joins in symbols[1:]])

    def places(pair):
        found = []
        for i in np.flatnonzero(joins):
            found += [i] if (ids[i - 1], ids[i]) == pair and i - 1 not in found else []
        return found

    options = [places(pair) for pair in Counter(pairwise(ids))] or [[]]
    absorbed = np.flatnonzero(~merge_pairs(ids, joins, 1)).tolist()
    assert absorbed in options and len(absorbed) == max(map(len, options))


@pytest.fixture(scope="module")
def dynamic(network):
    return DynamicTokenizer.load(network)


def test_no_merges_is_the_sources_own_input(dynamic, source_model, source_tokenizer):
    texts, padding = ["кіт бачить місто", f"a dog{tiny.END}", ""], copy.deepcopy(source_tokenizer)
    padding.pad_token = tiny.END
    own, batch = padding(texts, padding=True, return_tensors="pt"), dynamic(texts, merges=0)
    assert batch["attention_mask"].equal(own["attention_mask"])
    assert batch["inputs_embeds"].equal(source_model.get_input_embeddings()(own["input_ids"]))


def test_it_saves_the_share_and_points_back_at_the_text(dynamic, source_model):
    before, batch = (
        dynamic(UNSEEN, merges=0),
        dynamic(UNSEEN, saving=0.3, return_offsets_mapping=True, padding_side="left"),
    )
    assert 0.3 <= 1 - batch["attention_mask"].sum() / before["attention_mask"].sum() < 0.36
    for text, spans, mask in zip(UNSEEN, batch.pop("offset_mapping"), batch["attention_mask"], strict=True):
        assert mask[-1] and {i for start, end in spans[mask > 0].tolist() for i in range(start, end)} == set(
            range(len(text))
        )
    assert source_model.generate(**batch, max_new_tokens=2, do_sample=False).shape == (3, 2)


def test_digits_markers_and_words_stay_apart(dynamic):
    text = f"кіт 9087 кіт{tiny.END}кіт, кіт"
    spans = dynamic(text, saving=1, return_offsets_mapping=True)["offset_mapping"][0].tolist()
    parts = [text[start:end].strip() for start, end in spans]
    assert list(filter(None, parts)) == ["кіт", *"9087", "кіт", tiny.END, "кіт", ",", "кіт"]


def test_a_small_cache_changes_nothing(network, dynamic, source_model):
    small = DynamicTokenizer.load(network, source_model, cache_size=2)
    for texts in (UNSEEN, UNSEEN[:1], UNSEEN):
        torch.testing.assert_close(small(texts, merges=30)["inputs_embeds"], dynamic(texts, merges=30)["inputs_embeds"])
        assert len(small._cache) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"merges": 1, "saving": 0.1},
        {"saving": 20},
        {"merges": -1},
        {"merges": 0.2},
        {"padding_side": "Left"},
        {"max_length": -1},
    ],
    ids=str,
)
def test_an_unclear_option_is_refused(dynamic, options):
    with pytest.raises(InputError, match=next(iter(options))):
        dynamic(["a"], **options)


@pytest.mark.slow
def test_an_encoder_learns_to_read_merged_input(tmp_path, ukrainian):
    folder = task_models.save(tmp_path / "encoder", "embedding", ["the quick fox", " ".join(sorted(set(ukrainian[0])))])
    write_jsonl(tmp_path / "uk.jsonl", ukrainian)
    curve = invoke_json(*command(folder, tmp_path))["validation"]
    assert curve[-1]["divergence"] < curve[0]["divergence"]
    model, merging = AutoModel.from_pretrained(folder), DynamicTokenizer.load(tmp_path / "network")
    own = AutoTokenizer.from_pretrained(folder)(["кіт бачить місто."], return_tensors="pt")
    assert model(**merging(["кіт бачить місто."], merges=0))[0].equal(model(**own)[0])
    assert merging(["кіт бачить місто."])["inputs_embeds"].shape[1] < own["input_ids"].shape[1]
