import json
import shutil

import pytest
import task_models
import tiny
import yaml
from running import invoke, invoke_json, write_jsonl, write_yaml
from transformers import AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.tasks.runs.records import Record
from tokengraft.tasks.store.artifacts import Store

pytestmark = pytest.mark.usefixtures("without_pages")

AUTO = {"tokenizer.mode": "auto", "tokenizer.vocab_size": "auto", "train.tokens": 0}


@pytest.fixture
def workflow(workflow):
    """Only the choice of mode is the subject here."""
    return workflow | {"init": {"method": "retok"}, "corpus": workflow["corpus"] | {"generated_tokens": 256}}


def run(workflow, folder, *flags, **settings):
    (folder / "w.yaml").write_text(yaml.safe_dump(workflow))
    sets = [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    result = invoke("run", folder / "w.yaml", "--outputs", folder / "out", *sets, *flags)
    assert result.exit_code == 0, result.stderr
    return " ".join(result.stderr.split()), Record(Store(folder / "out"), "w")


@pytest.fixture(scope="module")
def stranger(tmp_path_factory, source_tokenizer):
    """An untrained model, which knows no text."""
    return str(tiny.save(tmp_path_factory.mktemp("stranger"), source_tokenizer, tiny.model(source_tokenizer)))


@pytest.mark.slow
def test_with_no_mode_a_run_extends_and_says_what_it_expects_before_the_long_work(workflow, tmp_path, stranger):
    said, record = run(workflow | {"model": stranger, "tokenizer": {}}, tmp_path, **{"train.tokens": 0})
    assert said.index("Mode: extend, because it keeps") < said.index("Expect: about") < said.index("(generated)")
    expected = record.read("forecast")["modes"]["extend"]["saved"]
    source, result = (record.metrics[name]["bytes_per_token"] for name in ("source", "trained"))
    assert expected == pytest.approx(1 - source / result, abs=0.1)
    assert record.workflow.tokenizer.mode == "extend"
    assert "mode: auto" in (record.folder / "workflow.yaml").read_text()


def test_an_automatic_size_stops_once_it_saves_enough_and_a_budget_goes_on(workflow, tmp_path, stranger):
    def added(**settings):
        record = run(workflow | {"model": stranger, "tokenizer": {}}, tmp_path, "--until", "tokenizer", **settings)[1]
        return record.read("tokenizer")["added"]

    assert 0 < added() < added(**{"tokenizer.max_loss": 0.9})


def test_a_size_below_the_sources_replaces_only_where_the_model_hardly_knows_the_text(
    workflow, tmp_path, stranger, english
):
    smaller = workflow | {"tokenizer": {"vocab_size": 300}}
    said, _ = run(smaller | {"model": stranger}, tmp_path, "--until", "tokenizer")
    assert "Mode: replace, because the model hardly knows" in said
    smaller["corpus"]["train"] = str(write_jsonl(tmp_path / "en.jsonl", english))
    assert "Mode: prune, because the model knows some" in run(smaller, tmp_path, "--until", "tokenizer")[0]


def test_auto_never_replaces_a_chat_models_vocabulary(workflow, tmp_path, chatty):
    with pytest.raises(InputError, match=r"chat model.*set tokenizer\.mode to replace"):
        tasks.run(workflow | {"model": chatty, "tokenizer": {"algorithm": "unigram"}}, outputs=tmp_path / "out")


@pytest.mark.parametrize(
    ("is_chat", "tokenizer", "expected"),
    [
        (True, {}, "Mode: extend if new tokens save 10% of the corpus's, and otherwise prune"),
        (False, {"vocab_size": 400}, "Mode: extend, because tokenizer.vocab_size is above the source's 330"),
        (True, {"vocab_size": 300}, "Mode: prune, because"),
        (False, {"vocab_size": 300}, "Mode: replace if the model hardly knows"),
        (False, {"words": ["кіт"]}, "Mode: extend, because the other tokenizer keys"),
    ],
)
def test_a_dry_run_says_what_the_mode_depends_on(workflow, tmp_path, chatty, is_chat, tokenizer, expected):
    content = workflow | {"tokenizer": tokenizer} | ({"model": chatty} if is_chat else {})
    said = invoke("run", write_yaml(tmp_path / "w.yaml", content), "--dry-run", "--outputs", tmp_path / "out").stderr
    assert expected in said


def test_a_stored_run_keeps_its_mode_when_auto_would_now_choose_another(workflow, tmp_path, stranger, english):
    smaller = workflow | {"model": str(shutil.copytree(stranger, tmp_path / "m")), "tokenizer": {"vocab_size": 300}}
    assert run(smaller, tmp_path, "--until", "tokenizer")[1].read("tokenizer")["mode"] == "replace"
    (tmp_path / "m/chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    for until in ("corpus", "tokenizer"):
        invoke_json("rerun", "w", "--until", until, "--outputs", tmp_path / "out")
    assert Record(Store(tmp_path / "out"), "w").read("tokenizer")["mode"] == "replace"
    assert "Mode: prune, because this is a chat model" in run(smaller, tmp_path, "--until", "tokenizer")[0]


def test_settings_that_no_mode_can_serve_are_refused_before_any_stage(workflow, tmp_path):
    content = workflow | {"tokenizer": {"supertokens": True}, "export": ["gguf"]}
    with pytest.raises(InputError, match="gguf"):
        tasks.run(content, outputs=tmp_path / "out", dry_run=True)
    with pytest.raises(InputError, match="name a mode"):
        tasks.run(workflow | {"tokenizer": {"words": ["собака"], "keep_characters": True}}, outputs=tmp_path / "out")


@pytest.mark.parametrize("kind", ["causal", "embedding"])
@pytest.mark.slow
def test_words_alone_extend_and_need_no_corpus(source_folder, tmp_path, english, kind):
    model = source_folder if kind == "causal" else task_models.save(tmp_path / "encoder", kind, english)
    content = {"model": str(model), "corpus": {"generated_tokens": 1024}, "tokenizer": {"words": ["gazebo"]}}
    record = run(content | {"train": {"tokens": 256}, "eval": {"passages": 2, "prompts": 0}}, tmp_path)[1]
    assert record.workflow.tokenizer.mode == "extend"
    assert len(AutoTokenizer.from_pretrained(record.folder / "model").tokenize(" gazebo")) == 1


@pytest.fixture(scope="module")
def chatty(tmp_path_factory, source_tokenizer):
    folder = tiny.save(tmp_path_factory.mktemp("chat"), source_tokenizer, tiny.model(source_tokenizer))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}")
    return str(folder)


def test_auto_extends_a_chat_model_and_the_run_stays_cached(workflow, tmp_path, chatty):
    said, record = run(workflow | {"model": chatty}, tmp_path, "--until", "init", **AUTO)
    assert "Mode: extend, because this is a chat model" in said
    assert record.read("tokenizer")["mode"] == record.workflow.tokenizer.mode == "extend"
    again = invoke_json("rerun", "w", "--until", "init", "--outputs", tmp_path / "out")
    assert again["stages"]["tokenizer"]["cached"] and again["stages"]["init"]["cached"]
    forced = invoke_json("rerun", "w", "--until", "tokenizer", "--force", "tokenizer", "--outputs", tmp_path / "out")
    assert not forced["stages"]["tokenizer"]["cached"]


def test_where_nothing_can_be_saved_auto_prunes_and_replace_warns(workflow, tmp_path, english):
    tokenizer = tiny.byte_level(english, size=500)
    workflow |= {"model": str(tiny.save(tmp_path / "fluent", tokenizer, tiny.model(tokenizer)))}
    workflow["corpus"]["train"] = str(write_jsonl(tmp_path / "en.jsonl", english))
    assert run(workflow, tmp_path, "--until", "tokenizer", **AUTO)[1].read("tokenizer")["mode"] == "prune"
    said, record = run(workflow, tmp_path, "--until", "init", **AUTO | {"tokenizer.mode": "replace"})
    assert record.read("tokenizer")["mode"] == "replace"
    assert said.index("seldom worth") < said.index("init: done")


@pytest.mark.slow
def test_a_term_that_the_corpus_lacks_is_trained_on_what_the_source_writes(workflow, tmp_path):
    (tmp_path / "terms.txt").write_text("SARS-CoV-2\nстарий чоловік\n", "utf-8")
    settings = {"tokenizer.mode": "extend", "tokenizer.vocab_size": "auto"}
    workflow["tokenizer"]["words_file"] = "terms.txt"
    record = run(workflow, tmp_path, **settings)[1]
    inspected = invoke_json("inspect", "w", "tokenizer", "--outputs", tmp_path / "out")
    unseen, seen = inspected["report"]["terms"]
    assert (unseen["seen"], unseen["made_up_contexts"], seen["made_up_contexts"]) == (0, 8, 0)
    token = load_vocabulary(record.folder / "model").index[b" SARS-CoV-2"]
    assert (TokenFiles.open(record.artifact("tokens").folder).corpus[-1] == token).sum() == 6
    assert "SARS-CoV-2" in invoke("inspect", "w", "--outputs", tmp_path / "out").stdout
    (tmp_path / "terms.txt").write_text("np.ndarray\n")
    assert (
        "words_file changed"
        in invoke_json("status", "w", "--outputs", tmp_path / "out")["stages"]["tokenizer"]["reason"]
    )


def test_until_auto_has_chosen_it_takes_no_other_runs_model(workflow, tmp_path, chatty):
    workflow |= {"model": chatty}
    run(workflow, tmp_path, "--until", "init", **AUTO | {"tokenizer.mode": "extend"})
    result = tasks.run(workflow, settings=AUTO, name="other", outputs=tmp_path / "out", until="corpus")
    assert (result["model"], result["stages"]["tokenizer"]["state"]) == (None, "pending")


def test_terms_survive_a_model_type_that_forces_its_own_pretokenizer(workflow, tmp_path, source_tokenizer):
    (tmp_path / "terms.txt").write_text("SARS-CoV-2\n")
    workflow["model"] = str(tiny.save(tmp_path / "qwen", source_tokenizer, tiny.model(source_tokenizer, "qwen2")))
    workflow["tokenizer"] = {"mode": "extend", "words_file": "terms.txt"}
    record = run(workflow, tmp_path, "--until", "init", **{"init.method": "retok"})[1]
    assert len(AutoTokenizer.from_pretrained(record.folder / "model").encode(" SARS-CoV-2")) == 1
