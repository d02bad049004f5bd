"""NLLB, M2M100, mBART-50, Marian and T5 as translators, from their published files to their own classes again."""

import json
import re
import shutil
import unicodedata
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sacrebleu
import torch
import translators
from grafting import edit_json
from running import invoke, invoke_json, write_jsonl
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from translators import KINDS, encode, table, translate, write_table

from tokengraft import tasks
from tokengraft.pipeline.config.stages import CorpusSettings
from tokengraft.pipeline.corpus.folder import read_pairs
from tokengraft.pipeline.corpus.pairs import read_test_table
from tokengraft.pipeline.evaluate.translation import chrf
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.languages import Framer, Languages

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
TEST = table(6, seed=5)


def kinds(*quick):
    return [pytest.param(kind, marks=() if kind in quick else pytest.mark.slow) for kind in KINDS]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda kind, steps=0: translators.save(tmp_path_factory.mktemp("source") / "model", kind, steps))


@pytest.fixture
def run(source, tmp_path):
    """Gives the result, and its export if it has a model."""
    pairs = write_table(tmp_path / "pairs.jsonl", table())

    def running(kind, settings, steps=0, until=None):
        codes = dict(zip(("en", "de", "xx"), KINDS[kind][1:], strict=True))
        workflow = {"model": str(source(kind, steps)), "device": "cpu", "eval.passages": 1, "translation.codes": codes}
        workflow |= {"corpus.parallel": str(pairs), "corpus.generated_tokens": 256}
        result = tasks.run(workflow, settings=settings, name="run", outputs=tmp_path / "o", until=until)
        if result["model"]:
            invoke_json("export", "run", tmp_path / "export", "--outputs", tmp_path / "o")
        return result, tmp_path / "export"

    return running


def step(folder, kind):
    return next(folder.glob(f"o/runs/run/steps/{kind}-*"))


