import pytest
from transformers import AutoConfig

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.hub.model_config import ModelCost
from tokengraft.pipeline.resources.budget import default_budget
from tokengraft.pipeline.resources.check import check_resources
from tokengraft.pipeline.resources.estimate import Machine, tokens_within

GRANITE, SMOL, LLAMA, TINY = (1024, 28), (576, 30), (4096, 32), (64, 6)


@pytest.mark.parametrize(
    ("shape", "on_gpu", "settings", "new_tokens", "corpus_tokens", "expected", "words"),
    [
        (GRANITE, False, {}, 4096, 1e6, 1 << 16, "20 minutes at most on two fast CPU cores"),
        (LLAMA, True, {}, 32768, 1e9, 1 << 21, "on a GPU"),
        (LLAMA, True, {"processes": 4, "batch_size": 32}, 65536, 1e9, 1 << 23, "on 4 GPUs"),
        (SMOL, True, {}, 65536, 1e9, 1 << 21, "on a GPU"),  # small batches leave it idle
        (SMOL, False, {}, 300, 1e6, 1 << 16, "300 new tokens"),
        (SMOL, False, {}, 20, 1e6, 1 << 15, "20 new tokens"),
        (LLAMA, True, {}, 8192, 50_000, 1 << 17, "about 50,000"),
        (LLAMA, False, {}, 8192, 1e9, 1 << 14, "the least"),
        (TINY, False, {}, 4096, 1e9, 1 << 14, "small"),
    ],
)
def test_the_budget_is_what_the_device_affords_unless_less_is_enough(
    shape, on_gpu, settings, new_tokens, corpus_tokens, expected, words
):
    cost = ModelCost.of({"hidden_size": shape[0], "num_hidden_layers": shape[1]})
    tokens, reason = default_budget(cost, TrainSettings(**settings), on_gpu, "bf16", new_tokens, corpus_tokens)
    assert tokens == expected and words in reason


def test_a_cpu_without_bf16_gets_half_the_budget():
    cost = ModelCost.of({"hidden_size": GRANITE[0], "num_hidden_layers": GRANITE[1]})
    assert default_budget(cost, TrainSettings(), False, "fp32", 4096, 1e6).tokens == 1 << 15


@pytest.mark.parametrize("gpus", [(), (8e10,)])
def test_minutes_become_the_tokens_that_the_estimate_gives_that_long(tmp_path, gpus):
    AutoConfig.for_model("llama", num_hidden_layers=4).save_pretrained(tmp_path)
    workflow, machine = build_workflow({"model": "llama"}, {"train.minutes": 20}), Machine(1e12, gpus, 1e12, 1e12)
    tokens = tokens_within(1200, ["reading", "train"], skeleton(tmp_path), workflow, 8192, 0, machine)
    found = check_resources(
        tmp_path, workflow.with_tokens(tokens), 8192, tmp_path, machine=machine, steps=["reading", "train"]
    )
    assert 0.75 * 1200 < found["seconds"] <= 1200
