"""What the command prints, and its exit statuses."""

import json
import subprocess
import sys
from unittest.mock import Mock

import architectures
import pytest
import tiny
from running import built, invoke, invoke_json, states, write_jsonl, write_yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokengraft.cli.terminal import visible
from tokengraft.pipeline.system.errors import redact
from tokengraft.pipeline.vocab import files
from tokengraft.tasks.runs.building import explain

pytestmark = pytest.mark.usefixtures("without_pages")


@pytest.fixture
def flow(workflow, tmp_path):
    return write_yaml(tmp_path / "flow.yaml", workflow)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "train.token=5"], "did you mean train.tokens"),
        (["--set", "train.tokens"], "KEY=VALUE"),
        (["--set", "train.tokens=-1"], "train.tokens"),
        (["--corpus", "nowhere.txt"], "does not exist"),
        (["--model", "./no/such/folder"], "neither a folder nor a Hub id"),
        (["--until", "finish"], "no stage 'finish'"),
        (["--force", "finish"], "no stage 'finish'"),
        (["--workers", "0"], "1 or more"),
        (["--set", "init.method=omp"], "needs a donor"),
        (["--set", "init.method=transtokenizer"], "corpus.parallel"),
        (["--set", "tokenizer.vocab_size=10"], "vocab_size"),
        (["--set", "init.pad_to_multiple=1e10"], "lower init.pad_to_multiple"),
        (["--set", "init.embedding_rows=1e10"], "lower init.embedding_rows"),
        (["--set", "train.tracker=nothing"], "train.tracker"),
        (["--set", "init.embedding_rows=300"], "init.embedding_rows is 300"),
        (["--set", "tokenizer={mode: prune, vocab_size: 280}", "--set", "train.rows=new"], "no new tokens"),
        (["--set", "train={from: SOURCE, tokens: 0}"], "train.from does nothing"),
        (["--set", "device=cuda:7"], "set device to auto"),
    ],
)
def test_bad_input_exits_2_with_one_sentence_before_any_work(flow, tmp_path, source_folder, arguments, message):
    arguments = [word.replace("SOURCE", str(source_folder)) for word in arguments]
    result = invoke("run", flow, *arguments, "--outputs", tmp_path / "outputs")
    assert result.exit_code == 2
    assert message in result.stderr and len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "outputs").exists()


def test_a_corpus_with_no_text_exits_2(flow, tmp_path):
    result = invoke(
        "run", flow, "--corpus", write_jsonl(tmp_path / "blank.jsonl", ["", " "]), "--outputs", tmp_path / "o"
    )
    assert result.exit_code == 2
    assert "Traceback" not in result.stderr and not list((tmp_path / "o").glob("store/*"))


def test_unknown_runs_and_files_are_named(outputs):
    for command in ("status", "rerun", "inspect"):
        assert "choose from first" in invoke_json(command, "frist", "--outputs", outputs, status=2)["error"]
    assert "demo" in invoke_json("run", "missing.yaml", status=2)["error"]


def test_a_failed_stage_exits_1_keeps_its_error_and_is_all_that_rerun_redoes(flow, outputs, monkeypatch):
    """Luigi alone would report success after a failure, and take half-written output for done."""

    def write_half(start, rows, out, changed, add):
        (out / "config.json").write_text("{")
        raise RuntimeError("the cable came out")

    with monkeypatch.context() as broken:
        broken.setattr("tokengraft.pipeline.train.context.write_trained", write_half)
        arguments = ("--set", "train.tokens=512", "--set", "train.checkpoint_steps=3", "--outputs", outputs)
        assert states(invoke_json("run", flow, *arguments, status=1))["train"] == "failed"
    train = invoke_json("status", "flow", "--outputs", outputs)["stages"]["train"]
    assert (train["state"], train["checkpoint_step"]) == ("failed", 6) and "the cable came out" in train["error"]
    assert "write_half" in (outputs / "runs/flow/logs/train.log").read_text()
    assert (outputs / "runs/flow/model").resolve() == (outputs / "runs/flow/init").resolve()
    result = invoke_json("rerun", "flow", "--until=train", "--outputs", outputs)
    assert built(result) == ["train"] and result["stages"]["train"]["resumed_from_step"] == 6
    assert not any((outputs / "work").iterdir())


