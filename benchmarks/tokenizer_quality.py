"""Compression of each mode, of supertokens and of automatic sizes, and what parity does to token premiums.

Usage: python benchmarks/tokenizer_quality.py BENCH [modes] [supertokens] [parity] [auto]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from runner import SMOL, read_documents

from tokengraft.pipeline.audit.measures import token_premiums
from tokengraft.pipeline.audit.report import read_parallel
from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.corpus.folder import CorpusSample, Language
from tokengraft.pipeline.hub.repository import fetch, pin_model
from tokengraft.pipeline.tokenizer.build import build_tokenizer
from tokengraft.pipeline.tokenizer.mixture import within_budget
from tokengraft.pipeline.tokenizer.statistics import bytes_per_token
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

LANGUAGES = ("en", "de", "uk", "hi", "ja", "zh")


class Bench:
    def __init__(self, folder: Path, model: str) -> None:
        self.corpora = folder / "corpora"
        self.model_folder = fetch(pin_model(model, "model"), "tokenizer")
        self.source = load_vocabulary(self.model_folder)

    def read(self, language: str, split: str) -> list[str]:
        return read_documents(self.corpora / language / f"{split}.jsonl")

    def texts(self, language: str) -> CorpusSample:
        documents = self.read(language, "train")
        cut = len(documents) * 19 // 20
        return CorpusSample(documents[:cut], documents[cut:])

    def build(self, texts: CorpusSample, **settings: Any) -> Vocabulary:
        workflow = build_workflow({"model": "source", "tokenizer": {"mode": "replace"} | settings}, {})
        with tempfile.TemporaryDirectory() as out:
            build_tokenizer(self.model_folder, None, texts, workflow.tokenizer, Path(out))
            return load_vocabulary(Path(out))

    def row(self, language: str, **settings: Any) -> float:
        target, test = self.build(self.texts(language), **settings), self.read(language, "test")
        before, after = (bytes_per_token(vocabulary, test) for vocabulary in (self.source, target))
        print(f"{language} {settings}: {len(target)} tokens, {before:.2f} -> {after:.2f} bytes per token", flush=True)
        return after


def modes(bench: Bench) -> None:
    extend = {"mode": "extend", "vocab_size": len(bench.source) + 4096}
    for algorithm in ("bpe", "unigram", "wordpiece"):
        bench.row("uk", vocab_size=8192, algorithm=algorithm)
    bench.row("uk", **extend)
    bench.row("uk", **extend, keep_size=True)
    bench.row("hi", **extend)
    bench.row("hi", **extend, pretokenizer="marks")
    bench.row("python", mode="prune", vocab_size=16384)


def supertokens(bench: Bench) -> None:
    for language in ("python", "en"):
        plain = bench.row(language, vocab_size=16384)
        for method in ("superbpe", "chunks"):
            print(f"  {1 - plain / bench.row(language, vocab_size=16384, supertokens=method):.1%} fewer tokens")


def parity(bench: Bench) -> None:
    own = {name: bench.texts(name) for name in LANGUAGES}
    languages = {name: Language(texts.train, texts.validation) for name, texts in own.items()}
    validation = [text for texts in own.values() for text in texts.validation]
    pooled = [text for texts in own.values() for text in texts.train]
    equal = [text for texts in own.values() for text in within_budget(texts.train, 1_200_000)]
    flores = read_parallel(str(bench.corpora / "flores.jsonl"), LANGUAGES)
    for label, vocabulary in {
        "source": bench.source,
        "pooled": bench.build(CorpusSample(pooled, validation), vocab_size=16384),
        "equal bytes": bench.build(CorpusSample(equal, validation), vocab_size=16384),
        "parity": bench.build(CorpusSample(pooled, validation, languages=languages), vocab_size=16384, parity=True),
    }.items():
        premiums = token_premiums(vocabulary, flores)
        tokens = sum(len(ids) for sentences in flores.values() for ids in vocabulary.encode(sentences))
        print(f"{label}: {premiums}, spread {max(premiums.values()) / min(premiums.values()):.2f}, {tokens} tokens")


def auto(bench: Bench) -> None:
    for language in ("de", "uk", "hi"):
        bench.row(language)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (modes, supertokens, parity, auto)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--model", default=SMOL)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](Bench(arguments.bench, arguments.model))
