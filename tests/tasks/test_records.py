"""A run is a record of what it made: export, inspect, compare and report read that, and refuse damage."""

import json
import os
import re
import shlex
import shutil
import time
from contextlib import chdir
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import tiny
from running import built, invoke, invoke_json, same_weights, tiny_workflow, write_jsonl

from tokengraft import tasks
from tokengraft.pipeline.hub import repository as hub
from tokengraft.tasks.plan import keys
from tokengraft.tasks.report import charts
from tokengraft.tasks.runs.records import Record
from tokengraft.tasks.steps.step import Parent, Step
from tokengraft.tasks.store import ownership
from tokengraft.tasks.store.artifacts import Store


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def exported():
    invoke_json("export", "uk", "out")
    files = files_of(folder := Path("out"))
    shutil.rmtree(folder)
    return files


def readings():
    """All that the four commands say of the run."""
    files = exported()
    with patch.object(charts, "_drawn", count()):  # a process numbers its charts' ids
        page = Path(invoke_json("report", "uk")["report"]).read_text()
    asked = (("inspect", "uk"), ("inspect", "uk", "--token", "кіт"), ("compare", "uk"))
    return [files, page, *(invoke_json(*command) for command in asked)]


def follow(message, choice=0):
    """Type the command that the message gives."""
    return invoke_json(*shlex.split(re.findall("`tokengraft (.*?)`", message)[choice]))


@pytest.fixture(scope="module")
def original(tmp_path_factory, source_folder, ukrainian):
    folder = tmp_path_factory.mktemp("records") / "project"
    source = shutil.copytree(source_folder, folder / "source")
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    (source / "LICENSE").write_text("terms")
    (folder / "data").mkdir()
    write_jsonl(folder / "data/a.jsonl", ukrainian)
    workflow = tiny_workflow(source, folder / "data") | {"init": {"method": "retok"}}
    workflow["train"]["tokens"], workflow["eval"]["samples"], workflow["corpus"]["generated_tokens"] = 128, 0, 256
    tasks.run(workflow, name="uk", outputs=folder / "outputs")
    with chdir(folder):
        said = readings()
    return SimpleNamespace(place=folder, copy=folder.rename(folder.with_name("copy")), workflow=workflow, readings=said)


@pytest.fixture
def project(original, monkeypatch):
    """The working folder, with a finished run `uk` and inputs of its own."""
    monkeypatch.chdir(shutil.copytree(original.copy, original.place, symlinks=True))
    yield original.place
    shutil.rmtree(original.place)


def later_release(monkeypatch):
    """Every step has another version, setting and parent, and the last one another name."""
    today, new = keys._final_steps, Step("new", "corpus", lambda job: {})

    def changed(step):
        parents = {alias: replace(need, step=changed(need.step)) for alias, need in step.parents.items()}
        name = "verdict" if step.name == "eval" else step.name
        return replace(step, name=name, version=99, settings={"new": 1}, parents=parents | {"new": Parent(new)})

    monkeypatch.setattr(keys, "_final_steps", lambda *given: {key: changed(one) for key, one in today(*given).items()})


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def grow_corpus():
    write_jsonl(Path("data/more.jsonl"), ["Ще один документ."])


def replace_source():
    tiny.save(Path("source"), tiny.sentencepiece())
    Path("source/LICENSE").write_text("other terms")


@pytest.mark.parametrize("inputs", ["changed", "gone"])
def test_a_run_reads_the_same_whatever_became_of_its_inputs(original, project, monkeypatch, inputs):
    if inputs == "changed":
        grow_corpus()
        replace_source()
        edit(Path("outputs/runs/uk/workflow.yaml"), "tokens: 128", "tokens: 512")
    else:
        later_release(monkeypatch)
        for name in ("data", "source"):
            shutil.rmtree(name)
        for name in ("workflow.yaml", "train"):
            Path("outputs/runs/uk", name).unlink()
    invoke_json("status", "uk")
    assert invoke_json("gc")["removed"] == []
    assert readings() == original.readings
    assert original.readings[0]["LICENSE"] == b"terms"


@pytest.mark.parametrize(
    ("line", "flags", "status"),
    [("{", (), 2), pytest.param('{"text": "Ще один."}', ("--until", "corpus"), 0, marks=pytest.mark.slow)],
)
def test_a_rerun_that_makes_no_model_leaves_the_run_as_it_was(original, project, caplog, line, flags, status):
    Path("data/more.jsonl").write_text(line)
    invoke_json("rerun", "uk", *flags, status=status)
    invoke_json("gc")
    assert Path("outputs/runs/uk/report.html").read_text() == original.readings[1]
    assert exported() == original.readings[0] and "as it was before" in caplog.text
    grow_corpus()
    invoke_json("rerun", "uk", "--until=train")
    assert exported()["model.safetensors"] != original.readings[0]["model.safetensors"]


def test_status_does_not_trade_what_a_run_made_for_what_another_has(original, project):
    grow_corpus()
    tasks.run(original.workflow, name="other", until="train")
    assert invoke_json("status", "uk")["stages"]["train"]["state"] == "done"
    assert exported() == original.readings[0]


def test_with_no_copy_of_the_source_another_in_its_place_is_not_taken_for_it(original, project):
    shutil.rmtree(*project.glob("outputs/store/source-*"))
    assert exported() == original.readings[0]
    replace_source()
    assert "lacks its licence" in invoke("export", "uk", "out").stderr and not Path("out/LICENSE").exists()
    assert "has changed or gone" in invoke_json("export", "uk", "tuned", "--sibling", "source", status=2)["error"]
    assert all(piece[0] == "#" for piece in invoke_json("inspect", "uk", "--token", "кіт")["tokens"][0]["pieces"])