def test_the_table_sets_source_and_result_side_by_side(outputs):
    metrics = json.loads((outputs / "runs/first/eval/metrics.json").read_text())
    printed = invoke("status", "first", "--outputs", outputs).stdout
    row = next(line for line in printed.splitlines() if line.startswith("bits per byte"))
    assert row.split()[3:] == [
        f"{metrics[name]['bits_per_byte']:.3f}" for name in ("source", "init", "trained", "bigram")
    ]
    assert "\x1b" not in printed
    assert "first" in invoke("status", "--outputs", outputs).stdout


def test_inspect_shows_every_stage_and_a_tokens_sources(outputs):
    for stage in invoke_json("inspect", "first", "--outputs", outputs)["stages"]:
        assert "files" in invoke("inspect", "first", stage, "--outputs", outputs).stdout
    token = invoke_json("inspect", "first", "--token", "а", "--outputs", outputs)["tokens"][0]
    assert token["pieces"] == ["\\xd0", "\\xb0"] and not token["shared"]
    assert {link["token"] for link in token["weights"]["input"]} == set(token["pieces"])


def test_users_text_stays_text_on_the_terminal(outputs):
    printed = invoke("inspect", "first", "--token", "[red]\x1b[2J:smile:", "--outputs", outputs).stdout
    assert "\x1b" not in printed and "[red]" in printed and ":smile:" in printed
    assert visible("a\u202eb\x9b") == "a\\u202eb\\x9b"


def test_an_export_that_fails_halfway_leaves_nothing(outputs, tmp_path, monkeypatch):
    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tokengraft.pipeline.export.hf.write_card", fill_disk)
    refusal = invoke_json("export", "first", tmp_path / "shared/model", "--outputs", outputs, status=1)
    assert "disk is full" in refusal["error"] and not list((tmp_path / "shared").iterdir())


def test_export_stands_alone_and_overwrites_nothing(outputs, tmp_path):
    report = invoke_json("export", "first", tmp_path / "model", "--outputs", outputs)
    assert report["files"] == {path.name: path.stat().st_size for path in (tmp_path / "model").iterdir()}
    assert (
        "already holds" in invoke_json("export", "first", tmp_path / "model", "--outputs", outputs, status=2)["error"]
    )
    outputs.rename(tmp_path / "gone")
    model, tokenizer = (auto.from_pretrained(tmp_path / "model") for auto in (AutoModelForCausalLM, AutoTokenizer))
    assert model.config.vocab_size == len(tokenizer) == 340
    assert str(tmp_path.parent) not in (tmp_path / "model/README.md").read_text()


def test_export_gives_a_sibling_the_runs_vocabulary(outputs, tmp_path, source_folder):
    sibling = AutoModelForCausalLM.from_pretrained(source_folder)
    sibling.model.norm.weight.data += 0.01
    tiny.save(tmp_path / "tuned", AutoTokenizer.from_pretrained(source_folder), sibling)
    invoke_json("export", "first", tmp_path / "out", "--sibling", tmp_path / "tuned", "--outputs", outputs)
    result = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert result.config.vocab_size == 340 and result.model.norm.weight.allclose(sibling.model.norm.weight)


