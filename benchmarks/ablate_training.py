"""A run with one of its own devices turned off, and the rise in bits per byte that follows on validation text."""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
from quality import TABLES as QUALITY
from runner import SMOL, Bench, Benchmark, Case, Json, Measured, digest, main
from scoring import Scores

from tokengraft import tasks
from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.evaluate.passages import choose_passages
from tokengraft.pipeline.evaluate.scorer import echo
from tokengraft.pipeline.train import language
from tokengraft.pipeline.train.context import TrainingContext
from tokengraft.pipeline.train.engine import Recipe

_PASSAGES = 16


@dataclass(frozen=True)
class Ablation:
    case: Case
    settings: Json = field(default_factory=dict)
    patched: Callable[[], AbstractContextManager[object]] = nullcontext
    """For a device that no setting turns off."""


def _without_phase(name: str) -> AbstractContextManager[object]:
    def recipe(context: TrainingContext, whole: Callable[[TrainingContext], Recipe] = language.recipe) -> Recipe:
        made = whole(context)
        assert name in [phase.name for phase in made.phases]
        return replace(made, phases=[phase for phase in made.phases if phase.name != name])

    return patch.object(language, "recipe", recipe)


def _ablated(bench: Bench, ablation: Ablation, outputs: Path) -> Path:
    """In a copy of the outputs without their trained models, since a patch changes no key."""
    skipped = shutil.ignore_patterns("train-*", "runs", "work")
    shutil.copytree(bench.outputs, outputs, ignore=skipped, copy_function=os.link, dirs_exist_ok=True)
    with ablation.patched():
        settings = ablation.case.workflow(bench.folder) | ablation.settings
        return Path(tasks.run({}, settings=settings, name="ablated", outputs=outputs, until="train")["model"])


def _scored(scores: Scores, validation: Path) -> tuple[np.ndarray, float, float]:
    """Each passage's cross-entropy, the echo, and the bytes per token."""
    passages = choose_passages(pq.read_table(validation)["text"].to_pylist(), _PASSAGES)
    path = scores.cache / f"{digest('ablation', scores.folder, passages)}.json"
    if not path.exists():
        scorer = scores.scorer
        each = [scorer.cross_entropy(scorer.encode(passage)) for passage in passages]
        path.write_text(json.dumps([each, echo(scorer, passages[::4]).bits_per_byte]))
    each, echoed = json.loads(path.read_text())
    return np.array(each), echoed, len("".join(passages).encode()) / sum(map(len, scores.vocabulary.encode(passages)))


def _measure(bench: Bench, ablation: Ablation) -> Measured:
    run, source = bench.run(ablation.case), Scores.of_source(bench, ablation.case)
    validation = run.folder / "corpus/validation.parquet"
    with TemporaryDirectory(dir=bench.outputs.parent) as outputs:
        models = run.model, _ablated(bench, ablation, Path(outputs))
        (whole, *before), (ablated, *after) = (_scored(source.of(folder), validation) for folder in models)
    rises = ablated - whole
    error = rises.std(ddof=1) * len(rises) ** 0.5 / whole.sum()
    changes = [f"{first:.2f} → {second:.2f}" for first, second in zip(before, after, strict=True)]
    return Measured([f"{rises.sum() / whole.sum():+.2%} ± {error:.2%}", *changes], run.hardware)


def _rows() -> dict[str, Ablation]:
    rows, pruning = {}, QUALITY["prune"].rows["Granite on German"]
    for name in ("Granite on German", "SmolLM2 on Ukrainian"):
        case, model = QUALITY["extend"].rows[name], name.split()[0]
        rows |= {
            f"{model}: the embeddings' warm start": Ablation(
                case, {}, partial(_without_phase, "distilling embeddings")
            ),
            f"{model}: the LM head's warm start": Ablation(case, {}, partial(_without_phase, "fitting the LM head")),
            f"{model}: merge costs": Ablation(
                case, {}, partial(patch.object, TokenizerSettings, "weighs_merge_costs", False)
            ),
        }
    pruned = {"Granite": pruning, "SmolLM2": Case(SMOL, "python", pruning.settings | {"tokenizer.vocab_size": 16_384})}
    for model, case in pruned.items():
        trained = replace(case, settings=case.settings | {"train.tokens": 16_384})
        rows[f"{model}: training after `prune`"] = Ablation(trained, {"train.tokens": 0})
    return rows


TABLES = {"ablate-training": Benchmark(["Turned off", "Bits per byte", "Echo", "Bytes per token"], _rows(), _measure)}

if __name__ == "__main__":
    main(__doc__, TABLES)
