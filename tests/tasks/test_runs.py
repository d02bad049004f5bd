"""The contract: layout, caching, staleness and names."""

import json
import shutil

import luigi
import pyarrow.parquet as pq
import pytest
import tiny
from running import built, invoke_json, same_weights, states, write_yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline import InputError
from tokengraft.pipeline.config.workflow import STAGES

pytestmark = pytest.mark.usefixtures("without_pages")


def test_a_run_has_the_promised_layout(outputs):
    run = outputs / "runs/first"
    for split in ("train", "validation", "test"):
        assert pq.read_table(run / f"corpus/{split}.parquet")["text"]
    assert len(AutoTokenizer.from_pretrained(run / "tokenizer")) == 340
    for stage in ("init", "train"):
        assert AutoModelForCausalLM.from_pretrained(run / stage).config.vocab_size == 340
    assert (run / "model").resolve() == (run / "train").resolve()
    metrics = json.loads((run / "eval/metrics.json").read_text())
    assert metrics["trained"]["bits_per_byte"] < metrics["init"]["bits_per_byte"] < metrics["source"]["bits_per_byte"]
    assert metrics["trained"]["bytes_per_token"] > 2 * metrics["source"]["bytes_per_token"]
    assert not any((outputs / "work").iterdir())
    assert not [path for path in outputs.rglob("*") if path.suffix in (".pkl", ".pt", ".bin")]


def test_a_copy_of_outputs_is_cached_under_any_name_and_gets_its_report(workflow, outputs, without_pages):
    without_pages.undo()
    result = tasks.run(workflow, name="second", outputs=outputs)
    assert list(result["stages"]) == list(STAGES)
    assert all(stage["cached"] for stage in result["stages"].values())
    page = (outputs / "runs/second/report.html").read_text()
    assert result["report"] and f"{result['metrics']['trained']['bits_per_byte']:.3f}" in page
    assert (outputs / "runs/second/model").resolve().is_relative_to(outputs.resolve())


def test_status_says_why_a_stage_is_stale(workflow, outputs):
    tasks.run(workflow, settings={"tokenizer.vocab_size": 320}, name="first", outputs=outputs, until="corpus")
    stages = invoke_json("status", "first", "--outputs", outputs)["stages"]
    assert stages["corpus"]["state"] == "done"
    assert stages["tokenizer"]["reason"] == "tokenizer.vocab_size 340 → 320"
    assert [stages[name]["state"] for name in STAGES[1:]] == ["stale"] * 5
    assert not (outputs / "runs/first/tokenizer").exists()


def test_one_edited_corpus_byte_is_noticed(workflow, outputs, corpus_file):
    tasks.run(workflow, name="first", outputs=outputs, until="train")
    corpus_file.write_text(corpus_file.read_text().replace("12", "13", 1))
    assert invoke_json("status", "first", "--outputs", outputs)["stages"]["corpus"]["reason"] == "corpus.train changed"


def test_another_tokenizer_of_the_same_size_at_the_same_path_is_noticed(workflow, outputs, tmp_path, ukrainian):
    adopting = workflow | {"tokenizer": {"mode": "adopt", "from": str(tmp_path / "t")}, "init": {"method": "retok"}}
    for texts in (ukrainian[:5], ukrainian[5:10]):
        tiny.save(tmp_path / "t", tiny.byte_level(texts, 300))
        assert built(tasks.run(adopting, name="a", outputs=outputs, until="init")) == ["tokenizer", "align", "init"]


def test_a_dry_run_changes_nothing(workflow, outputs, tmp_path):
    before = {path: path.lstat().st_mtime_ns for path in outputs.rglob("*") if path.name != ".hashes.json"}
    result = tasks.run(workflow, settings={"train.tokens": 2048}, name="first", outputs=outputs, dry_run=True)
    assert result["stages"]["train"]["reason"] == "train.tokens 1024 → 2048"
    assert before == {path: path.lstat().st_mtime_ns for path in before}
    assert set(states(tasks.run(workflow, outputs=tmp_path / "new", dry_run=True)).values()) == {"pending"}
    assert not (tmp_path / "new").exists()


def test_force_builds_again_and_leaves_other_runs_alone(workflow, outputs):
    first = (outputs / "runs/first/train").resolve()
    assert built(tasks.run(workflow, name="forced", outputs=outputs, force="train", until="train")) == ["train"]
    forced = (outputs / "runs/forced/train").resolve()
    assert forced != first == (outputs / "runs/first/train").resolve()
    assert same_weights(forced, first)
    assert not built(invoke_json("rerun", "forced", "--until=train", "--outputs", outputs))
    assert (outputs / "runs/forced/train").resolve() == forced


def test_no_budget_skips_training(workflow, outputs):
    result = tasks.run(workflow, settings={"train.tokens": 0}, name="bare", outputs=outputs)
    assert result["stages"]["train"]["skipped"]
    assert (outputs / "runs/bare/model").resolve() == (outputs / "runs/bare/init").resolve()
    assert result["metrics"]["trained"] == result["metrics"]["init"]