def test_help_status_and_a_cached_run_import_no_heavy_library(flow, outputs):
    """The first `run` names the corpus by another path, so it draws the report again."""
    script = (
        "import sys; from tokengraft.cli.main import app\n"
        "for words in (['--help'], ['status', 'first'], ['run', sys.argv[1], '--name=first'], ['rerun', 'first']):\n"
        "    assert not app(words, standalone_mode=False)\n"
        "assert not {'torch', 'transformers', 'datasets', 'luigi'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, flow], cwd=outputs.parent, check=True, capture_output=True)


def test_secrets_reach_no_log_or_record(flow, outputs, monkeypatch):
    secret = "hunter2-hunter2"
    monkeypatch.setenv("HF_TOKEN", secret)

    def leak(*_, **__):
        raise RuntimeError(f"401 for https://me:pa55word@example.org/x with {secret}")

    monkeypatch.setattr("tokengraft.pipeline.train.context.write_trained", leak)
    result = invoke("run", flow, "--set", "train.tokens=64", "--outputs", outputs)
    written = result.output.encode() + b"".join(path.read_bytes() for path in outputs.rglob("*") if path.is_file())
    assert b"example.org" in written and secret.encode() not in written
    assert "pa55word" not in result.output and "***" in redact("Bearer abc.def")


@pytest.mark.parametrize(
    "text",
    [
        "url: /repos/a?X-Amz-Signature=s3cret&token=s3cret",
        "https://me:s3'cret@host/a",
        "https://me:s3cret?x@host/a",
        'https://me:s3"cret@host/a',
        "hf_s3cret" + "x" * 10,
        "https://me:s3 cret@host/a",
        "https://me:s3/token=cret@host/a",
        "model?access_token=s3cret",
    ],
)
def test_secrets_are_masked_however_they_are_spelled(text):
    assert "s3" not in redact(text) and "cret" not in redact(text)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError(28, "No space left on device"), "disk is full"),
        (Exception("Error while serializing: I/O error: No space left on device (os error 28)"), "disk is full"),
        (OSError(30, "Read-only file system", "/x"), "read-only"),
        (MemoryError(), "out of memory"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "out of memory"),
    ],
)
def test_system_faults_are_named(error, cause):
    assert cause in explain(error)


def test_what_an_adopted_tokenizer_rules_out_is_refused_before_any_stage(flow, tmp_path, target_tokenizer, english):
    adopt = ["tokenizer={mode: adopt}", f"tokenizer.from={tiny.save(tmp_path / 't', target_tokenizer)}"]
    roberta = architectures.save(tmp_path / "roberta", "roberta", english)
    no_pad = tiny.byte_level(english, specials=("<s>", "<mask>"), eos_token="<s>", mask_token="<mask>")
    cases = {
        "splits into": ['init.overrides={"not one token": a}'],
        "init.embedding_rows is 300": ["init.embedding_rows=300"],
        "does not predict the next token": [f"train.teacher={roberta}"],
        "has a pad token": [f"model={roberta}", f"tokenizer.from={tiny.save(tmp_path / 'no-pad', no_pad)}"],
        "name a sentence encoder": ["init.method=tokenadapt", f"align.encoder={tmp_path / 't'}"],
        "corpus.parallel.target": ["language=null", f"corpus.parallel={tmp_path / 'uk.jsonl'}"],
    }
    for message, settings in cases.items():
        flags = [word for setting in (*adopt, *settings) for word in ("--set", setting)]
        assert message in invoke_json("run", flow, *flags, "--outputs", tmp_path / "o", status=2)["error"]
        assert not (tmp_path / "o").exists()


def test_advice_on_running_out_of_memory_suits_the_step():
    assert "train.batch_size" in explain(MemoryError(), "train")
    assert "train." not in explain(MemoryError(), "init") + explain(MemoryError(), "score")


def test_preflight_loads_an_adopted_tokenizer_once(flow, tmp_path, target_tokenizer, monkeypatch):
    adopted = tiny.save(tmp_path / "t", target_tokenizer, tiny.model(target_tokenizer))
    monkeypatch.setattr(files, "load_vocabulary", load := Mock(wraps=files.load_vocabulary))
    settings = ("tokenizer={mode: adopt}", f"tokenizer.from={adopted}", f"train.teacher={adopted}")
    invoke_json("run", flow, *(f"--set={one}" for one in settings), "--dry-run", "--outputs", tmp_path / "o")
    assert [call.args for call in load.call_args_list].count((adopted,)) == 1
