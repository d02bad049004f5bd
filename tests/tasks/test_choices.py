import json

import pytest
import tiny
import yaml
from running import invoke, invoke_json, write_jsonl
from transformers import AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.tasks.records import Record
from tokengraft.tasks.store import Store

AUTO = {"tokenizer.mode": "auto", "tokenizer.vocab_size": "auto", "train.tokens": 0}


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


def test_auto_says_what_it_chose_and_expects_before_the_long_work(workflow, tmp_path, stranger):
    said, record = run(workflow | {"model": stranger}, tmp_path, **AUTO)
    assert (
        said.index("Mode: replace, because the model hardly knows")
        < said.index("Expect: about")
        < said.index("(generated)")
    )
    expected = record.read("forecast")["modes"]["replace"]["saved"]
    source, result = (record.metrics[name]["bytes_per_token"] for name in ("source", "trained"))
    assert expected == pytest.approx(1 - source / result, abs=0.1)
    assert record.workflow.tokenizer.mode == "replace"
    assert "mode: auto" in (record.folder / "workflow.yaml").read_text()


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
    assert said.index("prune suits this model better") < said.index("seldom worth") < said.index("init: done")


def test_other_keys_narrow_the_choice(workflow, tmp_path, stranger):
    settings = AUTO | {"tokenizer.words": ["собака"]}
    assert (
        run(workflow | {"model": stranger}, tmp_path, "--until", "tokenizer", **settings)[1].read("tokenizer")["mode"]
        == "extend"
    )
    with pytest.raises(InputError, match="name a mode"):
        tasks.run(workflow, settings=settings | {"tokenizer.keep_characters": True}, outputs=tmp_path / "out")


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
    run(workflow, tmp_path, "--until", "init", **AUTO | {"tokenizer.mode": "replace"})
    result = tasks.run(workflow, settings=AUTO, name="other", outputs=tmp_path / "out", until="corpus")
    assert (result["model"], result["stages"]["tokenizer"]["state"]) == (None, "pending")


def test_with_a_smaller_size_auto_prunes_a_chat_model(workflow, tmp_path, chatty):
    settings = AUTO | {"tokenizer.vocab_size": 300}
    said, _ = run(workflow | {"model": chatty}, tmp_path, "--until", "tokenizer", **settings)
    assert "Mode: prune, because this is a chat model" in said


def test_terms_survive_a_model_type_that_forces_its_own_pretokenizer(workflow, tmp_path, source_tokenizer):
    (tmp_path / "terms.txt").write_text("SARS-CoV-2\n")
    workflow["model"] = str(tiny.save(tmp_path / "qwen", source_tokenizer, tiny.model(source_tokenizer, "qwen2")))
    workflow["tokenizer"] = {"mode": "extend", "words_file": "terms.txt"}
    record = run(workflow, tmp_path, "--until", "init", **{"init.method": "retok"})[1]
    assert len(AutoTokenizer.from_pretrained(record.folder / "model").encode(" SARS-CoV-2")) == 1
