"""Whether the estimate holds, and how time and memory follow the corpus, the checkpoint and the number of ranks."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import quality
import results
import torch
from runner import COMMAND, Bench, Benchmark, Case, Measured, announced, as_flags, main, read_documents
from safetensors.torch import save_file
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

_SMALL = quality.TABLES["replace"].rows["SmolLM2 on German"]
_RETOK = {"init.method": "retok", "corpus.retain": "{bench}/corpora/en/train.jsonl"}
_LLAMA_8B = {"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336, "num_key_value_heads": 8}


def _estimate(bench: Bench, case: Case) -> Measured:
    """Through `train`. The runs are those of quality.py, and are reused."""
    run, estimate = bench.run(case), announced(case.workflow(bench.folder), "train")
    cost = run.cost()
    figures = estimate["memory"], cost.peak_gb, estimate.get("seconds", 0) / 60, cost.seconds / 60
    return Measured([f"{figure:.1f}" for figure in figures], run.hardware)


def _corpus(bench: Bench, megabytes: float) -> Measured:
    """The German text over and over, numbered so that no document is dropped as a duplicate."""
    with TemporaryDirectory() as scratch:
        with (path := Path(scratch, "text.jsonl")).open("wb") as file:
            for number, text in enumerate(cycle(read_documents(bench.text("de", "train")))):
                file.write(json.dumps({"text": f"{number} {text}"}, ensure_ascii=False).encode() + b"\n")
                if file.tell() >= megabytes * 1e6:
                    break
        settings = _SMALL.settings | _RETOK | {"corpus.train": str(path)}
        run = replace(bench, outputs=Path(scratch, "outputs")).run(replace(_SMALL, settings=settings), "corpus")
        cost = run.cost("corpus")
        return Measured([round(cost.cpu_seconds), f"{cost.peak_gb:.2f}"], run.hardware)


def _save_llama(folder: Path, tokenizer: Path, layers: int) -> None:
    """Of random weights, a tensor to a file, so that it is never whole in memory."""
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    config = LlamaConfig(**_LLAMA_8B, num_hidden_layers=layers, dtype="bfloat16", bos_token_id=0, eos_token_id=0)
    config.architectures = [LlamaForCausalLM.__name__]
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in LlamaForCausalLM(config).state_dict().items()}
    noise = (0.02 * torch.randn(1_000_003)).bfloat16()  # a prime length, so that no two rows are the same
    files = {name: f"model-{number}.safetensors" for number, name in enumerate(shapes)}
    for name, shape in shapes.items():
        filled = noise.repeat(shape.numel() // len(noise) + 1)[: shape.numel()].view(shape)
        save_file({name: filled}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _checkpoint(bench: Bench, layers: int) -> Measured:
    """`init` with `retok` on Llama 3 8B's shapes, against a plain copy. It needs disk for the checkpoint twice."""
    bench.outputs.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=bench.outputs) as scratch:
        source, copy = Path(scratch, "source"), Path(scratch, "copy")
        _save_llama(source, bench.folder / "tokenizers/python", layers)
        os.sync()
        began = time.perf_counter()
        shutil.copytree(source, copy)
        os.sync()
        copying = time.perf_counter() - began
        shutil.rmtree(copy)
        case = Case(str(source), "de", _SMALL.settings | _RETOK | {"init.embedding_rows": _LLAMA_8B["vocab_size"]})
        run = replace(bench, outputs=Path(scratch, "outputs")).run(case, "init")
        size, cost = sum(path.stat().st_size for path in source.iterdir()) / 1e9, run.cost("init")
        return Measured([f"{figure:.1f}" for figure in (size, copying, cost.seconds, cost.peak_gb)], run.hardware)


def _ranks(bench: Bench, count: int) -> Measured:
    """FSDP over the whole backbone, with checkpoints. Mapped files, which the ranks share, are not counted."""
    settings = _SMALL.settings | _RETOK | {"device": "cpu", "precision": "fp32", "train.processes": count}
    settings |= {"train.body": "full", "train.body_start": 0, "train.strategy": "fsdp", "train.checkpoint_steps": 2}
    settings |= {"train.tokens": 512, "train.sequence_length": 32, "train.batch_size": 4}
    flags = as_flags(replace(_SMALL, settings=settings).workflow(bench.folder))
    line = [
        *COMMAND,
        "run",
        *flags,
        "--until",
        "train",
        "--force",
        "train",
        "--name",
        "ranks",
        "--outputs",
        bench.outputs,
    ]
    peak = 0
    with subprocess.Popen(line, stdout=sys.stderr) as command:
        while command.poll() is None:
            with suppress(psutil.Error):
                ranks = psutil.Process(command.pid).children(recursive=True) or [psutil.Process(command.pid)]
                peak = max(peak, *(used.rss - used.shared for used in map(psutil.Process.memory_info, ranks)))
            time.sleep(0.05)
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, line)
    return Measured([f"{peak / 1e9:.1f}"], results.hardware("fp32"))


TABLES = {
    "estimates": Benchmark(
        ["Run", "GB announced", "Peak GB", "Minutes announced", "Minutes"],
        {
            f"{row} by {table}": quality.TABLES[table].rows[row]
            for table, row in (
                ("extend", "Granite on German"),
                ("extend", "SmolLM2 on Ukrainian"),
                ("prune", "Granite on German"),
                ("replace", "SmolLM2 on German"),
                ("replace", "Pythia on German"),
            )
        },
        _estimate,
    ),
    "corpus": Benchmark(["JSON Lines", "CPU seconds", "Peak GB"], {"100 MB": 100, "1 GB": 1000}, _corpus),
    "checkpoint": Benchmark(
        ["Llama 3 8B's shapes", "GB on disk", "Seconds to copy", "Seconds of `init`", "Peak GB"],
        {"8 layers": 8, "32 layers": 32},
        _checkpoint,
    ),
    "ranks": Benchmark(["Ranks", "The largest rank's peak GB"], {"1": 1, "2": 2, "4": 4}, _ranks),
}

if __name__ == "__main__":
    main(__doc__, TABLES)
