"""Models that vLLM serves tied stay tied, and `export: [vllm]` refuses what it would serve wrongly."""

import architectures
import pytest
import tiny
from grafting import edit_json, load, stored
from running import invoke

from tokengraft import tasks
from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.export.hf import check_vllm
from tokengraft.pipeline.hub.model_config import is_served_tied
from tokengraft.pipeline.system.errors import InputError

LFM2 = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
SETTINGS = {"llama": {}, "cohere": {}, "cohere2": {}, "gemma": {"head_dim": 16}, "gemma2": {}, "lfm2": LFM2}


def save(folder, name, tokenizer, **config):
    return tiny.save(folder, tokenizer, architectures.build(name, tokenizer, **SETTINGS[name] | config))


@pytest.mark.parametrize("name", SETTINGS)
def test_rows_say_whether_a_head_of_their_own_would_be_read(tmp_path, source_tokenizer, name):
    folder = save(tmp_path, name, source_tokenizer)
    for rows in (read_layout(folder).stored_rows(), Embeddings.of(load(folder))):
        assert rows.tied and rows.can_untie == (name == "llama")


@pytest.mark.parametrize("name", ["cohere2_moe", "cohere_compass_text", "lfm2_moe", "zamba2"])
def test_their_kin_and_their_wrappers_stay_tied_too(name):
    assert is_served_tied({"model_type": name}) and is_served_tied({"text_config": {"model_type": name}})
    assert not is_served_tied({"model_type": "gemma3_text"})


@pytest.mark.parametrize("name", ["lfm2", *(pytest.param(n, marks=pytest.mark.slow) for n in ("cohere", "gemma2"))])
def test_a_default_run_stays_tied(tmp_path, workflow, source_tokenizer, name):
    source = save(tmp_path / "source", name, source_tokenizer)
    if name == "lfm2":
        edit_json(source / "config.json", tie_embedding=True)
    workflow |= {"model": str(source), "export": ["vllm"], "train": {"tokens": 128, "sequence_length": 32}}
    workflow["corpus"]["generated_tokens"] = 256
    tasks.run(workflow, name="r", outputs=tmp_path / "o", until="train")
    result = invoke("export", "r", tmp_path / "out", "--outputs", tmp_path / "o")
    assert result.exit_code == 0, result.stderr
    model = load(tmp_path / "out")
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert "lm_head.weight" not in stored(tmp_path / "out")


def test_a_head_that_vllm_would_ignore_is_refused_before_any_stage(tmp_path, workflow, source_tokenizer):
    workflow["model"] = str(save(tmp_path / "source", "cohere", source_tokenizer, tie_word_embeddings=False))
    with pytest.raises(InputError, match="this cohere model has an untied LM head, which vLLM would ignore"):
        tasks.run(workflow | {"export": ["vllm"]}, name="r", outputs=tmp_path / "o")
    assert not list(tmp_path.rglob("*.parquet"))


def test_such_a_head_is_warned_of_when_vllm_is_not_named(tmp_path, workflow, source_tokenizer, caplog):
    workflow["model"] = str(save(tmp_path / "source", "cohere", source_tokenizer, tie_word_embeddings=False))
    tasks.run(workflow, settings={"init.method": "retok"}, name="r", outputs=tmp_path / "o", until="init")
    result = invoke("export", "r", tmp_path / "out", "--outputs", tmp_path / "o")
    assert result.exit_code == 0 and "Serve it only with transformers" in result.stderr + caplog.text


def test_a_masked_model_is_refused_and_spare_rows_are_warned_of(tmp_path, english, source_tokenizer, caplog):
    with pytest.raises(InputError, match="does not serve a model that fills masks"):
        check_vllm(architectures.save(tmp_path / "bert", "bert", english), Workflow(model="m"))
    untied = save(tmp_path / "llama", "llama", source_tokenizer, tie_word_embeddings=False)
    check_vllm(untied, Workflow(model="m"))
    assert "spare embedding" not in caplog.text
    check_vllm(untied, Workflow(model="m", init={"pad_to_multiple": 64}))
    assert "spare embedding" in caplog.text
