"""A new format is one file and one line."""

import sys
from dataclasses import replace
from importlib import import_module

import pytest
from running import invoke_json

from tokengraft.pipeline import export
from tokengraft.pipeline.config.catalog import EXPORTERS, Exporter

TOY = """
from tokengraft.pipeline.export.card import write_card
from tokengraft.pipeline.system.errors import InputError

LANGUAGES = {"uk"}


def check(folder, workflow):
    if workflow.language not in LANGUAGES:
        raise InputError(f"The toy has no {workflow.language}.")


def write(model, out, facts, quantize):
    out.mkdir()
    (out / f"model.{quantize}").write_bytes((model / "model.safetensors").read_bytes()[:9])
    write_card(model, out, facts, "toy", "Play with it.")
    return {"is_toy": True}
"""


@pytest.fixture
def export_toy(finished_outputs, tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(TOY)
    monkeypatch.setattr(export, "__path__", [*export.__path__, str(tmp_path)])
    monkeypatch.setitem(EXPORTERS, "toy", Exporter("toy:check", "toy:write", quantizations=("int3",)))
    command = ("export", "first", tmp_path / "out", "--format", "toy", "--outputs", finished_outputs)
    yield lambda *flags, status=2: invoke_json(*command, *flags, status=status)
    sys.modules.pop(f"{export.__name__}.toy", None)


def test_a_run_is_exported_through_a_new_entry(export_toy, tmp_path):
    report = export_toy("--quantize", "INT3", status=0)
    assert (report["format"], report["is_toy"], report["files"]["model.int3"]) == ("toy", True, 9)
    card = (tmp_path / "out/README.md").read_text()
    assert "Play with it." in card and "| Tokenizer mode | replace |" in card and "## Checks" in card


def test_its_options_its_check_and_its_extra_follow_from_the_entry(export_toy, tmp_path, monkeypatch):
    assert "int8, with --format onnx, or int3, with --format toy" in export_toy("--quantize", "q8_0")["error"]
    assert "does not go with --format toy" in export_toy("--adapter", tmp_path)["error"]
    assert "choose from hf, gguf, vllm, onnx, toy" in export_toy("--format", "other")["error"]
    import_module(f"{export.__name__}.toy").LANGUAGES = {"de"}
    assert export_toy()["error"] == "The toy has no uk."
    EXPORTERS["toy"] = replace(EXPORTERS["toy"], packages=("toy_runtime",))
    assert "needs toy_runtime; install it with `pip install 'tokengraft[toy]'`" in export_toy()["error"]
    assert not (tmp_path / "out").exists()
