"""Both promises, for every release in fixtures/: its programs keep working, and what it stored opens whole."""

import hashlib
import json
import runpy
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from running import invoke, invoke_json, same_weights, weights

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("fixtures/*/project.tar.xz"))
STORED_WORKFLOW = ["outputs/runs/extend/workflow.yaml", "--model=source", "--corpus=uk.jsonl"]
STORED_WORKFLOW += ["--set=corpus.retain=en.jsonl"]
WORDED = {"README.md", "Modelfile"}
"""A later release may word these better. Every other file of an export keeps its bytes."""


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folders = {release: tmp_path_factory.mktemp("release") for release in RELEASES}
    for release, folder in folders.items():
        with tarfile.open(release / "project.tar.xz") as archive:
            archive.extractall(folder, filter="tar")
    return folders


@pytest.fixture
def expected(release, unpacked, tmp_path, monkeypatch):
    """With the release's project as the working folder. It has moved, so the inputs that its runs name are gone."""
    shutil.copytree(unpacked[release], tmp_path / "project", symlinks=True)
    monkeypatch.chdir(tmp_path / "project")
    return json.loads((release / "expected.json").read_text())


def exported(name, format_name="hf", *flags):
    folder = Path(invoke_json("export", name, f"{name}.{format_name}", "--format", format_name, *flags)["folder"])
    files = filter(Path.is_file, folder.rglob("*"))
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def inspected(name):
    return {
        stage: sorted(Path(folder).name for folder in (shown["folder"], *shown["steps"].values()))
        for stage, shown in invoke_json("inspect", name)["stages"].items()
    }


def test_every_release_has_its_fixture():
    assert {"0.1.0", "0.1.0-55cf9f3"} <= {folder.name for folder in RELEASES}


@pytest.mark.slow
def test_its_program_runs(release, expected):
    runpy.run_path(str(release / "program.py"), run_name="__main__")
    assert Path("outputs/runs/mine/model/model.safetensors").exists()


def test_its_runs_export_the_same_bytes_even_after_status_and_gc(expected):
    assert set(invoke_json("status", "--verify")["runs"]) == set(expected["runs"])
    invoke_json("gc")
    for name, run in expected["runs"].items():
        assert inspected(name) == run["stages"], name
        for format_name, files in run["exports"].items():
            now = exported(name, format_name)
            assert set(files) <= set(now) <= {*files, *WORDED}, name
            assert all(now[file] == files[file] for file in set(files) - WORDED), name


def test_its_runs_compare_as_they_did(expected):
    compared = invoke_json("compare", "replace", "extend", "sweep", "auto")["runs"]
    for now, then in zip(compared, expected["compare"], strict=True):
        assert [now[key] for key in ("name", "state", "rank")] == [then[key] for key in ("name", "state", "rank")]
        assert now["scores"].items() >= then["scores"].items() and now["settings"] == then["settings"]
        assert invoke("inspect", then["name"]).exit_code == 0
    assert len(invoke_json("inspect", "replace", "--token", "а")["tokens"][0]["pieces"]) == 2


def test_every_run_is_checked_and_reported_with_its_score(expected):
    pages = {name: Path(page).read_text() for name, page in invoke_json("report", *expected["runs"])["runs"].items()}
    for run in expected["compare"]:
        assert f"{run['scores']['bits_per_byte']:.3f} bits per byte" in pages[run["name"]]
    for name, run in expected["runs"].items():
        assert name in pages[name]
        checked = invoke("check", name, "--json")
        if "eval" in run["stages"]:
            verdict = json.loads(checked.stdout)
            assert verdict["checks"] and checked.exit_code == (0 if verdict["passed"] else 1), name
        else:
            assert checked.exit_code == 2 and "is not done" in checked.stderr, name


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda folder: folder.name, indirect=True)
def test_its_hypernetwork_gives_the_embeddings_that_it_gave(expected):
    stored = Path("outputs/runs/composed")
    settings = ("tokenizer={mode: adopt}", f"tokenizer.from={stored}/tokenizer", "init.hypernetwork=network")
    result = invoke_json("run", "replace.yaml", *(f"--set={one}" for one in settings), "--name=new", "--until=init")
    torch.testing.assert_close(weights(Path(result["model"])), weights(stored / "model"), rtol=1e-3, atol=1e-4)


def test_its_runs_open_from_a_copy_that_lost_its_links(expected):
    for link in [path for path in Path("outputs").rglob("*") if path.is_symlink()]:
        link.unlink()
    invoke_json("gc")
    assert {name: inspected(name) for name in expected["runs"]} == {
        name: run["stages"] for name, run in expected["runs"].items()
    }


def test_a_run_that_was_fetched_alone_with_its_links_followed_opens_and_keeps_its_model(expected):
    shutil.copytree("outputs/runs/replace", "laptop/runs/replace")
    files, flags = expected["runs"]["replace"]["exports"]["hf"], ("--outputs", "laptop")
    assert exported("replace", "hf", *flags)["model.safetensors"] == files["model.safetensors"]
    for command in ("status", "inspect", "compare", "report"):
        invoke_json(command, "replace", *flags)
    result = invoke_json("run", "replace.yaml", "--until", "corpus", *flags)
    invoke_json("gc", *flags)
    assert same_weights(Path(result["earlier_models"][0]), Path("outputs/runs/replace/model"))
    assert {path.name for path in Path("laptop/kept").rglob("*.*")} == {"corpus.log", "report.html", "workflow.yaml"}


def test_damage_to_its_runs_is_refused(expected):
    for name, file in {"replace": "model.safetensors", "extend": "manifest.json"}.items():
        Path("outputs/runs", name, "train", file).unlink()
        assert file in invoke_json("export", name, "out", status=2)["error"]


def test_its_workflow_files_are_planned(expected):
    for words in (["replace.yaml"], ["sweep.yaml"], STORED_WORKFLOW):
        invoke_json("run", *words, "--dry-run")


@pytest.mark.slow
def test_a_stored_workflow_runs_and_keeps_the_model_that_it_trained(expected):
    trained = Path("outputs/runs/extend/model").resolve()
    result = invoke_json("run", *STORED_WORKFLOW, "--name", "extend", "--until", "train")
    invoke_json("gc")
    assert any(same_weights(Path(model), trained) for model in (result["model"], *result.get("earlier_models", [])))
