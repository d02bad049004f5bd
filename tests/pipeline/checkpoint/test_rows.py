"""Which source rows are used, when rows and tokens do not match up."""

import copy

import architectures
import numpy as np
import pytest
import tiny
import torch
from grafting import load, transplant
from torch.testing import assert_close

from tokengraft.pipeline.align.signal import compute_signal
from tokengraft.pipeline.checkpoint.embeddings import Embeddings, install_rows
from tokengraft.pipeline.init.apply import initialize
from tokengraft.pipeline.vocab.files import as_vocabulary
from tokengraft.pipeline.vocab.spelling import NEVER_IN_UTF8


def table_for(tokenizer, extra=0):
    return torch.randn(len(tokenizer) + extra, 32, generator=torch.Generator().manual_seed(0))


def with_tokens(english, *tokens):
    tokenizer = tiny.byte_level(english)
    tokenizer.add_tokens(list(tokens))
    return tokenizer


def test_half_precision_embeddings_are_mixed_in_fp32(source_tokenizer, target_tokenizer):
    table = table_for(source_tokenizer).bfloat16()
    graft = tiny.graft(source_tokenizer, target_tokenizer, Embeddings(table, -table, table[:, 0]))
    result = initialize("retok", graft)
    expected = torch.from_numpy(graft.links["pieces"].normalized().matrix() @ table.float().numpy())
    assert_close(result.rows.tensors(), [expected, -expected, expected[:, 0]])


def test_a_token_beyond_the_matrix_is_reported_and_never_read(english, caplog):
    """Some tokenizers list a token that has no row, and looking it up crashes deep into a run."""
    tokenizer = with_tokens(english, "<image>")
    table = table_for(tokenizer, -1)
    result = initialize("retok", tiny.graft(tokenizer, tokenizer, table))
    assert "1 source tokens have no embedding;" in caplog.text
    assert result.report["source_tokens_without_rows"] == 1
    assert result.weights["input"].sources.max() < len(table)
    assert_close(result.rows.input, torch.cat([table, table.mean(0)[None]]))


def test_roles_that_the_source_lacks_are_accounted_for(english):
    """A role that the source has no token for must not fall back on whatever has id 0."""
    source = tiny.byte_level(english, specials=("<other>", tiny.END), eos_token=tiny.END)
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    graft = tiny.graft(source, tiny.byte_level(english, specials=names.values(), **names), table := table_for(source))
    assert_close(initialize("retok", graft).rows.input[:4], torch.stack([table.mean(0), *table[[1, 1, 1]]]))
    origins = compute_signal("pieces", graft).report["special_tokens"]
    assert origins == {"<unk>": None, "<s>": tiny.END, "</s>": tiny.END, "<pad>": tiny.END}


def test_padding_rows_are_not_tokens(tmp_path, english, source_tokenizer, source_model):
    """Spare rows must not be handed to new tokens, skew the statistics, or be sampled."""
    tokens, model = len(source_tokenizer), copy.deepcopy(source_model)
    rows = Embeddings.of(model)
    install_rows(model, rows.map(lambda part: torch.cat([part, torch.full((20, 32), 50.0)])))
    source = tiny.save(tmp_path / "source", source_tokenizer, model)
    transplant(source, as_vocabulary(with_tokens(english, "жук", "щур")), tmp_path / "out", "mean", size=384)
    result = load(tmp_path / "out")
    assert result.config.vocab_size == len(Embeddings.of(result)) == 384
    assert_close(Embeddings.of(result).input[tokens : tokens + 2], rows.input.mean(0).expand(2, 32), atol=0.02, rtol=0)
    chances = result(torch.tensor([[0, *source_tokenizer.encode(english[0])[:40]]])).logits.softmax(-1)
    assert chances[..., tokens + 2 :].max() < 1e-3
    assert result.generation_config.suppress_tokens == list(range(tokens + 2, 384))


def test_new_rows_do_not_take_over_generation(tmp_path, english, source_tokenizer):
    """Where every trained logit is far below zero, a row near zero wins every step."""
    model = tiny.pretrained(source_tokenizer, english, "phi", steps=40)
    model.lm_head.bias.data -= 100
    source = tiny.save(tmp_path / "source", source_tokenizer, model)
    transplant(source, as_vocabulary(with_tokens(english, *(f"ж{i}ж" for i in range(100)))), tmp_path / "out", "mean")
    result, ids = load(tmp_path / "out"), torch.tensor([[0, *source_tokenizer.encode(english[0])[:40]]])
    assert torch.equal(result(ids).logits.argmax(-1), model(ids).logits.argmax(-1))
    assert result(ids, labels=ids).loss.item() == pytest.approx(model(ids, labels=ids).loss.item(), rel=0.01)


def test_zero_rows_are_reported_and_not_learned_from(source_tokenizer, target_tokenizer):
    """Rows that pretraining left at zero poison every fit and average that they enter."""
    model = architectures.build("mistral", source_tokenizer)
    rows, source = Embeddings.of(model), as_vocabulary(source_tokenizer)
    zeroed = [source.index[raw] for raw in (b"\xd0", b"\xb0", b"a", b"q", b" the")]
    rows.input[zeroed] = 0
    graft = tiny.graft(source_tokenizer, target_tokenizer, rows)
    result = initialize("retok", graft)
    weights = result.weights["input"]
    assert result.report["untrained_source_rows"] == 5
    assert not np.isin(graft.shared[graft.anchors], zeroed).any()
    assert not np.isin(weights.sources[~graft.copied[weights.targets]], zeroed).any()
    install_rows(model, result.rows)
    ids = torch.arange(len(result.rows))[None]
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    assert all(part.isfinite().all() for part in model.parameters())


def test_rare_bytes_still_spell_new_tokens(source_tokenizer, target_tokenizer):
    source, table = as_vocabulary(source_tokenizer), table_for(source_tokenizer)
    rare = [source.index[raw] for raw in (b"\xd0", b"\xb0", b" the")]
    unused = [source.index[bytes([byte])] for byte in NEVER_IN_UTF8]
    table[rare + unused] = 3 + 0.1 * table[rare + unused]
    graft = tiny.graft(source_tokenizer, target_tokenizer, table)
    assert graft.under_trained[rare].all()
    assert graft.trained[rare].tolist() == [True, True, False]
    assert not np.isin(graft.shared[graft.anchors], rare).any()
    rows = initialize("retok", graft).rows.input
    assert_close(rows[graft.target.index["а".encode()]], table[rare[:2]].mean(0))
    assert torch.equal(rows[graft.copied], table[graft.shared[graft.copied]])
