"""What the manual shows exists: its names, flags and keys, and its commands, which are run as written."""

import json
import re
import shlex
import subprocess
import sys
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path

import pytest
import task_models
import tiny
import translators
import typer.main
from running import invoke, invoke_json, weights, write_jsonl
from workflow_keys import workflow_keys

from tokengraft import tasks
from tokengraft.cli.main import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FOR_USERS = "\n".join(page.read_text() for page in PAGES if page.name != "architecture.md")
GUIDES = (ROOT / "docs/guides.md").read_text()
FINE_TUNING = re.search(r"## Train it further\n.*?(?=\n## )", GUIDES, re.DOTALL)[0]
# What makes a recipe quick on a tiny model.
SMALL = [
    "train.tokens=512",
    "train.sequence_length=32",
    "corpus.generated_tokens=1024",
    "eval.passages=2",
    "eval.samples=0",
    "eval.prompts=2",
]


def lines_in(block):
    return block.replace("\\\n", " ").splitlines()


def commands(text):
    lines = [line for block in re.findall(r"```(?:sh|bash)\n(.*?)```", text, re.DOTALL) for line in lines_in(block)]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tokengraft ")]


def test_every_command_parses():
    known, shown = (
        typer.main.get_command(app).commands,
        [words for page in PAGES for words in commands(page.read_text())],
    )
    assert shown
    for name, *words in shown:
        known[name].make_context(name, words[: words.index(">")] if ">" in words else words)


def test_every_flag_that_the_text_names_is_its_commands():
    known = typer.main.get_command(app).commands
    flags = {name: {flag for one in command.params for flag in one.opts} for name, command in known.items()}
    spans = re.findall(rf"`(?:tokengraft )?({'|'.join(known)}) ([^`\n]*)`", FOR_USERS)
    shown = {(name, flag) for name, rest in spans for flag in re.findall(r"--[a-z-]+", rest)}
    assert shown and not [(name, flag) for name, flag in shown if flag not in flags[name]]


def test_every_workflow_key_that_is_shown_exists():
    keys = {line for line in workflow_keys() if ": " not in line} | {"translation.codes.*"}
    dotted = re.findall(r"(?:`|--set '?)((?:corpus|tokenizer|translation|align|init|train|eval)(?:\.\w+)+)", FOR_USERS)
    shown = {name for name in dotted if not re.search(r"\.(jsonl?|log|md|model|parquet)\b", name)}  # not files
    assert len(shown) > 50 and not [name for name in shown if not any(fnmatchcase(name, key) for key in keys)]


@pytest.mark.parametrize(
    "listed", sorted(ROOT.glob("tests/fixtures/*/documented.txt")), ids=lambda path: path.parent.name
)
def test_no_flag_or_key_of_a_released_manual_is_gone(listed):
    commands = typer.main.get_command(app).commands.items()
    flags = {
        f"{name} {flag}" for name, own in commands for one in own.params for flag in (*one.opts, *one.secondary_opts)
    }
    assert not set(listed.read_text().splitlines()) - flags - workflow_keys()


def test_every_python_name_that_is_shown_is_public():
    imported = re.findall(r"^from (tokengraft\.\w+) import (.*)", FOR_USERS, re.MULTILINE)
    shown = {(module, name) for module, names in imported for name in names.split(", ")}
    shown |= set(re.findall(r"`(tokengraft\.(?:pipeline|tasks))\.(\w+)[`(]", FOR_USERS))
    assert shown
    for module, name in shown:
        assert name in import_module(module).__all__ and getattr(import_module(module), name)


@pytest.mark.slow
def test_the_guides_run(tmp_path, monkeypatch, source_folder, corpus_file, target_tokenizer):
    large = tiny.save(tmp_path / "large", target_tokenizer, tiny.model(target_tokenizer))
    encoder = task_models.save(tmp_path / "encoder", "embedding", tiny.documents(tiny.UKRAINIAN))
    variables = {"$MODEL": source_folder, "$TEXT": corpus_file, "$LARGE": large, "$ENCODER": encoder}
    monkeypatch.chdir(tmp_path)
    for words in commands(GUIDES.replace(FINE_TUNING, "")):
        words = [re.sub(r"\$[A-Z]+", lambda name: str(variables[name[0]]), word) for word in words]
        result = invoke(*words, *(word for one in SMALL if words[0] == "run" for word in ("--set", one)))
        assert result.exit_code == 0 or (words[0] == "check" and "FAIL" in result.stdout), (words, result.stderr)
    assert (tmp_path / "model-uk/README.md").exists() and (tmp_path / "outputs/runs/uk/report.html").exists()


