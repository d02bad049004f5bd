"""Nothing of the user's is ever lost, a command that reads writes nothing, and a copied run opens whole."""

import hashlib
import json
import os
import pty
import random
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from running import built, invoke, invoke_json, same_weights, tiny_workflow, write_jsonl, write_yaml

from tokengraft import tasks
from tokengraft.cli.runs import gc
from tokengraft.pipeline.config.workflow import STAGES

READING = (
    ("status",),
    ("status", "uk", "--verify"),
    ("check", "uk"),
    ("inspect", "uk"),
    ("compare", "uk"),
    ("gc", "--dry-run"),
    ("rerun", "uk", "--dry-run"),
    ("run", "flow.yaml", "--set=seed=1", "--dry-run"),
)


@pytest.fixture(scope="module")
def original(tmp_path_factory, source_folder, ukrainian, english):
    folder = tmp_path_factory.mktemp("ownership")
    (source := shutil.copytree(source_folder, folder / "source")).joinpath("LICENSE").write_text("terms")
    workflow = tiny_workflow(source, write_jsonl(folder / "uk.jsonl", ukrainian)) | {"init": {"method": "retok"}}
    workflow["corpus"]["retain"] = str(write_jsonl(folder / "en.jsonl", english))
    workflow["tokenizer"]["mode"], workflow["train"]["tokens"], workflow["eval"]["samples"] = "replace", 128, 0
    (project := folder / "project").mkdir()
    tasks.run(write_yaml(project / "flow.yaml", workflow), name="uk", outputs=project / "outputs")
    return project


@pytest.fixture
def project(original, tmp_path, monkeypatch):
    """The working folder, with flow.yaml and its finished run `uk`."""
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "project", symlinks=True))
    return tmp_path / "project"


def run(*settings, until="train", status=0):
    flags = (f"--set={setting}" for setting in settings)
    return invoke_json("run", "flow.yaml", "--name=uk", f"--until={until}", *flags, status=status)


def contents(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def snapshot(folder):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in folder.rglob("*")}


def follow_links(folder):
    copy = shutil.copytree(folder, folder.with_name("copy"), ignore_dangling_symlinks=True)
    shutil.rmtree(folder)
    copy.rename(folder)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_what_is_planted_anywhere_survives_any_commands(project, monkeypatch, seed):
    draw, planted, outputs = random.Random(seed), set(), project / "outputs"
    names = (*STAGES, "model", "logs", "steps", "earlier", "report.html", "train.log", "notes.txt", "model/notes.txt")

    def plant():
        """A new file, an edit of one of ours, or a folder in place of a link."""
        paths = [path for path in sorted(outputs.rglob("*")) if not path.name.startswith(".")]
        path, text = draw.choice([outputs / "runs/uk"] * 30 + paths), f"\n# mine, {draw.random()}\n".encode()
        if path.is_symlink() and draw.random() < 0.5:
            path.unlink()
            path.mkdir()
        path = path / draw.choice(names) if path.is_dir() else path
        with suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.write(text)
            planted.add(text)

    def interrupted():
        with monkeypatch.context() as broken:
            broken.setattr("tokengraft.pipeline.train.context.write_trained", lambda *_, **__: 1 / 0)
            command("run", "flow.yaml", "--name=uk", "--force=train", "--set=train.checkpoint_steps=1")

    def command(*words):
        result = invoke(*words)
        assert not re.search(r"(?<!ZeroDivision)(?<=\w)Error: ", result.stderr), (words, result.stderr)

    def anywhere():
        return draw.choice([project / "new", project / "new/..", *sorted(outputs.glob("runs/*/*"))])

    steps = [
        lambda: command("run", "flow.yaml", "--name=uk", "--until=train", f"--set=train.tokens={draw.choice([0, 64])}"),
        lambda: command("run", "flow.yaml", "--name=uk", "--until=init", "--set=init.method=mean"),
        lambda: command("run", "flow.yaml", "--name=uk"),
        lambda: command("rerun", "uk", "--until=train"),
        lambda: command("report", "uk"),
        lambda: command("compare", "uk", "--csv", anywhere()),
        lambda: command("export", "uk", anywhere()),
        lambda: follow_links(outputs),
        interrupted,
    ]
    for step in draw.sample(steps, len(steps)):
        for _ in range(3):
            plant()
        step()
        command("gc", "--yes")
        everything = b"".join(contents(project))
        assert not [text for text in planted if text not in everything]


@pytest.mark.parametrize("name", ["model/mine.safetensors", "corpus", "logs/train.log", "report.html", "run.json"])
def test_a_folder_that_is_no_run_is_refused_untouched(project, saved, name):
    saved(f"project/runs/uk/{name}", "mine")
    before = snapshot(project)
    refusal = invoke_json("run", "flow.yaml", "--name=uk", "--outputs=.", status=2)["error"]
    assert f"runs/uk/{name.removesuffix('/mine.safetensors')}" in refusal and snapshot(project) == before


