"""`run serve`, judged with stock transformers."""

import copy
import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from running import invoke_json
from serving_models import serving_source
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline import InputError
from tokengraft.pipeline.checkpoint.surgery import PROBES
from tokengraft.pipeline.evaluate.passages import choose_passages, halves
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.read_only import Unmerger
from tokengraft.tasks.report.findings import judge
from tokengraft.tasks.runs.records import Record
from tokengraft.tasks.store.artifacts import Store

SERVE = {"tokenizer.mode": "extend", "tokenizer.vocab_size": "auto", "tokenizer.reading_share": 0.5}
TEST = tiny.documents(tiny.UKRAINIAN, 2, seed=5)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    workflow = serving_source(folder, TEST)
    result = tasks.run(workflow, settings={"eval.prompts": 2}, name="r", outputs=folder / "o")
    invoke_json("export", "r", folder / "export", "--outputs", folder / "o")
    plan = json.loads((folder / "o/runs/r/tokenizer/trade.json").read_text())["chosen"]
    return folder, plan, result["metrics"], workflow


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def writing(folder, plan):
    """The export's tokenizer without its last merges."""
    definition = json.loads((folder / "tokenizer.json").read_text())
    del definition["model"]["merges"][-plan["read_only"] :]
    return Tokenizer.from_str(json.dumps(definition))


def test_one_folder_drops_writes_and_reads_and_is_no_larger(served):
    folder, plan, *_ = served
    (source, old), (result, new) = loaded(folder / "source"), loaded(folder / "export")
    assert len(old.vocab.keys() - new.vocab.keys()) == plan["dropped"] > 0
    assert len(new.vocab.keys() - old.vocab.keys()) == plan["written"] + plan["read_only"]
    assert result.num_parameters() <= 1.05 * source.num_parameters()
    lengths = len(old.encode(TEST[0])), len(writing(folder / "export", plan).encode(TEST[0])), len(new.encode(TEST[0]))
    assert lengths[0] > lengths[1] > lengths[2]
    assert [new.decode(new.encode(text)) for text in PROBES] == list(PROBES)
    assert new.tokenize(figures := "12 + 1000 == 255\n    ... (0, 1)") == old.tokenize(figures)


@torch.no_grad()
def test_it_generates_written_tokens_and_never_read_only_ones(served):
    folder, plan, metrics, _ = served
    model = loaded(folder / "export")[0]
    ids = torch.randint(plan["vocab_size"], (16, 40), generator=torch.Generator().manual_seed(0))
    assert model(ids).logits.softmax(-1)[..., -plan["read_only"] :].sum(-1).max() < 1e-6
    assert metrics["trained"]["generation"]["new_token_share"] > 0


def test_training_teaches_it_to_write_a_read_only_tokens_pieces(served):
    """A prompt never has them in a row, so a model that learned from prompts' text would lose them."""
    source, start, trained = (served[2][name]["bits_per_byte"] for name in ("source", "init", "trained"))
    assert trained < min(start, 1.1 * source)


def test_unmerging_gives_what_the_earlier_merges_do(served):
    folder, plan, *_ = served
    vocabulary, text = load_vocabulary(folder / "export"), " ".join([*TEST, *PROBES])
    ids, unmerge = vocabulary.encode([text])[0], Unmerger(vocabulary)
    assert unmerge(ids).tolist() == writing(folder / "export", plan).encode(text).ids != ids.tolist()
    assert unmerge.firsts[ids].tolist() == [unmerge(np.array([i]))[0] for i in ids]


@torch.no_grad()
def test_eval_scores_a_folder_on_what_it_would_write_after_a_merged_prompt(served, tmp_path):
    folder, plan, metrics, _ = served
    (model, tokenizer), nats, size = loaded(folder / "export"), 0.0, 0
    for prompt, rest in map(halves, choose_passages(TEST, 2)):
        ids, size = writing(folder / "export", plan).encode(rest).ids, size + len(rest.encode())
        given = tokenizer.encode(metrics["source"]["start"]) + tokenizer.encode(prompt)
        logs = model(torch.tensor([given + ids])).logits[0].log_softmax(-1)
        nats -= logs[-len(ids) - 1 : -1][range(len(ids)), ids].sum().item()
    config = shutil.copytree(folder / "export", tmp_path / "copy") / "tokenizer_config.json"
    config.write_text(config.read_text().replace("first_read_only_id", "forgotten"))
    scored = invoke_json("eval", "r", config.parent, "--outputs", folder / "o")["metrics"]
    assert scored["bits_per_byte"] == metrics["trained"]["bits_per_byte"]
    assert scored["bits_per_byte"] == pytest.approx(nats / np.log(2) / size, abs=2e-4)


def test_the_card_warns_first_and_the_report_plots_the_choice(served):
    body = (served[0] / "export/README.md").read_text().partition("\n# ")[2]
    assert body.split("\n\n")[1].startswith("> Do not fine-tune it")
    assert "Speed against loss" in (served[0] / "o/runs/r/report.html").read_text()


def test_where_answers_suffer_the_advice_is_to_merge_less_of_the_prompt(served):
    run = Record(Store(served[0] / "o"), "r")
    metrics = copy.deepcopy(run.metrics)
    metrics["source"] |= {"answering": 1, "answering_gain": 9}
    metrics["trained"] |= {"answering_change": 9, "answering_change_interval": [8, 10]}
    advice = judge(metrics, run.workflow, run.finished("tokenizer").report, {}).advice
    assert advice[0][1] == {"tokenizer.reading_share": 0}


def test_an_adapter_of_the_source_is_carried_over_with_the_warning(served, tmp_path):
    folder = served[0]
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(loaded(folder / "source")[0], config).save_pretrained(tmp_path / "lora")
    options = "--adapter", tmp_path / "lora", "--outputs", folder / "o"
    assert invoke_json("export", "r", tmp_path / "out", *options)["cautions"][0].startswith("Do not fine-tune")
    assert any(layer.active_adapters for layer in loaded(tmp_path / "out")[0].modules() if hasattr(layer, "lora_A"))


def test_for_writing_alone_nothing_is_read_only_and_init_ties_as_planned(served):
    folder, _, _, workflow = served
    tasks.run(workflow, settings={"tokenizer.reading_share": 0}, name="w", outputs=folder / "o", until="init")
    said = invoke_json("export", "w", folder / "writing", "--outputs", folder / "o")["cautions"]
    plan = json.loads((folder / "o/runs/w/tokenizer/trade.json").read_text())["chosen"]
    assert loaded(folder / "writing")[0].config.tie_word_embeddings == plan["tied"]
    assert not plan["read_only"] and "fine-tune" not in "".join(said)


def test_the_result_is_refused_as_a_source(served, tmp_path):
    with pytest.raises(InputError, match="made from"):
        tasks.run(served[3] | {"model": str(served[0] / "export")}, outputs=tmp_path)


@pytest.mark.parametrize(
    "setting", [{"tokenizer.vocab_size": 400}, {"tokenizer.read_only": True}, {"train.read_tokens": 0}], ids=str
)
def test_what_the_plan_cannot_keep_is_refused(workflow, tmp_path, setting):
    with pytest.raises(InputError, match=f"remove {next(iter(setting))}"):
        tasks.run(workflow, settings=SERVE | setting, outputs=tmp_path / "o")