def test_a_source_is_still_known_to_a_release_that_reads_more_of_its_files(original, project, monkeypatch):
    shutil.rmtree(*project.glob("outputs/store/source-*"))
    Path("source/unread.model").write_text("pieces")
    monkeypatch.setattr(hub, "TOKENIZER_FILES", (*hub.TOKENIZER_FILES, "unread.model"))
    assert exported() == original.readings[0]
    assert invoke_json("export", "uk", "tuned", "--sibling", "source")["sibling"]


@pytest.mark.slow
def test_a_run_of_a_hub_model_reads_the_same_with_no_hub_and_no_cache(original, project, monkeypatch):
    cached = project / "cache/models--org--tiny"
    shutil.copytree("source", cached / "snapshots" / ("c" * 40))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    tasks.run(original.workflow | {"model": f"org/tiny@{'c' * 40}"}, name="uk")
    before = readings()
    shutil.rmtree(cached)
    invoke_json("gc")
    assert readings() == before and b"base_model: org/tiny" in before[0]["README.md"]


def flip(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def rot(path):
    """As a failing disk does it: the remembered hash still matches the file's times."""
    whole = json.loads((path.parent / "manifest.json").read_text())["files"][path.name]["sha256"]
    flip(path)
    time.sleep(2 * ownership._SETTLING_NANOSECONDS / 1e9)  # no hash is remembered, or corrected, for a younger file
    stat = path.stat()
    stamp = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    Path("outputs/.hashes.json").write_text(json.dumps({stamp: whole}))


def dangle(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    path.symlink_to("nowhere")


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model/model.safetensors", rot),
        ("model/tokenizer.json", dangle),
        ("model/manifest.json", flip),
        ("model", dangle),
        ("eval/metrics.json", Path.unlink),
        ("run.json", lambda path: os.truncate(path, 100)),
        ("run.json", lambda path: edit(path, '"artifacts"', '"artifactr"')),
        ("run.json", Path.unlink),
    ],
)
def test_damage_is_refused_by_name_and_the_advice_mends_it(
    original, project, tmp_path, monkeypatch, without_pages, file, damage
):
    run, outputs = project / "outputs/runs/uk", ("--outputs", project / "outputs")
    damage(path := (run / file).resolve())
    monkeypatch.chdir(tmp_path)
    for command in (("export", "uk", "out"), ("inspect", "uk"), ("compare", "uk")):
        message = invoke_json(*command, *outputs, status=2)["error"]
        assert str(path) in message
    assert not list(tmp_path.iterdir())
    follow(message)
    invoke_json("export", "uk", "out", *outputs)
    assert files_of(tmp_path / "out") == original.readings[0]


def test_damage_elsewhere_does_not_hold_a_whole_model_back(original, project):
    for stage in ("corpus", "init"):
        shutil.rmtree((project / "outputs/runs/uk" / stage).resolve())
    assert exported() == original.readings[0]
    assert "was deleted" in invoke_json("report", "uk", status=2)["error"]
    assert Path("outputs/runs/uk/report.html").read_text() == original.readings[1]


@pytest.mark.usefixtures("without_pages")
def test_the_refusal_says_which_input_the_mend_needs(project):
    flip(project / "outputs/runs/uk/model/model.safetensors")
    (project / "source").rename("moved")
    message = invoke_json("export", "uk", "out", status=2)["error"]
    assert str(project / "source") in message
    (project / "moved").rename("source")
    assert built(follow(message)) == ["train"]


@pytest.mark.usefixtures("without_pages")
def test_a_damaged_record_does_not_cost_the_model(project):
    trained = (project / "outputs/runs/uk/model").resolve()
    os.truncate("outputs/runs/uk/run.json", 0)
    grow_corpus()
    result = follow(invoke_json("gc", status=2)["error"])
    invoke_json("gc")
    assert same_weights(Path(result["earlier_models"][0]), trained)


@pytest.mark.usefixtures("without_pages")
@pytest.mark.parametrize(("name", "error"), [("new", KeyboardInterrupt), ("uk", RuntimeError)])
def test_a_training_that_stopped_does_not_pass_for_the_initialized_model(project, monkeypatch, name, error):
    def stop(spec):
        raise error

    with monkeypatch.context() as broken:
        broken.setattr("tokengraft.pipeline.train.launch.launch_training", stop)
        assert invoke("run", "outputs/runs/uk/workflow.yaml", "--name", name, "--set", "train.tokens=256").exit_code
    run, message = project / "outputs/runs" / name, invoke_json("export", name, "out", status=2)["error"]
    if name == "uk":  # whoever loads `model` has had a trained one
        assert not (run / "model").exists() and str(run / "earlier/1/model") in message
    else:
        assert "the model is the initialized one" in invoke("status", name).stdout
    assert "train failed" in invoke_json("compare", name)["notes"][0]
    follow(message, 1)
    assert "not been trained" in invoke("export", name, "untrained").stderr
    assert same_weights(project / "untrained", run / "init") and same_weights(run / "model", run / "init")
    follow(message)
    assert not invoke_json("export", name, "trained")["training_is_unfinished"]
    assert same_weights(project / "trained", run / "train")


def test_a_pin_from_an_earlier_release_learns_that_it_is_a_chat_model(project):
    record = json.loads((path := Path("outputs/runs/uk/run.json")).read_text())
    (pin,) = record["inputs"]["pins"].values()
    del pin["is_chat"]
    path.write_text(json.dumps(record))
    Path("source/chat_template.jinja").write_text("x")
    assert Record(Store(Path("outputs")), "uk").source_pin.is_chat
