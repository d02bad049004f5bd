"""The benchmarks that run the command, on tiny models and made-up text."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import budget
import device
import encoders
import pytest
import quality
import results
import runner
import scale
import serving
import task_models
import tiny
import translation
from running import invoke_json, same_weights, write_jsonl
from scoring import Scores

from tokengraft.pipeline.config.workflow_file import build_workflow

TABLES = quality.TABLES | budget.TABLES | serving.TABLES | scale.TABLES | encoders.TABLES | translation.TABLES
SMALL = {"train.tokens": 256, "train.sequence_length": 32, "corpus.generated_tokens": 256, "device": "cpu"}
ADOPT = {"tokenizer.mode": "adopt", "tokenizer.from": "{bench}/tokenizers/de"}
EXTEND = {"tokenizer.mode": "extend", "tokenizer.vocab_size": 360}


@pytest.fixture
def bench(tmp_path, monkeypatch, no_results, english, ukrainian, source_tokenizer, target_tokenizer):
    """Its `de` is the tiny Ukrainian."""
    folder = tmp_path / "bench"
    for language, grammar in {"en": tiny.ENGLISH, "de": tiny.UKRAINIAN}.items():
        (folder / "corpora" / language).mkdir(parents=True)
        for seed, split in enumerate(("train", "test"), 1):
            write_jsonl(folder / "corpora" / language / f"{split}.jsonl", tiny.documents(grammar, 24, seed=seed))
    tiny.save(folder / "tokenizers/de", target_tokenizer)
    tiny.save(folder / "tokenizers/python", source_tokenizer)
    pairs = (json.dumps({"en": a, "de": b}) for a, b in zip(english, ukrainian, strict=True))
    (folder / "corpora/flores.jsonl").write_text("\n".join(pairs))
    monkeypatch.setattr(runner, "command", invoke_json)
    return runner.Bench(folder, tmp_path / "outputs")


@pytest.fixture
def case(source_folder):
    return lambda settings: runner.Case(str(source_folder), "de", SMALL | {"init.method": "retok"} | settings)


def measure(monkeypatch, bench, name, row, *flags):
    """Through the scripts' command line, with `row` as the table's only one."""
    monkeypatch.setattr(
        sys, "argv", ["script.py", str(bench.folder), name, "t*", "--outputs", str(bench.outputs), *flags]
    )
    runner.main(None, {name: replace(TABLES[name], rows={"tiny": row})})
    table = results.load()[name]
    return dict(zip(table["header"], table["rows"][0]["cells"], strict=True))


def test_every_rows_settings_are_a_workflows(tmp_path):
    cases = [row for table in TABLES.values() for row in table.rows.values() if isinstance(row, runner.Case)]
    assert cases
    for settings in (*(case.workflow(tmp_path) for case in cases), device._REPLACE, device._EXTEND):
        build_workflow({}, settings)


@pytest.mark.slow
def test_a_row_is_scored_once_and_as_eval_scores_it(monkeypatch, bench, case):
    adopting = case(ADOPT | {"eval.prompts": 0, "eval.samples": 0, "eval.passages": 24})
    row = measure(monkeypatch, bench, "replace", adopting)
    run = bench.run(adopting, "eval")
    metrics = run.read("eval/metrics.json")
    for column, model in {"Source": "source", "No gradient": "init", "Trained": "trained"}.items():
        assert float(row[column]) == pytest.approx(metrics[model]["bits_per_byte"], abs=1e-3)
    assert 0 < run.cost("train").cpu_seconds < run.cost().cpu_seconds
    monkeypatch.delattr(Scores, "scorer")
    assert measure(monkeypatch, bench, "replace", adopting) == row


@pytest.mark.slow
@pytest.mark.parametrize("read_only", [False, True])
def test_an_extension_saves_tokens(monkeypatch, bench, case, read_only):
    row = measure(monkeypatch, bench, "extend", case(EXTEND | {"tokenizer.read_only": read_only}))
    assert row["Vocabulary"].endswith("360") and float(row["Tokens saved"][:-1]) > 10 and not row["Other domain"]


@pytest.mark.slow
def test_f1_can_be_added_later_and_is_asked_once(monkeypatch, bench, case, tmp_path, source_model, english, saved):
    tokenizer = tiny.byte_level(english)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    chat = replace(case(EXTEND | {"train.tokens": 0}), model=str(tiny.save(tmp_path / "chat", tokenizer, source_model)))
    rows = ({"context": text[:80], "question": one, "answers": [text[:20]]} for text in english[:7] for one in "abc")
    saved("bench/tasks/questions-de.jsonl", "\n".join(map(json.dumps, rows)))
    assert not measure(monkeypatch, bench, "extend", chat, "--no-f1")["F1"]
    row = measure(monkeypatch, bench, "extend", chat)
    before, after = map(float, row["F1"].split(" → "))
    assert before > 0 and float(row["F1 lost"].split(" ± ")[0]) == pytest.approx(before - after, abs=2e-3)
    monkeypatch.delattr(Scores, "scorer")
    assert measure(monkeypatch, bench, "extend", chat) == row


@pytest.mark.slow
@pytest.mark.parametrize("series", [budget.MEAN, budget.SOURCE])
def test_ordinary_training_learns_and_goes_on_as_if_it_had_not_stopped(monkeypatch, bench, case, series):
    monkeypatch.setattr(budget, "_BUDGETS", [512, 1024])
    points = [budget.Point(case(EXTEND), series, tokens, 1e-2) for tokens in (0, 512, 1024)]
    scores = [float(measure(monkeypatch, bench, "budget", point)["Bits per byte"]) for point in points]
    assert scores[0] > scores[1] > scores[2]
    early, late = (budget._trained(bench, point) for point in points[1:])
    assert 0 < early.cpu_seconds < late.cpu_seconds
    resumed = late.model.parent.rename(bench.outputs / "resumed") / late.model.name
    assert same_weights(budget._trained(bench, points[2]).model, resumed)
    assert float(measure(monkeypatch, bench, "budget-rates", points[1])["Bits per byte on validation text"]) > 0


@pytest.mark.slow
def test_a_budgets_model_is_fine_tuned(monkeypatch, bench, case):
    monkeypatch.setattr(budget, "_FINE_TUNE", budget._FINE_TUNE | {"max_steps": 4, "learning_rate": 1e-3})
    point = budget.Point(case(EXTEND), budget.OURS, 512)
    before = measure(monkeypatch, bench, "budget", point)["Bits per byte"]
    row = measure(monkeypatch, bench, "fine-tune", point)
    assert float(row["After it"]) < float(row["Before the fine-tune"]) == float(before)


@pytest.mark.slow
def test_methods_are_told_apart(monkeypatch, bench, case):
    rows = (measure(monkeypatch, bench, "methods", case(ADOPT | {"init.method": one})) for one in ("fitted", "random"))
    fitted, random = (float(row["Bits per byte"]) for row in rows)
    assert fitted < random


@pytest.mark.slow
def test_a_pruned_encoder_stays_near_its_source(monkeypatch, bench, tmp_path, english, ukrainian):
    encoder = task_models.save(tmp_path / "encoder", "embedding", [*english, *ukrainian])
    row = measure(monkeypatch, bench, "encoder", runner.Case(str(encoder), "de", SMALL | {"tokenizer.mode": "prune"}))
    assert float(row["Cosine, trained"]) > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("name", serving.TABLES)
def test_serving_is_measured(monkeypatch, bench, case, name):
    if name != "transformers" and not shutil.which("llama-bench"):
        pytest.skip("no llama.cpp on PATH")
    monkeypatch.setattr(serving, "built_in", lambda folder: Path(shutil.which("llama-bench")).parent)
    monkeypatch.setattr(serving, "_PREFILL_BYTES", 100)
    monkeypatch.setattr(serving, "_REPEATS", 1)
    served = {"tokenizer.reading_share": 0.5, "tokenizer.priced_tokens": 512, "eval.passages": 2, "eval.prompts": 0}
    settings = served if name.startswith("serve") else EXTEND
    row = measure(monkeypatch, bench, name, case(settings | {"init.untie": False, "train.tokens": 0}))
    if name == "serve-q4":
        assert 0 < float(row["Embeddings' error: old, new"].partition("%")[0]) < 20
    else:
        assert row["Prefill"].endswith("×)") and row["Decode"].endswith("×)")


@pytest.mark.slow
@pytest.mark.parametrize("name", scale.TABLES)
def test_memory_is_measured(monkeypatch, bench, case, name):
    monkeypatch.setattr(scale, "_SMALL", case(ADOPT))
    monkeypatch.setattr(scale, "_LLAMA_8B", {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64})
    row = measure(monkeypatch, bench, name, {"estimates": case(ADOPT), "corpus": 0.1}.get(name, 1))
    assert all(float(cell) > 0 for title, cell in row.items() if "peak" in title.lower() or title == "GB announced")


def test_the_device_checks_fail_without_a_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["device.py"])
    with pytest.raises(SystemExit, match="no GPU"):
        device.main()


@pytest.mark.slow
def test_an_encoder_is_measured_in_onnx_runtime(monkeypatch, bench, tmp_path):
    passages = [text[:30] for text in tiny.documents(tiny.UKRAINIAN, 12)]
    source = task_models.save_sentence_encoder(tmp_path / "encoder", tiny.documents(tiny.UKRAINIAN))
    (bench.folder / "tasks").mkdir()
    questions = (json.dumps({"question": text, "context": text}) + "\n" for text in passages)
    (bench.folder / "tasks/questions-de.jsonl").write_text("".join(questions))
    cells = measure(monkeypatch, bench, "onnx", encoders.Row(runner.Case(str(source), "de", {}), True, "int8"))
    assert cells["Recall@1"] == "1.000" and int(cells["Sentences a second"].replace(",", "")) > 0
