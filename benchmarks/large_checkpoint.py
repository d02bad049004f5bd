"""Time and peak memory of `retok` surgery on a synthetic checkpoint with Llama 3 8B's shapes, against a plain copy.

Needs free disk for twice the largest checkpoint: 32 GB with all 32 layers. Each measurement is a process of its own,
with the source in the page cache as far as it fits; the copy and the surgery both end when their files are on disk.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM

from tokengraft.pipeline.align.signal import TokenizerPair, compute_signal
from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.checkpoint.layout import LazyTensor, read_layout, write_tensors
from tokengraft.pipeline.checkpoint.surgery import write_grafted
from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.hub.repository import INDEX
from tokengraft.pipeline.init.apply import initialize
from tokengraft.pipeline.init.graft import Graft
from tokengraft.pipeline.system.files import Json, write_json
from tokengraft.pipeline.vocab.alignment import load_links, save_links
from tokengraft.pipeline.vocab.files import load_vocabulary, save_vocabulary
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

SOURCE_TOKENS, TARGET_TOKENS = 128256, 65536
SHARD_BYTES = 5e9
END = "<|end_of_text|>"
SETTINGS = build_workflow({"model": "synthetic", "device": "cpu"}, {"init.method": "retok"})


def save_tokenizer(folder: Path, size: int, seed: int) -> None:
    """A byte-level BPE of random merges, in which a token is an earlier one and a letter."""
    draw, names = np.random.default_rng(seed), sorted(pre_tokenizers.ByteLevel.alphabet())
    letters, merges = list("abcdefghijklmnopqrstuvwxyz"), {}
    words = list(letters)
    while len(names) + len(merges) < size - 1:
        start, letter = words[draw.integers(len(words))], letters[draw.integers(len(letters))]
        if len(start) < 12 and start + letter not in merges:
            merges[start + letter] = (start, letter)
            words.append(start + letter)
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate([*names, *merges])}, list(merges.values())))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    folder.mkdir()
    save_vocabulary(Vocabulary(tokenizer.to_str(), {"bos": END, "eos": END}), folder)


def save_weights(folder: Path, layers: int, width: int) -> None:
    shape = {"hidden_size": width, "intermediate_size": width * 7 // 2, "num_key_value_heads": 8}
    ids = dict.fromkeys(("bos_token_id", "eos_token_id"), SOURCE_TOKENS - 1)
    config = LlamaConfig(vocab_size=SOURCE_TOKENS, num_hidden_layers=layers, dtype="bfloat16", **shape, **ids)
    config.architectures = [LlamaForCausalLM.__name__]
    config.save_pretrained(folder)
    noise = (0.02 * torch.randn(10_000_019)).bfloat16()  # a prime length, so that no two rows are the same

    def filled(like: torch.Tensor) -> LazyTensor:
        def make() -> torch.Tensor:
            return noise.repeat(like.numel() // len(noise) + 1)[: like.numel()].view(like.shape)

        return LazyTensor("BF16", tuple(like.shape), make)

    shards: dict[str, dict[str, LazyTensor]] = {}
    total = 0
    for name, like in skeleton(folder).state_dict().items():
        shards.setdefault(f"model-{int(total // SHARD_BYTES)}.safetensors", {})[name] = filled(like)
        total += like.nbytes
    for name, tensors in shards.items():
        write_tensors(folder / name, tensors)
    files = {name: file for file, tensors in shards.items() for name in tensors}
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": files})


def surgery(work: Path) -> None:
    """What the init stage does."""
    source, target = load_vocabulary(work / "source"), load_vocabulary(work / "target")
    rows, links = read_layout(work / "source").stored_rows(), load_links(work / "target")
    graft = Graft(source, target, SETTINGS, CorpusSample(), stored_rows=rows, links=links, load_model=None)
    write_grafted(work / "source", source, target, initialize("retok", graft).rows, work / "out")


def seconds_to_disk(write: Callable[[], object], out: Path) -> float:
    os.sync()
    start = time.perf_counter()
    write()
    os.sync()
    seconds = time.perf_counter() - start
    shutil.rmtree(out)
    return round(seconds, 1)


def peak_gb() -> float:
    """Resident memory, mapped files included. Linux's own count, since ru_maxrss is inherited from the parent."""
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return round(int(line.split()[1]) * 1024 / 1e9, 2)


def measure(work: Path, layers: int, width: int) -> Json:
    source, out = work / "source", work / "out"
    for path in source.glob("*.safetensors"):
        path.unlink()
    save_weights(source, layers, width)
    copy = seconds_to_disk(lambda: shutil.copytree(source, out), out)
    child = subprocess.run([sys.executable, __file__, "--surgery", work], stdout=subprocess.PIPE, check=True)
    result, vocabulary = json.loads(child.stdout), 2 * SOURCE_TOKENS * width * 2 / 1e9
    return {
        "layers": layers,
        "checkpoint_gb": round(sum(path.stat().st_size for path in source.iterdir()) / 1e9, 1),
        "vocabulary_tensors_gb": round(vocabulary, 2),
        "peak_gb": result["peak_gb"],
        "peak_over_vocabulary_tensors": round(result["peak_gb"] / vocabulary, 2),
        "copy_seconds": copy,
        "surgery_seconds": result["seconds"],
        "surgery_over_copy": round(result["seconds"] / max(copy, 0.1), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 32], help="one run each; Llama 3 8B has 32")
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to measure")
    parser.add_argument("--surgery", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.surgery:
        seconds = seconds_to_disk(lambda: surgery(options.surgery), options.surgery / "out")
        print(json.dumps({"seconds": seconds, "peak_gb": peak_gb()}))
        return
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:
        work = Path(name)
        save_tokenizer(work / "source", SOURCE_TOKENS, seed=0)
        save_tokenizer(work / "target", TARGET_TOKENS, seed=1)
        pairing = TokenizerPair(load_vocabulary(work / "source"), load_vocabulary(work / "target"), SETTINGS)
        pieces = compute_signal("pieces", pairing)
        save_links(pieces.links, work / "target")
        print(json.dumps({key: pieces.report[key] for key in ("new_tokens", "pieces_per_new_token")}))
        for layers in options.layers:
            print(json.dumps(measure(work, layers, options.width)), flush=True)


if __name__ == "__main__":
    main()
