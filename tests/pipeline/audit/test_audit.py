import json
import subprocess
import sys

import families
import numpy as np
import pytest
import tiny
import torch
import typer
from families import CYRILLIC, ENGLISH, FAMILIES, Stage
from running import invoke, invoke_json, write_jsonl
from typer.testing import CliRunner

from tokengraft import tasks
from tokengraft.cli.audit import audit
from tokengraft.pipeline.audit.measures import (
    compare_languages,
    describe_vocabulary,
    measure_fit,
    renyi_efficiency,
    script_of,
    token_premiums,
)
from tokengraft.pipeline.audit.report import audit_model
from tokengraft.pipeline.checkpoint.embeddings import Embeddings, under_trained
from tokengraft.pipeline.hub.repository import fetch, pin_model
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import read_json
from tokengraft.pipeline.vocab.editing import with_tokens
from tokengraft.pipeline.vocab.files import as_vocabulary, load_vocabulary
from tokengraft.pipeline.vocab.spelling import NEVER_IN_UTF8


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return Stage(tmp_path_factory)


def run(*arguments):
    app = typer.Typer()
    app.command()(audit)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_measures_agree_with_a_count_on_paper():
    vocabulary = as_vocabulary(tiny.listed("the", " cat", " s", "at", ".", " न", "े"))
    fit = measure_fit(vocabulary, ["the cat sat. ने"])
    assert (fit["bytes_per_token"], fit["fertility"], fit["whole_words"]) == (round(19 / 7, 3), 1.5, 0.5)
    assert token_premiums(vocabulary, {"en": ["the cat"], "other": ["the sat"]}) == {"en": 1, "other": 1.5}
    assert renyi_efficiency(np.array([3, 3, 3, 3])) == pytest.approx(1)
    assert renyi_efficiency(np.array([3, 3, 0, 0])) == pytest.approx(0.5)
    assert list(map(script_of, [" the", "кіт", "歯", "ते", "12.", "aя"])) == [
        *("Latin", "Cyrillic", "Han", "Devanagari", "none", "mixed")
    ]


def test_dead_partial_and_missing_tokens_are_found(stage):
    source = load_vocabulary(stage.write(*families.byte_level(["ab"], 256, lacking="Ą")))
    found = describe_vocabulary(with_tokens(source, ["xyz", "æŃ"]))
    assert found["unreachable"]["examples"] == ["xyz", r"\xe6\xad"]
    assert found["partial_utf8"] == {"count": 1, "examples": [r"\xe6\xad"]}
    assert (found["missing_bytes"], found["writes_any_text"]) == (["04"], False)


@pytest.mark.parametrize(("known", "mode"), [(ENGLISH, "extend"), (CYRILLIC, "prune")], ids=["new", "known"])
def test_it_says_what_auto_would_do(tmp_path, known, mode):
    """The known text's rarer words have too few examples for an automatic size, but a given one would take them."""
    tokenizer, corpus = tiny.byte_level(known, 500), write_jsonl(tmp_path / "text.jsonl", CYRILLIC)
    folder = tiny.save(tmp_path / "model", tokenizer, tiny.model(tokenizer))
    retain = write_jsonl(tmp_path / "retain.jsonl", families.babble("xyz", documents=9))
    workflow = {"model": str(folder), "corpus": {"train": str(corpus), "retain": str(retain)}}
    tasks.run(workflow, name="r", outputs=tmp_path, until="tokenizer")
    assert read_json(tmp_path / "runs/r/tokenizer/report.json")["mode"] == mode
    for flags in ([], ["--price"]):
        (report,) = invoke_json("audit", folder, "--corpus", corpus, *flags)["models"].values()
        assert report["recommendation"]["mode"] == mode
    assert ("With a size of your own" in report["recommendation"]["text"]) == (mode == "prune")


def test_with_next_to_no_text_it_asks_for_some(stage):
    for texts in ([], ["the cat"]):
        advice = audit_model(stage.folders["llama3"], texts, {})["recommendation"]
        assert advice["mode"] is None and "--corpus" in advice["text"]


@pytest.mark.slow
def test_the_trade_is_drawn_before_any_run(source_folder, corpus_file):
    arguments = "audit", source_folder, "--corpus", corpus_file, "--price"
    points = invoke_json(*arguments)["models"][str(source_folder)]["prices"]
    assert points[-1]["saved"] > 0.5
    assert f"{points[-1]['saved']:.1%}  {points[-1]['loss']:6.1%}" in invoke(*arguments).stdout
    assert "--corpus" in invoke("audit", source_folder, "--price").stderr


@pytest.mark.slow
def test_every_family_side_by_side(stage, tmp_path):
    corpus = jsonl(tmp_path / "corpus.jsonl", ({"text": text} for text in CYRILLIC[:9]))
    parallel = jsonl(tmp_path / "parallel.jsonl", [{"uk": "кіт бачить", "en": "the cat", "id": "7"}])
    arguments = [*stage.folders.values(), "--corpus", corpus, "--parallel", parallel, "--outputs", tmp_path / "out"]
    reports = json.loads(run(*arguments, "--json"))["models"]
    assert len(reports) == len(FAMILIES)
    assert all(list(report["premiums"]) == ["en", "uk"] for report in reports.values())
    assert reports[str(stage.folders["byte_level"])]["premiums"]["uk"] > 4
    table = run(*arguments).splitlines()
    assert next(line for line in table if line.startswith("premium: en")).split()[2:] == ["1.00"] * len(FAMILIES)
    assert table[-2].strip() == reports[str(stage.folders["wordpiece"])]["recommendation"]["text"]


