"""Training in memory: a run's spec, and the recipe and engine for any variation of it."""

from unittest import mock

import pytest
import torch
from running import tiny_workflow, write_jsonl

from tokengraft import tasks
from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.train import language
from tokengraft.pipeline.train.context import TrainingContext
from tokengraft.pipeline.train.distributed import Ranks
from tokengraft.pipeline.train.engine import Engine


def spec_of(folder, model, texts, settings):
    """Every step before training is run."""
    workflow = tiny_workflow(model, write_jsonl(folder / "corpus.jsonl", texts))
    stopped = mock.patch("tokengraft.pipeline.train.launch.launch_training", side_effect=ZeroDivisionError)
    with stopped as launch, pytest.raises(tasks.StageFailed, match="ZeroDivisionError"):
        tasks.run(workflow, settings={"init.method": "retok"} | settings, outputs=folder / "o", until="train")
    return launch.call_args.args[0]


def engine_for(spec, folder, recipe=language.recipe, **settings):
    (folder / "out").mkdir(parents=True, exist_ok=True)
    changed = TrainSettings.model_validate(spec.settings.model_dump(by_alias=True) | settings)
    places = {"out": folder / "out", "checkpoints": folder / "checkpoints"}
    spec = spec.model_copy(update={"settings": changed, **places})
    ranks = Ranks(spec.settings, Runtime.choose("cpu", "fp32"), str(folder))
    return Engine(recipe(TrainingContext(spec, ranks)), spec, ranks)


@torch.no_grad()
def disturb(engine, size=0.003):
    """So that no gradient is zero only because a weight still is."""
    generator = torch.Generator().manual_seed(0)
    for part in engine.trained.values():
        part += size * torch.randn(part.shape, generator=generator)
