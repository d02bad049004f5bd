"""Peak memory of each alignment signal, for 256,000 source and 128,000 target tokens.

python benchmarks/align_memory.py [--signals NAME...] [--scale 1.0]

The vocabularies and text are synthetic, with as much text as `align.sample_mb` lets in by default, and words
drawn independently by Zipf's law. Each signal runs in a process of its own. Two
things that only take time are cut: GloVe runs one epoch, and the encoder has the default's width and table but
one thin layer. `cooccurrence` assigns one to one, which includes the nearest-token search. Exits 1 above 6 GB.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import BertConfig, BertModel

from tokengraft.pipeline.align.signal import TokenizerPair, compute_signal
from tokengraft.pipeline.config.catalog import SIGNALS
from tokengraft.pipeline.config.stages import AlignSettings
from tokengraft.pipeline.config.workflow_file import build_workflow
from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.vocab.files import load_vocabulary

LIMIT_GB = 6
SOURCE_TOKENS, TARGET_TOKENS = 256_000, 128_000
SYLLABLES = ["".join(pair) for pair in product("bcdfghjklmnpqrstvwxz", "aeiouy")]
WORDS_PER_SENTENCE, SENTENCES_PER_DOCUMENT = 20, 20


def write_inputs(folder: Path, scale: float) -> None:
    """A third of the target's tokens are shared, and the words that only one side has are as common as the rest."""
    random = np.random.default_rng(0)
    source_size, target_size = int(SOURCE_TOKENS * scale), int(TARGET_TOKENS * scale)
    count = source_size + target_size * 2 // 3
    places = np.unravel_index(random.choice(len(SYLLABLES) ** 3, count, replace=False), (len(SYLLABLES),) * 3)
    words = np.array([" " + SYLLABLES[a] + SYLLABLES[b] + SYLLABLES[c] for a, b, c in zip(*places, strict=True)])
    stems = sorted({word[:-2] for word in words[: target_size // 20]})  # new tokens that source tokens contain
    words[-len(stems) :] = stems
    write_tokenizer(folder / "source", words[:source_size].tolist())
    write_tokenizer(folder / "target", words[-target_size:].tolist())
    sizes = {"hidden_size": 384, "num_hidden_layers": 1, "num_attention_heads": 12, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=source_size + 256, **sizes)).save_pretrained(folder / "source")

    zipf = 1 / random.permutation(np.arange(1, count + 1))
    sentences = int(AlignSettings().sample_mb * 1e6 * scale / (len(words[0]) * WORDS_PER_SENTENCE))
    drawn = random.choice(words, (sentences, WORDS_PER_SENTENCE), p=zipf / zipf.sum())
    (folder / "sentences.txt").write_text("\n".join(map("".join, drawn.tolist())))


def write_tokenizer(folder: Path, words: list[str]) -> None:
    tokens = ["<unk>", " ", *SYLLABLES, *words]
    tokenizer = Tokenizer(models.Unigram([(token.replace(" ", "▁"), -1.0) for token in tokens], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="never")
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))


def measure(name: str, folder: Path) -> dict[str, float]:
    sentences = (folder / "sentences.txt").read_text().splitlines()
    step = SENTENCES_PER_DOCUMENT
    documents = ["".join(sentences[i : i + step]) for i in range(0, len(sentences), step)]
    half = sentences[: len(sentences) // 2]
    texts = CorpusSample(documents, documents[:1000], parallel=list(zip(half, half, strict=True)))
    settings = {"device": "cpu", "align.cooccurrence.epochs": 1, "align.cooccurrence.assignment": "one_to_one"}
    vocabularies = load_vocabulary(folder / "source"), load_vocabulary(folder / "target")
    workflow = build_workflow({"model": "synthetic"}, settings)
    pairing = TokenizerPair(*vocabularies, workflow, texts, folder / "source")
    start = time.perf_counter()
    signal = compute_signal(name, pairing)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "peak_gb": round(peak / 1e9, 2),
        "seconds": round(time.perf_counter() - start, 1),
        "links": sum(len(links.sources) for links in signal.links.values()),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--signals", nargs="+", choices=list(SIGNALS), default=list(SIGNALS))
    parser.add_argument("--scale", type=float, default=1.0, help="shrink the vocabularies and text, for a quick check")
    arguments = parser.parse_args()
    peak = 0.0
    # The inputs are written by a child too, because a process inherits its parent's peak.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        pool.submit(write_inputs, Path(folder), arguments.scale).result()
        for name in arguments.signals:
            figures = pool.submit(measure, name, Path(folder)).result()
            print(json.dumps({"signal": name} | figures), flush=True)
            peak = max(peak, figures["peak_gb"])
    return int(peak > LIMIT_GB)


if __name__ == "__main__":
    sys.exit(main())