def test_tokens_and_names_are_printed_as_plain_text(stage, tmp_path):
    source = stage.source("byte_level")
    folder = stage.write(with_tokens(source, [source.spelling.to_name(b"\x1b[31m[bold]")]).tokenizer)
    output = run(folder, "--parallel", jsonl(tmp_path / "p.jsonl", [{"en": "a", "\x1b[2Jx": "b"}]))
    assert r"\x1b[31m[bold]" in output
    assert r"premium: \x1b[2Jx" in output


def test_bad_input_is_refused(stage, tmp_path):
    folder, single = stage.folders["byte_level"], jsonl(tmp_path / "one.jsonl", [{"text": " "}])
    for arguments, message in (
        (["--corpus", single], "holds no text"),
        (["--corpus", tmp_path / "absent"], "--corpus"),
        (["--parallel", single], "two or more languages"),
        (["--language", "uk"], "--parallel"),
        (["--weights"], "no safetensors weights"),
    ):
        with pytest.raises(InputError, match=message):
            run(folder, *arguments)


def test_no_torch_without_weights(stage, corpus_file):
    code = (
        "import sys; from tokengraft.cli.audit import audit\n"
        "assert not {'numpy', 'tokenizers'} & set(sys.modules)\n"
        "audit([sys.argv[1]], [sys.argv[2]])\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code, stage.folders["llama3"], corpus_file], capture_output=True)
    assert b"would choose extend" in result.stdout
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_outliers_are_under_trained(stage, dtype):
    vocabulary = stage.source("byte_level")
    size = len(vocabulary)
    table = torch.randn(size + 20, 32, generator=torch.Generator().manual_seed(0)).to(dtype)

    def flagged(table):
        return np.flatnonzero(under_trained(vocabulary, Embeddings(table, table))).tolist()

    assert flagged(table) == []
    assert flagged(table[: size - 1]) == [size - 1]
    unused = [vocabulary.index[bytes([byte])] for byte in NEVER_IN_UTF8]
    table[[*unused, 300]] = table[300] + 0.05 * table[:14]
    table[5], table[6], table[size:] = 0, torch.nan, 0
    assert flagged(table) == sorted([5, 6, 300, *unused])


def test_a_small_trained_model_has_nothing_flagged(source_tokenizer, source_model):
    """Most of its tokens never occurred, so those are not outliers."""
    assert not under_trained(as_vocabulary(source_tokenizer), Embeddings.of(source_model)).any()


def test_weights_are_checked_and_verified_by_prompting(source_tokenizer, tmp_path):
    model = tiny.model(source_tokenizer)
    model.get_input_embeddings().weight.data[[300, 301]] = 0
    folder = tiny.save(tmp_path, source_tokenizer, model)
    found = json.loads(run(folder, "--verify", "--json"))["models"][str(folder)]["under_trained"]
    assert (found["ids"], found["prompted"], found["verified"]["count"]) == ([300, 301], 2, 2)


@pytest.mark.slow
def test_gpt2s_known_glitch_tokens_are_flagged_and_cannot_be_repeated():
    from tokengraft.pipeline.audit.weights import UNREPEATABLE, repeat_probability
    from tokengraft.pipeline.model.loading import load_model
    from tokengraft.pipeline.system.runtime import Runtime

    folder = fetch(pin_model("openai-community/gpt2", "model"), "weights")
    vocabulary, model = load_vocabulary(folder), load_model(folder, Runtime.choose("cpu", "fp32"))
    flags = under_trained(vocabulary, Embeddings.of(model))
    ids = [vocabulary.index[token] for token in (b" externalToEVA", b" river", b"ing")]
    assert flags[ids].tolist() == [True, False, False]
    assert flags.sum() < 100
    assert (repeat_probability(model, vocabulary, ids) < UNREPEATABLE).tolist() == [True, False, False]


def test_allocation_and_overlap_are_as_worked_out_on_paper():
    """`x` has the counts 3 and 1, `y` has 1 and 1, and `z` shares no token with them."""
    found = compare_languages(as_vocabulary(tiny.listed("aa", "b", "c")), {"x": ["aaaaaab"], "y": ["aab"], "z": ["c"]})
    assert found["allocation"]["x"] == {"characters_per_token": 1.75, "average_rank": 1.2}
    assert [pair["divergence"] for pair in found["overlap"]] == [0.0488, 1, 1]


def test_a_corpus_of_named_languages_is_compared(source_folder, corpus_file, tmp_path, english):
    named = "--corpus", f"uk={corpus_file}", "--corpus", f"en={write_jsonl(tmp_path / 'en.jsonl', english)}"
    (report,) = invoke_json("audit", source_folder, *named)["models"].values()
    assert report["allocation"]["en"]["characters_per_token"] > 2 > report["allocation"]["uk"]["characters_per_token"]
    (swapped,) = invoke_json("audit", source_folder, *named[2:], *named[:2])["models"].values()
    assert swapped["trials"] == report["trials"]
    assert "divergence: uk, en" in invoke("audit", source_folder, *named).stdout
    assert "names no language" in invoke_json("audit", source_folder, *named[:3], corpus_file, status=2)["error"]


def test_a_glob_in_a_folder_with_an_equals_sign_is_a_path(source_folder, tmp_path, english, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lang=en").mkdir()
    write_jsonl(tmp_path / "lang=en/a.jsonl", english)
    assert invoke_json("audit", source_folder, "--corpus", "lang=en/*.jsonl")["corpus_bytes"] > 0
