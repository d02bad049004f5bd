"""What a backbone keeps for the backward pass, which batches and the estimate are sized by."""

import pytest
import tiny
import torch

from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.model.blocks import FINAL, activation_values, hidden_states
from tokengraft.pipeline.train.context import prepare_backbone

WIDTH, LAYERS = 256, 6


@pytest.mark.parametrize("mlp", [2 * WIDTH, 5 * WIDTH])
@pytest.mark.parametrize("body", ["frozen", "lora", "full"])
def test_activations_are_counted_as_autograd_keeps_them(source_tokenizer, body, mlp):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": WIDTH // 8}
    model = tiny.model(source_tokenizer, hidden_size=WIDTH, intermediate_size=mlp, num_hidden_layers=LAYERS, **heads)
    settings = TrainSettings(body=body, lora_rank=2)
    prepare_backbone(model.bfloat16().requires_grad_(False), settings)
    for part in model.parameters():
        part.data = part.data.float() if part.requires_grad else part.data

    def kept_bytes(tokens):
        kept = {}

        def keep(tensor):
            return kept.setdefault(tensor.untyped_storage().data_ptr(), tensor)

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda one: one), torch.autocast("cpu", torch.bfloat16):
            hidden_states(model, torch.randn(1, tokens, WIDTH, requires_grad=True), [FINAL])
        return sum(one.untyped_storage().nbytes() for one in kept.values())

    each = (kept_bytes(16) - kept_bytes(8)) / 8  # so that the weights do not count
    assert 2 * activation_values(model.config, settings) == pytest.approx(each, rel=0.07)
