"""The manual's commands, run as written on a tiny model."""

import re
import shlex
from pathlib import Path

import pytest
import task_models
import tiny
import typer.main
from running import invoke

from tokengraft.cli.main import app

ROOT = Path(__file__).parents[2]
# What makes a recipe quick on a tiny model.
SMALL = [
    "train.tokens=512",
    "train.sequence_length=32",
    "corpus.generated_tokens=1024",
    "eval.passages=2",
    "eval.samples=0",
    "eval.prompts=2",
]


def commands(page):
    blocks = re.findall(r"```(?:sh|bash)\n(.*?)```", page.read_text(), re.DOTALL)
    lines = [line for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tokengraft ")]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_command_parses(page):
    for name, *words in commands(page):
        typer.main.get_command(app).commands[name].make_context(
            name, words[: words.index(">")] if ">" in words else words
        )


@pytest.mark.slow
def test_the_guides_run(tmp_path, monkeypatch, source_folder, corpus_file, target_tokenizer):
    large = tiny.save(tmp_path / "large", target_tokenizer, tiny.model(target_tokenizer))
    encoder = task_models.save(tmp_path / "encoder", "embedding", tiny.documents(tiny.UKRAINIAN))
    variables = {"$MODEL": source_folder, "$TEXT": corpus_file, "$LARGE": large, "$ENCODER": encoder}
    monkeypatch.chdir(tmp_path)
    for words in commands(ROOT / "docs/guides.md"):
        words = [re.sub(r"\$[A-Z]+", lambda name: str(variables[name[0]]), word) for word in words]
        result = invoke(*words, *(word for one in SMALL if words[0] == "run" for word in ("--set", one)))
        assert result.exit_code == 0 or (words[0] == "check" and "FAIL" in result.stdout), (words, result.stderr)
    assert (tmp_path / "model-uk/README.md").exists() and (tmp_path / "outputs/runs/uk/report.html").exists()