def test_ordinary_use_sets_nothing_aside(project):
    for settings in (["train.tokens=0"], []):
        run(*settings)
        invoke_json("report", "uk")
    invoke_json("gc")
    assert not Path("outputs/kept").exists()


@pytest.mark.parametrize("tokens", [0, 128])
@pytest.mark.usefixtures("without_pages")
def test_a_finished_model_outlives_its_name_even_if_it_was_edited(project, tokens):
    model = Path(run(f"train.tokens={tokens}")["model"]).resolve()
    (model / "generation_config.json").write_text("{}")
    before = contents(model)
    earlier = run("init.method=mean", "train.tokens=0")["earlier_models"]
    assert model in [Path(path).resolve() for path in earlier]
    shutil.rmtree("outputs/runs/uk")
    assert "generation_config.json" in invoke_json("gc")["spared"][f"store/{model.name}"]
    assert contents(model) == before and [path.name for path in Path("outputs/store").iterdir()] == [model.name]


@pytest.mark.parametrize("name", ["mine.txt", "checkpoints/mine.txt", "out/mine.txt", "checkpoints/step-1/a"])
def test_a_stopped_steps_folder_goes_only_if_it_is_as_the_step_left_it(project, saved, name):
    left = {"checkpoints/step-1/a": hashlib.sha256(b"a").hexdigest()}
    stopped = {"build.log": "", "failure.json": json.dumps({"left": left}), "checkpoints/step-1/a": "a"}
    for file, text in stopped.items():
        for key in ("train-" + "a" * 16, "train-" + "b" * 16):
            saved(f"project/outputs/work/{key}/{file}", text)
    mine = [saved(f"project/outputs/work/train-{letter * 16}/{name}", "mine") for letter in "bc"]
    assert invoke_json("gc")["removed"] == ["work/train-" + "a" * 16] and all(map(Path.exists, mine))


@pytest.mark.parametrize("note", ["", "my note\n"])
@pytest.mark.usefixtures("without_pages")
def test_an_unlisted_log_is_written_over_only_if_nothing_is_lost(project, note):
    log, listing = Path("outputs/runs/uk/logs/train.log"), Path("outputs/runs/uk/.written")
    listed, whole = json.loads(listing.read_text()), log.read_text()
    del listed["logs/train.log"]
    listing.write_text(json.dumps(listed))
    log.write_text(edited := whole[:-5] + note)
    Path("outputs/runs/uk/train").unlink()  # so that the folder is brought up to date
    run()
    assert log.read_text() == whole
    assert [path.read_text() for path in project.glob("outputs/kept/**/*.log")] == [edited] * bool(note)


def test_an_earlier_model_survives_in_a_copy_that_lost_its_links(project):
    model = Path("outputs/runs/uk/model").resolve()
    run("train.tokens=0")
    for link in [path for path in Path("outputs").rglob("*") if path.is_symlink()]:
        link.unlink()
    invoke_json("gc")
    assert (model / "model.safetensors").exists()


@pytest.mark.usefixtures("without_pages")
def test_an_edited_model_is_kept_whole_when_it_is_made_again(project, caplog):
    Path("outputs/runs/uk/model/generation_config.json").write_text("{}")
    assert built(run()) == ["train"]
    (kept,) = project.glob("outputs/kept/1/store/train-*")
    assert str(kept) in caplog.text and same_weights(kept, Path("outputs/runs/uk/model"))
    assert (kept / "generation_config.json").read_text() == "{}"


@pytest.mark.parametrize("memo", [None, "[]", '{"1 2 3 4": []}'])
def test_a_command_that_reads_writes_nothing(project, saved, memo):
    saved("project/outputs/runs/uk/.active/left-by-a-killed-run", "")
    Path("outputs/runs/uk/train").unlink()
    Path("outputs/.guard").unlink()
    Path("outputs/.hashes.json").write_text(memo) if memo else Path("outputs/.hashes.json").unlink()
    before = snapshot(project)
    for words in READING:
        assert "error" not in json.loads(invoke(*words, "--json").stdout)
        assert snapshot(project) == before, words


