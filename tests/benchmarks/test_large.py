"""The stand-in for a large model."""

import torch
from large import widened
from transformers import AutoConfig, AutoModelForCausalLM


def test_a_widened_model_computes_the_same_logits():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "shared_intermediate_size": 48, "num_local_experts": 0}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "mamba_n_heads": 4, "position_embedding_type": "rope"}
    blocks = {"num_hidden_layers": 2, "layer_types": ["attention"] * 2, "initializer_range": 0.3}
    config = AutoConfig.for_model("granitemoehybrid", tie_word_embeddings=True, **sizes | heads | blocks)
    model, ids = AutoModelForCausalLM.from_config(config), torch.arange(20)[None]
    wide = widened(model, 2, 3)
    assert wide.num_parameters() > 4 * model.num_parameters()
    torch.testing.assert_close(wide(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)