def test_reusing_a_name_keeps_the_earlier_model_through_gc(workflow, outputs):
    earlier = (outputs / "runs/first/train").resolve()
    result = tasks.run(workflow, settings={"init.method": "mean"}, name="first", outputs=outputs, until="init")
    removed = invoke_json("gc", "--outputs", outputs)["removed"]
    assert any(name.startswith("store/init-") for name in removed)
    assert (outputs / result["earlier_models"][0]).resolve() == earlier
    assert AutoModelForCausalLM.from_pretrained(earlier)
    assert not built(invoke_json("rerun", "first", "--until=init", "--outputs", outputs))


def test_gc_frees_a_deleted_run_and_shows_sizes_first(outputs):
    assert invoke_json("gc", "--outputs", outputs)["removed"] == []
    shutil.rmtree(outputs / "runs/first")
    preview = invoke_json("gc", "--dry-run", "--outputs", outputs)
    assert preview["removed"] == [] and len(preview["unneeded"]) == len(list((outputs / "store").iterdir()))
    assert invoke_json("gc", "--outputs", outputs)["freed_bytes"] == sum(preview["unneeded"].values())
    assert not any((outputs / "store").iterdir())


@pytest.mark.parametrize("damage", ["truncate", "edit", "delete file", "delete folder", "edit manifest"])
def test_a_damaged_artifact_is_noticed_and_rebuilt(outputs, damage):
    folder = (outputs / "runs/first/corpus").resolve()
    path = folder / "train.parquet"
    content = path.read_bytes()
    {
        "truncate": lambda: path.write_bytes(content[:100]),
        "edit": lambda: path.write_bytes(content[:-1] + bytes([content[-1] ^ 1])),
        "delete file": path.unlink,
        "delete folder": lambda: shutil.rmtree(folder),
        "edit manifest": lambda: (folder / "manifest.json").write_text('{"files": {}}'),
    }[damage]()
    seen = states(invoke_json("status", "first", "--verify", "--outputs", outputs))
    assert set(seen.values()) == {"stale"}
    result = invoke_json("rerun", "first", "--until=train", "--outputs", outputs)
    assert built(result) == ["corpus"] and result["state"] == "done" and path.read_bytes() == content


@pytest.mark.parametrize("file", ["init/manifest.json", "run.json"])
def test_a_newer_format_is_refused_and_left_alone(outputs, file):
    path = outputs / "runs/first" / file
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"format": 999}))
    for command in (["status", "first"], ["rerun", "first"], ["gc"]):
        assert "upgrade tokengraft" in invoke_json(*command, "--outputs", outputs, status=2)["error"]
    assert path.read_text() == newer


@pytest.mark.parametrize("name", ["../out", "/tmp/x", "a/b", "a\\b", "..", ".", "", "a\nb", "x" * 300])
def test_a_name_cannot_leave_outputs(workflow, tmp_path, name):
    with pytest.raises(InputError, match="cannot name a run"):
        tasks.run(workflow, name=name, outputs=tmp_path / "outputs")
    assert not (tmp_path / "outputs").exists()


def test_a_stored_run_outlives_its_corpus(workflow, outputs, corpus_file):
    tasks.run(workflow, name="first", outputs=outputs)
    corpus_file.unlink()
    shutil.rmtree((outputs / "runs/first/train").resolve())
    assert built(invoke_json("rerun", "first", "--outputs", outputs)) == ["train"]
    shutil.rmtree((outputs / "runs/first/corpus").resolve())
    assert "does not exist" in invoke_json("rerun", "first", "--outputs", outputs, status=2)["error"]


def test_paths_are_relative_to_the_file_and_flags_to_the_working_folder(workflow, outputs, corpus_file, monkeypatch):
    path = write_yaml(
        corpus_file.with_name("flow.yaml"), workflow | {"corpus": workflow["corpus"] | {"train": "{language}.jsonl"}}
    )
    monkeypatch.chdir(outputs)
    assert not built(invoke_json("run", path, "--outputs", outputs))
    assert not built(invoke_json("run", path, "--corpus", "../uk.jsonl", "--outputs", outputs))
    assert (outputs / "runs/flow/model").exists()


def test_a_users_own_luigi_task_can_require_a_run(workflow, outputs, tmp_path):
    path = write_yaml(tmp_path / "flow.yaml", workflow)

    class CountFiles(luigi.Task):
        def requires(self):
            return tasks.Transplant(
                workflow=str(path), settings={"train.tokens": 64}, outputs=str(outputs), until="train"
            )

        def output(self):
            return luigi.LocalTarget(tmp_path / "size.txt")

        def run(self):
            model = AutoModelForCausalLM.from_pretrained(self.input().path)
            (tmp_path / "size.txt").write_text(str(model.config.vocab_size))

    luigi.build([CountFiles()], local_scheduler=True, log_level="CRITICAL")
    assert (tmp_path / "size.txt").read_text() == "340"
    assert states(invoke_json("status", "flow", "--outputs", outputs))["train"] == "done"


