"""Running a model: exact logits, batches of any size, several devices, and loading it once."""

import copy
import threading
from collections import Counter

import numpy as np
import pytest
import tiny
import torch

from tokengraft import tasks
from tokengraft.pipeline.evaluate.scorer import Scorer
from tokengraft.pipeline.model import lm_head, loading
from tokengraft.pipeline.model.generation import TextGenerator
from tokengraft.pipeline.model.loading import lend, map_over_devices
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.vocab.files import as_vocabulary

CPU = torch.device("cpu")


def test_logits_near_a_thousand_are_scored_rightly_in_bf16(tmp_path, source_tokenizer, english):
    model = tiny.pretrained(source_tokenizer, english, "gpt_neox")
    with torch.no_grad():
        norm = model.gpt_neox.final_layer_norm
        norm.weight[0], norm.bias[0], model.get_output_embeddings().weight[:, 0] = 0, 250, 4
    folder, vocabulary = tiny.save(tmp_path, source_tokenizer, model), as_vocabulary(source_tokenizer)
    exact, rough = (loading.load_model(folder, Runtime(CPU, dtype)) for dtype in (torch.float32, torch.bfloat16))
    ids = vocabulary.encode(english[:1])[0]
    assert Scorer(rough, vocabulary).cross_entropy(ids) == pytest.approx(
        Scorer(exact, vocabulary).cross_entropy(ids), rel=0.02
    )
    written = [TextGenerator(one, vocabulary).generate([ids[:9]], 1)[0].tolist() for one in (exact, rough)]
    assert written[0] == written[1]


def test_no_kernel_is_fetched_from_the_hub(source_folder):
    assert not loading.load_model(source_folder, Runtime(CPU, torch.float32)).use_kernels


def test_a_narrow_head_gives_the_wide_ones_product_and_gradient(monkeypatch):
    monkeypatch.setattr(lm_head, "_WEIGHTS_PER_BLOCK", 24)
    torch.manual_seed(0)
    states, weight, bias = torch.randn(5, 8, requires_grad=True), torch.randn(10, 8).bfloat16(), torch.randn(10)
    ours, theirs = lm_head.fp32_linear(states, weight, bias), states @ weight.float().T + bias
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(logits.square().sum(), states) for logits in (ours, theirs)))


def test_written_text_does_not_depend_on_the_free_memory(source_model, source_tokenizer, english, monkeypatch):
    vocabulary = as_vocabulary(source_tokenizer)
    prompts = [ids[: 3 + i % 5] for i, ids in enumerate(vocabulary.encode(english[:12]))]
    stops = np.array([token == b"." for token in vocabulary.tokens])
    together = TextGenerator(source_model, vocabulary).generate(prompts, 12, 1.0, stops)
    monkeypatch.setattr(Runtime, "free_memory", lambda runtime: 1)
    alone = TextGenerator(source_model, vocabulary).generate(prompts, 12, 1.0, stops)
    assert list(map(list, alone)) == list(map(list, together)) and len(set(map(len, alone))) > 2


def test_copies_on_other_devices_share_the_work_and_follow_the_rows(source_model):
    model, both = copy.deepcopy(source_model), threading.Barrier(2, timeout=60)
    lend(model, [CPU])

    def work(own, token):
        both.wait()
        return own, own(torch.tensor([[token]])).logits

    for _ in range(2):
        used, logits = zip(*map_over_devices(model, work, range(6), ""), strict=True)
        assert len(set(used)) == 2
        torch.testing.assert_close(torch.cat(logits), model(torch.arange(6)[:, None]).logits)
        model.get_input_embeddings().weight = torch.nn.Parameter(model.get_input_embeddings().weight.flip(0))


@pytest.mark.slow
def test_a_run_over_two_devices_gives_the_same_scores(workflow, tmp_path, monkeypatch):
    def lending(*given):
        lend(model := load(*given), [CPU])
        return model

    settings, load = {"tokenizer.mode": "extend", "tokenizer.vocab_size": 350, "eval.passages": 6}, loading._load
    alone = tasks.run(workflow, settings=settings, outputs=tmp_path / "a")["metrics"]
    monkeypatch.setattr(loading, "_load", lending)
    spread = tasks.run(workflow, settings=settings, outputs=tmp_path / "b")["metrics"]
    for name in ("source", "init", "trained"):
        assert spread[name]["bits_per_byte"] == pytest.approx(alone[name]["bits_per_byte"], abs=2e-4)


def test_steps_that_follow_each_other_share_a_model(workflow, source_folder, tmp_path, monkeypatch):
    """`fitted` uses the source up, and training needs its memory. At the end the source reads what the result wrote."""
    loads, load = Counter(), loading._load
    monkeypatch.setattr(loading, "_load", lambda folder, *given: loads.update([folder]) or load(folder, *given))
    settings = {"tokenizer.mode": "extend", "tokenizer.vocab_size": 350, "eval.prompts": 2}
    monkeypatch.setattr("tokengraft.pipeline.evaluate.generation.MOST_ROUNDS", 1)
    tasks.run(workflow, settings=settings, name="r", outputs=tmp_path / "o")
    assert loads[source_folder] == 4 and loads[(tmp_path / "o/runs/r/train").resolve()] == 1


def test_copies_follow_a_table_that_no_longer_reaches_the_pad_id(source_model):
    model, both = copy.deepcopy(source_model), threading.Barrier(2, timeout=60)
    lend(model, [CPU])
    embedding = model.get_input_embeddings()
    embedding.padding_idx = len(embedding.weight) - 1

    def work(own, token):
        both.wait()
        return own.get_input_embeddings()(torch.tensor(token))

    list(map_over_devices(model, work, range(6), ""))
    embedding.weight, embedding.padding_idx = torch.nn.Parameter(embedding.weight[:6]), None
    assert torch.stack(list(map_over_devices(model, work, range(6), ""))).equal(embedding.weight)


def test_fast_products_give_way_to_autocast(monkeypatch):
    monkeypatch.setattr(loading, "prefers_onednn", lambda: True)
    with torch.autocast("cpu", torch.bfloat16):
        assert loading.linear(torch.ones(64, 1024), torch.ones(1024, 1024)).eq(1024).all()
