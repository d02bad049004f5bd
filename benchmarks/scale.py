"""How time and memory follow the vocabulary, the width and the number of ranks, and whether the estimates hold."""

import json
import multiprocessing
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import wraps
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
from large_checkpoint import SOURCE_TOKENS, save_weights
from runner import COMMAND, INSTRUCT, PYTHIA, SMOL, Bench, Json, announced, as_flags, main, print_table, read_documents
from transformers import AutoModelForCausalLM, LlamaConfig

from tokengraft import tasks
from tokengraft.pipeline import InputError
from tokengraft.pipeline.config.workflow_file import build_workflow, read_workflow_file
from tokengraft.pipeline.hub.repository import fetch, pin_model
from tokengraft.pipeline.init.fitted.probe import Probe
from tokengraft.pipeline.resources.check import check_resources
from tokengraft.pipeline.resources.machine import Machine
from tokengraft.pipeline.system.hardware import configure_libraries
from tokengraft.pipeline.teacher import cache
from tokengraft.pipeline.train.student import Student
from tokengraft.pipeline.vocab.files import load_vocabulary, save_vocabulary

ENCODER, MASKED = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "distilbert/distilbert-base-uncased"
_ADDED, _OLD_SIZES = 1024, (50_000, 250_000)
_WIDTH, _WIDE_CORPUS_BYTES = 4096, 50_000
# Llama 3.2 1B, 3.1 8B and 3.1 70B: width, inner width, layers, heads.
_LLAMAS = {"1B": (2048, 8192, 16, 32), "8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
# A third of an H100's rated bf16 speed. An assumption, not a measurement.
_GPU_MULTIPLY_ADDS = 165e12
_RUN_STEPS = ["corpus", "generated", "surprisal", "tokenizer", "signal", "init", "tokens", "reading", "train"]
_RUN_STEPS += ["score:source", "score:init", "score:trained", "generation:source", "generation:trained"]


def _save_padded_tokenizer(size: int, folder: Path) -> None:
    """SmolLM2's, with merges of two words, which its pre-tokenizer never lets meet. So text is cut as before."""
    vocabulary = load_vocabulary(fetch(pin_model(SMOL, "model"), "tokenizer"))
    definition = json.loads(vocabulary.tokenizer.to_str())
    model, words = definition["model"], [name for name in vocabulary.names if name[:1] == "Ġ" and name[1:].isalpha()]
    for left, right in product(words[:1000], repeat=2):
        if len(model["vocab"]) < size and left + right not in model["vocab"]:
            model["vocab"][left + right] = len(model["vocab"])
            model["merges"].append([left, right])
    folder.mkdir(parents=True, exist_ok=True)
    save_vocabulary(vocabulary.redefined(definition), folder)


def _extending(bench: Bench, folder: Path, size: int) -> Json:
    sized = {"tokenizer.mode": "extend", "tokenizer.vocab_size": size + _ADDED, "tokenizer.priced_tokens": 1024}
    return bench.learning(str(folder), "de") | sized | {"corpus.retain": str(bench.text("en", "train"))}


def _run_timing_softmax(settings: Json, outputs: Path) -> tuple[Json, float]:
    """The stages, and the seconds within them that went on a softmax over every old token."""
    spent: Counter[str] = Counter()

    def time_calls(owner: Any, name: str, counts: Callable[..., bool] = lambda *given: True) -> None:
        @wraps(work := getattr(owner, name))
        def timed(*given: Any) -> Any:
            began, result = time.perf_counter(), work(*given)
            spent[name] += (time.perf_counter() - began) * counts(*given)
            return result

        setattr(owner, name, timed)

    time_calls(cache, "_predictions")
    time_calls(Probe, "_remainder")
    time_calls(Student, "head_loss", lambda *given: not torch.is_grad_enabled())
    return tasks.run({}, settings=settings, outputs=outputs, until="train")["stages"], spent.total()


def vocabulary(bench: Bench) -> None:
    """Adding as many tokens to the same body, with few old tokens and with many."""
    configure_libraries()  # for the processes that do the work

    def row(size: int) -> list[Any]:
        with TemporaryDirectory() as scratch, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            _save_padded_tokenizer(size, folder := Path(scratch, "source"))
            model = AutoModelForCausalLM.from_pretrained(SMOL)
            table = model.get_input_embeddings().weight.data.clone()
            padding = model.resize_token_embeddings(size, mean_resizing=False).weight.data[len(table) :]
            padding.normal_(std=0.1 * float(table.std())).add_(table.mean(0))
            model.save_pretrained(folder)
            work = fresh.submit(_run_timing_softmax, _extending(bench, folder, size), Path(scratch, "outputs"))
            stages, softmax = work.result()
        made = [stages[stage] for stage in ("align", "init", "train")]
        seconds, peak = sum(one["seconds"] for one in made), max(one["peak_memory_bytes"] for one in made)
        return [size, round(seconds), round(seconds - softmax), peak / 1e9, 2 * size * table.shape[1] * 4 / 1e9]

    header = ["old tokens", "seconds", "without the source's softmax", "peak, GB", "both tables in fp32, GB"]
    print_table(header, map(row, _OLD_SIZES))


def ranks(bench: Bench) -> None:
    """FSDP over the whole body, with checkpoints. Mapped files, which the ranks share, are not counted."""
    settings = bench.adopting(SMOL, "de") | {"init.method": "retok", "corpus.retain": str(bench.text("en", "train"))}
    settings |= {"train.body": "full", "train.body_start": 0, "train.strategy": "fsdp", "train.read_tokens": 0}
    settings |= {
        "precision": "fp32",
        "train.tokens": 512,
        "train.sequence_length": 32,
        "train.batch_size": 4,
        "train.checkpoint_steps": 2,
    }

    def row(count: int) -> list[Any]:
        flags = [*as_flags(settings | {"train.processes": count}), "--outputs", str(bench.outputs), "--name", "ranks"]
        peak = 0
        with subprocess.Popen([*COMMAND, "run", *flags, "--until", "train", "--force", "train"], stdout=2) as command:
            while command.poll() is None:
                with suppress(psutil.Error):
                    family = psutil.Process(command.pid).children(recursive=True) or [psutil.Process(command.pid)]
                    peak = max(peak, *(used.rss - used.shared for used in map(psutil.Process.memory_info, family)))
                time.sleep(0.05)
        return [count, peak / 1e9 if command.returncode == 0 else "failed"]

    print_table(["ranks", "the largest rank's peak, GB"], map(row, (1, 2, 4)))


def _against_estimate(bench: Bench, settings: Json) -> list[Any]:
    stages, estimate = bench.run(settings).stages.values(), announced(settings)
    peak, seconds = max(one["peak_memory_bytes"] for one in stages) / 1e9, sum(one["seconds"] for one in stages)
    memory = [estimate["host_gb"], round(peak, 2), f"{peak / estimate['host_gb']:.0%}"]
    return [*memory, estimate["seconds"], round(seconds), f"{seconds / estimate['seconds']:.0%}"]


_ESTIMATED = ["announced GB", "peak", "share", "announced seconds", "taken", "share"]


def estimates(bench: Bench) -> None:
    cases = [
        (PYTHIA, "de", "replace"),
        (PYTHIA, "de", "extend"),
        (PYTHIA, "de", "prune"),
        (PYTHIA, "de", "adopt"),
        (INSTRUCT, "hi", "extend"),
        (ENCODER, "de", "prune"),
        (ENCODER, "de", "replace"),
        (MASKED, "de", "replace"),
    ]

    def row(model: str, language: str, mode: str) -> list[Any]:
        settings = (bench.adopting if mode == "adopt" else bench.learning)(model, language) | {"tokenizer.mode": mode}
        return [Path(model).name, language, mode, *_against_estimate(bench, settings)]

    print_table(["model", "language", "mode", *_ESTIMATED], (row(*case) for case in cases))


def wide(bench: Bench) -> None:
    """Llama 3 8B's vocabulary and width, with one layer of random weights, through every stage. Needs 16 GB."""
    folder = bench.outputs / "wide"
    if not folder.exists():
        _save_padded_tokenizer(SOURCE_TOKENS, folder)
        save_weights(folder, 1, _WIDTH)
    # `fitted` and validation read tokens in proportion to the width, unless the text runs out.
    for language in ("de", "en"):
        text = "\n".join(read_documents(bench.text(language, "train")))[:_WIDE_CORPUS_BYTES]
        records = (json.dumps({"text": text[first : first + 500]}) for first in range(0, len(text), 500))
        (bench.outputs / f"wide-{language}.jsonl").write_text("\n".join(records))
    settings = _extending(bench, folder, SOURCE_TOKENS) | {"train.tokens": 1024, "eval.passages": 1, "eval.prompts": 0}
    settings |= {
        "corpus.train": str(bench.outputs / "wide-de.jsonl"),
        "corpus.retain": str(bench.outputs / "wide-en.jsonl"),
    }
    stages, estimate = bench.run(settings).stages, announced(settings)["stages"]
    rows = (
        [name, round(stages[name]["seconds"]), stages[name]["peak_memory_bytes"] / 1e9, own["host_gb"]]
        for name, own in estimate.items()
        if name in stages
    )
    print_table(["stage", "seconds", "peak, GB", "announced"], rows)


def projection(bench: Bench) -> None:
    """What the estimate gives for workflows/8b.yaml on 80 GB GPUs. Nothing is run."""
    recipe = read_workflow_file(Path(__file__).parents[1] / "workflows/8b.yaml")

    def rows() -> Iterator[list[Any]]:
        for (name, (width, inner, layers, heads)), gpus in product(_LLAMAS.items(), (1, 8)):
            shape = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
            config = LlamaConfig(vocab_size=SOURCE_TOKENS, num_attention_heads=heads, num_key_value_heads=8, **shape)
            config.dtype, config.tie_word_embeddings = "bfloat16", name == "1B"
            spread = {"train.processes": gpus, "train.strategy": "fsdp" if name == "70B" else "ddp"}
            machine = Machine(1e12, (80e9,) * gpus, 1e13, _GPU_MULTIPLY_ADDS)
            with TemporaryDirectory() as scratch:
                config.save_pretrained(folder := Path(scratch))
                try:
                    found = check_resources(
                        folder,
                        build_workflow(recipe, spread),
                        SOURCE_TOKENS + 8192,
                        folder,
                        machine=machine,
                        steps=_RUN_STEPS,
                        text_bytes=1e8,
                    )
                except InputError:
                    yield [name, gpus, "does not fit", "", ""]
                    continue
            yield [name, gpus, found["stages"]["train"]["gpu_gb"], found["host_gb"], round(found["seconds"] / 60)]

    print_table(["model", "GPUs", "training, GB on each", "host, GB", "minutes"], rows())


if __name__ == "__main__":
    main(__doc__, vocabulary, ranks, estimates, wide, projection)