def test_a_report_that_cannot_be_drawn_is_a_warning_and_the_run_stays_done(workflow, outputs, without_pages, caplog):
    def fail(*_):
        raise RuntimeError("no fonts")

    without_pages.setattr("tokengraft.tasks.report.pages.write_run_page", fail)
    result = tasks.run(workflow, name="plain", outputs=outputs)
    assert result["state"] == "done" and "report" not in result
    assert "the report of plain was not written (no fonts)" in caplog.text
    assert tasks.Transplant(settings=workflow, name="plain", outputs=str(outputs)).complete()


@pytest.mark.slow
def test_auto_ranks_candidates_that_plain_runs_share(workflow, outputs):
    settings = {"init.method": "auto", "init.candidates": ["random", "fitted", "retok"], "init.probe_tokens": 256}
    tasks.run(workflow, settings=settings, name="auto", outputs=outputs, until="init")
    ranking = invoke_json("inspect", "auto", "init", "--outputs", outputs)["report"]["ranking"]
    assert [one["probed"] for one in ranking] == sorted(one["probed"] for one in ranking)
    assert ranking[0]["method"] == "fitted" and len(ranking) == 3
    assert not built(tasks.run(workflow, settings=settings, name="auto", outputs=outputs))
    assert not built(tasks.run(workflow, settings={"init.method": "retok"}, name="r", outputs=outputs, until="init"))


@pytest.mark.slow
def test_adopting_needs_no_corpus(source_folder, target_tokenizer, tmp_path, workflow):
    adopted = tiny.save(tmp_path / "large", target_tokenizer, tiny.model(target_tokenizer, vocab_size=384))
    content = workflow | {"corpus": {"generated_tokens": 2048}, "tokenizer": {"mode": "adopt", "from": str(adopted)}}
    result = tasks.run(content, outputs=tmp_path / "outputs")
    assert AutoModelForCausalLM.from_pretrained(result["model"]).config.vocab_size == 384
    plain = tasks.run(content, settings={"init.method": "mean", "train.tokens": 0}, outputs=tmp_path / "outputs")
    assert result["metrics"]["init"]["bits_per_byte"] < plain["metrics"]["init"]["bits_per_byte"]


def test_gc_leaves_alone_what_is_not_ours_and_checkpoints_that_may_be_needed(outputs):
    for path in ("work/thesis", "store/photos", "work/train-0123456789abcdef/checkpoints"):
        (outputs / path).mkdir(parents=True)
    (outputs / "runs/first/corpus/test.parquet").unlink()
    assert invoke_json("gc", "--outputs", outputs)["removed"] == []


def test_a_file_edited_during_a_run_is_not_cached_as_its_old_content(workflow, tmp_path, corpus_file, monkeypatch):
    def edit(*_):
        corpus_file.write_text(corpus_file.read_text().replace("12", "13"))

    monkeypatch.setattr("tokengraft.tasks.api.preflight", edit)
    with pytest.raises(InputError, match="changed while the run was going"):
        tasks.run(workflow, outputs=tmp_path / "o", until="corpus")
    assert not list((tmp_path / "o").glob("store/*"))


def test_status_points_at_what_another_run_has_built_and_rerun_links_it(workflow, outputs):
    for name, until in (("x", "init"), ("y", "train")):
        tasks.run(workflow, settings={"train.tokens": 128}, name=name, outputs=outputs, until=until)
    status, trained = invoke_json("status", "x", "--outputs", outputs), (outputs / "runs/y/train").resolve()
    assert states(status)["train"] == "done" and status["model"] == str(trained)
    assert not built(invoke_json("rerun", "x", "--until", "train", "--outputs", outputs))
    assert (outputs / "runs/x/model").resolve() == trained


def test_an_edited_stored_workflow_is_followed_until_run_replaces_it(workflow, outputs):
    stored = outputs / "runs/first/workflow.yaml"
    original = stored.read_text()
    stored.write_text(original.replace("uk.jsonl", "typo.jsonl"))
    assert "typo.jsonl" in invoke_json("rerun", "first", "--outputs", outputs, status=2)["error"]
    stored.write_text(original.replace("  tokens: 1024", "  tokens: 512"))
    assert states(invoke_json("status", "first", "--outputs", outputs))["train"] == "stale"
    tasks.run(workflow, name="first", outputs=outputs)
    assert invoke_json("status", "first", "--outputs", outputs)["state"] == "done"


def test_training_goes_on_from_a_model_on_the_hub(workflow, outputs, tmp_path, monkeypatch):
    shutil.copytree(outputs / "runs/first/model", tmp_path / "cache/models--org--tiny/snapshots" / ("c" * 40))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    settings = {"train.from": f"org/tiny@{'c' * 40}", "train.tokens": 64}
    assert built(tasks.run(workflow, settings=settings, outputs=outputs, until="train")) == ["train"]
