"""The merge learner's time against the `tokenizers` trainer, how it grows with the text, and its peak memory.

Usage: python benchmarks/tokenizer_speed.py BENCH [--memory]
"""

import argparse
import resource
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from runner import SMOL, best_seconds, read_documents
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tokengraft.pipeline.config.tokenizer import TokenizerSettings
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.hub.repository import fetch, pin_model
from tokengraft.pipeline.tokenizer.extend import extend_tokenizer
from tokengraft.pipeline.tokenizer.mixture import sample_texts
from tokengraft.pipeline.tokenizer.replace import replace_tokenizer
from tokengraft.pipeline.tokenizer.request import Request
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

ADDED = 8192


def stock(texts: Sequence[str]) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=ADDED, initial_alphabet=alphabet, show_progress=False)
    )


def speed(source: Vocabulary, texts: Sequence[str], repeats: int) -> None:
    settings = TokenizerSettings(mode="extend", vocab_size=len(source) + ADDED)
    theirs = best_seconds(lambda: stock(texts), repeats)
    whole = best_seconds(lambda: extend_tokenizer(Request(source, CorpusSample(texts), settings)), repeats)
    tenth = best_seconds(lambda: extend_tokenizer(Request(source, CorpusSample(texts[::10]), settings)), repeats)
    print(f"tokenizers trainer {theirs:.1f} s, extend {whole:.1f} s: {whole / theirs:.1f} times as long (at most 5)")
    print(f"a tenth of the text {tenth:.1f} s: ten times the text takes {whole / tenth:.1f} times as long (at most 12)")


def memory(source: Vocabulary, texts: Sequence[str]) -> None:
    """The worst case: twice the budget of text with no spaces, in which hardly a word repeats."""
    settings = TokenizerSettings(mode="replace", vocab_size=32768)
    letters = "".join(filter(str.isalpha, "".join(texts)))
    rng = np.random.default_rng(0)
    documents = [
        "。".join("".join(letters[i : i + 4] for i in clause) for clause in rng.integers(len(letters), size=(50, 5)))
        for _ in range(int(2 * settings.sample_mb * 1e6 / 3000))
    ]
    sample = sample_texts(CorpusSample(documents, documents[:100]), settings.sample_mb * 1e6, 0)
    replace_tokenizer(Request(source, sample, settings))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"peak memory {peak / 1e9:.2f} GB (at most 4)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    vocabulary = load_vocabulary(fetch(pin_model(arguments.model, "model"), "tokenizer"))
    if arguments.memory:
        memory(vocabulary, read_documents(arguments.bench / "corpora/ja/train.jsonl"))
    else:
        speed(vocabulary, read_documents(arguments.bench / "corpora/de/train.jsonl"), arguments.repeats)