def read_as(folder, kind, a, b):
    """The tokens of the inputs and the labels, the forced one, and the logits of the labels' tokens."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model, loading = AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    batch, forced = encode(tokenizer, kind, a, b, TEST[a], TEST[b])
    generation = model.generation_config
    named = [generation.decoder_start_token_id, generation.pad_token_id, *(generation.bad_words_ids or [[]])[0]]
    ids = [*batch.input_ids.flatten().tolist(), *batch.labels.flatten().tolist(), *named, *filter(None, [forced])]
    logits = model(**batch).logits.gather(2, batch.labels[..., None])
    return type(tokenizer), tokenizer.convert_ids_to_tokens(ids), logits


def assert_reads_as_before(folder, export, kind):
    for a, b in [("en", "de"), *([("de", "en")] if KINDS[kind][0] in ("m2m_100", "mbart") else [])]:
        before, after = (read_as(one, kind, a, b) for one in (folder, export))
        assert after[1] == before[1] and (after[0] is before[0] or kind == "t5")
        torch.testing.assert_close(after[2], before[2])


@pytest.mark.parametrize("kind", kinds("marian", "mbart50"))
def test_a_pruned_model_switches_languages_as_its_source_does(run, source, kind):
    size = len(load_vocabulary(source(kind))) - 8
    settings = {"language": "de", "tokenizer.mode": "prune", "tokenizer.vocab_size": size, "train.tokens": 0}
    result, export = run(kind, settings)
    assert len(AutoTokenizer.from_pretrained(export)) == size
    assert_reads_as_before(source(kind), export, kind)
    passed = {one["name"]: one["passed"] for one in result["check"]["checks"]}
    assert passed["unknown"] and passed["export"] and passed["tokenizer"] and "loss" in passed


@pytest.mark.parametrize("kind", kinds("m2m100", "nllb"))
def test_a_new_language_has_a_code_and_tokens_and_the_old_ones_are_read_as_before(run, source, tmp_path, kind):
    _, export = run(kind, {"language": "xx", "translation.like": "de", "train.tokens": 0}, until="init")
    assert_reads_as_before(source(kind), export, kind)
    tokenizer, languages = AutoTokenizer.from_pretrained(export), Languages.load(step(tmp_path, "pairs"))
    framer = Framer(load_vocabulary(export), 96)
    for way in languages.directions:
        text, translation = TEST[way.source][:1], TEST[way.target][:1]
        batch, _ = encode(tokenizer, kind, way.source, way.target, text, translation)
        assert framer.inputs(way, text)[0].tolist() == batch.input_ids[0].tolist()
        assert framer.labels(way, translation)[0].tolist() == batch.labels[0].tolist()
        assert tokenizer.decode(batch.labels[0], skip_special_tokens=True) == translation[0]
    assert len(tokenizer(text_target=TEST["xx"][0]).input_ids) < len(TEST["xx"][0]) / 2
    assert tokenizer.unk_token_id not in tokenizer(text_target=TEST["xx"][0].upper()).input_ids
    if languages.like and kind != "t5":
        rows = AutoModelForSeq2SeqLM.from_pretrained(export).get_input_embeddings().weight
        assert torch.equal(*rows[tokenizer.convert_tokens_to_ids([languages.code, languages.like])])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nllb", "marian"])
def test_a_model_writes_a_new_script_when_asked_and_keeps_its_own_language_by_replay(run, tmp_path, kind):
    """In this budget the tiny Marian learns the switch and some words, so only NLLB is held to translating."""
    test = write_table(tmp_path / "test.jsonl", TEST)
    settings = {"language": "xx", "train.tokens": 40_000}
    settings |= {"translation.like": "de", "translation.test": str(test), "corpus.retain_share": 0.25}
    result, export = run(
        kind, settings | {"corpus.generated_tokens": 1024, "train.body_learning_rate": 5e-3}, steps=300
    )
    before, after = (result["metrics"][name]["directions"] for name in ("source", "trained"))
    for target, script in {"xx": "CYRILLIC", "de": "LATIN"}.items():
        letters = list(filter(str.isalpha, "".join(translate(export, kind, "en", target, TEST["en"]))))
        assert sum(script in unicodedata.name(letter) for letter in letters) > 0.8 * len(letters)
    assert before["en → xx"]["chrf"] < 5
    assert result["metrics"]["trained"]["bits_per_byte"] < result["metrics"]["init"]["bits_per_byte"] / 2
    if kind == "nllb":
        assert after["en → xx"]["chrf"] > 55 > 1.5 * after["en → xx"]["chance_chrf"]
    assert after["en → de"]["chrf"] > 0.9 * before["en → de"]["chrf"] > 50
    for name, figures in after.items():
        a, b = name.split(" → ")
        stock = sacrebleu.corpus_chrf(translate(export, kind, a, b, TEST[a]), [TEST[b]]).score
        assert figures["chrf"] == pytest.approx(stock, abs=1e-3)
    assert not set(TEST["en"]) & {en for en, _ in read_pairs(step(tmp_path, "pairs"), 1e9)}
    assert "chrF, en → xx" in (tmp_path / "o/runs/run/report.html").read_text()
    scored = invoke_json("eval", "run", export, "--outputs", tmp_path / "o", status=int(not result["check"]["passed"]))
    assert scored["metrics"]["directions"] == after


def test_check_fails_a_language_that_was_not_learned_and_text_that_stays_unknown(run, tmp_path):
    foreign = TEST | {"xx": [text + " ᚠᚢᚦ" for text in TEST["xx"]]}
    settings = {"language": "xx", "translation.like": "de", "train.tokens": 512}
    result, _ = run("marian", settings | {"translation.test": str(write_table(tmp_path / "test.jsonl", foreign))})
    failed = {(one["name"], one["title"]) for one in result["check"]["checks"] if one["passed"] is False}
    assert {("translation", "chrF, en → xx"), ("unknown", "text that is read as unknown, in xx")} <= failed
    assert result["metrics"]["source"]["unknown"]["xx"]["unknown_share"] > 0.8
    assert (
        result["stages"]["train"]["state"] == "done" and invoke("check", "run", "--outputs", tmp_path / "o").exit_code
    )


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["prune", "extend"])
def test_with_text_alone_the_source_writes_the_other_language(run, source, tmp_path, mode):
    texts = [" ".join(table(3, seed)["de"]) + " Tatsache." for seed in range(100)]
    corpus = write_jsonl(tmp_path / "de.jsonl", texts)
    settings = {"language": "de", "corpus.parallel": None, "corpus.train": str(corpus), "tokenizer.mode": mode}
    result, export = run("nllb", settings | {"train.tokens": 256}, steps=300)
    figures = result["metrics"]["trained"]["directions"]
    assert {name: own["has_references"] for name, own in figures.items()} == {"de → en": False, "en → de": True}
    assert translate(export, "nllb", "de", "en", TEST["de"]) == translate(
        source("nllb", 300), "nllb", "de", "en", TEST["de"]
    )


def test_a_marian_model_reads_a_new_language_with_no_code_and_replays_from_retained_text(run, tmp_path):
    retain = write_jsonl(tmp_path / "en.jsonl", [" ".join(table(2, seed)["en"]) for seed in range(40)])
    settings = {"language": "xx", "translation.like": "en", "corpus.parallel.source": "de", "train.tokens": 512}
    with pytest.raises(InputError, match=r"set corpus\.retain to text in en"):
        run("marian", settings)
    _, export = run("marian", settings | {"corpus.retain": str(retain)}, until="train")
    tokenizer, stored = AutoTokenizer.from_pretrained(export), step(tmp_path, "sentences") / "sentences.json"
    assert not tokenizer.supported_language_codes and len(tokenizer.tokenize(TEST["xx"][0])) < len(TEST["xx"][0]) / 2
    assert tokenizer.pad_token_id == len(tokenizer) - 1
    assert [set(one) for one in json.loads(stored.read_text())["replayed"]] == [{"en", "de"}]


def test_a_test_is_read_with_its_languages_nested_as_the_hub_has_them(tmp_path):
    languages = Languages("xx", "en", ["de", "fr"], [], [])
    nested = {"translation": pa.table(TEST).to_pylist()}
    pq.write_table(pa.table(nested), tmp_path / "test.parquet")
    for path in (write_table(tmp_path / "test.jsonl", nested), tmp_path / "test.parquet"):
        assert read_test_table(str(path), languages, CorpusSettings()) == TEST


def test_chrf_is_sacrebleus():
    figures = chrf(TEST["de"], references := table(6, seed=6)["de"])
    assert figures["chrf"] == pytest.approx(sacrebleu.corpus_chrf(TEST["de"], [references]).score, abs=1e-4)
    assert figures["chrf_interval"][0] < figures["chrf"] < figures["chrf_interval"][1]


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("nllb", {"language": "xx"}, "has no language xxx_Cyrl.*set translation.like"),
        (
            "nllb",
            {"language": "de", "translation.codes": {"en": "en"}},
            "translation.codes.de to its code, such as deu_Latn",
        ),
        ("nllb", {"language": "xx", "translation.like": "de", "translation.codes.xx": "xx"}, "look like ukr_Cyrl"),
        ("nllb", {"language": "de", "translation.like": "en"}, "has de already"),
        ("nllb", {"language": "de", "tokenizer.mode": "replace"}, "set tokenizer.mode to extend or prune"),
        ("nllb", {"language": "de", "tokenizer.words": ["Katze"]}, "tokenizer.words does not work"),
        ("marian", {"language": "xx", "translation.like": "de", "tokenizer.mode": "prune"}, "mode to extend"),
        ("marian", {"language": "de", "corpus.parallel": None, "corpus.train": __file__}, "translates only en → de"),
        ("marian", {"language": "de", "translation.test": __file__}, "translation.test"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_any_stage(run, tmp_path, kind, settings, cause):
    with pytest.raises(InputError, match=cause):
        run(kind, settings)
    assert not list(tmp_path.rglob("*.parquet"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "target.spm").unlink(), "lacks target.spm"),
        (lambda folder: (folder / "source.spm").write_text("version https"), "is no SentencePiece model"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", separate_vocabs=True), "one vocabulary for its"),
    ],
)
def test_marian_files_that_cannot_be_used_are_refused_for_the_true_reason(source, tmp_path, damage, cause):
    damage(folder := Path(shutil.copytree(source("marian"), tmp_path / "model")))
    with pytest.raises(InputError, match=re.escape(cause)):
        load_vocabulary(folder)
