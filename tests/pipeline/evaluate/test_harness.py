import json

import architectures
import pytest
import torch
from grafting import load, transplant
from running import invoke_json

from tokengraft import tasks
from tokengraft.pipeline.evaluate import harness
from tokengraft.pipeline.evaluate.harness import check_harness, run_harness
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.files import as_vocabulary, load_vocabulary

pytest.importorskip("lm_eval")

# The tiny model's grammar puts a verb after a subject. The last label is wrong on purpose.
EXAMPLES = [("the cat", 0), ("a dog", 0), ("my sister", 0), ("the teacher", 1)]
CHOICES = ["loves the house.", "house the loves."]


@pytest.fixture
def task(tmp_path):
    data = tmp_path / "order.jsonl"
    data.write_text("".join(json.dumps({"subject": subject, "label": label}) + "\n" for subject, label in EXAMPLES))
    definition = {
        "task": "word_order",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "subject",
        "doc_to_choice": CHOICES,
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (tmp_path / "order.yaml").write_text(json.dumps(definition))
    return str(tmp_path / "order.yaml")


@pytest.mark.slow
def test_source_and_result_are_scored_on_a_local_task(task, source_folder, target_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    scores = run_harness(load(source_folder), source_folder, [task], None)
    assert scores == {"word_order": {"acc": 0.75, "acc_stderr": 0.25, "examples": 4}}

    transplant(source_folder, as_vocabulary(target_tokenizer), tmp_path / "out")
    model, vocabulary = load(tmp_path / "out"), load_vocabulary(tmp_path / "out")

    def loss(text):
        ids = torch.from_numpy(vocabulary.encode([text])[0])[None]
        return model(ids, labels=ids).loss * (ids.shape[1] - 1)

    right = [loss(f"{subject} {CHOICES[0]}") < loss(f"{subject} {CHOICES[1]}") for subject, _ in EXAMPLES[:2]]
    scores = run_harness(model, tmp_path / "out", [task], 2)["word_order"]
    assert (scores["acc"], scores["examples"]) == (sum(right) / 2, 2)


def test_bad_tasks_are_refused_up_front(task, tmp_path, monkeypatch):
    check_harness([task, "hellaswag", "mmlu"])
    (tmp_path / "empty.yaml").write_text("metric: acc\n")
    faults = {"hellaswagg": "does not have", "gone.yaml": "no file", str(tmp_path / "empty.yaml"): "defines no task"}
    for name, words in faults.items():
        with pytest.raises(InputError, match=words):
            check_harness([name])
    monkeypatch.setattr(harness, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"tokengraft\[harness\]"):
        check_harness([task])


def test_a_masked_model_and_missing_data_are_refused_before_any_stage(task, workflow, tmp_path, english):
    workflow["eval"]["tasks"] = [task]
    with pytest.raises(InputError, match="causal"):
        tasks.run(workflow | {"model": str(architectures.save(tmp_path / "bert", "bert", english))}, dry_run=True)
    (tmp_path / "order.jsonl").unlink()
    with pytest.raises(InputError, match=r"order\.jsonl, which does not exist"):
        tasks.run(workflow, dry_run=True)


@pytest.mark.slow
def test_a_runs_scores_follow_the_tasks_data_into_its_card(task, workflow, outputs, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    workflow["eval"]["tasks"], data = [task], tmp_path / "order.jsonl"

    def accuracy():
        return tasks.run(workflow, name="h", outputs=outputs)["metrics"]["source"]["tasks"]["word_order"]["acc"]

    assert accuracy() == 0.75
    data.write_text(data.read_text().replace('"label": 1', '"label":  0'))
    assert accuracy() == 1
    invoke_json("export", "h", tmp_path / "out", "--outputs", outputs)
    assert "| word_order acc | 1.000 |" in (tmp_path / "out/README.md").read_text()