@pytest.mark.parametrize("copied", [pytest.param(".", marks=pytest.mark.slow), "runs/uk"])
@pytest.mark.usefixtures("without_pages")
def test_a_copy_with_its_links_followed_opens_whole_and_goes_on(project, copied):
    def readings(outputs):
        flags = ("--outputs", outputs)
        exported = Path(invoke_json("export", "uk", f"{outputs}.out", *flags)["folder"])
        shown = invoke_json("inspect", "uk", *flags)["stages"]
        said = [invoke(*words, *flags).stdout for words in (("check", "uk"), ("compare", "uk"))]
        return contents(exported), {stage: (own["report"], sorted(own["steps"])) for stage, own in shown.items()}, said

    invoke_json("rerun", "uk", "--force=train")
    shutil.copytree(Path("outputs", copied), Path("laptop", copied))
    before, flags = snapshot(project / "laptop"), ("--outputs", "laptop")
    assert readings("laptop") == readings("outputs") and b"terms" in contents(project / "laptop.out")
    status = invoke_json("status", "uk", *flags)
    assert (status["state"], status["model"]) == ("done", str(project / "laptop/runs/uk/model"))
    assert snapshot(project / "laptop") == before
    assert not built(invoke_json("rerun", "uk", *flags))
    invoke_json("gc", *flags)
    for model in ("model", "earlier/1/model"):
        assert same_weights(Path("laptop/runs/uk", model), Path("outputs/runs/uk", model))
    assert Path("laptop/runs/uk/model").is_symlink() and not Path("laptop/kept").exists()


@pytest.mark.usefixtures("without_pages")
def test_compare_writes_over_only_its_own_unchanged_table(project):
    for tokens in (0, 64):
        run(f"train.tokens={tokens}", until="corpus" if tokens else "eval")
        invoke_json("compare", "uk", "--csv", "scores.csv")
    with Path("scores.csv").open("a") as table:
        table.write("my own row\n")
    for taken in ("scores.csv", "flow.yaml", "outputs/runs/uk/run.json"):
        before = Path(taken).read_bytes()
        assert "already holds" in invoke_json("compare", "uk", "--csv", taken, status=2)["error"]
        assert Path(taken).read_bytes() == before


def test_new_leaves_a_schema_that_is_there(project):
    Path("workflow.schema.json").write_text("mine")
    assert "stays as it is" in invoke("new").stderr and Path("workflow.schema.json").read_text() == "mine"


@pytest.mark.parametrize("answer", ["n", "y"])
def test_gc_asks_on_a_terminal_even_for_json(project, monkeypatch, capsys, answer):
    shutil.rmtree("outputs/runs/uk")
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "w") as typed, os.fdopen(terminal) as stdin:
        print(answer, file=typed, flush=True)
        monkeypatch.setattr(sys, "stdin", stdin)
        gc(as_json=True)
    said = json.loads(capsys.readouterr().out)
    assert said["unneeded"] and said["removed"] == (list(said["unneeded"]) if answer == "y" else [])


@pytest.mark.parametrize("exists", [False, True])
def test_the_next_export_removes_what_a_killed_one_left(project, exists):
    code = (
        "import os, pathlib; from tokengraft.tasks.store.destination import drafting\n"
        "with drafting(pathlib.Path('shared/uk'), 'export') as draft:\n"
        "    (draft / 'weights').touch(); os._exit(0)"
    )
    Path("shared/uk" if exists else "shared").mkdir(parents=True)
    subprocess.run([sys.executable, "-c", code], check=True)
    (left,) = Path("shared").rglob("weights")
    assert not left.parent.name.startswith(".")
    files = invoke_json("export", "uk", "shared/uk")["files"]
    assert {str(path) for path in Path("shared").rglob("*")} == {"shared/uk", *(f"shared/uk/{name}" for name in files)}


def test_an_export_finds_out_where_its_path_leads(project):
    before = snapshot(project)
    assert "already holds" in invoke_json("export", "uk", "missing/..", status=2)["error"]
    assert snapshot(project) == before


@pytest.mark.parametrize("corpus", ["data", "data/*", "data/**/*.json*"])
@pytest.mark.usefixtures("without_pages")
def test_an_export_in_the_corpus_folder_is_no_part_of_the_corpus(project, original, saved, corpus):
    saved("project/data/uk.jsonl", (original.parent / "uk.jsonl").read_bytes())
    run(f"corpus.train={corpus}")
    invoke_json("export", "uk", "data/model")
    assert not built(invoke_json("rerun", "uk", "--until=train"))


@pytest.mark.usefixtures("without_pages")
def test_a_stage_is_charged_only_for_the_steps_that_the_command_built(project):
    seconds = run("train.tokens=64", until="eval")["stages"]["eval"]["seconds"]
    shown = invoke_json("inspect", "uk", "eval")
    manifests = [json.loads(Path(step, "manifest.json").read_text()) for step in shown["steps"].values()]
    fresh = [one for one in (*manifests, shown["manifest"]) if one["built_by"] == shown["manifest"]["built_by"]]
    assert 1 < len(fresh) <= len(manifests) and seconds == pytest.approx(sum(one["seconds"] for one in fresh))
