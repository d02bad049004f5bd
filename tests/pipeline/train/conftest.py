import pytest
import tiny
import torch
from training import spec_of
from transformers import AutoModelForCausalLM, AutoTokenizer

EXTEND = {"tokenizer.mode": "extend", "tokenizer.vocab_size": 430, "train.tokens": 1024, "train.read_tokens": 8192}


@pytest.fixture(scope="session")
def deep_source(tmp_path_factory, english, ukrainian):
    """With six blocks, the early ones and the last ones are not all of them."""
    tokenizer = tiny.byte_level([*english, *ukrainian[:1]], 380)
    model = tiny.pretrained(tokenizer, [*english[:30], *ukrainian], steps=120, settles=True, num_hidden_layers=6)
    return tiny.save(tmp_path_factory.mktemp("deep"), tokenizer, model)


@pytest.fixture(scope="session")
def extension(tmp_path_factory, deep_source, ukrainian):
    """Its LM head is a matrix of its own."""
    folder = tmp_path_factory.mktemp("extension")
    model = AutoModelForCausalLM.from_pretrained(deep_source)
    model.config.tie_word_embeddings, model.lm_head.weight = False, torch.nn.Parameter(model.lm_head.weight.clone())
    source = tiny.save(folder / "source", AutoTokenizer.from_pretrained(deep_source), model)
    return spec_of(folder, source, ukrainian, EXTEND)


@pytest.fixture(scope="session")
def replacement(tmp_path_factory, deep_source, ukrainian):
    """Its LM head stays tied."""
    return spec_of(tmp_path_factory.mktemp("replacement"), deep_source, ukrainian, {"train.read_tokens": 2048})
