"""Every architecture, from its folder to a new one and back into memory."""

import copy

import architectures
import pytest
import tiny
import torch
from grafting import load, permutation, renumbered, stored, transplant
from safetensors.torch import save_file
from torch.testing import assert_close

from tokengraft.pipeline.checkpoint.architecture import check_supported, move_pad
from tokengraft.pipeline.checkpoint.embeddings import Embeddings, install_rows
from tokengraft.pipeline.checkpoint.layout import check_model, read_layout
from tokengraft.pipeline.checkpoint.surgery import check_loads_faithfully, write_trained
from tokengraft.pipeline.model.adapters.language import language_adapter
from tokengraft.pipeline.model.lm_head import LMHead
from tokengraft.pipeline.model.loading import context_limit, final_hidden
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.files import as_vocabulary, load_vocabulary

IDS = torch.arange(6, 46).reshape(2, 20)


@pytest.fixture(scope="module", params=architectures.ALL)
def source(request, tmp_path_factory, english):
    """A folder, and its model as it loads. Copy that before changing it."""
    folder = architectures.save(tmp_path_factory.mktemp(request.param), request.param, english)
    return folder, load(folder)


def assert_permutes(folder, model, out, **options):
    vocabulary = load_vocabulary(folder)
    new_ids = permutation(len(vocabulary))
    transplant(folder, renumbered(vocabulary, new_ids), out, **options)
    assert_close(load(out)(new_ids[IDS]).logits[..., new_ids], model(IDS).logits, atol=1e-5, rtol=0)


def test_a_permuted_vocabulary_permutes_the_logits(source, tmp_path):
    """An edit that moves only the embeddings leaves the LM head and its bias on the old ids."""
    folder, model = source
    check_supported(model)
    assert_permutes(folder, model, tmp_path)
    assert read_layout(tmp_path).tied == Embeddings.of(model).tied
    assert check_loads_faithfully(tmp_path)["tokens"] == model.config.vocab_size


def test_two_spellings_of_the_same_bytes_keep_their_own_rows(tmp_path, english):
    """Llama 2's fallback bytes and Pythia's runs of spaces each have a twin among the ordinary tokens."""
    with_added = tiny.byte_level(english)
    with_added.add_tokens([" the"])
    for name, tokenizer in {"fallback": tiny.sentencepiece(), "added": with_added}.items():
        folder = tiny.save(tmp_path / name, tokenizer, architectures.build("mistral", tokenizer))
        result = transplant(folder, load_vocabulary(folder), tmp_path / "out")
        assert_close(result.rows.tensors(), read_layout(folder).rows().tensors())


def test_final_hidden_is_what_the_lm_head_multiplies(source):
    """Code that goes around the model's own modules loses their scales, caps and projections."""
    model = copy.deepcopy(source[1])
    head, logits = model.get_output_embeddings(), model(IDS).logits
    assert (
        language_adapter(model).generates
        == model.can_generate()
        == (model.config.model_type not in architectures.MASKED)
    )
    computed = []
    head.register_forward_hook(lambda module, inputs, output: computed.append(output.numel()))
    embedded = model.get_input_embeddings()(IDS).requires_grad_()
    for hidden in (final_hidden(model, input_ids=IDS), final_hidden(model, inputs_embeds=embedded)):
        assert_close(LMHead(model)(hidden), logits, atol=1e-5, rtol=0)
    assert not any(computed)
    hidden.square().sum().backward()
    assert embedded.grad.abs().sum() > 0


def test_trained_and_untied_weights_come_back_as_they_were_in_memory(source, tmp_path):
    folder, model = source[0], copy.deepcopy(source[1])
    rows = Embeddings.of(model)
    assert_close(rows.tensors(), read_layout(folder).rows().tensors())
    rows = Embeddings(rows.input * 1.5, rows.head * 0.5, None if rows.bias is None else rows.bias + 1).padded(
        len(rows) + 7
    )
    for parameter in model.parameters():
        parameter *= 1.25
    install_rows(model, rows)
    write_trained(folder, rows, tmp_path / "streamed", dict(model.named_parameters()))
    model.save_pretrained(tmp_path / "saved")
    for name in ("streamed", "saved"):
        assert_close(load(tmp_path / name)(IDS).logits, model(IDS).logits, atol=1e-5, rtol=0)
    assert set(stored(tmp_path / "streamed")) >= set(stored(folder))


@pytest.mark.parametrize(
    ("architecture", "rename"),
    [
        ("gpt2", lambda name: name.removeprefix("transformer.")),
        ("opt", lambda name: name.removeprefix("model.")),
        ("bert", lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")),
        ("llama", lambda name: name.replace("model.embed_tokens", "lm_head")),
    ],
)
def test_checkpoints_with_old_names(tmp_path, english, architecture, rename):
    folder = architectures.save(tmp_path / "source", architecture, english)
    tensors = {rename(name): part.clone() for name, part in stored(folder).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model = load(folder)
    assert_permutes(folder, model, tmp_path / "untied", untie=True)
    for parameter in model.parameters():
        parameter *= 1.25
    write_trained(folder, Embeddings.of(model), tmp_path / "trained", dict(model.named_parameters()))
    assert_close(load(tmp_path / "trained")(IDS).logits, model(IDS).logits)


def test_a_text_model_inside_a_multimodal_one(tmp_path, english):
    """Gemma 3 above 1B: nested configs, image markers, and other names on disk than in memory."""
    from transformers import AutoModelForCausalLM, Gemma3Config

    tokenizer = tiny.byte_level(english, specials=(tiny.END, "<boi>", "<eoi>", "<image>", "<pad>"))
    text = architectures.CAUSAL["gemma3_text"] | {"vocab_size": len(tokenizer), "pad_token_id": 4}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    markers = {"boi_token_index": 1, "eoi_token_index": 2, "image_token_index": 3}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4, **markers)
    folder = tiny.save(tmp_path / "source", tokenizer, AutoModelForCausalLM.from_config(config))
    check_model(folder)
    assert_permutes(folder, load(folder), tmp_path / "out", untie=True)
    moved, new_ids = load(tmp_path / "out").config, permutation(len(tokenizer))
    assert (moved.image_token_id, moved.text_config.pad_token_id) == (new_ids[3], new_ids[4])


@pytest.mark.parametrize("pad", [0, 299])
def test_roberta_keeps_its_positions_when_the_pad_id_moves(tmp_path, english, pad):
    """RoBERTa's first position is the pad id plus one, so a moved pad shifts or overruns the table."""
    folder = architectures.save(tmp_path / "source", "roberta", english)
    source, model = load_vocabulary(folder), load(folder)
    new_ids = torch.arange(len(source))
    new_ids[[1, pad]] = new_ids[[pad, 1]]
    result = transplant(folder, renumbered(source, new_ids), tmp_path / "out")
    ids = torch.arange(10, 10 + context_limit(model))[None]
    ids[0, 0] = source.roles["cls"]
    expected = final_hidden(model, input_ids=ids)
    install_rows(model, result.rows)
    move_pad(model, pad)
    for moved in (load(tmp_path / "out"), model):
        assert context_limit(moved) == 128
        assert_close(final_hidden(moved, input_ids=new_ids[ids]), expected)


def test_roberta_refuses_a_tokenizer_without_a_pad_token(tmp_path, english, source_tokenizer):
    folder = architectures.save(tmp_path / "source", "roberta", english)
    with pytest.raises(InputError, match="position_embeddings counts from the pad id"):
        transplant(folder, as_vocabulary(source_tokenizer), tmp_path / "out")
