"""Where the time of extending Granite for German goes, and how near each phase comes to the device's matmul rate."""

import re

from quality import TABLES as QUALITY
from runner import Bench, Benchmark, Finished, Json, Measured, main

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.hub.model_config import ModelCost
from tokengraft.pipeline.resources.budget import multiply_adds
from tokengraft.pipeline.resources.estimate import multiply_adds_per_second
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.train.spec import PASSES, SOFTMAX_TOKENS, Passes

_CASE = QUALITY["extend"].rows["Granite on German"]
_STEPS = {
    "scoring text for merge costs": "surprisal",
    "learning merges": "tokenizer",
    "`fitted`": "init",
    "generating chat replies": "replies",
    "caching the teacher": "reading",
}


def _artifact(bench: Bench, run: Finished, step: str) -> Finished:
    return Finished(bench.outputs / "store" / run.read("run.json")["artifacts"][step])


def _work(bench: Bench, run: Finished, name: str) -> tuple[float, float, Passes | None]:
    """Its seconds, its tokens, and what one of them costs if that is known."""
    if name in PASSES:
        log = (run.folder / "train/build.log").read_text()
        phases: list[Json] = run.read("train/report.json")["phases"]
        tokens = next(phase["tokens"] for phase in phases if phase["name"] == name)
        return float(re.findall(rf"{name} took ([\d.]+) s", log)[-1]), tokens, PASSES[name]
    artifact = _artifact(bench, run, _STEPS[name])
    seconds = artifact.read("manifest.json")["seconds"]
    if _STEPS[name] == "surprisal":
        halves = artifact.read("surprisal.json").values()
        return seconds, sum(len(passage["ids"]) for half in halves for passage in half), Passes(1, 1)
    if _STEPS[name] == "reading":
        report = artifact.read("report.json")
        whole = report["tokens_with_final_states"] / report["source_tokens"]
        return seconds, report["source_tokens"], Passes(whole + (1 - whole) / 3, 0)
    return seconds, 0, None


def _measure(bench: Bench, name: str) -> Measured:
    run = bench.run(_CASE)
    seconds, tokens, passes = _work(bench, run, name)
    if passes is None:
        return Measured([round(seconds), "", ""], run.hardware)
    model = skeleton(run.model)
    table = model.get_input_embeddings().weight
    cost = ModelCost(model.num_parameters() - 2 * table.numel(), table.shape[1])
    runtime = Runtime.choose("auto", run.read("run.json")["inputs"]["precision"])
    # The rows of the LM head that are trained are about as many as those that are sampled.
    share = tokens * multiply_adds(passes, cost, 2 * SOFTMAX_TOKENS) / seconds / multiply_adds_per_second(runtime)
    return Measured([round(seconds), int(tokens), f"{share:.0%}"], run.hardware)


_HEADER = ["Granite on German", "Seconds", "Tokens", "Share of the matmul rate"]
TABLES = {"phases": Benchmark(_HEADER, {name: name for name in (*_STEPS, *PASSES)}, _measure)}

if __name__ == "__main__":
    main(__doc__, TABLES)
