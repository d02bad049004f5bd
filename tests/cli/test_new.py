import json
from importlib import resources
from pathlib import Path

import pytest
from jsonschema import Draft7Validator
from running import invoke_json

from tokengraft.cli.workflows import workflow_schema
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.config.workflow_file import build_workflow, parse_yaml, read_workflow_file
from tokengraft.pipeline.system.errors import InputError
from tokengraft.tasks.plan.request import read_request

VALIDATOR = Draft7Validator(workflow_schema())


def test_a_new_workflow_holds_the_defaults_and_names_its_schema(tmp_path):
    written = invoke_json("new", tmp_path / "w", "--language", "no")
    file, schema = Path(written["workflow"]), Path(written["schema"])
    assert file == tmp_path / "w.yaml"
    assert file.read_text().startswith(f"# yaml-language-server: $schema=./{schema.name}\n")
    assert json.loads(schema.read_text()) == invoke_json("schema")
    content = read_workflow_file(file)
    VALIDATOR.validate(content)
    assert build_workflow(content, {}) == Workflow(model="HuggingFaceTB/SmolLM2-135M", language="no").in_mode("auto")
    sweep = "matrix:" + file.read_text().partition("# matrix:")[2].replace("# ", "")
    assert len(read_request(content | parse_yaml(sweep, "the example"), {}, None).cells) == 4


@pytest.mark.parametrize("name", ["uk.txt", "it's: #1, {a}.txt", "a\\b ї.txt", "true"])
def test_paths_given_from_the_working_folder_are_found_from_the_file(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text("text")
    Path("model").mkdir()
    for file in ("w.yaml", "deep/er/w.yaml"):
        invoke_json("new", file, "--model", "model", "--corpus", name)
        (workflow,) = read_request(file, {}, None).cells.values()
        assert workflow.model == str(tmp_path / "model")
        assert [Path(path).resolve() for path in workflow.corpus.train] == [tmp_path / name]


def test_new_overwrites_nothing_and_refuses_bad_values(tmp_path):
    (tmp_path / "w.yaml").write_text("mine")
    assert "is taken" in invoke_json("new", tmp_path / "w.yaml", status=2)["error"]
    assert "addresses" in invoke_json("new", tmp_path / "x.yaml", "--corpus", "file:///a", status=2)["error"]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_schema_accepts_every_recipe_and_a_stored_workflow():
    Draft7Validator.check_schema(VALIDATOR.schema)
    recipes = [file for file in resources.files("tokengraft.workflows").iterdir() if file.name.endswith(".yaml")]
    assert recipes
    for content in (*map(read_workflow_file, recipes), Workflow(model="m").model_dump(mode="json")):
        VALIDATOR.validate(content)


ACCEPTED = """
corpus: data/uk
corpus: [a.txt, {dataset: o/n, split: test}]
corpus: {dataset: o/n}
corpus: {train: a.txt, parallel: pairs.csv, max_mb: 2 GB, retain_share: 20%, skip_broken: Yes}
corpus: {languages: {uk: a.txt, de: {train: [b.txt], weight: 2}}}
corpus.languages.uk.train: a.txt
train.tokens: 16k
train: {tokens: '1,000,000', learning_rate: 1e-3, clip: none, body: LoRA}
train:
align: {cooccurrence.epochs: 3}
tokenizer: {vocab_size: 8Ki, supertokens: on}
tokenizer: {mode: adopt, from: o/n, vocab_size: }
init: {signals: 'usage, neighbours', overrides: {a.b: c}, candidates: retok}
init.overrides.a.b: c
eval: {passages: all}
export: gguf
matrix: {init.method: [retok, auto], tokenizer.vocab_size: [4k, auto], language: [uk, de]}
matrix: {train: {tokens: [0, 16k]}, seed: 1}
matrix: {corpus.train: [[a.txt, b.txt], c.txt], init.signals: [[], [usage]]}
"""
REFUSED = """
tokeniser: {}
train: {token: 5}
train.token: 5
train: 5
train: {tokens: many}
train: {tokens: -1}
train: {tokens: true}
tokenizer: {mode: swap}
init: {method: best}
corpus: {train: {config: x}}
corpus: {skip_broken: perhaps}
device: tpu
export: [tflite]
matrix: [retok]
matrix: {init.metod: [retok]}
matrix: {init.method: [best]}
"""


@pytest.mark.parametrize("line", (ACCEPTED.strip() + REFUSED).splitlines())
def test_the_schema_and_the_reader_agree(line):
    content = {"model": "m", "language": "uk"} | parse_yaml(line, "the line")
    try:
        is_read = bool(read_request(content, {}, None))
    except InputError:
        is_read = False
    assert VALIDATOR.is_valid(content) == is_read == (line in ACCEPTED.splitlines())
