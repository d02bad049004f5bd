import architectures
import pytest
import tiny
import torch
from grafting import edit_json, load, permutation, renumbered, stored, transplant
from running import invoke_json
from safetensors.torch import save_file
from torch.testing import assert_close
from transformers import AutoTokenizer

from tokengraft import tasks
from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.checkpoint.sibling import write_sibling
from tokengraft.pipeline.checkpoint.surgery import write_trained
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import read_json
from tokengraft.pipeline.vocab.files import as_vocabulary, load_vocabulary

TEMPLATE = "{% for m in messages %}<|turn|>{{ m.content }}<|done|>{% endfor %}"


def fine_tuned(folder, out, markers=False):
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    if markers:
        tokenizer.add_special_tokens({"eos_token": "<|done|>", "extra_special_tokens": ["<|turn|>"]})
        tokenizer.chat_template = TEMPLATE
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        model.generation_config.eos_token_id = [tokenizer.eos_token_id, 0]
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    return tiny.save(out, tokenizer, model)


@pytest.mark.parametrize("architecture", ["llama", "phi", "mixtral", "roberta"])
def test_a_permutation_carries_over_exactly(tmp_path, english, architecture):
    source = architectures.save(tmp_path / "source", architecture, english)
    sibling, new_ids = fine_tuned(source, tmp_path / "sibling"), permutation(len(load_vocabulary(source)))
    transplant(source, renumbered(load_vocabulary(source), new_ids), tmp_path / "adapted")
    write_sibling(source, tmp_path / "adapted", sibling, tmp_path / "out")
    ids = torch.arange(6, 40)[None]
    assert_close(load(tmp_path / "out")(new_ids[ids]).logits[..., new_ids], load(sibling)(ids).logits)


@pytest.mark.parametrize("older", ["source", "sibling"])
def test_either_may_call_a_layer_norm_by_its_older_names(tmp_path, english, older):
    source = architectures.save(tmp_path / "source", "bert", english)
    sibling, norm = fine_tuned(source, tmp_path / "sibling"), "bert.embeddings.LayerNorm.weight"
    for folder in (source, sibling):
        names = ("Norm.weight", "Norm.gamma") if folder.name == older else ("Norm.gamma", "Norm.weight")
        tensors = {name.replace(*names): part.clone() for name, part in stored(folder).items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    rows = transplant(source, load_vocabulary(source), tmp_path / "init").rows
    write_trained(tmp_path / "init", rows, tmp_path / "adapted", {norm: load(source).get_parameter(norm) + 1})
    write_sibling(source, tmp_path / "adapted", sibling, tmp_path / "out")
    assert_close(load(tmp_path / "out").get_parameter(norm), load(sibling).get_parameter(norm) + 1)


def test_both_sets_of_changes_and_the_markers_are_kept(tmp_path, source_folder, target_tokenizer):
    sibling = fine_tuned(source_folder, tmp_path / "sibling", markers=True)
    target, out = as_vocabulary(target_tokenizer), tmp_path / "out"
    rows = transplant(source_folder, target, tmp_path / "init").rows
    rows = Embeddings(rows.input + 0.5, rows.head * 2)
    norm = stored(source_folder)["model.norm.weight"]
    write_trained(tmp_path / "init", rows, tmp_path / "adapted", {"model.norm.weight": norm + 1})
    report = write_sibling(source_folder, tmp_path / "adapted", sibling, out)
    assert (report["markers_added"], report["body_tensors_adapted"]) == (["<|done|>", "<|turn|>"], 1)

    own, result = stored(sibling), stored(out)
    assert_close(result.pop("model.norm.weight"), own["model.norm.weight"] + 1)
    assert all(torch.equal(part, own[name]) for name, part in result.items() if ".layers." in name)
    before, after, carried = (read_layout(folder).rows() for folder in (source_folder, sibling, out))
    token = target.index[" бачить".encode()]
    pieces = load_vocabulary(source_folder).split(" бачить".encode())
    change = (after.input[pieces] - before.input[pieces]).mean(0)
    assert_close((carried.input[token], carried.head[token]), (rows.input[token] + change, rows.head[token] + change))
    assert_close((carried.input[-2:], carried.head[-2:]), (after.input[-2:], after.head[-2:]))

    tokenizer, (done, turn) = AutoTokenizer.from_pretrained(out), (len(target), len(target) + 1)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "кіт бачить"}], return_dict=False)
    assert chat == [turn, *target.encode(["кіт бачить"])[0], done]
    assert tokenizer.eos_token_id == done
    assert read_json(out / "generation_config.json")["eos_token_id"] == [done, target.end]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"architecture": "qwen2"}, "a qwen2 model, not llama"),
        ({"intermediate_size": 40}, r"no model\.layers\.0\.mlp"),
        ({"num_hidden_layers": 3}, "more layers"),
        ({"seed": 5}, "embeddings are unrelated"),
        ({"texts": tiny.documents(tiny.UKRAINIAN)}, "other tokens"),
    ],
)
def test_a_stranger_is_refused(tmp_path, english, change, words):
    settings = {"architecture": "llama", "texts": english}
    source = architectures.save(tmp_path / "source", **settings)
    stranger = architectures.save(tmp_path / "stranger", **settings | change)
    with pytest.raises(InputError, match=f"no fine-tune.*{words}"):
        write_sibling(source, source, stranger, tmp_path / "out")


def test_a_quantized_sibling_is_refused(tmp_path, source_folder):
    sibling = fine_tuned(source_folder, tmp_path / "sibling")
    edit_json(sibling / "config.json", quantization_config={"quant_method": "gptq"})
    with pytest.raises(InputError, match="quantized"):
        write_sibling(source_folder, source_folder, sibling, tmp_path / "out")


def test_a_marker_that_the_new_tokenizer_lacks_keeps_its_row(tmp_path, source_folder, ukrainian):
    sibling = fine_tuned(source_folder, tmp_path / "sibling")
    edit_json(sibling / "tokenizer_config.json", chat_template="{{ messages[0].content }}" + tiny.END)
    target = as_vocabulary(tiny.byte_level(ukrainian, specials=("</s>",), eos_token="</s>"))
    transplant(source_folder, target, tmp_path / "adapted")
    write_sibling(source_folder, tmp_path / "adapted", sibling, tmp_path / "out", multiple=64)
    rows = read_layout(tmp_path / "out").rows()
    assert load_vocabulary(tmp_path / "out").end == len(target) and len(rows) == 384
    assert rows.head[len(target)].equal(read_layout(sibling).rows().head[0])


def test_markers_are_refused_where_the_adaptation_moved_the_logits(tmp_path, source_folder):
    sibling = fine_tuned(source_folder, tmp_path / "sibling", markers=True)
    with pytest.raises(InputError, match="transplant the sibling itself"):
        write_sibling(source_folder, source_folder, sibling, tmp_path / "out", at_source_level=False)


@pytest.mark.slow
def test_export_knows_that_fitting_moved_a_capped_models_logits(workflow, tmp_path, source_tokenizer):
    source = tiny.save(
        tmp_path / "capped", source_tokenizer, tiny.model(source_tokenizer, "gemma2", tie_word_embeddings=False)
    )
    tasks.run(workflow | {"model": str(source)}, name="g", outputs=tmp_path / "o", until="init")
    sibling = fine_tuned(source, tmp_path / "sibling", markers=True)
    refusal = invoke_json("export", "g", tmp_path / "out", "--sibling", sibling, "--outputs", tmp_path / "o", status=2)
    assert "transplant the sibling itself" in refusal["error"]
