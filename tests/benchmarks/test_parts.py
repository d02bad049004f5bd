"""The benchmarks that run the command, on tiny models and made-up text."""

import importlib
import json
import shutil
from pathlib import Path

import architectures
import pytest
import runner
import task_models
import tiny
from running import invoke_json, write_jsonl

from tokengraft.pipeline.vocab.files import load_vocabulary

# What makes a run quick, and suits a tiny vocabulary.
MOST = {"tokenizer.vocab_size": 360, "train.tokens": 512, "corpus.generated_tokens": 4096, "eval.long_context": 200}
SMALL = {
    "train.tokens": 512,
    "train.sequence_length": 32,
    "corpus.generated_tokens": 1024,
    "eval.passages": 2,
    "eval.prompts": 2,
}
PARTS = {
    "quality": ["defaults", "evidence", "methods", "adopt", "tokalign", "stretch"],
    "plain": ["pairs", "answering"],
    "extension": ["german", "japanese", "small", "supertokens", "precision", "control"],
    "recipes": ["teacher", "chat", "masked"],
    "serving": ["speed", "adapter"],
    "agreement": ["encoder", "heads", "seq2seq"],
    "any_tokenizer": ["hypernetwork", "dynamic_decoder", "read_only", "teacher"],
    "scale": ["projection"],
    "overheads": ["cached", "step", "tokenadapt"],
}


@pytest.fixture
def bench(tmp_path, monkeypatch, english, ukrainian, target_tokenizer, encoder):
    folder = tmp_path / "bench"
    for language, grammar in {"en": tiny.ENGLISH, "de": tiny.UKRAINIAN}.items():
        (folder / "corpora" / language).mkdir(parents=True)
        for seed, split in enumerate(("train", "test", "other")):
            write_jsonl(folder / "corpora" / language / f"{split}.jsonl", tiny.documents(grammar, seed=seed + 1))
    for language in ("uk", "hi", "ja", "python"):
        shutil.copytree(folder / "corpora/de", folder / "corpora" / language)
    for language in ("de", "uk", "python"):
        tiny.save(folder / "tokenizers" / language, target_tokenizer)
    pairs = (json.dumps({"en": a, "de": b}) for a, b in zip(english, ukrainian, strict=True))
    (folder / "corpora/ntrex.jsonl").write_text("\n".join(pairs))
    shutil.copy(folder / "corpora/ntrex.jsonl", folder / "corpora/flores.jsonl")
    run = runner.Bench.run

    def run_small(bench, settings):
        limited = {key: min(settings[key], most) for key, most in MOST.items() if key in settings}
        if change := {"prune": -2, "extend": 30}.get(settings.get("tokenizer.mode")):
            limited["tokenizer.vocab_size"] = len(load_vocabulary(Path(settings["model"]))) + change
        return run(bench, SMALL | {"align.encoder": encoder} | settings | limited)

    def command(bench, *words):
        small = ["--set", "train.tokens=512", "--set", "corpus.generated_tokens=1024"] * (words[0] == "hypernetwork")
        return invoke_json(*words, *small, "--outputs", bench.outputs)

    monkeypatch.setattr(runner.Bench, "run", run_small)
    monkeypatch.setattr(runner.Bench, "command", command)
    return runner.Bench(folder, tmp_path / "outputs")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory, english, ukrainian):
    return str(architectures.save(tmp_path_factory.mktemp("encoder"), "bert", [*english, *ukrainian]))


@pytest.mark.slow
def test_other_text_is_scored_without_making_the_model_again(bench, source_folder):
    result = bench.run(bench.adopting(str(source_folder), "de"))
    again = bench.run(result.settings | {"corpus.test": str(bench.text("en"))})
    assert again.model == result.model and again.metrics["source"]["start"] == result.metrics["source"]["start"]
    assert bench.bits_per_byte(result, bench.text("en")) == again.scores["bits_per_byte"]
    assert again.scores["bits_per_byte"] != result.scores["bits_per_byte"]


@pytest.mark.slow
@pytest.mark.parametrize(("script", "part"), [(script, part) for script, parts in PARTS.items() for part in parts])
def test_a_part_prints_its_table(
    script, part, bench, tmp_path, monkeypatch, capsys, english, source_folder, source_model, target_tokenizer, encoder
):
    chatty = tiny.byte_level(english, bos_token=tiny.END, eos_token=tiny.END, pad_token=tiny.END)
    chatty.chat_template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    source = str(source_folder)
    other = str(tiny.save(tmp_path / "other", target_tokenizer, tiny.model(target_tokenizer, "gpt_neox")))
    stand_ins = {
        "SMOL": source,
        "GRANITE": source,
        "PYTHIA": other if part == "teacher" else source,
        "INSTRUCT": str(tiny.save(tmp_path / "instruct", chatty, source_model)),
        "MASKED": encoder,
        "ENCODER": encoder,
        "SIZES": {source: len(chatty)},
        "COLUMNS": [(source, "de"), (source, "python")],
        "PLOT": tmp_path / "methods.png",
        "_TIMED_ONE_IN": 2,
        "_STEPS": 2,
    }
    if script == "agreement":
        kinds = {"ENCODER": "embedding", "CLASSIFIER": "classifier", "TAGGER": "tagger", "SEQ2SEQ": "t5"}
        kinds |= {"SPANS": "spans", "RERANKER": "reranker"}
        for key, name in kinds.items():  # the tagger is extended, so it must lack some words
            texts = ["the quick brown fox jumps over 12 lazy dogs."] if name == "tagger" else english[:3]
            stand_ins[key] = str(task_models.save(tmp_path / name, name, texts))
    if part == "speed" and not shutil.which("llama-bench"):
        pytest.skip("no llama.cpp on PATH")
    module = importlib.import_module(script)
    for name in stand_ins.keys() & vars(module).keys():
        monkeypatch.setattr(module, name, stand_ins[name])
    monkeypatch.setattr(runner, "GPT2", other)
    getattr(module, part)(bench)
    assert "---|\n| " in capsys.readouterr().out


@pytest.mark.slow
def test_the_device_checks_fail_without_a_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["device.py"])
    with pytest.raises(SystemExit, match="no GPU"):
        importlib.import_module("device").main()
