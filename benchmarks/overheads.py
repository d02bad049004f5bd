"""What the pipeline costs beyond the science: a cached run, `status`, and a training step against the bare body."""

import json
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import torch
from runner import COMMAND, SMOL, Bench, main, print_table

from tokengraft.pipeline.model.loading import final_hidden
from tokengraft.pipeline.train.ranks import Ranks
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.train.trainer import Trainer
from tokengraft.tasks.runs import Run
from tokengraft.tasks.store import Store


def _best_of(count: int, work: Callable[[], object]) -> float:
    def timed() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return min(timed() for _ in range(count))


def cached(bench: Bench) -> None:
    settings = bench.adopting(SMOL, "de") | {"eval.control": True, "eval.long_context": 2000, "eval.samples": 0}
    name = bench.run(settings, "eval").name
    flags = [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]

    def seconds(*words: str) -> float:
        line = [*COMMAND, *words, "--outputs", str(bench.outputs)]
        return _best_of(3, lambda: subprocess.run(line, capture_output=True, check=True))

    print_table(
        ["command", "seconds"], [["run", seconds("run", *flags, "--name", name)], ["status", seconds("status", name)]]
    )


def step(bench: Bench) -> None:
    result = bench.run(bench.adopting(SMOL, "de") | {"train.tokens": 16384})
    run, unused = Run(Store(bench.outputs), result.name), Path("unused")
    tokens = run.plan.artifact(run.plan.steps["tokens"])
    assert tokens
    folders = {
        "start": run.folder / "init",
        "source": run.plan.inputs.folder("model", "weights"),
        "tokens": tokens.folder,
    }
    course = TrainingSpec(workflow=run.workflow, out=unused, checkpoints=unused, tracker_folder=unused, **folders)
    trainer = Trainer(course, Ranks(run.workflow, ""))
    whole = _best_of(4, lambda: trainer.step(trainer.schedule.steps - 1))

    from tokengraft.pipeline.model.loading import load_model

    model = load_model(course.start, trainer.ranks.runtime)
    embedded = model.get_input_embeddings()(torch.from_numpy(trainer.windows.training(range(2)))).requires_grad_()
    body = _best_of(4, lambda: final_hidden(model, inputs_embeds=embedded).sum().backward())
    print_table(["a step, seconds", "the frozen body's passes alone", "ratio"], [[whole, body, whole / body]])


if __name__ == "__main__":
    main(__doc__, {"cached": cached, "step": step})
