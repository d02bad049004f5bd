"""What an export says of where it came from: names and licences, and no path or hash."""

import json
import re
import shutil
from pathlib import Path

import pytest
from running import invoke_json, write_jsonl

from tokengraft import tasks
from tokengraft.tasks.runs.source_copy import public_name
from tokengraft.tasks.store.artifacts import Store

QUICK = {"init.method": "retok", "train.tokens": 0, "tokenizer.mode": "replace", "export": "gguf"}


@pytest.fixture
def source(workflow, source_folder, english, tmp_path, monkeypatch):
    """As older libraries save one, with the paths that they read. The run `first` is made of it."""
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(source_folder, tmp_path / "our-model")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    (folder / "LICENSE").write_text("terms")
    noted = {
        "config.json": {"_name_or_path": str(folder), "id2label": {"0": "/arts/music"}},
        "tokenizer_config.json": {"name_or_path": str(folder), "special_tokens_map_file": str(folder / "map.json")},
        "preprocessor_config.json": {"inner": {"cache_dir": str(folder)}},
    }
    for name, fields in noted.items():
        before = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
        (folder / name).write_text(json.dumps(before | fields))
    workflow["corpus"]["retain"] = str(write_jsonl(tmp_path / "en.jsonl", english))
    tasks.run(workflow | {"model": str(folder)}, settings=QUICK, name="first", until="train")
    return folder


def test_no_export_holds_a_local_path(source, tmp_path):
    for out, flags in {"hf": (), "gguf": ("--format", "gguf"), "sibling": ("--sibling", "our-model")}.items():
        invoke_json("export", "first", out, *flags)
        assert not [path for path in Path(out).iterdir() if tmp_path.name.encode() in path.read_bytes()]
        assert out == "gguf" or "/arts/music" in Path(out, "config.json").read_text()


def test_a_run_of_an_earlier_runs_model_names_that_run_and_keeps_its_licence(source, workflow):
    adopted = {"tokenizer": {"mode": "adopt", "from": "outputs/runs/first/tokenizer"}}
    settings = QUICK | {"model": "outputs/runs/first/model", "tokenizer.mode": "adopt", "export": []}
    tasks.run(workflow | adopted, settings=settings, name="second", until="train")
    invoke_json("export", "second", "out")
    card = Path("out/README.md").read_text()
    assert "`first (from our-model)`" in card and "license: mit" in card and not re.search("[0-9a-f]{16}", card)
    assert Path("out/LICENSE").read_text() == "terms"


def test_a_folder_in_the_hubs_cache_is_named_by_its_repository(tmp_path):
    assert public_name(Store(tmp_path), f"{tmp_path}/models--org--tiny/snapshots/{'c' * 40}") == "org/tiny"
