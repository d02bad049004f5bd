import copy
import html
import json
import re
import shutil
import subprocess
import sys

import pytest
import running
import tiny
from running import invoke, invoke_json
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForMaskedLM

from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.vocab.files import as_vocabulary, load_vocabulary
from tokengraft.tasks.report import pages
from tokengraft.tasks.report.findings import judge
from tokengraft.tasks.report.tokens import TokenUsage, merge_savings, readable, remaining_loss, stretches, token_label
from tokengraft.tasks.runs.records import find_records
from tokengraft.tasks.store.artifacts import Store


def sections(page):
    """The words of each section, by its id."""
    found = re.findall(r'<section id="(\w+)">(.*?)</section>', page.read_text("utf-8"), re.DOTALL)
    return {name: " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split()) for name, body in found}


def run(outputs, content, *flags, name="other"):
    file = running.write_yaml(outputs.parent / "w.yaml", content)
    return invoke_json("run", file, "--name", name, "--outputs", outputs, *flags)


def test_a_report_holds_every_section_and_the_run_s_own_figures(outputs):
    page = outputs / "runs/first/report.html"
    assert invoke_json("report", "first", "--outputs", outputs) == {"report": str(page), "runs": {"first": str(page)}}
    shown, metrics = sections(page), json.loads((outputs / "runs/first/eval/metrics.json").read_text())
    assert list(shown) == ["verdict", "sentences", "curves", "loss", "tokens", "samples", "scores", "stages"]
    saved = 1 - metrics["source"]["bytes_per_token"] / metrics["trained"]["bytes_per_token"]
    assert f"needs {saved:.0%} fewer tokens" in shown["verdict"]
    for model in ("source", "trained", "bigram"):
        assert f"{metrics[model]['bits_per_byte']:.3f}" in shown["verdict"]
    assert metrics["source"]["samples"][0]["prompt"] in shown["samples"]
    assert "Decode, in bytes a second" in shown["verdict"] and "prefill, in bytes a second" in shown["scores"]
    assert "built for this run" in shown["stages"]
    assert page.read_text().count("<svg") == 3
    ids = re.findall(r' id="([^"]+)"', page.read_text())
    assert len(ids) == len(set(ids))


def test_the_loss_by_group_adds_up_to_the_score(finished_outputs):
    (record,) = find_records(Store(finished_outputs), ["first"])
    loss = remaining_loss(TokenUsage(record, load_vocabulary(record.artifact("tokenizer").folder)))
    for rows in (loss["by_kind"], loss["by_frequency"]):
        for model in ("init", "trained"):
            whole = sum(row["text_share"] * row[model] for row in rows)
            assert whole == pytest.approx(record.metrics[model]["bits_per_byte"], abs=1e-3)
    costs = [token["trained"] for token in loss["worst"]]
    assert len(costs) > 1 and costs == sorted(costs, reverse=True)


def test_run_writes_a_missing_page_and_leaves_one_that_is_there(outputs, workflow):
    page = outputs / "runs/other/report.html"
    assert "report" not in run(outputs, workflow, "--dry-run")
    assert run(outputs, workflow)["report"] == str(page)
    assert "cached from first" in sections(page)["stages"]
    page.write_text("kept")
    assert run(outputs, workflow)["report"] == str(page) and page.read_text() == "kept"


def test_a_page_that_cannot_be_written_does_not_fail_the_run(outputs, monkeypatch):
    def full_disk(*arguments):
        raise OSError("No space left on device")

    (outputs / "runs/first/report.html").unlink()
    monkeypatch.setattr(pages, "_write", full_disk)
    result = invoke("rerun", "first", "--outputs", outputs, "--json")
    assert result.exit_code == 0 and "report" not in json.loads(result.stdout)
    assert "the report of first was not written (No space left on device)" in result.stderr


def test_a_report_needs_no_torch_and_a_cached_run_no_plotting(outputs):
    code = (
        "import sys; from tokengraft.cli.main import app; app(sys.argv[1:], standalone_mode=False); "
        "print(*{'torch', 'transformers', 'matplotlib'} & set(sys.modules))"
    )
    for command, expected in (("report", "matplotlib"), ("rerun", "")):
        done = subprocess.run(
            [sys.executable, "-c", code, command, "first", "--outputs", outputs], capture_output=True, text=True
        )
        assert done.returncode == 0 and "report.html" in done.stdout, done.stderr
        assert done.stdout.splitlines()[-1] == expected


@pytest.mark.parametrize(
    ("until", "expected"), [("corpus", ["stages"]), ("tokenizer", ["sentences", "curves", "tokens", "stages"])]
)
def test_an_unfinished_run_shows_what_it_has(outputs, workflow, until, expected):
    assert "report" not in run(outputs, workflow, "--set", "tokenizer.vocab_size=300", "--until", until)
    invoke_json("report", "other", "--outputs", outputs)
    shown = sections(outputs / "runs/other/report.html")
    assert list(shown) == ["verdict", *expected] and "not finished" in shown["verdict"]


@pytest.mark.slow
def test_an_untrained_run_of_automatic_size_whose_source_is_gone(outputs, workflow, tmp_path):
    source = shutil.copytree(workflow["model"], tmp_path / "source")
    settings = {
        "model": str(source),
        "tokenizer": {"mode": "extend"},
        "init": {"method": "retok"},
        "train": {"tokens": 0},
    }
    run(outputs, workflow | settings)
    shown = sections(outputs / "runs/other/report.html")
    assert "Training" not in shown["curves"] and "chosen from this curve" in shown["curves"]
    assert "Old tokenizer" in shown["sentences"] and "before training" not in shown["scores"]
    shutil.rmtree(source)
    invoke_json("report", "other", "--outputs", outputs)
    assert sections(outputs / "runs/other/report.html") == shown
    for kept in outputs.glob("store/source-*"):
        shutil.rmtree(kept)
    invoke_json("report", "other", "--outputs", outputs)
    without = sections(outputs / "runs/other/report.html")
    assert "out of reach" in without["sentences"] and "Old tokenizer" not in without["sentences"]
    assert (without["verdict"], without["loss"]) == (shown["verdict"], shown["loss"])


@pytest.mark.slow
def test_several_languages_a_control_and_a_ranking(outputs, workflow, english, corpus_file, tmp_path):
    languages = {"uk": str(corpus_file), "en": str(running.write_jsonl(tmp_path / "en.jsonl", english))}
    result = run(
        outputs,
        workflow
        | {
            "corpus": {"languages": languages, "generated_tokens": 1024},
            "init": {"method": "auto", "candidates": ["retok", "mean"], "probe_tokens": 256},
            "eval": {"passages": 2, "samples": 1, "control": True, "long_context": 64},
        },
    )
    shown, metrics = sections(outputs / "runs/other/report.html"), result["metrics"]
    assert f"trained alike, gets {metrics['control']['bits_per_byte']:.3f}" in shown["verdict"]
    assert "control, validation" in shown["curves"] and "(chosen)" in shown["scores"]
    assert f"late in a long text {metrics['source']['long_context']['late']:.3f}" in shown["scores"]
    for language in languages:
        assert f"in {language} {metrics['source']['languages'][language]['bits_per_byte']:.3f}" in shown["scores"]
        assert f"tokens · {language}" in shown["sentences"]


def test_a_masked_model_with_no_retained_text(outputs, workflow, english, tmp_path):
    roles = {"cls_token": "<s>", "sep_token": "</s>", "mask_token": "<mask>", "pad_token": "<pad>"}
    tokenizer = tiny.byte_level(english, specials=tuple(roles.values()), **roles)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = AutoConfig.for_model("bert", vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **sizes)
    folder = tiny.save(tmp_path / "bert", tokenizer, AutoModelForMaskedLM.from_config(config))
    run(outputs, workflow | {"model": str(folder), "init": {"method": "retok"}})
    shown = sections(outputs / "runs/other/report.html")
    assert "samples" not in shown and "pseudo-bits per byte" in shown["verdict"]
    assert "Loss on retained text n/a" in shown["verdict"] and "pseudo-perplexity" in shown["scores"]
    assert not any(title in shown["verdict"] for title in ("Loss against bigrams", "Copying", "Decode"))
    comparison = invoke_json("compare", "first", "other", "--outputs", outputs)
    assert len({row["text_sha256"] for row in comparison["runs"]}) == 1
    assert [row["rank"] for row in comparison["runs"]] == [None, None]


def test_an_unknown_name_writes_nothing(outputs):
    (outputs / "runs/first/report.html").unlink()
    assert (
        "no run named 'missing'" in invoke_json("report", "first", "missing", "--outputs", outputs, status=2)["error"]
    )
    assert not list(outputs.rglob("*.html"))


def _scores(bits, per_token, echo, retained, change):
    speed = {"prefill_bytes_per_second": 90 * per_token, "generation_bytes_per_second": per_token, "device": "cpu"}
    return {
        "bits_per_byte": bits,
        "bytes_per_token": per_token,
        "echo": echo,
        "retain": {"bits_per_byte": retained, "bytes_per_token": 4.0},
        "change": change,
        "change_interval": [change - 0.05, change + 0.05],
        "speed": speed,
        "parameters": 100,
        "lossy_passages": 0,
    }


@pytest.mark.parametrize(
    ("mode", "changes", "words", "bad", "key"),
    [
        ("extend", {}, "needs 75% fewer tokens, and predicts this text 16.7% better than the source.", [], None),
        ("extend", {"change_interval": [-0.3, 0.1]}, "about as well as", [], None),
        ("extend", {"bits_per_byte": 1.25, "change_interval": [0.02, 0.1]}, "4.2% worse than the source.", [], None),
        ("extend", {"bits_per_byte": 1.3}, "", ["Loss against the source"], "tokenizer.vocab_size"),
        ("prune", {"bits_per_byte": 1.5}, "", ["Loss against the source"], "tokenizer.vocab_size"),
        ("adopt", {"bits_per_byte": 2.5}, "", ["Loss against the source"], "train.learning_rate"),
        ("adopt", {"echo": 0.9}, "", ["Copying"], "train.tokens"),
        (
            "replace",
            {"retain": {"bits_per_byte": 1.3, "bytes_per_token": 2}},
            "",
            ["Loss on retained text"],
            "tokenizer.mode",
        ),
        ("extend", {"bytes_per_token": 1.6}, "needs 25% more tokens", ["Tokens saved"], "tokenizer.supertokens"),
    ],
)
def test_the_verdict_follows_the_checks_and_its_advice_can_be_typed(mode, changes, words, bad, key):
    metrics = {
        "source": _scores(1.2, 2.0, 0.1, 1.0, 0),
        "init": _scores(1.8, 8.0, 1.0, 1.0, 0.6),
        "trained": _scores(1.0, 8.0, 0.15, 1.02, -0.2) | changes,
        "bigram": {"bits_per_byte": 2.0},
    }
    content = {"model": "m", "tokenizer": {"mode": mode, "from": "other" if mode == "adopt" else None}}
    sizes = {
        "source": {"vocab_size": 1000, "family": "byte-level BPE"},
        "target": {"vocab_size": 1300 if mode == "extend" else 400},
    }
    verdict = judge(metrics, build_workflow(content, {}), sizes, {})
    assert verdict.tone == ("bad" if bad else "good") and words in verdict.headline
    assert [one.title for one in verdict.findings if verdict.tone_of(one) == "bad"] == bad
    assert key in verdict.advice[0][1] if key else not verdict.advice
    for _, settings in verdict.advice:
        assert build_workflow(content, settings) != build_workflow(content, {})


def test_undoing_merges_agrees_with_a_tokenizer_that_lacks_them(target_tokenizer, ukrainian):
    vocabulary, text = as_vocabulary(target_tokenizer), ukrainian[0]
    counts = TokenUsage(None, vocabulary).count([text])
    savings = merge_savings(vocabulary, counts)
    for kept in (0, 10, 50, len(savings)):
        definition = copy.deepcopy(vocabulary.definition)
        del definition["model"]["merges"][kept:]
        assert counts.sum() + savings[kept:].sum() == len(Tokenizer.from_str(json.dumps(definition)).encode(text))


@pytest.mark.parametrize(
    ("raw", "label"),
    [
        (b" a\n\t\r", "␣a⏎⇥⟨U+000D⟩"),
        (b"\xbc\xd0\xb0\xd0", "⟨BC⟩а⟨D0⟩"),
        ("\u202eab\u00a0\u200c".encode(), "⟨U+202E⟩ab⟨U+00A0⟩⟨U+200C⟩"),
        ("ि".encode(), "◌ि"),
    ],
)
def test_a_label_shows_every_byte(raw, label):
    assert token_label(raw) == label


def test_text_is_cut_only_between_clusters(source_tokenizer):
    vocabulary = as_vocabulary(source_tokenizer)
    found = stretches(vocabulary, "क्षि ї سَل")
    assert [stretch.text for stretch in found] == ["क्षि", " ", "ї", " ", "سَ", "ل"]
    assert [len(stretch.tokens) for stretch in found] == [12, 1, 2, 1, 4, 2]
    assert readable("می\u200cروم\u202e\x1b") == "می\u200cروم⟨U+202E⟩⟨U+001B⟩"