@pytest.mark.slow
def test_the_guide_to_deploying_an_encoder_runs(tmp_path, monkeypatch, corpus_file, ukrainian, saved):
    guide, names = (ROOT / "docs/encoders.md").read_text(), {}
    pairs = saved("pairs.jsonl", "\n".join(json.dumps({"query": one[:20], "positive": one[:60]}) for one in ukrainian))
    encoder = task_models.save(tmp_path / "encoder", "embedding", tiny.documents(tiny.UKRAINIAN))
    variables = {"$ENCODER": encoder, "$TEXT": corpus_file, "$PAIRS": pairs}
    monkeypatch.chdir(tmp_path)
    results = [
        invoke(*(re.sub(r"\$[A-Z]+", lambda name: str(variables[name[0]]), word) for word in words))
        for words in commands(guide)
    ]
    assert [one.exit_code for one in results] == [0, 0] and "recall@10" in results[0].stdout
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], names)
    assert names["vectors"].shape == (2, 32) and (names["vectors"][0] != names["vectors"][1]).all()


@pytest.mark.slow
def test_the_guide_to_translation_runs(tmp_path, monkeypatch):
    guide, table = (ROOT / "docs/translation.md").read_text(), translators.table()
    variables = {
        "$MODEL": translators.save(tmp_path / "model", "nllb"),
        "$PAIRS": translators.write_table(tmp_path / "pairs.jsonl", {"en": table["en"], "rue": table["xx"]}),
        "$TEXT": write_jsonl(tmp_path / "de.jsonl", tiny.documents(translators.GERMAN, sentences=3)),
    }
    monkeypatch.chdir(tmp_path)
    small = ["--set", "corpus.generated_tokens=256", "--set", "eval.passages=1"]
    for words in commands(guide):
        words = [re.sub(r"\$[A-Z]+", lambda name: str(variables[name[0]]), word) for word in words]
        result = invoke(
            *words, *small * (words[0] == "run"), *["--set", "train.tokens=512"] * ("add-language" in words)
        )
        assert result.exit_code == 0 or (words[0] == "check" and "FAIL" in result.stdout), (words, result.stderr)
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], names := {})
    assert names["output"][0, 1] == names["code"] != names["tokenizer"].unk_token_id
    assert (tmp_path / "nllb-de/model.safetensors").exists()


@pytest.mark.slow
def test_the_guide_to_training_further_runs(tmp_path, monkeypatch, workflow, ukrainian, saved):
    monkeypatch.chdir(tmp_path)
    for name, value in {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "CUDA_VISIBLE_DEVICES": ""}.items():
        monkeypatch.setenv(name, value)
    pairs = (json.dumps({"prompt": text[:40], "completion": text[40:80]}) for text in ukrainian[:8])
    chats = saved("chats/train.jsonl", "\n".join(pairs)).parent
    before = tasks.run(workflow, settings={"tokenizer.mode": "extend", "tokenizer.vocab_size": 360}, name="uk")
    invoke_json("export", "uk", "model-uk")
    scores = {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", FINE_TUNING.replace("$CHATS", str(chats)), re.DOTALL):
        if language == "python":
            exec(block, {})
            continue
        for program, *words in (shlex.split(line, comments=True) for line in lines_in(block)):
            if program == "tokengraft":
                scores[Path(words[-1])] = invoke_json(*words)
            else:
                subprocess.run(
                    [Path(sys.executable).with_name(program), *words, "--use_cpu", "--bf16", "false"], check=True
                )
    assert len(scores) == 2
    for folder, scored in scores.items():
        start, end = weights(Path("model-uk")), weights(folder)
        assert "lm_head.weight" in end and start.keys() == end.keys()
        assert not [name for name in start if "norm" not in name and start[name].equal(end[name])]
        assert scored["metrics"]["bits_per_byte"] == pytest.approx(
            before["metrics"]["trained"]["bits_per_byte"], rel=0.05
        )
        assert {one["passed"] for one in scored["checks"] if one["name"] in ("tokenizer", "export")} == {True}
